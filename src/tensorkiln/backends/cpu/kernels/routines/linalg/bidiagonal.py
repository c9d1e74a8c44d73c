"""Golub and Kahan's singular values of a square matrix: reflections make it bidiagonal, and rotations finish."""

from __future__ import annotations

import math

from tensorkiln.backends.cpu.kernels import services
from tensorkiln.backends.cpu.kernels.routines.linalg import householder, matrices, rotations
from tensorkiln.backends.cpu.kernels.routines.linalg.householder import Reflections
from tensorkiln.backends.cpu.kernels.routines.linalg.matrices import Matrix, strip, strips
from tensorkiln.backends.cpu.kernels.routines.linalg.rotations import Basis, Diagonals, Rotation, givens
from tensorkiln.backends.cpu.kernels.subroutines import Machine, Subroutine
from tensorkiln.codegen import loops as k

SPARE_ROWS = 3
# An element is noise below this many epsilons of the largest one.
_NOISE = 1 / 8


def _finish_step(
    on: Machine, a: Matrix, j: k.Number, size: k.Number, u: k.Pointer, right: Reflections, spare: Matrix
) -> None:
    """In one pass over the rows from j on, takes u y^T from `a` and applies reflection j on the right.

    It also notes column j, and adds up the rows after row j, each times its element of that column.
    """
    (y, column, weighted), v, factor = map(spare.row, range(SPARE_ROWS)), right.vectors.row(j), right.factors[j]
    overlap = matrices.dot(on, y, v, j, size)
    matrices.clear_row(on, weighted, j, size)
    for top in k.loop(j & -2, size, 2):
        numbers = top, top + 1
        rows, totals = [a.row(i) for i in numbers], [k.Variable(matrices.zero_strip(on)) for _ in numbers]
        for start in strips(on, j, size):
            for row, total in zip(rows, totals):
                total.value = k.fma(strip(on, row, start), strip(on, v, start), total.value)
        weights = []
        for i, row, total in zip(numbers, rows, totals):
            of_y = -u[i]
            of_v = k.fma(of_y, overlap, matrices.fold_lanes(total.value)) * -factor
            column[i] = element = k.fma(of_y, y[j], row[j]) + of_v
            weights.append((of_y, of_v, k.select(i > j, element, 0)))
        for start in strips(on, j, size):
            y_part, v_part, part = (strip(on, vector, start) for vector in (y, v, weighted))
            for row, (of_y, of_v, element) in zip(rows, weights):
                row[start] = new = k.fma(of_v, v_part, k.fma(of_y, y_part, strip(on, row, start)))
                part = k.fma(element, new, part)
            weighted[start] = part


@Subroutine
def bidiagonalize(
    on: Machine, a: Matrix, left: Reflections, right: Reflections, diagonals: Diagonals, spare: Matrix
) -> None:
    """Makes `a` upper bidiagonal. It must have a row of zeros after its last."""
    (main, beside, size), timeout = diagonals, services.Timeout()
    y, column, weighted = map(spare.row, range(SPARE_ROWS))
    # Row j needs reflection j + 1 on the right, so the first does nothing.
    right.factors[0] = 0
    for vector in (y, column, left.vectors.row(0), right.vectors.row(0)):
        matrices.clear_row(on, vector, 0, size)
    for j in k.loop(size):
        _finish_step(on, a, j, size, left.vectors.row(k.maximum(j - 1, 0)), right, spare)
        head, row = column[j], a.row(j)
        householder.clear_after(on, left, j, column)
        main[j], beside[j], factor = column[j], 0, left.factors[j]
        k.leave_if(j + 1 >= size)
        reciprocal = k.select(factor.eq(0), 0, 1 / (head - main[j]))
        for start in strips(on, j + 1, size):
            old = strip(on, row, start)
            change = k.fma(strip(on, weighted, start), reciprocal, old) * factor
            y[start], row[start] = k.select(matrices.distances(on, start, j) > 0, change, 0), old - change
        householder.clear_after(on, right, j + 1, row)
        beside[j] = row[j + 1]
        timeout.spend((size - j) * (size - j))


class _Sweeps:
    """Emits the sweeps over a block. `bases` has those of the left and the right vectors, or none."""

    def __init__(self, on: Machine, diagonals: Diagonals, bases: tuple[Basis, ...], number: k.Number) -> None:
        self._on, self._diagonals, self._bases, self._number = on, diagonals, bases, number

    def _note(self, row: k.Number, left: Rotation, right: Rotation) -> None:
        for basis, rotation in zip(self._bases, (left, right)):
            basis.note(self._number, row, rotation)

    def shifted(self, start: k.Number, stop: k.Number) -> None:
        on, (main, beside, _) = self._on, self._diagonals
        before, coupling, corner = main[stop - 1], beside[stop - 1], main[stop]
        above = k.select(stop - 1 > start, beside[k.maximum(stop - 2, 0)], 0)
        squares = k.fma(before, before, above * above), before * coupling, k.fma(corner, corner, coupling * coupling)
        shift = rotations.wilkinson_shift(on, *squares)
        x, bulge = k.Variable(k.fma(main[start], main[start], -shift)), k.Variable(main[start] * beside[start])
        for i in k.loop(start, stop):
            right, length = givens(on, x.value, bulge.value)
            with k.when(i > start):
                beside[i - 1] = length
            head, after = right.apply(main[i], beside[i])
            left, main[i] = givens(on, head, right.sin * main[i + 1])
            x.value, main[i + 1] = left.apply(after, right.cos * main[i + 1])
            bulge.value, beside[i + 1] = left.sin * beside[i + 1], left.cos * beside[i + 1]
            self._note(i, left, right)
        beside[stop - 1] = x.value

    def unshifted(self, start: k.Number, stop: k.Number) -> None:
        """Demmel and Kahan's sweep, which subtracts nothing. It moves a zero on the diagonal to the end."""
        on, (main, beside, _) = self._on, self._diagonals
        right_cos, left_cos, left_sin = (k.Variable(k.constant(x, on.dtype)) for x in (1, 1, 0))
        for i in k.loop(start, stop):
            right, length = givens(on, main[i] * right_cos.value, beside[i])
            with k.when(i > start):
                beside[i - 1] = left_sin.value * length
            left, main[i] = givens(on, left_cos.value * length, right.sin * main[i + 1])
            right_cos.value, left_cos.value, left_sin.value = right.cos, *left
            self._note(i, left, right)
        last = main[stop] * right_cos.value
        main[stop], beside[stop - 1] = last * left_cos.value, last * left_sin.value


@Subroutine
def diagonalize(on: Machine, diagonals: Diagonals, bases: tuple[Basis, ...]) -> None:
    """Leaves the singular values on the diagonal, with any signs. They are NaN if the sweeps do not converge."""
    (main, beside, size), epsilon = diagonals, matrices.epsilon(on)
    largest = k.Variable(k.constant(0, on.dtype))
    for i in k.loop(size):
        largest.value = k.maximum(k.maximum(k.absolute(main[i]), k.absolute(beside[i])), largest.value)
    noise = largest.value * (epsilon * _NOISE)

    def is_negligible(x: k.Number, neighbours: k.Number) -> k.Number:
        return ~(k.absolute(x) > k.maximum(neighbours * (epsilon / 2), noise))

    def sweep(number: k.Number, start: k.Number, stop: k.Number) -> k.Number:
        sweeps, least = _Sweeps(on, diagonals, bases, number), k.Variable(largest.value)
        for i in k.loop(start, stop + 1):
            least.value = k.minimum(k.absolute(main[i]), least.value)
        with k.when(least.value > noise):
            sweeps.shifted(start, stop)
        with k.otherwise():
            sweeps.unshifted(start, stop)
        return stop

    with k.when(~rotations.diagonalize(on, diagonals, bases, is_negligible, sweep)):
        matrices.fill(main, size, math.nan)
