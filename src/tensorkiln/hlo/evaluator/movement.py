"""The primitives that move data."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from types import EllipsisType

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array
from tensorkiln.hlo.evaluator.interpreter import rule, vectorized
from tensorkiln.hlo.ir import Broadcast, Reshape
from tensorkiln.hlo.primitives import (
    Concatenate,
    DynamicSlice,
    DynamicUpdateSlice,
    Gather,
    Iota,
    Pad,
    Reverse,
    Scatter,
    Slice,
    Transpose,
)
from tensorkiln.hlo.sizes import Dim, fixed_shape
from tensorkiln.hlo.types import Shape


def subarray(x: Array, index: Iterable[slice | Array]) -> Array:
    """`x[index]`, as an array even when no axis is left."""
    return x[(*index, ...)]


def _spread(x: Array, shape: Shape, axes: Sequence[int]) -> Array:
    return np.broadcast_to(
        x.reshape([size if axis in axes else 1 for axis, size in enumerate(shape)]), fixed_shape(shape)
    )


@rule(Iota)
def iota(it: Iota) -> Array:
    if not it.size:  # Its axis may still be long.
        return np.empty(fixed_shape(it.shape), it.dtype)
    counts = np.arange(int(it.shape[it.axis])).astype(it.dtype)
    return _spread(counts, it.shape, [it.axis])


@rule(Broadcast)
def broadcast(it: Broadcast, x: Array) -> Array:
    return _spread(x, it.shape, it.axes)


@rule(Reshape)
def reshape(it: Reshape, x: Array) -> Array:
    return x.reshape(it.shape)


@rule(Transpose)
def transpose(it: Transpose, x: Array) -> Array:
    return x.transpose(it.permutation)


@rule(Slice)
def slice_(it: Slice, x: Array) -> Array:
    return subarray(x, map(slice, it.starts, it.stops, it.steps))


@rule(Concatenate)
def concatenate(it: Concatenate, *pieces: Array) -> Array:
    return np.concatenate(pieces, it.axis)


def padded(x: Array, fill: Array | int, low: Sequence[Dim], high: Sequence[Dim], interior: Sequence[int]) -> Array:
    if not any((*low, *high, *interior)):
        return x
    sizes, sources, targets = [], [], []
    for size, before, after, gap in zip(x.shape, fixed_shape(low), fixed_shape(high), interior):
        step = gap + 1
        sizes.append(max(before + size + max(size - 1, 0) * gap + after, 0))
        first = max(-(before // step), 0)
        count = max(min(size, -((before - sizes[-1]) // step)) - first, 0)
        sources.append(slice(first, first + count))
        targets.append(slice(before + first * step, before + (first + count) * step, step))
    result = np.full(sizes, fill, x.dtype)
    result[tuple(targets)] = x[tuple(sources)]
    return result


@rule(Pad)
def pad(it: Pad, x: Array, fill: Array) -> Array:
    return padded(x, fill, it.low, it.high, it.interior)


@rule(Reverse)
def reverse(it: Reverse, x: Array) -> Array:
    return np.flip(x, it.axes)


def _window(x: Array, starts: Sequence[Array], sizes: Shape) -> tuple[slice | EllipsisType, ...]:
    firsts = [max(min(int(start), whole - size), 0) for start, whole, size in zip(starts, x.shape, sizes)]
    return (*(slice(first, first + size) for first, size in zip(firsts, sizes)), ...)


@rule(DynamicSlice)
def dynamic_slice(it: DynamicSlice, x: Array, *starts: Array) -> Array:
    return x[_window(x, starts, it.shape)]


@rule(DynamicUpdateSlice)
def dynamic_update_slice(it: DynamicUpdateSlice, x: Array, update: Array, *starts: Array) -> Array:
    result = x.copy()
    result[_window(x, starts, update.shape)] = update
    return result


@rule(Gather)
def gather(it: Gather, x: Array, *indices: Array) -> Array:
    if not x.size:
        return dtypes.zeros(fixed_shape(it.shape), x.dtype)
    sizes = x.shape[it.axis :]
    clamped = [np.where(at >= size, size - 1, np.maximum(at, 0).astype(np.intp)) for at, size in zip(indices, sizes)]
    return subarray(x, [*[slice(None)] * it.axis, *clamped])


@rule(Scatter)
def scatter(it: Scatter, x: Array, updates: Array, *indices: Array) -> Array:
    if not x.size or not updates.size:
        return x
    sizes = x.shape[: len(indices)]
    valid = np.logical_and.reduce([((at >= 0) & (at < size)).ravel() for at, size in zip(indices, sizes)])
    targets = np.ravel_multi_index([at.ravel()[valid].astype(np.intp) for at in indices], sizes)
    rows = updates.reshape(len(valid), -1)[valid]
    result = x.copy().reshape(-1, rows.shape[1])
    # Round n applies the nth update of every row at once.
    order = np.argsort(targets, kind="stable")
    rounds = np.arange(len(order)) - np.searchsorted(targets[order], targets[order])
    by_round = order[np.argsort(rounds, kind="stable")]
    combine = vectorized(it.combiner)
    for chosen in np.split(by_round, np.cumsum(np.bincount(rounds))[:-1]):
        (result[targets[chosen]],) = combine(result[targets[chosen]], rows[chosen])
    return result.reshape(x.shape)
