"""The routine that multiplies a sparse matrix by a dense one."""

from __future__ import annotations

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import F32, I64, Array
from tensorkiln.hlo.ir import checked_shape, need
from tensorkiln.hlo.routines import Routine
from tensorkiln.hlo.sizes import Dim, fixed_shape
from tensorkiln.hlo.types import TensorType, Type, shapes_agree

_ELEMENTS_AT_ONCE = 1 << 16


class SparseDot(Routine):
    """(indices, values, dense). For each entry in turn, adds its value times a row of `dense` to a row of the result.

    Column `outer` of the indices gives the result's row, and the other column that of `dense`. An entry for which
    either is out of range is dropped. The result is f32 for narrower floats.
    """

    height: Dim
    outer: int

    def infer(self) -> Type:
        indices, values, dense = self.operands
        valid = indices.dtype == I64 and values.rank == 1 and shapes_agree(indices.shape, (values.size, 2))
        valid = valid and dense.rank == 2 and values.dtype == dense.dtype and dense.dtype in dtypes.REALS
        need(valid and self.outer in (0, 1), "{} cannot multiply {}", self.opcode, [x.type for x in self.operands])
        dtype = F32 if dense.dtype in dtypes.NARROW_FLOATS else dense.dtype
        return TensorType(dtype, checked_shape((self.height, dense.shape[1])))

    def evaluate(self, *operands: Array) -> Array:
        (indices, values, dense), result = operands, np.zeros(fixed_shape(self.shape), self.dtype)
        rows, picks = indices[:, self.outer], indices[:, 1 - self.outer]
        kept = np.flatnonzero((rows >= 0) & (rows < len(result)) & (picks >= 0) & (picks < len(dense)))
        for part in np.array_split(kept, min(len(kept), len(kept) * dense.shape[1] // _ELEMENTS_AT_ONCE) + 1):
            np.add.at(result, rows[part], values[part, None].astype(self.dtype) * dense[picks[part]].astype(self.dtype))
        return result
