"""Algebraic rewrites. None changes a result, but for the order in which a sum is taken."""

from __future__ import annotations

import math

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.hlo import Instruction, Opcode, Value
from tensorkiln.hlo.opcodes import ELEMENTWISE, VIEWS
from tensorkiln.hlo.passes import control_flow, folding
from tensorkiln.hlo.passes.patterns import known_scalar, repeated_scalar, without_reshapes
from tensorkiln.hlo.passes.rewriting import Replacement, inline, rewrite, until_unchanged
from tensorkiln.hlo.sizes import ceil_divide
from tensorkiln.hlo.types import replaced

_MAX_PHASES = 64
_MAX_SEARCHED_PIECES = 512  # since each slice of a concatenate searches again


def _long_axes(shape: hlo.Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


@rewrite(Opcode.CALL)
def inline_call(it: Instruction) -> Replacement:
    return inline(it.body, it.operands)


@rewrite(*VIEWS - {Opcode.BROADCAST}, Opcode.DYNAMIC_SLICE, Opcode.GATHER)
def view_of_repeated_scalar(it: Instruction) -> Replacement:
    scalar = repeated_scalar(it.operands[0])
    return None if scalar is None else hlo.broadcast(scalar, it.shape, ())


@rewrite(Opcode.RESHAPE)
def merge_reshapes(it: Instruction) -> Replacement:
    (x,) = it.operands
    if x.opcode is Opcode.RESHAPE or x.shape == it.shape:
        return hlo.reshape(without_reshapes(x), it.shape)
    if x.opcode is Opcode.BROADCAST and [n for n in x.shape if n != 1] == [n for n in it.shape if n != 1]:
        moved = dict(zip(_long_axes(x.shape), _long_axes(it.shape)))
        return hlo.broadcast(x.operands[0], it.shape, [moved[axis] for axis in x.axes])
    return None


@rewrite(Opcode.TRANSPOSE)
def merge_transposes(outer: Instruction) -> Replacement:
    (inner,) = outer.operands
    if inner.opcode is Opcode.TRANSPOSE:
        return hlo.transpose(inner.operands[0], [inner.permutation[i] for i in outer.permutation])
    moved = [axis for axis in outer.permutation if inner.shape[axis] != 1]
    return hlo.reshape(inner, outer.shape) if moved == sorted(moved) else None


@rewrite(Opcode.BROADCAST)
def merge_broadcasts(it: Instruction) -> Replacement:
    """Leaves a broadcast only of a scalar, or of an operand that has no axis of size 1 and really is repeated."""
    (x,) = it.operands
    if x.opcode is Opcode.BROADCAST:
        return hlo.broadcast(x.operands[0], it.shape, [it.axes[axis] for axis in x.axes])
    if x.size == it.size and (x.shape or not it.shape):
        return hlo.reshape(x, it.shape)
    if 1 in x.shape:
        kept = _long_axes(x.shape)
        squeezed = hlo.reshape(x, [x.shape[axis] for axis in kept])
        return hlo.broadcast(squeezed, it.shape, [it.axes[axis] for axis in kept])
    return None


@rewrite(*ELEMENTWISE)
def compute_before_broadcast(it: Instruction) -> Replacement:
    if any(x.opcode is not Opcode.BROADCAST for x in it.operands):
        return None
    widest = max(it.operands, key=lambda x: len(x.axes))
    if any(x.axes not in ((), widest.axes) for x in it.operands):
        return None
    shape = widest.operands[0].shape
    return widest.replace([it.replace(hlo.broadcast_to(x.operands[0], shape) for x in it.operands)])


@rewrite(Opcode.ADD, Opcode.SUBTRACT, Opcode.MULTIPLY, Opcode.DIVIDE, Opcode.AND, Opcode.OR, Opcode.XOR)
def drop_neutral_operand(it: Instruction) -> Replacement:
    opcode, is_float = it.opcode, it.dtype in dtypes.FLOATS
    if it.dtype not in dtypes.REALS and it.dtype != dtypes.BOOL:
        return None
    neutral = 1 if opcode in (Opcode.MULTIPLY, Opcode.DIVIDE) else ~it.dtype.type(0) if opcode is Opcode.AND else 0
    commutes = opcode not in (Opcode.SUBTRACT, Opcode.DIVIDE)
    for x, other in (it.operands, it.operands[::-1])[: 1 + commutes]:
        known = known_scalar(other)
        # -0.0 + 0.0 is 0.0, so the zero that changes nothing is the negative one.
        if known == neutral and (not is_float or np.signbit(known) == (opcode is Opcode.ADD)):
            return x
    return None


@rewrite(Opcode.SELECT)
def decide_select(it: Instruction) -> Replacement:
    condition, then, otherwise = it.operands
    known = known_scalar(condition)
    return then if known or then is otherwise else None if known is None else otherwise


@rewrite(Opcode.NOT, Opcode.NEGATE)
def cancel_involution(it: Instruction) -> Replacement:
    (x,) = it.operands
    return x.operands[0] if x.opcode is it.opcode else None


@rewrite(Opcode.SLICE)
def narrow_slice(it: Instruction) -> Replacement:
    (x,) = it.operands
    starts = list(it.starts)
    stops = [start + (n - 1) * step + 1 for start, n, step in zip(it.starts, it.shape, it.steps)]
    if x.shape == it.shape:
        return x
    if x.opcode is Opcode.SLICE:
        return hlo.slice(
            x.operands[0],
            [first + start * step for first, start, step in zip(x.starts, starts, x.steps)],
            [first + (stop - 1) * step + 1 for first, stop, step in zip(x.starts, stops, x.steps)],
            [a * b for a, b in zip(x.steps, it.steps)],
        )
    if x.opcode is Opcode.CONCATENATE and len(x.operands) <= _MAX_SEARCHED_PIECES:
        for piece in x.operands:
            if starts[x.axis] >= 0 and stops[x.axis] <= piece.shape[x.axis]:
                return hlo.slice(piece, starts, stops, it.steps)
            starts[x.axis] -= piece.shape[x.axis]
            stops[x.axis] -= piece.shape[x.axis]
    return None


@rewrite(Opcode.PAD)
def pad_that_only_crops(it: Instruction) -> Replacement:
    x = it.operands[0]
    if max(it.low + it.high + it.interior, default=0) > 0:
        return None
    return hlo.slice(x, [-low for low in it.low], [size + high for size, high in zip(x.shape, it.high)])


@rewrite(Opcode.DYNAMIC_SLICE)
def fix_dynamic_slice(it: Instruction) -> Replacement:
    x, *offsets = it.operands
    known = [0 if size == whole else known_scalar(at) for at, size, whole in zip(offsets, it.shape, x.shape)]
    if any(at is None for at in known):
        return None
    starts = [min(max(int(at), 0), whole - size) for at, size, whole in zip(known, it.shape, x.shape)]
    return hlo.slice(x, starts, [start + size for start, size in zip(starts, it.shape)])


@rewrite(Opcode.GATHER)
def gather_of_a_range(it: Instruction) -> Replacement:
    x, index, *others = it.operands
    if others or index.size > x.shape[it.axis]:
        return None
    if index.opcode is Opcode.IOTA and index.rank == 1 and index.size <= np.iinfo(index.dtype).max:
        start = 0
    elif index.opcode is Opcode.CONSTANT and (np.diff(index.value.ravel().astype(np.int64)) == 1).all():
        start = int(index.value.flat[0])
    else:
        return None
    if start < 0 or start + index.size > x.shape[it.axis]:
        return None
    return hlo.reshape(hlo.slice_axis(x, it.axis, start, start + index.size), it.shape)


@rewrite(Opcode.CONVOLUTION)
def absorb_padding(it: Instruction) -> Replacement:
    padded, kernel = it.operands
    if padded.opcode is not Opcode.PAD or max(it.input_dilation) > 1 or known_scalar(padded.operands[1]) != 0:
        return None
    edges = list(zip(padded.low, padded.high))
    if any(padded.interior) or any(edges[0] + edges[-1]) or min(min(pair) for pair in (*edges, *it.padding)) < 0:
        return None
    padding = tuple((a + c, b + d) for (a, b), (c, d) in zip(it.padding, edges[1:-1]))
    return it.replace([padded.operands[0], kernel], padding=padding)


@rewrite(Opcode.CONVOLUTION)
def split_transposed_convolution(it: Instruction) -> Replacement:
    """Over a spread input, each residue of the output position meets only some taps: a smaller convolution each."""
    axis = next((axis for axis, gap in enumerate(it.input_dilation) if gap > 1), None)
    if axis is None or it.strides[axis] > 1 or it.dilation[axis] > 1 or math.prod(it.input_dilation) > _MAX_PHASES:
        return None
    x, kernel = it.operands
    gap, low, length = it.input_dilation[axis], it.padding[axis][0], it.shape[axis + 1]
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
        phases.append(it.replace([x, taps], padding=padding, input_dilation=replaced(it.input_dilation, axis, 1)))
    joined = hlo.reshape(hlo.stack(phases, axis + 2), replaced(it.shape, axis + 1, count * gap))
    return hlo.slice_axis(joined, axis + 1, 0, length)


@rewrite(Opcode.CONVOLUTION)
def dilate_instead_of_batching(it: Instruction) -> Replacement:
    """A convolution over space moved into the batch is a dilated one, moved likewise. The move back then cancels."""
    x, kernel = it.operands
    moved, count = without_reshapes(x), it.rank - 2
    permutation = (*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), 2 * count + 1)
    if (
        moved.opcode is not Opcode.TRANSPOSE
        or moved.permutation != permutation
        or moved.shape[count + 1 :] != x.shape[1:]
    ):
        return None
    if max(*it.strides, *it.dilation, *it.input_dilation) > 1 or any(map(any, it.padding)):
        return None
    blocks, batch = moved.shape[:count], moved.shape[count]
    whole = hlo.reshape(moved.operands[0], (batch, *(n * b for n, b in zip(x.shape[1:], blocks)), x.shape[-1]))
    split = (batch, *(size for pair in zip(it.shape[1:], blocks) for size in pair), it.shape[-1])
    dilated = it.replace([whole, kernel], dilation=blocks)
    return hlo.reshape(hlo.transpose(hlo.reshape(dilated, split), permutation), it.shape)


@rewrite(Opcode.SLICE)
def crop_convolution(it: Instruction) -> Replacement:
    """Moving space back out of the batch ends with a crop, and what that drops need not be computed."""
    (x,) = it.operands
    if x.opcode is not Opcode.CONVOLUTION or any(it.starts) or max(it.steps) > 1 or max(x.dilation) == 1:
        return None
    if (it.shape[0], it.shape[-1]) != (x.shape[0], x.shape[-1]):
        return None
    dropped = [(whole - kept) * stride for whole, kept, stride in zip(x.shape[1:], it.shape[1:], x.strides)]
    return x.replace(padding=tuple((low, high - cut) for (low, high), cut in zip(x.padding, dropped)))


@rewrite(Opcode.DOT)
def merge_batch_into_rows(it: Instruction) -> Replacement:
    """A batch of products with one and the same right side is one taller product."""
    left, right = it.operands
    if it.rank == 2:
        return None
    if math.prod(it.shape[:-2]) == 1:
        matrix = hlo.reshape(right, right.shape[-2:])
    elif right.opcode is Opcode.BROADCAST and min(right.axes, default=it.rank) >= it.rank - 2:
        matrix = hlo.broadcast(right.operands[0], right.shape[-2:], [axis - it.rank + 2 for axis in right.axes])
    else:
        return None
    return hlo.reshape(hlo.dot(hlo.reshape(left, (math.prod(left.shape[:-1]), left.shape[-1])), matrix), it.shape)


@rewrite(Opcode.REDUCE)
def reduce_single_elements(it: Instruction) -> Replacement:
    count = len(it.operands) // 2
    xs, identities = it.operands[:count], it.operands[count:]
    if any(xs[0].shape[axis] != 1 for axis in it.axes) or not it.reducer.is_elementwise:
        return None
    shape = it.unpack()[0].shape
    arguments = [hlo.broadcast(x, shape, ()) for x in identities] + [hlo.reshape(x, shape) for x in xs]
    values: dict[Value, Value] = dict(zip(it.reducer.parameters, arguments))
    for x in it.reducer.instructions[2 * count :]:
        values[x] = x.replace(values[y] for y in x.operands) if x.operands else hlo.broadcast(x, shape, ())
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
