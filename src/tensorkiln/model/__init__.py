"""The Python interface, and `internals`, through which the packages above reach a loaded model."""

from tensorkiln.frontends.specs import TensorSpec
from tensorkiln.model.interface import Model, internals, load
from tensorkiln.model.signatures import Signature

__all__ = ["Model", "Signature", "TensorSpec", "internals", "load"]
