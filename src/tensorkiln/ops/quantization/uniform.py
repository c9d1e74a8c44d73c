"""The uniformly quantised ops, in which a level stands for `(level - zero_point) * scale`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tensorkiln import hlo
from tensorkiln.dtypes import F32, F64, I8, I32, I64, U8, DType
from tensorkiln.formats import messages
from tensorkiln.hlo import Dim, Shape, Value
from tensorkiln.hlo.general.axes import other_axes
from tensorkiln.hlo.general.products import GeneralConvolution
from tensorkiln.hlo.sizes import ceil_divide, natural
from tensorkiln.ops.attribute_kinds import Attrs
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.imaging.taps import along
from tensorkiln.ops.math.matmul import matmul
from tensorkiln.ops.preconditions import require, require_choice, require_min_rank, require_rank, require_shape
from tensorkiln.ops.quantization.ranges import WHOLE_TENSOR
from tensorkiln.ops.registry import Lowerings, Signature
from tensorkiln.ops.rounding import round_half_away
from tensorkiln.ops.xla.dimensions import read_numbers

op = Lowerings(__name__)

_INT32 = np.iinfo(I32)
_MANTISSA_BITS, _EXPONENT_BIAS = 52, 1022  # of a float64 whose mantissa is read as lying in [0.5, 1)


class _Scheme(NamedTuple):
    """A tensor's scales and zero points, shaped to broadcast against it."""

    scales: Value
    zero_points: Value

    @classmethod
    def of(cls, shape: Shape, scales: Value, zero_points: Value, axis: int) -> _Scheme:
        rank = len(shape)
        require(WHOLE_TENSOR <= axis < rank, f"the quantization axis is {axis}, but must be in [-1, {rank})")
        own = () if axis == WHOLE_TENSOR else (shape[axis],)
        require_shape("the scales", scales, own)
        require_shape("the zero points", zero_points, own)
        hlo.check(hlo.reduce_all(scales > 0), "the scales must be positive")
        return cls(*(hlo.reshape(x, own and own + (1,) * (rank - axis - 1)) for x in (scales, zero_points)))

    @property
    def exact_scales(self) -> Value:
        return hlo.convert(self.scales, F64)

    def centered(self, levels: Value) -> Value:
        return hlo.convert(levels, I32) - self.zero_points

    def rescaled(self, steps: Value, scales: Value) -> Value:
        """Converts a number of steps of the f64 `scales` to steps of its own, with a multiplier of 31 bits."""
        bits = hlo.bitcast(scales / self.exact_scales, I64)
        mantissa = bits & (1 << _MANTISSA_BITS) - 1 | 1 << _MANTISSA_BITS
        multiplier, exponent = ((mantissa >> _MANTISSA_BITS - 31) + 1) >> 1, (bits >> _MANTISSA_BITS) - _EXPONENT_BIAS
        multiplier = hlo.select(exponent < -31, 0, hlo.select(exponent > 30, _INT32.max, multiplier))
        shift = 31 - hlo.clamp(exponent, -31, 30)
        rounded = ((hlo.convert(steps, I64) * multiplier >> shift - 1) + 1) >> 1
        return hlo.convert(hlo.clamp(rounded, _INT32.min, _INT32.max), I32)

    def levels(self, steps: Value, first: int, last: int, dtype: DType) -> Value:
        require(
            _INT32.min <= min(first, last) and max(first, last) <= _INT32.max,
            f"there are no levels from {first} to {last}",
        )
        return hlo.convert(hlo.maximum(hlo.minimum(steps + self.zero_points, last), first), dtype)


def _schemes(*prefixes: str) -> Signature:
    """Declares the scales, zero points and axes of the tensors with these prefixes."""
    return Signature(
        inputs=[x for prefix in prefixes for x in (f"{prefix}scales: float32", f"{prefix}zero_points: int32")],
        attrs={f"{prefix}quantization_axis": WHOLE_TENSOR for prefix in prefixes},
    )


def _steps(x: Value, inverse_scales: Value) -> Value:
    return hlo.convert(hlo.floor(x * inverse_scales + 0.5), I32)


_CONVERTS = Signature(inputs=["input: Tin"], outputs=["output: Tout"])


@op("UniformQuantize", _CONVERTS, _schemes(""), Tin={F32}, Tout={I8, U8, I32})
def quantize(
    x: Value,
    scales: Value,
    zeros: Value,
    *,
    Tout: DType,
    quantization_axis: int,
    quantization_min_val: int,
    quantization_max_val: int,
) -> Value:
    scheme = _Scheme.of(x.shape, scales, zeros, quantization_axis)
    return scheme.levels(_steps(x, 1 / scheme.scales), quantization_min_val, quantization_max_val, Tout)


@op("UniformDequantize", _CONVERTS, _schemes(""), Tin={I8, U8, I32}, Tout={F32})
def dequantize(x: Value, scales: Value, zeros: Value, *, quantization_axis: int) -> Value:
    scheme = _Scheme.of(x.shape, scales, zeros, quantization_axis)
    return hlo.convert(scheme.centered(x), F32) * scheme.scales


@op("UniformRequantize", _CONVERTS, _schemes("input_", "output_"), Tin={I8, I32}, Tout={I8, I32})
def requantize(
    x: Value,
    *parts: Value,
    Tout: DType,
    input_quantization_axis: int,
    output_quantization_axis: int,
    output_quantization_min_val: int,
    output_quantization_max_val: int,
) -> Value:
    axes = input_quantization_axis, output_quantization_axis
    require(WHOLE_TENSOR in axes or axes[0] == axes[1], f"cannot requantize from axis {axes[0]} to axis {axes[1]}")
    source, target = _Scheme.of(x.shape, parts[0], parts[1], axes[0]), _Scheme.of(x.shape, parts[2], parts[3], axes[1])
    steps = target.rescaled(source.centered(x), source.exact_scales)
    return target.levels(steps, output_quantization_min_val, output_quantization_max_val, Tout)


@op(
    "UniformQuantizedClipByValue",
    Signature(inputs=["operand: T", "min: T", "max: T"]),
    _schemes(""),
    outputs=["output: T"],
    T={I32},
)
def clip(x: Value, low: Value, high: Value, scales: Value, zeros: Value, *, quantization_axis: int) -> Value:
    shape = _Scheme.of(x.shape, scales, zeros, quantization_axis).scales.shape
    require_shape("min", low, scales.shape)
    require_shape("max", high, scales.shape)
    return hlo.minimum(hlo.maximum(x, hlo.reshape(low, shape)), hlo.reshape(high, shape))


def _scheme(shape: Shape, side: str, parts: Sequence[Value], attrs: Attrs, *allowed_axes: int) -> _Scheme:
    """Picks one side's scheme from the inputs of an op with two operands. A hybrid op has only the right one."""
    axis, start = attrs[f"{side}_quantization_axis"], ["lhs", "rhs", "output"].index(side) * 2 % len(parts)
    require(
        not allowed_axes or axis in allowed_axes,
        f"{side}_quantization_axis is {axis}, but must be one of {list(allowed_axes)}",
    )
    return _Scheme.of(shape, parts[start], parts[start + 1], axis)


_THREE_SCHEMES = _schemes("lhs_", "rhs_", "output_")


@op("UniformQuantizedAdd", Signature(inputs=["lhs: T", "rhs: T"]), _THREE_SCHEMES, outputs=["output: T"], T={I32})
def add(
    x: Value,
    y: Value,
    *parts: Value,
    output_quantization_min_val: int,
    output_quantization_max_val: int,
    context: LoweringContext,
) -> Value:
    attrs, shape = context.node.attrs, hlo.broadcast_shapes(x.shape, y.shape)
    target, axis = _scheme(shape, "output", parts, attrs), attrs["output_quantization_axis"]

    def steps(levels: Value, side: str) -> Value:
        allowed = [] if axis == WHOLE_TENSOR else [WHOLE_TENSOR, axis - len(shape) + levels.rank]
        source = _scheme(levels.shape, side, parts, attrs, *allowed)
        return target.rescaled(source.centered(levels), source.exact_scales)

    return target.levels(
        steps(x, "lhs") + steps(y, "rhs"), output_quantization_min_val, output_quantization_max_val, I32
    )


class _Product(NamedTuple):
    """Where a product's channels and examples lie."""

    kernel_channels: int
    result_channels: int
    input_batch: int
    result_batch: int


_MATRICES = _Product(1, 1, 0, 0)


def _dot(x: Value, kernel: Value) -> Value:
    require_rank("lhs", x, 2)
    require_rank("rhs", kernel, 2)
    return matmul(x, kernel, transpose_a=False, transpose_b=False)


def _layouts(rank: int, serialized: str) -> list[list[int]]:
    """Lists the axes of the input, the kernel and the result as `GeneralConvolution` takes them."""
    n, space = read_numbers(messages.QuantizedConvolutionDimensionNumbers, serialized), range(2, rank)
    if not n.input_spatial_dimensions:
        return [[0, *space, 1], [*space, 1, 0], [0, *space, 1]]
    layouts = [
        [n.input_batch_dimension, *n.input_spatial_dimensions, n.input_feature_dimension],
        [*n.kernel_spatial_dimensions, n.kernel_input_feature_dimension, n.kernel_output_feature_dimension],
        [n.output_batch_dimension, *n.output_spatial_dimensions, n.output_feature_dimension],
    ]
    require(all(sorted(axes) == [*range(rank)] for axes in layouts), "dimension_numbers must name each axis once")
    return layouts


def _convolution(x: Shape, kernel: Shape, attrs: Attrs) -> GeneralConvolution:
    count, kind, explicit = len(x) - 2, attrs.get("padding", ""), attrs["explicit_padding"]
    require_choice("padding", kind, ["VALID", "SAME", "EXPLICIT"])
    input_axes, kernel_axes, output_axes = _layouts(len(x), attrs["dimension_numbers"])
    strides, spread, dilation = (
        attrs[name] or [1] * count for name in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    is_valid = all(len(steps) == count and min(steps) > 0 for steps in (strides, spread, dilation))
    require(is_valid, f"the strides and dilations must each be {count} positive numbers")
    needed = 2 * count if kind == "EXPLICIT" else 0
    require(len(explicit) == needed and min(explicit, default=0) >= 0, f"explicit_padding must be {needed} sizes")

    def padding(place: int) -> Sequence[Dim]:
        if kind != "SAME":
            return explicit[2 * place : 2 * place + 2] or (0, 0)
        size = natural((x[input_axes[place + 1]] - 1) * spread[place] + 1)
        window = (kernel[kernel_axes[place]] - 1) * dilation[place] + 1
        total = natural((ceil_divide(size, strides[place]) - 1) * strides[place] + window - size)
        return total // 2, total - total // 2

    pairs, groups = list(map(padding, range(count))), (attrs["feature_group_count"], attrs["batch_group_count"])
    return GeneralConvolution(input_axes, kernel_axes, output_axes, strides, pairs, spread, dilation, *groups)


def _multiplication(x: Value, kernel: Value, attrs: Attrs) -> tuple[_Product, Callable[[Value, Value], Value]]:
    if "dimension_numbers" not in attrs:
        require_rank("lhs", x, 2)
        return _MATRICES, _dot
    require_min_rank("lhs", x, 3)
    require_rank("rhs", kernel, x.rank)
    c = _convolution(x.shape, kernel.shape, attrs)
    axes = _Product(c.kernel_axes[-1], c.output_axes[-1], c.input_axes[0], c.output_axes[0])
    return axes, lambda lhs, rhs: c.apply(lhs, rhs, I32)


def _spread(scales: Value, like: Value, axis: int) -> Value:
    """Lays one scale, or one for each slice, along an axis of a product."""
    return along(hlo.reshape(scales, scales.shape[:1]), like, axis)


_CONVOLUTION = Signature(
    attrs={
        **{name: [] for name in ("window_strides", "explicit_padding", "lhs_dilation", "rhs_dilation")},
        **dict.fromkeys(["batch_group_count", "feature_group_count"], 1),
        "dimension_numbers": "",
    }
)
_QUANTIZED = Signature(
    Signature(inputs=["lhs: Tin", "rhs: Tin"]), _THREE_SCHEMES, outputs=["output: Tout"], Tin={I8}, Tout={I32}
)
_HYBRID = Signature(
    Signature(inputs=["lhs: Tlhs", "rhs: Trhs"]),
    _schemes("rhs_"),
    outputs=["output: Tout"],
    Tlhs={F32},
    Trhs={I8},
    Tout={F32},
)


@op("UniformQuantizedDot", _QUANTIZED)
@op("UniformQuantizedConvolution", _QUANTIZED, _CONVOLUTION)
def product(
    x: Value,
    kernel: Value,
    *parts: Value,
    output_quantization_min_val: int,
    output_quantization_max_val: int,
    context: LoweringContext,
) -> Value:
    attrs = context.node.attrs
    axes, multiply = _multiplication(x, kernel, attrs)
    left = _scheme(x.shape, "lhs", parts, attrs, WHOLE_TENSOR)
    right = _scheme(kernel.shape, "rhs", parts, attrs, WHOLE_TENSOR, axes.kernel_channels)
    sums = multiply(left.centered(x), right.centered(kernel))
    target = _scheme(sums.shape, "output", parts, attrs, WHOLE_TENSOR, axes.result_channels)
    steps = target.rescaled(sums, _spread(left.exact_scales * right.exact_scales, sums, axes.result_channels))
    return target.levels(steps, output_quantization_min_val, output_quantization_max_val, I32)


def _quantized_examples(x: Value, axis: int) -> tuple[Value, Value]:
    """Gives each example a range of int8 that holds it and zero. Returns the steps from zero, and the scales."""
    others, first, last = other_axes("the batch axis", [axis], x.rank), -128, 127
    low = hlo.convert(hlo.minimum(hlo.reduce_min(x, others), 0), F64)
    width = hlo.convert(hlo.maximum(hlo.reduce_max(x, others), 0), F64) - low
    scales, inverses = hlo.convert(width / (last - first), F32), hlo.convert((last - first) / width, F32)
    high, exact = low + width, hlo.convert(scales, F64)
    zeros = hlo.select(-first - low / exact < last + high / exact, first - low / exact, last - high / exact)
    zeros = along(hlo.convert(hlo.clamp(round_half_away(zeros), first, last), I32), x, axis)
    steps = hlo.clamp(_steps(x, along(inverses, x, axis)) + zeros, first, last) - zeros
    return hlo.select(along((scales > 0) & hlo.is_finite(inverses), x, axis), steps, 0), scales


@op("UniformQuantizedDotHybrid", _HYBRID)
@op("UniformQuantizedConvolutionHybrid", _HYBRID, _CONVOLUTION)
def hybrid_product(x: Value, kernel: Value, *parts: Value, context: LoweringContext) -> Value:
    attrs = context.node.attrs
    axes, multiply = _multiplication(x, kernel, attrs)
    right = _scheme(kernel.shape, "rhs", parts, attrs, WHOLE_TENSOR, axes.kernel_channels)
    steps, scales = _quantized_examples(x, axes.input_batch)
    sums = hlo.convert(multiply(steps, right.centered(kernel)), F32)
    # Each group of examples gives its own share of the channels.
    groups, examples, channels = (
        attrs.get("batch_group_count", 1),
        sums.shape[axes.result_batch],
        sums.shape[axes.result_channels],
    )
    table = hlo.broadcast(hlo.reshape(scales, [groups, examples]), [groups, channels // groups, examples], [0, 2])
    table = hlo.reshape(table, [channels, examples])
    places = [axes.result_channels, axes.result_batch]
    table = hlo.broadcast(hlo.transpose(table, np.argsort(places)), sums.shape, sorted(places))
    return sums * table * _spread(right.scales, sums, axes.result_channels)
