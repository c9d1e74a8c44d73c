"""Items, which are pairs of an ordinal and a tag, and one thread's stable sort of them."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import dtypes
from tensorkiln.backends.cpu.kernels.sorting.ranges import bisect, unrolled
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound
from tensorkiln.dtypes import I32, I64, U32, U64, DType
from tensorkiln.hlo.sizes import Dim, power_of_two
from tensorkiln.support.records import dataclass

PADDING = 32  # the items past an array's end that may be read
_MAX_RANKED = 128  # up to here comparing every pair is faster than counting digits
_MAX_DIGIT_BITS = 11  # so that the counters stay in L1


def bit_length(x: k.Number) -> k.Number:
    """Of an unsigned number, as an s64."""
    for step in range(3 + x.dtype.itemsize.bit_length() - 1):
        x |= x >> (1 << step)
    return k.convert(k.popcount(x), I64)


def distance(ordinals: k.Number, lowest: k.Number) -> k.Number:
    return k.bitcast(ordinals - lowest, dtypes.unsigned(ordinals.dtype))


def accumulate(counts: k.Pointer, length: Bound) -> None:
    """Replaces each s32 by the sum of those before it. `length` is a multiple of 8."""
    zeros = k.constant(0, I32, 8)
    total = k.Variable(zeros)
    for at in k.loop(0, length, 8):
        sums = own = counts.load(at, 8)
        for step in (1, 2, 4):
            sums += k.shuffle(zeros, sums, range(8 - step, 16 - step))
        counts[at] = sums - own + total.value
        total.value += sums[7]


@dataclass(frozen=True)
class Items:
    """An array of items. Both halves of one have the ordinals' dtype, s32 or s64."""

    words: k.Pointer

    @staticmethod
    def of_thread(word: DType, capacity: Dim) -> Items:
        return Items(k.thread_array(word, 2 * (capacity + PADDING)))

    def __add__(self, offset: Bound) -> Items:
        return Items(self.words + 2 * offset)

    def ordinals(self, at: Bound, lanes: int = 1) -> k.Number:
        return self.words[2 * at] if lanes == 1 else self.words.load(2 * at, 2 * lanes)[::2]

    def tags(self, at: Bound, lanes: int = 1) -> k.Number:
        return self.words[2 * at + 1] if lanes == 1 else self.words.load(2 * at, 2 * lanes)[1::2]

    def store(self, at: Bound, ordinals: k.Number, tags: k.Number) -> None:
        interleaved = [lane + half for lane in range(ordinals.lanes) for half in (0, ordinals.lanes)]
        self.words[2 * at] = k.shuffle(ordinals, tags, interleaved)

    def search(self, ordinal: k.Number, count: Bound) -> k.Number:
        """How many of `count` sorted items lie below `ordinal`."""
        return bisect(0, count, lambda at: self.ordinals(at) >= ordinal)

    def copy_one(self, at: Bound, source: Items, source_at: Bound) -> None:
        whole = (source + source_at).words.cast(U64).load(0, self.words.dtype.itemsize // 4)
        (self + at).words.cast(U64)[0] = whole

    def deal(self, cursors: Sequence[k.Pointer], source: Items, offsets: Sequence[k.Number]) -> list[k.Number]:
        """Copies items to where their s32 cursors point, advances those, and gives the places."""
        places = []
        for cursor in cursors:
            places.append(k.convert(k.bitcast(place := cursor[0], U32), I64))
            cursor[0] = place + 1
        # The copies come last, or each cursor's load would wait to learn the address of the copy before it.
        for place, offset in zip(places, offsets):
            self.copy_one(place, source, offset)
        return places


class Spread:
    """Running extremes of ordinals, and the bits in which they differ."""

    def __init__(self, first: k.Number, lanes: int) -> None:
        self._first = first
        self._lowest, self._highest = (k.Variable(k.splat(first, lanes)) for _ in range(2))
        self._differing = k.Variable(k.constant(0, first.dtype, lanes))

    def add(self, ordinals: k.Number) -> None:
        self._lowest.value = k.minimum(self._lowest.value, ordinals)
        self._highest.value = k.maximum(self._highest.value, ordinals)
        self._differing.value |= ordinals ^ self._first

    def totals(self) -> tuple[k.Number, k.Number, k.Number]:
        lowest, highest, differing = self._lowest.value, self._highest.value, self._differing.value
        while half := lowest.lanes // 2:
            lowest, highest = k.minimum(lowest[:half], lowest[half:]), k.maximum(highest[:half], highest[half:])
            differing = differing[:half] | differing[half:]
        return lowest, highest, differing


def sort_items(items: Items, spare: Items, count: Bound, most: int, lanes: int) -> Items:
    """Sorts `count` items by ordinal, and returns whichever array they end up in. `most` bounds `count`."""
    if most <= _MAX_RANKED:
        return _sort_by_rank(items, spare, count, min(2 * lanes, power_of_two(most)))
    if isinstance(count, int):
        return _sort_by_digits(items, spare, k.constant(count), lanes)
    result, count = k.Variable(spare.words), k.as_number(count)
    with k.when(count <= _MAX_RANKED):
        _sort_by_rank(items, spare, count, 2 * lanes)
    with k.otherwise():
        result.value = _sort_by_digits(items, spare, count, lanes).words
    return Items(result.value)


def _sort_by_rank(items: Items, result: Items, count: Bound, lanes: int) -> Items:
    """Each item's place is the number of items that come before it. No branch depends on the data."""
    word = items.words.dtype
    places = k.thread_array(word, lanes)
    for first in k.loop(0, count, lanes):
        last, own = k.minimum(first + lanes, count), items.ordinals(first, lanes)
        place = k.Variable(k.splat(k.convert(first, word), lanes))
        for other in k.loop(first):
            place.value -= k.convert(items.ordinals(other) > own, word)
        for other in k.loop(first, last):
            earlier = k.convert(other - first, word) < k.lane_ids(lanes, word)
            place.value += k.convert((items.ordinals(other) < own) | (items.ordinals(other).eq(own) & earlier), word)
        for other in k.loop(last, count):
            place.value += k.convert(items.ordinals(other) < own, word)
        places[0] = place.value
        for lane in k.loop(last - first):
            result.copy_one(k.convert(places[lane], I64), items, first + lane)
    return result


def _sort_by_digits(items: Items, spare: Items, count: k.Number, lanes: int) -> Items:
    """A radix sort, lowest digit first, over only those bits in which these ordinals differ."""
    unsigned = dtypes.unsigned(items.words.dtype)
    spread = Spread(items.ordinals(0), lanes)
    for at in k.loop(0, count, lanes):
        spread.add(items.ordinals(k.minimum(at, count - lanes), lanes))
    lowest, highest, differing = spread.totals()
    first_bit, last_bit = k.convert(k.trailing_zeros(differing), I64), bit_length(distance(highest, lowest))
    bits = k.maximum(last_bit - first_bit, 1)
    widest = k.minimum(bit_length(k.convert(count, unsigned)) + 1, _MAX_DIGIT_BITS)
    passes = (bits + widest - 1) // widest
    width = k.maximum((bits + passes - 1) // passes, 3)

    cursors = k.thread_array(I32, 1 << _MAX_DIGIT_BITS)
    source, destination, shift = k.Variable(items.words), k.Variable(spare.words), k.Variable(first_bit)
    with k.forever():
        k.leave_if(shift.value >= last_bit)
        before, after = Items(source.value), Items(destination.value)
        amount, mask = k.convert(shift.value, unsigned), k.convert((1 << width) - 1, unsigned)

        def cursor(at: k.Number) -> k.Pointer:
            return cursors + ((distance(before.ordinals(at), lowest) >> amount) & mask)

        for at in k.loop(0, 1 << width, 8):
            cursors[at] = k.constant(0, I32, 8)
        for offsets in unrolled(count):
            for at in offsets:
                cursor(at)[0] += 1
        accumulate(cursors, 1 << width)
        for offsets in unrolled(count):
            after.deal([cursor(at) for at in offsets], before, offsets)
        source.value, destination.value = after.words, before.words
        shift.value += width
    return Items(source.value)
