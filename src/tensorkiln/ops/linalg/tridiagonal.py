"""Products and systems with a tridiagonal matrix."""

from __future__ import annotations

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.hlo import Value
from tensorkiln.hlo.linalg import stacks
from tensorkiln.hlo.linalg.stacks import COLUMNS, ROWS, line, with_line
from tensorkiln.hlo.sizes import identical
from tensorkiln.ops.linalg.batches import TYPES, on_stacks
from tensorkiln.ops.preconditions import require, require_shape
from tensorkiln.ops.registry import Lowerings

op = Lowerings(__name__)


def _multiply(above: Value, main: Value, below: Value, rhs: Value) -> Value:
    count, size, _ = rhs.shape
    for name, band in (("superdiag", above), ("maindiag", main), ("subdiag", below)):
        require_shape(name, band, (count, 1, size))

    def term(band: Value, offset: int) -> Value:
        source = stacks.positions(rhs, ROWS) + offset
        product = hlo.swap_last_axes(band) * hlo.pad(rhs, 0, [0, -offset, 0], [0, offset, 0])
        return hlo.select((source >= 0) & (source < size), product, 0) if offset else product

    return term(main, 0) + term(above, 1) + term(below, -1)


@op("TridiagonalMatMul", inputs=["superdiag: T", "maindiag: T", "subdiag: T", "rhs: T"], outputs=["output: T"], T=TYPES)
def tridiagonal_matmul(*operands: Value) -> Value:
    return on_stacks(_multiply, *operands)[0]


def _entry(equation: Value, column: int) -> Value:
    return hlo.slice_axis(equation, COLUMNS, column, column + 1)


def _right_side(equation: Value) -> Value:
    return hlo.slice_axis(equation, COLUMNS, 3, equation.shape[COLUMNS])


def _drop_first_coefficient(equation: Value) -> Value:
    """Drops an equation's first coefficient. An equation is three neighbouring coefficients and its right side."""
    # Subtracting from -0 negates even a zero, whose sign decides which way a pivot is perturbed.
    coefficients = hlo.pad(hlo.slice_axis(equation, COLUMNS, 1, 3), -np.zeros((), equation.dtype), [0, 0, 0], [0, 0, 1])
    return hlo.concatenate([coefficients, _right_side(equation)], COLUMNS)


def _initial_perturbation(bands: Value, upper: Value) -> Value:
    """Returns one rounding error of the largest coefficient. TensorFlow leaves out the factor's last row but one."""
    factor, limits = abs(hlo.slice_axis(upper, COLUMNS, 0, 3)), dtypes.finfo(dtypes.real_part(upper.dtype))
    counted = hlo.select(hlo.equal(stacks.positions(factor, ROWS), factor.shape[ROWS] - 2), 0, factor)
    largest = hlo.maximum(stacks.largest(counted), stacks.largest(abs(line(bands, ROWS, 0))))
    return hlo.maximum(largest * float(limits.eps), float(limits.tiny))


def _perturbed(pivot: Value, dividend: Value, perturbation: Value) -> Value:
    """Moves `pivot` away from zero, in steps that double, until dividing by it cannot overflow."""
    least = stacks.largest(abs(dividend)) * float(dtypes.finfo(perturbation.dtype).tiny)

    def is_too_small(x: Value) -> Value:
        return hlo.equal(x, 0) | ((abs(x) < 1) & (abs(x) < least))

    def move(x: Value, step: Value) -> list[Value]:
        return [hlo.select(is_too_small(x), x + hlo.convert(step, x.dtype), x), step * 2]

    step = hlo.select(
        1 / stacks.real_part(pivot) < 0, -perturbation, perturbation
    )  # The reciprocal shows a zero's sign.
    return hlo.while_loop(lambda x, _: hlo.reduce_any(is_too_small(x)), move, [pivot, step])[0]


def _solve(diagonals: Value, rhs: Value, pivoting: bool, perturb: bool) -> Value:
    count, size, width = rhs.shape
    require_shape("diagonals", diagonals, (count, 3, size))
    if identical(rhs.size, 0):
        return rhs
    bands = hlo.swap_last_axes(hlo.reverse(diagonals, [ROWS]))
    column = stacks.positions(bands, ROWS) + stacks.positions(bands, COLUMNS) - 1
    bands = hlo.select((column >= 0) & (column < size), bands, 0)
    equations = hlo.concatenate([bands, rhs], COLUMNS)

    def eliminate(k: Value, pending: Value, scale: Value, upper: Value) -> list[Value]:
        following = line(equations, ROWS, k + 1)
        if pivoting:
            pivot, rival = abs(_entry(pending, 0)), abs(_entry(following, 0))
            if perturb:  # Each candidate is weighed against the row that it came from, as in LAPACK's xLAGTF.
                its_scale = line(scales, ROWS, k + 1)
                swapped = rival / its_scale > hlo.select(hlo.equal(pivot, 0), 0, pivot / scale)
                scale = hlo.select(swapped, scale, its_scale)
            else:
                swapped = rival > pivot
            pending, following = hlo.select(swapped, following, pending), hlo.select(swapped, pending, following)
        top, bottom = _entry(pending, 0), _entry(following, 0)
        factor = hlo.select(hlo.equal(top, 0) & hlo.equal(bottom, 0), 0, bottom / top)
        # As TensorFlow writes it, which for complex numbers gives a zero another sign.
        is_fill = hlo.equal(stacks.positions(pending, COLUMNS), 2)
        reduced = hlo.select(is_fill, following + -factor * pending, following - factor * pending)
        return [_drop_first_coefficient(reduced), scale, with_line(upper, ROWS, k, pending)]

    scales = stacks.total(abs(bands), COLUMNS)
    start = [_drop_first_coefficient(line(equations, ROWS, 0)), line(scales, ROWS, 0), hlo.full_like(equations, 0)]
    last, _, upper = stacks.repeat(size - 1, eliminate, start)
    upper = with_line(upper, ROWS, size - 1, last)
    perturbation = _initial_perturbation(bands, upper)

    def substitute(done: Value, x: Value) -> Value:
        k = size - 1 - done
        equation = line(upper, ROWS, k)
        near, far = (_entry(equation, offset) * line(x, ROWS, k + offset) for offset in (1, 2))
        rest, pivot = _right_side(equation) - near - far, _entry(equation, 0)
        return with_line(x, ROWS, k, rest / (_perturbed(pivot, rest, perturbation) if perturb else pivot))

    (x,) = stacks.repeat(size, substitute, [hlo.zeros((count, size + 2, width), rhs.dtype)])
    x = hlo.slice_axis(x, ROWS, 0, size)
    return x if perturb else hlo.select(stacks.largest(-abs(_entry(upper, 0))) >= 0, np.nan, x)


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
