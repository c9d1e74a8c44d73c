"""The eight-bit ops that TF1's graph transforms write. Each tensor travels with the two ends of its range."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from tensorkiln import hlo
from tensorkiln.dtypes import F32, F64, I32, I64, U8, Array, DType
from tensorkiln.hlo import Value
from tensorkiln.ops.array.shapes import reshape
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.math.matmul import matmul
from tensorkiln.ops.nn.convolution import Convolution
from tensorkiln.ops.nn.pooling import Pooling
from tensorkiln.ops.nn.windows import ImageLayout
from tensorkiln.ops.operands import int_scalar, is_zero, normalize_axis
from tensorkiln.ops.preconditions import require_min_rank, require_shape
from tensorkiln.ops.quantization.conversion import dequantize
from tensorkiln.ops.quantization.ranges import WHOLE_TENSOR, check_order
from tensorkiln.ops.registry import Lowerings, Signature
from tensorkiln.ops.rounding import round_half_away

op = Lowerings(__name__)

Quantized = tuple[Value, Value, Value]  # the levels, and the numbers that the first and the last level stand for

_FRACTION_BITS = 16


@dataclass(frozen=True)
class _Range:
    low: Value
    high: Value
    dtype: DType

    def __post_init__(self) -> None:
        require_shape("the range's minimum", self.low, ())
        require_shape("the range's maximum", self.high, ())

    @classmethod
    def around(cls, *ends: Value, headroom_bits: int) -> _Range:
        high = reduce(hlo.maximum, map(abs, ends)) * 2.0**headroom_bits
        return cls(-high, high, I32)

    @property
    def _first(self) -> int:
        return np.iinfo(self.dtype).min

    @property
    def _steps(self) -> float:
        return float(np.iinfo(self.dtype).max - self._first)

    @property
    def _step(self) -> Value:
        return hlo.convert(self.high - self.low, F64) / self._steps

    def times(self, other: _Range) -> _Range:
        end = hlo.convert(self._step, F32) * hlo.convert(other._step, F32) * 2.0**31
        return _Range(-end, end, I32)

    def unclamped(self, number: Value) -> Value:
        scale = self._steps / hlo.convert(self.high - self.low, F64)
        at, start = (round_half_away(hlo.convert(x, F64) * scale) for x in (number, self.low))
        return hlo.select(hlo.equal(self.low, self.high), 0, at - start) + self._first

    def level(self, number: Value | float) -> Value:
        return hlo.convert(self.unclamped(hlo.as_value(number, F32)), self.dtype)

    def single_precision_level(self, number: Value) -> Value:
        scale = hlo.convert(1 / self._step, F32)
        levels = round_half_away(number * scale) - (round_half_away(self.low * scale) - float(self._first))
        return hlo.convert(levels, self.dtype)

    def number(self, level: Value) -> Value:
        step = hlo.convert(self._step, F32)
        start = hlo.convert(round_half_away(self.low / step) * step, F64)
        exact = start + (hlo.convert(level, F64) - self._first) * self._step
        return hlo.select(hlo.equal(self.low, self.high), self.low, hlo.convert(exact, F32))

    def centered(self, levels: Value) -> Value:
        """Returns how many steps each level lies above zero."""
        return hlo.convert(levels, I32) - hlo.convert(self.unclamped(hlo.constant(0, F32)), I32)

    def with_levels(self, levels: Value) -> Quantized:
        return levels, self.low, self.high


def _floats(*names: str) -> list[str]:
    return [f"{name}: float32" for name in names]


def _ends(*tensors: str) -> list[str]:
    return _floats(*(f"{end}_{tensor}" for tensor in tensors for end in ("min", "max")))


_INPUT_RANGE, _OUTPUT_RANGE = _floats("input_min", "input_max"), _floats("output_min", "output_max")
_NARROWING = Signature(outputs=["output: out_type", *_OUTPUT_RANGE], Tinput={I32}, out_type={U8})


@op("RequantizationRange", inputs=["input: Tinput", *_INPUT_RANGE], outputs=_OUTPUT_RANGE, Tinput={I32})
def used_range(x: Value, low: Value, high: Value) -> tuple[Value, Value]:
    source = _Range(low, high, x.dtype)
    return hlo.minimum(source.number(hlo.reduce_min(x)), 0), source.number(hlo.reduce_max(x))


@op(
    "Requantize",
    _NARROWING,
    inputs=["input: Tinput", *_INPUT_RANGE, *_floats("requested_output_min", "requested_output_max")],
)
def requantize(x: Value, low: Value, high: Value, new_low: Value, new_high: Value) -> Quantized:
    """Requantises in TensorFlow's fixed point, since a level that rounds the other way is a visible error."""
    source, target = _Range(low, high, I32), _Range(new_low, new_high, U8)
    hlo.check(new_low <= 0, "requested_output_min must not be positive, but is ", new_low)
    check_order(new_low, new_high)
    width = hlo.convert(new_high - new_low, F64)
    scale = hlo.select(width > 0, 255 / width, 0)

    def fixed(number: Value) -> Value:
        return hlo.convert(number * 2.0**_FRACTION_BITS, I64)

    slope = fixed(hlo.convert(source.high - source.low, F64) * scale)
    offset = fixed((low + high) / 2 * hlo.convert(scale, F32)) - fixed(hlo.convert(new_low, F64) * scale)
    levels = ((hlo.convert(x, I64) * slope >> 32) + offset + (1 << _FRACTION_BITS - 1)) >> _FRACTION_BITS
    return target.with_levels(hlo.convert(hlo.clamp(levels, 0, 255), U8))


@op("QuantizeDownAndShrinkRange", _NARROWING, inputs=["input: Tinput", *_INPUT_RANGE])
def shrink_range(x: Value, low: Value, high: Value) -> Quantized:
    return requantize(x, low, high, *used_range(x, low, high))


def _product(multiply: Callable[[Value, Value], Value], x: Value, y: Value, *ends: Value) -> Quantized:
    left, right = _Range(ends[0], ends[1], U8), _Range(ends[2], ends[3], U8)
    return left.times(right).with_levels(multiply(left.centered(x), right.centered(y)))


@op(
    "QuantizedConv2D",
    inputs=["input: Tinput", "filter: Tfilter", *_ends("input", "filter")],
    outputs=["output: out_type", *_ends("output")],
    attrs={"out_type": I32, "dilations": [1, 1, 1, 1]},
    Tinput={U8},
    Tfilter={U8},
    out_type={I32},
)
def convolve(x: Value, kernel: Value, *ends: Value, context: LoweringContext) -> Quantized:
    convolution = Convolution.of(x.shape, kernel.shape, ImageLayout("NHWC", 4), context.node.attrs)
    return _product(convolution.forward, x, kernel, *ends)


_WIDENING = Signature(T1={U8}, T2={U8}, Toutput={I32})
_BINARY = Signature(_WIDENING, inputs=["x: T1", "y: T2", *_ends("x", "y")], outputs=["z: Toutput", *_ends("z")])


@op(
    "QuantizedMatMul",
    _WIDENING,
    inputs=["a: T1", "b: T2", *_ends("a", "b")],
    outputs=["out: Toutput", *_ends("out")],
    attrs={"Toutput": I32, "transpose_a": False, "transpose_b": False, "Tactivation": U8},
)
def multiply_matrices(*operands: Value, transpose_a: bool, transpose_b: bool) -> Quantized:
    return _product(lambda a, b: matmul(a, b, transpose_a=transpose_a, transpose_b=transpose_b), *operands)


@op("QuantizedMul", _BINARY, attrs={"Toutput": I32})
def multiply(*operands: Value) -> Quantized:
    return _product(hlo.multiply, *operands)


@op("QuantizedAdd", _BINARY, attrs={"Toutput": I32})
def add(x: Value, y: Value, *ends: Value) -> Quantized:
    target = _Range.around(*ends, headroom_bits=14)

    def converted(levels: Value, source: _Range) -> Value:
        zeroth, first = (target.level(source.number(hlo.constant(level, U8))) for level in (0, 1))
        stepped = zeroth + hlo.convert(levels, I32) * (first - zeroth)
        return hlo.select(is_zero(levels.size - 1), target.level(source.number(levels)), stepped)

    return target.with_levels(converted(x, _Range(ends[0], ends[1], U8)) + converted(y, _Range(ends[2], ends[3], U8)))


@op(
    "QuantizedBiasAdd",
    inputs=["input: T1", "bias: T2", *_ends("input", "bias")],
    outputs=["output: out_type", *_ends("out")],
    T1={U8},
    T2={U8},
    out_type={I32},
)
def add_bias(x: Value, bias: Value, *ends: Value) -> Quantized:
    require_min_rank("the input", x, 2)
    require_shape("the bias", bias, x.shape[-1:])
    target = _Range.around(*ends, headroom_bits=17)

    def converted(*source: Value) -> Value:
        numbers = dequantize(*source, mode="MIN_FIRST", narrow_range=False, axis=WHOLE_TENSOR, dtype=F32)
        return target.single_precision_level(numbers)

    return target.with_levels(converted(x, *ends[:2]) + converted(bias, *ends[2:]))


def _activation(name: str, limit: float) -> None:
    @op(
        name,
        inputs=["features: Tinput", *_ends("features")],
        outputs=["activations: out_type", *_ends("activations")],
        attrs={"out_type": U8},
        Tinput={U8},
        out_type={U8},
    )
    def lower(x: Value, low: Value, high: Value) -> Quantized:
        source = _Range(low, high, x.dtype)
        return source.with_levels(hlo.clamp(x, source.level(0.0), source.level(limit)))


_activation("QuantizedRelu", np.inf)
_activation("QuantizedRelu6", 6.0)


def _pooling(name: str, method: Callable[[Pooling, Value], Value]) -> None:
    @op(name, inputs=["input: T", *_ends("input")], outputs=["output: T", *_ends("output")], T={U8})
    def lower(x: Value, low: Value, high: Value, *, context: LoweringContext) -> Quantized:
        pooled = method(Pooling.of(x.shape, 4, context.node.attrs), hlo.convert(x, I32))
        return _Range(low, high, x.dtype).with_levels(hlo.convert(pooled, x.dtype))


_pooling("QuantizedMaxPool", Pooling.maximum)
_pooling("QuantizedAvgPool", Pooling.average)


@op(
    "QuantizedReshape",
    inputs=["tensor: T", "shape: Tshape", *_INPUT_RANGE],
    outputs=["output: T", *_OUTPUT_RANGE],
    attrs={"Tshape": I32},
    constants=["shape"],
    sizes=["shape"],
    T={U8, I32},
)
def reshape_levels(x: Value, shape: Array, low: Value, high: Value, *, context: LoweringContext) -> Quantized:
    return _Range(low, high, x.dtype).with_levels(reshape(x, shape, context=context))


@op(
    "QuantizedConcat",
    inputs=["concat_dim: int32", "values: N * T", "input_mins: N * float32", "input_maxes: N * float32"],
    outputs=["output: T", *_OUTPUT_RANGE],
    constants=["concat_dim"],
    T={U8},
)
def concatenate(axis: Array, pieces: list[Value], lows: list[Value], highs: list[Value]) -> Quantized:
    target = _Range(hlo.minimum(reduce(hlo.minimum, lows), 0), reduce(hlo.maximum, highs), U8)
    converted = [target.level(_Range(low, high, U8).number(x)) for x, low, high in zip(pieces, lows, highs)]
    return target.with_levels(
        hlo.concatenate(converted, normalize_axis(int_scalar("concat_dim", axis), pieces[0].rank))
    )
