"""Depthwise convolution in two dimensions: vectors along the channels, and a few pixels of a row at a time."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.backends.cpu.kernels import costs, epilogue
from tensorkiln.backends.cpu.kernels.epilogue import Epilogue
from tensorkiln.backends.cpu.kernels.kernel import Kernel, Phase
from tensorkiln.backends.cpu.kernels.loop_nest import vectors_along
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import ZERO, Index, counting, fixed, ravel, unravel
from tensorkiln.codegen.products import product_in
from tensorkiln.hlo import Computation, Instruction
from tensorkiln.hlo.opcodes import SUM_BLOCK
from tensorkiln.hlo.sizes import even_piece
from tensorkiln.support.target import Target

# The pixels that reach into the padding get code of their own, so wider padding must be made explicit.
MAX_SIDE_PADDING = 8


def lines_reached(convolution: Instruction) -> int:
    """From the first line of the input that a line of the result reads to the last."""
    return (convolution.operands[1].shape[0] - 1) * convolution.dilation[0] + 1


def depthwise_kernel(body: Computation, target: Target, *, is_ring: bool = False) -> Kernel:
    """A task is a line. A ring holds only `lines_reached` lines of the input, each at its number modulo that."""
    fusion = product_in(body)
    (it,) = fusion.body.results
    x, weights = it.operands
    (images, rows, columns, channels), (_, height, width, _) = it.shape, x.shape
    (taps_down, taps_across), ((top, _), (left, _)) = weights.shape[:2], it.padding
    (stride_down, stride), (gap_down, gap) = it.strides, it.dilation
    lanes = target.vector_bytes // it.dtype.itemsize

    sums_lines_apart = taps_down * taps_across > SUM_BLOCK

    most = max(min(target.vector_registers - taps_across - 2, 12), 4)
    span = even_piece(columns, most)  # pixels in a tile

    def is_interior(start: int) -> bool:
        last = (start + span - 1) * stride + (taps_across - 1) * gap - left
        return start * stride >= left and last < width and start + span <= columns

    interior = [start for start in range(0, columns, span) if is_interior(start)]
    border = [start for start in range(0, columns, span) if not is_interior(start)]

    def emit(buffers: Sequence[k.Pointer], begin: k.Operand, end: k.Operand) -> None:
        out, lines = Epilogue(body, buffers), k.thread_array(k.ADDRESS, taps_down)

        def tile(image: Index, row: Index, start: Index, count: int, channel: Index, lanes: int) -> None:
            totals = [k.Variable(k.constant(0, it.dtype, lanes)) for _ in range(count)]
            first_row, first_column = row * stride_down - top, start * stride - left
            filters = out.operands.address(weights, (ZERO, ZERO, ZERO, channel))
            first_tap = k.maximum(gap_down - 1 - first_row.emit(), 0) // gap_down
            last_tap = k.minimum((height + gap_down - 1 - first_row.emit()) // gap_down, taps_down)
            for tap in k.loop(first_tap, last_tap):
                sums = [k.Variable(k.constant(0, it.dtype, lanes)) for _ in totals] if sums_lines_apart else totals
                line = lines[tap].cast(x.dtype) + (first_column * channels + channel).emit()
                line_filters = filters + tap * taps_across * channels
                factors = [line_filters.load(i * channels, lanes) for i in range(taps_across)]
                # Each input pixel is loaded once, for all the outputs that it reaches.
                reached: dict[int, list[tuple[k.Variable, k.Number]]] = {}
                for pixel, total in enumerate(sums):
                    for i, factor in enumerate(factors):
                        reached.setdefault(pixel * stride + i * gap, []).append((total, factor))
                for column in sorted(reached):
                    if start.terms or 0 <= first_column.offset + column < width:
                        pixels = line.load(column * channels, lanes)
                        for total, factor in reached[column]:
                            total.value = k.fma(pixels, factor, total.value)
                if sums_lines_apart:
                    for total, line_total in zip(totals, sums):
                        total.value = total.value + line_total.value
            out.finish(ravel((image, row, start, channel), it.shape), channels, [total.value for total in totals])

        def tiles(image: Index, row: Index, start: Index, count: int) -> None:
            for first, vectors, vector_lanes in vectors_along(channels, lanes):
                for vector in counting(vectors):
                    tile(image, row, start, count, vector * vector_lanes + first, vector_lanes)

        for task in counting(images * rows, begin, end):
            image, row = unravel(task, (images, rows))
            origin = out.operands.address(x, (ZERO if is_ring else image, ZERO, ZERO, ZERO))
            for tap in k.loop(taps_down):
                line = (row * stride_down - top).emit() + tap * gap_down
                lines[tap] = origin + (line % lines_reached(it) if is_ring else line) * (width * channels)
            for number in counting(len(interior)):
                tiles(image, row, number * span + interior[0], span)
            for start in border:
                tiles(image, row, fixed(start), min(span, columns - start))

    products = it.size * taps_down * taps_across / lanes / costs.FMAS_PER_CYCLE
    return Kernel([Phase(images * rows, products + epilogue.cycles(body, target), emit)])
