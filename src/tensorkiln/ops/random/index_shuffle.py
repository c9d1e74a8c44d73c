"""A permutation that is never stored: the Simon cipher is applied to an index until it falls in range again."""

from __future__ import annotations

import math
from collections import defaultdict

import numpy as np

from tensorkiln.dtypes import INDICES, U32, U64, Array
from tensorkiln.hlo import Value
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.registry import HostKernels
from tensorkiln.ops.shape_rules import ResultShape
from tensorkiln.support import deadlines

host_op = HostKernels(__name__)

_TYPES = INDICES | {U32, U64}
_MIN_WIDTH = 8  # of a word, which is half a block
_MAX_ROUNDS = 1000
_ROUND_BITS = 0x7369F885192C0EF5
_SPARSE_RANGE = 1 << 12  # Below this, so few of the narrowest blocks are in range that walks are long.


def _rotated(x: Array, distance: int, width: int) -> Array:
    return (x << distance | x >> width - distance) & (1 << width) - 1


def _round_keys(seed: list[int], width: int, rounds: int) -> list[Array]:
    mask = (1 << width) - 1
    keys = [np.array([word & mask], U64) for word in seed]
    for number in range(rounds - len(seed)):
        mixed = _rotated(keys[-1], width - 3, width) ^ _rotated(keys[-1], width - 4, width)
        keys.append(keys[-3] ^ mixed ^ (mask - 3 | (_ROUND_BITS & mask) >> number & 1))
    return keys


def _encrypted(blocks: Array, keys: list[Array], width: int) -> Array:
    other, mixed = (blocks >> width) & (1 << width) - 1, blocks & (1 << width) - 1
    for key in keys:
        scrambled = _rotated(mixed, 1, width) & _rotated(mixed, 8, width) ^ _rotated(mixed, 2, width)
        other, mixed = mixed, other ^ scrambled ^ key
    return other << width | mixed


def _shuffled(indices: Array, seed: list[int], last: int, rounds: int) -> Array:
    width = max(math.ceil(math.log2(last or 1) / 2), _MIN_WIDTH)
    keys = _round_keys(seed, width, rounds)
    if last < _SPARSE_RANGE:
        # Each pass doubles the steps that every block has taken, unless it has arrived.
        ends = _encrypted(np.arange(1 << 2 * width, dtype=U64), keys, width).astype(np.intp)
        while (ends[indices] > last).any():
            ends = np.where(ends > last, ends[ends], ends)
        return ends[indices]
    results = _encrypted(indices, keys, width)
    while (outside := np.flatnonzero(results > last)).size:
        results[outside] = _encrypted(results[outside], keys, width)
    return results


@host_op(
    "RandomIndexShuffle",
    inputs=["index: dtype", "seed: Tseed", "max_index: dtype"],
    outputs=["output: dtype"],
    attrs={"rounds": 4},
    dtype=_TYPES,
    Tseed=_TYPES,
)
def index_shuffle(index: Array, seed: Array, max_index: Array, *, rounds: int) -> Array:
    require(
        rounds in range(4, _MAX_ROUNDS + 1, 2), f"rounds is {rounds}, but must be even, and from 4 to {_MAX_ROUNDS}"
    )
    count = max(index.size, max_index.size, seed.size // 3)
    shapes = index.shape, seed.shape[:-1], max_index.shape
    fits = seed.shape[-1:] == (3,) and set(shapes) <= {(), (count,)}
    found = f"{list(index.shape)}, {list(seed.shape)} and {list(max_index.shape)}"
    require(
        fits, f"index, seed and max_index have shapes {found}, but must have [], [3] and [], or one row for each index"
    )
    require(((index >= 0) & (index <= max_index)).all(), "each index must be in [0, max_index]")
    indices, lasts = (np.broadcast_to(x.astype(U64), count) for x in (index, max_index))
    groups = defaultdict(list)
    for place, key in enumerate(np.column_stack([lasts, np.broadcast_to(seed.astype(U32), (count, 3))]).tolist()):
        groups[*key].append(place)
    results = np.empty(count, index.dtype)
    for (last, *words), places in groups.items():
        deadlines.check()
        results[places] = _shuffled(indices[places], words, last, rounds)
    return results.reshape(max(shapes))


@host_op.shapes("RandomIndexShuffle")
def shuffled_shape(index: Value, seed: Value, max_index: Value) -> ResultShape:
    return index.shape or max_index.shape or seed.shape[:-1]
