"""Rearranges, selects and reduces tensors."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from tensorkiln.dtypes import BOOL, F32, DType
from tensorkiln.errors import ResourceExhaustedError
from tensorkiln.frontends.keras.emit.shapes import Shape, axis_of, known
from tensorkiln.frontends.keras.emit.tensors import (
    Size,
    Tensor,
    binary,
    cast,
    constant,
    emit,
    indices,
    op,
    promoted,
    tensor,
)
from tensorkiln.limits import MAX_DERIVED_BYTES

Axes: TypeAlias = int | Sequence[int] | None  # None is every axis


def size(x: Tensor, axis: int) -> Size:
    return op("Shape", x)[axis] if (length := x.shape[axis]) is None else length


def sizes(x: Tensor) -> list[Size]:
    return [size(x, axis) for axis in range(x.rank)]


def count(lengths: Iterable[Size]) -> Size:
    result: Size = 1
    for length in lengths:
        result = length if isinstance(result, int) and result == 1 else result * length
    return result


def axes_of(x: Tensor, axis: Axes) -> list[int]:
    listed = range(x.rank) if axis is None else [axis] if isinstance(axis, int) else axis
    return [axis_of(each, x.rank) for each in listed]


def known_as(x: Tensor, shape: Shape) -> Tensor:
    """Adds what the caller knows of a tensor's sizes to what the ops' rules have found."""
    return replace(x, shape=tuple(a if b is None else b for a, b in zip(x.shape, shape, strict=True)))


def reshape(x: Tensor, shape: object) -> Tensor:
    return op("Reshape", x, indices([shape] if isinstance(shape, int) else shape))


def along(x: Tensor, axes: Sequence[int], rank: int) -> Tensor:
    """Reshapes `x`, whose axes stand for `axes` of a tensor of `rank`, so that it broadcasts against that."""
    if list(axes) == list(range(rank - x.rank, rank)):
        return x
    lengths = dict(zip(axes, sizes(x), strict=True))
    return reshape(x, [lengths.get(axis, 1) for axis in range(rank)])


def transpose(x: Tensor, order: Iterable[int] | None = None) -> Tensor:
    listed = list(range(x.rank))[::-1] if order is None else axes_of(x, list(order))
    return x if listed == list(range(x.rank)) else op("Transpose", x, indices(listed))


def move_axis(x: Tensor, source: Axes, destination: Axes) -> Tensor:
    sources = axes_of(x, source)
    order = [axis for axis in range(x.rank) if axis not in sources]
    for place, axis in sorted(zip(axes_of(x, destination), sources, strict=True)):
        order.insert(place, axis)
    return transpose(x, order)


def swap_axes(x: Tensor, first: int, second: int) -> Tensor:
    a, b = axes_of(x, [first, second])
    return transpose(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.rank)])


def expand_dims(x: Tensor, axis: int | Sequence[int]) -> Tensor:
    listed = [axis] if isinstance(axis, int) else axis
    for each in sorted(axis_of(each, x.rank + len(listed)) for each in listed):
        x = op("ExpandDims", x, indices(each))
    return x


def with_rank(x: Tensor, rank: int, axis: int = -1) -> Tensor:
    """Inserts axes of size 1 at `axis` until `x` has `rank`."""
    for _ in range(rank - x.rank):
        x = expand_dims(x, axis)
    return x


def squeeze(x: Tensor, axis: Axes = None) -> Tensor:
    axes = [axis for axis, length in enumerate(x.shape) if length == 1] if axis is None else axes_of(x, axis)
    return op("Squeeze", x, squeeze_dims=axes) if axes else x


def concat(values: Sequence[object], axis: int) -> Tensor:
    parts = promoted(values)
    return parts[0].with_mask(None) if len(parts) == 1 else op("ConcatV2", parts, indices(axis))


def stack(values: Sequence[object], axis: int = 0) -> Tensor:
    return op("Pack", promoted(values), axis=axis)


def unstack(x: Tensor, num: int | None = None, axis: int = 0) -> list[Tensor]:
    (length,) = known([num or x.shape[axis]], "the number of pieces")
    return emit("Unpack", x, num=length, axis=axis)[1]


def split(x: Tensor, pieces: int | Sequence[Size], axis: int) -> list[Tensor]:
    """Splits into a number of equal pieces, or into pieces of the given sizes."""
    if isinstance(pieces, int):
        return emit("Split", indices(axis), x, num_split=pieces)[1]
    return emit("SplitV", x, indices(pieces), indices(axis), num_split=len(pieces))[1]


def cut(x: Tensor, axis: int, start: Size | None, stop: Size | None) -> Tensor:
    return x[(*[slice(None)] * axis_of(axis, x.rank), slice(start, stop))]


def reverse(x: Tensor, axis: Axes) -> Tensor:
    return op("ReverseV2", x, indices(axes_of(x, axis)))


def pad(x: Tensor, widths: object, mode: str = "constant", value: object = 0) -> Tensor:
    if mode.lower() != "constant":
        return op("MirrorPad", x, indices(widths), mode=mode.upper())
    return op("PadV2", x, indices(widths), tensor(value, x.dtype)) if value else op("Pad", x, indices(widths))


def pad_axis(x: Tensor, axis: int, before: Size, after: Size, mode: str = "constant") -> Tensor:
    return pad(x, [[before, after] if other == axis % x.rank else [0, 0] for other in range(x.rank)], mode)


def tile(x: Tensor, multiples: object) -> Tensor:
    return op("Tile", x, indices(multiples))


def repeat(x: Tensor, times: Size, axis: int | None) -> Tensor:
    """Repeats each element along an axis."""
    if axis is None:
        return repeat(reshape(x, [-1]), times, 0)
    axis, shape = axis_of(axis, x.rank), sizes(x)
    tiled = tile(expand_dims(x, axis + 1), [times if other == axis + 1 else 1 for other in range(x.rank + 1)])
    return reshape(tiled, [*shape[:axis], shape[axis] * times, *shape[axis + 1 :]])


def broadcast_to(x: object, shape: object) -> Tensor:
    return op("BroadcastTo", tensor(x), indices(shape))


def fill(shape: object, value: object, dtype: DType | None = F32) -> Tensor:
    return op("Fill", indices(shape), tensor(value, dtype))


def arange(start: object, stop: object = None, step: object = 1) -> Tensor:
    return op("Range", *promoted([0, start, step] if stop is None else [start, stop, step]))


def gather(x: Tensor, positions: object, axis: int = 0, batch_dims: int = 0) -> Tensor:
    return op("GatherV2", x, tensor(positions), indices(axis), batch_dims=batch_dims)


def one_hot(x: Tensor, depth: object, dtype: DType, axis: int = -1, on: object = 1, off: object = 0) -> Tensor:
    return op("OneHot", x, indices(depth), tensor(on, dtype), tensor(off, dtype), axis=axis)


def where(condition: object, chosen: object, otherwise: object) -> Tensor:
    return op("SelectV2", tensor(condition, BOOL), *promoted([chosen, otherwise]))


def maximum(x: object, y: object) -> Tensor:
    return binary("Maximum", x, y)


def minimum(x: object, y: object) -> Tensor:
    return binary("Minimum", x, y)


def clip(x: object, low: object, high: object) -> Tensor:
    return maximum(minimum(x, high), low)


def reduce(kind: str, x: Tensor, axis: Axes = None, keepdims: bool | None = False) -> Tensor:
    x = cast(x, BOOL) if kind in ("All", "Any") else x
    return op(kind, x, constant(np.array(axes_of(x, axis), np.int32)), keep_dims=bool(keepdims))


def moments(x: Tensor, axis: Axes) -> tuple[Tensor, Tensor]:
    """Returns the mean and the variance, with the reduced axes kept."""
    mean = reduce("Mean", x, axis, True)
    return mean, reduce("Mean", binary("SquaredDifference", x, mean), axis, True)


def variance(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    result = moments(x, axis)[1]
    return result if keepdims else squeeze(result, axes_of(x, axis))


def logsumexp(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    peak = reduce("Max", x, axis, True)
    peak = where(op("IsFinite", peak), peak, 0)
    result = op("Log", reduce("Sum", op("Exp", x - peak), axis, True)) + peak
    return result if keepdims else squeeze(result, axes_of(x, axis))


def norm(x: Tensor, order: float | str | None, axis: Axes, keepdims: bool | None) -> Tensor:
    """Returns a norm of the vector of the elements along `axis`."""
    if order in (None, 2, "euclidean", "fro"):
        return op("Sqrt", reduce("Sum", x * x, axis, keepdims))
    if order in (1, math.inf):
        return reduce("Sum" if order == 1 else "Max", op("Abs", x), axis, keepdims)
    return binary("Pow", reduce("Sum", binary("Pow", op("Abs", x), order), axis, keepdims), 1 / float(order or 0))


def l2_normalize(x: Tensor, axis: Axes, least_square: float) -> Tensor:
    return x * op("Rsqrt", maximum(reduce("Sum", op("Square", x), axis, True), least_square))


def top_k(x: Tensor, k: object) -> list[Tensor]:
    return emit("TopKV2", x, indices(k))[1]


def sort(x: Tensor, axis: int, is_descending: bool = False) -> list[Tensor]:
    """Returns the sorted values, and where each came from."""
    rows = swap_axes(x, axis, -1)
    values, positions = top_k(rows if is_descending else -rows, size(rows, -1))
    return [swap_axes(each, axis, -1) for each in (values if is_descending else -values, positions)]


def require_small(length: int) -> None:
    """Refuses to work out a table that a few bytes of a file ask for, if it is larger than any real one."""
    if length * 8 > MAX_DERIVED_BYTES:
        raise ResourceExhaustedError(f"a table of {length} numbers passes the limit of {MAX_DERIVED_BYTES} bytes")
