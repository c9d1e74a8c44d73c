"""The primitives that combine or order many elements."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType
from tensorkiln.hlo.contractions import Contraction, Layout
from tensorkiln.hlo.evaluator.elementwise import widen
from tensorkiln.hlo.evaluator.interpreter import Datum, one_or_all, rule, vectorized
from tensorkiln.hlo.evaluator.movement import padded, subarray
from tensorkiln.hlo.ir import FUNCTIONS, Apply, Computation
from tensorkiln.hlo.primitives import (
    SUM_BLOCK,
    Convolution,
    Dot,
    Fft,
    FftType,
    Reduce,
    ReduceWindow,
    Scan,
    Sort,
    TopK,
    Window,
)
from tensorkiln.hlo.sizes import fixed_shape
from tensorkiln.hlo.types import Shape


def _as_ufunc(reducer: Computation) -> np.ufunc | None:
    """Finds the NumPy ufunc that does just what `reducer` does, if there is one."""
    root = reducer.results[0]
    is_plain = root.operands == reducer.parameters and root.dtype not in dtypes.NARROW_FLOATS
    function = root.function.evaluate if is_plain and isinstance(root, Apply) else None
    return function if isinstance(function, np.ufunc) else None


@rule(Dot)
def dot(it: Dot, left: Array, right: Array) -> Array:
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
    for tap in np.ndindex(fixed_shape(window)):
        bounds = zip(tap, positions, strides, dilation)
        yield tap, subarray(x, (slice(at * gap, at * gap + count * step, step) for at, count, step, gap in bounds))


def convolve(x: Array, filters: Array, window: Window, shape: Shape) -> Array:
    """Takes the filters as [groups, taps * inputs, outputs]."""
    groups, _, outputs = filters.shape
    if not math.prod(shape) or not filters.size:
        return np.zeros(shape, x.dtype)
    low, high = zip((0, 0), *window.padding, (0, 0))
    x, depth = padded(x, 0, low, high, [0] * x.ndim), x.shape[-1] // groups
    total = np.zeros((math.prod(shape[:-1]), groups, outputs), _total_dtype(x.dtype))
    taps = _taps(x, (1, *window.sizes), shape[:-1], (1, *window.strides), (1, *window.dilation))
    for number, (_, inputs) in enumerate(taps):
        weights = filters[:, number * depth : (number + 1) * depth]
        if depth == 1:
            total += inputs.reshape(-1, groups, 1) * weights[:, 0]
        else:
            total += _matmul(inputs.reshape(-1, groups, depth).swapaxes(0, 1), weights).swapaxes(0, 1)
    return total.astype(x.dtype).reshape(shape)


@rule(Convolution)
def convolution(it: Convolution, x: Array, kernel: Array) -> Array:
    edges = [0] * x.ndim
    spread = padded(widen(x), 0, edges, edges, (0, *(gap - 1 for gap in it.input_dilation), 0))
    filters = widen(kernel).reshape(math.prod(kernel.shape[:-1]), it.groups, kernel.shape[-1] // it.groups)
    return convolve(spread, filters.swapaxes(0, 1), it.window, it.shape)


def _laid_out(stored: Array, layout: Layout) -> Array:
    *others, last = np.indices(fixed_shape(layout.shape), sparse=True)
    offsets = sum(at * int(stride) for at, stride in zip(others, layout.strides)) + int(layout.offset)
    panel, column = divmod(last, layout.panel) if layout.panel else (0, last)
    return np.asarray(stored.ravel()[offsets + panel * int(layout.panel_stride) + column * int(layout.strides[-1])])


@rule(Contraction)
def contraction(it: Contraction, left: Array, right: Array, *terms: Array) -> Array:
    left, right = _laid_out(left, it.left), _laid_out(right, it.right)
    if it.paired:
        low, high = (_contract(it, _half(left, i, it.dtype), _half(right, i, it.dtype)) for i in range(2))
        return np.asarray(low + high)
    right = right.astype(it.dtype, copy=False)
    for i, name in enumerate(it.steps):
        right = FUNCTIONS[name].evaluate(right, terms[0][i, : right.shape[-1]])
    return _contract(it, left, right)


def _half(pairs: Array, which: int, dtype: DType) -> Array:
    return pairs[..., None].view(f"{pairs.dtype.kind}{pairs.itemsize // 2}")[..., which].astype(dtype)


def _contract(it: Contraction, left: Array, right: Array) -> Array:
    if not it.window:
        return _matmul(left, right)
    edges = [0] * left.ndim
    image = padded(left, 0, edges, edges, (0, *it.image_gaps, 0))
    return convolve(image, right.reshape(fixed_shape([it.batch, it.depth, it.columns])), it.window, it.shape)


def _filled(shape: Shape, values: Sequence[Array]) -> list[Array]:
    return [np.broadcast_to(value, fixed_shape(shape)) for value in values]


@rule(Reduce)
def reduce(it: Reduce, *operands: Array) -> Datum:
    xs, identities = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    axes, shape = it.axes, it.result_shape
    count = math.prod(xs[0].shape[axis] for axis in axes)
    rows = [np.moveaxis(x, axes, range(-len(axes), 0)).reshape((*shape, count)) for x in xs]
    if ufunc := _as_ufunc(it.reducer):
        # NumPy sums pairwise only along a contiguous axis.
        return ufunc.reduce(np.ascontiguousarray(rows[0]), -1, xs[0].dtype, initial=identities[0][()])
    combine, totals = vectorized(it.reducer), _filled(shape, identities)
    while count:
        if count % 2:
            totals = combine(*totals, *(row[..., -1] for row in rows))
        count //= 2
        rows = combine(*(row[..., :count] for row in rows), *(row[..., count : 2 * count] for row in rows))
    return one_or_all(totals)


@rule(ReduceWindow)
def reduce_window(it: ReduceWindow, *operands: Array) -> Datum:
    xs, identities = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    shape, combine = it.result_shape, vectorized(it.reducer)
    low, high = ([pair[side] for pair in it.window.padding] for side in (0, 1))
    geometry = it.window.sizes, shape, it.window.strides, it.window.dilation
    taps = [_taps(padded(x, fill, low, high, [0] * x.ndim), *geometry) for x, fill in zip(xs, identities)]
    totals = _filled(shape, identities)
    for elements in zip(*taps):
        totals = combine(*totals, *(values for _, values in elements))
    return one_or_all(totals)


@rule(Scan)
def scan(it: Scan, x: Array) -> Array:
    result = x.copy()
    rows = np.moveaxis(result, it.axis, 0)[:: -1 if it.reverse else 1]
    if ufunc := _as_ufunc(it.reducer):
        rows[...] = ufunc.accumulate(rows, 0, x.dtype)
        return result
    combine = vectorized(it.reducer)
    for i in range(1, len(rows)):
        (rows[i, ...],) = combine(rows[i - 1, ...], rows[i, ...])
    return result


@rule(Sort)
def sort(it: Sort, *xs: Array) -> Datum:
    """A bitonic network over positions, whose ties go to the lower position."""
    length, less = xs[0].shape[-1], vectorized(it.comparator)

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


@rule(Fft)
def fft(it: Fft, real: Array, *imag: Array) -> Array:
    if it.kind is FftType.RFFT:
        result = np.fft.rfft(real.astype(dtypes.F64), it.length, it.axis)
    else:
        z = real.astype(dtypes.C128)
        (z.imag,) = imag
        if it.kind is FftType.IRFFT:
            return np.fft.irfft(z, it.length, it.axis).astype(it.dtype)
        result = (np.fft.fft if it.kind is FftType.FFT else np.fft.ifft)(z, it.length, it.axis)
    return np.stack([result.real, result.imag], -1).astype(it.dtype)


@rule(TopK)
def top_k(it: TopK, x: Array) -> Datum:
    # Ascending over the reversed row and then reversed again, which keeps ties in order and puts NaN first.
    order = x.shape[-1] - 1 - np.argsort(widen(x)[..., ::-1], kind="stable")[..., ::-1][..., : it.k]
    return np.take_along_axis(x, order, -1), order.astype(dtypes.I32)
