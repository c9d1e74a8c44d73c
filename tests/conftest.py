import os
import tempfile

# Tests compile everything afresh, and leave the user's cache alone. Subprocesses inherit this.
_cache = tempfile.TemporaryDirectory(prefix="tensorkiln-tests-")
os.environ["XDG_CACHE_HOME"] = _cache.name
# The reference is TensorFlow's own CPU kernels.
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
