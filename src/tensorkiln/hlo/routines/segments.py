"""The routine that reduces runs of rows."""

from __future__ import annotations

from enum import StrEnum

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import F32, I64, Array, DType
from tensorkiln.hlo.ir import need
from tensorkiln.hlo.routines import Routine
from tensorkiln.hlo.sizes import Dim
from tensorkiln.hlo.types import TensorType, TupleType, Type, shapes_agree


class Combination(StrEnum):
    SUM = "sum"
    PRODUCT = "product"
    MAXIMUM = "maximum"
    MINIMUM = "minimum"

    def identity(self, dtype: DType) -> float:
        if self in (Combination.SUM, Combination.PRODUCT):
            return int(self is Combination.PRODUCT)
        extreme: float = dtypes.lowest(dtype) if self is Combination.MAXIMUM else dtypes.highest(dtype)
        return extreme


_UFUNCS: dict[Combination, np.ufunc] = dict(zip(Combination, (np.add, np.multiply, np.maximum, np.minimum)))


class ReduceSegments(Routine):
    """(table, ids) or (table, ids, picks): reduces the rows of a matrix, or its rows at `picks`, that have one id.

    It gives a row for each id below `count`, in f32 for narrower floats, and how many rows went into each. Picks are
    clamped, and a table with no rows counts none. Ids that decrease give any results at all.
    """

    combination: Combination
    count: Dim

    def infer(self) -> Type:
        table, ids, *picks = self.operands
        valid = table.rank == 2 and table.dtype in dtypes.REALS and ids.rank == 1
        valid = valid and all(x.dtype in dtypes.SIGNED for x in (ids, *picks))
        valid = valid and shapes_agree(ids.shape, picks[0].shape if picks else table.shape[:1])
        need(valid, "{} needs a matrix and vectors that fit it, not {}", self.opcode, [x.type for x in self.operands])
        dtype = F32 if table.dtype in dtypes.NARROW_FLOATS else table.dtype
        return TupleType((TensorType(dtype, (self.count, table.shape[1])), TensorType(I64, (self.count,))))

    def evaluate(self, *operands: Array) -> list[Array]:
        (table, ids, *picks), dtype, count = operands, self.unpack()[0].dtype, int(self.count)
        totals = np.full((count, table.shape[1]), self.combination.identity(dtype), dtype)
        (kept,) = np.nonzero((ids >= 0) & (ids.astype(I64) < count) & bool(len(table)))
        if len(kept):
            rows = table.take(picks[0][kept] if picks else kept, 0, mode="clip")
            starts = np.flatnonzero(np.diff(ids[kept], prepend=-1))
            totals[ids[kept][starts]] = _UFUNCS[self.combination].reduceat(rows.astype(dtype), starts, dtype=dtype)
        return [totals, np.bincount(ids[kept], minlength=count).astype(I64)]
