"""A sort by one operand's values: how its keys become ordinals, and how sorted items become results."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorkiln import dtypes
from tensorkiln.backends.cpu.sorting.items import Items, strips, unrolled
from tensorkiln.dtypes import F16, I32, I64
from tensorkiln.hlo import Instruction, Opcode
from tensorkiln.kernels import loops as k
from tensorkiln.kernels import storage
from tensorkiln.target import Target

MAX_LENGTH = (1 << 31) - 1  # positions and counters are s32


class KeyedSort:
    """The ordinals of the keys are signed integers, which rise in the order wanted and are equal where keys tie.

    Floats that compare equal to zero share one ordinal. So do all NaNs, which count as larger than infinity.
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
        self._width = 8 * keys.dtype.itemsize
        if self.dtype in dtypes.FLOATS:
            least = 1 if self.dtype == F16 else 1 << dtypes.finfo(self.dtype).nmant  # no f16 is a denormal f32
            self._least, self._nan = least, int(np.array(np.inf, self.dtype).view(dtypes.signed(self.dtype))) + 1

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

    def read(self, keys: k.Pointer, begin: k.Operand, count: k.Operand, items: Items) -> None:
        """Makes items of `count` keys of a row."""
        for at, lanes in strips(0, count, self.lanes):
            items.store(at, self.ordinals(keys.load(begin + at, lanes)), begin + at)

    def write(
        self, pointers: Sequence[k.Pointer], row: k.Number, begin: k.Operand, count: k.Operand, items: Items
    ) -> None:
        """Fills `count` places of a row of the results from sorted items."""
        operands = [pointer + row * self.length for pointer in pointers[: self._operands]]
        results = [pointer + (row * self.kept + begin) for pointer in pointers[self._operands :]]
        for at, lanes in strips(0, count, self.lanes):
            ordinals = items.ordinals(at, lanes)
            results[self._key][at] = self.key_of(ordinals)
            if self._is_top_k:
                results[1][at] = k.convert(items.positions(at, lanes), I32)
            if self.dtype in dtypes.FLOATS:
                shared = ordinals.eq(0) | ordinals.eq(-self._nan if self._descending else self._nan)
                with k.when(k.any_lane(shared), likely=False):
                    for lane in k.loop(at, at + lanes):
                        results[self._key][lane] = operands[self._key][items.position(lane)]
        for payload in range(self._operands):
            if payload != self._key:
                for at in unrolled(count):
                    results[payload][at] = operands[payload][items.position(at)]
