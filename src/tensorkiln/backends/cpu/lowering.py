"""Turns dots, convolutions and long reductions into the forms that the CPU's kernels take.

A product becomes a fusion of its own, whose body views its operands as the kernel will read them. Packing is
ordinary HLO outside that fusion, so it is hoisted out of loops, or done once for a weight, like anything else.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tensorkiln import hlo
from tensorkiln.backends.cpu.kernels import tiling, winograd
from tensorkiln.backends.cpu.kernels.depthwise import MAX_SIDE_PADDING
from tensorkiln.codegen.products import View, fused, plain, strided, widened
from tensorkiln.hlo import Computation, Instruction, Opcode, Value
from tensorkiln.hlo.opcodes import SUM_BLOCK
from tensorkiln.hlo.passes.invariants import rewrite_knowing_invariants
from tensorkiln.hlo.sizes import ceil_divide
from tensorkiln.support.target import Target

_FEW_ROWS = 16
_FEW_CHANNELS = 16
_MAX_ZERO_RUN = 4096  # of the zeros that stand for padding, which each task fills
_REDUCTION_CHUNK = 4096


def _packed(matrices: Value, target: Target) -> View:
    """Cuts [..., depth, columns] into panels of columns, each of which lies whole in memory."""
    *batch, depth, columns = matrices.shape
    width = tiling.panel_width(columns, matrices.dtype, target)
    panels, rank = ceil_divide(columns, width), len(batch)
    swap = [*range(rank), rank + 1, rank, rank + 2]
    whole = columns // width * width

    def cut(part: Value) -> Value:
        return hlo.transpose(hlo.reshape(part, [*batch, depth, part.shape[-1] // width, width]), swap)

    def view(stored: Value) -> Value:
        joined = hlo.reshape(hlo.transpose(stored, swap), [*stored.shape[:rank], depth, panels * width])
        return hlo.slice_axis(joined, rank + 1, 0, columns)

    # Only the last panel is padded, so that the rest is copied just once.
    pieces = [cut(hlo.slice_axis(matrices, rank + 1, 0, whole))] if whole else []
    if whole < columns:
        last = hlo.slice_axis(matrices, rank + 1, whole, columns)
        pieces.append(cut(hlo.pad(last, 0, [0] * (rank + 2), [0] * (rank + 1) + [panels * width - columns])))
    return hlo.concatenate(pieces, rank), view


def _by_column(matrices: Value) -> View:
    def swapped(x: Value) -> Value:
        return hlo.move_axis(x, x.rank - 2, x.rank - 1)

    return swapped(matrices), swapped


def _dot(left: Value, right: Value, is_invariant: bool, target: Target) -> Value:
    *batch, rows, depth = left.shape
    columns, rank = right.shape[-1], left.rank
    (left_view, left_strides), (right_view, strides) = strided(left), strided(right)
    if columns == 1 or (rows == 1 and strides[-2] == 1 and not is_invariant):
        # Both sides run along the depth, so each result is a sum of adjacent products.
        shape, axes = [*batch, rows, columns, depth], range(rank - 2)
        transposed = hlo.transpose(right, [*axes, rank - 1, rank - 2])
        products = hlo.broadcast(left, shape, [*axes, rank - 2, rank]) * hlo.broadcast(
            transposed, shape, [*axes, rank - 1, rank]
        )
        return hlo.reduce_sum(products, [rank])
    if left_strides[-1] == 1 and tiling.is_narrow(columns, depth, right.dtype, target):
        return fused("narrow", [left_view, _by_column(right)], hlo.dot)
    is_small = depth * strides[-2] * right.dtype.itemsize <= target.l1_bytes
    if strides[-1] == 1 and not is_invariant and (rows <= _FEW_ROWS or is_small):
        return fused("direct", [left_view, right_view], hlo.dot)
    return fused("packed", [left_view, _packed(right, target)], hlo.dot)


def _padded(x: Value, padding: Sequence[tuple[int, int]], gaps: Sequence[int] | None = None) -> Value:
    low, high = zip((0, 0), *padding, (0, 0))
    if not gaps and x.shape[-1] < _FEW_CHANNELS:
        # A line of pixels is one long row, where each pixel would be a short one.
        *lines, pixels, channels = x.shape
        edges = ((*edge[:-2], edge[-2] * channels) for edge in (low, high))
        padded = hlo.pad(hlo.reshape(x, (*lines, pixels * channels)), 0, *edges)
        return hlo.reshape(padded, (*padded.shape[:-1], pixels + sum(padding[-1]), channels))
    return hlo.pad(x, 0, low, high, gaps and (0, *gaps, 0))


def _winograd(it: Instruction, size: int, target: Target) -> Value:
    x, kernel = it.operands
    tiles = fused("winograd-input", [plain(x)], lambda stored: winograd.transformed_input(stored, it, size, target))
    # Packed first, while the filter is still small.
    taps, view = _packed(hlo.reshape(kernel, (9, *kernel.shape[2:])), target)
    shape = (*tiles.shape[:2], *kernel.shape[2:])
    filters = winograd.transformed_filter(taps, size), lambda stored: hlo.broadcast(view(stored), shape, (1, 2, 3))
    products = fused("packed", [plain(tiles), filters], hlo.dot)
    operands = [plain(x), plain(kernel), plain(products), plain(winograd.term_counts(kernel))]
    return fused("winograd-output", operands, lambda a, b, *_: it.replace([a, b]))


def _convolution(it: Instruction, x: Value, kernel: Value, is_invariant: bool, target: Target) -> Value:
    *window, depth, outputs = kernel.shape
    padding, groups, unpadded = it.padding, it.groups, ((0, 0),) * len(window)
    if is_invariant and (size := winograd.tile_size(it, target)):
        return _winograd(it, size, target)
    is_depthwise = depth == 1 and groups > 1 and len(window) <= 2 and max(window) <= SUM_BLOCK
    if max(it.input_dilation) > 1:
        x, padding = _padded(x, padding, [gap - 1 for gap in it.input_dilation]), unpadded
    if is_depthwise:
        pads_explicitly = max(padding[-1]) > MAX_SIDE_PADDING
    else:
        pads_explicitly = not _FEW_CHANNELS <= depth <= _MAX_ZERO_RUN // window[-1] or max(window) == 1
    if pads_explicitly:
        x, padding = _padded(x, padding), unpadded

    if groups == 1 and max(window) == 1:
        pixels = hlo.slice(x, [0] * x.rank, x.shape, (1, *it.strides, 1))
        matrices = hlo.reshape(pixels, (it.size // outputs, depth)), hlo.reshape(kernel, (depth, outputs))
        if max(it.strides) == 1:
            return hlo.reshape(_dot(*matrices, is_invariant, target), it.shape)

    if is_depthwise:
        repeated = hlo.broadcast(x, (*x.shape, outputs // groups), range(x.rank))
        flat = (1,) * (2 - len(window))
        x = hlo.reshape(repeated if outputs > groups else x, (x.shape[0], *flat, *x.shape[1:-1], outputs))
        operands = [plain(x), plain(hlo.reshape(kernel, flat + kernel.shape))]
        geometry = flat + it.strides, ((0, 0),) * len(flat) + padding, flat + it.dilation
        result = fused("depthwise", operands, lambda a, b: hlo.convolution(a, b, *geometry, groups=outputs))
        return hlo.reshape(result, it.shape)

    by_group = hlo.transpose(hlo.reshape(kernel, (kernel.size // outputs, groups, outputs // groups)), (1, 0, 2))
    run = depth * (window[-1] if it.dilation[-1] == 1 and max(padding[-1]) <= 0 else 1)
    is_narrow = groups == 1 and tiling.is_narrow(outputs, run, it.dtype, target)

    def convolve(a: Value, b: Value) -> Value:
        filters = hlo.reshape(hlo.transpose(b, (1, 0, 2)), kernel.shape)
        return hlo.convolution(a, filters, it.strides, padding, it.dilation, groups=groups)

    if is_narrow:
        return fused("narrow", [plain(x), _by_column(by_group)], convolve)
    return fused("packed", [plain(x), _packed(by_group, target)], convolve)


def _split_reduction(it: Instruction) -> Sequence[Value] | None:
    """Two stages for a long reduction with few results: it gives the threads work, and keeps a sum accurate."""
    xs, identities = it.operands[: len(it.operands) // 2], it.operands[len(it.operands) // 2 :]
    shape, first = xs[0].shape, min(it.axes, default=0)
    last = first + len(it.axes)
    before, count, after = (math.prod(part) for part in (shape[:first], shape[first:last], shape[last:]))
    chunk = _REDUCTION_CHUNK if after == 1 else max(_REDUCTION_CHUNK // after, 128)
    if it.axes != tuple(range(first, last)) or count < 4 * chunk or (before >= 16 and count < 1 << 20):
        return None
    # Equal chunks need no padding, and so no test in the loop.
    chunk = next((size for size in range(chunk, chunk // 2, -1) if count % size == 0), chunk)
    chunks = ceil_divide(count, chunk)
    pieces = []
    for x, identity in zip(xs, identities):
        padded = hlo.pad(hlo.reshape(x, (before, count, after)), identity, (0, 0, 0), (0, chunks * chunk - count, 0))
        pieces.append(hlo.reshape(padded, (before, chunks, chunk, after)))
    totals = hlo.reduce(hlo.reduce(pieces, identities, [2], it.reducer), identities, [1], it.reducer)
    return [hlo.reshape(total, shape[:first] + shape[last:]) for total in totals]


def lower_for_cpu(entry: Computation, target: Target) -> Computation:
    def visit(it: Instruction, is_invariant: Callable[[int], bool]) -> Value | Sequence[Value] | None:
        if it.opcode is Opcode.REDUCE:
            return _split_reduction(it)
        if it.opcode not in (Opcode.DOT, Opcode.CONVOLUTION):
            return None
        left, right = map(widened, it.operands)
        if it.opcode is Opcode.DOT:
            return hlo.convert(_dot(left, right, is_invariant(1), target), it.dtype)
        return hlo.convert(_convolution(it, left, right, is_invariant(1), target), it.dtype)

    return rewrite_knowing_invariants(entry, visit)
