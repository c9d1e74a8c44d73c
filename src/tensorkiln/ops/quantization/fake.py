"""Quantisation simulated in floats, as quantisation-aware training leaves it in a graph."""

from __future__ import annotations

from collections.abc import Callable

from tensorkiln import hlo
from tensorkiln.dtypes import F32, F64, Array
from tensorkiln.hlo import Value
from tensorkiln.ops.preconditions import require, require_choice, require_min_rank, require_shape
from tensorkiln.ops.quantization.ranges import WHOLE_TENSOR, aligned, check_order, largest_scale, other_axes
from tensorkiln.ops.registry import Lowerings, Signature
from tensorkiln.ops.rounding import round_half_away, round_half_up

op = Lowerings(__name__)

_LEVELS = {"num_bits": 8, "narrow_range": False}
_ARGS = {"min": -6.0, "max": 6.0, **_LEVELS}
_VARS = ["inputs: float32", "min: float32", "max: float32"]
_VARS_GRADIENT = Signature(
    inputs=["gradients: float32", *_VARS],
    outputs=["backprops_wrt_input: float32", "backprop_wrt_min: float32", "backprop_wrt_max: float32"],
    attrs=_LEVELS,
)


class _Grid:
    """Evenly spaced levels over a range, nudged so that zero is one of them."""

    def __init__(self, low: Value, high: Value, num_bits: int, narrow_range: bool) -> None:
        require(2 <= num_bits <= 16, f"num_bits is {num_bits}, but must be from 2 to 16")
        first, last = int(narrow_range), 2**num_bits - 1
        self.is_unset = hlo.equal(low, 0) & hlo.equal(high, 0)
        self.step, self.density = (high - low) / (last - first), (last - first) / (high - low)
        zero = round_half_away(hlo.clamp(first - low / self.step, first, last))
        self.low, self.high = (first - zero) * self.step, (last - zero) * self.step

    @classmethod
    def fixed(cls, low: float, high: float, num_bits: int, narrow_range: bool) -> _Grid:
        require(low < high, f"min must be below max, but they are {low} and {high}")
        return cls(hlo.constant(low, F32), hlo.constant(high, F32), num_bits, narrow_range)

    def offset(self, x: Value) -> Value:
        return hlo.maximum(hlo.minimum(x, self.high), self.low) - self.low

    def nearest(self, steps: Value) -> Value:
        zero = hlo.floor(-self.low * self.density + 0.5)
        return hlo.floor(steps - zero + 0.5) * self.step

    def snap(self, x: Value) -> Value:
        return hlo.select(self.is_unset, 0, self.nearest(self.offset(x) / self.step))

    def gradients(self, gradients: Value, x: Value) -> list[Value]:
        """Returns the gradients with respect to `x` and the two ends of the range."""
        require_shape("gradients", gradients, x.shape)
        regions = (x >= self.low) & (x <= self.high), x < self.low, x > self.high
        inside, *outside = (gradients * hlo.convert(region, F32) for region in regions)
        ends = (hlo.select(self.is_unset, 0, hlo.reduce_sum(part, range(x.rank - self.low.rank))) for part in outside)
        return [hlo.select(self.is_unset, gradients, inside), *ends]


@op("FakeQuantWithMinMaxArgs", inputs=["inputs: float32"], outputs=["outputs: float32"], attrs=_ARGS)
def fake_quant_args(x: Value, *, min: float, max: float, num_bits: int, narrow_range: bool) -> Value:
    grid = _Grid.fixed(min, max, num_bits, narrow_range)
    # This kernel multiplies where the others divide, which moves some ties.
    return grid.nearest(grid.offset(x) * grid.density)


@op(
    "FakeQuantWithMinMaxArgsGradient",
    inputs=["gradients: float32", "inputs: float32"],
    outputs=["backprops: float32"],
    attrs=_ARGS,
)
def fake_quant_args_grad(grads: Value, x: Value, *, min: float, max: float, num_bits: int, narrow_range: bool) -> Value:
    return _Grid.fixed(min, max, num_bits, narrow_range).gradients(grads, x)[0]


def _register_vars(name: str, per_channel: bool) -> None:
    def grid(x: Value, low: Value, high: Value, num_bits: int, narrow_range: bool) -> _Grid:
        require_min_rank("inputs", x, per_channel)
        require_shape("min", low, x.shape[-1:] if per_channel else ())
        require_shape("max", high, low.shape)
        return _Grid(low, high, num_bits, narrow_range)

    @op(name, inputs=_VARS, outputs=["outputs: float32"], attrs=_LEVELS)
    def forward(x: Value, low: Value, high: Value, *, num_bits: int, narrow_range: bool) -> Value:
        return grid(x, low, high, num_bits, narrow_range).snap(x)

    @op(f"{name}Gradient", _VARS_GRADIENT)
    def backward(grads: Value, x: Value, low: Value, high: Value, *, num_bits: int, narrow_range: bool) -> list[Value]:
        return grid(x, low, high, num_bits, narrow_range).gradients(grads, x)


_register_vars("FakeQuantWithMinMaxVars", per_channel=False)
_register_vars("FakeQuantWithMinMaxVarsPerChannel", per_channel=True)

_ROUNDINGS: dict[str, Callable[[Value], Value]] = {"HALF_TO_EVEN": hlo.round_even, "HALF_UP": round_half_up}
_RANGED = ["input: T", "input_min: T", "input_max: T"]
_ROUND_TRIP = Signature(outputs=["output: T"], T={F32, F64})
_V1_ATTRS = {"signed_input": True, "num_bits": 8, "range_given": False}
_V2_ATTRS = {**_V1_ATTRS, "round_mode": "HALF_TO_EVEN", "narrow_range": False, "axis": WHOLE_TENSOR}


@op("QuantizeAndDequantizeV2", _ROUND_TRIP, inputs=_RANGED, attrs=_V2_ATTRS)
@op("QuantizeAndDequantizeV4", _ROUND_TRIP, inputs=_RANGED, attrs=_V2_ATTRS)
def round_trip(
    x: Value,
    low: Value,
    high: Value,
    *,
    signed_input: bool,
    num_bits: int,
    range_given: bool,
    round_mode: str = "HALF_TO_EVEN",
    narrow_range: bool = False,
    axis: int = WHOLE_TENSOR,
) -> Value:
    require_choice("round_mode", round_mode, _ROUNDINGS)
    require(0 < num_bits < 63 - signed_input, f"num_bits is {num_bits}, but must be from 1 to {62 - signed_input}")
    last = 2 ** (num_bits - signed_input) - 1
    first = narrow_range - last - 1 if signed_input else 0
    if not range_given:
        low, high = hlo.reduce_min(x, other_axes(x, axis)), hlo.reduce_max(x, other_axes(x, axis))
    low, high = aligned(low, x, axis), aligned(high, x, axis)
    low_scale, high_scale = largest_scale(first, low), largest_scale(last, high)
    low_limits = low_scale < high_scale
    step = hlo.select(low_limits, low / float(first), high / float(last))
    if range_given:
        if axis == WHOLE_TENSOR:
            check_order(low, high)
        x = hlo.minimum(x, hlo.select(low_limits, float(last) * step, high))
        x = hlo.maximum(x, hlo.select(low_limits, low, float(first) * step))
    return _ROUNDINGS[round_mode](x * hlo.select(low_limits, low_scale, high_scale)) * step


@op(
    "QuantizeAndDequantizeV3",
    _ROUND_TRIP,
    inputs=[*_RANGED, "num_bits: int32"],
    attrs={"signed_input": True, "range_given": True, "narrow_range": False, "axis": WHOLE_TENSOR},
    constants=["num_bits"],
)
def round_trip_v3(
    x: Value,
    low: Value,
    high: Value,
    bits: Array,
    *,
    signed_input: bool,
    range_given: bool,
    narrow_range: bool,
    axis: int,
) -> Value:
    require_shape("num_bits", bits, ())
    options = {"signed_input": signed_input, "range_given": range_given, "narrow_range": narrow_range}
    return round_trip(x, low, high, num_bits=int(bits), axis=axis, round_mode="HALF_TO_EVEN", **options)


@op("QuantizeAndDequantize", _ROUND_TRIP, inputs=["input: T"], attrs={**_V1_ATTRS, "input_min": 0.0, "input_max": 0.0})
def round_trip_v1(
    x: Value, *, signed_input: bool, num_bits: int, range_given: bool, input_min: float, input_max: float
) -> Value:
    low, high = hlo.constant(input_min, x.dtype), hlo.constant(input_max, x.dtype)
    return round_trip(x, low, high, signed_input=signed_input, num_bits=num_bits, range_given=range_given)


@op(
    "QuantizeAndDequantizeV4Grad",
    inputs=["gradients: T", *_RANGED],
    outputs=["input_backprop: T", "input_min_backprop: T", "input_max_backprop: T"],
    attrs={"axis": WHOLE_TENSOR},
    T={F32, F64},
)
def round_trip_grad(gradients: Value, x: Value, low: Value, high: Value, *, axis: int) -> list[Value]:
    require_shape("gradients", gradients, x.shape)
    inside = (x >= aligned(low, x, axis)) & (x <= aligned(high, x, axis))
    return [gradients * hlo.convert(inside, x.dtype), hlo.full_like(low, 0), hlo.full_like(high, 0)]
