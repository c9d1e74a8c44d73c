"""The routines that go from the row of each item to the length of each row, and back."""

from __future__ import annotations

import numpy as np

from tensorkiln.dtypes import I64, Array
from tensorkiln.hlo.ir import checked_shape, need
from tensorkiln.hlo.routines import Routine
from tensorkiln.hlo.sizes import Dim
from tensorkiln.hlo.types import TensorType, TupleType, Type


def _need_vector(it: Routine) -> None:
    (x,) = it.operands
    need(x.dtype == I64 and x.rank == 1, "{} needs a vector of s64, not {}", it.opcode, x.type)


class CountRows(Routine):
    """(rows). Gives how many items each row has, and for each item how many earlier ones share its row.

    An item whose row is out of range is not counted, and gets 0.
    """

    height: Dim

    def infer(self) -> Type:
        _need_vector(self)
        return TupleType((TensorType(I64, checked_shape((self.height,))), self.operands[0].tensor))

    def evaluate(self, *operands: Array) -> list[Array]:
        (rows,), height = operands, int(self.height)
        inside = np.flatnonzero((rows >= 0) & (rows < height))
        lengths, columns = np.bincount(rows[inside], minlength=height).astype(I64), np.zeros_like(rows)
        order = inside[np.argsort(rows[inside], kind="stable")]
        columns[order] = np.arange(len(order)) - (np.cumsum(lengths) - lengths)[rows[order]]
        return [lengths, columns]


class ExpandRows(Routine):
    """(ends). Gives for each of `length` items the first row that ends after it, or else the number of rows."""

    length: Dim

    def infer(self) -> Type:
        _need_vector(self)
        return TensorType(I64, checked_shape((self.length,)))

    def evaluate(self, *operands: Array) -> Array:
        return np.searchsorted(np.maximum.accumulate(operands[0]), np.arange(int(self.length)), "right").astype(I64)
