"""The layers that `keras.applications` defines for ConvNeXt and InceptionResNetV2."""

from __future__ import annotations

import re

from tensorkiln.frontends.keras.emit.tensors import Tensor
from tensorkiln.frontends.keras.layers.base import Layer, register
from tensorkiln.frontends.keras.layers.regularization import require_inference


@register("CustomScaleLayer", "Custom>CustomScaleLayer")
class CustomScaleLayer(Layer):
    scale: float
    takes_list = True

    def call(self, inputs: list[Tensor]) -> Tensor:
        shortcut, residual = inputs
        return shortcut + residual * self.scale


@register()
class LayerScale(Layer):
    projection_dim: int
    irrelevant = re.compile("init_values")

    def call(self, x: Tensor) -> Tensor:
        return x * self.weight("gamma", [self.projection_dim])


@register()
class StochasticDepth(Layer):
    drop_path_rate: float

    def call(self, x: Tensor) -> Tensor:
        require_inference(self)
        return x
