"""A sort by one operand's values: how its keys become ordinals, and how sorted items become results."""

from __future__ import annotations

import copy
from collections.abc import Sequence

from tensorkiln import dtypes
from tensorkiln.backends.cpu.kernels.kernel import Phase
from tensorkiln.backends.cpu.kernels.sorting.items import Items
from tensorkiln.backends.cpu.kernels.sorting.ranges import Task, phase, set_bits, strips, unrolled
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound
from tensorkiln.codegen.ordering import Ordinals
from tensorkiln.dtypes import BOOL, I64
from tensorkiln.hlo import Instruction
from tensorkiln.hlo.primitives import TopK
from tensorkiln.hlo.sizes import Dim, hint, product
from tensorkiln.support.target import Target


class KeyedSort(Ordinals):
    """An item's tag is its position in the row; or, to spare a gather, its payload if there is one that fits."""

    def __init__(self, instruction: Instruction, key: int, descending: bool, target: Target) -> None:
        keys = instruction.operands[key]
        super().__init__(keys.dtype, descending)
        self.length = keys.shape[-1]
        self.rows = product(keys.shape[:-1])
        self.size = keys.size
        self.item_bytes = 2 * self.word.itemsize
        self.lanes = target.vector_bytes // self.word.itemsize
        self._is_top_k = isinstance(instruction, TopK)
        self.kept = instruction.k if isinstance(instruction, TopK) else self.length  # of each row
        self._operands, self._key = len(instruction.operands), key
        self._payloads = [number for number in range(self._operands) if number != key]
        sizes = [instruction.operands[number].dtype.itemsize for number in self._payloads]
        self._carries_payload = len(sizes) == 1 and sizes[0] <= self.word.itemsize

    def only_if(self, indicator: Dim) -> KeyedSort:
        """Gives the same sort, with no rows where `indicator` is 0 rather than 1."""
        other = copy.copy(self)
        other.rows = self.rows * indicator
        return other

    def phase(self, task: Task, parts: Dim, cycles: float) -> Phase:
        """Makes a phase with `parts` tasks in each row, which takes so many cycles for each key."""
        return phase(task, self.rows, parts, cycles * hint(self.size), self.size)

    def keys(self, pointers: Sequence[k.Pointer], row: k.Number) -> k.Pointer:
        return pointers[self._key] + row * self.length

    def positions(self, first: k.Number, lanes: int) -> k.Number:
        return k.convert(first, self.word) + k.lane_ids(lanes, self.word)

    def tags(self, pointers: Sequence[k.Pointer], row: k.Number, first: k.Number, lanes: int) -> k.Number:
        if not self._carries_payload:
            return self.positions(first, lanes)
        payloads = pointers[self._payloads[0]].load(row * self.length + first, lanes)
        return k.convert(k.bitcast(payloads, dtypes.unsigned(payloads.dtype)), self.word)

    def write(self, pointers: Sequence[k.Pointer], row: k.Number, begin: Bound, count: Bound, items: Items) -> None:
        """Fills `count` places of a row of the results from sorted items, which start with the first of any ties."""
        results = [pointer + (row * self.kept + begin) for pointer in pointers[self._operands :]]
        keys, lost_bits = results[self._key], k.Variable(k.constant(False, BOOL))
        for at, lanes in strips(count, self.lanes):
            ordinals = items.ordinals(at, lanes)
            keys[at] = self.key_of(ordinals)
            if self.dtype in dtypes.FLOATS:
                lost_bits.value |= k.any_lane(ordinals.eq(0) | ordinals.eq(self._nan_ordinal))
            if self._is_top_k or self._carries_payload:
                tags = results[1 - self._key]
                tags[at] = k.bitcast(k.convert(items.tags(at, lanes), dtypes.unsigned(tags.dtype)), tags.dtype)
        if self.dtype in dtypes.FLOATS:
            with k.when(lost_bits.value, likely=False):
                self._restore_zeros_and_nans(self.keys(pointers, row), keys, count, items)
        for payload in [] if self._carries_payload else self._payloads:
            for offsets in unrolled(count):
                for at in offsets:
                    results[payload][at] = pointers[payload][row * self.length + k.convert(items.tags(at), I64)]

    def _restore_zeros_and_nans(self, row: k.Pointer, result: k.Pointer, count: Bound, items: Items) -> None:
        """Their ordinals do not tell their bits. But the sort is stable, so they come in the same order as in `row`."""
        for is_nan in k.loop(2):
            ordinal = k.convert(is_nan, self.word) * self._nan_ordinal
            cursor, end = k.Variable(items.search(ordinal, count)), items.search(ordinal + 1, count)
            for at, lanes in strips(self.length, self.lanes):
                k.leave_if(cursor.value >= end)
                for lane in set_bits(k.lane_bits(self.ordinals(row.load(at, lanes)).eq(ordinal))):
                    k.leave_if(cursor.value >= end)
                    result[cursor.value] = row[at + lane]
                    cursor.value += 1
