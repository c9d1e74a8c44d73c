"""Ops that make evenly spaced numbers."""

from __future__ import annotations

import math

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import F32, F64, I32, I64, INDICES, INTEGERS, U64, Array, DType
from tensorkiln.hlo import Value
from tensorkiln.hlo.sizes import DEFAULT_HINT, Size, as_dim, ceil_divide, identical, is_fixed, is_late
from tensorkiln.ops.context import TracingContext
from tensorkiln.ops.operands import size_scalar
from tensorkiln.ops.preconditions import require, require_one_element, require_rank
from tensorkiln.ops.registry import LateLowerings, Lowerings

op = Lowerings(__name__)
late_op = LateLowerings(__name__)


@op(
    "Range",
    inputs=["start: Tidx", "limit: Tidx", "delta: Tidx"],
    outputs=["output: Tidx"],
    attrs={"Tidx": I32},
    constants=["start", "limit", "delta"],
    sizes=["start", "limit", "delta"],
    Tidx=dtypes.REALS,
)
def range_(start: Array, limit: Array, delta: Array, *, Tidx: DType, context: TracingContext) -> Value:
    for name, x in (("start", start), ("limit", limit), ("delta", delta)):
        require_one_element(name, x)
    first, last, step = bounds = [x.ravel()[0] for x in (start, limit, delta)]
    is_countable = is_fixed(*bounds) or all(isinstance(x, Size) or x % 1 == 0 for x in bounds)
    if (isinstance(step, Size) and is_late(step)) or not is_countable:
        return range_from_data(*(hlo.constant(x, Tidx) for x in bounds), context=context)
    if Tidx in INTEGERS or not is_fixed(*bounds):
        first, last, step = map(as_dim, bounds)
    require(first <= last if step > 0 else step < 0 and first >= last, f"cannot count from {first} to {last} by {step}")
    if isinstance(step, int | Size):
        count = ceil_divide(last - first, step) if step > 0 else ceil_divide(first - last, -step)
    else:
        with np.errstate(all="ignore"):
            quotient = float(np.ceil(abs((last - first) / step)))
        count = int(quotient) if math.isfinite(quotient) else 2**63
    require(count < 2**63, f"there are too many numbers from {first} to {last} by {step}")
    positions = hlo.iota(Tidx, [count])
    return positions if identical((first, step), (0, 1)) else positions * step + first


@late_op("Range")
def range_from_data(start: Value, limit: Value, delta: Value, *, context: TracingContext) -> Value:
    for name, x in (("start", start), ("limit", limit), ("delta", delta)):
        require_one_element(name, x)
    first, last, step = (hlo.reshape(x, ()) for x in (start, limit, delta))
    message = "cannot count from ", first, " to ", last, " by ", step
    hlo.check(hlo.select(step > 0, first <= last, (step < 0) & (first >= last)), *message)
    if step.dtype in INDICES and context.known(first) == 0 and context.known(step) == 1:
        # Other ops may take the same limit for a size.
        return hlo.iota(step.dtype, [context.constant(last, may_be_open=True).item()])
    if step.dtype in INTEGERS:
        # Unsigned, so that the distance cannot overflow.
        low, high, stride = (hlo.convert(x, U64) for x in (hlo.minimum(first, last), hlo.maximum(first, last), step))
        count = hlo.select(hlo.equal(low, high), 0, (high - low - 1) / hlo.select(step < 0, 0 - stride, stride) + 1)
    else:
        count = hlo.convert(hlo.ceil(abs((last - first) / step)), F64)
    hlo.check(count < 2**63, "there are too many numbers from ", *message[1:])
    length = context.late_size(hlo.maximum(hlo.convert(count, I64), 0), DEFAULT_HINT)
    return hlo.iota(step.dtype, [length]) * step + first


@op(
    "LinSpace",
    inputs=["start: T", "stop: T", "num: Tidx"],
    outputs=["output: T"],
    attrs={"Tidx": I32},
    constants=["num"],
    sizes=["num"],
    T={F32, F64},
    Tidx=INDICES,
)
def lin_space(start: Value, stop: Value, num: Array, *, Tidx: DType) -> Value:
    require_rank("start", start, 0)
    require_rank("stop", stop, 0)
    require_rank("num", num, 0)
    count = size_scalar("num", num)
    require(count > 0, f"num must be positive, but is {count}")
    positions = hlo.iota(Tidx, [count])
    inner = start + (stop - start) / (count - 1) * hlo.convert(positions, start.dtype)
    return hlo.select(positions > 0, hlo.select(positions < count - 1, inner, stop), start)
