"""Eigenvalues of symmetric matrices: reflections make one tridiagonal, and the implicit QR algorithm finishes.

The reflections and rotations are those of `hlo/linalg/eigen.py`, so that the vectors have TensorFlow's signs.
"""

from __future__ import annotations

import math

from tensorkiln.backends.cpu.kernels import services
from tensorkiln.backends.cpu.kernels.kernel import Kernel
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.backends.cpu.kernels.routines.linalg import householder, matrices, rotations
from tensorkiln.backends.cpu.kernels.routines.linalg.batches import Batch, dense
from tensorkiln.backends.cpu.kernels.routines.linalg.householder import Reflections
from tensorkiln.backends.cpu.kernels.routines.linalg.matrices import Matrix, strip, strip_width, strips
from tensorkiln.backends.cpu.kernels.routines.linalg.rotations import Basis, Diagonals
from tensorkiln.backends.cpu.kernels.subroutines import Machine, Subroutine
from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import I64, U8
from tensorkiln.hlo.routines.linalg import Eigh
from tensorkiln.support.target import Target


def _update_and_multiply(
    on: Machine, a: Matrix, first: k.Number, size: k.Number, vectors: tuple[k.Pointer, ...], product: k.Pointer
) -> None:
    """In one pass over the rows from `first` on, takes v w^T + w v^T from `a`, and adds what is left times x."""
    v, w, x = vectors

    def update_pair(top: k.Number) -> None:
        rows, own = [(a.row(i), -v[i], -w[i], x[i]) for i in (top, top + 1)], matrices.strip_start(on, top)
        totals = [k.Variable(matrices.zero_strip(on)) for _ in rows]

        def update(j: k.Number, is_mirrored: bool) -> None:
            v_part, w_part, x_part, mirrored = (strip(on, vector, j) for vector in (v, w, x, product))
            for (row, minus_v, minus_w, weight), total in zip(rows, totals):
                row[j] = new = k.fma(minus_v, w_part, k.fma(minus_w, v_part, strip(on, row, j)))
                total.value, mirrored = k.fma(new, x_part, total.value), k.fma(new, weight, mirrored)
            if is_mirrored:
                product[j] = mirrored

        # The square on the diagonal is kept whole. Each element after it also stands for its mirror image.
        update(own, is_mirrored=False)
        for j in k.loop(own + strip_width(on), size, strip_width(on)):
            update(j, is_mirrored=True)
        for step, total in enumerate(totals):
            product[top + step] = product[top + step] + matrices.fold_lanes(total.value)

    for top in k.loop(first & -2, size, 2):
        update_pair(top)


@Subroutine
def _tridiagonalize(on: Machine, a: Matrix, reflections: Reflections, diagonals: Diagonals, spare: Matrix) -> None:
    """Each step leaves its change to the matrix for the next, which passes over it anyway."""
    (main, beside, size), w, product, timeout = diagonals, spare.row(0), spare.row(1), services.Timeout()
    # Row j needs reflection j + 1, so the first does nothing.
    reflections.factors[0] = 0
    for vector in (w, reflections.vectors.row(0)):
        matrices.clear_row(on, vector, 0, size)
    for j in k.loop(size):
        row, v, x = a.row(j), reflections.vectors.row(j), reflections.vectors.row(j + 1)
        for start in strips(on, j, size):
            row[start] = k.fma(-v[j], strip(on, w, start), k.fma(-w[j], strip(on, v, start), strip(on, row, start)))
        main[j], beside[j] = row[j], 0
        k.leave_if(j + 1 >= size)
        householder.clear_after(on, reflections, j + 1, row)
        beside[j], factor = row[j + 1], reflections.factors[j + 1]
        matrices.clear_row(on, product, j + 1, size)
        _update_and_multiply(on, a, j + 1, size, (v, w, x), product)
        along = matrices.dot(on, product, x, j + 1, size) * factor * -0.5
        for start in strips(on, j + 1, size):
            new = k.fma(along, strip(on, x, start), strip(on, product, start)) * factor
            w[start] = k.select(matrices.distances(on, start, j) > 0, new, 0)
        timeout.spend((size - j) * (size - j))


@Subroutine
def _diagonalize(on: Machine, diagonals: Diagonals, bases: tuple[Basis, ...], converged: k.Pointer) -> None:
    main, beside, _ = diagonals

    def is_negligible(x: k.Number, neighbours: k.Number) -> k.Number:
        relative = x * (1 / matrices.epsilon(on))
        return ~(relative * relative > neighbours)

    def sweep(number: k.Number, start: k.Number, stop: k.Number) -> k.Number:
        shift = rotations.wilkinson_shift(on, main[stop - 1], beside[stop - 1], main[stop])
        x, bulge, last = k.Variable(main[start] - shift), k.Variable(beside[start]), k.Variable(start)
        for i in k.loop(start, stop):
            k.leave_if(bulge.value.eq(0))
            rotation, length = rotations.givens(on, x.value, bulge.value)
            with k.when(i > start):
                beside[i - 1] = length
            left, right = rotation.apply(main[i], beside[i]), rotation.apply(beside[i], main[i + 1])
            (main[i], x.value), (_, main[i + 1]) = rotation.apply(left[0], right[0]), rotation.apply(left[1], right[1])
            beside[i], bulge.value, beside[i + 1] = x.value, rotation.sin * beside[i + 1], rotation.cos * beside[i + 1]
            last.value = i + 1
            for basis in bases:
                basis.note(number, i, rotation)
        return last.value

    converged[0] = k.convert(rotations.diagonalize(on, diagonals, bases, is_negligible, sweep), U8)


@kernel(Eigh)
def eigh(it: Eigh, target: Target) -> Kernel:
    size, batch = it.operands[0].shape[-1], Batch(it, target)
    kept = size if it.with_vectors else 0
    copy, spare, both, order = batch.area(size + 1, size), batch.area(2, size), batch.area(2, size), batch.area(2, size)
    reflections_in, basis_in = householder.plan_reflections(batch, size, size, kept), rotations.plan_basis(batch, kept)

    def decompose(on: Machine, memory: k.Pointer, scale: k.Number, *results: k.Pointer) -> None:
        (values, vectors, converged), side = results, k.as_number(size)
        a, reflections, basis = copy.matrix(memory), reflections_in(memory), basis_in(memory)
        diagonals, places = (
            Diagonals(both.vector(memory), both.matrix(memory).row(1), side),
            order.vector(memory).cast(I64),
        )
        _tridiagonalize(on, a, reflections, diagonals, spare.matrix(memory))
        if it.with_vectors:
            householder.multiply_out(on, reflections, side, a, side)
            # TensorFlow has a closed form for 3 rows, whose first element beside the diagonal is positive.
            with k.when(side.eq(3)), k.when((diagonals.beside[0] < 0) & reflections.factors[1].ne(0)):
                diagonals.beside[0] = -diagonals.beside[0]
                for i in (1, 2):
                    a.row(i)[0] = -strip(on, a.row(i))
            rotations.pack(on, basis, a)
        _diagonalize(on, diagonals, (basis,) * it.with_vectors, converged)
        rotations.ascending_order(on, places, diagonals.main, side)
        for j in k.loop(size):
            values[j] = diagonals.main[places[j]] * scale
        if it.with_vectors:
            rotations.unpack(on, a, basis, places)
            matrices.transpose(on, dense(vectors, size), a, side, side)

    def emit(
        on: Machine, memory: k.Pointer, matrix: k.Pointer, values: k.Pointer, vectors: k.Pointer, converged: k.Pointer
    ) -> None:
        a, side, scale = copy.matrix(memory), k.as_number(size), k.stack_array(on.dtype, 1)
        matrices.clear(on, a, side + 1, side)
        matrices.mirror_lower(on, a, dense(matrix, size), side)
        matrices.normalize(on, a, side, side, scale)
        with k.when((scale[0] > 0) & (side > 1)):
            decompose(on, memory, scale[0], values, vectors, converged)
        with k.otherwise():
            converged[0] = 1
            for j in k.loop(size):
                values[j] = k.select(side > 1, math.nan, matrix[0])
            for j in k.loop(kept * size):
                vectors[j] = k.select(side > 1, math.nan, k.constant(1, on.dtype))

    return batch.kernel((4 if it.with_vectors else 1) * size * size * size, emit)
