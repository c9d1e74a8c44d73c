"""The primitives that move data."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array
from tensorkiln.hlo.evaluator.interpreter import rule, vectorized
from tensorkiln.hlo.ir import Instruction
from tensorkiln.hlo.opcodes import Opcode
from tensorkiln.hlo.types import Shape


def subarray(x: Array, index: Iterable[Any]) -> Array:
    """`x[index]`, as an array even when no axis is left."""
    key: Any = (*index, ...)
    return x[key]


def _spread(x: Array, shape: Shape, axes: Sequence[int]) -> Array:
    return np.broadcast_to(x.reshape([size if axis in axes else 1 for axis, size in enumerate(shape)]), shape)


@rule(Opcode.IOTA)
def iota(instruction: Instruction) -> Array:
    counts = np.arange(instruction.shape[instruction.axis]).astype(instruction.dtype)
    return _spread(counts, instruction.shape, [instruction.axis])


@rule(Opcode.BROADCAST)
def broadcast(instruction: Instruction, x: Array) -> Array:
    return _spread(x, instruction.sizes, instruction.axes)


@rule(Opcode.RESHAPE)
def reshape(instruction: Instruction, x: Array) -> Array:
    return x.reshape(instruction.sizes)


@rule(Opcode.TRANSPOSE)
def transpose(instruction: Instruction, x: Array) -> Array:
    return x.transpose(instruction.permutation)


@rule(Opcode.SLICE)
def slice_(instruction: Instruction, x: Array) -> Array:
    return subarray(x, map(slice, instruction.starts, instruction.stops, instruction.steps))


@rule(Opcode.CONCATENATE)
def concatenate(instruction: Instruction, *pieces: Array) -> Array:
    return np.concatenate(pieces, instruction.axis)


def padded(x: Array, fill: Any, low: Sequence[int], high: Sequence[int], interior: Sequence[int]) -> Array:
    if not any((*low, *high, *interior)):
        return x
    sizes, sources, targets = [], [], []
    for size, before, after, gap in zip(x.shape, low, high, interior):
        step = gap + 1
        sizes.append(max(before + size + max(size - 1, 0) * gap + after, 0))
        first = max(-(before // step), 0)
        count = max(min(size, -((before - sizes[-1]) // step)) - first, 0)
        sources.append(slice(first, first + count))
        targets.append(slice(before + first * step, before + (first + count) * step, step))
    result = np.full(sizes, fill, x.dtype)
    result[tuple(targets)] = x[tuple(sources)]
    return result


@rule(Opcode.PAD)
def pad(instruction: Instruction, x: Array, fill: Array) -> Array:
    return padded(x, fill, instruction.low, instruction.high, instruction.interior)


@rule(Opcode.REVERSE)
def reverse(instruction: Instruction, x: Array) -> Array:
    return np.flip(x, instruction.axes)


def _window(x: Array, starts: Sequence[Array], sizes: Shape) -> tuple[Any, ...]:
    firsts = [max(min(int(start), whole - size), 0) for start, whole, size in zip(starts, x.shape, sizes)]
    return (*(slice(first, first + size) for first, size in zip(firsts, sizes)), ...)


@rule(Opcode.DYNAMIC_SLICE)
def dynamic_slice(instruction: Instruction, x: Array, *starts: Array) -> Array:
    return x[_window(x, starts, instruction.sizes)]


@rule(Opcode.DYNAMIC_UPDATE_SLICE)
def dynamic_update_slice(instruction: Instruction, x: Array, update: Array, *starts: Array) -> Array:
    result = x.copy()
    result[_window(x, starts, update.shape)] = update
    return result


@rule(Opcode.GATHER)
def gather(instruction: Instruction, x: Array, *indices: Array) -> Array:
    if not x.size:
        return dtypes.zeros(instruction.shape, x.dtype)
    sizes = x.shape[instruction.axis :]
    clamped = [np.where(at >= size, size - 1, np.maximum(at, 0).astype(np.intp)) for at, size in zip(indices, sizes)]
    return subarray(x, [*[slice(None)] * instruction.axis, *clamped])


@rule(Opcode.SCATTER)
def scatter(instruction: Instruction, x: Array, updates: Array, *indices: Array) -> Array:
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
    combine = vectorized(instruction.combiner)
    for chosen in np.split(by_round, np.cumsum(np.bincount(rounds))[:-1]):
        (result[targets[chosen]],) = combine(result[targets[chosen]], rows[chosen])
    return result.reshape(x.shape)
