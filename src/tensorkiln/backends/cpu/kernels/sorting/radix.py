"""Sorts whole rows by their ordinals: short ones in the cache, and long ones after dealing them into buckets."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from tensorkiln import dtypes
from tensorkiln.backends.cpu.kernels.kernel import Kernel, one_if_above, one_of
from tensorkiln.backends.cpu.kernels.sorting.items import (
    PADDING,
    Items,
    Spread,
    accumulate,
    bit_length,
    distance,
    sort_items,
)
from tensorkiln.backends.cpu.kernels.sorting.keys import KeyedSort
from tensorkiln.backends.cpu.kernels.sorting.ranges import share, strips, unrolled
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.arena import aligned
from tensorkiln.codegen.indexing import Bound
from tensorkiln.dtypes import I32, I64, U8, U32, DType
from tensorkiln.hlo.primitives import MAX_SORTED_LENGTH
from tensorkiln.hlo.sizes import Dim, at_most, ceil_divide, hint, minimum

CACHED_BYTES = 192 << 10  # for items
SORTING_CYCLES = 16  # for each item
_CHUNK_LENGTH, _MAX_CHUNKS = 1 << 15, 32
_BUCKET_LENGTH, _MAX_BUCKETS = 1 << 11, 256  # so that a byte numbers them
_MAX_BIN_BITS = 13
_BATCH = 256  # the keys that vector code prepares at a time for scalar code


def kernel(sort: KeyedSort, most: int | None = None) -> Kernel:
    """`most` bounds an open length."""
    room = CACHED_BYTES // (2 * sort.item_bytes)
    most = sort.length if isinstance(sort.length, int) else most
    if most is not None and most <= room:
        return _by_rows(sort, most)
    if at_most(room + 1, sort.length):
        return _Buckets(sort).kernel()
    is_long = one_if_above(sort.length, room)
    return one_of(_by_rows(sort.only_if(1 - is_long), room), _Buckets(sort.only_if(is_long)).kernel())


def _by_rows(sort: KeyedSort, most: int) -> Kernel:
    def sort_row(pointers: Sequence[k.Pointer], row: k.Number, _: Bound) -> None:
        items, spare = (Items.of_thread(sort.word, most) for _ in range(2))
        for at, lanes in strips(sort.length, sort.lanes):
            ordinals = sort.ordinals(sort.keys(pointers, row).load(at, lanes))
            items.store(at, ordinals, sort.tags(pointers, row, at, lanes))
        sort.write(pointers, row, 0, sort.kept, sort_items(items, spare, sort.length, most, sort.lanes))

    return Kernel([sort.phase(sort_row, 1, SORTING_CYCLES)])


class _Buckets:
    """Cuts the range of a row's ordinals into many equal bins, and joins neighbouring bins into buckets of about
    equal length. Threads deal chunks of the row into the buckets, and then sort one bucket at a time in their caches.
    """

    def __init__(self, sort: KeyedSort) -> None:
        self.sort = sort
        self.chunks = minimum(ceil_divide(sort.length, _CHUNK_LENGTH), _MAX_CHUNKS)
        self.buckets = minimum(sort.length // _BUCKET_LENGTH, _MAX_BUCKETS)
        self.bin_bits = (
            min(sort.length.bit_length() - 4, _MAX_BIN_BITS) if isinstance(sort.length, int) else _MAX_BIN_BITS
        )
        self.bins = 1 << self.bin_bits
        self.row_bytes: Dim = 0
        self.extremes = self._reserve(sort.word, 2 * self.chunks)
        # For each chunk, how many of its keys lie below each bin and below the end.
        self.below = self._reserve(I32, self.chunks * (self.bins + 8))
        self.bucket_of_bin = self._reserve(U8, self.bins)
        self.starts = self._reserve(I32, self.buckets + 1)
        self.cursors = self._reserve(I32, self.chunks * _MAX_BUCKETS)
        self.items, self.spare = (self._reserve(sort.word, 2 * (sort.length + PADDING)) for _ in range(2))

    def _reserve(self, dtype: DType, length: Dim) -> Callable[[Sequence[k.Pointer], k.Number], k.Pointer]:
        """An array for each row in the scratch memory, as a function of the kernel's pointers and the row."""
        offset = self.row_bytes
        self.row_bytes += aligned(length * dtype.itemsize)
        return lambda pointers, row: (pointers[-1] + (row * self.row_bytes + offset)).cast(dtype)

    def kernel(self) -> Kernel:
        sort, length = self.sort, max(hint(self.sort.length), self.bins)
        phases = [
            sort.phase(self._find_extremes, self.chunks, 0.5),
            sort.phase(self._count, self.chunks, 2),
            sort.phase(self._lay_out, 1, self.bins * (3 + hint(self.chunks) / 8) / length),
            sort.phase(self._deal, self.chunks, 4),
            sort.phase(self._sort_bucket, self.buckets, SORTING_CYCLES * min(hint(sort.kept) / hint(sort.length), 1)),
        ]
        return Kernel(phases, sort.rows * self.row_bytes)

    def _find_extremes(self, pointers: Sequence[k.Pointer], row: k.Number, chunk: Bound) -> None:
        sort, keys = self.sort, self.sort.keys(pointers, row)
        begin, end = share(sort.length, self.chunks, chunk)
        spread = Spread(sort.ordinals(keys[begin]), sort.lanes)
        for at in k.loop(begin, end, sort.lanes):
            spread.add(sort.ordinals(keys.load(k.minimum(at, end - sort.lanes), sort.lanes)))
        self.extremes(pointers, row)[2 * chunk] = k.from_lanes(spread.totals()[:2])

    def _binned(
        self, pointers: Sequence[k.Pointer], row: k.Number, chunk: Bound, batch: Items | None = None
    ) -> Iterator[tuple[list[k.Number], list[k.Number]]]:
        """Loops over a chunk. Yields the bins of a few keys at a time, and where in `batch` their items are."""
        sort, keys, extremes = self.sort, self.sort.keys(pointers, row), self.extremes(pointers, row)
        spread = Spread(extremes[0], 1)
        for at in k.loop(2 * self.chunks):
            spread.add(extremes[at])
        lowest, highest, _ = spread.totals()
        shift = k.maximum(bit_length(distance(highest, lowest)) - self.bin_bits, 0)
        shift = k.convert(shift, dtypes.unsigned(sort.word))

        bins = k.thread_array(U32, _BATCH)
        begin, end = share(sort.length, self.chunks, chunk)
        for first in k.loop(begin, end, _BATCH):
            count = k.minimum(end - first, _BATCH)
            for at, lanes in strips(count, sort.lanes):
                ordinals = sort.ordinals(keys.load(first + at, lanes))
                bins[at] = k.convert(distance(ordinals, lowest) >> shift, U32)
                if batch is not None:
                    batch.store(at, ordinals, sort.tags(pointers, row, first + at, lanes))
            for offsets in unrolled(count):
                yield [bins[at] for at in offsets], offsets

    def _count(self, pointers: Sequence[k.Pointer], row: k.Number, chunk: Bound) -> None:
        counts = self.below(pointers, row) + chunk * (self.bins + 8)
        for at in k.loop(0, self.bins + 8, 8):
            counts[at] = k.constant(0, I32, 8)
        for bins, _ in self._binned(pointers, row, chunk):
            for bin in bins:
                counts[bin] += 1
        accumulate(counts, self.bins + 8)

    def _lay_out(self, pointers: Sequence[k.Pointer], row: k.Number, _: Bound) -> None:
        """A bin goes to the bucket in whose even share of the row it starts."""
        below, starts, cursors = self.below(pointers, row), self.starts(pointers, row), self.cursors(pointers, row)
        totals, stride = k.thread_array(I32, self.bins + 8), self.bins + 8
        for at in k.loop(0, stride, 8):
            totals[at] = below.load(at, 8)
        for chunk in k.loop(1, self.chunks):
            for at in k.loop(0, stride, 8):
                totals[at] = totals.load(at, 8) + below.load(chunk * stride + at, 8)

        bin = k.Variable(0)
        for bucket in k.loop(self.buckets):
            first_bin, end = bin.value, k.convert(k.as_number(share(self.sort.length, self.buckets, bucket)[1]), I32)
            with k.forever():
                k.leave_if(totals[bin.value] >= end)
                self.bucket_of_bin(pointers, row)[bin.value] = k.convert(bucket, U8)
                bin.value += 1
            cursor = k.Variable(totals[first_bin])
            starts[bucket] = cursor.value
            for chunk in k.loop(self.chunks):
                cursors[chunk * _MAX_BUCKETS + bucket] = cursor.value
                cursor.value += below[chunk * stride + bin.value] - below[chunk * stride + first_bin]
        starts[self.buckets] = self.sort.length

    def _deal(self, pointers: Sequence[k.Pointer], row: k.Number, chunk: Bound) -> None:
        items, batch = Items(self.items(pointers, row)), Items.of_thread(self.sort.word, _BATCH)
        cursors, bucket_of_bin = self.cursors(pointers, row) + chunk * _MAX_BUCKETS, self.bucket_of_bin(pointers, row)
        for bins, offsets in self._binned(pointers, row, chunk, batch):
            for place in items.deal([cursors + bucket_of_bin[bin] for bin in bins], batch, offsets):
                (items + place).words.cast(U8).prefetch(64)

    def _sort_bucket(self, pointers: Sequence[k.Pointer], row: k.Number, bucket: Bound) -> None:
        sort, room = self.sort, CACHED_BYTES // self.sort.item_bytes
        begin, end = (k.convert(self.starts(pointers, row)[at], I64) for at in (bucket, bucket + 1))
        with k.when(begin < k.minimum(end, sort.kept)):
            # The thread's own memory is already in the cache.
            spares = Items.of_thread(sort.word, room), Items(self.spare(pointers, row)) + begin
            spare = Items(k.select(end - begin <= room, *(spare.words for spare in spares)))
            items = sort_items(
                Items(self.items(pointers, row)) + begin, spare, end - begin, MAX_SORTED_LENGTH, sort.lanes
            )
            sort.write(pointers, row, begin, k.minimum(end, sort.kept) - begin, items)
