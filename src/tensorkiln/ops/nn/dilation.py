"""Morphological dilation and its gradients. A gradient flows to the first largest tap of its window."""

from __future__ import annotations

from tensorkiln import hlo
from tensorkiln.dtypes import BOOL, I32, REALS
from tensorkiln.hlo import Value
from tensorkiln.ops.nn.windows import ImageLayout, Window
from tensorkiln.ops.operands import lowest_finite
from tensorkiln.ops.preconditions import require_rank, require_shape
from tensorkiln.ops.registry import Lowerings

op = Lowerings(__name__)

_TAP_AXES = (3, 4)
_GRADIENT_INPUTS = ["input: T", "filter: T", "out_backprop: T"]


class _Dilation:
    """`sums` is [batch, row, column, tap row, tap column, channel]: each pixel of a window plus its weight."""

    def __init__(self, x: Value, kernel: Value, strides: list[int], rates: list[int], padding: str) -> None:
        require_rank("the input", x, 4)
        require_rank("the filter", kernel, 3)
        require_shape("the filter", kernel, (*kernel.shape[:2], x.shape[3]))
        layout, lowest = ImageLayout("NHWC", 4), lowest_finite(x.dtype)
        steps, gaps = layout.spatial("strides", strides), layout.spatial("rates", rates)
        self.window = window = Window.over(x.shape[1:3], kernel.shape[:2], steps, layout.padding(padding), gaps)
        self.inside = window.taps(hlo.full((1, *window.input, 1), True, BOOL), False)
        self.sums = window.taps(x, 0) + kernel
        (self.largest,) = hlo.reduce([hlo.select(self.inside, self.sums, lowest)], [lowest], _TAP_AXES, hlo.maximum)

    def winning_taps(self, gradient: Value) -> list[Value]:
        """Returns the row and column within its window that each element of `gradient` flows to."""
        require_shape("out_backprop", gradient, self.largest.shape)
        height, width = self.window.sizes
        wins = self.inside & (self.sums >= hlo.broadcast(self.largest, self.sums.shape, [0, 1, 2, 5]))
        number = hlo.iota(I32, wins.shape, 3) * width + hlo.iota(I32, wins.shape, 4)
        first = hlo.remainder(hlo.reduce_min(hlo.select(wins, number, height * width), _TAP_AXES), height * width)
        return [first / width, hlo.remainder(first, width)]


@op("Dilation2D", inputs=["input: T", "filter: T"], outputs=["output: T"], T=REALS)
def dilation_2d(x: Value, kernel: Value, *, strides: list[int], rates: list[int], padding: str) -> Value:
    return _Dilation(x, kernel, strides, rates, padding).largest


@op("Dilation2DBackpropInput", inputs=_GRADIENT_INPUTS, outputs=["in_backprop: T"], T=REALS)
def input_gradient(
    x: Value, kernel: Value, grads: Value, *, strides: list[int], rates: list[int], padding: str
) -> Value:
    dilation = _Dilation(x, kernel, strides, rates, padding)
    window, taps = dilation.window, dilation.winning_taps(grads)
    image, *outputs, channel = (hlo.iota(I32, grads.shape, axis) for axis in range(4))
    axes = zip(outputs, window.strides, taps, window.dilation, window.padding)
    pixel = [hlo.maximum(output * stride + tap * gap - before, 0) for output, stride, tap, gap, (before, _) in axes]
    return hlo.scatter(hlo.full_like(x, 0), [image, *pixel, channel], grads, hlo.add)


@op("Dilation2DBackpropFilter", inputs=_GRADIENT_INPUTS, outputs=["filter_backprop: T"], T=REALS)
def filter_gradient(
    x: Value, kernel: Value, grads: Value, *, strides: list[int], rates: list[int], padding: str
) -> Value:
    taps = _Dilation(x, kernel, strides, rates, padding).winning_taps(grads)
    return hlo.scatter(hlo.full_like(kernel, 0), [*taps, hlo.iota(I32, grads.shape, 3)], grads, hlo.add)
