"""Shapes of which only a part is known, as those of the elements of a list or a queue may be."""

from __future__ import annotations

from typing import TypeGuard

from tensorkiln.dtypes import Array
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.hlo import Shape
from tensorkiln.ops.preconditions import require

PartialShape = Shape | None  # -1 is an unknown size, None an unknown rank


def partial_shape(shape: Array) -> PartialShape:
    """Reads an `element_shape` input. The scalar -1 stands for an unknown rank."""
    if not shape.ndim and shape == -1:
        return None
    require(shape.ndim == 1 and (shape >= -1).all(), f"element_shape must be a shape or -1, but is {shape.tolist()}")
    return tuple(shape.tolist())


def is_complete(shape: PartialShape) -> TypeGuard[Shape]:
    return shape is not None and all(size >= 0 for size in shape)


def merge_shapes(a: PartialShape, b: PartialShape) -> PartialShape:
    """Merges two descriptions of an element's shape."""
    if a is None or b is None:
        return b if a is None else a
    if len(a) != len(b) or any(x >= 0 and y >= 0 and x != y for x, y in zip(a, b)):
        raise InvalidArgumentError(f"the element shapes {list(a)} and {list(b)} are incompatible")
    return tuple(y if x < 0 else x for x, y in zip(a, b))


def unknown_element_shape() -> InvalidArgumentError:
    return InvalidArgumentError("nothing was written to the list, and the shape of its elements is not known")
