"""The Python interface."""

from tensorkiln.model.inputs import TensorSpec
from tensorkiln.model.interface import Model, load
from tensorkiln.model.signatures import Signature

__all__ = ["Model", "Signature", "TensorSpec", "load"]
