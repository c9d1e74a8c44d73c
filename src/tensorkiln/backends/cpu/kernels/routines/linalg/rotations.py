"""The frame of the implicit QR algorithm, on a matrix that is held as its diagonal and the one beside it.

A sweep only notes its plane rotations. Many sweeps are then applied to the vectors together, a slab of columns at a
time, which stays in the cache and lets the threads share the work.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorkiln.backends.cpu.kernels import services
from tensorkiln.backends.cpu.kernels.routines.linalg import matrices
from tensorkiln.backends.cpu.kernels.routines.linalg.batches import Batch
from tensorkiln.backends.cpu.kernels.routines.linalg.matrices import Matrix, strip, strip_width, strips
from tensorkiln.backends.cpu.kernels.subroutines import Machine, Subroutine
from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import I64
from tensorkiln.hlo.linalg.eigen import MAX_STEPS_A_ROW
from tensorkiln.hlo.sizes import Dim, ceil_divide

_SWEEPS_AT_ONCE = 32
_STRIPS_A_SLAB = 2


class Rotation(NamedTuple):
    cos: k.Number
    sin: k.Number

    def apply(self, first: k.Number, second: k.Number) -> tuple[k.Number, k.Number]:
        return k.fma(self.cos, first, self.sin * second), k.fma(-self.sin, first, self.cos * second)


def givens(on: Machine, x: k.Number, y: k.Number) -> tuple[Rotation, k.Number]:
    """Gives the rotation that takes (x, y) to (length, 0), and that length. Their squares must not overflow."""
    total = k.fma(x, x, y * y)
    root = k.sqrt(total)
    cos, sin, length = k.Variable(x / root), k.Variable(y / root), k.Variable(root)
    with k.when(total < matrices.least_safe_square(on), likely=False):
        largest = k.maximum(k.absolute(x), k.absolute(y))
        x, y = k.select(largest > 0, x / largest, 1), k.select(largest > 0, y / largest, 0)
        root = k.sqrt(k.fma(x, x, y * y))
        cos.value, sin.value, length.value = x / root, y / root, root * largest
    return Rotation(cos.value, sin.value), length.value


def wilkinson_shift(on: Machine, before: k.Number, coupling: k.Number, corner: k.Number) -> k.Number:
    """Gives the eigenvalue of a symmetric 2 by 2 matrix that is nearer to its last element."""
    half_gap = (before - corner) * 0.5
    _, radius = givens(on, half_gap, coupling)
    return corner - coupling * (coupling / (half_gap + k.select(half_gap < 0, -radius, radius)))


class Diagonals(NamedTuple):
    main: k.Pointer
    beside: k.Pointer  # with a zero after its end
    size: k.Number


class Basis(NamedTuple):
    """The rows of a square matrix, cut into slabs that each lie whole in memory, and the rotations that await them."""

    slabs: k.Pointer
    angles: Matrix  # a row for each sweep
    size: k.Number

    def slab(self, on: Machine, column: k.Number) -> Matrix:
        """Gives the rest of a slab from the start of a strip on."""
        width = _STRIPS_A_SLAB * strip_width(on)
        return Matrix(self.slabs + ((column & -width) * self.size + (column & (width - 1))), k.constant(width))

    def note(self, sweep: k.Number, row: k.Number, rotation: Rotation) -> None:
        """Notes a rotation of this row with the next."""
        # A square root near 1 tends to be rounded down, and that bias would add up to stretch the vectors.
        excess = k.fma(rotation.sin, rotation.sin, k.fma(rotation.cos, rotation.cos, -1)) * 0.5
        for i, part in enumerate(rotation):
            self.angles.row(sweep)[2 * row + i] = k.fma(-excess, part, part)


def plan_basis(batch: Batch, size: Dim) -> Callable[[k.Pointer], Basis]:
    width = _STRIPS_A_SLAB * batch.strip_width
    slabs, angles = batch.area(1, size * ceil_divide(size, width) * width), batch.area(_SWEEPS_AT_ONCE, 2 * size)
    return lambda memory: Basis(slabs.vector(memory), angles.matrix(memory), k.as_number(size))


@Subroutine
def pack(on: Machine, basis: Basis, rows: Matrix) -> None:
    for i in k.loop(basis.size):
        for j in strips(on, 0, basis.size):
            basis.slab(on, j).row(i)[0] = strip(on, rows.row(i), j)


@Subroutine
def unpack(on: Machine, rows: Matrix, basis: Basis, order: k.Pointer) -> None:
    for i in k.loop(basis.size):
        for j in strips(on, 0, basis.size):
            rows.row(i)[j] = strip(on, basis.slab(on, j).row(order[i]))


@Subroutine
def ascending_order(on: Machine, order: k.Pointer, keys: k.Pointer, count: k.Number) -> None:
    """Sorts the positions by insertion, which is stable, and cheap beside the work that made the keys."""
    for i in k.loop(count):
        place = k.Variable(i)
        with k.forever():
            k.leave_if(place.value.eq(0))
            k.leave_if(~(keys[i] < keys[order[place.value - 1]]))
            order[place.value] = order[place.value - 1]
            place.value = place.value - 1
        order[place.value] = i


@Subroutine
def _rotate_slabs(
    on: Machine, basis: Basis, ranges: k.Pointer, sweeps: k.Number, begin: k.Number, end: k.Number
) -> None:
    width = _STRIPS_A_SLAB * strip_width(on)
    for column in k.loop(begin * width, end * width, width):
        slab = basis.slab(on, column)
        for sweep in k.loop(sweeps):
            start, stop, angles = ranges[2 * sweep], ranges[2 * sweep + 1], basis.angles.row(sweep)
            carried = k.Variable(slab.row(start).load(0, width))
            for i in k.loop(start, stop):
                rotation = Rotation(angles[2 * i], angles[2 * i + 1])
                slab.row(i)[0], carried.value = rotation.apply(carried.value, slab.row(i + 1).load(0, width))
            slab.row(stop)[0] = carried.value


def _last_block(beside: k.Pointer, start: k.NumberVariable, stop: k.NumberVariable) -> None:
    """Finds the first and the last row of the last block that has no zero beside its diagonal."""

    def move_up(row: k.NumberVariable, until: Callable[[k.Number], k.Number]) -> None:
        with k.forever():
            k.leave_if(row.value <= 0)
            k.leave_if(until(beside[row.value - 1]))
            row.value = row.value - 1

    move_up(stop, lambda x: x.ne(0))
    start.value = stop.value
    move_up(start, lambda x: x.eq(0))


def diagonalize(
    on: Machine,
    diagonals: Diagonals,
    bases: Sequence[Basis],
    is_negligible: Callable[[k.Number, k.Number], k.Number],
    sweep: Callable[[k.Number, k.Number, k.Number], k.Number],
) -> k.Number:
    """Sweeps until the matrix is diagonal, and tells whether it came to that.

    `is_negligible` gets an element beside the diagonal, and the sum of its neighbours' magnitudes. `sweep` gets the row
    for its angles and the first and last rows of a block, and gives the last row that it rotated.
    """
    (main, beside, size), width = diagonals, _STRIPS_A_SLAB * strip_width(on)
    ranges = k.stack_array(I64, 2 * _SWEEPS_AT_ONCE)
    start, stop, sweeps, noted, rotations = (k.Variable(x) for x in (0, size - 1, 0, 0, 0))
    with k.forever():
        for i in k.loop(start.value, stop.value):
            beside[i] = k.select(is_negligible(beside[i], k.absolute(main[i]) + k.absolute(main[i + 1])), 0, beside[i])
        _last_block(beside, start, stop)
        is_over = (stop.value <= 0) | (sweeps.value >= MAX_STEPS_A_ROW * size)
        with k.when(is_over | noted.value.eq(_SWEEPS_AT_ONCE)):
            slabs = (size + (width - 1)) // width
            for basis in bases:
                _rotate_slabs.share_out(on, slabs, 8 * slabs * rotations.value, basis, ranges, noted.value)
            noted.value, rotations.value = 0, 0
            with k.when(~is_over):
                services.return_if_late()
        k.leave_if(is_over)
        last = sweep(noted.value, start.value, stop.value)
        ranges[2 * noted.value], ranges[2 * noted.value + 1] = start.value, last
        sweeps.value, noted.value, rotations.value = (
            sweeps.value + 1,
            noted.value + 1,
            rotations.value + last - start.value,
        )
    return stop.value <= 0
