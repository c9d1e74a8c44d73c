"""The routine that merges two sorted lists of rows."""

from __future__ import annotations

import numpy as np

from tensorkiln.dtypes import I64, Array
from tensorkiln.hlo.ir import need
from tensorkiln.hlo.routines import Routine
from tensorkiln.hlo.types import TensorType, TupleType, Type


class MergeRows(Routine):
    """(a, b). Takes the lesser of two matrices' next rows, or both if they are equal, until none is left.

    It gives the row that each step takes from `a`, that from `b`, and the number of steps. -1 stands for no row, also
    after the last step. The rows need not be in order.
    """

    def infer(self) -> Type:
        a, b = self.operands
        need(a.rank == b.rank == 2, "{} needs matrices, not {} and {}", self.opcode, a.type, b.type)
        self.need_operands((I64, a.shape), (I64, (b.shape[0], a.shape[1])))
        taken = TensorType(I64, (a.shape[0] + b.shape[0],))
        return TupleType((taken, taken, TensorType(I64)))

    def evaluate(self, *operands: Array) -> list[Array]:
        a, b = (x.tolist() for x in operands)
        from_a, from_b = (np.full(len(a) + len(b), -1, I64) for _ in operands)
        i = j = step = 0
        while i < len(a) or j < len(b):
            least = min(a[i : i + 1] + b[j : j + 1])
            if i < len(a) and a[i] == least:
                from_a[step], i = i, i + 1
            if j < len(b) and b[j] == least:
                from_b[step], j = j, j + 1
            step += 1
        return [from_a, from_b, np.array(step, I64)]
