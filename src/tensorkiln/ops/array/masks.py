"""Finds the true elements of a mask, whose number comes from data."""

from __future__ import annotations

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import BOOL, I32, I64, PLAIN
from tensorkiln.hlo import Value
from tensorkiln.hlo.passes.patterns import without_reshapes
from tensorkiln.hlo.routines.selection import FindTrue
from tensorkiln.hlo.sizes import at_most
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.preconditions import require_min_rank
from tensorkiln.ops.registry import Lowerings

op = Lowerings(__name__, cpu_only=True)


@op("Where", inputs=["input: T"], outputs=["index: int64"], attrs={"T": BOOL}, T=PLAIN)
def where(condition: Value, *, context: LoweringContext) -> Value:
    require_min_rank("input", condition, 1)
    mask = condition if condition.dtype == BOOL else hlo.not_equal(condition, 0)
    counter = I32 if at_most(mask.size, int(dtypes.highest(I32))) else I64
    count = hlo.reduce_sum(hlo.convert(hlo.reshape(mask, [mask.size]), counter))
    # Graphs often apply one mask to several tensors.
    return FindTrue((mask,), context.late_size(count, mask.size, key=("true", without_reshapes(condition))))


def true_positions(mask: Value, context: LoweringContext) -> Value:
    """Returns the s64 vector of the places at which a vector is true."""
    found = where(mask, context=context)
    return hlo.reshape(found, found.shape[:1])
