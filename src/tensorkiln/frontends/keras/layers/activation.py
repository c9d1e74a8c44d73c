"""The activation layers, and the `activation` option of other layers."""

from __future__ import annotations

from collections.abc import Callable

from tensorkiln.dtypes import F16
from tensorkiln.frontends.keras.emit import activations, arrays
from tensorkiln.frontends.keras.emit.activations import ACTIVATIONS
from tensorkiln.frontends.keras.emit.tensors import Tensor, cast, op
from tensorkiln.frontends.keras.layers.base import Layer, Spec, register

Function = Callable[[Tensor], Tensor]

# A layer that serves as an activation is saved by its bare name in old files.
_LAYERS = ("ELU", "LeakyReLU", "ReLU", "Softmax", "ThresholdedReLU")


def activation_of(layer: Layer, value: object, attribute: str = "activation") -> Function:
    """Finds the function that one of a layer's options names."""
    match value:
        case None:
            value = "linear"
        case dict({"class_name": "function", "config": name}):
            value = name if Spec("function", {}, value).is_built_in else f"{value.get('module')}.{name}"
        case {"class_name": "__lambda__"}:
            value = "<lambda>"
        case dict():
            return layer.part(value, attribute).apply
        case str() if value in _LAYERS:
            return layer.part({"class_name": value, "config": {}}, attribute).apply
    if value == "hard_sigmoid" and layer.context.is_keras2:
        return activations.keras2_hard_sigmoid
    if not isinstance(value, str) or value not in ACTIVATIONS:
        layer.refuse(f"has the custom {attribute} {value!r}")
    return ACTIVATIONS.get(str(value), ACTIVATIONS["linear"])


class Activated(Layer):
    """A layer that may end with a bias and an activation."""

    activation: object = None
    use_bias: bool = True

    def prepare(self) -> None:
        self.activate = activation_of(self, self.activation)

    def biased(self, x: Tensor) -> Tensor:
        if not self.use_bias:
            return x
        bias = self.weight("bias", x.shape[-1:])
        return op("BiasAdd", x, bias) if x.rank > 1 else x + bias


@register()
class Activation(Layer):
    activation: object
    keeps_mask = True

    def prepare(self) -> None:
        self._activate = activation_of(self, self.activation)

    def call(self, x: Tensor) -> Tensor:
        return self._activate(x)


@register()
class ReLU(Layer):
    max_value: float | None = None
    negative_slope: float = 0.0
    threshold: float = 0.0
    keeps_mask = True

    def call(self, x: Tensor) -> Tensor:
        return activations.relu(x, self.negative_slope, self.max_value, self.threshold)


@register()
class LeakyReLU(Layer):
    alpha: float = 0.3
    negative_slope: float | None = None
    keeps_mask = True

    def call(self, x: Tensor) -> Tensor:
        return activations.leaky_relu(x, self.alpha if self.negative_slope is None else self.negative_slope)


@register()
class ELU(Layer):
    alpha: float = 1.0
    keeps_mask = True

    def call(self, x: Tensor) -> Tensor:
        return activations.elu(x, self.alpha)


@register()
class ThresholdedReLU(Layer):
    theta: float = 1.0
    keeps_mask = True

    def call(self, x: Tensor) -> Tensor:
        return x * cast(x > self.theta, x.dtype)


@register()
class PReLU(Layer):
    shared_axes: int | list[int] | None = None
    keeps_mask = True

    def call(self, x: Tensor) -> Tensor:
        shared = arrays.axes_of(x, self.shared_axes or [])
        alpha = self.weight("alpha", [1 if axis in shared else x.shape[axis] for axis in range(1, x.rank)])
        return op("Relu", x) - alpha * op("Relu", -x)


def masked_softmax(layer: Layer, x: Tensor, mask: Tensor | None, axis: arrays.Axes, is_robust: bool) -> Tensor:
    """Leaves out what a mask hides. A row that is all hidden gives zeros only since Keras 3.10."""
    if mask is None:
        return activations.softmax(x, axis)
    lowest = -1e9 if x.dtype != F16 else -65504 if layer.context.is_keras2 else -3e4
    if not (layer.context.since(3, 10) or is_robust):
        return activations.softmax(x + (1 - cast(mask, x.dtype)) * lowest, axis)
    mask = mask if mask.dtype.kind == "b" else mask > 0.5
    result = activations.softmax(arrays.where(mask, x, lowest), axis)
    return arrays.where(mask, result, 0) if layer.context.since(3, 10) else result


@register()
class Softmax(Layer):
    axis: int | list[int] = -1
    robust_masking: bool = False
    keeps_mask = True

    def call(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        mask = mask or x.mask
        # An input's own mask has no axis for the features. It could not broadcast, so old versions ignored it.
        is_usable = mask and all(
            None in (a, b) or 1 in (a, b) or a == b for a, b in zip(mask.shape[::-1], x.shape[::-1])
        )
        return masked_softmax(self, x, mask if is_usable else None, self.axis, self.robust_masking)
