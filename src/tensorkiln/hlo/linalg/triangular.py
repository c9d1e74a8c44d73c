"""Triangular systems and Cholesky's factorisation.

Large ones are halved, and those of an open size are taken in blocks, so that most work is matrix products.
"""

from __future__ import annotations

from tensorkiln import hlo
from tensorkiln.dtypes import BOOL, I32
from tensorkiln.hlo import Value
from tensorkiln.hlo.linalg import stacks
from tensorkiln.hlo.linalg.stacks import COLUMNS, ROWS, line, with_line
from tensorkiln.hlo.sizes import at_most, ceil_divide, is_fixed, minimum

_MAX_UNSPLIT = 64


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


def _factor_in_blocks(a: Value) -> tuple[Value, Value]:
    def add_columns(number: Value, factor: Value, failed: Value) -> list[Value]:
        own = _block(a, number)
        rest = hlo.gather(a, [own], COLUMNS) - hlo.dot(factor, hlo.adjoint(hlo.gather(factor, [own], ROWS)))
        square = hlo.gather(rest, [own], ROWS)
        exists = hlo.expand_dims(own, 1) < a.shape[ROWS]
        corner, corner_failed = cholesky_factor(hlo.select(exists, square, stacks.identity(square.shape, a.dtype)))
        row = stacks.positions(a, ROWS)
        below = hlo.select(row > own, hlo.adjoint(solve_lower(corner, hlo.adjoint(rest))), 0)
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
        beside = solve_lower(first, hlo.adjoint(coupling))
        second, second_failed = cholesky_factor(second - hlo.dot(hlo.adjoint(beside), beside))
        top = hlo.concatenate([first, hlo.full_like(beside, 0)], COLUMNS)
        bottom = hlo.concatenate([hlo.adjoint(beside), second], COLUMNS)
        return hlo.concatenate([top, bottom], ROWS), first_failed | second_failed

    def add_column(k: Value, factor: Value, failed: Value) -> list[Value]:
        rest = line(a, COLUMNS, k) - stacks.total(factor * hlo.conjugate(line(factor, ROWS, k)), COLUMNS)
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
