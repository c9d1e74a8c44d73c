"""The layers that join several inputs. A step is real if it is in all of them, or since Keras 3.4, in any."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from functools import reduce

from tensorkiln.dtypes import BOOL
from tensorkiln.frontends.keras.emit import arrays
from tensorkiln.frontends.keras.emit.products import tensordot
from tensorkiln.frontends.keras.emit.tensors import Tensor
from tensorkiln.frontends.keras.layers.base import Layer, register

_OPERATORS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": operator.add,
    "Average": operator.add,
    "Maximum": arrays.maximum,
    "Minimum": arrays.minimum,
    "Multiply": operator.mul,
    "Subtract": operator.sub,
}


def _hidden(x: Tensor, substitute: object) -> Tensor:
    return x if x.mask is None else arrays.where(arrays.with_rank(x.mask, x.rank), x, substitute)


def _combine(layer: Layer, kind: str, inputs: list[Tensor]) -> Tensor:
    rank = max(x.rank for x in inputs)
    inputs = [arrays.with_rank(x, rank, 1) for x in inputs]
    masks, is_strict = [x.mask for x in inputs if x.mask], not layer.context.since(3, 4)
    if is_strict:
        mask = reduce(operator.and_, masks) if masks else None
    else:
        mask = reduce(operator.or_, masks) if len(masks) == len(inputs) else None
    if is_strict or not masks or kind in ("Add", "Average", "Subtract"):
        result = reduce(_OPERATORS[kind], inputs)
    elif kind == "Multiply":
        result = _hidden(reduce(operator.mul, (_hidden(x, 1) for x in inputs)).with_mask(mask), 0)
    else:
        result = inputs[0]
        for x in inputs[1:]:
            seen = _hidden(x, result)
            result = _OPERATORS[kind](_hidden(result, seen), seen).with_mask(
                result.mask and x.mask and result.mask | x.mask
            )
    return (result / len(inputs) if kind == "Average" else result).with_mask(mask)


def _concatenate(layer: Layer, inputs: list[Tensor], axis: int) -> Tensor:
    result = arrays.concat(inputs, axis)
    masks, is_strict = [x.mask for x in inputs if x.mask], not layer.context.since(3, 4)
    if not masks:
        return result
    if axis % result.rank < result.rank - 1:
        steps = [x.mask or arrays.fill(arrays.sizes(x)[:-1], True, BOOL) for x in inputs]
        return result.with_mask(arrays.concat(steps, axis % result.rank))
    masks = [arrays.reduce("All" if is_strict else "Any", x, -1) if x.rank == result.rank else x for x in masks]
    if is_strict:
        return result.with_mask(reduce(operator.and_, masks))
    if len(masks) < len(inputs):
        return result.with_mask(arrays.fill(arrays.sizes(result)[:-1], True, BOOL))
    return result.with_mask(reduce(operator.or_, masks))


def _dot(inputs: list[Tensor], axes: int | list[int], least_square: float | None) -> Tensor:
    """Contracts one axis of each input, row by row. With `least_square`, it normalizes them first."""
    pair = [axes] * 2 if isinstance(axes, int) else axes
    if least_square is not None:
        inputs = [arrays.l2_normalize(x, axis, least_square) for x, axis in zip(inputs, pair)]
    left, right = inputs
    return arrays.with_rank(tensordot(left, right, pair, batch_dims=1), 2)


class Merging(Layer):
    takes_list = True


@register(*_OPERATORS)
class Elementwise(Merging):
    def call(self, inputs: list[Tensor]) -> Tensor:
        return _combine(self, self.spec.kind, inputs)


@register()
class Concatenate(Merging):
    axis: int = -1

    def call(self, inputs: list[Tensor]) -> Tensor:
        return _concatenate(self, inputs, self.axis)


@register()
class Dot(Merging):
    axes: int | list[int]
    normalize: bool = False

    def call(self, inputs: list[Tensor]) -> Tensor:
        return _dot(inputs, self.axes, None if not self.normalize else 1e-12 if self.context.is_keras2 else 1e-14)


@register()
class Merge(Merging):
    """The one merging layer of Keras 1, which lasted until 2.1. A mode that is a function is Python code."""

    mode: object
    concat_axis: int = -1
    dot_axes: int | list[int] = -1
    output_mask: None = None
    irrelevant = re.compile("mode_type|output_shape|output_shape_type|output_mask_type|arguments")

    def prepare(self) -> None:
        if self.mode not in ("sum", "mul", "ave", "max", "concat", "dot", "cos"):
            self.refuse("holds Python code")

    def call(self, inputs: list[Tensor]) -> Tensor:
        match self.mode:
            case "concat":
                return _concatenate(self, inputs, self.concat_axis)
            case "dot":
                return _dot(inputs, self.dot_axes, None)
            case "cos":
                return arrays.expand_dims(_dot(inputs, self.dot_axes, 1e-14), 1)
        kinds: dict[object, str] = {"sum": "Add", "mul": "Multiply", "ave": "Average", "max": "Maximum"}
        return _combine(self, kinds[self.mode], inputs)
