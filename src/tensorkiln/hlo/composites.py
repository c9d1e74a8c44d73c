"""Common idioms, built from the primitives."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

from tensorkiln import dtypes
from tensorkiln.dtypes import DType
from tensorkiln.hlo import builder as b
from tensorkiln.hlo import elementwise as e
from tensorkiln.hlo.ir import Operand, Value, constant
from tensorkiln.hlo.sizes import Dim
from tensorkiln.hlo.types import Shape, replaced

ReducedAxes = Iterable[int] | None  # None for all


def full(shape: Iterable[Dim], fill: Operand, dtype: DType) -> Value:
    return b.broadcast(b.as_value(fill, dtype), shape, ())


def zeros(shape: Iterable[Dim], dtype: DType) -> Value:
    return full(shape, constant(dtypes.zeros((), dtype)), dtype)


def full_like(x: Value, fill: Operand) -> Value:
    return full(x.shape, fill, x.dtype)


def clamp(x: Value, low: Operand, high: Operand) -> Value:
    return e.minimum(e.maximum(x, low), high)


def is_nan(x: Value) -> Value:
    return b.not_equal(x, x)


def is_inf(x: Value) -> Value:
    return b.equal(abs(x), math.inf)


def is_finite(x: Value) -> Value:
    return abs(x) < math.inf


def expand_dims(x: Value, axis: int) -> Value:
    return b.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = [axis for axis in range(x.rank) if axis != source]
    order.insert(destination, source)
    return b.transpose(x, order)


def swap_last_axes(x: Value) -> Value:
    return move_axis(x, x.rank - 1, x.rank - 2)


def slice_axis(x: Value, axis: int, start: Dim, stop: Dim, step: int = 1) -> Value:
    starts: Shape = replaced([0] * x.rank, axis, start)
    steps = replaced([1] * x.rank, axis, step)
    return b.slice(x, starts, replaced(x.shape, axis, stop), steps)


def index_axis(x: Value, axis: int, position: Dim) -> Value:
    """The slice at `position`, without that axis."""
    return b.reshape(slice_axis(x, axis, position, position + 1), replaced(x.shape, axis))


def split(x: Value, axis: int, sizes: Iterable[Dim]) -> list[Value]:
    """Adjacent slices of these sizes, from the start of `axis`."""
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [slice_axis(x, axis, start, stop) for start, stop in bounds]


def unstack(x: Value, axis: int = 0) -> list[Value]:
    return [index_axis(x, axis, position) for position in range(x.shape[axis])]


def stack(pieces: Sequence[Value], axis: int = 0) -> Value:
    return b.concatenate([expand_dims(piece, axis) for piece in pieces], axis)


def _reduce(x: Value, axes: ReducedAxes, identity: Operand, reducer: b.ScalarFunction) -> Value:
    return b.reduce([x], [identity], range(x.rank) if axes is None else axes, reducer)[0]


def reduce_sum(x: Value, axes: ReducedAxes = None) -> Value:
    return _reduce(x, axes, 0, e.add)


def reduce_product(x: Value, axes: ReducedAxes = None) -> Value:
    return _reduce(x, axes, 1, e.multiply)


def reduce_max(x: Value, axes: ReducedAxes = None) -> Value:
    return _reduce(x, axes, dtypes.lowest(x.dtype), e.maximum)


def reduce_min(x: Value, axes: ReducedAxes = None) -> Value:
    return _reduce(x, axes, dtypes.highest(x.dtype), e.minimum)


def reduce_all(x: Value, axes: ReducedAxes = None) -> Value:
    return _reduce(x, axes, True, e.logical_and)


def reduce_any(x: Value, axes: ReducedAxes = None) -> Value:
    return _reduce(x, axes, False, e.logical_or)


def conjugate(x: Value) -> Value:
    return e.make_complex(e.real(x), -e.imag(x)) if x.dtype in dtypes.COMPLEX else x


def adjoint(matrices: Value) -> Value:
    return conjugate(swap_last_axes(matrices))
