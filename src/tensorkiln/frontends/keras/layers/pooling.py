"""Pooling over windows, over whole axes, and to a given size."""

from __future__ import annotations

from typing import Literal

from tensorkiln.frontends.keras.emit import arrays, windows
from tensorkiln.frontends.keras.emit.tensors import Tensor, cast
from tensorkiln.frontends.keras.emit.windows import DataFormat, PerAxis
from tensorkiln.frontends.keras.layers.base import Layer, for_each_rank, register


@register(*for_each_rank("MaxPooling{}D", "AveragePooling{}D"))
class Pooling(Layer):
    pool_size: PerAxis = 2
    strides: PerAxis | None = None
    padding: Literal["valid", "same"] = "valid"
    data_format: DataFormat = None

    def call(self, x: Tensor) -> Tensor:
        kind = "MaxPool" if "Max" in self.spec.kind else "AvgPool"
        return windows.channels_last(
            x, self.data_format, lambda x: windows.pool(kind, x, self.pool_size, self.strides, self.padding)
        )


@register(*for_each_rank("GlobalMaxPooling{}D", "GlobalAveragePooling{}D"))
class GlobalPooling(Layer):
    data_format: DataFormat = None
    keepdims: bool = False

    def call(self, x: Tensor) -> Tensor:
        is_first = self.data_format == "channels_first"
        axes = [axis + 1 + is_first for axis in range(self.rank)]
        if self.spec.kind != "GlobalAveragePooling1D" or x.mask is None:
            return arrays.reduce("Max" if "Max" in self.spec.kind else "Mean", x, axes, self.keepdims)
        mask = arrays.expand_dims(x.mask, 1 if is_first else 2)
        kept = x * cast(mask, x.dtype) if self.context.is_keras2 else arrays.where(mask, x, 0)
        total, count = (arrays.reduce("Sum", each, axes, self.keepdims) for each in (kept, cast(mask, x.dtype)))
        return total / count


@register(*for_each_rank("AdaptiveMaxPooling{}D", "AdaptiveAveragePooling{}D"))
class AdaptivePooling(Layer):
    output_size: PerAxis
    data_format: DataFormat = None

    def call(self, x: Tensor) -> Tensor:
        kind = "Max" if "Max" in self.spec.kind else "Mean"
        return windows.channels_last(x, self.data_format, lambda x: windows.pool_adaptively(kind, x, self.output_size))
