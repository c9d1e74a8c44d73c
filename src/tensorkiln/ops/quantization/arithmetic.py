"""The eight-bit ops that TF1's graph transforms write. Each tensor travels with the two ends of its range."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

import numpy as np

from tensorkiln import hlo
from tensorkiln.dtypes import F32, F64, I8, I32, I64, U8, Array, DType
from tensorkiln.hlo import Value
from tensorkiln.ops.array.shapes import reshape
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.imaging.resize import bilinear_neighbours
from tensorkiln.ops.imaging.taps import along, take
from tensorkiln.ops.math.matmul import matmul
from tensorkiln.ops.nn.convolution import Convolution
from tensorkiln.ops.nn.pooling import Pooling
from tensorkiln.ops.nn.windows import ImageLayout
from tensorkiln.ops.operands import int_scalar, is_zero, normalize_axis
from tensorkiln.ops.preconditions import require, require_min_rank, require_rank, require_shape
from tensorkiln.ops.quantization.conversion import dequantize
from tensorkiln.ops.quantization.ranges import WHOLE_TENSOR, check_order
from tensorkiln.ops.registry import Lowerings, Signature
from tensorkiln.ops.rounding import round_half_away
from tensorkiln.support.records import dataclass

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

    def single_precision_number(self, level: Value) -> Value:
        return dequantize(
            level, self.low, self.high, mode="MIN_FIRST", narrow_range=False, axis=WHOLE_TENSOR, dtype=F32
        )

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
    least, most = hlo.reduce(
        [x, x], [2**31 - 1, -(2**31)], range(x.rank), lambda a, b, c, d: [hlo.minimum(a, c), hlo.maximum(b, d)]
    )
    return hlo.minimum(source.number(least), 0), source.number(most)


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
    T1={U8, I8},
    T2={U8, I8},
    out_type={I32},
)
def add_bias(x: Value, bias: Value, *ends: Value) -> Quantized:
    require_min_rank("the input", x, 2)
    require_shape("the bias", bias, x.shape[-1:])
    target = _Range.around(*ends, headroom_bits=17)

    def converted(levels: Value, low: Value, high: Value) -> Value:
        return target.single_precision_level(_Range(low, high, levels.dtype).single_precision_number(levels))

    return target.with_levels(converted(x, *ends[:2]) + converted(bias, *ends[2:]))


def _activation(name: str, limit: float) -> None:
    @op(
        name,
        inputs=["features: Tinput", *_ends("features")],
        outputs=["activations: out_type", *_ends("activations")],
        attrs={"out_type": U8},
        Tinput={U8, I32},
        out_type={U8, I32},
    )
    def lower(x: Value, low: Value, high: Value, *, out_type: DType) -> Quantized:
        require(out_type == x.dtype, "out_type must be the type of the input")
        source = _Range(low, high, x.dtype)
        return source.with_levels(hlo.clamp(x, source.level(0.0), source.level(limit)))


_activation("QuantizedRelu", np.inf)
_activation("QuantizedRelu6", 6.0)


def _pooling(name: str, method: Callable[[Pooling, Value], Value]) -> None:
    @op(name, inputs=["input: T", *_ends("input")], outputs=["output: T", *_ends("output")], T={U8, I8})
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
    T={U8, I32},
)
def concatenate(axis: Array, pieces: list[Value], lows: list[Value], highs: list[Value]) -> Quantized:
    sources = [_Range(low, high, x.dtype) for x, low, high in zip(pieces, lows, highs)]
    target = _Range(hlo.minimum(reduce(hlo.minimum, lows), 0), reduce(hlo.maximum, highs), U8)
    if pieces[0].dtype == I32:
        target = _Range.around(target.low, target.high, headroom_bits=0)

    def converted(x: Value, source: _Range) -> Value:
        is_same = hlo.equal(source.low, target.low) & hlo.equal(source.high, target.high)
        return hlo.select(is_same, x, target.single_precision_level(source.single_precision_number(x)))

    along_axis = normalize_axis(int_scalar("concat_dim", axis), pieces[0].rank)
    return target.with_levels(hlo.concatenate(list(map(converted, pieces, sources)), along_axis))


@op(
    "QuantizedBatchNormWithGlobalNormalization",
    inputs=[
        x
        for name in ("t", "m", "v", "beta", "gamma")
        for x in (f"{name}: Tinput", *_floats(f"{name}_min", f"{name}_max"))
    ],
    outputs=["result: out_type", *_floats("result_min", "result_max")],
    Tinput={U8},
    out_type={I32},
)
def batch_norm(*operands: Value, variance_epsilon: float, scale_after_normalization: bool) -> Quantized:
    levels = operands[::3]
    require_rank("t", levels[0], 4)
    for vector in levels[1:]:
        require_shape("each of m, v, beta and gamma", vector, levels[0].shape[3:])
    x, mean, variance, beta, gamma = (
        _Range(low, high, U8).number(y) for y, low, high in zip(levels, operands[1::3], operands[2::3])
    )
    scale = 1 / hlo.sqrt(variance + variance_epsilon)
    scale = scale * gamma if scale_after_normalization else scale
    target = _Range.around(hlo.constant(1, F32), headroom_bits=20)
    scaled = hlo.divide(target.level(x) * target.level(scale), target.level(1.0))
    return target.with_levels(scaled + target.level(beta - mean * scale))


@op(
    "QuantizedInstanceNorm",
    inputs=["x: T", *_floats("x_min", "x_max")],
    outputs=["y: T", *_floats("y_min", "y_max")],
    attrs={
        "output_range_given": False,
        "given_y_min": 0.0,
        "given_y_max": 0.0,
        "variance_epsilon": 1e-5,
        "min_separation": 1e-3,
    },
    T={U8},
)
def instance_norm(
    x: Value,
    low: Value,
    high: Value,
    *,
    output_range_given: bool,
    given_y_min: float,
    given_y_max: float,
    variance_epsilon: float,
    min_separation: float,
) -> Quantized:
    require_rank("x", x, 4)
    source, levels = _Range(low, high, U8), hlo.convert(x, F32)
    hlo.check(low < high, "x_min must be below x_max, but ", low, " >= ", high)

    def mean(y: Value) -> Value:
        return hlo.broadcast(hlo.reduce_sum(y, [1, 2]) / hlo.constant(x.shape[1] * x.shape[2], F32), x.shape, [0, 3])

    centered = (source.high - source.low) / 255 * (levels - mean(levels))
    normalized = centered * hlo.rsqrt(mean(centered * centered) + variance_epsilon)
    if output_range_given:
        require(given_y_min < given_y_max, f"given_y_min must be below given_y_max, but {given_y_min} >= {given_y_max}")
        low, high = hlo.constant(given_y_min, F32), hlo.constant(given_y_max, F32)
    else:
        low, high = hlo.reduce_min(normalized), hlo.reduce_max(normalized)
    target = _Range(low, hlo.select(high - low < min_separation, low + min_separation, high), U8)
    return target.with_levels(target.single_precision_level(normalized))


@op(
    "QuantizedResizeBilinear",
    inputs=["images: T", "size: int32", *_floats("min", "max")],
    outputs=["resized_images: T", *_floats("out_min", "out_max")],
    attrs={"align_corners": False, "half_pixel_centers": False},
    constants=["size"],
    sizes=["size"],
    T={U8, I32},
)
def resize(
    images: Value, size: Array, low: Value, high: Value, *, align_corners: bool, half_pixel_centers: bool
) -> Quantized:
    """Interpolates in TensorFlow's fixed point."""
    wide, one = (I32, 1 << 7) if images.dtype == U8 else (I64, 1 << 30)
    rows, columns = bilinear_neighbours(images, size, align_corners, half_pixel_centers)

    def blend(x: Value, axis: int, lower: Value, upper: Value, fraction: Value) -> tuple[Value, Value, Value]:
        start, stop = take(x, lower, axis), take(x, upper, axis)
        return start, stop - start, along(hlo.convert(fraction * float(one), wide), start, axis)

    left, rise, share = blend(hlo.convert(images, wide), 2, *columns)
    top, rise, share = blend(left * one + rise * share, 1, *rows)
    levels = hlo.divide(top + hlo.divide(rise, one) * share + one // 2, one)
    return _Range(low, high, images.dtype).with_levels(hlo.convert(levels, images.dtype))
