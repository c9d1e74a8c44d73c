"""Sorts whose order is that of one operand's values."""

from __future__ import annotations

import numpy as np

from tensorkiln import dtypes
from tensorkiln.codegen import loops as k
from tensorkiln.codegen import storage
from tensorkiln.dtypes import F16, I32, I64, DType
from tensorkiln.hlo import Computation
from tensorkiln.hlo.ir import Compare, Direction


def plain_order(comparator: Computation) -> tuple[int, bool] | None:
    """If all it does is `<` or `>` on one operand: which operand, and whether the larger comes first."""
    (test,) = comparator.results
    if not isinstance(test, Compare) or test.direction not in (Direction.LT, Direction.GT):
        return None
    for key, pair in enumerate(zip(comparator.parameters[::2], comparator.parameters[1::2])):
        if set(pair) == set(test.operands):
            return key, (test.direction is Direction.GT) == (pair == test.operands)
    return None


class Ordinals:
    """The ordinals of keys are signed integers, which rise in the order wanted and are equal where keys tie.

    Floats that compare equal to zero share one ordinal. So do all NaNs, which count as larger than infinity.
    """

    def __init__(self, dtype: DType, descending: bool) -> None:
        self.dtype, self._descending = dtype, descending
        self.word = I64 if dtype.itemsize == 8 else I32
        self._width = 8 * dtype.itemsize
        if self.dtype in dtypes.FLOATS:
            least = 1 if self.dtype == F16 else 1 << dtypes.finfo(self.dtype).nmant  # no f16 is a denormal f32
            self._least, self._nan = least, int(np.array(np.inf, self.dtype).view(dtypes.signed(self.dtype))) + 1
            self._nan_ordinal = -self._nan if descending else self._nan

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
