"""Runs TensorFlow models as native code, without TensorFlow."""

from importlib import import_module
from typing import TYPE_CHECKING

from tensorkiln.support import platform_check

# isort: split
from tensorkiln import errors
from tensorkiln.support import collector

# Not "ray": `import *` would put it in the place of Ray itself.
__all__ = ["Function", "Model", "Signature", "TensorSpec", "errors", "load"]
__version__ = "0.1.0"

if TYPE_CHECKING:
    from tensorkiln import ray as ray
    from tensorkiln.model import Model, Signature, TensorSpec, load
    from tensorkiln.model.functions import Function
else:
    # Imported on first use, so that `--help` and the lower layers do not pay for the whole package.
    def __getattr__(name: str) -> object:
        if name not in __dir__():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name == "ray":
            return import_module(".ray", __name__)
        with collector.paused():
            module = import_module(".model.functions" if name == "Function" else ".model", __name__)
            collector.promote_all()
        return globals().setdefault(name, getattr(module, name))


def __dir__() -> list[str]:
    return [*__all__, "ray"]
