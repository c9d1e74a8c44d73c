"""What each primitive without effects becomes when its operands are padded.

A rule hands an axis on with its layout only if each position along it is treated alike and on its own.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import I32
from tensorkiln.hlo import Instruction, Opcode, TensorType, Value
from tensorkiln.hlo.opcodes import ELEMENTWISE
from tensorkiln.hlo.resizing.tensors import Layout, NotResizableError, Padded, Padder, layout_of, where
from tensorkiln.hlo.rule_tables import registrar
from tensorkiln.hlo.sizes import Extent, exact_quotient, is_fixed

# A rule takes the padder, the instruction and its operands. It gives the stored results and their one layout.
Result = tuple[Value | Sequence[Value], Sequence[Layout]]
Rule = Callable[..., Result]
RULES: dict[Opcode, Rule] = {}
rule = registrar(RULES)


def _need_fixed(it: Instruction, *sizes: Extent) -> None:
    if not is_fixed(*sizes):
        raise NotResizableError(f"cannot pad this {it.opcode}", node=it.origin)


def _values(xs: Sequence[Padded]) -> list[Value]:
    return [x.value for x in xs]


def _plain(shape: Sequence[Extent]) -> list[Layout]:
    return [layout_of(size) for size in shape]


def _other_axes(x: Padded, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(len(x.shape)) if axis not in axes]


def _signed(it: Instruction, index: Padded) -> Value:
    if index.value.dtype not in dtypes.INDICES:
        raise NotResizableError(f"cannot pad indices of type {index.value.type}", node=it.origin)
    return index.value


@rule(Opcode.CONSTANT)
def constant(padder: Padder, it: Instruction) -> Result:
    return it.replace(), _plain(it.shape)


@rule(Opcode.SIZES)
def sizes(padder: Padder, it: Instruction) -> Result:
    return hlo.reshape(hlo.stack([padder.true(size, it.dtype) for size in it.value.flat]), it.shape), _plain(it.shape)


@rule(Opcode.IOTA)
def iota(padder: Padder, it: Instruction) -> Result:
    padder.mix(it.shape[it.axis])
    layouts = [layout_of(size) if axis == it.axis else None for axis, size in enumerate(it.shape)]
    return hlo.iota(it.dtype, padder.stored_shape(it.shape), it.axis), layouts


@rule(*ELEMENTWISE)
def elementwise(padder: Padder, it: Instruction, *operands: Padded) -> Result:
    xs = padder.aligned(operands, range(it.rank))
    return it.replace(_values(xs)), xs[0].layouts


@rule(Opcode.BROADCAST)
def broadcast(padder: Padder, it: Instruction, x: Padded) -> Result:
    layouts = dict(zip(it.axes, x.layouts))
    return hlo.broadcast(x.value, padder.stored_shape(it.shape), it.axes), list(map(layouts.get, range(it.rank)))


def _next_layout(factors: deque[Extent], size: Extent) -> Layout:
    """Takes from `factors` those that make up `size`, if there are such."""
    taken = []
    while size != 1:
        if factors and factors[0] != 0 and (rest := exact_quotient(size, factors[0])) is not None:
            taken.append(factors.popleft())
            size = rest
        elif factors and is_fixed(size, factors[0]) and size and factors[0] % size == 0:
            factors[0] //= size
            return layout_of(*taken, size)
        else:
            factors.extendleft(reversed(taken))
            return None
    return layout_of(*taken)


@rule(Opcode.RESHAPE)
def reshape(padder: Padder, it: Instruction, x: Padded) -> Result:
    factors = deque(layout_of(*(n for size, layout in zip(x.shape, x.layouts) for n in layout or [size])))
    layouts: list[Layout] = []
    while len(layouts) < it.rank and (layout := _next_layout(factors, it.shape[len(layouts)])) is not None:
        layouts.append(layout)
    if len(layouts) == it.rank and not factors:
        return hlo.reshape(x.value, padder.stored_shape(it.shape)), layouts
    shape, rest = (*it.shape[: len(layouts)], math.prod(factors)), it.shape[len(layouts) :]
    merged = Padded(hlo.reshape(x.value, padder.stored_shape(shape)), shape, (*layouts, tuple(factors)))
    return padder.rearranged(merged, rest), layouts + _plain(rest)


@rule(Opcode.TRANSPOSE)
def transpose(padder: Padder, it: Instruction, x: Padded) -> Result:
    return it.replace([x.value]), [x.layouts[axis] for axis in it.permutation]


@rule(Opcode.SLICE)
def slice_(padder: Padder, it: Instruction, x: Padded) -> Result:
    for axis, (start, stop, step, size) in enumerate(zip(it.starts, it.stops, it.steps, it.shape)):
        if (start, stop, step) == (0, x.shape[axis], 1):
            continue
        x = padder.ordered(x, axis)
        padder.mix(stop)
        if is_fixed(start):
            x = x.with_axis(axis, hlo.slice_axis(x.value, axis, start, padder.capacity(stop), step), size)
        else:
            x = padder.taken(x, axis, padder.true(start) + padder.positions(size) * padder.true(step), size)
    return x.value, x.layouts


@rule(Opcode.CONCATENATE)
def concatenate(padder: Padder, it: Instruction, *operands: Padded) -> Result:
    axis, size = it.axis, it.shape[it.axis]
    pieces = [padder.ordered(x, axis) for x in padder.aligned(operands, _other_axes(operands[0], [axis]))]
    result = hlo.concatenate(_values(pieces), axis)
    start = 0
    for piece in pieces:
        if not is_fixed(start):
            sources = padder.positions(size) - padder.true(start)
            result = where(sources >= 0, axis, padder.taken(piece, axis, sources, size).value, result)
        start += piece.shape[axis]
    return result, pieces[0].with_axis(axis, result, size).layouts


@rule(Opcode.PAD)
def pad(padder: Padder, it: Instruction, x: Padded, fill: Padded) -> Result:
    edges = [(0, 0)] * it.rank
    for axis, (low, high, gap) in enumerate(zip(it.low, it.high, it.interior)):
        if (low, high, gap) != (0, 0, 0):
            _need_fixed(it, gap, low * gap)
            x, edges[axis] = padder.edged(x, axis, (low, high), fill.value)
            x = x.with_axis(axis, x.value, x.shape[axis])
    result = hlo.pad(x.value, fill.value, [low for low, _ in edges], [high for _, high in edges], it.interior)
    return result, _resized(x, it.shape)


def _resized(x: Padded, shape: Sequence[Extent]) -> list[Layout]:
    """The layouts of a result whose axes are those of `x`, which is ordered along those that change in size."""
    return [layout if old == new else layout_of(new) for layout, old, new in zip(x.layouts, x.shape, shape)]


@rule(Opcode.REVERSE)
def reverse(padder: Padder, it: Instruction, x: Padded) -> Result:
    for axis in it.axes:
        x = padder.reversed(x, axis)
    return x.value, x.layouts


def _clamped(padder: Padder, it: Instruction, start: Padded, last: Extent) -> Value:
    return hlo.clamp(_signed(it, start), 0, padder.true(last, start.value.dtype))


@rule(Opcode.DYNAMIC_SLICE)
def dynamic_slice(padder: Padder, it: Instruction, x: Padded, *starts: Padded) -> Result:
    for axis, (whole, size) in enumerate(zip(x.shape, it.shape)):
        if whole != size and not is_fixed(whole, size):
            start = hlo.convert(_clamped(padder, it, starts[axis], whole - size), I32)
            x = padder.taken(x, axis, start + padder.positions(size), size)
    return hlo.dynamic_slice(x.value, _values(starts), padder.stored_shape(it.shape)), _resized(x, it.shape)


@rule(Opcode.DYNAMIC_UPDATE_SLICE)
def dynamic_update_slice(padder: Padder, it: Instruction, x: Padded, update: Padded, *starts: Padded) -> Result:
    offsets = _values(starts)
    partial = [axis for axis, size in enumerate(update.shape) if size != x.shape[axis]]
    for axis in partial:
        _need_fixed(it, update.shape[axis])
        offsets[axis] = _clamped(padder, it, starts[axis], x.shape[axis] - update.shape[axis])
    x, update = padder.aligned([padder.ordered(x, *partial), update], _other_axes(x, partial))
    return hlo.dynamic_update_slice(x.value, update.value, offsets), x.layouts


@rule(Opcode.GATHER)
def gather(padder: Padder, it: Instruction, x: Padded, *operands: Padded) -> Result:
    axes = range(it.axis, it.axis + len(operands))
    x, indices = padder.ordered(x, *axes), padder.aligned(operands, range(len(operands[0].shape)))
    positions = [
        index.value if is_fixed(x.shape[axis]) else _clamped(padder, it, index, x.shape[axis] - 1)
        for axis, index in zip(axes, indices)
    ]
    return it.replace([x.value, *positions]), x.layouts[: axes.start] + indices[0].layouts + x.layouts[axes.stop :]


@rule(Opcode.SCATTER)
def scatter(padder: Padder, it: Instruction, *operands: Padded) -> Result:
    x, updates, first, *others = (padder.ordered(x, *range(len(x.shape))) for x in operands)
    dropping = padder.masked(replace(first, value=_signed(it, first)), range(len(first.shape)), -1)
    return it.replace(_values([x, updates, dropping, *others])), x.layouts


@rule(Opcode.DOT)
def dot(padder: Padder, it: Instruction, *operands: Padded) -> Result:
    left, right = padder.aligned(operands, range(it.rank - 2))
    # Both sides, since the padding may hold NaN.
    left, right = padder.masked(left, [it.rank - 1], 0), padder.masked(right, [it.rank - 2], 0)
    return hlo.dot(left.value, right.value), left.layouts[:-1] + right.layouts[-1:]


@rule(Opcode.CONVOLUTION)
def convolution(padder: Padder, it: Instruction, x: Padded, kernel: Padded) -> Result:
    _need_fixed(it, *kernel.shape, *it.strides, *it.dilation, *it.input_dilation, it.groups)
    padding = list(it.padding)
    for axis, (edges, gap) in enumerate(zip(it.padding, it.input_dilation)):
        _need_fixed(it, edges[0] * (gap - 1))
        # Also where no window reaches the padding, as Winograd's tiles do.
        x, padding[axis] = padder.edged(x, 1 + axis, edges, 0)
    return it.replace([x.value, kernel.value], padding=tuple(padding)), [x.layouts[0], *_plain(it.shape[1:])]


@rule(Opcode.REDUCE)
def reduce(padder: Padder, it: Instruction, *operands: Padded) -> Result:
    count = len(operands) // 2
    kept, identities = _other_axes(operands[0], it.axes), _values(operands[count:])
    xs = [padder.masked(x, it.axes, fill) for x, fill in zip(padder.aligned(operands[:count], kept), identities)]
    return it.replace([*_values(xs), *identities]).unpack(), [xs[0].layouts[axis] for axis in kept]


@rule(Opcode.REDUCE_WINDOW)
def reduce_window(padder: Padder, it: Instruction, *operands: Padded) -> Result:
    _need_fixed(it, *it.window, *it.strides, *it.dilation)
    count, padding = len(operands) // 2, list(it.padding)
    sliding = [axis for axis, form in enumerate(zip(it.window, it.strides, it.padding)) if form != (1, 1, (0, 0))]
    xs, identities = padder.aligned(operands[:count], _other_axes(operands[0], sliding)), _values(operands[count:])
    for axis in sliding:
        for position, fill in enumerate(identities):
            xs[position], padding[axis] = padder.edged(xs[position], axis, it.padding[axis], fill)
    result = it.replace([*_values(xs), *identities], padding=tuple(padding))
    return result.unpack(), _resized(xs[0], it.unpack()[0].shape)


@rule(Opcode.SCAN)
def scan(padder: Padder, it: Instruction, x: Padded) -> Result:
    x = padder.ordered(x, it.axis)
    if not it.reverse or is_fixed(x.shape[it.axis]):
        return it.replace([x.value]), x.layouts
    totals = it.replace([padder.reversed(x, it.axis).value], reverse=False)
    return padder.reversed(replace(x, value=totals), it.axis).value, x.layouts


@rule(Opcode.SORT)
def sort(padder: Padder, it: Instruction, *operands: Padded) -> Result:
    _need_fixed(it, operands[0].shape[-1])
    xs = padder.aligned(operands, range(len(operands[0].shape)))
    return it.replace(_values(xs)).unpack(), xs[0].layouts


@rule(Opcode.TOP_K)
def top_k(padder: Padder, it: Instruction, x: Padded) -> Result:
    _need_fixed(it, it.k)
    x = padder.masked(x, [len(x.shape) - 1], dtypes.lowest(x.value.dtype))
    return hlo.top_k(x.value, it.k), [*x.layouts[:-1], layout_of(it.k)]


@rule(Opcode.LIST_NEW)
def list_new(padder: Padder, it: Instruction, length: Padded) -> Result:
    element = TensorType(it.element.dtype, padder.stored_shape(it.element.shape))
    return hlo.list_new(element, length.value), _plain(it.element.shape)


@rule(Opcode.LIST_FROM_TENSOR)
def list_from_tensor(padder: Padder, it: Instruction, x: Padded) -> Result:
    items, length = hlo.list_from_tensor(padder.plain(x)), x.shape[0]
    return items if is_fixed(length) else hlo.list_resize(items, padder.true(length)), _plain(x.shape[1:])


@rule(Opcode.LIST_TO_TENSOR)
def list_to_tensor(padder: Padder, it: Instruction, items: Padded) -> Result:
    padder.mix(it.length)
    return hlo.list_to_tensor(items.value, padder.capacity(it.length)), _plain(it.shape)


@rule(Opcode.LIST_LENGTH, Opcode.LIST_GET, Opcode.LIST_SET, Opcode.LIST_RESIZE)
def list_access(padder: Padder, it: Instruction, *operands: Padded) -> Result:
    return it.replace(map(padder.plain, operands)), () if it.opcode is Opcode.LIST_LENGTH else operands[0].layouts
