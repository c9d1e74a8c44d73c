"""Biases, batch normalisation and local response normalisation."""

from __future__ import annotations

import math

from tensorkiln import hlo
from tensorkiln.dtypes import F32, FLOATS, NUMBERS
from tensorkiln.hlo import Dim, Value
from tensorkiln.hlo.sizes import maximum, minimum
from tensorkiln.ops.math.elementwise import fixed_power
from tensorkiln.ops.nn.windows import ImageLayout
from tensorkiln.ops.operands import unless_empty, widen
from tensorkiln.ops.preconditions import require, require_min_rank, require_rank, require_shape
from tensorkiln.ops.registry import Lowerings, Signature
from tensorkiln.support.records import dataclass

op = Lowerings(__name__)

_NHWC = {"data_format": "NHWC"}


@dataclass(frozen=True)
class _Channels:
    """Moves between a tensor and vectors with one entry for each of its channels."""

    shape: hlo.Shape
    axis: int

    @classmethod
    def of(cls, x: Value, data_format: str, **vectors: Value) -> _Channels:
        require_min_rank("the input", x, 2)
        channels = cls(x.shape, ImageLayout(data_format, x.rank).channel_axis)
        for name, vector in vectors.items():
            require_shape(name, vector, [x.shape[channels.axis]])
        return channels

    @property
    def samples(self) -> Dim:
        return math.prod(size for axis, size in enumerate(self.shape) if axis != self.axis)

    def spread(self, vector: Value) -> Value:
        return hlo.broadcast(vector, self.shape, [self.axis])

    def sum(self, x: Value) -> Value:
        return hlo.reduce_sum(x, [axis for axis in range(x.rank) if axis != self.axis])


@op("BiasAdd", inputs=["value: T", "bias: T"], outputs=["output: T"], attrs=_NHWC, T=NUMBERS)
@op("BiasAddV1", inputs=["value: T", "bias: T"], outputs=["output: T"], T=NUMBERS)
def bias_add(x: Value, bias: Value, *, data_format: str = "NHWC") -> Value:
    return x + _Channels.of(x, data_format, bias=bias).spread(bias)


@op("BiasAddGrad", inputs=["out_backprop: T"], outputs=["output: T"], attrs=_NHWC, T=NUMBERS)
def bias_add_grad(gradient: Value, *, data_format: str) -> Value:
    return hlo.convert(_Channels.of(gradient, data_format).sum(widen(gradient)), gradient.dtype)


def _normalize_by(x: Value, channels: _Channels, mean: Value, factor: Value, offset: Value) -> Value:
    """Centres before it scales, as TensorFlow does: `offset - mean * factor` would round away a small deviation."""
    return hlo.convert((widen(x) - channels.spread(mean)) * channels.spread(factor) + channels.spread(offset), x.dtype)


_BATCH_NORM = {"epsilon": 1e-4, "data_format": "NHWC", "is_training": True}


def _batch_norm_types(statistic: str) -> Signature:
    return Signature(Signature(T=FLOATS), Signature.constraining(statistic, {F32}))


def _batch_norm(name: str, statistic: str, reserves: int) -> None:
    @op(
        name,
        _batch_norm_types(statistic),
        inputs=["x: T", *(f"{vector}: {statistic}" for vector in ("scale", "offset", "mean", "variance"))],
        outputs=["y: T", f"batch_mean: {statistic}", f"batch_variance: {statistic}"]
        + [f"reserve_space_{i + 1}: {statistic}" for i in range(reserves)],
        attrs={**_BATCH_NORM, "exponential_avg_factor": 1.0},
    )
    def lower(
        x: Value,
        scale: Value,
        offset: Value,
        mean: Value,
        variance: Value,
        *,
        epsilon: float,
        exponential_avg_factor: float,
        data_format: str,
        is_training: bool,
    ) -> list[Value]:
        require_rank("x", x, 4, 5)
        running = {} if is_training and exponential_avg_factor == 1 else {"mean": mean, "variance": variance}
        channels = _Channels.of(x, data_format, scale=scale, offset=offset, **running)
        unused = [hlo.zeros((), F32)] * (reserves - 2)
        if not is_training:
            y = _normalize_by(x, channels, mean, scale * hlo.rsqrt(variance + epsilon), offset)
            statistics = [unless_empty(x.size, given, math.nan) for given in (mean, variance)]
            return [y, *statistics, *statistics, *unused]

        def blend(old: Value, new: Value) -> Value:
            return old * (1 - exponential_avg_factor) + new * exponential_avg_factor if running else new

        count = channels.samples
        batch_mean = channels.sum(widen(x)) / count
        centered = widen(x) - channels.spread(batch_mean)
        batch_variance = channels.sum(centered * centered) / count
        y = centered * channels.spread(scale * hlo.rsqrt(batch_variance + epsilon)) + channels.spread(offset)
        correction = hlo.constant(count, F32) / maximum(count - 1, 1)
        mean, variance = blend(mean, batch_mean), blend(variance, batch_variance * correction)
        return [hlo.convert(y, x.dtype), mean, variance, batch_mean, batch_variance, *unused]


_batch_norm("FusedBatchNorm", "T", reserves=2)
_batch_norm("FusedBatchNormV2", "U", reserves=2)
_batch_norm("FusedBatchNormV3", "U", reserves=3)


def _batch_norm_grad(name: str, statistic: str, reserves: int) -> None:
    spaces = [f"reserve_space_{i + 1}: {statistic}" for i in range(reserves + 2)]

    @op(
        name,
        _batch_norm_types(statistic),
        inputs=["y_backprop: T", "x: T", f"scale: {'T' if statistic == 'T' else 'float32'}", *spaces[:reserves]],
        outputs=["x_backprop: T", f"scale_backprop: {statistic}", f"offset_backprop: {statistic}", *spaces[reserves:]],
        attrs=_BATCH_NORM,
    )
    def lower(
        gradient: Value,
        x: Value,
        scale: Value,
        mean: Value,
        variance: Value,
        *_unused: Value,
        epsilon: float,
        data_format: str,
        is_training: bool,
    ) -> list[Value]:
        require_rank("x", x, 4, 5)
        require_shape("y_backprop", gradient, x.shape)
        channels = _Channels.of(x, data_format, scale=scale, reserve_space_1=mean, reserve_space_2=variance)
        dy, centered = widen(gradient), widen(x) - channels.spread(mean)
        inverse_deviation = hlo.rsqrt(variance + epsilon)
        total, correlation = channels.sum(dy), channels.sum(dy * centered)
        if is_training:
            slope = correlation * inverse_deviation * inverse_deviation / channels.samples
            dy = dy - channels.spread(total / channels.samples) - centered * channels.spread(slope)
        dx = hlo.convert(dy * channels.spread(scale * inverse_deviation), x.dtype)
        return [dx, unless_empty(x.size, correlation * inverse_deviation, 0), total, *[hlo.zeros([0], F32)] * 2]


_batch_norm_grad("FusedBatchNormGrad", "T", reserves=2)
_batch_norm_grad("FusedBatchNormGradV2", "U", reserves=2)
_batch_norm_grad("FusedBatchNormGradV3", "U", reserves=3)


@op(
    "BatchNormWithGlobalNormalization",
    inputs=["t: T", "m: T", "v: T", "beta: T", "gamma: T"],
    outputs=["result: T"],
    T=FLOATS,
)
def batch_norm_with_global_normalization(
    x: Value,
    mean: Value,
    variance: Value,
    beta: Value,
    gamma: Value,
    *,
    variance_epsilon: float,
    scale_after_normalization: bool,
) -> Value:
    channels = _Channels.of(x, "NHWC", m=mean, v=variance, beta=beta, gamma=gamma)
    factor = hlo.rsqrt(widen(variance) + variance_epsilon)
    factor = factor * widen(gamma) if scale_after_normalization else factor
    return _normalize_by(x, channels, widen(mean), factor, widen(beta))


_LRN = {"depth_radius": 5, "bias": 1.0, "alpha": 1.0, "beta": 0.5, "T": F32}


def _sum_nearby_channels(x: Value, radius: int) -> Value:
    require_rank("the input", x, 4)
    require(radius >= 0, f"depth_radius must not be negative, but is {radius}")
    reach = minimum(radius, x.shape[3])
    padding = [(0, 0), (0, 0), (0, 0), (reach, reach)]
    return hlo.reduce_window([x], [0], hlo.add, [1, 1, 1, 2 * reach + 1], padding=padding)[0]


@op("LRN", inputs=["input: T"], outputs=["output: T"], attrs=_LRN, T=FLOATS)
def lrn(image: Value, *, depth_radius: int, bias: float, alpha: float, beta: float) -> Value:
    x = widen(image)
    norm = bias + alpha * _sum_nearby_channels(x * x, depth_radius)
    return hlo.convert(x * fixed_power(norm, -beta), image.dtype)


@op(
    "LRNGrad",
    inputs=["input_grads: T", "input_image: T", "output_image: T"],
    outputs=["output: T"],
    attrs=_LRN,
    T=FLOATS,
)
def lrn_grad(
    gradient: Value, image: Value, output: Value, *, depth_radius: int, bias: float, alpha: float, beta: float
) -> Value:
    require_shape("input_grads", gradient, image.shape)
    require_shape("output_image", output, image.shape)
    dy, x, y = widen(gradient), widen(image), widen(output)
    norm = bias + alpha * _sum_nearby_channels(x * x, depth_radius)
    through_norm = x * _sum_nearby_channels(dy * y / norm, depth_radius) * (-2 * alpha * beta)
    return hlo.convert(dy * fixed_power(norm, -beta) + through_norm, image.dtype)
