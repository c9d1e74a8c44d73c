"""The routine that measures Levenshtein's distance."""

from __future__ import annotations

import numpy as np

from tensorkiln.dtypes import I64, Array
from tensorkiln.hlo.routines import Routine
from tensorkiln.hlo.types import Type
from tensorkiln.support import deadlines


def _distance(a: Array, b: Array) -> int:
    # Each cost is kept less its column's number, so that insertions are a running minimum.
    costs = np.zeros(len(b) + 1, I64)
    for token in a:
        deadlines.check()
        diagonal = costs[:-1] - (b == token)
        costs += 1
        np.minimum(costs[1:], diagonal, out=costs[1:])
        np.minimum.accumulate(costs, out=costs)
    return int(costs[-1]) + len(b)


class CountEdits(Routine):
    """(a, a_starts, a_ends, b, b_starts, b_ends). Gives the fewest edits that turn each part of `a` into that of `b`.

    An edit inserts, deletes or replaces one element. All operands are s64 vectors, and the bounds are clamped.
    """

    def infer(self) -> Type:
        a, bounds, _, b, *_ = self.operands
        self.need_operands(*((I64, (x.size,)) for x in (a, bounds, bounds, b, bounds, bounds)))
        return bounds.tensor

    def evaluate(self, *operands: Array) -> Array:
        a, b = (
            [x[max(start, 0) : max(end, 0)] for start, end in zip(starts.tolist(), ends.tolist())]
            for x, starts, ends in (operands[:3], operands[3:])
        )
        return np.fromiter(map(_distance, a, b), I64, len(a))
