"""Products and systems with a tridiagonal matrix."""

from __future__ import annotations

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.hlo import Value
from tensorkiln.ops.linalg import stacks
from tensorkiln.ops.linalg.stacks import COLUMNS, ROWS, TYPES, line, on_stacks, with_line
from tensorkiln.ops.preconditions import require, require_shape
from tensorkiln.ops.registry import op


def _multiply(above: Value, main: Value, below: Value, rhs: Value) -> Value:
    count, size, _ = rhs.shape
    for name, band in (("superdiag", above), ("maindiag", main), ("subdiag", below)):
        require_shape(name, band, (count, 1, size))
    if not size:
        return rhs

    def term(band: Value, offset: int) -> Value:
        start, stop = max(-offset, 0), size - max(offset, 0)
        weights = hlo.slice_axis(hlo.swap_last_axes(band), ROWS, start, stop)
        product = weights * hlo.slice_axis(rhs, ROWS, start + offset, stop + offset)
        return hlo.pad(product, 0, [0, start, 0], [0, size - stop, 0])

    return term(main, 0) + term(above, 1) + term(below, -1)


@op("TridiagonalMatMul", inputs=["superdiag: T", "maindiag: T", "subdiag: T", "rhs: T"], outputs=["output: T"], T=TYPES)
def tridiagonal_matmul(*operands: Value) -> Value:
    return on_stacks(_multiply, *operands)[0]


def _entry(equation: Value, column: int) -> Value:
    return hlo.slice_axis(equation, COLUMNS, column, column + 1)


def _right_side(equation: Value) -> Value:
    return hlo.slice_axis(equation, COLUMNS, 3, equation.shape[COLUMNS])


def _advanced(equation: Value) -> Value:
    """An equation is three neighbouring coefficients and its right side. This drops the first coefficient."""
    coefficients = hlo.pad(hlo.slice_axis(equation, COLUMNS, 1, 3), 0, [0, 0, 0], [0, 0, 1])
    return hlo.concatenate([coefficients, _right_side(equation)], COLUMNS)


def _solve(diagonals: Value, rhs: Value, pivoting: bool, perturb: bool) -> Value:
    count, size, width = rhs.shape
    require_shape("diagonals", diagonals, (count, 3, size))
    if not rhs.size:
        return rhs
    bands = hlo.swap_last_axes(hlo.reverse(diagonals, [ROWS]))
    column = stacks.positions(bands, ROWS) + stacks.positions(bands, COLUMNS) - 1
    bands = hlo.select((column >= 0) & (column < size), bands, 0)
    equations = hlo.concatenate([bands, rhs], COLUMNS)

    def eliminate(k: Value, pending: Value, upper: Value) -> list[Value]:
        following = line(equations, ROWS, k + 1)
        if pivoting:
            swapped = abs(_entry(following, 0)) > abs(_entry(pending, 0))
            pending, following = hlo.select(swapped, following, pending), hlo.select(swapped, pending, following)
        factor = hlo.select(hlo.equal(_entry(following, 0), 0), 0, _entry(following, 0) / _entry(pending, 0))
        return [_advanced(following - factor * pending), with_line(upper, ROWS, k, pending)]

    last, upper = stacks.repeat(size - 1, eliminate, [_advanced(line(equations, ROWS, 0)), hlo.full_like(equations, 0)])
    upper = with_line(upper, ROWS, size - 1, last)
    pivots = _entry(upper, 0)
    if perturb:
        least = stacks.normalized(bands)[1] * float(dtypes.finfo(rhs.dtype).eps)
        pivots = hlo.select(abs(pivots) < least, stacks.phase(pivots) * hlo.convert(least, rhs.dtype), pivots)

    def substitute(done: Value, x: Value) -> Value:
        k = size - 1 - done
        equation = line(upper, ROWS, k)
        known = _entry(equation, 1) * line(x, ROWS, k + 1) + _entry(equation, 2) * line(x, ROWS, k + 2)
        return with_line(x, ROWS, k, (_right_side(equation) - known) / line(pivots, ROWS, k))

    (x,) = stacks.repeat(size, substitute, [hlo.zeros((count, size + 2, width), rhs.dtype)])
    singular = stacks.largest(-abs(pivots)) >= 0
    return hlo.select(singular, np.nan, hlo.slice_axis(x, ROWS, 0, size))


@op(
    "TridiagonalSolve",
    inputs=["diagonals: T", "rhs: T"],
    outputs=["output: T"],
    attrs={"partial_pivoting": True, "perturb_singular": False},
    T=TYPES,
)
def tridiagonal_solve(diagonals: Value, rhs: Value, *, partial_pivoting: bool, perturb_singular: bool) -> Value:
    require(partial_pivoting or not perturb_singular, "perturb_singular needs partial_pivoting")
    return on_stacks(lambda bands, b: _solve(bands, b, partial_pivoting, perturb_singular), diagonals, rhs)[0]
