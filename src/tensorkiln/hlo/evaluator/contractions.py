"""The primitives that combine or order many elements."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType
from tensorkiln.hlo.evaluator.elementwise import FUNCTIONS, widen
from tensorkiln.hlo.evaluator.interpreter import one_or_all, rule, vectorized
from tensorkiln.hlo.evaluator.movement import padded, subarray
from tensorkiln.hlo.ir import Computation, Instruction
from tensorkiln.hlo.opcodes import SUM_BLOCK, Opcode
from tensorkiln.hlo.types import Shape


def _result_shape(instruction: Instruction) -> Shape:
    return instruction.unpack()[0].shape


def _as_ufunc(reducer: Computation) -> np.ufunc | None:
    """The NumPy ufunc that does just what `reducer` does, if there is one."""
    root = reducer.results[0]
    function = FUNCTIONS.get(root.opcode)
    plain = root.operands == reducer.parameters and root.dtype not in dtypes.NARROW_FLOATS
    return function if plain and isinstance(function, np.ufunc) else None


@rule(Opcode.DOT)
def dot(instruction: Instruction, left: Array, right: Array) -> Array:
    return _matmul(widen(left), widen(right))


def _total_dtype(dtype: DType) -> DType:
    return dtypes.F64 if dtype == dtypes.F32 else dtypes.C128 if dtype == dtypes.C64 else dtype


def _matmul(left: Array, right: Array) -> Array:
    """Sums in blocks, which NumPy does only for some shapes and strides."""
    depth = left.shape[-1]
    if depth <= SUM_BLOCK or left.dtype not in dtypes.INEXACT:
        return left @ right
    total = np.zeros((*left.shape[:-1], right.shape[-1]), _total_dtype(left.dtype))
    for start in range(0, depth, SUM_BLOCK):
        total += left[..., start : start + SUM_BLOCK] @ right[..., start : start + SUM_BLOCK, :]
    return total.astype(left.dtype)


def _taps(x: Array, window: Shape, positions: Shape, strides: Shape, dilation: Shape) -> Iterator[tuple[Shape, Array]]:
    """Each place in the window, and the elements of the padded `x` that it meets."""
    for tap in np.ndindex(window):
        bounds = zip(tap, positions, strides, dilation)
        yield tap, subarray(x, (slice(at * gap, at * gap + count * step, step) for at, count, step, gap in bounds))


@rule(Opcode.CONVOLUTION)
def convolution(instruction: Instruction, x: Array, kernel: Array) -> Array:
    if not instruction.size or not kernel.size:
        return np.zeros(instruction.shape)
    low, high = zip((0, 0), *instruction.padding, (0, 0))
    x = padded(widen(x), 0, low, high, (0, *(gap - 1 for gap in instruction.input_dilation), 0))
    groups, depth = instruction.groups, kernel.shape[-2]
    strides, dilation = (1, *instruction.strides), (1, *instruction.dilation)
    total = np.zeros((instruction.size // kernel.shape[-1], groups, kernel.shape[-1] // groups), _total_dtype(x.dtype))
    for tap, inputs in _taps(x, (1, *kernel.shape[:-2]), instruction.shape[:-1], strides, dilation):
        weights = widen(kernel[tap[1:]]).reshape(depth, groups, -1)
        if depth == 1:
            total += inputs.reshape(-1, groups, 1) * weights[0]
        else:
            total += _matmul(inputs.reshape(-1, groups, depth).swapaxes(0, 1), weights.swapaxes(0, 1)).swapaxes(0, 1)
    return total.astype(x.dtype).reshape(instruction.shape)


def _filled(shape: Shape, values: Sequence[Array]) -> list[Array]:
    return [np.broadcast_to(value, shape) for value in values]


@rule(Opcode.REDUCE)
def reduce(instruction: Instruction, *operands: Array) -> Any:
    xs, identities = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    axes, shape = instruction.axes, _result_shape(instruction)
    count = math.prod(xs[0].shape[axis] for axis in axes)
    rows = [np.moveaxis(x, axes, range(-len(axes), 0)).reshape((*shape, count)) for x in xs]
    if ufunc := _as_ufunc(instruction.reducer):
        # NumPy sums pairwise only along a contiguous axis.
        return ufunc.reduce(np.ascontiguousarray(rows[0]), -1, xs[0].dtype, initial=identities[0][()])
    combine, totals = vectorized(instruction.reducer), _filled(shape, identities)
    while count:
        if count % 2:
            totals = combine(*totals, *(row[..., -1] for row in rows))
        count //= 2
        rows = combine(*(row[..., :count] for row in rows), *(row[..., count : 2 * count] for row in rows))
    return one_or_all(totals)


@rule(Opcode.REDUCE_WINDOW)
def reduce_window(instruction: Instruction, *operands: Array) -> Any:
    xs, identities = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    shape, combine = _result_shape(instruction), vectorized(instruction.reducer)
    low, high = ([pair[side] for pair in instruction.padding] for side in (0, 1))
    geometry = instruction.window, shape, instruction.strides, instruction.dilation
    taps = [_taps(padded(x, fill, low, high, [0] * x.ndim), *geometry) for x, fill in zip(xs, identities)]
    totals = _filled(shape, identities)
    for elements in zip(*taps):
        totals = combine(*totals, *(values for _, values in elements))
    return one_or_all(totals)


@rule(Opcode.SCAN)
def scan(instruction: Instruction, x: Array) -> Array:
    result = x.copy()
    rows = np.moveaxis(result, instruction.axis, 0)[:: -1 if instruction.reverse else 1]
    if ufunc := _as_ufunc(instruction.reducer):
        rows[...] = ufunc.accumulate(rows, 0, x.dtype)
        return result
    combine = vectorized(instruction.reducer)
    for i in range(1, len(rows)):
        (rows[i, ...],) = combine(rows[i - 1, ...], rows[i, ...])
    return result


@rule(Opcode.SORT)
def sort(instruction: Instruction, *xs: Array) -> Any:
    """A bitonic network over positions, whose ties go to the lower position."""
    length, less = xs[0].shape[-1], vectorized(instruction.comparator)

    def precedes(left: Array, right: Array) -> Array:
        return less(*(np.take_along_axis(x, side, -1) for x in xs for side in (left, right)))[0]

    positions = np.arange(length)
    order = np.broadcast_to(positions, xs[0].shape).copy()
    for stage in range(max(length - 1, 0).bit_length()):
        for mask in ((2 << stage) - 1, *(1 << bit for bit in reversed(range(stage)))):
            lower = positions[(positions < positions ^ mask) & (positions ^ mask < length)]
            a, b = order[..., lower], order[..., lower ^ mask]
            swap = precedes(b, a) | (~precedes(a, b) & (b < a))
            order[..., lower], order[..., lower ^ mask] = np.where(swap, b, a), np.where(swap, a, b)
    return one_or_all([np.take_along_axis(x, order, -1) for x in xs])


@rule(Opcode.TOP_K)
def top_k(instruction: Instruction, x: Array) -> Any:
    # Ascending over the reversed row and then reversed again, which keeps ties in order and puts NaN first.
    order = x.shape[-1] - 1 - np.argsort(widen(x)[..., ::-1], kind="stable")[..., ::-1][..., : instruction.k]
    return np.take_along_axis(x, order, -1), order.astype(dtypes.I32)
