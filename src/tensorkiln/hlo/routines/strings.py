"""The routines that stand in for comparing and adding strings."""

from __future__ import annotations

import numpy as np

from tensorkiln.dtypes import I8, STRING, Array
from tensorkiln.hlo.ir import need
from tensorkiln.hlo.routines import Routine
from tensorkiln.hlo.types import TensorType, Type, shapes_agree


def _need_strings(it: Routine) -> None:
    """Each operand is a scalar, which stands for every element, or has the result's shape."""
    shape = max((x.shape for x in it.operands), key=len)
    valid = all(x.dtype == STRING and (not x.shape or shapes_agree(x.shape, shape)) for x in it.operands)
    need(valid, "{} needs strings of one shape, not {}", it.opcode, [x.type for x in it.operands])


class CompareStrings(Routine):
    """Gives -1, 0 or 1, by the order of unsigned bytes."""

    def infer(self) -> Type:
        _need_strings(self)
        return TensorType(I8, max((x.shape for x in self.operands), key=len))

    def evaluate(self, *operands: Array) -> Array:
        left, right = operands
        return np.asarray(np.asarray(left > right, I8) - np.asarray(left < right, I8))


class JoinStrings(Routine):
    separator: bytes = b""

    def infer(self) -> Type:
        _need_strings(self)
        return TensorType(STRING, max((x.shape for x in self.operands), key=len))

    def evaluate(self, *operands: Array) -> Array:
        columns = [x.flat for x in np.broadcast_arrays(*operands)]
        return np.fromiter(map(self.separator.join, zip(*columns)), STRING).reshape(self.shape)
