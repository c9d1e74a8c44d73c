import os
import signal
import tempfile
from pathlib import Path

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


@pytest.fixture(scope="session")
def opencl_device():
    """The PoCL that pip installs is older than some processors."""
    import tensorkiln

    try:
        with tensorkiln.load(Path(__file__).parents[1] / "examples/classifier.pbtxt", device="opencl") as model:
            model.run("scores:0", {"points": [[1, 2]]})
    except tensorkiln.errors.UnavailableError as error:
        pytest.skip(f"needs OpenCL: {error}")


@pytest.fixture(scope="class")
def ray_cluster():
    with local_ray.cluster():
        yield
