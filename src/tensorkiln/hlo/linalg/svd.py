"""The singular value decomposition, by Jacobi rotations from both sides."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import I32
from tensorkiln.hlo import Dim, Value
from tensorkiln.hlo.linalg import stacks
from tensorkiln.hlo.linalg.householder import qr_factors
from tensorkiln.hlo.linalg.stacks import COLUMNS, ROWS, divide_by_real, pick, squared

MAX_SWEEPS = 60
# Up to this size, rotating the pairs in TensorFlow's order gives its signs. Beyond, it has another algorithm.
MAX_SEQUENTIAL = 15


def _round_count(size: Dim) -> Value:
    side = hlo.constant(size, I32)
    return hlo.select(side > MAX_SEQUENTIAL, side, side * (side - 1) >> 1)


def _partners(size: Dim, turn: Value) -> Value:
    """Returns the index that each index is rotated with in one round of a sweep: itself, if it rests."""
    own, side = hlo.iota(I32, [size]), hlo.constant(size, I32)
    later, earlier = (hlo.gather(hlo.constant(x, I32), [turn]) for x in np.tril_indices(MAX_SEQUENTIAL, -1))
    sequential = hlo.select(hlo.equal(own, later), earlier, hlo.select(hlo.equal(own, earlier), later, own))
    return hlo.select(side > MAX_SEQUENTIAL, hlo.remainder(turn + side - own, side), sequential)


class _Rotations(NamedTuple):
    """A unitary matrix whose column j has `own[j]` in row j and `other[j]` in the row of j's partner."""

    own: Value
    other: Value

    def on_right(self, a: Value, partners: Value) -> Value:
        own, other = (hlo.expand_dims(part, ROWS) for part in self)
        return a * own + hlo.gather(a, [partners], COLUMNS) * other

    def transposed_on_left(self, a: Value, partners: Value) -> Value:
        own, other = (hlo.expand_dims(part, COLUMNS) for part in self)
        return a * own + hlo.gather(a, [partners], ROWS) * other


def _diagonalizing(a: Value, partners: Value, threshold: Value) -> tuple[_Rotations, _Rotations, Value]:
    """Returns left and right rotations that make each pair's 2 by 2 block diagonal, and which indices need them."""
    own = hlo.iota(I32, partners.shape)
    is_later = own > partners
    p, q = hlo.maximum(own, partners), hlo.minimum(own, partners)
    pp, pq, qp, qq = (hlo.gather(a, [row, column], ROWS) for row in (p, q) for column in (p, q))
    needed = (p > q) & (hlo.maximum(abs(pq), abs(qp)) > threshold)

    def rotations(cos: Value, sin: Value, turning: Value) -> _Rotations:
        """Makes the rotations whose column p is (cos, sin)."""
        diagonal, off_diagonal = (
            hlo.select(is_later, cos, hlo.conjugate(cos)),
            hlo.select(is_later, sin, -hlo.conjugate(sin)),
        )
        return _Rotations(hlo.select(turning, diagonal, 1), hlo.select(turning, off_diagonal, 0))

    # The smaller of the two right rotations that make the block's columns orthogonal.
    overlap = hlo.conjugate(pq) * pp + hlo.conjugate(qq) * qp
    half_gap = (squared(pp) + squared(qp) - squared(pq) - squared(qq)) * 0.5
    spread = abs(half_gap) + hlo.sqrt(half_gap * half_gap + squared(overlap))
    tan = hlo.select(spread > 0, divide_by_real(overlap, hlo.select(half_gap > 0, spread, -spread)), 0)
    cos = hlo.convert(1 / hlo.sqrt(1 + squared(tan)), a.dtype)
    sin = tan * cos
    # The left one then follows from the longer column.
    top = hlo.select(half_gap > 0, pp * cos + pq * sin, hlo.conjugate(qq) * cos - hlo.conjugate(qp) * sin)
    bottom = hlo.select(half_gap > 0, qp * cos + qq * sin, hlo.conjugate(pp) * sin - hlo.conjugate(pq) * cos)
    length = hlo.sqrt(squared(top) + squared(bottom))
    return (
        rotations(divide_by_real(top, length), divide_by_real(bottom, length), needed),
        rotations(cos, sin, needed),
        needed,
    )


def _jacobi(a: Value, with_vectors: bool) -> list[Value]:
    """Computes the descending singular values of square matrices, as a row vector, then U and V."""
    count, size, _ = a.shape
    precision = 2 * float(dtypes.finfo(a.dtype).eps)

    def sweep(sweeps: Value, _: Value, a: Value, *bases: Value) -> list[Value]:
        threshold = hlo.reshape(stacks.largest(abs(a)), (count, 1)) * precision

        def rotate(turn: Value, changed: Value, a: Value, *bases: Value) -> list[Value]:
            partners = _partners(size, turn)
            left, right, needed = _diagonalizing(a, partners, threshold)
            a = _Rotations(*map(hlo.conjugate, left)).transposed_on_left(right.on_right(a, partners), partners)
            cleared = hlo.expand_dims(needed, ROWS) & hlo.equal(stacks.positions(a, ROWS), partners)
            bases = tuple(side.transposed_on_left(basis, partners) for side, basis in zip((left, right), bases))
            return [changed | hlo.reduce_any(needed), hlo.select(cleared, 0, a), *bases]

        return [sweeps + 1, *hlo.for_loop(_round_count(size), rotate, [hlo.constant(False), a, *bases])]

    # The bases are kept transposed, so that a rotation mixes whole rows.
    basis = stacks.identity((count, size, size if with_vectors else 0), a.dtype)
    start = [hlo.constant(0, I32), hlo.constant(True), a, basis, basis]
    *_, a, u, v = hlo.while_loop(lambda sweeps, changed, *_: changed & (sweeps < MAX_SWEEPS), sweep, start)
    values = stacks.diagonal(a)
    order = stacks.sorting_order(-abs(values))
    return [
        pick(x, COLUMNS, order)
        for x in (abs(values), hlo.swap_last_axes(u) * stacks.phase(values), hlo.swap_last_axes(v))
    ]


def _of_tall(a: Value, with_vectors: bool, full: bool, was_wide: bool) -> list[Value]:
    """Decomposes a tall matrix, which a pivoted QR factorisation first makes square."""
    columns = a.shape[COLUMNS]
    q, r, order = qr_factors(a, full, pivoting=True)
    r = hlo.slice_axis(r, ROWS, 0, columns)
    values, u, v = _jacobi(hlo.adjoint(r) if was_wide else r, with_vectors)
    if not with_vectors:
        return [values, u, v]
    u, v = (v, u) if was_wide else (u, v)
    spanning, rest = hlo.split(q, COLUMNS, [columns, q.shape[COLUMNS] - columns])
    u = hlo.concatenate([hlo.dot(spanning, u), rest], COLUMNS)
    v = pick(v, ROWS, hlo.swap_last_axes(stacks.sorting_order(order)))
    return [values, v, u] if was_wide else [values, u, v]


def singular_triplets(a: Value, with_vectors: bool, full: bool) -> list[Value]:
    """Computes the singular values, [count, the smaller size], then U and V.

    A matrix that is not finite gives only NaN.
    """
    count, rows, columns = a.shape
    a, scale = stacks.normalized(a)
    if rows == columns:
        values, u, v = _jacobi(a, with_vectors)
    else:
        values, u, v = _of_tall(a if rows > columns else hlo.adjoint(a), with_vectors, full, was_wide=rows < columns)
    values, u, v = (hlo.select(hlo.is_finite(scale), x, np.nan) for x in (values * scale, u, v))
    return [hlo.reshape(values, (count, values.shape[COLUMNS])), *((u, v) if with_vectors else ())]
