"""A sort by one operand's values: how its keys become ordinals, and how sorted items become results."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorkiln import dtypes
from tensorkiln.backends.cpu.sorting.items import Items
from tensorkiln.backends.cpu.sorting.ranges import set_bits, strips, unrolled
from tensorkiln.dtypes import BOOL, F16, I32, I64
from tensorkiln.hlo import Instruction, Opcode
from tensorkiln.kernels import loops as k
from tensorkiln.kernels import storage
from tensorkiln.target import Target

MAX_LENGTH = (1 << 31) - 1  # positions and counters are s32


class KeyedSort:
    """The ordinals of the keys are signed integers, which rise in the order wanted and are equal where keys tie.

    Floats that compare equal to zero share one ordinal. So do all NaNs, which count as larger than infinity.
    An item's tag is its position in the row; or, to spare a gather, its payload if there is just one that fits.
    """

    def __init__(self, instruction: Instruction, key: int, descending: bool, target: Target) -> None:
        keys = instruction.operands[key]
        self.dtype, self.length = keys.dtype, keys.shape[-1]
        self.rows = keys.size // self.length
        self.word = I64 if keys.dtype.itemsize == 8 else I32
        self.item_bytes = 2 * self.word.itemsize
        self.lanes = target.vector_bytes // self.word.itemsize
        self._is_top_k = instruction.opcode is Opcode.TOP_K
        self.kept = instruction.k if self._is_top_k else self.length  # of each row
        self._operands, self._key, self._descending = len(instruction.operands), key, descending
        self._payloads = [number for number in range(self._operands) if number != key]
        sizes = [instruction.operands[number].dtype.itemsize for number in self._payloads]
        self._carries_payload = len(sizes) == 1 and sizes[0] <= self.word.itemsize
        self._width = 8 * keys.dtype.itemsize
        if self.dtype in dtypes.FLOATS:
            least = 1 if self.dtype == F16 else 1 << dtypes.finfo(self.dtype).nmant  # no f16 is a denormal f32
            self._least, self._nan = least, int(np.array(np.inf, self.dtype).view(dtypes.signed(self.dtype))) + 1
            self._nan_ordinal = -self._nan if descending else self._nan

    def keys(self, pointers: Sequence[k.Pointer], row: k.Number) -> k.Pointer:
        return pointers[self._key] + row * self.length

    def ordinals(self, keys: k.Number) -> k.Number:
        """Of keys as memory holds them."""
        if self.dtype not in dtypes.FLOATS:
            return k.convert(keys, self.word) ^ self._integer_flips
        bits = k.convert(k.bitcast(keys, dtypes.signed(keys.dtype)), self.word)
        size = bits & ((1 << self._width - 1) - 1)
        size = k.select(size < self._least, 0, k.minimum(size, self._nan))
        negative = (bits < 0) & (size < self._nan)
        return k.select(negative, size, -size) if self._descending else k.select(negative, -size, size)

    def key_of(self, ordinals: k.Number) -> k.Number:
        """A key, as memory holds it, that has this ordinal."""
        stored = storage.memory_dtype(self.dtype)
        if self.dtype not in dtypes.FLOATS:
            return k.convert(ordinals ^ self._integer_flips, stored)
        rising = -ordinals if self._descending else ordinals
        bits = k.select(rising < 0, -rising | -(1 << self._width - 1), rising)
        return k.bitcast(k.convert(bits, dtypes.signed(stored)), stored)

    @property
    def _integer_flips(self) -> int:
        sign = np.iinfo(self.word).min if self.dtype == dtypes.unsigned(self.word) else 0
        return ~sign if self._descending else sign

    def positions(self, first: k.Number, lanes: int) -> k.Number:
        return k.convert(first, self.word) + k.lane_ids(lanes, self.word)

    def tags(self, pointers: Sequence[k.Pointer], row: k.Number, first: k.Number, lanes: int) -> k.Number:
        if not self._carries_payload:
            return self.positions(first, lanes)
        payloads = pointers[self._payloads[0]].load(row * self.length + first, lanes)
        return k.convert(k.bitcast(payloads, dtypes.unsigned(payloads.dtype)), self.word)

    def write(
        self, pointers: Sequence[k.Pointer], row: k.Number, begin: k.Operand, count: k.Operand, items: Items
    ) -> None:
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

    def _restore_zeros_and_nans(self, row: k.Pointer, result: k.Pointer, count: k.Operand, items: Items) -> None:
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
