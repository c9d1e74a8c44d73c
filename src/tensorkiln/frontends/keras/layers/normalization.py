"""The normalization layers. They compute in at least 32 bits, whatever the policy."""

from __future__ import annotations

import re

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import F32
from tensorkiln.frontends.keras.emit import arrays
from tensorkiln.frontends.keras.emit.tensors import Tensor, cast, constant, op
from tensorkiln.frontends.keras.layers.base import Layer, register

EPSILON = 1e-7  # Keras's own, which no file records


def widened(x: Tensor) -> Tensor:
    return x if x.dtype == dtypes.F64 else cast(x, F32)


class Standardizing(Layer):
    axis: int | list[int] = -1
    epsilon: float = 1e-3
    center: bool = True
    scale: bool = True
    keeps_mask = True

    def scale_and_offset(self, x: Tensor, shape: list[int | None]) -> tuple[Tensor | None, Tensor | None]:
        gamma = self.weight("gamma", shape, x.dtype) if self.scale else None
        return gamma, self.weight("beta", shape, x.dtype) if self.center else None

    def standardize(
        self, x: Tensor, mean: Tensor, variance: Tensor, gamma: Tensor | None, beta: Tensor | None
    ) -> Tensor:
        factor = op("Rsqrt", variance + self.epsilon)
        y = (x - mean) * (factor * gamma if gamma else factor)
        return cast(y + beta if beta else y, self.dtype)


@register("BatchNormalization", "BatchNormalizationV1", "BatchNormalizationV2", "SyncBatchNormalization")
class BatchNormalization(Standardizing):
    renorm: bool = False
    irrelevant = re.compile("momentum|fused|synchronized|renorm_clipping|renorm_momentum|virtual_batch_size")

    def call(self, x: Tensor) -> Tensor:
        x, axes = widened(x), sorted(arrays.axes_of(x, self.axis))
        shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape) if axis in axes or len(axes) > 1]
        gamma, beta = self.scale_and_offset(x, shape)
        names = ["moving_mean", "moving_variance", *["moving_stddev", "renorm_mean", "renorm_stddev"] * self.renorm]
        mean, variance, *_ = (self.weight(name, shape, x.dtype, is_trainable=False) for name in names)

        def spread(weight: Tensor) -> Tensor:
            return arrays.along(weight, axes, x.rank) if len(axes) == 1 else weight

        gamma, beta, mean, variance = gamma and spread(gamma), beta and spread(beta), spread(mean), spread(variance)
        if self.context.is_training and (self.spec.config.get("trainable", True) or self.context.is_multi_backend):
            mean, variance = arrays.moments(x, [axis for axis in range(x.rank) if axis not in axes])
        if self.context.is_keras2 and x.rank in (4, 5):  # as its fused op rounds
            return self.standardize(x, mean, variance, gamma, beta)
        factor = op("Rsqrt", variance + self.epsilon)
        factor = factor * gamma if gamma else factor
        return cast(x * factor + (beta - mean * factor if beta else -mean * factor), self.dtype)


@register()
class LayerNormalization(Standardizing):
    rms_scaling: bool = False

    def call(self, x: Tensor) -> Tensor:
        axes = arrays.axes_of(x, self.axis)
        x, shape = widened(x), [x.shape[axis] for axis in (axes if self.context.is_keras2 else sorted(axes))]
        mean, variance = arrays.moments(x, axes)

        def spread(weight: Tensor | None) -> Tensor | None:
            return weight and arrays.along(weight, sorted(axes), x.rank)

        if self.rms_scaling:
            gamma = spread(self.weight("gamma", shape, x.dtype))
            return cast(x * op("Rsqrt", variance + self.epsilon) * gamma, self.dtype)
        return self.standardize(x, mean, variance, *map(spread, self.scale_and_offset(x, shape)))


@register()
class GroupNormalization(Standardizing):
    groups: int = 32

    def call(self, x: Tensor) -> Tensor:
        x, (axis,), shape = widened(x), arrays.axes_of(x, self.axis), arrays.sizes(x)
        groups = shape[axis] if self.groups == -1 else self.groups
        channels = [groups, shape[axis] // groups]
        grouped = arrays.reshape(x, [*shape[:axis], *channels, *shape[axis + 1 :]])
        mean, variance = arrays.moments(grouped, [other for other in range(1, grouped.rank) if other != axis])
        gamma, beta = (
            weight and arrays.reshape(weight, [*channels, *[1] * (x.rank - axis - 1)])
            for weight in self.scale_and_offset(x, [x.shape[axis]])
        )
        return arrays.reshape(self.standardize(grouped, mean, variance, gamma, beta), shape)


@register()
class RMSNormalization(Layer):
    axis: int | list[int] = -1
    epsilon: float = 1e-6

    def call(self, x: Tensor) -> Tensor:
        x, axes = widened(x), sorted(arrays.axes_of(x, self.axis))
        scale = self.weight("scale", [x.shape[axis] for axis in axes], x.dtype)
        return cast(
            x * op("Rsqrt", arrays.reduce("Mean", op("Square", x), axes, True) + self.epsilon) * scale, self.dtype
        )


@register()
class UnitNormalization(Layer):
    axis: int | list[int] = -1
    keeps_mask = True

    def call(self, x: Tensor) -> Tensor:
        return arrays.l2_normalize(cast(x, self.dtype), self.axis, 1e-12 if self.context.is_keras2 else 1e-24)


@register()
class SpectralNormalization(Layer):
    layer: object
    irrelevant = re.compile("power_iterations")

    def prepare(self) -> None:
        self.part(self.layer, "layer")

    def call(self, x: Tensor) -> Tensor:
        """Calls the inner layer, whose kernel training has already normalized."""
        y = self.parts[0].apply(x)
        # The wrapper holds the kernel too, so an archive has it twice.
        self.weights["kernel"] = next(iter(self.parts[0].weights.values()))
        self.weight("vector_u", [1, None], is_trainable=False)
        return y


@register()
class Normalization(Layer):
    axis: int | list[int] | None = -1
    mean: object = None
    variance: object = None
    invert: bool = False

    def call(self, x: Tensor) -> Tensor:
        mask = None if self.context.is_keras2 else x.mask
        x, axes = cast(x, self.dtype), sorted(arrays.axes_of(x, [] if self.axis is None else self.axis))
        if self.mean is None:
            shape = [x.shape[axis] for axis in axes]
            mean, variance = (self.weight(name, shape, is_trainable=False) for name in ("mean", "variance"))
            self.weight("count", [], is_trainable=False)
        else:
            mean, variance = (
                constant(np.squeeze(np.array(given, float)), self.dtype) for given in (self.mean, self.variance)
            )
        mean, variance = (arrays.along(each, axes[len(axes) - each.rank :], x.rank) for each in (mean, variance))
        deviation = arrays.maximum(op("Sqrt", variance), EPSILON)
        return (mean + x * deviation if self.invert else (x - mean) / deviation).with_mask(mask)
