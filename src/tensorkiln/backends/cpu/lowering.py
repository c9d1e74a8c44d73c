"""Turns dots, convolutions and long reductions into the forms that the CPU's kernels take.

Packing is ordinary HLO before the contraction, so it is hoisted out of loops, or done once for a weight, like anything
else.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorkiln import hlo
from tensorkiln.backends.cpu.kernels import tiling, winograd
from tensorkiln.backends.cpu.kernels.costs import CACHE_LINE
from tensorkiln.backends.cpu.kernels.depthwise import MAX_SIDE_PADDING
from tensorkiln.backends.cpu.kernels.depthwise_gradient import DepthwiseGradient
from tensorkiln.backends.cpu.kernels.products import joins_lines
from tensorkiln.backends.cpu.plain_convolutions import restated
from tensorkiln.codegen.products import Side, by_group, contract, dense, strided, widened
from tensorkiln.dtypes import F16, I8, I16, I32, U8, U16, DType
from tensorkiln.hlo import Computation, Instruction, Value
from tensorkiln.hlo.contractions import Algorithm, Contraction, Layout
from tensorkiln.hlo.passes.invariants import rewrite_knowing_invariants
from tensorkiln.hlo.passes.widening import is_deep, widening_of
from tensorkiln.hlo.primitives import SUM_BLOCK, Convolution, Dot, Padding, Reduce, Window
from tensorkiln.hlo.sizes import Dim, at_most, ceil_divide, fixed_factor, hint, is_fixed, product
from tensorkiln.hlo.types import replaced
from tensorkiln.support.target import Target

_FEW_ROWS = 16
_FEW_CHANNELS = 16
_MANY_COLUMNS = 96
_MAX_ZERO_RUN = 4096  # of the zeros that stand for padding, which each task fills
_REDUCTION_CHUNK = 4096


def _packed(matrices: Value, target: Target, accumulator: DType | None = None) -> Side:
    """Cuts [..., depth, columns] into panels of columns, each of which lies whole in memory."""
    *batch, depth, columns = matrices.shape
    width, rank = tiling.panel_width(columns, accumulator or matrices.dtype, target), len(batch)
    whole = columns // width * width

    def cut(part: Value) -> Value:
        panels = hlo.reshape(part, [*batch, depth, part.shape[-1] // width, width])
        return hlo.transpose(panels, [*range(rank), rank + 1, rank, rank + 2])

    # Only the last panel is padded, so that the rest is copied just once.
    pieces = [cut(hlo.slice_axis(matrices, rank + 1, 0, whole))] if whole else []
    if whole != columns:
        last = hlo.slice_axis(matrices, rank + 1, whole, columns)
        pieces.append(cut(hlo.pad(last, 0, [0] * (rank + 2), [0] * (rank + 1) + [width - last.shape[-1]])))
    panels = hlo.concatenate(pieces, rank)
    return Side(panels, Layout.packed(matrices.shape, width, panels.shape[rank]))


def _by_column(matrices: Value) -> Side:
    stored = hlo.swap_last_axes(matrices)
    *strides, along, down = Layout.dense(stored.shape).strides
    return Side(stored, Layout(matrices.shape, (*strides, down, along)))


def _is_worth_transposing(left: Layout, columns: Dim, dtype: DType, target: Target) -> bool:
    """Read across its lines, a left side gives a tile a new cache line at each step, and a deep one misses L2 too."""
    step = hint(left.strides[-1]) * dtype.itemsize
    return (
        step > CACHE_LINE
        and step * hint(left.shape[-1]) > target.l2_bytes // 2
        and hint(columns) >= _MANY_COLUMNS
        and hint(left.shape[-1]) > SUM_BLOCK // 2
    )


def _outgrows_cache(right: Value, target: Target) -> bool:
    return is_fixed(*right.shape) and hint(right.nbytes) > target.l2_bytes // 2


def _by_columns_alone(term: Value) -> Value | None:
    """Gives the first row of a stack of matrices, if all its rows are known to be the same."""
    *others, _ = zip(term.shape, strided(term).layout.strides)
    if any(size != 1 and stride != 0 for size, stride in others):
        return None
    return hlo.reshape(hlo.slice(term, [0] * term.rank, [*[1] * len(others), term.shape[-1]]), term.shape[-1:])


def _narrow_dot(left: Side, right: Value, target: Target) -> Value | None:
    """Leaves a large right side in the type that it is widened from, if the kernel can do the widening."""
    widening = widening_of(right) if _outgrows_cache(right, target) else None
    if widening is None or (widening.source.dtype == F16 and not target.widens_halves):
        return None
    rows = [row for _, term in widening.steps if (row := _by_columns_alone(term)) is not None]
    if len(rows) < len(widening.steps):
        return None
    stored, layout = _packed(widening.source, target, right.dtype)
    terms = [hlo.pad(hlo.stack(rows, 0), 0, (0, 0), (0, -layout.shape[-1] % layout.panel))] if rows else []
    steps = tuple(function.name for function, _ in widening.steps)
    return Contraction((left.stored, stored, *terms), Algorithm.TILED, left.layout, layout, right.dtype, steps=steps)


def _in_pairs(x: Value, axis: int, dtype: DType) -> Value:
    """Halves an axis, by making one `dtype` of each element of its first half and the one of its second."""
    half, bits = ceil_divide(x.shape[axis], 2), 4 * dtype.itemsize
    x = hlo.pad(x, 0, [0] * x.rank, replaced([0] * x.rank, axis, x.shape[axis] % 2))
    low, high = (hlo.convert(hlo.slice_axis(x, axis, start, start + half), dtype) for start in (0, half))
    return low & (1 << bits) - 1 | high << bits


def _paired_product(it: Dot | Convolution, left: Value, right: Value, target: Target) -> Value | None:
    """Multiplies integers of at most 16 bits two at a time, which x86 does in one instruction."""
    if not (target.is_x86 and left.dtype == I32 and is_deep(it) and hint(right.shape[-1]) >= target.vector_bytes // 4):
        return None
    a, b = widening_of(left), widening_of(right)
    if a is None or b is None or a.steps or b.steps:
        return None
    stored = {I8: I16, U8: U16}.get(b.source.dtype, I32) if _outgrows_cache(right, target) else I32
    x, y, window = _in_pairs(a.source, left.rank - 1, I32), _in_pairs(b.source, right.rank - 2, stored), None
    if isinstance(it, Convolution):
        x = _padded(x, it.padding, [gap - 1 for gap in it.input_dilation])
        y, window = by_group(y, 1), it.window._replace(padding=((0, 0),) * len(it.padding))
    y, layout = _packed(y, target, I32)
    return hlo.reshape(
        Contraction((x, y), Algorithm.TILED, dense(x).layout, layout, I32, window, paired=True), it.shape
    )


def _dot(left: Value, right: Value, is_invariant: bool, target: Target) -> Value:
    *batch, rows, depth = left.shape
    columns, rank = right.shape[-1], left.rank
    left_side, right_side = strided(left), strided(right)
    *_, down, along = right_side.layout.strides
    if columns == 1 and left_side.layout.strides[-2] == 1 and left_side.layout.strides[-1] != 1 and hint(rows) > 1:
        # The left side lies by columns, so the result is a weighted sum of those.
        return hlo.reshape(hlo.reduce_sum(hlo.swap_last_axes(left) * right, [rank - 2]), (*batch, rows, columns))
    if columns == 1 or (rows == 1 and down == 1 and not is_invariant):
        # Both sides run along the depth, so each result is a sum of adjacent products.
        shape, axes = [*batch, rows, columns, depth], range(rank - 2)
        factors = hlo.broadcast(hlo.swap_last_axes(right), shape, [*axes, rank - 1, rank])
        return hlo.reduce_sum(hlo.broadcast(left, shape, [*axes, rank - 2, rank]) * factors, [rank])
    if left_side.layout.strides[-1] == 1 and tiling.is_narrow(columns, depth, right.dtype, target):
        return contract(Algorithm.NARROW, left_side, _by_column(right))
    if _is_worth_transposing(left_side.layout, columns, left.dtype, target):
        left_side = dense(left)
    if is_invariant and (narrow := _narrow_dot(left_side, right, target)) is not None:
        return narrow
    is_small = hint(depth * down) * right.dtype.itemsize <= target.l1_bytes
    is_read_in_place = along == 1 and is_fixed(columns) and not is_invariant and (hint(rows) <= _FEW_ROWS or is_small)
    return contract(Algorithm.TILED, left_side, right_side if is_read_in_place else _packed(right, target))


def _padded(x: Value, padding: Padding, gaps: Sequence[int] | None = None) -> Value:
    low, high = zip((0, 0), *padding, (0, 0))
    if not gaps and hint(x.shape[-1]) < _FEW_CHANNELS:
        # A line of pixels is one long row, where each pixel would be a short one.
        *lines, pixels, channels = x.shape
        edges = ((*edge[:-2], edge[-2] * channels) for edge in (low, high))
        padded = hlo.pad(hlo.reshape(x, (*lines, pixels * channels)), 0, *edges)
        return hlo.reshape(padded, (*padded.shape[:-1], pixels + sum(padding[-1]), channels))
    return hlo.pad(x, 0, low, high, gaps and (0, *gaps, 0))


def _winograd(it: Convolution, size: int, target: Target) -> Value:
    (x, kernel), block = it.operands, winograd.block_tiles(it, size, target)
    tiles = winograd.WinogradInput((x,), it.window, size, block)
    # Packed first, while the filter is still small.
    taps, layout = _packed(winograd.grouped_filter(kernel, it.window, size), target)
    by_point = strided(hlo.transpose(tiles, (0, 2, 1, 3)))
    layout = layout._replace(shape=(*by_point.layout.shape[:2], *layout.shape[1:]), strides=(0, *layout.strides))
    products = contract(Algorithm.TILED, by_point, Side(winograd.transformed_filter(taps, it.window, size), layout))
    direct = hlo.move_axis(kernel, 3, 0) if winograd.is_line(it.window) else kernel
    return winograd.WinogradOutput((x, direct, products, winograd.term_counts(kernel)), it.window, size, block)


def _as_plane(x: Value, channels: Dim) -> Value:
    """Gives an image two axes of space, and repeats each channel until there are so many."""
    batch, *space, given = x.shape
    if channels != given:
        x = hlo.broadcast(x, (*x.shape, channels // given), range(x.rank))
    return hlo.reshape(x, (batch, *[1] * (2 - len(space)), *space, channels))


def _plane_window(window: Window) -> Window:
    ones = (1,) * (2 - len(window.sizes))
    return Window(
        ones + window.sizes, ones + window.strides, ((0, 0),) * len(ones) + window.padding, ones + window.dilation
    )


def _depthwise(x: Value, kernel: Value, window: Window) -> Value:
    outputs = kernel.shape[-1]
    filters = Side(kernel, Layout((outputs, product(window.sizes), 1), (1, outputs, 0)))
    return contract(Algorithm.DEPTHWISE, dense(_as_plane(x, outputs)), filters, _plane_window(window))


def _without_copy(x: Value) -> Value:
    """Reads through views that undo each other."""
    stored, layout = strided(x)
    return hlo.reshape(stored, x.shape) if layout.is_dense and stored.size == x.size else x


def _is_depthwise_gradient(it: Convolution) -> bool:
    """A filter's gradient is a convolution whose window is the image, and whose batch is a group's channels."""
    batch, *taps, outputs = it.shape
    if batch != 1 or it.groups == 1 or len(taps) > 2 or max(it.input_dilation) > 1 or not is_fixed(*it.shape):
        return False
    # A filter with one channel has a kernel of its own, which is the better one unless the result is tiny.
    window, least = product(it.window.sizes), product(taps) * (4 if it.operands[1].shape[-2] == 1 else 1)
    return (not is_fixed(window) or window >= least) and outputs // it.groups < _FEW_CHANNELS


def _depthwise_gradient(it: Convolution, x: Value, gradient: Value) -> Value:
    (_, *taps, outputs), images, count = it.shape, gradient.shape[-2], it.rank - 2
    x = hlo.move_axis(hlo.reshape(x, (*x.shape[1:-1], it.groups, images)), count + 1, 0)
    operands = tuple(_as_plane(_without_copy(y), outputs) for y in (x, hlo.move_axis(gradient, count, 0)))
    parts = DepthwiseGradient(operands, _plane_window(Window(tuple(taps), it.dilation, it.padding, it.strides)))
    return hlo.reshape(hlo.reduce_sum(parts, [0]), it.shape)


def _convolution(it: Convolution, x: Value, kernel: Value, is_invariant: bool, target: Target) -> Value:
    (*taps, depth, outputs), window, groups = kernel.shape, it.window, it.groups
    unpadded = window._replace(padding=((0, 0),) * len(taps))
    plain, restore = restated(it)
    if size := winograd.tile_size(plain, target, is_invariant, it):
        return restore(_winograd(plain, size, target))
    if _is_depthwise_gradient(it):
        return _depthwise_gradient(it, x, kernel)
    is_depthwise = depth == 1 and groups > 1 and len(taps) <= 2 and is_fixed(*kernel.shape) and max(taps) <= SUM_BLOCK
    is_pointwise = all(size == 1 for size in taps)
    if max(it.input_dilation) > 1:
        x, window = _padded(x, window.padding, [gap - 1 for gap in it.input_dilation]), unpadded
    if is_depthwise:
        pads_explicitly = any(at_most(MAX_SIDE_PADDING + 1, edge) for edge in window.padding[-1])
    else:
        pads_explicitly = not _FEW_CHANNELS <= hint(depth) <= _MAX_ZERO_RUN // hint(taps[-1]) or is_pointwise
    if pads_explicitly:
        x, window = _padded(x, window.padding), unpadded

    if groups == 1 and is_pointwise and max(it.strides) == 1:
        matrices = hlo.reshape(x, (product(it.shape[:-1]), depth)), hlo.reshape(kernel, (depth, outputs))
        return hlo.reshape(_dot(*matrices, is_invariant, target), it.shape)
    if is_depthwise:
        return hlo.reshape(_depthwise(x, kernel, window), it.shape)
    filters, run = by_group(kernel, groups), depth * (taps[-1] if joins_lines(window, groups) else 1)
    if groups == 1 and tiling.is_narrow(outputs, run, it.dtype, target):
        return hlo.reshape(contract(Algorithm.NARROW, dense(x), _by_column(filters), window), it.shape)
    return hlo.reshape(contract(Algorithm.TILED, dense(x), _packed(filters, target), window), it.shape)


def _split_reduction(it: Reduce) -> Sequence[Value] | None:
    """Makes two stages of a long reduction with few results, which gives the threads work."""
    shape, first = it.operands[0].shape, min(it.axes, default=0)
    last = first + len(it.axes)
    before, count, after = (product(part) for part in (shape[:first], shape[first:last], shape[last:]))
    chunk = _REDUCTION_CHUNK if after == 1 else max(_REDUCTION_CHUNK // hint(after), 128)
    if (
        it.axes != tuple(range(first, last))
        or hint(count) < 4 * chunk
        or (hint(before) >= 16 and hint(count) < 1 << 20)
    ):
        return None
    # Equal chunks need no padding, and so no test in the loop.
    chunk = next((size for size in range(chunk, chunk // 2, -1) if fixed_factor(count) % size == 0), chunk)
    chunks = ceil_divide(count, chunk)
    pieces = []
    for x, identity in zip(it.inputs, it.identities):
        padded = hlo.pad(hlo.reshape(x, (before, count, after)), identity, (0, 0, 0), (0, chunks * chunk - count, 0))
        pieces.append(hlo.reshape(padded, (before, chunks, chunk, after)))
    totals = hlo.reduce(hlo.reduce(pieces, it.identities, [2], it.reducer), it.identities, [1], it.reducer)
    return [hlo.reshape(total, it.result_shape) for total in totals]


def lower_for_cpu(entry: Computation, target: Target) -> Computation:
    def visit(it: Instruction, is_invariant: Callable[[int], bool]) -> Value | Sequence[Value] | None:
        if isinstance(it, Reduce):
            return _split_reduction(it)
        if not isinstance(it, Dot | Convolution):
            return None
        left, right = map(widened, it.operands)
        if (paired := _paired_product(it, left, right, target)) is not None:
            return hlo.convert(paired, it.dtype)
        if isinstance(it, Dot):
            return hlo.convert(_dot(left, right, is_invariant(1), target), it.dtype)
        return hlo.convert(_convolution(it, left, right, is_invariant(1), target), it.dtype)

    return rewrite_knowing_invariants(entry, visit)
