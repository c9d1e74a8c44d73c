"""The routine of a permutation that is never stored."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from tensorkiln.dtypes import U32, U64, Array
from tensorkiln.hlo.ir import need
from tensorkiln.hlo.routines import Routine
from tensorkiln.hlo.types import Type
from tensorkiln.support import deadlines

MIN_WIDTH, MAX_WIDTH = 8, 32  # of a word, which is half a block
KEY_WORDS = 3
ROUND_BITS = 0x7369F885192C0EF5
_SPARSE_RANGE = 1 << 12  # Below this, so few of the narrowest blocks are in range that walks are long.


def _rotated(x: Array, distance: int, width: int) -> Array:
    return (x << distance | x >> width - distance) & (1 << width) - 1


def _round_keys(seed: list[int], width: int, rounds: int) -> list[Array]:
    mask = (1 << width) - 1
    keys = [np.array([word & mask], U64) for word in seed]
    for number in range(rounds - len(seed)):
        mixed = _rotated(keys[-1], width - 3, width) ^ _rotated(keys[-1], width - 4, width)
        keys.append(keys[-3] ^ mixed ^ (mask - 3 | (ROUND_BITS & mask) >> number & 1))
    return keys


def _encrypted(blocks: Array, keys: list[Array], width: int) -> Array:
    other, mixed = (blocks >> width) & (1 << width) - 1, blocks & (1 << width) - 1
    for key in keys:
        scrambled = _rotated(mixed, 1, width) & _rotated(mixed, 8, width) ^ _rotated(mixed, 2, width)
        other, mixed = mixed, other ^ scrambled ^ key
    return other << width | mixed


def _shuffled(indices: Array, seed: list[int], last: int, width: int, rounds: int) -> Array:
    keys = _round_keys(seed, width, rounds)
    if last < _SPARSE_RANGE and width == MIN_WIDTH:
        # Each pass doubles the steps that every block has taken, unless it has arrived.
        ends = _encrypted(np.arange(1 << 2 * width, dtype=U64), keys, width).astype(np.intp)
        while (ends[indices] > last).any():
            ends = np.where(ends > last, ends[ends], ends)
        return ends[indices]
    results = _encrypted(indices, keys, width)
    while (outside := np.flatnonzero(results > last)).size:
        deadlines.check()
        results[outside] = _encrypted(results[outside], keys, width)
    return results


class WalkCycles(Routine):
    """(indices, lasts, widths, keys). Applies the Simon cipher to each index until it is at most its last again.

    Each index has its own key and width of a word. Indices and widths are clamped.
    """

    rounds: int

    def infer(self) -> Type:
        count = self.operands[0].size
        self.need_operands(*[(U64, (count,))] * 3, (U32, (count, KEY_WORDS)))
        need(self.rounds >= KEY_WORDS, "{} cannot take {} rounds", self.opcode, self.rounds)
        return self.operands[0].tensor

    def evaluate(self, *operands: Array) -> Array:
        indices, lasts, widths, keys = operands
        groups, results = defaultdict(list), np.minimum(indices, lasts)
        for place, row in enumerate(np.column_stack([lasts, widths.clip(MIN_WIDTH, MAX_WIDTH), keys]).tolist()):
            groups[*row].append(place)
        for (last, width, *words), places in groups.items():
            deadlines.check()
            results[places] = _shuffled(results[places], words, last, width, self.rounds)
        return results
