"""Stable sorts of rows, and top-k. What is sorted is an item for each element, which holds its position.

Groups sort tiles of a row in their own memory, by a bitonic network. Where the order is that of a key, the tiles are
then merged in pairs. Any other comparator keeps to the network, which gives a permutation even if it is no ordering.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

from tensorkiln import dtypes
from tensorkiln.backends.gpu.kernels.phases import (
    GROUP_SIZE,
    Groups,
    Kernel,
    Phase,
    Pointers,
    Tasks,
    Threads,
    index_of,
)
from tensorkiln.codegen import elementwise, storage
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Index, counting, unravel
from tensorkiln.codegen.loops import groups
from tensorkiln.codegen.ordering import Ordinals, plain_order
from tensorkiln.dtypes import I32, I64, U32, U64, DType
from tensorkiln.hlo import Instruction, TensorType
from tensorkiln.hlo.primitives import Sort, TopK
from tensorkiln.hlo.sizes import ceil_divide, fixed_shape, power_of_two

Item = Sequence[k.Number]

_MAX_TILE = 2048
_MERGED_BY_A_THREAD = 8


class Order(ABC):
    fields: Sequence[DType]  # of an item

    @abstractmethod
    def item(self, pointers: Pointers, offset: Index, position: k.Number) -> Item:
        """Makes the item of the element at `offset` in the whole tensor, and at the u32 `position` in its row."""

    @abstractmethod
    def precedes(self, pointers: Pointers, row_start: k.Number, a: Item, b: Item) -> k.Number: ...

    def position(self, item: Item) -> k.Number:
        return k.convert(k.convert(item[-1], U32), I64)


class ByKey(Order):
    """Orders by an unsigned key. One of 32 bits shares a word with the position."""

    def __init__(self, dtype: DType, key: Callable[[Pointers, Index], k.Number]) -> None:
        self.fields, self._key = [U64] if dtype == U32 else [U64, U32], key

    def item(self, pointers: Pointers, offset: Index, position: k.Number) -> Item:
        key = k.convert(self._key(pointers, offset), U64)
        return [key << 32 | k.convert(position, U64)] if len(self.fields) == 1 else [key, position]

    def precedes(self, pointers: Pointers, row_start: k.Number, a: Item, b: Item) -> k.Number:
        return a[0] < b[0] if len(a) == 1 else k.select(a[0].eq(b[0]), a[1] < b[1], a[0] < b[0])

    def key(self, item: Item) -> k.Number:
        return k.convert(item[0] >> 32 if len(item) == 1 else item[0], I64)


class _ByComparator(Order):
    fields = (U32,)

    def __init__(self, sort: Sort) -> None:
        self._sort = sort

    def item(self, pointers: Pointers, offset: Index, position: k.Number) -> Item:
        return [position]

    def precedes(self, pointers: Pointers, row_start: k.Number, a: Item, b: Item) -> k.Number:
        pairs = [
            [storage.decode(pointer[row_start + self.position(item)], x.dtype) for item in (a, b)]
            for pointer, x in zip(pointers, self._sort.operands)
        ]
        (before,) = elementwise.apply_function(self._sort.comparator, [x for pair in pairs for x in pair])
        (after,) = elementwise.apply_function(self._sort.comparator, [x for pair in pairs for x in pair[::-1]])
        return before | (~after & (a[0] < b[0]))


def _get(arrays: Pointers, at: k.Operand) -> Item:
    return [array[at] for array in arrays]


def _put(arrays: Pointers, at: k.Operand, item: Item) -> None:
    for array, field in zip(arrays, item):
        array[at] = field


def _pair(number: k.Number, distance: k.Number, mask: k.Number) -> tuple[k.Number, k.Number]:
    """Finds the two places that a comparator of the network joins."""
    lower = 2 * number - (number & (distance - 1))
    return lower, lower ^ mask


class RowSort:
    """Phases that leave the first `kept` items of each row in order, in a kernel's last scratch tensors."""

    def __init__(self, order: Order, rows: int, length: int, kept: int) -> None:
        self._order, self._rows, self._length, self._kept = order, rows, length, kept
        self._tile = min(power_of_two(length), _MAX_TILE)
        self._runs = [self._tile << level for level in range((ceil_divide(length, self._tile) - 1).bit_length())]
        self._merges = len(self._runs) if isinstance(order, ByKey) else 0
        # Merges go to and fro between two halves.
        self.scratch = [TensorType(dtype, (2 if self._merges else 1, rows, length)) for dtype in order.fields]
        self.phases: list[Phase] = [self._sort_tiles()]
        if self._runs:
            self.phases.append(self._merge_runs() if self._merges else self._exchange_between_tiles())

    def sorted_item(self, pointers: Pointers, offset: k.Number) -> Item:
        return _get(self._items(pointers, self._merges % 2), offset)

    def _items(self, pointers: Pointers, half: int | k.Number = 0) -> Pointers:
        return [pointer + half * (self._rows * self._length) for pointer in pointers[-len(self.scratch) :]]

    def _exchange(self, pointers: Pointers, row: k.Number, items: Pointers, lower: k.Number, upper: k.Number) -> None:
        a, b = _get(items, lower), _get(items, upper)
        with k.when(self._order.precedes(pointers, row * self._length, b, a)):
            _put(items, lower, b)
            _put(items, upper, a)

    def _sort_tiles(self) -> Groups:
        """Sorts each tile. Every comparator puts the smaller item first, so those past a row's end are left out."""
        rows, length, tile = self._rows, self._length, self._tile
        tiles, stages = ceil_divide(length, tile), tile.bit_length() - 1
        slots = max(tile, 2 * GROUP_SIZE)  # several rows, if they are short
        count = ceil_divide(rows * tiles * tile, slots)

        def emit(pointers: Pointers, group: k.Number, thread: Index) -> None:
            shared = [groups.group_array(dtype, slots) for dtype in self._order.fields]

            def element_in(slot: k.Number) -> Iterator[tuple[Index, Index]]:
                flat = index_of(group, count) * slots + index_of(slot, slots)
                row, at = (flat // (tiles * tile)).emit(), (flat % (tiles * tile)).emit()
                with k.when((row < rows) & (at < length)):
                    yield index_of(row, rows), index_of(at, length)

            for slot in k.loop(thread.emit(), slots, GROUP_SIZE):
                for row, at in element_in(slot):
                    _put(shared, slot, self._order.item(pointers, row * length + at, at.emit(U32)))
            groups.barrier()
            block, distance = k.Variable(k.constant(1, I32)), k.Variable(k.constant(1, I32))
            for _ in counting(stages * (stages + 1) // 2):
                size, gap = block.value, distance.value
                mask = k.select(gap.eq(size), 2 * gap - 1, gap)
                for turn in counting(slots // (2 * GROUP_SIZE)):
                    lower, upper = _pair((turn * GROUP_SIZE + thread).emit(I32), gap, mask)
                    for row, _ in element_in(upper):
                        self._exchange(pointers, row.emit(), shared, lower, upper)
                block.value = k.select(gap.eq(1), 2 * size, size)
                distance.value = k.select(gap.eq(1), 2 * size, gap >> 1)
                groups.barrier()
            for slot in k.loop(thread.emit(), slots, GROUP_SIZE):
                for row, at in element_in(slot):
                    with k.when((slot & (tile - 1)) < self._kept):
                        _put(self._items(pointers), (row * length + at).emit(), _get(shared, slot))

        return Groups(GROUP_SIZE, [(count,)], emit)

    def _exchange_between_tiles(self) -> Groups:
        """Runs the rest of the network, with one launch for each of its steps."""
        pairs = self._runs[-1]
        count = self._rows * pairs // GROUP_SIZE

        def emit(pointers: Pointers, group: k.Number, thread: Index, distance: k.Number, mask: k.Number) -> None:
            row, number = unravel(index_of(group, count) * GROUP_SIZE + thread, (self._rows, pairs))
            (lower, upper), start = _pair(number.emit(), distance, mask), (row * self._length).emit()
            with k.when(upper < self._length):
                self._exchange(pointers, row.emit(), self._items(pointers), start + lower, start + upper)

        distances = [(run, run >> shift) for run in self._runs for shift in range(run.bit_length())]
        return Groups(GROUP_SIZE, [(count, gap, 2 * gap - 1 if gap == run else gap) for run, gap in distances], emit)

    def _merge_runs(self) -> Groups:
        """Merges runs in pairs. Each thread searches both for where its piece starts, and merges from there."""
        rows, length, kept = self._rows, self._length, self._kept

        def emit(pointers: Pointers, group: k.Number, thread: Index, *scalars: k.Number) -> None:
            run, pairs, pieces, half = scalars
            task = k.convert(group, I64) * GROUP_SIZE + thread.emit()
            row, start, first = (
                task / pieces / pairs,
                task / pieces % pairs * 2 * run,
                task % pieces * _MERGED_BY_A_THREAD,
            )
            counts = [k.maximum(k.minimum(length - at, k.minimum(run, kept)), 0) for at in (start, start + run)]
            stop = k.minimum(first + _MERGED_BY_A_THREAD, k.minimum(counts[0] + counts[1], kept))
            left, merged = ([x + (row * length + start) for x in self._items(pointers, at)] for at in (half, 1 - half))
            with k.when((row < rows) & (first < stop)):
                self._merge_piece(pointers, left, [x + run for x in left], counts, merged, first, stop)

        rounds = []
        for level, run in enumerate(self._runs):
            pairs, pieces = ceil_divide(length, 2 * run), ceil_divide(min(2 * run, kept), _MERGED_BY_A_THREAD)
            rounds.append((ceil_divide(rows * pairs * pieces, GROUP_SIZE), run, pairs, pieces, level % 2))
        return Groups(GROUP_SIZE, rounds, emit)

    def _merge_piece(
        self,
        pointers: Pointers,
        left: Pointers,
        right: Pointers,
        counts: Sequence[k.Number],
        merged: Pointers,
        first: k.Number,
        stop: k.Number,
    ) -> None:
        def left_is_next(at: k.Number, other: k.Number) -> k.Number:
            return self._order.precedes(pointers, k.constant(0), _get(left, at), _get(right, other))

        taken, most = k.Variable(k.maximum(first - counts[1], 0)), k.Variable(k.minimum(first, counts[0]))
        with k.forever():
            k.leave_if(taken.value >= most.value)
            middle = (taken.value + most.value) >> 1
            is_taken = left_is_next(middle, first - 1 - middle)
            taken.value, most.value = (
                k.select(is_taken, middle + 1, taken.value),
                k.select(is_taken, most.value, middle),
            )
        for place in k.loop(first, stop):
            at, other = taken.value, place - taken.value
            from_left = k.Variable(at < counts[0])
            with k.when(from_left.value & (other < counts[1])):
                from_left.value = left_is_next(at, other)
            _put(merged, place, _get([k.select(from_left.value, a + at, b + other) for a, b in zip(left, right)], 0))
            taken.value = at + k.convert(from_left.value, I64)


def _by_operand(it: Instruction, number: int, descending: bool) -> ByKey:
    ordinals = Ordinals(it.operands[number].dtype, descending)
    unsigned = dtypes.unsigned(ordinals.word)

    def key(pointers: Pointers, offset: Index) -> k.Number:
        signed = ordinals.ordinals(pointers[number][offset.emit()])
        return k.convert(signed, unsigned) ^ (1 << 8 * unsigned.itemsize - 1)

    return ByKey(unsigned, key)


def _order_of(it: Sort | TopK) -> Order:
    if isinstance(it, TopK):
        return _by_operand(it, 0, descending=True)
    plain = plain_order(it.comparator)
    return _ByComparator(it) if plain is None else _by_operand(it, *plain)


def sort_kernel(it: Sort | TopK) -> Kernel:
    *batch, length = fixed_shape(it.operands[0].shape)
    rows, kept = math.prod(batch), int(it.k) if isinstance(it, TopK) else length
    operands, order, is_top_k = len(it.operands), _order_of(it), isinstance(it, TopK)
    sort = RowSort(order, rows, length, kept)

    def gather(pointers: Pointers, threads: Threads) -> None:
        for task in threads.each(rows * kept):
            row, at = unravel(task, (rows, kept))
            position = order.position(sort.sorted_item(pointers, (row * length + at).emit()))
            values = [pointer[(row * length).emit() + position] for pointer in pointers[:operands]]
            _put(pointers[operands:], task.emit(), [*values, k.convert(position, I32)] if is_top_k else values)

    return Kernel([*sort.phases, Tasks(rows * kept, 4 * operands, gather)], sort.scratch)
