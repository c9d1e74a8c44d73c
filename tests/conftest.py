import os
import signal
import tempfile

import pytest
from support import local_ray

# Tests compile everything afresh, and leave the user's cache alone. Subprocesses inherit this.
_cache = tempfile.TemporaryDirectory(prefix="tensorkiln-tests-")
os.environ["XDG_CACHE_HOME"] = _cache.name
# The reference is TensorFlow's own CPU kernels.
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.update(local_ray.SETTINGS)


@pytest.fixture
def ctrl_c():
    """Makes SIGINT raise KeyboardInterrupt. A shell starts its background jobs with that signal ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture(scope="class")
def ray_cluster():
    with local_ray.cluster():
        yield
