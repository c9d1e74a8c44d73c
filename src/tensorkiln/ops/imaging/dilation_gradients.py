"""The gradients of morphological dilation. Each flows to the first largest tap of its window."""

from __future__ import annotations

from typing import Any

from tensorkiln import hlo
from tensorkiln.dtypes import BOOL, I32, REALS
from tensorkiln.hlo import Value
from tensorkiln.ops.pooling import dilation_2d
from tensorkiln.ops.preconditions import require_shape
from tensorkiln.ops.registry import op
from tensorkiln.ops.windows import Window

_SIGNATURE: dict[str, Any] = {"inputs": ["input: T", "filter: T", "out_backprop: T"], "T": REALS}


def _winners(
    x: Value, kernel: Value, gradient: Value, strides: list[int], rates: list[int], padding: str
) -> tuple[Window, list[Value]]:
    """The window, and the row and column of the winning tap for each output."""
    largest = dilation_2d(x, kernel, strides=strides, rates=rates, padding=padding)
    require_shape("out_backprop", gradient, largest.shape)
    height, width, _ = kernel.shape
    window = Window.over(x.shape[1:3], (height, width), tuple(strides[1:3]), padding, tuple(rates[1:3]))
    inside = window.taps(hlo.full((1, *window.input, 1), True, BOOL), False)
    wins = inside & (window.taps(x, 0) + kernel >= hlo.expand_dims(hlo.expand_dims(largest, 3), 3))
    number = hlo.iota(I32, wins.shape, 3) * width + hlo.iota(I32, wins.shape, 4)
    first = hlo.remainder(hlo.reduce_min(hlo.select(wins, number, height * width), [3, 4]), height * width)
    return window, [first / width, hlo.remainder(first, width)]


@op("Dilation2DBackpropInput", outputs=["in_backprop: T"], **_SIGNATURE)
def input_gradient(
    x: Value, kernel: Value, grads: Value, *, strides: list[int], rates: list[int], padding: str
) -> Value:
    window, taps = _winners(x, kernel, grads, strides, rates, padding)
    image, *outputs, channel = (hlo.iota(I32, grads.shape, axis) for axis in range(4))
    axes = zip(outputs, window.strides, taps, window.dilation, window.padding)
    pixel = [hlo.maximum(output * stride + tap * gap - before, 0) for output, stride, tap, gap, (before, _) in axes]
    return hlo.scatter(hlo.full_like(x, 0), [image, *pixel, channel], grads, hlo.add)


@op("Dilation2DBackpropFilter", outputs=["filter_backprop: T"], **_SIGNATURE)
def filter_gradient(
    x: Value, kernel: Value, grads: Value, *, strides: list[int], rates: list[int], padding: str
) -> Value:
    _, taps = _winners(x, kernel, grads, strides, rates, padding)
    return hlo.scatter(hlo.full_like(kernel, 0), [*taps, hlo.iota(I32, grads.shape, 3)], grads, hlo.add)
