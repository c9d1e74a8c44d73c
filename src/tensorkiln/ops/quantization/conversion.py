"""Floats to quantised integers, and back."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import F32, DType
from tensorkiln.errors import UnimplementedError
from tensorkiln.hlo import Value
from tensorkiln.ops.preconditions import require, require_choice
from tensorkiln.ops.quantization.ranges import WHOLE_TENSOR, aligned, check_order, largest_scale
from tensorkiln.ops.registry import Lowerings
from tensorkiln.ops.rounding import round_half_away

op = Lowerings(__name__)

_QUANTIZED = frozenset({dtypes.I8, dtypes.U8, dtypes.I16, dtypes.U16, dtypes.I32})
_MODES = ("MIN_COMBINED", "MIN_FIRST", "SCALED")
_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "HALF_AWAY_FROM_ZERO": round_half_away,
    "HALF_TO_EVEN": hlo.round_even,
}
_RANGE = ["min_range: float32", "max_range: float32"]
_ATTRS = {"mode": "MIN_COMBINED", "narrow_range": False, "axis": WHOLE_TENSOR}


def _levels(dtype: DType, mode: str, axis: int) -> tuple[int, int]:
    require_choice("mode", mode, _MODES)
    if mode == "MIN_FIRST" and axis != WHOLE_TENSOR:
        raise UnimplementedError(f"mode MIN_FIRST needs axis -1, not {axis}")
    return np.iinfo(dtype).min, np.iinfo(dtype).max


@op(
    "Dequantize",
    inputs=["input: T", *_RANGE],
    outputs=["output: dtype"],
    attrs={**_ATTRS, "dtype": F32},
    T=_QUANTIZED,
    dtype={F32, dtypes.BF16},
)
def dequantize(x: Value, low: Value, high: Value, *, mode: str, narrow_range: bool, axis: int, dtype: DType) -> Value:
    first, last = _levels(x.dtype, mode, axis)
    require(dtype == F32 or mode == "MIN_COMBINED", f"a bfloat16 result needs mode MIN_COMBINED, not {mode}")
    low, high, levels = aligned(low, x, axis), aligned(high, x, axis), hlo.convert(x, F32)
    if mode == "SCALED":
        return levels * (hlo.maximum(low / (first + narrow_range), high / last) if first else high / last)
    step = (high - low) / float(last - first)
    if mode == "MIN_FIRST":
        start = hlo.select(hlo.equal(low, high), low, round_half_away(low / step) * step)
        return (start - first * step) + levels * step
    return hlo.convert((levels - first) * step + low, dtype)


@op(
    "QuantizeV2",
    inputs=["input: float32", *_RANGE],
    outputs=["output: T", "output_min: float32", "output_max: float32"],
    attrs={**_ATTRS, "round_mode": "HALF_AWAY_FROM_ZERO", "ensure_minimum_range": 0.01},
    T=_QUANTIZED,
)
def quantize(
    x: Value,
    low: Value,
    high: Value,
    *,
    T: DType,
    mode: str,
    round_mode: str,
    narrow_range: bool,
    axis: int,
    ensure_minimum_range: float,
) -> list[Value]:
    first, last = _levels(T, mode, axis)
    require_choice("round_mode", round_mode, _ROUNDINGS if mode == "SCALED" else ["HALF_AWAY_FROM_ZERO"])
    low, high = aligned(low, x, axis), aligned(high, x, axis)
    check_order(low, high)
    least_width = hlo.maximum(hlo.maximum(abs(low), abs(high)), 1) * ensure_minimum_range
    low = hlo.minimum(low, 0)
    high = hlo.maximum(hlo.maximum(high, low + least_width), 0)
    scale = hlo.convert(float(last - first) / hlo.convert(high - low, dtypes.F64), F32)
    if mode == "SCALED":
        first += narrow_range
        scale = hlo.minimum(largest_scale(first, low), largest_scale(last, high))
        low, high = first / scale, last / scale
        levels = _ROUNDINGS[round_mode](hlo.clamp(x, low, high) * scale)
    elif mode == "MIN_FIRST":
        scale = hlo.select(hlo.equal(low, high), 0, scale)
        levels = round_half_away(x * scale) - (round_half_away(low * scale) - first)
    else:
        steps = (hlo.clamp(x, low, high) - low) * scale
        levels = round_half_away(steps + first) if first else steps + 0.5
    shape = () if axis == WHOLE_TENSOR else (x.shape[axis],)
    return [hlo.convert(levels, T), hlo.reshape(low, shape), hlo.reshape(high, shape)]
