"""The top k for a small k: finds a threshold that few keys reach, and sorts only those."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorkiln import dtypes
from tensorkiln.backends.cpu.kernels.kernel import Kernel
from tensorkiln.backends.cpu.kernels.sorting.items import PADDING, Items, sort_items
from tensorkiln.backends.cpu.kernels.sorting.keys import KeyedSort
from tensorkiln.backends.cpu.kernels.sorting.radix import CACHED_BYTES, SORTING_CYCLES
from tensorkiln.backends.cpu.kernels.sorting.ranges import phase, set_bits, share
from tensorkiln.codegen import loops as k
from tensorkiln.codegen import storage
from tensorkiln.codegen.indexing import Bound
from tensorkiln.hlo.sizes import ceil_divide, hint, is_fixed, maximum, minimum, round_up

_PIECE_LENGTH = 1 << 15  # a piece is read twice, the second time from the cache
_BLOCK_VECTORS = 4  # tested by one branch
_MAX_DEPTH = 16  # the blocks in a row that go to the same groups
_OPEN_DEPTH = 4


def _group_count(sort: KeyedSort) -> int:
    block = _BLOCK_VECTORS * sort.lanes
    return round_up(ceil_divide(5 * int(sort.kept), 2), block)


def _depth(sort: KeyedSort) -> int:
    if not isinstance(sort.length, int):
        return _OPEN_DEPTH
    return max(min(sort.length // (8 * _group_count(sort)), _MAX_DEPTH), 1)


def least_length(sort: KeyedSort) -> int | None:
    """Finds the shortest row that suits this kernel, or None if k is too large or open."""
    if not is_fixed(sort.kept) or 3 * _group_count(sort) * sort.item_bytes > CACHED_BYTES:
        return None
    return _group_count(sort) * (2 if is_fixed(sort.length) else 2 * _OPEN_DEPTH)


def kernel(sort: KeyedSort) -> Kernel:
    """Rows are cut into pieces. The best of each piece go to the scratch memory, where they are sorted together."""
    most_pieces = CACHED_BYTES // sort.item_bytes // int(sort.kept)
    pieces = maximum(minimum(sort.length // max(_PIECE_LENGTH, 16 * _group_count(sort)), most_pieces), 1)
    finalists = pieces * sort.kept
    most = finalists if isinstance(finalists, int) else most_pieces * int(sort.kept)

    def finalists_of(pointers: Sequence[k.Pointer], row: k.Number) -> Items:
        return Items(pointers[-1].cast(sort.word)) + row * finalists

    def search_piece(pointers: Sequence[k.Pointer], row: k.Number, piece: Bound) -> None:
        best = _best(sort, sort.keys(pointers, row), *share(sort.length, pieces, piece))
        if pieces == 1:
            sort.write(pointers, row, 0, sort.kept, best)
        else:
            for at in k.loop(sort.kept):
                finalists_of(pointers, row).copy_one(piece * sort.kept + at, best, at)

    def join_pieces(pointers: Sequence[k.Pointer], row: k.Number, _: Bound) -> None:
        spare = Items.of_thread(sort.word, finalists)
        best = sort_items(finalists_of(pointers, row), spare, finalists, most, sort.lanes)
        sort.write(pointers, row, 0, sort.kept, best)

    length = max(hint(sort.length), 2 * _group_count(sort))
    search = sort.phase(
        search_piece, pieces, 3 / sort.lanes + 2 * SORTING_CYCLES * hint(pieces) * _group_count(sort) / length
    )
    if pieces == 1:
        return Kernel([search])
    join = phase(join_pieces, sort.rows, 1, SORTING_CYCLES * hint(sort.rows * finalists), sort.rows * finalists)
    return Kernel([search, join], (sort.rows * finalists + PADDING) * sort.item_bytes)


def _group_maxima(sort: KeyedSort, keys: k.Pointer, begin: Bound, end: Bound, items: Items) -> None:
    """Makes items of the largest key in each of some interleaved groups. Overlooking keys only lowers the threshold."""
    groups, block = _group_count(sort), _BLOCK_VECTORS * sort.lanes
    depth = _depth(sort)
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


def _best(sort: KeyedSort, keys: k.Pointer, begin: Bound, end: Bound) -> Items:
    """The top k of part of a row, in order. The k-th largest of the groups' maxima is the first threshold.

    Whenever the candidates fill their array, as with many ties, the best k stay and the threshold rises.
    """
    groups, block = _group_count(sort), _BLOCK_VECTORS * sort.lanes
    capacity = groups + block
    candidates, spare = (Items.of_thread(sort.word, capacity) for _ in range(2))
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
