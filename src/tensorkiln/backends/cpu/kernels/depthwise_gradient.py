"""The gradient of a depthwise convolution's filter: vectors along the channels, and a total for each tap of a line."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorkiln.backends.cpu.kernels import costs
from tensorkiln.backends.cpu.kernels.epilogue import Epilogue
from tensorkiln.backends.cpu.kernels.kernel import Phase
from tensorkiln.backends.cpu.kernels.vectors import Strip, strips
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound, Index, counting, ravel, symbol
from tensorkiln.dtypes import U64, Array
from tensorkiln.hlo import Computation
from tensorkiln.hlo.contractions import Product
from tensorkiln.hlo.evaluator.interpreter import rule
from tensorkiln.hlo.primitives import SUM_BLOCK, Window
from tensorkiln.hlo.sizes import Dim, ceil_divide, even_piece, fixed_shape, hint, product
from tensorkiln.hlo.types import TensorType, Type
from tensorkiln.support.target import Target

_PIXELS_PER_TAP = 16  # in a part, so that its totals are small beside what it reads
_MAX_TOTALS = 12


class DepthwiseGradient(Product):
    """(x, gradient of the result) -> [parts, *window, channels], whose sum over the parts is the filter's gradient.

    A part is a run of the result's pixels.
    """

    window: Window

    @property
    def part(self) -> int:
        return min(_PIXELS_PER_TAP * max(int(product(self.window.sizes)), 4), SUM_BLOCK)

    @property
    def multiplications(self) -> Dim:
        return self.operands[1].size * product(self.window.sizes)

    def infer(self) -> Type:
        *pixels, channels = self.operands[1].shape
        parts = ceil_divide(product(pixels), self.part)
        return TensorType(self.operands[0].dtype, (parts, *self.window.sizes, channels))


@rule(DepthwiseGradient)
def _evaluate(it: DepthwiseGradient, x: Array, gradient: Array) -> Array:
    window, totals = it.window, np.zeros(fixed_shape(it.shape), x.dtype)
    padded = np.pad(x, [(0, 0), (0, 1), (0, 1), (0, 0)])  # The index -1 now reads padding.
    parts = np.arange(gradient.size // gradient.shape[3]) // it.part
    for tap in np.ndindex(totals.shape[1:3]):
        met = padded
        for axis, (at, _, stride, (low, _), gap) in enumerate(zip(tap, *window), 1):
            pixels = np.arange(gradient.shape[axis]) * stride + at * gap - int(low)
            met = met.take(np.where((pixels >= 0) & (pixels < x.shape[axis]), pixels, -1), axis)
        np.add.at(totals[:, tap[0], tap[1]], parts, (met * gradient).reshape(len(parts), gradient.shape[3]))
    return totals


def depthwise_gradient_phase(body: Computation, it: DepthwiseGradient, target: Target) -> Phase:
    """A task is a part."""
    (images, height, width, channels), (_, rows, columns, _) = (x.shape for x in it.operands)
    (taps_down, taps_across), ((top, _), (left, _)) = fixed_shape(it.window.sizes), it.window.padding
    (stride_down, stride), (gap_down, gap) = it.window.strides, it.window.dilation
    span, register = even_piece(taps_across, _MAX_TOTALS), target.vector_bytes // it.dtype.itemsize
    lanes = register * min(1 << (_MAX_TOTALS // span).bit_length() - 1, 4)

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        out, zeros = Epilogue(body, it, buffers), k.stack_array(it.dtype, lanes)
        zeros.store(0, k.constant(0, it.dtype, lanes))

        def line_of_taps(part: Index, strip: Strip, tap_row: Index, first_tap: Index) -> None:
            totals = [k.Variable(k.constant(0, it.dtype, strip.lanes)) for _ in range(span)]
            x, gradient = (operand + strip.start.emit() for operand in out.operands)

            def add(pixel: k.Number, sources: Sequence[k.Pointer]) -> None:
                factors = gradient.load(pixel * channels, strip.lanes)
                for total, source in zip(totals, sources):
                    total.value = k.fma(source.load(0, strip.lanes), factors, total.value)

            first = (part * it.part).emit()
            last = k.minimum(first + it.part, images * rows * columns)
            first_line, last_line = (
                (symbol(at, images * rows * columns) // columns).emit() for at in (first, last - 1)
            )
            for line in counting(images * rows, first_line, last_line + 1):
                row, start = (line % rows * stride_down + tap_row * gap_down - top).emit(), (line * columns).emit()
                has_row = k.convert(row, U64) < height
                source = x + ((line // rows * height).emit() + row) * (width * channels)
                for pixel in k.loop(k.maximum(first, start), k.minimum(last, start + columns)):
                    column = (pixel - start) * stride + (first_tap * gap - left).emit()
                    sources = [source + column * channels + i * gap * channels for i in range(span)]
                    with k.when(has_row & (column >= 0) & (column + (span - 1) * gap < width), likely=True):
                        add(pixel, sources)
                    with k.otherwise():
                        exist = (has_row & (k.convert(column + i * gap, U64) < width) for i in range(span))
                        add(pixel, [k.select(exists, y, zeros) for exists, y in zip(exist, sources)])
            offset = ravel((part, tap_row, first_tap, strip.start), it.shape)
            out.finish(offset, channels, [total.value for total in totals])

        for part in counting(it.shape[0], begin, end):
            for strip in strips(channels, lanes):
                for tap_row in counting(taps_down):
                    for number in counting(ceil_divide(taps_across, span)):
                        # The last span may overlap the one before.
                        first_tap = symbol(k.minimum(number.emit() * span, taps_across - span), taps_across - span + 1)
                        line_of_taps(part, strip, tap_row, first_tap)

    cycles = hint(it.multiplications) / register + costs.fusion_cycles(body, target)
    return Phase(it.shape[0], cycles, emit, it.operands[1].size)
