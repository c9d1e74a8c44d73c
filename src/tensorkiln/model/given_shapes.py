"""Checks the shapes that a caller gives for compiling ahead, and combines them with those that the file declares."""

from __future__ import annotations

from collections.abc import Iterable
from numbers import Integral

from tensorkiln import dtypes
from tensorkiln.bridge.witnesses import Declared
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.frontends.specs import TensorSpec, shape_text
from tensorkiln.hlo.types import PartialShape


def checked_shape(key: str, shape: object) -> tuple[int | None, ...]:
    sizes = list(shape) if isinstance(shape, Iterable) and not isinstance(shape, str | bytes) else [-1]
    if not all(x is None or (isinstance(x, Integral) and not isinstance(x, bool) and int(x) >= 0) for x in sizes):
        raise InvalidArgumentError(
            f"the shape of {key!r} is {shape!r}, but must be a list of sizes, with None for each that is open"
        )
    return tuple(None if size is None else int(size) for size in sizes)


def described(key: str, spec: TensorSpec, shape: PartialShape) -> Declared:
    """Describes an input by all that `spec` and `shape` say of it. Raises if they disagree, or say too little."""
    if spec.dtype is None or spec.dtype not in dtypes.ALL:
        raise InvalidArgumentError(f"cannot compile ahead for the input {key!r}, which is {spec}")
    if shape is None and (shape := spec.shape) is None:
        hint = f"give its shape, such as {{{key!r}: [None, 128]}} in Python or --shape '{key}=?,128' in a command"
        raise InvalidArgumentError(f"the file does not declare the rank of the input {key!r}", hint=hint)
    declared = shape if spec.shape is None else spec.shape
    if len(shape) != len(declared) or any(None not in pair and pair[0] != pair[1] for pair in zip(shape, declared)):
        given, needed = shape_text(shape), shape_text(declared)
        raise InvalidArgumentError(f"the input {key!r} is given the shape {given}, but must have {needed}")
    return Declared(spec.dtype, tuple(stated if size is None else size for size, stated in zip(shape, declared)))
