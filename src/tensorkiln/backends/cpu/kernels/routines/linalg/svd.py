"""The singular value decomposition.

It works on the matrix or its transpose, whichever is wide, and first reflects that into a square. So the left vectors
here are the short ones, and the right vectors the long ones.
"""

from __future__ import annotations

import math

from tensorkiln.backends.cpu.kernels.kernel import Kernel
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.backends.cpu.kernels.routines.linalg import bidiagonal, householder, jacobi, matrices, rotations
from tensorkiln.backends.cpu.kernels.routines.linalg.batches import Batch, dense
from tensorkiln.backends.cpu.kernels.routines.linalg.matrices import Matrix, View, strip, strips
from tensorkiln.backends.cpu.kernels.routines.linalg.rotations import Diagonals
from tensorkiln.backends.cpu.kernels.subroutines import Machine
from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import BOOL, I64
from tensorkiln.hlo.linalg.svd import MAX_SEQUENTIAL
from tensorkiln.hlo.routines.linalg import Svd
from tensorkiln.hlo.sizes import at_most, maximum, minimum
from tensorkiln.support.target import Target


def _choose(condition: k.Number, a: Matrix, b: Matrix) -> Matrix:
    return Matrix(k.select(condition, a.data, b.data), k.select(condition, a.stride, b.stride))


class _Svd:
    def __init__(self, it: Svd, batch: Batch) -> None:
        self._it, (_, self._rows, self._columns) = it, it.operands[0].shape
        self._short, self._long = short, long = minimum(self._rows, self._columns), maximum(self._rows, self._columns)
        kept = short if it.with_vectors else 0
        self._long_count = long if it.full else kept
        self._copy = batch.area(maximum(short + 1, self._long_count), long)  # later of the long vectors
        self._outer = householder.plan_reflections(batch, short, long, maximum(short, self._long_count))
        self._inner = [householder.plan_reflections(batch, short, short, kept) for _ in range(2)]
        self._squares = [batch.area(kept, short) for _ in range(2)]
        self._bases = [rotations.plan_basis(batch, kept) for _ in range(2 * it.with_vectors)]
        self._spare, self._diagonals = batch.area(bidiagonal.SPARE_ROWS, short), batch.area(2, short)
        self._order = batch.area(2, short)
        self.multiplications = (long + 4 * short) * short * (short + self._long_count)

    def emit(self, on: Machine, memory: k.Pointer, matrix: k.Pointer, *results: k.Pointer) -> None:
        rows, columns, short, long = map(k.as_number, (self._rows, self._columns, self._short, self._long))
        a, scale = self._copy.matrix(memory), k.stack_array(on.dtype, 1)
        with k.when(rows < columns):
            matrices.load(on, a, dense(matrix, self._columns), rows, columns)
        with k.otherwise():
            matrices.load_transposed(on, a, dense(matrix, self._columns), rows, columns)
        matrices.clear_row(on, a.row(short), 0, short)
        matrices.normalize(on, a, short, long, scale)
        with k.when(scale[0] > 0):
            self._decompose(on, memory, scale[0], *results)
        with k.otherwise():
            for data, x in zip(results, self._it.unpack()):
                matrices.fill(data, math.prod(x.shape[1:]), math.nan)

    def _decompose(self, on: Machine, memory: k.Pointer, scale: k.Number, values: k.Pointer, *bases: k.Pointer) -> None:
        short, both = k.as_number(self._short), self._diagonals.matrix(memory)
        diagonals, order = Diagonals(both.row(0), both.row(1), short), self._order.vector(memory).cast(I64)
        # Without vectors there are no signs to match.
        most_by_jacobi = MAX_SEQUENTIAL if bases else 0
        if bases and not at_most(most_by_jacobi + 1, self._short):
            with k.when(short <= most_by_jacobi):
                self._by_jacobi(on, memory, diagonals)
        if not at_most(self._short, most_by_jacobi):
            with k.when(short > most_by_jacobi):
                self._by_bidiagonal(on, memory, diagonals)
        keys = diagonals.beside
        for i in k.loop(short):
            keys[i] = -k.absolute(diagonals.main[i])
        rotations.ascending_order(on, order, keys, short)
        for i in k.loop(short):
            values[i] = k.absolute(keys[order[i]]) * scale
        if bases:
            self._write_vectors(on, memory, diagonals.main, order, *bases)

    def _by_jacobi(self, on: Machine, memory: k.Pointer, diagonals: Diagonals) -> None:
        a, outer, size = self._copy.matrix(memory), self._outer(memory), diagonals.size
        left, right = (area.matrix(memory) for area in self._squares)
        for square in (left, right):
            matrices.set_identity(on, square, size, size)
        with k.when(size < outer.length):
            jacobi.triangularize_pivoting(on, outer, a, size, left)
        # The rotations must meet the matrix the way round that it was given.
        is_wide = k.as_number(self._rows) < self._columns
        given = View(a.data, k.select(is_wide, a.stride, 1), k.select(is_wide, 1, a.stride))
        jacobi.diagonalize(on, given, size, (_choose(is_wide, left, right), _choose(is_wide, right, left)))
        for i in k.loop(size):
            diagonals.main[i] = a.row(i)[i]
        for basis_in, square in zip(self._bases, (left, right)):
            rotations.pack(on, basis_in(memory), square)

    def _by_bidiagonal(self, on: Machine, memory: k.Pointer, diagonals: Diagonals) -> None:
        a, outer, size = self._copy.matrix(memory), self._outer(memory), diagonals.size
        (left, right), bases = (x(memory) for x in self._inner), tuple(x(memory) for x in self._bases)
        with k.when(size < outer.length):
            householder.triangularize(on, outer, a, size)
        bidiagonal.bidiagonalize(on, a, left, right, diagonals, self._spare.matrix(memory))
        for basis, reflections in zip(bases, (left, right)):
            square = self._squares[0].matrix(memory)
            householder.multiply_out(on, reflections, size, square, size)
            rotations.pack(on, basis, square)
        bidiagonal.diagonalize(on, diagonals, bases)

    def _write_vectors(
        self, on: Machine, memory: k.Pointer, signs: k.Pointer, order: k.Pointer, *to: k.Pointer
    ) -> None:
        short, long, long_count = map(k.as_number, (self._short, self._long, self._long_count))
        left, right = self._squares[0].matrix(memory), self._copy.matrix(memory)
        is_wide = k.as_number(self._rows) < self._columns
        matrices.set_identity(on, right, long_count, long)
        for vectors, basis_in in zip((left, right), self._bases):
            rotations.unpack(on, vectors, basis_in(memory), order)
        # U takes the sign of each value.
        for i in k.loop(short):
            row = _choose(is_wide, left, right).row(i)
            for j in strips(on, 0, short):
                row[j] = k.select(signs[order[i]] < 0, -strip(on, row, j), strip(on, row, j))
        with k.when(short < long):
            householder.undo(on, self._outer(memory), short, right, long_count, k.constant(False, BOOL))
        u, v = to
        matrices.transpose(on, Matrix(k.select(is_wide, u, v), short), left, short, short)
        matrices.transpose(on, Matrix(k.select(is_wide, v, u), long_count), right, long_count, long)


@kernel(Svd)
def svd(it: Svd, target: Target) -> Kernel:
    batch = Batch(it, target)
    plan = _Svd(it, batch)
    return batch.kernel(plan.multiplications, plan.emit)
