"""Idioms for a stack of matrices, [count, rows, columns]. Its vectors keep all three axes, so that they broadcast."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import F32, F64, I32, DType
from tensorkiln.hlo import Dim, Operand, Shape, Value
from tensorkiln.hlo.sizes import at_most, minimum
from tensorkiln.hlo.types import replaced
from tensorkiln.ops.array.diagonals import diagonal_numbers, matrix_diag_part
from tensorkiln.ops.operands import conjugate, widen
from tensorkiln.ops.preconditions import require, require_min_rank

TYPES = dtypes.COMPLEX | {F32, F64}
ROWS, COLUMNS = 1, 2


def on_stacks(function: Callable[..., Value | Sequence[Value]], *operands: Value) -> list[Value]:
    """Runs `function` with the operands' common batch axes flattened into one, and f16 widened."""
    for x in operands:
        require_min_rank("each input", x, 2)
    batch, shapes = operands[0].shape[:-2], [list(x.shape) for x in operands]
    require(all(x.shape[:-2] == batch for x in operands), f"the inputs must have one batch shape, but are {shapes}")
    returned = function(*(hlo.reshape(widen(x), (math.prod(batch), *x.shape[-2:])) for x in operands))
    results = [returned] if isinstance(returned, Value) else returned
    restored = [hlo.reshape(x, batch + x.shape[1:]) for x in results]
    return [x if x.dtype in dtypes.INTEGERS else hlo.convert(x, operands[0].dtype) for x in restored]


def require_square(a: Value) -> None:
    require(a.shape[ROWS] == a.shape[COLUMNS], f"the matrix must be square, but is {a.shape[1]} by {a.shape[2]}")


def require_same_rows(a: Value, rhs: Value) -> None:
    require(a.shape[ROWS] == rhs.shape[ROWS], f"the matrix has {a.shape[ROWS]} rows, but rhs has {rhs.shape[ROWS]}")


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
    return hlo.broadcast_to(hlo.convert(hlo.equal(diagonal_numbers(*shape[1:]), 0), dtype), shape)


def diagonal(x: Value) -> Value:
    """Returns the diagonal as a row vector."""
    return hlo.expand_dims(matrix_diag_part(x), ROWS)


def lower_triangle(x: Value) -> Value:
    return hlo.select(diagonal_numbers(*x.shape[1:]) <= 0, x, 0)


def upper_triangle(x: Value) -> Value:
    return hlo.select(diagonal_numbers(*x.shape[1:]) >= 0, x, 0)


def real_part(x: Value) -> Value:
    return hlo.convert(x, dtypes.real_part(x.dtype))


def squared(x: Value) -> Value:
    """Returns the square of the magnitude."""
    return real_part(x * conjugate(x))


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
