"""Eigenvalues of general real matrices: reflections make a Hessenberg matrix, and Francis's QR algorithm finishes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorkiln import dtypes
from tensorkiln.backends.cpu.kernels import services
from tensorkiln.backends.cpu.kernels.kernel import Kernel
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.backends.cpu.kernels.routines.linalg import householder, matrices
from tensorkiln.backends.cpu.kernels.routines.linalg.batches import Batch, dense
from tensorkiln.backends.cpu.kernels.routines.linalg.householder import Reflections
from tensorkiln.backends.cpu.kernels.routines.linalg.matrices import Matrix, strip, strips
from tensorkiln.backends.cpu.kernels.subroutines import Machine, Subroutine
from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import U8
from tensorkiln.hlo.routines.eigenvalues import ODD_CENTRE, ODD_PRODUCT, STALLED_SWEEPS, SWEEPS_A_ROW, Eigenvalues
from tensorkiln.support.target import Target


@Subroutine
def _reduce_rows(on: Machine, a: Matrix, reflections: Reflections, sums: k.Pointer) -> None:
    """Changes the basis so that each row ends just after the diagonal."""
    size, timeout = reflections.length, services.Timeout()
    for j in k.loop(1, size - 1):
        householder.clear_after(on, reflections, j, a.row(j - 1))
        householder.reflect(on, reflections, j, a.at(j, 0), size - j)
        vector, factor = reflections.vectors.row(j), reflections.factors[j]
        matrices.clear_row(on, sums, 0, size)
        for i in k.loop(j, size):
            for start in strips(on, 0, size):
                sums[start] = k.fma(vector[i], strip(on, a.row(i), start), strip(on, sums, start))
        for i in k.loop(j, size):
            weight = vector[i] * -factor
            for start in strips(on, 0, size):
                a.row(i)[start] = k.fma(weight, strip(on, sums, start), strip(on, a.row(i), start))
        timeout.spend(size * size)


def _reflect(on: Machine, h: Matrix, start: k.Number, stop: k.Number, j: k.Number, x: Sequence[k.Number]) -> None:
    """Changes the basis of a block from `j` on, so that `x` would have zeros after its first element."""
    tail = x[1] * x[1] if len(x) == 2 else k.fma(x[1], x[1], x[2] * x[2])
    image = k.Variable(x[0])
    with k.when(tail > float(dtypes.finfo(on.dtype).tiny), likely=True):
        norm = k.sqrt(k.fma(x[0], x[0], tail))
        image.value = k.select(x[0] >= 0, -norm, norm)
        gap = x[0] - image.value
        vector, weights = [y / gap for y in x[1:]], [y / image.value for y in (gap, *x[1:])]

        def reflected(parts: Sequence[k.Number]) -> list[k.Number]:
            along = parts[0]
            for factor, part in zip(vector, parts[1:]):
                along = k.fma(factor, part, along)
            return [k.fma(weight, along, part) for weight, part in zip(weights, parts)]

        # The strips also cover zeros before the block's columns, and after them what is no longer needed.
        rows = [h.row(j + step) for step in range(len(x))]
        for column in strips(on, j, stop):
            for row, new in zip(rows, reflected([strip(on, row, column) for row in rows])):
                row[column] = new
        # The lowest rows come first, since the next reflection waits for them.
        last = k.minimum(j + 3, stop - 1)
        for done in k.loop(last + 1 - start):
            row = h.at(last - done, j).data
            for step, new in enumerate(reflected([row[step] for step in range(len(x))])):
                row[step] = new
    with k.when(j > start):
        for step in range(len(x)):
            h.row(j + step)[j - 1] = 0 if step else image.value


def _sweep(on: Machine, h: Matrix, start: k.Number, stop: k.Number, is_stalled: k.Number) -> None:
    top, end = h.at(start, start).view.element, h.at(stop, stop).view.element
    size = k.absolute(end(-1, -2)) + k.absolute(end(-2, -3))
    r, s = (k.select(is_stalled, end(-1, -1) + size * ODD_CENTRE, end(i, i)) - top(0, 0) for i in (-1, -2))
    product = k.select(is_stalled, size * size * ODD_PRODUCT, end(-1, -2) * end(-2, -1))
    first = [(r * s - product) / top(1, 0) + top(0, 1), top(1, 1) - top(0, 0) - r - s, top(2, 1)]
    scale = k.absolute(first[0]) + k.absolute(first[1]) + k.absolute(first[2])
    bulge = [k.Variable(x / scale) for x in first]
    for j in k.loop(start, stop - 2):
        _reflect(on, h, start, stop, j, [x.value for x in bulge])
        for step, x in enumerate(bulge):
            x.value = h.row(k.minimum(j + 1 + step, stop - 1))[j]
    _reflect(on, h, start, stop, stop - 2, [x.value for x in bulge[:2]])


def _store_pair(block: Matrix, real: k.Pointer, imaginary: k.Pointer) -> None:
    a, b, c, d = (block.row(i)[j] for i in range(2) for j in range(2))
    half = (a - d) * 0.5
    square = half * half + b * c
    root = k.sqrt(k.absolute(square))
    with k.when(square < 0):
        real[0] = real[1] = d + half
        imaginary[0], imaginary[1] = root, -root
    with k.otherwise():
        far = half + k.select(half >= 0, root, -root)
        real[0], real[1] = d + far, k.select(far.eq(0), d, d - b * c / far)
        imaginary[0] = imaginary[1] = 0


@Subroutine
def _iterate(on: Machine, h: Matrix, size: k.Number, real: k.Pointer, imaginary: k.Pointer, done: k.Pointer) -> None:
    stop, sweeps, left = k.Variable(size), k.Variable(0), k.Variable(size * SWEEPS_A_ROW)
    eps, timeout = matrices.epsilon(on), services.Timeout()
    with k.forever():
        k.leave_if(stop.value.eq(0) | left.value.eq(0))
        start = k.Variable(stop.value - 1)
        with k.forever():
            k.leave_if(start.value.eq(0))
            corner = h.at(start.value - 1, start.value - 1)
            neighbours = k.absolute(corner.row(0)[0]) + k.absolute(corner.row(1)[1])
            k.leave_if(k.absolute(corner.row(1)[0]) <= k.maximum(neighbours, k.convert(size, on.dtype) * eps) * eps)
            start.value = start.value - 1
        first, rows = start.value, stop.value - start.value
        with k.when(first > 0):
            h.row(first)[first - 1] = 0
        with k.when(rows > 2):
            _sweep(on, h, first, stop.value, (sweeps.value > 0) & (sweeps.value % STALLED_SWEEPS).eq(0))
            sweeps.value, left.value = sweeps.value + 1, left.value - 1
            timeout.spend(rows * rows)
        with k.otherwise():
            with k.when(rows.eq(1)):
                real[first], imaginary[first] = h.row(first)[first], 0
            with k.otherwise():
                _store_pair(h.at(first, first), real + first, imaginary + first)
            stop.value, sweeps.value = first, 0
    done[0] = k.convert(stop.value.eq(0), U8)


@kernel(Eigenvalues)
def eigenvalues(it: Eigenvalues, target: Target) -> Kernel:
    size, batch = it.operands[0].shape[-1], Batch(it, target)
    transposed, hessenberg, sums = batch.area(size, size), batch.area(size, size), batch.area(1, size)
    reflections_in = householder.plan_reflections(batch, size, size, 0)

    def emit(
        on: Machine, memory: k.Pointer, matrix: k.Pointer, real: k.Pointer, imaginary: k.Pointer, converged: k.Pointer
    ) -> None:
        a, h, side, scale = (
            transposed.matrix(memory),
            hessenberg.matrix(memory),
            k.as_number(size),
            k.stack_array(on.dtype, 1),
        )
        matrices.load_transposed(on, a, dense(matrix, size), side, side)
        matrices.normalize(on, a, side, side, scale)
        converged[0] = 0
        for part in (real, imaginary):
            matrices.fill(part, size, math.nan)
        with k.when(scale[0] > 0):
            _reduce_rows(on, a, reflections_in(memory), sums.vector(memory))
            matrices.load_transposed(on, h, a, side, side)
            _iterate(on, h, side, real, imaginary, converged)
        for j in k.loop(size):
            real[j], imaginary[j] = real[j] * scale[0], imaginary[j] * scale[0]

    return batch.kernel(32 * size * size * size, emit)
