"""Depthwise convolution in two dimensions: vectors along the channels, and a few pixels of a row at a time."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext

from tensorkiln.backends.cpu.kernels import costs
from tensorkiln.backends.cpu.kernels.epilogue import Epilogue
from tensorkiln.backends.cpu.kernels.kernel import Phase
from tensorkiln.backends.cpu.kernels.vectors import Strip, strips
from tensorkiln.codegen import indexing
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.elements import Condition
from tensorkiln.codegen.indexing import Bound, Index, counting, fixed, unravel
from tensorkiln.dtypes import U64
from tensorkiln.hlo import Computation
from tensorkiln.hlo.contractions import Contraction
from tensorkiln.hlo.primitives import SUM_BLOCK, Window
from tensorkiln.hlo.sizes import Dim, even_piece, fixed_shape, hint, is_fixed
from tensorkiln.support.target import Target

# The pixels that reach into the padding get code of their own, so wider padding must be made explicit.
MAX_SIDE_PADDING = 8


def lines_reached(window: Window) -> int:
    """Counts from the first line of the input that a line of the result reads to the last."""
    return (int(window.sizes[0]) - 1) * window.dilation[0] + 1


def depthwise_phase(body: Computation, it: Contraction, target: Target, *, is_ring: bool = False) -> Phase:
    """A task is a line. A ring holds only `lines_reached` lines of the input, each at its number modulo that."""
    window = it.window
    assert window
    (images, rows, columns, channels), (_, height, width, _) = it.shape, it.left.shape
    (taps_down, taps_across), ((top, _), (left, _)) = fixed_shape(window.sizes), window.padding
    (stride_down, stride), (gap_down, gap) = window.strides, window.dilation
    lanes = target.vector_bytes // it.dtype.itemsize
    sums_lines_apart = taps_down * taps_across > SUM_BLOCK
    most = max(min(target.vector_registers - taps_across - 2, 12), 4)
    span = even_piece(columns, most) if isinstance(columns, int) else most  # pixels in a tile
    reach = (span - 1) * stride + (taps_across - 1) * gap

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        out, lines = Epilogue(body, it, buffers), k.thread_array(k.ADDRESS, taps_down)
        image_start, weights = out.operands

        def tile(offset: Index, row: Index, start: Index, count: int, strip: Strip, is_interior: bool) -> None:
            totals = [k.Variable(k.constant(0, it.dtype, strip.lanes)) for _ in range(count)]
            first_row, first_column = row * stride_down - top, start * stride - left
            first_tap = k.maximum(gap_down - 1 - first_row.emit(), 0) // gap_down
            last_tap = k.minimum((height + gap_down - 1 - first_row.emit()) // gap_down, taps_down)
            for tap in k.loop(first_tap, last_tap):
                sums = (
                    [k.Variable(k.constant(0, it.dtype, strip.lanes)) for _ in totals] if sums_lines_apart else totals
                )
                line = lines.address(tap, it.dtype) + (first_column * channels + strip.start).emit()
                line_filters = weights + (tap * taps_across * channels + strip.start.emit())
                factors = [line_filters.load(i * channels, strip.lanes) for i in range(taps_across)]
                # Each input pixel is loaded once, for all the outputs that it reaches.
                reached: dict[int, list[tuple[k.NumberVariable, k.Number]]] = {}
                for pixel, total in enumerate(sums):
                    for i, factor in enumerate(factors):
                        reached.setdefault(pixel * stride + i * gap, []).append((total, factor))
                for column in sorted(reached):
                    exists = is_interior or _is_within(first_column + column, width)
                    if exists is not False:
                        with nullcontext() if exists is True else k.when(exists):
                            pixels = line.load(column * channels, strip.lanes)
                            for total, factor in reached[column]:
                                total.value = k.fma(pixels, factor, total.value)
                            # Or LLVM loads the whole line first, and spills it.
                            k.keep_order(*(total.value for total, _ in reached[column]))
                if sums_lines_apart:
                    for total, line_total in zip(totals, sums):
                        total.value = total.value + line_total.value
            existing = None if is_interior or not start.terms else k.minimum(columns - start.emit(), count)
            out.finish(offset + start * channels + strip.start, channels, [x.value for x in totals], count=existing)

        def tiles(offset: Index, row: Index, start: Index, count: int, is_interior: bool) -> None:
            for strip in strips(channels, lanes):
                tile(offset, row, start, count, strip, is_interior)

        for task in counting(images * rows, begin, end):
            image, row = unravel(task, (images, rows))
            origin = image_start if is_ring else image_start + (image * (height * width * channels)).emit()
            for tap in k.loop(taps_down):
                line = (row * stride_down - top).emit() + tap * gap_down
                lines[tap] = origin + (line % lines_reached(window) if is_ring else line) * (width * channels)
            offset = task * (columns * channels)
            if isinstance(columns, int) and isinstance(left, int) and isinstance(width, int):
                starts = range(0, columns, span)
                interior = [x for x in starts if 0 <= x * stride - left < width - reach and x + span <= columns]
                for number in counting(len(interior)):
                    tiles(offset, row, number * span + interior[0], span, True)
                for start in sorted(set(starts).difference(interior)):
                    tiles(offset, row, fixed(start), min(span, columns - start), False)
                continue
            for at in k.loop(0, columns, span):
                first = at * stride - left
                with k.when((first >= 0) & (first + reach < width) & (at + span <= columns)):
                    tiles(offset, row, indexing.vector_start(at, columns, span), span, True)
                with k.otherwise():
                    tiles(offset, row, indexing.vector_start(at, columns, span), span, False)

    products = hint(it.multiplications) / lanes / costs.FMAS_PER_CYCLE
    return Phase(images * rows, products + costs.fusion_cycles(body, target), emit, it.size)


def _is_within(column: Index, width: Dim) -> Condition:
    if not column.terms and is_fixed(column.offset, width):
        return 0 <= column.offset < width
    return k.convert(column.emit(), U64) < width
