"""Ops that pick elements out by a mask or by their groups, so that the size of a result comes from data."""

from __future__ import annotations

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import ALL, BOOL, I32, I64, INDICES, PLAIN, REALS, STRING, DType
from tensorkiln.hlo import Value
from tensorkiln.hlo.passes.patterns import without_reshapes
from tensorkiln.hlo.routines.selection import FindTrue, GroupPositions
from tensorkiln.hlo.routines.unique import NumberRows
from tensorkiln.hlo.sizes import at_most, ceil_divide
from tensorkiln.limits import MAX_LATE_SIZE
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.element_checks import check_below
from tensorkiln.ops.preconditions import require, require_min_rank, require_rank, require_shape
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


@op("DynamicPartition", inputs=["data: T", "partitions: int32"], outputs=["outputs: num_partitions * T"], T=ALL)
def dynamic_partition(data: Value, partitions: Value, *, num_partitions: int, context: LoweringContext) -> list[Value]:
    require(num_partitions > 0, f"num_partitions must be positive, but is {num_partitions}")
    require_shape("partitions", partitions, data.shape[: partitions.rank])
    check_below("partitions", partitions, num_partitions)
    total = partitions.size
    rows = hlo.reshape(data, (total, *data.shape[partitions.rank :]))
    positions, ends = GroupPositions((hlo.reshape(partitions, [total]),), num_partitions).unpack()
    parts, start = [], hlo.constant(0, I64)
    for group, end in enumerate(hlo.unstack(ends)):
        key = "partition", partitions, num_partitions, group
        count = context.late_size(end - start, ceil_divide(total, num_partitions), key)
        parts.append(hlo.gather(rows, [hlo.gather(positions, [hlo.iota(I64, [count]) + start])]))
        start = end
    return parts


@op(
    "ListDiff",
    inputs=["x: T", "y: T"],
    outputs=["out: T", "idx: out_idx"],
    attrs={"out_idx": I32},
    T=REALS | {STRING},
    out_idx=INDICES,
)
def list_diff(x: Value, y: Value, *, out_idx: DType, context: LoweringContext) -> tuple[Value, Value]:
    require_rank("x", x, 1)
    require_rank("y", y, 1)
    require(x.size + y.size <= MAX_LATE_SIZE, f"has {x.size + y.size} elements, but the limit is {MAX_LATE_SIZE}")
    # Values are numbered as they first appear, so those that `y` lacks have the highest numbers.
    numbers = NumberRows((hlo.expand_dims(hlo.concatenate([y, x], 0), 1),)).unpack()[0]
    of_y, of_x = hlo.split(numbers, 0, [y.size, x.size])
    kept = true_positions(of_x > hlo.reduce_max(of_y), context)
    return hlo.gather(x, [kept]), hlo.convert(kept, out_idx)
