"""The routine that writes a tensor in protobuf's wire format."""

from __future__ import annotations

from enum import IntEnum

import numpy as np

from tensorkiln.dtypes import COMPLEX, STRING, Array
from tensorkiln.hlo.ir import need
from tensorkiln.hlo.routines import Routine
from tensorkiln.hlo.types import TensorType, Type
from tensorkiln.support.encoding import varints


class Tag(IntEnum):
    """The byte that starts each field of a TensorProto, and of the messages in it."""

    DTYPE = SIZE = 1 << 3
    SHAPE = AXIS = 2 << 3 | 2
    CONTENT = 4 << 3 | 2
    STRING = 8 << 3 | 2


def _field(tag: Tag, contents: bytes) -> bytes:
    return varints(tag, len(contents)) + contents


class WriteTensor(Routine):
    """Gives the TensorProto of a tensor that is not complex, as one string."""

    dtype_number: int
    axes: int  # how many of the operand's the proto has; any others make up one element
    lists_strings: bool  # each in a field of its own, and not as content that has all their lengths first

    def infer(self) -> Type:
        (x,) = self.operands
        valid = x.dtype not in COMPLEX and 0 <= self.axes <= x.rank and self.dtype_number > 0
        need(valid, "{} cannot take {} axes of {} as dtype {}", self.opcode, self.axes, x.type, self.dtype_number)
        return TensorType(STRING)

    def evaluate(self, *operands: Array) -> Array:
        (x,) = operands
        axes = (_field(Tag.AXIS, varints(Tag.SIZE, size) if size else b"") for size in x.shape[: self.axes])
        parts = [varints(Tag.DTYPE, self.dtype_number), _field(Tag.SHAPE, b"".join(axes))]
        if x.dtype == STRING and self.lists_strings:
            parts += [_field(Tag.STRING, text) for text in x.flat]
        elif x.size:
            content = b"".join([varints(*map(len, x.flat)), *x.flat]) if x.dtype == STRING else x.tobytes()
            parts.append(_field(Tag.CONTENT, content))
        return np.array(b"".join(parts), STRING)
