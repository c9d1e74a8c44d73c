"""Finds where elements lie, by their values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensorkiln.backends.cpu.kernels.kernel import Kernel, Phase
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound
from tensorkiln.dtypes import I64, U64
from tensorkiln.hlo.routines.selection import FindTrue, GroupPositions
from tensorkiln.hlo.sizes import Dim, Size, ceil_divide, hint
from tensorkiln.support.target import Target

_WORD = 64  # elements whose truth fills one integer
_BLOCK = 64 * _WORD  # elements of one task


def _words(
    mask: k.Pointer, size: Dim, first_block: k.Operand, end_block: k.Operand
) -> Iterator[tuple[k.Number, k.Number]]:
    """Loops over the elements of some blocks. It yields a position, and a bit for each element from there on."""
    stop = k.minimum(k.as_number(end_block) * _BLOCK, size)
    for start in k.loop(k.as_number(first_block) * _BLOCK, stop, _WORD):
        bits = k.Variable(k.constant(0, U64))
        with k.when(start + _WORD <= stop, likely=True):
            bits.value = k.lane_bits(mask.load(start, _WORD).ne(0))
        with k.otherwise():
            for i in k.loop(stop - start):
                bits.value = bits.value | (k.convert(mask[start + i].ne(0), U64) << k.convert(i, U64))
        yield start, bits.value


def _store_coordinates(row: k.Pointer, position: k.Number, shape: Sequence[Dim]) -> None:
    for axis, size in reversed(list(enumerate(shape))[1:]):
        outer = k.divide_by_size(position, size) if isinstance(size, Size) else position // max(size, 1)
        row[axis], position = position - outer * size, outer
    row[0] = position


@kernel(FindTrue)
def find_true(it: FindTrue, target: Target) -> Kernel:
    (mask,), rank = it.operands, it.operands[0].rank
    blocks = ceil_divide(mask.size, _BLOCK)

    def count(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        for block in k.loop(begin, end):
            total = k.Variable(0)
            for _, bits in _words(buffers[0], mask.size, block, block + 1):
                total.value = total.value + k.convert(k.popcount(bits), I64)
            buffers[2].cast(I64)[block] = total.value

    def place(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        """Turns each block's count into its first row."""
        starts, total = buffers[2].cast(I64), k.Variable(0)
        for block in k.loop(blocks):
            starts[block], total.value = total.value, k.minimum(total.value + starts[block], it.count)
        k.zero_bytes(buffers[1] + total.value * rank, (it.count - total.value) * (rank * I64.itemsize))

    def write(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        for block in k.loop(begin, end):
            next_row = k.Variable(buffers[2].cast(I64)[block])
            for start, bits in _words(buffers[0], mask.size, block, block + 1):
                left, first = k.Variable(bits), next_row.value
                next_row.value = k.minimum(first + k.convert(k.popcount(bits), I64), it.count)
                for row in k.loop(first, next_row.value):
                    position = start + k.convert(k.trailing_zeros(left.value), I64)
                    _store_coordinates(buffers[1] + row * rank, position, mask.shape)
                    left.value = left.value & (left.value - 1)

    phases = [
        Phase(blocks, hint(mask.size) / 16, count, mask.size),
        Phase(1, hint(blocks), place),
        Phase(blocks, hint(mask.size) * rank, write, mask.size),
    ]
    return Kernel(phases, (blocks + 1) * I64.itemsize)


@kernel(GroupPositions)
def group_positions(it: GroupPositions, target: Target) -> Kernel:
    size = it.operands[0].size

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        keys, positions, cursors = buffers[:3]

        def advance(i: k.Number) -> k.Number:
            cursor = cursors + k.minimum(k.maximum(keys[i], 0), it.groups - 1)
            cursor[0] = (old := cursor[0]) + 1
            return old

        k.zero_bytes(cursors, it.groups * I64.itemsize)
        for i in k.loop(size):
            advance(i)
        total = k.Variable(0)
        for group in k.loop(it.groups):
            cursors[group], total.value = total.value, total.value + cursors[group]
        for i in k.loop(size):
            positions[advance(i)] = i

    return Kernel([Phase(1, 8 * hint(size), emit, size)])
