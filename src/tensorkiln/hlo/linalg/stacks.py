"""Idioms for a stack of matrices, [count, rows, columns]. Its vectors keep all three axes, so that they broadcast."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import I32, DType
from tensorkiln.hlo import Dim, Operand, Shape, Value
from tensorkiln.hlo.sizes import at_most, minimum
from tensorkiln.hlo.types import replaced

ROWS, COLUMNS = 1, 2


def repeat(count: Dim, step: Callable[..., Value | Sequence[Value]], state: Sequence[Value]) -> list[Value]:
    """Loops as `hlo.for_loop` does, but does not trace a step that is sure not to run."""
    return list(state) if at_most(count, 0) else hlo.for_loop(count, step, state)


def positions(x: Value, axis: int) -> Value:
    return hlo.iota(I32, replaced((1, 1, 1), axis, x.shape[axis]), axis)


def line(x: Value, axis: int, index: Operand, count: Dim = 1) -> Value:
    """Takes the same row or column of each matrix. An open axis may be empty, and then gives zeros."""
    if not at_most(count, x.shape[axis]):
        return hlo.gather(x, [hlo.iota(I32, [count]) + index], axis)
    return hlo.dynamic_slice(x, [index if k == axis else 0 for k in range(3)], replaced(x.shape, axis, count))


def with_line(x: Value, axis: int, index: Operand, new: Value) -> Value:
    fitting = hlo.slice_axis(new, axis, 0, minimum(new.shape[axis], x.shape[axis]))
    return hlo.dynamic_update_slice(x, fitting, [index if k == axis else 0 for k in range(3)])


def pick(x: Value, axis: int, indices: Value) -> Value:
    """Takes rows or columns that differ from one matrix to the next. `indices` is a vector along `axis`."""
    grid = (x.shape[0], indices.shape[axis])
    picked = hlo.gather(hlo.move_axis(x, axis, ROWS), [hlo.iota(I32, grid), hlo.reshape(indices, grid)])
    return hlo.move_axis(picked, ROWS, axis)


def swap(x: Value, axis: int, index: Value, others: Value) -> Value:
    """Exchanges line `index` of each matrix with that matrix's line in `others`."""
    at = positions(x, axis)
    return hlo.select(
        hlo.equal(at, index), pick(x, axis, others), hlo.select(hlo.equal(at, others), line(x, axis, index), x)
    )


def total(x: Value, axis: int) -> Value:
    return hlo.expand_dims(hlo.reduce_sum(x, [axis]), axis)


def largest(x: Value) -> Value:
    """Returns the largest element of each matrix."""
    return hlo.reshape(hlo.reduce_max(x, [ROWS, COLUMNS]), (x.shape[0], 1, 1))


def first_largest(scores: Value, axis: int, start: Value) -> Value:
    """Finds the position of the largest score of each vector from `start` on. NaN never wins."""
    at = positions(scores, axis)
    scores = hlo.select((at >= start) & (scores > 0), scores, 0)
    return -largest(-hlo.select((at >= start) & (scores >= largest(scores)), at, scores.shape[axis]))


def sorting_order(keys: Value) -> Value:
    """Returns the positions that put each row vector in ascending order."""
    return hlo.sort([keys, hlo.iota(I32, keys.shape, COLUMNS)], lambda left, right, *_: left < right)[1]


def identity(shape: Shape, dtype: DType) -> Value:
    rows, columns = (hlo.iota(I32, shape, axis) for axis in (ROWS, COLUMNS))
    return hlo.convert(hlo.equal(rows, columns), dtype)


def diagonal(x: Value) -> Value:
    """Returns the diagonal of square matrices as a row vector."""
    own = hlo.iota(I32, [x.shape[ROWS]])
    return hlo.expand_dims(hlo.gather(x, [own, own], ROWS), ROWS)


def lower_triangle(x: Value, above: Operand = 0) -> Value:
    return hlo.select(positions(x, COLUMNS) <= positions(x, ROWS), x, above)


def upper_triangle(x: Value, below: Operand = 0) -> Value:
    return hlo.select(positions(x, COLUMNS) >= positions(x, ROWS), x, below)


def real_part(x: Value) -> Value:
    return hlo.convert(x, dtypes.real_part(x.dtype))


def squared(x: Value) -> Value:
    """Returns the square of the magnitude."""
    return real_part(x * hlo.conjugate(x))


def divide_by_real(x: Value, real: Value) -> Value:
    """Divides by a real number."""
    return hlo.make_complex(hlo.real(x) / real, hlo.imag(x) / real) if x.dtype in dtypes.COMPLEX else x / real


def phase(x: Value) -> Value:
    """Returns the sign, of magnitude 1 even at zero."""
    if x.dtype in dtypes.COMPLEX:
        return hlo.select(hlo.equal(x, 0), 1, divide_by_real(x, abs(x)))
    return hlo.select(x < 0, -1, hlo.full_like(x, 1))


def normalized(x: Value) -> tuple[Value, Value]:
    """Divides each matrix by its largest magnitude, so that squares neither overflow nor vanish.

    Also returns that divisor.
    """
    scale = largest(abs(x))
    scale = hlo.select(scale <= 0, 1, scale)
    return divide_by_real(x, scale), scale
