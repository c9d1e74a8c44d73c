"""Triangular systems and Cholesky's factorisation.

Large ones are halved, and those of an open size are taken in blocks, so that most work is matrix products.
"""

from __future__ import annotations

import numpy as np

from tensorkiln import hlo
from tensorkiln.dtypes import BOOL, I32
from tensorkiln.hlo import Value
from tensorkiln.hlo.sizes import at_most, ceil_divide, identical, is_fixed, minimum, natural
from tensorkiln.ops.linalg import stacks
from tensorkiln.ops.linalg.stacks import COLUMNS, ROWS, TYPES, line, on_stacks, with_line
from tensorkiln.ops.operands import adjoint_of, conjugate, is_zero
from tensorkiln.ops.preconditions import require, require_min_rank
from tensorkiln.ops.registry import Lowerings

op = Lowerings(__name__)

_MAX_UNSPLIT = 64
_SYSTEM = ["matrix: T", "rhs: T"]
_ATTRS = {"lower": True, "adjoint": False}


def _halves(x: Value, axis: int) -> list[Value]:
    size = x.shape[axis]
    return hlo.split(x, axis, [size // 2, size - size // 2])


def _lower_blocks(a: Value) -> list[Value]:
    """Returns the top left, bottom left and bottom right quarters."""
    top, bottom = _halves(a, ROWS)
    return [_halves(top, COLUMNS)[0], *_halves(bottom, COLUMNS)]


def _block(a: Value, number: Value) -> Value:
    """Returns the numbers of the rows in a block of `a`. Those of the last block may go past its end."""
    return number * _MAX_UNSPLIT + hlo.iota(I32, [minimum(a.shape[ROWS], _MAX_UNSPLIT)])


def _with_block(x: Value, axis: int, number: Value, block: Value) -> Value:
    at = stacks.positions(x, axis) - number * _MAX_UNSPLIT
    return hlo.select((at >= 0) & (at < _MAX_UNSPLIT), hlo.gather(block, [hlo.reshape(at, [at.size])], axis), x)


def _solve_in_blocks(a: Value, rhs: Value) -> Value:
    def substitute(number: Value, x: Value) -> Value:
        own = _block(a, number)
        rows = hlo.gather(a, [own], ROWS)
        known = hlo.dot(hlo.select(stacks.positions(a, COLUMNS) < number * _MAX_UNSPLIT, rows, 0), x)
        solved = solve_lower(hlo.gather(rows, [own], COLUMNS), hlo.gather(rhs, [own], ROWS) - known)
        return _with_block(x, ROWS, number, solved)

    return hlo.for_loop(ceil_divide(a.shape[ROWS], _MAX_UNSPLIT), substitute, [hlo.full_like(rhs, 0)])[0]


def solve_lower(a: Value, rhs: Value) -> Value:
    """Reads only the lower triangle of `a`."""
    if not at_most(a.shape[ROWS], _MAX_UNSPLIT):
        if not is_fixed(a.shape[ROWS]):
            return _solve_in_blocks(a, rhs)
        (first, coupling, second), (top, bottom) = _lower_blocks(a), _halves(rhs, ROWS)
        top = solve_lower(first, top)
        return hlo.concatenate([top, solve_lower(second, bottom - hlo.dot(coupling, top))], ROWS)

    def substitute(k: Value, x: Value) -> Value:
        row = line(a, ROWS, k)
        known = hlo.dot(hlo.select(stacks.positions(a, COLUMNS) < k, row, 0), x)
        return with_line(x, ROWS, k, (line(rhs, ROWS, k) - known) / line(row, COLUMNS, k))

    return stacks.repeat(a.shape[ROWS], substitute, [hlo.full_like(rhs, 0)])[0]


def solve_upper(a: Value, rhs: Value) -> Value:
    return hlo.reverse(solve_lower(hlo.reverse(a, [ROWS, COLUMNS]), hlo.reverse(rhs, [ROWS])), [ROWS])


def _solve(a: Value, rhs: Value, lower: bool, adjoint: bool) -> Value:
    stacks.require_square(a)
    stacks.require_same_rows(a, rhs)
    return (solve_lower if lower != adjoint else solve_upper)(adjoint_of(a) if adjoint else a, rhs)


def _with_one_batch(*operands: Value) -> list[Value]:
    for x in operands:
        require_min_rank("each input", x, 2)
    batch = hlo.broadcast_shapes(*(x.shape[:-2] for x in operands))
    return [hlo.broadcast_to(x, batch + x.shape[-2:]) for x in operands]


@op("BatchMatrixTriangularSolve", inputs=_SYSTEM, outputs=["output: T"], attrs=_ATTRS, T=TYPES)
@op("MatrixTriangularSolve", inputs=_SYSTEM, outputs=["output: T"], attrs=_ATTRS, T=TYPES)
def triangular_solve(matrix: Value, rhs: Value, *, lower: bool, adjoint: bool) -> Value:
    return on_stacks(lambda a, b: _solve(a, b, lower, adjoint), *_with_one_batch(matrix, rhs))[0]


def _solve_lower_bands(bands: Value, rhs: Value) -> Value:
    """Solves a banded lower system. Element [d, i] of `bands` lies in row i, d places left of the diagonal."""
    batch, count, size = bands.shape
    bands = hlo.select(stacks.positions(bands, ROWS) <= stacks.positions(bands, COLUMNS), bands, 0)
    rows = hlo.swap_last_axes(hlo.reverse(bands, [ROWS]))
    earlier = natural(count - 1)

    def substitute(k: Value, x: Value) -> Value:
        row = line(rows, ROWS, k)
        known = hlo.dot(hlo.slice_axis(row, COLUMNS, 0, earlier), line(x, ROWS, k, earlier))
        return with_line(x, ROWS, k + earlier, (line(rhs, ROWS, k) - known) / line(row, COLUMNS, earlier))

    (x,) = stacks.repeat(size, substitute, [hlo.zeros((batch, earlier + size, rhs.shape[COLUMNS]), rhs.dtype)])
    return hlo.slice_axis(x, ROWS, earlier, earlier + size)


def _reversed_adjoint(bands: Value) -> Value:
    """Returns the lower bands of the adjoint, with its rows and columns in reverse order."""
    _, count, size = bands.shape
    band, row = (hlo.iota(I32, (count, size), axis) for axis in (0, 1))
    return conjugate(hlo.gather(bands, [band, size - 1 - row + band], ROWS))


@op("BandedTriangularSolve", inputs=_SYSTEM, outputs=["output: T"], attrs=_ATTRS, T=TYPES)
def banded_triangular_solve(matrix: Value, rhs: Value, *, lower: bool, adjoint: bool) -> Value:
    def solve(bands: Value, b: Value) -> Value:
        _, count, size = bands.shape
        require(0 < count <= size, f"the matrix has {count} bands, but must have from 1 to its size, {size}")
        require(size == b.shape[ROWS], f"the matrix has {size} rows, but rhs has {b.shape[ROWS]}")
        if identical(b.size, 0):
            return b
        # With its rows and columns in reverse order, an upper triangle is a lower one.
        bands = bands if lower else hlo.reverse(bands, [ROWS, COLUMNS])
        # TensorFlow checks only the first matrix of a batch. The others divide by zero.
        diagonal = line(line(bands, 0, 0), ROWS, 0)
        hlo.check(hlo.reduce_all(hlo.not_equal(diagonal, 0)) | is_zero(b.size), "the matrix is not invertible")
        bands = _reversed_adjoint(bands) if adjoint else bands
        if lower != adjoint:
            return _solve_lower_bands(bands, b)
        return hlo.reverse(_solve_lower_bands(bands, hlo.reverse(b, [ROWS])), [ROWS])

    return on_stacks(solve, *_with_one_batch(matrix, rhs))[0]


def _factor_in_blocks(a: Value) -> tuple[Value, Value]:
    def add_columns(number: Value, factor: Value, failed: Value) -> list[Value]:
        own = _block(a, number)
        rest = hlo.gather(a, [own], COLUMNS) - hlo.dot(factor, adjoint_of(hlo.gather(factor, [own], ROWS)))
        square = hlo.gather(rest, [own], ROWS)
        exists = hlo.expand_dims(own, 1) < a.shape[ROWS]
        corner, corner_failed = cholesky_factor(hlo.select(exists, square, stacks.identity(square.shape, a.dtype)))
        row = stacks.positions(a, ROWS)
        below = hlo.select(row > own, adjoint_of(solve_lower(corner, adjoint_of(rest))), 0)
        columns = _with_block(below, ROWS, number, corner)
        return [_with_block(factor, COLUMNS, number, columns), failed | corner_failed]

    start = [hlo.full_like(a, 0), hlo.zeros((a.shape[0], 1, 1), BOOL)]
    factor, failed = hlo.for_loop(ceil_divide(a.shape[ROWS], _MAX_UNSPLIT), add_columns, start)
    return factor, failed


def cholesky_factor(a: Value) -> tuple[Value, Value]:
    """Computes the lower factor, from the lower triangle of `a`, and whether each matrix is not positive definite."""
    if not at_most(a.shape[ROWS], _MAX_UNSPLIT):
        if not is_fixed(a.shape[ROWS]):
            return _factor_in_blocks(a)
        first, coupling, second = _lower_blocks(a)
        first, first_failed = cholesky_factor(first)
        beside = solve_lower(first, adjoint_of(coupling))
        second, second_failed = cholesky_factor(second - hlo.dot(adjoint_of(beside), beside))
        top = hlo.concatenate([first, hlo.full_like(beside, 0)], COLUMNS)
        bottom = hlo.concatenate([adjoint_of(beside), second], COLUMNS)
        return hlo.concatenate([top, bottom], ROWS), first_failed | second_failed

    def add_column(k: Value, factor: Value, failed: Value) -> list[Value]:
        rest = line(a, COLUMNS, k) - stacks.total(factor * conjugate(line(factor, ROWS, k)), COLUMNS)
        pivot, row = stacks.real_part(line(rest, ROWS, k)), stacks.positions(a, ROWS)
        root = hlo.sqrt(pivot)
        above = hlo.select(row < k, 0, hlo.convert(root, a.dtype))
        return [
            with_line(factor, COLUMNS, k, hlo.select(row > k, stacks.divide_by_real(rest, root), above)),
            failed | (pivot <= 0),
        ]

    start = [hlo.full_like(a, 0), hlo.zeros((a.shape[0], 1, 1), BOOL)]
    factor, failed = stacks.repeat(a.shape[ROWS], add_column, start)
    return factor, failed


@op("BatchCholesky", inputs=["input: T"], outputs=["output: T"], T=TYPES)
@op("Cholesky", inputs=["input: T"], outputs=["output: T"], T=TYPES)
def cholesky(matrices: Value) -> Value:
    def factor_or_nan(a: Value) -> Value:
        stacks.require_square(a)
        factor, failed = cholesky_factor(a)
        return stacks.lower_triangle(hlo.select(failed, np.nan, factor))

    return on_stacks(factor_or_nan, matrices)[0]
