"""Gaussian elimination with partial pivoting, by halves of the columns."""

from __future__ import annotations

from typing import NamedTuple

from tensorkiln.backends.cpu.kernels.kernel import Kernel
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.backends.cpu.kernels.routines.linalg import matrices
from tensorkiln.backends.cpu.kernels.routines.linalg.batches import Batch, dense
from tensorkiln.backends.cpu.kernels.routines.linalg.matrices import Matrix, padded, strip, strip_width
from tensorkiln.backends.cpu.kernels.routines.linalg.products import Extents, subtract_product
from tensorkiln.backends.cpu.kernels.routines.linalg.triangular import solve_lower
from tensorkiln.backends.cpu.kernels.subroutines import Machine, Subroutine
from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import I32
from tensorkiln.hlo.routines.linalg import Lu
from tensorkiln.support.target import Target

# Up to this size TensorFlow uses no products, so the same roundings find the zeros that it finds.
_MAX_UNSPLIT = 16


class _Factors(NamedTuple):
    a: Matrix
    size: k.Number
    order: k.Pointer
    sign: k.Pointer


def _swap_in_pivot(on: Machine, factors: _Factors, j: k.Number) -> None:
    """Takes the first largest element from the diagonal down. NaN never wins."""
    a, size, order, sign = factors
    largest, chosen = k.Variable(k.constant(0, on.dtype)), k.Variable(j)
    for i in k.loop(j, size):
        magnitude = k.absolute(a.row(i)[j])
        chosen.value = k.select(magnitude > largest.value, i, chosen.value)
        largest.value = k.maximum(magnitude, largest.value)
    other = chosen.value
    matrices.swap_rows(on, a.row(j), a.row(other), size)
    order[j], order[other] = order[other], order[j]
    sign[0] = k.select(other > j, -sign[0], sign[0])


def _eliminate(on: Machine, factors: _Factors, first: k.Number, stop: k.Number) -> None:
    a, size = factors.a, factors.size
    for j in k.loop(first, k.minimum(stop, size - 1)):
        _swap_in_pivot(on, factors, j)
        start, pivot = matrices.strip_start(on, j), a.row(j)[j]
        divisor, distances = k.select(pivot.eq(0), 1, pivot), matrices.distances(on, start, j)
        pivot_row = strip(on, a.row(j), start)
        # An FMA would leave a residue where TensorFlow finds the zero that marks a singular matrix.
        for i in k.loop(j + 1, size):
            old, multiplier = strip(on, a.row(i), start), a.row(i)[j] / divisor
            left = k.select(distances.eq(0), multiplier, old)
            a.row(i)[start] = k.select(distances > 0, old - multiplier * pivot_row, left)
        for later in k.loop(start + strip_width(on), stop, strip_width(on)):
            for i in k.loop(j + 1, size):
                a.row(i)[later] = strip(on, a.row(i), later) - a.row(i)[j] * strip(on, a.row(j), later)


@Subroutine
def _factor(on: Machine, factors: _Factors, first: k.Number, stop: k.Number) -> None:
    """Factors these columns, which all earlier ones have been taken out of."""
    a, size = factors.a, factors.size
    with k.when((stop - first <= strip_width(on)) | (size <= _MAX_UNSPLIT)):
        _eliminate(on, factors, first, stop)
    with k.otherwise():
        half = padded(on, (stop - first) // 2)
        middle, beside = first + half, a.at(first, first + half)
        _factor(on, factors, first, middle)
        solve_lower(on, a.at(first, first).view, beside, half, stop - middle, is_unit=True)
        extents = Extents(size - middle, stop - middle, half)
        subtract_product(on, a.at(middle, middle), a.at(middle, first).view, beside, extents)
        _factor(on, factors, middle, stop)


@kernel(Lu)
def lu(it: Lu, target: Target) -> Kernel:
    size, batch = it.operands[0].shape[-1], Batch(it, target)
    copy = batch.area(size, size)

    def emit(
        on: Machine, memory: k.Pointer, a: k.Pointer, result: k.Pointer, order: k.Pointer, sign: k.Pointer
    ) -> None:
        factors, side = copy.matrix(memory), k.as_number(size)
        matrices.load(on, factors, dense(a, size), side, side)
        sign[0] = 1
        for i in k.loop(size):
            order[i] = k.convert(i, I32)
        _factor(on, _Factors(factors, side, order, sign), k.constant(0), side)
        matrices.store(on, dense(result, size), factors, side, side)

    return batch.kernel(size * size * size // 3, emit)
