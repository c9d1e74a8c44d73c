"""The routines that find where elements lie, by their values."""

from __future__ import annotations

import numpy as np

from tensorkiln.dtypes import BOOL, I64, Array
from tensorkiln.hlo.ir import need
from tensorkiln.hlo.routines import Routine
from tensorkiln.hlo.sizes import Dim, fixed_shape
from tensorkiln.hlo.types import TensorType, Type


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
