"""The routine that finds equal rows."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from tensorkiln.dtypes import COMPLEX, FLOATS, I32, Array
from tensorkiln.hlo.ir import need
from tensorkiln.hlo.routines import Routine
from tensorkiln.hlo.types import TensorType, TupleType, Type


class NumberRows(Routine):
    """Numbers the distinct rows of a matrix in the order in which they first appear. A NaN equals nothing.

    It gives each row's number, the first row with each number and then zeros, and how many numbers there are.
    There must be fewer than 2**31 rows.
    """

    def infer(self) -> Type:
        (x,) = self.operands
        need(x.rank == 2 and x.dtype not in COMPLEX, "{} needs a matrix that is not complex", self.opcode)
        return TupleType((TensorType(I32, x.shape[:1]), TensorType(I32, x.shape[:1]), TensorType(I32)))

    def evaluate(self, *operands: Array) -> Sequence[Array]:
        (x,) = operands
        rows = (np.where(x == 0, np.zeros((), x.dtype), x) if x.dtype in FLOATS else x).tolist()
        seen: dict[Hashable, int] = {}
        numbers = np.fromiter((seen.setdefault(tuple(row), len(seen)) for row in rows), I32, len(x))
        firsts = np.flatnonzero(np.diff(np.maximum.accumulate(numbers), prepend=-1)).astype(I32)
        return numbers, np.pad(firsts, (0, len(x) - len(firsts))), np.array(len(firsts), I32)
