"""The routine of isotonic regression."""

from __future__ import annotations

import numpy as np

from tensorkiln.dtypes import FLOATS, I32, Array
from tensorkiln.hlo.ir import need
from tensorkiln.hlo.routines import Routine
from tensorkiln.hlo.types import TensorType, TupleType, Type


class PoolViolators(Routine):
    """Fits the closest decreasing sequence to each row of a matrix, by merging each run whose mean rises with the last.

    It gives for each element the mean and the number of its run. Each step rounds to the matrix's type.
    """

    def infer(self) -> Type:
        (x,) = self.operands
        need(x.rank == 2 and x.dtype in FLOATS, "{} needs a matrix of floats, not {}", self.opcode, x.type)
        return TupleType((x.tensor, TensorType(I32, x.shape)))

    def evaluate(self, *operands: Array) -> list[Array]:
        (x,) = operands
        fitted, numbers = np.zeros(x.shape, x.dtype), np.zeros(x.shape, I32)
        for row in range(len(x) if x.size else 0):
            runs: list[tuple[Array, Array, int]] = []
            for total in x[row]:
                mean, length = total, 1
                while runs and runs[-1][0] < mean:
                    _, earlier, count = runs.pop()
                    total, length = earlier + total, count + length
                    mean = total / x.dtype.type(length)
                runs.append((mean, total, length))
            means, _, lengths = zip(*runs)
            fitted[row], numbers[row] = np.repeat(means, lengths), np.repeat(range(len(lengths)), lengths)
        return [fitted, numbers]
