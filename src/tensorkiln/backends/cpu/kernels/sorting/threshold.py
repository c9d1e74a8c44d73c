"""The top k for a small k: finds a threshold that few keys reach, and sorts only those."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorkiln import dtypes
from tensorkiln.backends.cpu.kernels.kernel import Kernel
from tensorkiln.backends.cpu.kernels.sorting.items import PADDING, Items, sort_items
from tensorkiln.backends.cpu.kernels.sorting.keys import KeyedSort
from tensorkiln.backends.cpu.kernels.sorting.radix import SORTING_CYCLES, STACK_BYTES
from tensorkiln.backends.cpu.kernels.sorting.ranges import phase, set_bits, share
from tensorkiln.codegen import loops as k
from tensorkiln.codegen import storage
from tensorkiln.hlo.sizes import ceil_divide, round_up

_PIECE_LENGTH = 1 << 15  # a piece is read twice, the second time from the cache
_BLOCK_VECTORS = 4  # tested by one branch
_MAX_DEPTH = 16  # the blocks in a row that go to the same groups


def _group_count(sort: KeyedSort) -> int:
    block = _BLOCK_VECTORS * sort.lanes
    return round_up(ceil_divide(5 * sort.kept, 2), block)


def suits(sort: KeyedSort) -> bool:
    groups = _group_count(sort)
    return 2 * groups <= sort.length and 3 * groups * sort.item_bytes <= STACK_BYTES


def kernel(sort: KeyedSort) -> Kernel:
    """Rows are cut into pieces. The best of each piece go to the scratch memory, where they are sorted together."""
    room = STACK_BYTES // sort.item_bytes
    pieces = max(min(sort.length // max(_PIECE_LENGTH, 16 * _group_count(sort)), room // sort.kept), 1)
    finalists = pieces * sort.kept

    def finalists_of(pointers: Sequence[k.Pointer], row: k.Number) -> Items:
        return Items(pointers[-1].cast(sort.word)) + row * finalists

    def search_piece(pointers: Sequence[k.Pointer], row: k.Number, piece: k.Operand) -> None:
        best = _best(sort, sort.keys(pointers, row), *share(sort.length, pieces, piece))
        if pieces == 1:
            sort.write(pointers, row, 0, sort.kept, best)
        else:
            for at in k.loop(sort.kept):
                finalists_of(pointers, row).copy_one(piece * sort.kept + at, best, at)

    def join_pieces(pointers: Sequence[k.Pointer], row: k.Number, _: k.Operand) -> None:
        spare = Items.on_stack(sort.word, finalists)
        best = sort_items(finalists_of(pointers, row), spare, finalists, finalists, sort.lanes)
        sort.write(pointers, row, 0, sort.kept, best)

    cycles = sort.rows * (3 * sort.length / sort.lanes + 2 * SORTING_CYCLES * pieces * _group_count(sort))
    search = phase(search_piece, sort.rows, pieces, cycles)
    if pieces == 1:
        return Kernel([search])
    join = phase(join_pieces, sort.rows, 1, SORTING_CYCLES * sort.rows * finalists)
    return Kernel([search, join], (sort.rows * finalists + PADDING) * sort.item_bytes)


def _group_maxima(sort: KeyedSort, keys: k.Pointer, begin: k.Operand, end: k.Operand, items: Items) -> None:
    """Makes items of the largest key in each of some interleaved groups. Overlooking keys only lowers the threshold."""
    groups, block = _group_count(sort), _BLOCK_VECTORS * sort.lanes
    depth = max(min(sort.length // (8 * groups), _MAX_DEPTH), 1)
    maxima = k.thread_array(sort.word, groups)
    for at in k.loop(0, groups, sort.lanes):
        maxima[at] = k.constant(np.iinfo(sort.word).max, sort.word, sort.lanes)
    for first in k.loop(begin, end - depth * groups + 1, depth * groups):
        for at in k.loop(0, groups, block):
            tile = keys + first + depth * at
            largest = k.Variable(storage.decode(tile.load(0, block), sort.dtype))
            for offset in k.loop(block, depth * block, block):
                largest.value = k.maximum(storage.decode(tile.load(offset, block), sort.dtype), largest.value)
            maxima[at] = k.minimum(sort.ordinals(storage.encode(largest.value, sort.dtype)), maxima.load(at, block))
    for at in k.loop(0, groups, sort.lanes):
        items.store(at, maxima.load(at, sort.lanes), sort.positions(at, sort.lanes))


def _best(sort: KeyedSort, keys: k.Pointer, begin: k.Operand, end: k.Operand) -> Items:
    """The top k of part of a row, in order. The k-th largest of the groups' maxima is the first threshold.

    Whenever the candidates fill their array, as with many ties, the best k stay and the threshold rises.
    """
    groups, block = _group_count(sort), _BLOCK_VECTORS * sort.lanes
    capacity = groups + block
    candidates, spare = (Items.on_stack(sort.word, capacity) for _ in range(2))
    _group_maxima(sort, keys, begin, end, candidates)
    limit = k.Variable(sort_items(candidates, spare, groups, groups, sort.lanes).ordinals(sort.kept - 1))
    threshold = k.Variable(limit.value)
    count, cursor = k.Variable(0), k.Variable(begin)
    with k.forever():
        lowest_key = storage.decode(sort.key_of(threshold.value), sort.dtype)
        for first in k.loop(cursor.value, end, block):
            cursor.value = first + block
            at = k.minimum(first, end - block)  # the last block steps back
            for line in range(0, block, 64 // keys.dtype.itemsize):
                keys.prefetch(first + (end - begin + line), level=2)  # the next piece
            stored = keys.load(at, block)
            with k.when(_any_not_below(storage.decode(stored, sort.dtype), lowest_key, sort.lanes), likely=False):
                passing = k.lane_bits(sort.ordinals(stored) <= limit.value) >> k.convert(first - at, dtypes.U64)
                for lane in set_bits(passing):
                    candidates.store(count.value, sort.ordinals(keys[first + lane]), sort.positions(first + lane, 1))
                    count.value += 1
                k.leave_if(count.value > groups)
        best = sort_items(candidates, spare, count.value, capacity, sort.lanes)
        for at in k.loop(sort.kept):
            candidates.copy_one(at, best, at)
        threshold.value = candidates.ordinals(sort.kept - 1)
        k.leave_if((cursor.value >= end) | threshold.value.eq(np.iinfo(sort.word).min))
        count.value, limit.value = sort.kept, threshold.value - 1  # a later key loses a tie
    return candidates


def _any_not_below(values: k.Number, threshold: k.Number, lanes: int) -> k.Number:
    """A test that costs less than making ordinals, and that every NaN passes."""
    below = values[:lanes] < threshold
    for at in range(lanes, values.lanes, lanes):
        below &= values[at : at + lanes] < threshold
    return k.any_lane(~below)
