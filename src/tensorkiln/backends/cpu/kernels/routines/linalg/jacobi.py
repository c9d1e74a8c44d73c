"""Singular values of small matrices, by the rotations of `hlo/linalg/svd.py`, so that the signs are TensorFlow's."""

from __future__ import annotations

from tensorkiln.backends.cpu.kernels.routines.linalg import householder, matrices
from tensorkiln.backends.cpu.kernels.routines.linalg.householder import Reflections
from tensorkiln.backends.cpu.kernels.routines.linalg.matrices import Matrix, View, strip, strips
from tensorkiln.backends.cpu.kernels.routines.linalg.rotations import Rotation, givens
from tensorkiln.backends.cpu.kernels.subroutines import Machine, Subroutine
from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import BOOL
from tensorkiln.hlo.linalg.svd import MAX_SWEEPS


@Subroutine
def triangularize_pivoting(on: Machine, reflections: Reflections, a: Matrix, rows: k.Number, basis: Matrix) -> None:
    """Makes a wide matrix lower triangular, taking its longest remaining row first. The basis swaps its rows too."""
    for j in k.loop(rows):
        longest, chosen = k.Variable(k.constant(0, on.dtype)), k.Variable(j)
        for i in k.loop(j, rows):
            length = householder.squares_after(on, a.row(i), j - 1, reflections.length)
            chosen.value, longest.value = (
                k.select(length > longest.value, i, chosen.value),
                k.maximum(length, longest.value),
            )
        matrices.swap_rows(on, a.row(j), a.row(chosen.value), reflections.length)
        matrices.swap_rows(on, basis.row(j), basis.row(chosen.value), rows)
        householder.clear_after(on, reflections, j, a.row(j))
        householder.reflect(on, reflections, j, a.at(j + 1, 0), rows - j - 1)


def _diagonalizing(on: Machine, pp: k.Number, pq: k.Number, qp: k.Number, qq: k.Number) -> tuple[Rotation, Rotation]:
    """Gives the left and the right rotation that make a 2 by 2 matrix diagonal."""
    # The smaller of the two right rotations that make the columns orthogonal.
    overlap, half_gap = pq * pp + qq * qp, (pp * pp + qp * qp - pq * pq - qq * qq) * 0.5
    spread = k.absolute(half_gap) + givens(on, half_gap, overlap)[1]
    right, _ = givens(on, spread, k.select(half_gap > 0, overlap, -overlap))
    # The left one then follows from the longer column.
    (pp, pq), (qp, qq) = right.apply(pp, pq), right.apply(qp, qq)
    left, _ = givens(on, k.select(half_gap > 0, pp, qq), k.select(half_gap > 0, qp, -pq))
    return left, right


def _rotate_rows(a: View, size: k.Number, p: k.Number, q: k.Number, rotation: Rotation) -> None:
    for j in k.loop(size):
        first, second = a.at(p, j).data, a.at(q, j).data
        first[0], second[0] = rotation.apply(first[0], second[0])


@Subroutine
def diagonalize(on: Machine, a: View, size: k.Number, bases: tuple[Matrix, Matrix]) -> None:
    """Leaves the singular values on the diagonal, with any signs. The rows of the left and right bases turn along."""
    transposed = View(a.data, a.along, a.down)
    for _ in k.loop(MAX_SWEEPS):
        largest, changed = k.Variable(k.constant(0, on.dtype)), k.Variable(k.constant(False, BOOL))
        for i in k.loop(size):
            for j in k.loop(size):
                largest.value = k.maximum(k.absolute(a.element(i, j)), largest.value)
        threshold = largest.value * (2 * matrices.epsilon(on))
        for p in k.loop(1, size):
            for q in k.loop(p):
                pp, pq, qp, qq = (a.element(i, j) for i in (p, q) for j in (p, q))
                with k.when(k.maximum(k.absolute(pq), k.absolute(qp)) > threshold):
                    for side, basis, rotation in zip((a, transposed), bases, _diagonalizing(on, pp, pq, qp, qq)):
                        _rotate_rows(side, size, p, q, rotation)
                        first, second = basis.row(p), basis.row(q)
                        for j in strips(on, 0, size):
                            first[j], second[j] = rotation.apply(strip(on, first, j), strip(on, second, j))
                    a.at(p, q).data[0], a.at(q, p).data[0], changed.value = 0, 0, True
        k.leave_if(~changed.value)
