"""3x3 convolutions by Winograd's minimal filtering, F(2x2, 3x3) and F(4x4, 3x3).

Tiles of the input and the filter are transformed, a batch of matrix products sums over the channels, and a last
transform gives a tile of the output: 2.25 or 4 times fewer multiplications. The transforms spread the rounding
error of a large input, or an infinity's NaNs, over the whole tile, also to outputs whose windows do not hold it. So a
tile that is not finite, or has too wide a range, is computed again, directly.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np

from tensorkiln import hlo
from tensorkiln.backends.cpu.kernels import costs, epilogue
from tensorkiln.backends.cpu.kernels.epilogue import Epilogue
from tensorkiln.backends.cpu.kernels.kernel import MAX_WINDOW_BYTES, Kernel, Phase
from tensorkiln.backends.cpu.kernels.loop_nest import vectors_along
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import ZERO, Index, counting, ravel, symbol, unravel
from tensorkiln.codegen.products import product_in
from tensorkiln.dtypes import F32, U64
from tensorkiln.hlo import Computation, Instruction, Opcode, Value
from tensorkiln.hlo.opcodes import SUM_BLOCK
from tensorkiln.hlo.sizes import ceil_divide, even_piece
from tensorkiln.support.target import Target

Matrix = list[list[float]]

# For each size of tile. Those of the larger one give half the error of 0, ±1 and ±2, and are exact in binary too.
_POINTS = {2: (0, 1, -1), 4: (0, 0.75, -0.75, 1.5, -1.5)}
# How far below a tile's products the outputs may lie: at one pixel in most channels, and along a line in any channel.
_MAX_PIXEL_RANGE, _MAX_LINE_RANGE = 64, 1024
_MIN_SMALL_CHANNELS = 6  # fewer would often be small by chance
_FEW_TERMS = 9  # a direct sum of so few is nearly exact, as where a filter only picks or shifts a channel
_MIN_CHANNELS = 24
_MIN_BLOCK_TILES, _MIN_BLOCKS = 18, 8
_MEMORY_BYTES_PER_CYCLE = 3.5  # for one core among others


class Transforms(NamedTuple):
    input: Matrix
    filter: Matrix
    output: Matrix


@cache
def transforms(size: int) -> Transforms:
    """Toom-Cook: evaluate at these points and at infinity, multiply, and interpolate."""
    points = [Fraction(point) for point in _POINTS[size]]

    def with_roots(roots: Sequence[Fraction]) -> list[float]:
        coefficients = [Fraction(1)]
        for root in roots:
            coefficients = [
                low - root * high for low, high in zip([Fraction(0), *coefficients], [*coefficients, Fraction(0)])
            ]
        return [*map(float, coefficients), 0.0][: size + 2]

    others = [[other for other in points if other != point] for point in points]
    scales = [math.prod(point - other for other in rest) for point, rest in zip(points, others)]
    return Transforms(
        [*map(with_roots, others), with_roots(points)],
        [*([float(point**n / scale) for n in range(3)] for point, scale in zip(points, scales)), [0, 0, 1]],
        [[*(float(point**n) for point in points), float(n == size - 1)] for n in range(size)],
    )


def _apply(matrix: Matrix, values: Sequence[Any], multiply_add: Callable[[Any, float, Any], Any]) -> list[Any]:
    results = []
    for row in matrix:
        (factor, first), *rest = sorted(((f, x) for f, x in zip(row, values) if f), key=lambda term: term[0] != 1)
        start = first if factor == 1 else first * factor
        results.append(reduce(lambda total, term: multiply_add(term[1], term[0], total), rest, start))
    return results


def _emit_term(x: k.Number, factor: float, total: k.Number) -> k.Number:
    return total + x if factor == 1 else total - x if factor == -1 else k.fma(x, factor, total)


def _build_term(x: Value, factor: float, total: Value) -> Value:
    return total + (x if factor == 1 else x * factor)


def _tile_counts(shape: hlo.Shape, size: int) -> hlo.Shape:
    return shape[0], ceil_divide(shape[1], size), ceil_divide(shape[2], size)


def tile_size(it: Instruction, target: Target) -> int | None:
    """The side of the output tile that makes this convolution fastest, or None if the direct way is."""
    *window, inputs, outputs = it.operands[1].shape
    is_plain = window == [3, 3] and max(*it.strides, *it.dilation, *it.input_dilation, it.groups) == 1
    if not is_plain or it.dtype != F32 or min(inputs, outputs) < _MIN_CHANNELS:
        return None
    lanes = target.vector_bytes // 4

    def cycles(size: int | None) -> float:
        rows, points = (math.prod(_tile_counts(it.shape, size)), (size + 2) ** 2) if size else (it.size // outputs, 9)
        products = rows * points * inputs * outputs / lanes / costs.FMAS_PER_CYCLE
        fetching = points * inputs * outputs * 4 / _MEMORY_BYTES_PER_CYCLE
        moving = rows * points * (inputs + outputs) * (4 / lanes + 8 / costs.BYTES_PER_CYCLE) if size else 0
        return max(products, fetching) + min(products, fetching) / 4 + moving

    return min((None, 2, 4), key=cycles)


def _block_tiles(tiles: int, tile_bytes: int, target: Target) -> int:
    """How many tiles go through all three steps together. Each such block reads the whole filter."""
    most = min(MAX_WINDOW_BYTES // tile_bytes, max(target.l2_bytes // 4 // tile_bytes, _MIN_BLOCK_TILES))
    is_cut = tiles * tile_bytes > 2 * target.l2_bytes and most >= _MIN_BLOCK_TILES and tiles >= _MIN_BLOCKS * most
    return even_piece(tiles, most) if is_cut else tiles


def transformed_filter(taps: Value, size: int) -> Value:
    """From [9, ...] to [points, ...]."""
    both_ways = hlo.constant(np.kron(transforms(size).filter, transforms(size).filter), F32)
    return hlo.reshape(hlo.dot(both_ways, hlo.reshape(taps, (9, taps.size // 9))), ((size + 2) ** 2, *taps.shape[1:]))


def term_counts(kernel: Value) -> Value:
    """Counts the weights of each output channel that are not zero."""
    used = hlo.reshape(hlo.convert(hlo.not_equal(kernel, 0), F32), (math.prod(kernel.shape[:3]), kernel.shape[3]))
    return hlo.dot(hlo.full((1, used.shape[0]), 1, F32), used)


def transformed_input(x: Value, it: Instruction, size: int, target: Target) -> Value:
    """What `input_kernel` computes: [blocks, points, tiles, channels]."""
    _, down, across = _tile_counts(it.shape, size)
    (top, _), (left, _) = it.padding
    high = (0, down * size + 2 - top - x.shape[1], across * size + 2 - left - x.shape[2], 0)
    # Not `hlo.pad`, which would leave out a pad of nothing: the kernel reads its geometry from this.
    x = Instruction(Opcode.PAD, [x, hlo.constant(0, x.dtype)], low=(0, top, left, 0), high=high, interior=(0,) * 4)

    def taps(x: Value, axis: int, count: int) -> list[Value]:
        slices = [hlo.slice_axis(x, axis, i, i + (count - 1) * size + 1, size) for i in range(size + 2)]
        return _apply(transforms(size).input, slices, _build_term)

    points = [point for line in taps(x, 1, down) for point in taps(line, 2, across)]
    tiles, channels = x.shape[0] * down * across, x.shape[3]
    block = _block_tiles(tiles, 4 * len(points) * (channels + it.shape[3]), target)
    whole = hlo.reshape(hlo.stack(points), (len(points), tiles, channels))
    whole = hlo.pad(whole, 0, (0, 0, 0), (0, -tiles % block, 0))
    return hlo.transpose(hlo.reshape(whole, (len(points), ceil_divide(tiles, block), block, channels)), (1, 0, 2, 3))


def _pixel_offset(row: k.Number, column: k.Number, x: Value) -> tuple[k.Number, k.Number]:
    """A pixel's offset in its image, and whether there is such a pixel."""
    _, height, width, channels = x.shape
    return (row * width + column) * channels, (k.convert(row, U64) < height) & (k.convert(column, U64) < width)


def input_kernel(body: Computation, target: Target) -> Kernel:
    fusion = product_in(body)
    (x,), (blocks, _, block, channels) = fusion.body.parameters, fusion.shape
    (padded,) = fusion.body.users[x]
    points, lanes = math.isqrt(fusion.shape[1]), target.vector_bytes // 4
    size, (_, top, left, _) = points - 2, padded.low
    tiles = (x.shape[0], *((n - 2) // size for n in padded.shape[1:3]))
    matrix, count = transforms(size).input, math.prod(tiles)

    def emit(buffers: Sequence[k.Pointer], begin: k.Operand, end: k.Operand) -> None:
        out = Epilogue(body, buffers)
        zeros, pixels = k.thread_array(F32, channels), k.stack_array(k.ADDRESS, points * points)
        half_done = k.stack_array(F32, points * points * lanes)
        k.zero_bytes(zeros, 4 * channels)
        for task in counting(blocks * block, begin, end):
            # The last block is filled up with its last tile.
            image, down, across = unravel(symbol(k.minimum(task.emit(), count - 1), count), tiles)
            origin = out.operands.address(x, (image, ZERO, ZERO, ZERO))
            for i in k.loop(points):
                for j in range(points):
                    offset, is_inside = _pixel_offset(
                        (down * size - top).emit() + i, (across * size + j - left).emit(), x
                    )
                    pixels[i * points + j] = k.select(is_inside, origin + offset, zeros)
            for start, vectors, width in vectors_along(channels, lanes):
                for vector in counting(vectors):
                    channel = vector * width + start
                    for j in range(points):
                        column = [pixels[n * points + j].cast(F32).load(channel.emit(), width) for n in range(points)]
                        for n, value in enumerate(_apply(matrix, column, _emit_term)):
                            half_done.store((n * points + j) * lanes, value)
                    for row in counting(points):
                        line = [half_done.load((row.emit() * points + j) * lanes, width) for j in range(points)]
                        first = ravel((task // block, row * points, task % block, channel), fusion.shape)
                        out.finish(first, block * channels, _apply(matrix, line, _emit_term))

    return Kernel([Phase(blocks * block, 4 * fusion.size / lanes + epilogue.cycles(body, target), emit)])


def _directly(
    out: Epilogue, it: Instruction, image: Index, top: k.Number, left: k.Number, channel: Index, size: int, lanes: int
) -> list[k.Number]:
    """Convolves two lines of `size` pixels, which gives the FMAs enough independent totals."""
    x, kernel = it.operands
    ((above, _), (before, _)), depth = it.padding, x.shape[3]
    origin, zeros = out.operands.address(x, (image, ZERO, ZERO, ZERO)), k.thread_array(F32, depth)
    k.zero_bytes(zeros, 4 * depth)
    totals = [k.Variable(k.constant(0, F32, lanes)) for _ in range(2 * size)]
    for tap in counting(9):
        i, j = unravel(tap, (3, 3))
        pixels = []
        for row, column in np.ndindex(2, size):
            offset, is_inside = _pixel_offset(top + (i + row - above).emit(), left + (j + column - before).emit(), x)
            pixels.append(k.select(is_inside, origin + offset, zeros))
        for first in k.loop(0, depth, SUM_BLOCK):
            sums = [k.Variable(k.constant(0, F32, lanes)) for _ in totals]
            for step in counting(depth, first, k.minimum(first + SUM_BLOCK, depth)):
                weights = out.operands.address(kernel, (i, j, step, channel)).load(0, lanes)
                for pixel, total in zip(pixels, sums):
                    total.value = k.fma(pixel[step.emit()], weights, total.value)
            for total, block in zip(totals, sums):
                total.value = total.value + block.value
    return [total.value for total in totals]


def _is_too_wide(
    outputs: Sequence[Sequence[k.Number]], products: Sequence[k.Number], rows: k.Number, columns: k.Number
) -> k.Number:
    """Tells whether some outputs are so far below the tile's products that they may be mostly rounding error.

    Any one output may be small because its terms cancel. An outlier shows as a pixel that is small in most channels,
    or, if it reaches only a few channels, as a whole line that is small in one of them. The image has only the first
    `rows` and `columns` of the tile.
    """
    largest = reduce(k.maximum, map(k.absolute, products))
    sizes = [[k.absolute(x) for x in line] for line in outputs]
    for_pixels, for_lines = largest * (1 / _MAX_PIXEL_RANGE), largest * (1 / _MAX_LINE_RANGE)
    most = min(max(largest.lanes // 2, _MIN_SMALL_CHANNELS), largest.lanes)
    found = [
        (k.popcount(k.lane_bits(x < for_pixels)) >= most) & (rows > i) & (columns > j)
        for i, line in enumerate(sizes)
        for j, x in enumerate(line)
    ]
    for lines, count in ((sizes, rows), (zip(*sizes), columns)):
        found += [k.any_lane(reduce(k.maximum, line) < for_lines) & (count > i) for i, line in enumerate(lines)]
    return reduce(operator.or_, found)


def output_kernel(body: Computation, target: Target) -> Kernel:
    """The kernel of a fusion that says it is the convolution, and also has the products and the `term_counts`."""
    fusion = product_in(body)
    (it,), (products, counts) = fusion.body.results, fusion.body.parameters[2:]
    blocks, _, block, _ = products.shape
    points, lanes = math.isqrt(products.shape[1]), target.vector_bytes // 4
    size, (_, height, width, channels) = points - 2, it.shape
    tiles, matrix = _tile_counts(it.shape, size), transforms(size).output

    def emit(buffers: Sequence[k.Pointer], begin: k.Operand, end: k.Operand) -> None:
        out = Epilogue(body, buffers)
        half_done, done = k.stack_array(F32, size * points * lanes), k.stack_array(F32, size * size * lanes)

        def tile(task: Index, channel: Index, count: int) -> None:
            """Finishes the last `count` lanes of the vector at `channel`."""
            image, down, across = unravel(task, tiles)
            source = out.operands.address(products, (task // block, ZERO, task % block, channel))

            def product(i: k.Operand, j: k.Operand) -> k.Number:
                return source.load((i * points + j) * (block * channels), lanes)

            for j in k.loop(points):
                for n, value in enumerate(_apply(matrix, [product(i, j) for i in range(points)], _emit_term)):
                    half_done.store((n * points + j) * lanes, value)
            outputs = [
                _apply(matrix, [half_done.load((i * points + j) * lanes, lanes) for j in range(points)], _emit_term)
                for i in range(size)
            ]
            for n, value in enumerate(itertools.chain(*outputs)):
                done.store(n * lanes, value)
            top, left = (down * size).emit(), (across * size).emit()
            rows, columns = (
                whole - start if whole % size else k.constant(size) for whole, start in ((height, top), (width, left))
            )
            # Each input pixel times each tap reaches one of these products.
            samples = [product(i, j) for i, j in itertools.product((0, 1, points - 1), repeat=2)]
            is_finite = ~k.any_lane((reduce(operator.add, itertools.chain(*outputs)) * 0).ne(0))
            terms = out.operands.address(counts, (ZERO, channel)).load(0, lanes)
            is_sparse = k.any_lane((terms > 0) & (terms <= _FEW_TERMS))
            with k.when(~is_finite | is_sparse | _is_too_wide(outputs, samples, rows, columns), likely=False):
                for i in k.loop(0, size, 2):
                    for n, value in enumerate(_directly(out, it, image, top + i, left, channel, size, lanes)):
                        done.store((i * size + n) * lanes, value)
            for row in counting(height, top, k.minimum(top + size, height)):
                for pixel in counting(width, left, k.minimum(left + size, width)):
                    place = ((row.emit() - top) * size + pixel.emit() - left + 1) * lanes - count
                    first = ravel((image, row, pixel, channel + (lanes - count)), it.shape)
                    out.finish(first, 0, [done.load(place, count)])

        for task in counting(math.prod(tiles), begin, k.minimum(end, math.prod(tiles))):
            # The last vector overlaps the one before, since the test of the range needs all its lanes.
            for start, vectors, count in vectors_along(channels, lanes):
                for vector in counting(vectors):
                    tile(task, vector * count + (start + count - lanes), count)

    return Kernel([Phase(blocks * block, 4 * products.size / lanes + epilogue.cycles(body, target), emit)])
