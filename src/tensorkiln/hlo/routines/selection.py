"""The routines that find where elements lie, by their values."""

from __future__ import annotations

import numpy as np

from tensorkiln.dtypes import BOOL, I32, I64, Array
from tensorkiln.hlo.ir import need
from tensorkiln.hlo.routines import Routine
from tensorkiln.hlo.sizes import Dim, fixed_shape
from tensorkiln.hlo.types import TensorType, TupleType, Type


class FindTrue(Routine):
    """Gives the coordinates of the first `count` true elements, one row for each. Rows that are left over are zero."""

    count: Dim

    def infer(self) -> Type:
        (mask,) = self.operands
        need(mask.dtype == BOOL and mask.rank, "{} needs booleans with an axis, not {}", self.opcode, mask.type)
        return TensorType(I64, (self.count, mask.rank))

    def evaluate(self, *operands: Array) -> Array:
        result = np.zeros(fixed_shape(self.shape), I64)
        found = np.argwhere(operands[0])[: len(result)]
        result[: len(found)] = found
        return result


class GroupPositions(Routine):
    """Sorts the positions of a vector stably by its s32 elements, which are clamped to be below `groups`.

    It also gives where each group ends among them.
    """

    groups: int

    def infer(self) -> Type:
        (keys,) = self.operands
        valid = keys.dtype == I32 and keys.rank == 1 and self.groups > 0
        need(valid, "{} needs an s32 vector and a group, not {} and {}", self.opcode, keys.type, self.groups)
        return TupleType((TensorType(I64, keys.shape), TensorType(I64, (self.groups,))))

    def evaluate(self, *operands: Array) -> list[Array]:
        keys = operands[0].clip(0, self.groups - 1)
        return [np.argsort(keys, kind="stable"), np.cumsum(np.bincount(keys, minlength=self.groups))]
