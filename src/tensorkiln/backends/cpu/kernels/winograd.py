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
from collections.abc import Sequence
from fractions import Fraction
from functools import cache, reduce
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tensorkiln import hlo
from tensorkiln.backends.cpu.kernels import costs
from tensorkiln.backends.cpu.kernels.epilogue import Epilogue
from tensorkiln.backends.cpu.kernels.kernel import MAX_WINDOW_BYTES, Phase
from tensorkiln.backends.cpu.kernels.vectors import strips
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import ZERO, Bound, Index, counting, ravel, symbol, unravel
from tensorkiln.dtypes import F32, U64, Array
from tensorkiln.hlo import Computation, Value
from tensorkiln.hlo.contractions import Product
from tensorkiln.hlo.evaluator.contractions import convolve
from tensorkiln.hlo.evaluator.interpreter import rule
from tensorkiln.hlo.evaluator.movement import padded
from tensorkiln.hlo.primitives import SUM_BLOCK, Convolution, Window
from tensorkiln.hlo.sizes import (
    Dim,
    are_fixed,
    ceil_divide,
    even_piece,
    fixed_factor,
    fixed_shape,
    hint,
    is_fixed,
    product,
)
from tensorkiln.hlo.types import Shape, TensorType, Type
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


def _apply(matrix: Matrix, values: Sequence[k.Number]) -> list[k.Number]:
    results = []
    for row in matrix:
        (factor, total), *rest = sorted(((f, x) for f, x in zip(row, values) if f), key=lambda term: term[0] != 1)
        total = total if factor == 1 else total * factor
        for factor, x in rest:
            total = total + x if factor == 1 else total - x if factor == -1 else k.fma(x, factor, total)
        results.append(total)
    return results


def _tile_counts(shape: Shape, size: int) -> Shape:
    return shape[0], ceil_divide(shape[1], size), ceil_divide(shape[2], size)


class WinogradInput(Product):
    """(x) -> [blocks, points, tiles, channels]. The last block is filled up with the last tile."""

    window: Window
    tile: int  # the side of an output tile
    block: Dim

    @property
    def tiles(self) -> Shape:
        x = self.operands[0]
        return _tile_counts((x.shape[0], *self.window.positions(x.shape[1:3])), self.tile)

    def infer(self) -> Type:
        blocks = ceil_divide(product(self.tiles), self.block or 1)
        return TensorType(F32, (blocks, (self.tile + 2) ** 2, self.block, self.operands[0].shape[3]))


class WinogradOutput(Product):
    """(x, filter, products, term counts) -> the convolution of the first two, as a rule made from the products."""

    window: Window
    tile: int
    block: Dim

    def infer(self) -> Type:
        x, kernel, *_ = self.operands
        return TensorType(F32, (x.shape[0], *self.window.positions(x.shape[1:3]), kernel.shape[3]))


@rule(WinogradInput)
def _evaluate_input(it: WinogradInput, x: Array) -> Array:
    (_, down, across), ((top, _), (left, _)), size = fixed_shape(it.tiles), it.window.padding, it.tile
    high = (0, down * size + 2 - top - x.shape[1], across * size + 2 - left - x.shape[2], 0)
    patches = sliding_window_view(padded(x, 0, (0, top, left, 0), high, (0,) * 4), (size + 2, size + 2), (1, 2))
    matrix, (blocks, points, block, channels) = np.array(transforms(size).input, F32), fixed_shape(it.shape)
    tiles = (matrix @ patches[:, ::size, ::size] @ matrix.T).reshape(-1, channels, points)
    filled = tiles[np.minimum(np.arange(blocks * block), len(tiles) - 1)]
    return np.asarray(filled.reshape(blocks, block, channels, points).transpose(0, 3, 1, 2))


@rule(WinogradOutput)
def _evaluate_output(it: WinogradOutput, x: Array, kernel: Array, products: Array, counts: Array) -> Array:
    return convolve(x, kernel.reshape(1, -1, kernel.shape[3]), it.window, it.shape)


def tile_size(it: Convolution, target: Target) -> int | None:
    """Chooses the side of the output tile that makes this convolution fastest, or None if the direct way is."""
    shape = it.operands[1].shape
    if not are_fixed(shape) or shape[:-2] != (3, 3) or it.dtype != F32 or min(shape[-2:]) < _MIN_CHANNELS:
        return None
    if max(*it.strides, *it.dilation, *it.input_dilation, it.groups) > 1:
        return None
    (inputs, outputs), lanes = shape[-2:], target.vector_bytes // 4

    def cycles(size: int | None) -> float:
        rows, points = (product(_tile_counts(it.shape, size)), (size + 2) ** 2) if size else (product(it.shape[:3]), 9)
        products = hint(rows) * points * inputs * outputs / lanes / costs.FMAS_PER_CYCLE
        fetching = points * inputs * outputs * 4 / _MEMORY_BYTES_PER_CYCLE
        moving = hint(rows) * points * (inputs + outputs) * (4 / lanes + 8 / costs.BYTES_PER_CYCLE) if size else 0
        return max(products, fetching) + min(products, fetching) / 4 + moving

    return min((None, 2, 4), key=cycles)


def block_tiles(it: Convolution, size: int, target: Target) -> Dim:
    """Chooses how many tiles go through all three steps together. Each such block reads the whole filter."""
    tiles = product(_tile_counts(it.shape, size))
    tile_bytes, unit = 4 * (size + 2) ** 2 * hint(sum(it.operands[1].shape[2:])), fixed_factor(tiles)
    most = min(MAX_WINDOW_BYTES // tile_bytes, max(target.l2_bytes // 4 // tile_bytes, _MIN_BLOCK_TILES))
    least_blocks = _MIN_BLOCKS if is_fixed(*it.shape[1:]) else 2  # An image may be much larger than its hint.
    if most < _MIN_BLOCK_TILES or hint(tiles) < max(least_blocks * most, 2 * target.l2_bytes // tile_bytes):
        return tiles
    return even_piece(unit, most) if unit >= most else most - most % 6


def transformed_filter(taps: Value, size: int) -> Value:
    """From [9, ...] to [points, ...]."""
    both_ways = hlo.constant(np.kron(transforms(size).filter, transforms(size).filter), F32)
    return hlo.reshape(hlo.dot(both_ways, hlo.reshape(taps, (9, taps.size // 9))), ((size + 2) ** 2, *taps.shape[1:]))


def term_counts(kernel: Value) -> Value:
    """Counts the weights of each output channel that are not zero."""
    used = hlo.reshape(hlo.convert(hlo.not_equal(kernel, 0), F32), (math.prod(kernel.shape[:3]), kernel.shape[3]))
    return hlo.dot(hlo.full((1, used.shape[0]), 1, F32), used)


def _pixel_offset(row: k.Number, column: k.Number, x: Value) -> tuple[k.Number, k.Number]:
    """A pixel's offset in its image, and whether there is such a pixel."""
    _, height, width, channels = x.shape
    return (row * width + column) * channels, (k.convert(row, U64) < height) & (k.convert(column, U64) < width)


def input_phase(body: Computation, it: WinogradInput, target: Target) -> Phase:
    (x,), (blocks, _, block, channels), ((top, _), (left, _)) = it.operands, it.shape, it.window.padding
    size, points, lanes = it.tile, it.tile + 2, target.vector_bytes // 4
    matrix, count = transforms(size).input, product(it.tiles)

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        out = Epilogue(body, it, buffers)
        zeros, pixels = k.thread_array(F32, channels), k.stack_array(k.ADDRESS, points * points)
        half_done = k.stack_array(F32, points * points * lanes)
        k.zero_bytes(zeros, 4 * channels)
        for task in counting(blocks * block, begin, end):
            image, down, across = unravel(symbol(k.minimum(task.emit(), count - 1), count), it.tiles)
            origin = out.operands[0] + (image * product(x.shape[1:])).emit()
            for i in k.loop(points):
                for j in range(points):
                    offset, is_inside = _pixel_offset(
                        (down * size - top).emit() + i, (across * size + j - left).emit(), x
                    )
                    pixels[i * points + j] = k.select(is_inside, origin + offset, zeros)
            for channel, width, _ in strips(channels, lanes):
                for j in range(points):
                    column = [pixels.address(n * points + j, F32).load(channel.emit(), width) for n in range(points)]
                    for n, value in enumerate(_apply(matrix, column)):
                        half_done.store((n * points + j) * lanes, value)
                for row in counting(points):
                    line = [half_done.load((row.emit() * points + j) * lanes, width) for j in range(points)]
                    first = ravel((task // block, row * points, task % block, channel), it.shape)
                    out.finish(first, block * channels, _apply(matrix, line))

    return Phase(blocks * block, 4 * hint(it.size) / lanes + costs.fusion_cycles(body, target), emit, it.size)


def _directly(
    out: Epilogue, it: WinogradOutput, image: Index, top: k.Number, left: k.Number, channel: Index, lanes: int
) -> list[k.Number]:
    """Convolves two lines of a tile, which gives the FMAs enough independent totals."""
    x, kernel, *_ = it.operands
    ((above, _), (before, _)), depth = it.window.padding, x.shape[3]
    origin, zeros = out.operands[0] + (image * product(x.shape[1:])).emit(), k.thread_array(F32, depth)
    k.zero_bytes(zeros, 4 * depth)
    totals = [k.Variable(k.constant(0, F32, lanes)) for _ in range(2 * it.tile)]
    for tap in counting(9):
        i, j = unravel(tap, (3, 3))
        pixels = []
        for row, column in np.ndindex(2, it.tile):
            offset, is_inside = _pixel_offset(top + (i + row - above).emit(), left + (j + column - before).emit(), x)
            pixels.append(k.select(is_inside, origin + offset, zeros))
        for first in k.loop(0, depth, SUM_BLOCK):
            sums = [k.Variable(k.constant(0, F32, lanes)) for _ in totals]
            for step in counting(depth, first, k.minimum(first + SUM_BLOCK, depth)):
                weights = out.operands[1].load(ravel((i, j, step, channel), kernel.shape).emit(), lanes)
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


def output_phase(body: Computation, it: WinogradOutput, target: Target) -> Phase:
    size, points, block, lanes = it.tile, it.tile + 2, it.block, target.vector_bytes // 4
    (_, height, width, _), channels = it.shape, int(it.shape[3])
    tiles, matrix = _tile_counts(it.shape, size), transforms(size).output
    products: Shape = ceil_divide(product(tiles), block), points * points, block, channels

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        out = Epilogue(body, it, buffers)
        half_done, done = k.stack_array(F32, size * points * lanes), k.stack_array(F32, size * size * lanes)

        def tile(task: Index, channel: Index, count: int) -> None:
            """Finishes the last `count` lanes of the vector at `channel`."""
            image, down, across = unravel(task, tiles)
            source = out.operands[2] + ravel((task // block, ZERO, task % block, channel), products).emit()

            def point(i: Bound, j: Bound) -> k.Number:
                return source.load((i * points + j) * (block * channels), lanes)

            for j in k.loop(points):
                for n, value in enumerate(_apply(matrix, [point(i, j) for i in range(points)])):
                    half_done.store((n * points + j) * lanes, value)
            outputs = [
                _apply(matrix, [half_done.load((i * points + j) * lanes, lanes) for j in range(points)])
                for i in range(size)
            ]
            for n, value in enumerate(itertools.chain(*outputs)):
                done.store(n * lanes, value)
            top, left = (down * size).emit(), (across * size).emit()
            rows, columns = (
                whole - start if whole % size else k.constant(size) for whole, start in ((height, top), (width, left))
            )
            # Each input pixel times each tap reaches one of these products.
            samples = [point(i, j) for i, j in itertools.product((0, 1, points - 1), repeat=2)]
            is_finite = ~k.any_lane((reduce(operator.add, itertools.chain(*outputs)) * 0).ne(0))
            terms = out.operands[3].load(channel.emit(), lanes)
            is_sparse = k.any_lane((terms > 0) & (terms <= _FEW_TERMS))
            with k.when(~is_finite | is_sparse | _is_too_wide(outputs, samples, rows, columns), likely=False):
                for i in k.loop(0, size, 2):
                    for n, value in enumerate(_directly(out, it, image, top + i, left, channel, lanes)):
                        done.store((i * size + n) * lanes, value)
            for row in counting(height, top, k.minimum(top + size, height)):
                for pixel in counting(width, left, k.minimum(left + size, width)):
                    place = ((row.emit() - top) * size + pixel.emit() - left + 1) * lanes - count
                    first = ravel((image, row, pixel, channel + (lanes - count)), it.shape)
                    out.finish_vector(first, done.load(place, count))

        for task in counting(product(tiles), begin, k.minimum(end, product(tiles))):
            # The last vector overlaps the one before, since the test of the range needs all its lanes.
            for start, count, _ in strips(channels, lanes):
                tile(task, start + (count - lanes), count)

    return Phase(
        products[0] * block, 4 * hint(product(products)) / lanes + costs.fusion_cycles(body, target), emit, it.size
    )
