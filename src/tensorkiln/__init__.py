"""Runs TensorFlow models as native code, without TensorFlow."""

from typing import TYPE_CHECKING, Any

from tensorkiln import collector, errors

if TYPE_CHECKING:
    from tensorkiln.model import Model, Signature, TensorSpec, load

__all__ = ["Model", "Signature", "TensorSpec", "errors", "load"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` and the lower layers do not pay for the whole package.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with collector.paused():
        from tensorkiln import model

    return getattr(model, name)


def __dir__() -> list[str]:
    return __all__
