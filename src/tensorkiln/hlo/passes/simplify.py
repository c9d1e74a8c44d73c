"""Algebraic rewrites. None changes a result, but for the order in which a sum is taken."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.hlo import Instruction, Value
from tensorkiln.hlo.ir import Apply, Broadcast, Constant, Elementwise, Reshape, applies
from tensorkiln.hlo.passes import control_flow, folding
from tensorkiln.hlo.passes.patterns import known_scalar, repeated_scalar, without_reshapes
from tensorkiln.hlo.passes.rewriting import Replacement, inline, rewrite, until_unchanged
from tensorkiln.hlo.primitives import (
    Concatenate,
    Convolution,
    Dot,
    DynamicSlice,
    Gather,
    Iota,
    Pad,
    Reduce,
    Reverse,
    Select,
    Slice,
    Transpose,
)
from tensorkiln.hlo.sizes import are_fixed, at_most, ceil_divide, is_fixed, minimum, natural, product
from tensorkiln.hlo.structure import Call
from tensorkiln.hlo.types import replaced

_MAX_PHASES = 64
_MAX_SEARCHED_PIECES = 512  # since each slice of a concatenate searches again


def _long_axes(shape: hlo.Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


@rewrite(Call)
def inline_call(it: Call) -> Replacement:
    return inline(it.body, it.operands)


@rewrite(Reshape, Transpose, Slice, Reverse, DynamicSlice, Gather)
def view_of_repeated_scalar(it: Instruction) -> Replacement:
    scalar = repeated_scalar(it.operands[0])
    if isinstance(it, Gather) and not all(
        at_most(1, n) for n in it.operands[0].shape[it.axis :][: len(it.operands) - 1]
    ):
        return None
    return None if scalar is None else hlo.broadcast(scalar, it.shape, ())


@rewrite(Reshape)
def merge_reshapes(it: Reshape) -> Replacement:
    (x,) = it.operands
    if isinstance(x, Reshape) or x.shape == it.shape:
        return hlo.reshape(without_reshapes(x), it.shape)
    if isinstance(x, Broadcast) and [n for n in x.shape if n != 1] == [n for n in it.shape if n != 1]:
        moved = dict(zip(_long_axes(x.shape), _long_axes(it.shape)))
        return hlo.broadcast(x.operands[0], it.shape, [moved[axis] for axis in x.axes])
    return None


@rewrite(Transpose)
def merge_transposes(outer: Transpose) -> Replacement:
    (inner,) = outer.operands
    if isinstance(inner, Transpose):
        return hlo.transpose(inner.operands[0], [inner.permutation[i] for i in outer.permutation])
    moved = [axis for axis in outer.permutation if inner.shape[axis] != 1]
    return hlo.reshape(inner, outer.shape) if moved == sorted(moved) else None


@rewrite(Broadcast)
def merge_broadcasts(it: Broadcast) -> Replacement:
    """Leaves a broadcast only of a scalar, or of an operand that has no axis of size 1 and really is repeated."""
    (x,) = it.operands
    if isinstance(x, Broadcast):
        return hlo.broadcast(x.operands[0], it.shape, [it.axes[axis] for axis in x.axes])
    if x.size == it.size and (x.shape or not it.shape):
        return hlo.reshape(x, it.shape)
    if 1 in x.shape:
        kept = _long_axes(x.shape)
        squeezed = hlo.reshape(x, [x.shape[axis] for axis in kept])
        return hlo.broadcast(squeezed, it.shape, [it.axes[axis] for axis in kept])
    return None


@rewrite(Elementwise)
def compute_before_broadcast(it: Elementwise) -> Replacement:
    broadcasts = [x for x in it.operands if isinstance(x, Broadcast)]
    if len(broadcasts) < len(it.operands):
        return None
    widest = max(broadcasts, key=lambda x: len(x.axes))
    if any(x.axes not in ((), widest.axes) for x in broadcasts):
        return None
    shape = widest.operands[0].shape
    return widest.with_operands([it.with_operands(hlo.broadcast_to(x.operands[0], shape) for x in broadcasts)])


# For each function, the operand that changes nothing. -0.0 + 0.0 is 0.0, so for a sum it is the negative zero.
_NEUTRAL = {
    hlo.add: -0.0,
    hlo.subtract: 0,
    hlo.multiply: 1,
    hlo.divide: 1,
    hlo.logical_and: -1,
    hlo.logical_or: 0,
    hlo.logical_xor: 0,
}


@rewrite(Apply)
def drop_neutral_operand(it: Apply) -> Replacement:
    if it.function not in _NEUTRAL or (it.dtype not in dtypes.REALS and it.dtype != dtypes.BOOL):
        return None
    commutes = it.function not in (hlo.subtract, hlo.divide)
    for x, other in (it.operands, it.operands[::-1])[: 1 + commutes]:
        known = known_scalar(other)
        if known is not None and known.tobytes() == np.array(_NEUTRAL[it.function]).astype(it.dtype).tobytes():
            return x
    return None


@rewrite(Select)
def decide_select(it: Select) -> Replacement:
    condition, then, otherwise = it.operands
    known = known_scalar(condition)
    return then if known or then is otherwise else None if known is None else otherwise


@rewrite(Apply)
def cancel_involution(it: Apply) -> Replacement:
    x = it.operands[0]
    return x.operands[0] if it.function in (hlo.logical_not, hlo.negate) and applies(x, it.function) else None


@rewrite(Slice)
def narrow_slice(it: Slice) -> Replacement:
    (x,) = it.operands
    starts = list(it.starts)
    stops = [start + (n - 1) * step + 1 for start, n, step in zip(it.starts, it.shape, it.steps)]
    if x.shape == it.shape:
        return x
    if isinstance(x, Slice):
        return hlo.slice(
            x.operands[0],
            [first + start * step for first, start, step in zip(x.starts, starts, x.steps)],
            [first + (stop - 1) * step + 1 for first, stop, step in zip(x.starts, stops, x.steps)],
            [a * b for a, b in zip(x.steps, it.steps)],
        )
    if isinstance(x, Concatenate) and len(x.operands) <= _MAX_SEARCHED_PIECES:
        for piece in x.operands:
            if at_most(0, starts[x.axis]) and at_most(stops[x.axis], piece.shape[x.axis]):
                return hlo.slice(piece, starts, stops, it.steps)
            starts[x.axis] -= piece.shape[x.axis]
            stops[x.axis] -= piece.shape[x.axis]
    return None


@rewrite(Concatenate)
def rejoin_slices(it: Concatenate) -> Replacement:
    """Adjacent slices of one tensor are one slice, as when the parts of a complex tensor are put together."""
    first, axis = it.operands[0], it.axis
    if not isinstance(first, Slice) or first.steps[axis] != 1 or not is_fixed(*(x.shape[axis] for x in it.operands)):
        return None
    stop = first.starts[axis]
    for x in it.operands:
        if not isinstance(x, Slice) or x.operands != first.operands:
            return None
        if (x.starts, x.steps) != (replaced(first.starts, axis, stop), first.steps):
            return None
        stop += x.shape[axis]
    return hlo.slice(first.operands[0], first.starts, replaced(first.stops, axis, stop), first.steps)


@rewrite(Pad)
def pad_that_only_crops(it: Pad) -> Replacement:
    x = it.operands[0]
    if not all(at_most(edge, 0) for edge in it.low + it.high + it.interior):
        return None
    return hlo.slice(x, [-low for low in it.low], [size + high for size, high in zip(x.shape, it.high)])


@rewrite(DynamicSlice)
def fix_dynamic_slice(it: DynamicSlice) -> Replacement:
    x, *offsets = it.operands
    known = [0 if size == whole else known_scalar(at) for at, size, whole in zip(offsets, it.shape, x.shape)]
    wanted = [max(int(at), 0) for at in known if at is not None]
    if len(wanted) < len(known):
        return None
    starts = [minimum(at, natural(whole - size)) for at, size, whole in zip(wanted, it.shape, x.shape)]
    return hlo.slice(x, starts, [start + size for start, size in zip(starts, it.shape)])


def _counts_up_to(iota: Iota) -> int:
    """An open size that does not fit s32 fails a condition of the trace."""
    return iota.size if isinstance(iota.size, int) else np.iinfo(np.int32).max


@rewrite(Gather)
def gather_of_a_range(it: Gather) -> Replacement:
    x, index, *others = it.operands
    if others or not at_most(index.size, x.shape[it.axis]):
        return None
    if isinstance(index, Iota) and index.rank == 1 and _counts_up_to(index) <= np.iinfo(index.dtype).max:
        start = 0
    elif isinstance(index, Constant) and (np.diff(index.value.ravel().astype(np.int64)) == 1).all():
        start = int(index.value.flat[0])
    else:
        return None
    if start < 0 or not at_most(start + index.size, x.shape[it.axis]):
        return None
    return hlo.reshape(hlo.slice_axis(x, it.axis, start, start + index.size), it.shape)


@rewrite(Convolution)
def absorb_padding(it: Convolution) -> Replacement:
    padded, kernel = it.operands
    if not isinstance(padded, Pad) or max(it.input_dilation) > 1 or known_scalar(padded.operands[1]) != 0:
        return None
    edges = list(zip(padded.low, padded.high))
    if any(padded.interior) or any(edges[0] + edges[-1]):
        return None
    if not all(at_most(0, edge) for pair in (*edges, *it.padding) for edge in pair):
        return None
    padding = tuple((a + c, b + d) for (a, b), (c, d) in zip(it.padding, edges[1:-1]))
    return replace(it, operands=(padded.operands[0], kernel), padding=padding)


@rewrite(Convolution)
def split_transposed_convolution(it: Convolution) -> Replacement:
    """Over a spread input, each residue of the output position meets only some taps: a smaller convolution each."""
    axis = next((axis for axis, gap in enumerate(it.input_dilation) if gap > 1), None)
    if axis is None or it.strides[axis] > 1 or it.dilation[axis] > 1 or math.prod(it.input_dilation) > _MAX_PHASES:
        return None
    x, kernel = it.operands
    gap, low, length = it.input_dilation[axis], it.padding[axis][0], it.shape[axis + 1]
    if not is_fixed(low, kernel.shape[axis]):
        return None
    count = ceil_divide(length, gap)

    phases = []
    for phase in range(gap):
        first = (low - phase) % gap
        if first >= kernel.shape[axis]:
            phases.append(hlo.zeros(replaced(it.shape, axis + 1, count), it.dtype))
            continue
        taps = hlo.slice_axis(kernel, axis, first, kernel.shape[axis], gap)
        before = (low - phase - first) // gap
        padding = replaced(it.padding, axis, (before, count + taps.shape[axis] - 1 - before - x.shape[axis + 1]))
        phases.append(
            replace(it, operands=(x, taps), padding=padding, input_dilation=replaced(it.input_dilation, axis, 1))
        )
    joined = hlo.reshape(hlo.stack(phases, axis + 2), replaced(it.shape, axis + 1, count * gap))
    return hlo.slice_axis(joined, axis + 1, 0, length)


@rewrite(Convolution)
def dilate_instead_of_batching(it: Convolution) -> Replacement:
    """A convolution over space moved into the batch is a dilated one, moved likewise. The move back then cancels."""
    x, kernel = it.operands
    moved, count = without_reshapes(x), it.rank - 2
    permutation = (*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), 2 * count + 1)
    if not isinstance(moved, Transpose) or moved.permutation != permutation or moved.shape[count + 1 :] != x.shape[1:]:
        return None
    blocks, batch = moved.shape[:count], moved.shape[count]
    if max(*it.strides, *it.dilation, *it.input_dilation) > 1 or any(map(any, it.padding)) or not are_fixed(blocks):
        return None
    whole = hlo.reshape(moved.operands[0], (batch, *(n * b for n, b in zip(x.shape[1:], blocks)), x.shape[-1]))
    split = (batch, *(size for pair in zip(it.shape[1:], blocks) for size in pair), it.shape[-1])
    dilated = replace(it, operands=(whole, kernel), dilation=blocks)
    return hlo.reshape(hlo.transpose(hlo.reshape(dilated, split), permutation), it.shape)


@rewrite(Slice)
def crop_convolution(it: Slice) -> Replacement:
    """Moving space back out of the batch ends with a crop, and what that drops need not be computed."""
    (x,) = it.operands
    if not isinstance(x, Convolution) or any(it.starts) or max(it.steps) > 1 or max(x.dilation) == 1:
        return None
    if (it.shape[0], it.shape[-1]) != (x.shape[0], x.shape[-1]):
        return None
    dropped = [(whole - kept) * stride for whole, kept, stride in zip(x.shape[1:], it.shape[1:], x.strides)]
    return replace(x, padding=tuple((low, high - cut) for (low, high), cut in zip(x.padding, dropped)))


@rewrite(Dot)
def merge_batch_into_rows(it: Dot) -> Replacement:
    """A batch of products with one and the same right side is one taller product."""
    left, right = it.operands
    if it.rank == 2:
        return None
    if product(it.shape[:-2]) == 1:
        matrix = hlo.reshape(right, right.shape[-2:])
    elif isinstance(right, Broadcast) and min(right.axes, default=it.rank) >= it.rank - 2:
        matrix = hlo.broadcast(right.operands[0], right.shape[-2:], [axis - it.rank + 2 for axis in right.axes])
    else:
        return None
    return hlo.reshape(hlo.dot(hlo.reshape(left, (product(left.shape[:-1]), left.shape[-1])), matrix), it.shape)


@rewrite(Reduce)
def reduce_single_elements(it: Reduce) -> Replacement:
    xs, identities = it.inputs, it.identities
    if any(xs[0].shape[axis] != 1 for axis in it.axes) or not it.reducer.is_elementwise:
        return None
    shape = it.result_shape
    arguments = [hlo.broadcast(x, shape, ()) for x in identities] + [hlo.reshape(x, shape) for x in xs]
    values: dict[Value, Value] = dict(zip(it.reducer.parameters, arguments))
    for x in it.reducer.instructions[len(arguments) :]:
        values[x] = x.with_operands(values[y] for y in x.operands) if x.operands else hlo.broadcast(x, shape, ())
    return [values[result] for result in it.reducer.results]


simplify = until_unchanged(
    inline_call,
    *folding.REWRITES,
    *control_flow.REWRITES,
    view_of_repeated_scalar,
    merge_reshapes,
    merge_transposes,
    merge_broadcasts,
    compute_before_broadcast,
    drop_neutral_operand,
    decide_select,
    cancel_involution,
    narrow_slice,
    rejoin_slices,
    pad_that_only_crops,
    fix_dynamic_slice,
    gather_of_a_range,
    absorb_padding,
    dilate_instead_of_batching,
    crop_convolution,
    split_transposed_convolution,
    merge_batch_into_rows,
    reduce_single_elements,
)
