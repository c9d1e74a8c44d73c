"""Cholesky's factorisation, by halves. It works on the rows of the upper factor, and writes their transposes out."""

from __future__ import annotations

import math

from tensorkiln.backends.cpu.kernels.kernel import Kernel
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.backends.cpu.kernels.routines.linalg import matrices
from tensorkiln.backends.cpu.kernels.routines.linalg.batches import Batch, dense
from tensorkiln.backends.cpu.kernels.routines.linalg.matrices import Matrix, padded, strip, strip_width
from tensorkiln.backends.cpu.kernels.routines.linalg.products import Extents, subtract_banded_product
from tensorkiln.backends.cpu.kernels.routines.linalg.triangular import solve_lower
from tensorkiln.backends.cpu.kernels.subroutines import Machine, Subroutine
from tensorkiln.codegen import loops as k
from tensorkiln.hlo.routines.linalg import Cholesky
from tensorkiln.support.target import Target


def _factor_strip(on: Machine, upper: Matrix, lower: Matrix, size: k.Number, failed: k.Pointer) -> None:
    for j in k.loop(size):
        pivot = upper.row(j)[j]
        with k.when(pivot <= 0, likely=False):
            failed[0] = 1
        lower.row(j)[j] = root = k.sqrt(pivot)
        upper.row(j)[0] = row = strip(on, upper.row(j)) / root
        for i in k.loop(j + 1, size):
            multiplier = upper.row(j)[i]
            lower.row(i)[j], lower.row(j)[i] = multiplier, 0
            upper.row(i)[0] = k.fma(-multiplier, row, strip(on, upper.row(i)))


@Subroutine
def _write_out(
    on: Machine, upper: Matrix, lower: Matrix, half: k.Number, rest: k.Number, begin: k.Number, end: k.Number
) -> None:
    """Writes both blocks beside the diagonal, for some strips of the first half."""
    first, stop = begin * strip_width(on), end * strip_width(on)
    matrices.transpose(on, lower.at(half, first), upper.at(first, half), stop - first, rest)
    for i in k.loop(first, stop):
        k.zero_bytes(lower.row(i) + half, rest * on.dtype.itemsize)


@Subroutine
def _factor(on: Machine, upper: Matrix, lower: Matrix, size: k.Number, failed: k.Pointer) -> None:
    with k.when(size <= strip_width(on)):
        _factor_strip(on, upper, lower, size, failed)
    with k.otherwise():
        half = padded(on, size // 2)
        rest, beside, corner = size - half, upper.at(0, half), upper.at(half, half)
        _factor(on, upper, lower, half, failed)
        solve_lower(on, lower.view, beside, half, rest)
        _write_out.share_out(on, half // strip_width(on), 2 * half * rest, upper, lower, half, rest)
        subtract_banded_product(on, corner, lower.at(half, 0).view, beside, Extents(rest, rest, half), k.constant(0))
        _factor(on, corner, lower.at(half, half), rest, failed)


@kernel(Cholesky)
def cholesky(it: Cholesky, target: Target) -> Kernel:
    size, batch = it.operands[0].shape[-1], Batch(it, target)
    transposed = batch.area(size, size)

    def emit(on: Machine, memory: k.Pointer, a: k.Pointer, factor: k.Pointer, failed: k.Pointer) -> None:
        upper, lower, side = transposed.matrix(memory), dense(factor, size), k.as_number(size)
        failed[0] = 0
        matrices.mirror_lower(on, upper, dense(a, size), side)
        _factor(on, upper, lower, side, failed)
        for i in k.loop(k.select(failed[0].eq(0), 0, side)):
            matrices.fill(lower.row(i), i + 1, math.nan)

    return batch.kernel(size * size * size // 6, emit)
