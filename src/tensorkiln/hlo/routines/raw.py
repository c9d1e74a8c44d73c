"""The routine that takes a string's bytes as numbers."""

from __future__ import annotations

import numpy as np

from tensorkiln.dtypes import STRING, Array, DType
from tensorkiln.hlo.routines import Routine
from tensorkiln.hlo.sizes import Dim
from tensorkiln.hlo.types import TensorType, Type


class ReadRaw(Routine):
    """Gives a last axis of `count` real numbers from each string, which is cut or padded with zero bytes to fit."""

    number_dtype: DType
    count: Dim
    is_big_endian: bool

    def infer(self) -> Type:
        self.need_operands((STRING, shape := self.operands[0].shape))
        return TensorType(self.number_dtype, (*shape, self.count))

    def evaluate(self, *operands: Array) -> Array:
        size = int(self.count) * self.dtype.itemsize
        memory = b"".join(text[:size].ljust(size, b"\0") for text in operands[0].flat)
        words = np.frombuffer(memory, f"{'>' if self.is_big_endian else '<'}u{self.dtype.itemsize}")
        return words.astype(f"u{self.dtype.itemsize}").view(self.dtype).reshape(self.shape)
