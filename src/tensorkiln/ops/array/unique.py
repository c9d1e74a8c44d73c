"""The distinct elements or slices of a tensor."""

from __future__ import annotations

from tensorkiln import hlo
from tensorkiln.dtypes import BOOL, I32, I64, INDICES, REALS, STRING, Array, DType
from tensorkiln.hlo import Value
from tensorkiln.hlo.routines.unique import NumberRows
from tensorkiln.hlo.sizes import product
from tensorkiln.limits import MAX_LATE_SIZE
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.operands import normalize_axis
from tensorkiln.ops.preconditions import require, require_rank, require_shape
from tensorkiln.ops.registry import Lowerings, Signature

op = Lowerings(__name__, cpu_only=True)

_TYPES = Signature(T=REALS | {BOOL, STRING}, out_idx=INDICES, attrs={"out_idx": I32})
_WHOLE = Signature(_TYPES, inputs=["x: T"])
_ALONG_AXIS = Signature(_TYPES, inputs=["x: T", "axis: Taxis"], attrs={"Taxis": I64}, constants=["axis"])


def _unique(x: Value, axis: Array | None, context: LoweringContext) -> tuple[Value, Value, int]:
    """Gives the distinct slices, the s32 number of each slice, and the axis."""
    if axis is None or axis.shape == (0,):
        require_rank("x", x, 1)
        along = 0
    else:
        require_shape("axis", axis, [1])
        along = normalize_axis(axis.item(), x.rank)
    slices = hlo.move_axis(x, along, 0)
    count = slices.shape[0]
    require(count <= MAX_LATE_SIZE, f"x has {count} slices, but the limit is {MAX_LATE_SIZE}")
    numbers, firsts, total = NumberRows((hlo.reshape(slices, [count, product(slices.shape[1:])]),)).unpack()
    kept = hlo.gather(firsts, [hlo.iota(I32, [context.late_size(total, count)])])
    return hlo.gather(x, [kept], along), numbers, along


@op("Unique", _WHOLE, outputs=["y: T", "idx: out_idx"])
@op("UniqueV2", _ALONG_AXIS, outputs=["y: T", "idx: out_idx"])
def unique(x: Value, axis: Array | None = None, *, out_idx: DType, context: LoweringContext) -> tuple[Value, Value]:
    y, numbers, _ = _unique(x, axis, context)
    return y, hlo.convert(numbers, out_idx)


@op("UniqueWithCounts", _WHOLE, outputs=["y: T", "idx: out_idx", "count: out_idx"])
@op("UniqueWithCountsV2", _ALONG_AXIS, outputs=["y: T", "idx: out_idx", "count: out_idx"])
def unique_with_counts(
    x: Value, axis: Array | None = None, *, out_idx: DType, context: LoweringContext
) -> tuple[Value, Value, Value]:
    y, numbers, along = _unique(x, axis, context)
    counts = hlo.scatter(hlo.zeros([y.shape[along]], out_idx), [numbers], hlo.full(numbers.shape, 1, out_idx), hlo.add)
    return y, hlo.convert(numbers, out_idx), counts
