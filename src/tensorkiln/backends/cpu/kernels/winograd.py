"""Convolutions by Winograd's minimal filtering, F(2, 3) or F(4, 3) along each axis that has several taps.

Tiles of the input and the filter are transformed, a batch of matrix products sums over the channels, and a last
transform gives a tile of the output: up to 4 times fewer multiplications. The transforms spread the rounding
error of a large input, or an infinity's NaNs, over the whole tile, also to outputs whose windows do not hold it. So a
tile that is not finite, or has too wide a range, is computed again, directly.

A long or strided filter is cut into groups of three taps that lie one stride apart. Each group is a filter of stride 1
for a part of the input, and counts as further input channels.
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

from tensorkiln import hlo
from tensorkiln.backends.cpu.kernels import costs
from tensorkiln.backends.cpu.kernels.epilogue import Epilogue
from tensorkiln.backends.cpu.kernels.kernel import MAX_WINDOW_BYTES, Phase
from tensorkiln.backends.cpu.kernels.vectors import strips
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import ZERO, Bound, Index, counting, ravel, symbol, unravel
from tensorkiln.dtypes import F32, I32, I64, U64, Array
from tensorkiln.hlo import Computation, Value
from tensorkiln.hlo.contractions import Product
from tensorkiln.hlo.evaluator.contractions import convolve
from tensorkiln.hlo.evaluator.interpreter import rule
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
_MIN_CHANNELS = 16
_MAX_TAPS = 256
_LINE_SURCHARGE = 1.1  # since the tiles of a line are more often computed again
_MIN_BLOCK_TILES, _MIN_BLOCKS = 18, 8
_CYCLES_TO_TRANSFORM = 3  # for each element of a transformed filter, where that changes from call to call
_CYCLES_TO_COPY = 1
_MEMORY_BYTES_PER_CYCLE = 3.5  # for one core among others


class Transforms(NamedTuple):
    input: Matrix
    filter: Matrix
    output: Matrix


@cache
def transforms(size: int) -> Transforms:
    """Toom-Cook: evaluate at these points and at infinity, multiply, and interpolate."""
    if size == 1:
        return Transforms([[1]], [[1]], [[1]])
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


def _weighted_sum(factors: Sequence[float], values: Sequence[k.Number]) -> k.Number:
    (factor, total), *rest = sorted(((f, x) for f, x in zip(factors, values) if f), key=lambda term: term[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, x in rest:
        total = total + x if factor == 1 else total - x if factor == -1 else k.fma(x, factor, total)
    return total


def _to_points(size: int, pixels: Sequence[k.Number]) -> list[k.Number]:
    """Applies the input's transform. The rows for two opposite points differ only in the signs of their odd terms."""
    if size == 1:
        return list(pixels)
    first, *paired, last = transforms(size).input
    results = [_weighted_sum(first, pixels)]
    for row in paired[::2]:
        scale = row[size - 1]
        halves = _weighted_sum(row[::2], pixels[::2]), _weighted_sum([f / scale for f in row[1::2]], pixels[1::2])
        results += [_weighted_sum((1, sign * scale), halves) for sign in (1, -1)]
    return [*results, _weighted_sum(last, pixels)]


def _from_points(size: int, points: Sequence[k.Number]) -> list[k.Number]:
    """Applies the output's transform, whose rows take two opposite points as their sum or as their difference."""
    if size == 1:
        return list(points)
    first, *paired, last = points
    joined = [[first, *map(join, paired[::2], paired[1::2]), last] for join in (operator.add, operator.sub)]
    return [_weighted_sum([row[0], *row[1::2]], joined[n % 2]) for n, row in enumerate(transforms(size).output)]


class _Axis(NamedTuple):
    """How the tiles lie along the height or the width."""

    tile: int  # outputs in a tile
    taps: int
    stride: int
    before: Dim  # the padding

    @property
    def points(self) -> int:
        return len(transforms(self.tile).input)

    @property
    def groups(self) -> list[int]:
        """Lists the first tap of each."""
        return [tap for tap in range(self.taps) if tap // self.stride % 3 == 0]

    @property
    def grouped_taps(self) -> Array:
        """Gives a column of taps for each group. Those past the filter's end stand for zeros."""
        return np.add.outer(np.arange(min(self.points, 3)) * self.stride, self.groups)


def _axes(window: Window, size: int) -> tuple[_Axis, _Axis]:
    down, across = (
        _Axis(size if taps > 1 else 1, taps, stride, before)
        for taps, stride, (before, _) in zip(fixed_shape(window.sizes), window.strides, window.padding)
    )
    return down, across


def is_line(window: Window) -> bool:
    return 1 in window.sizes


def _tile_counts(shape: Shape, axes: Sequence[_Axis]) -> Shape:
    return shape[0], *(ceil_divide(size, axis.tile) for size, axis in zip(shape[1:], axes))


def _points(axes: Sequence[_Axis]) -> int:
    return math.prod(axis.points for axis in axes)


def _groups(axes: Sequence[_Axis]) -> int:
    return math.prod(len(axis.groups) for axis in axes)


class WinogradInput(Product):
    """(x) -> [blocks, tiles, points, groups * channels]. The last block is filled up with the last tile."""

    window: Window
    tile: int  # the side of an output tile
    block: Dim

    @property
    def tiles(self) -> Shape:
        x = self.operands[0]
        return _tile_counts((x.shape[0], *self.window.positions(x.shape[1:3])), _axes(self.window, self.tile))

    def infer(self) -> Type:
        blocks, axes = ceil_divide(product(self.tiles), self.block or 1), _axes(self.window, self.tile)
        return TensorType(F32, (blocks, self.block, _points(axes), _groups(axes) * self.operands[0].shape[3]))


class WinogradOutput(Product):
    """(x, filter, products, term counts) -> the convolution of the first two, as a rule made from the products.

    For a window that is a line, the filter's output channels come first.
    """

    window: Window
    tile: int
    block: Dim

    def infer(self) -> Type:
        x, _, products, _ = self.operands
        return TensorType(F32, (x.shape[0], *self.window.positions(x.shape[1:3]), products.shape[3]))


@rule(WinogradInput)
def _evaluate_input(it: WinogradInput, x: Array) -> Array:
    x = np.pad(x, [(0, 0), (0, 1), (0, 1), (0, 0)])  # The index -1 now reads padding.
    for place, (axis, count) in reversed([*enumerate(zip(_axes(it.window, it.tile), fixed_shape(it.tiles)[1:]), 1)]):
        steps = np.add.outer(np.arange(count) * axis.tile, np.arange(axis.points))
        pixels = np.add.outer(steps * axis.stride - int(axis.before), axis.groups)
        patches = x.take(np.where((pixels >= 0) & (pixels < x.shape[place]), pixels, -1), place)
        matrix = np.array(transforms(axis.tile).input, F32)
        x = np.moveaxis(np.tensordot(matrix, patches, (1, place + 1)), 0, place + 1)
    blocks, block, points, depth = fixed_shape(it.shape)
    # Each of the two axes has become three: the tile, the point and the group.
    tiles = x.transpose(0, 1, 4, 2, 5, 3, 6, 7).reshape(-1, points, depth)
    filled = tiles[np.minimum(np.arange(blocks * block), len(tiles) - 1)]
    return np.asarray(filled.reshape(blocks, block, points, depth))


@rule(WinogradOutput)
def _evaluate_output(it: WinogradOutput, x: Array, kernel: Array, products: Array, counts: Array) -> Array:
    kernel = np.moveaxis(kernel, 0, 3) if is_line(it.window) else kernel
    return convolve(x, kernel.reshape(1, -1, kernel.shape[3]), it.window, it.shape)


def tile_size(
    it: Convolution, target: Target, is_invariant: bool = True, original: Convolution | None = None
) -> int | None:
    """Chooses the side of the output tile that makes this convolution fastest, or None if the direct way is.

    If `it` restates an `original`, at the cost of copies, the direct way is that one's.
    """
    original = original or it
    shape = it.operands[1].shape
    if not are_fixed(shape) or len(shape) != 4 or it.dtype != F32 or min(shape[-2:]) < _MIN_CHANNELS:
        return None
    (height, width, inputs, outputs), lanes = shape, target.vector_bytes // 4
    if not (1 < height * width <= _MAX_TAPS if is_line(it.window) else (height, width, *it.strides) == (3, 3, 1, 1)):
        return None
    if max(*it.dilation, *it.input_dilation, it.groups) > 1:
        return None

    def cycles(size: int | None) -> float:
        rows, points, depth = product(original.shape[:-1]), height * width, inputs
        if size:
            axes = _axes(it.window, size)
            rows, points, depth = product(_tile_counts(it.shape, axes)), _points(axes), _groups(axes) * inputs
        products = hint(rows) * points * depth * outputs / lanes / costs.FMAS_PER_CYCLE
        products *= _LINE_SURCHARGE if size and is_line(it.window) else 1
        fetching = points * depth * outputs * 4 / _MEMORY_BYTES_PER_CYCLE
        moving = hint(rows) * points * (depth + outputs) * (4 / lanes + 8 / costs.BYTES_PER_CYCLE) if size else 0
        moving += points * depth * outputs * _CYCLES_TO_TRANSFORM if size and not is_invariant else 0
        moving += hint(it.operands[0].size + it.size) * _CYCLES_TO_COPY if size and original is not it else 0
        return max(products, fetching) + min(products, fetching) / 4 + moving

    return min((None, 2, 4), key=cycles)


def block_tiles(it: Convolution, size: int, target: Target) -> Dim:
    """Chooses how many tiles go through all three steps together. Each such block reads the whole filter."""
    axes, (*_, inputs, outputs) = _axes(it.window, size), it.operands[1].shape
    tiles = product(_tile_counts(it.shape, axes))
    tile_bytes, unit = 4 * _points(axes) * hint(_groups(axes) * inputs + outputs), fixed_factor(tiles)
    most = min(MAX_WINDOW_BYTES // tile_bytes, max(target.l2_bytes // 4 // tile_bytes, _MIN_BLOCK_TILES))
    least_blocks = _MIN_BLOCKS if is_fixed(*it.shape[1:]) else 2  # An image may be much larger than its hint.
    if most < _MIN_BLOCK_TILES or hint(tiles) < max(least_blocks * most, 2 * target.l2_bytes // tile_bytes):
        return tiles
    return even_piece(unit, most) if unit >= most else most - most % 6


def grouped_filter(kernel: Value, window: Window, size: int) -> Value:
    """Rearranges a filter as [taps of a group, groups * inputs, outputs]."""
    down, across = axes = _axes(window, size)
    depth, outputs = _groups(axes) * kernel.shape[2], kernel.shape[3]
    rows, columns = np.broadcast_arrays(down.grouped_taps[:, None, :, None], across.grouped_taps[None, :, None, :])
    count = down.taps * across.taps
    order = np.where((rows < down.taps) & (columns < across.taps), rows * across.taps + columns, count).ravel()
    taps = hlo.reshape(kernel, (count, *kernel.shape[2:]))
    if order.tolist() != list(range(count)):
        taps = hlo.gather(hlo.pad(taps, 0, [0, 0, 0], [1, 0, 0]), [hlo.constant(order, I32)])
    return hlo.reshape(taps, (len(order) // _groups(axes), depth, outputs))


def transformed_filter(taps: Value, window: Window, size: int) -> Value:
    """From [taps of a group, ...] to [points, ...]."""
    down, across = (transforms(axis.tile).filter for axis in _axes(window, size))
    both_ways = hlo.constant(np.kron(down, across), F32)
    points, count = both_ways.shape
    return hlo.reshape(hlo.dot(both_ways, hlo.reshape(taps, (count, taps.size // count))), (points, *taps.shape[1:]))


def term_counts(kernel: Value) -> Value:
    """Counts the weights of each output channel that are not zero."""
    used = hlo.reshape(hlo.convert(hlo.not_equal(kernel, 0), F32), (math.prod(kernel.shape[:3]), kernel.shape[3]))
    return hlo.dot(hlo.full((1, used.shape[0]), 1, F32), used)


def _pixel_offset(row: k.Number, column: k.Number, x: Value) -> tuple[k.Number, k.Number]:
    """A pixel's offset in its image, and whether there is such a pixel."""
    _, height, width, channels = x.shape
    return (row * width + column) * channels, (k.convert(row, U64) < height) & (k.convert(column, U64) < width)


def _first_tap(axis: _Axis, group: Index) -> k.Operand:
    return k.static_bytes(np.array(axis.groups, I64).tobytes()).cast(I64)[group.emit()] if axis.groups[1:] else 0


def input_phase(body: Computation, it: WinogradInput, target: Target) -> Phase:
    (x,), (blocks, block, _, depth), lanes = it.operands, it.shape, target.vector_bytes // 4
    down, across = axes = _axes(it.window, it.tile)
    channels, count, points = x.shape[3], product(it.tiles), across.points

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        out = Epilogue(body, it, buffers)
        zeros, pixels = k.thread_array(F32, channels), k.stack_array(k.ADDRESS, _points(axes))
        half_done = k.stack_array(F32, _points(axes) * lanes)
        k.zero_bytes(zeros, 4 * channels)

        def transform(task: Index, group: Index) -> None:
            image, *tile = unravel(symbol(k.minimum(task.emit(), count - 1), count), it.tiles)
            origin = out.operands[0] + (image * product(x.shape[1:])).emit()
            top, left = (
                (at * (axis.tile * axis.stride) - axis.before).emit() + _first_tap(axis, number)
                for axis, at, number in zip(axes, tile, unravel(group, [len(axis.groups) for axis in axes]))
            )
            for i in k.loop(down.points):
                for j in range(points):
                    offset, is_inside = _pixel_offset(top + i * down.stride, left + j * across.stride, x)
                    pixels[i * points + j] = k.select(is_inside, origin + offset, zeros)
            for channel, width, _ in strips(channels, lanes):
                for j in range(points):
                    starts = [pixels.address(n * points + j, F32) for n in range(down.points)]
                    column = [start.load(channel.emit(), width) for start in starts]
                    for n, value in enumerate(_to_points(down.tile, column)):
                        half_done.store((n * points + j) * lanes, value)
                for row in counting(down.points):
                    line = [half_done.load((row.emit() * points + j) * lanes, width) for j in range(points)]
                    first = (task * _points(axes) + row * points) * depth + group * channels + channel
                    out.finish(first, depth, _to_points(across.tile, line))

        for task in counting(blocks * block, begin, end):
            for group in counting(_groups(axes)):
                transform(task, group)

    return Phase(blocks * block, 4 * hint(it.size) / lanes + costs.fusion_cycles(body, target), emit, it.size)


def _input_pixel(
    out: Epilogue, it: WinogradOutput, image: Index, output: Sequence[k.Number], tap: Index, zeros: k.Pointer
) -> k.Pointer:
    """Finds the channels that a tap reads for the output at a row and a column."""
    x, axes = it.operands[0], _axes(it.window, it.tile)
    row, column = (
        at * axis.stride + (step - axis.before).emit()
        for at, step, axis in zip(output, unravel(tap, it.window.sizes), axes)
    )
    offset, is_inside = _pixel_offset(row, column, x)
    return k.select(is_inside, out.operands[0] + (image * product(x.shape[1:])).emit() + offset, zeros)


def _directly(
    out: Epilogue, it: WinogradOutput, image: Index, top: k.Number, left: k.Number, channel: Index, lanes: int
) -> list[k.Number]:
    """Convolves two lines of a square tile, which gives the FMAs enough independent totals."""
    kernel, depth = it.operands[1], it.operands[0].shape[3]
    zeros = k.thread_array(F32, depth)
    k.zero_bytes(zeros, 4 * depth)
    totals = [k.Variable(k.constant(0, F32, lanes)) for _ in range(2 * it.tile)]
    for tap in counting(9):
        i, j = unravel(tap, (3, 3))
        outputs = ((top + row, left + column) for row, column in np.ndindex(2, it.tile))
        pixels = [_input_pixel(out, it, image, output, tap, zeros) for output in outputs]
        for first in k.loop(0, depth, SUM_BLOCK):
            sums = [k.Variable(k.constant(0, F32, lanes)) for _ in totals]
            for step in counting(depth, first, k.minimum(first + SUM_BLOCK, depth)):
                weights = out.operands[1].load(ravel((i, j, step, channel), kernel.shape).emit(), lanes)
                for pixel, total in zip(pixels, sums):
                    total.value = k.fma(pixel[step.emit()], weights, total.value)
            for total, block in zip(totals, sums):
                total.value = total.value + block.value
    return [total.value for total in totals]


def _one_channel(
    out: Epilogue, it: WinogradOutput, image: Index, top: k.Number, left: k.Number, channel: k.Number, lanes: int
) -> list[k.Number]:
    """Convolves one output channel of a tile that is a line, with vectors along the depth."""
    (down, across), depth = _axes(it.window, it.tile), int(it.operands[0].shape[3])
    zeros, taps = k.thread_array(F32, depth), down.taps * across.taps
    k.zero_bytes(zeros, 4 * depth)
    totals = [k.Variable(k.constant(0, F32, lanes)) for _ in range(it.tile)]
    for tap in counting(taps):
        outputs = ((top + row, left + column) for row, column in np.ndindex(down.tile, across.tile))
        pixels = [_input_pixel(out, it, image, output, tap, zeros) for output in outputs]
        weights = out.operands[1] + (channel * taps + tap.emit()) * depth
        sums = [k.Variable(k.constant(0, F32, lanes)) for _ in totals]
        for step, width, _ in strips(depth, lanes):
            rest = [k.constant(0, F32, lanes - width)] * (width < lanes)
            factors, *vectors = (k.concatenate([x.load(step.emit(), width), *rest]) for x in (weights, *pixels))
            for vector, total in zip(vectors, sums):
                total.value = k.fma(vector, factors, total.value)
        for total, part in zip(totals, sums):
            total.value = total.value + part.value
    return [_sum_of_lanes(total.value) for total in totals]


def _sum_of_lanes(x: k.Number) -> k.Number:
    return x if x.lanes == 1 else _sum_of_lanes(x[: x.lanes // 2] + x[x.lanes // 2 :])


def _too_wide(
    outputs: Sequence[Sequence[k.Number]], products: Sequence[k.Number], rows: k.Number, columns: k.Number
) -> k.Number:
    """Gives a bit for each channel with outputs so far below the tile's products that they may be mostly error.

    Any one output may be small because its terms cancel. An outlier shows as a pixel that is small in most channels,
    or, if it reaches only a few channels, as a whole line that is small in one of them. The image has only the first
    `rows` and `columns` of the tile.
    """
    largest = reduce(k.maximum, map(k.absolute, products))
    sizes = [[k.absolute(x) for x in line] for line in outputs]
    for_pixels, for_lines = largest * (1 / _MAX_PIXEL_RANGE), largest * (1 / _MAX_LINE_RANGE)
    most = min(max(largest.lanes // 2, _MIN_SMALL_CHANNELS), largest.lanes)
    has_small_pixel = reduce(
        operator.or_,
        (
            (k.popcount(k.lane_bits(x < for_pixels)) >= most) & (rows > i) & (columns > j)
            for i, line in enumerate(sizes)
            for j, x in enumerate(line)
        ),
    )
    found = k.select(has_small_pixel, k.constant((1 << largest.lanes) - 1, U64), 0)
    for lines, count in ((sizes, rows), (zip(*sizes), columns)):
        for i, line in enumerate(lines):
            found |= k.select(count > i, k.lane_bits(reduce(k.maximum, line) < for_lines), 0)
    return found


def output_phase(body: Computation, it: WinogradOutput, target: Target) -> Phase:
    down, across = axes = _axes(it.window, it.tile)
    size, points, block, lanes = across.tile, across.points, it.block, target.vector_bytes // 4
    (_, height, width, _), channels = it.shape, int(it.shape[3])
    tiles = _tile_counts(it.shape, axes)
    products: Shape = ceil_divide(product(tiles), block), _points(axes), block, channels

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        out = Epilogue(body, it, buffers)
        half_done, done = (k.stack_array(F32, down.tile * count * lanes) for count in (points, size))

        def redo_channels(image: Index, top: k.Number, left: k.Number, first: Index, wrong: k.Number) -> None:
            """In a line, one output that is small by chance looks like too wide a range. So this must be cheap."""
            bits = k.Variable(wrong)
            with k.forever():
                lane = k.convert(k.trailing_zeros(bits.value), I64)
                for n, value in enumerate(_one_channel(out, it, image, top, left, first.emit() + lane, lanes)):
                    done[n * lanes + lane] = value
                bits.value = bits.value & bits.value - 1
                k.leave_if(bits.value.eq(0))

        def tile(task: Index, channel: Index, count: int) -> None:
            """Finishes the last `count` lanes of the vector at `channel`."""
            image, *place_of_tile = unravel(task, tiles)
            source = out.operands[2] + ravel((task // block, ZERO, task % block, channel), products).emit()

            def point(i: Bound, j: Bound) -> k.Number:
                return source.load((i * points + j) * (block * channels), lanes)

            for j in k.loop(points):
                column = [point(i, j) for i in range(down.points)]
                for n, value in enumerate(_from_points(down.tile, column)):
                    half_done.store((n * points + j) * lanes, value)
            outputs = [
                _from_points(size, [half_done.load((i * points + j) * lanes, lanes) for j in range(points)])
                for i in range(down.tile)
            ]
            for n, value in enumerate(itertools.chain(*outputs)):
                done.store(n * lanes, value)
            top, left = ((at * axis.tile).emit() for at, axis in zip(place_of_tile, axes))
            rows, columns = (
                whole - start if whole % axis.tile else k.constant(axis.tile)
                for whole, start, axis in zip((height, width), (top, left), axes)
            )
            # Each input pixel times each tap reaches one of these products.
            sampled = ((0, 1, axis.points - 1)[: axis.points] for axis in axes)
            samples = [point(i, j) for i, j in itertools.product(*sampled)]
            terms = out.operands[3].load(channel.emit(), lanes)
            is_not_finite = (reduce(operator.add, itertools.chain(*outputs)) * 0).ne(0)
            is_sparse = (terms > 0) & (terms <= _FEW_TERMS)
            wrong = k.lane_bits(is_not_finite | is_sparse) | _too_wide(outputs, samples, rows, columns)
            with k.when(wrong.ne(0), likely=False):
                if is_line(it.window):
                    redo_channels(image, top, left, channel, wrong)
                else:
                    for i in k.loop(0, size, 2):
                        for n, value in enumerate(_directly(out, it, image, top + i, left, channel, lanes)):
                            done.store((i * size + n) * lanes, value)
            for row in counting(height, top, k.minimum(top + down.tile, height)):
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
