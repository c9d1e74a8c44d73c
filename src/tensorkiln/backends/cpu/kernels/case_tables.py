"""Tables of Unicode's case mappings, made from what Python's `str` does."""

from __future__ import annotations

import sys
from enum import IntEnum
from functools import cache
from typing import NamedTuple

import numpy as np

from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import I64, U16, U32, Array

SIGMA, FINAL_SIGMA = map(ord, "\N{GREEK CAPITAL LETTER SIGMA}\N{GREEK SMALL LETTER FINAL SIGMA}")
# The other planes hold only ideographs and private characters.
_PROBED = range(1, 0xD800), range(0xE000, 0x20000), range(0xE0000, 0xE1000)
_BLOCK_BITS = 7


class Role(IntEnum):
    """What a character means for a sigma near it, which is final after a cased one unless another follows."""

    UNCASED = 0
    CASED = 1
    IGNORABLE = 2


class Mapping(NamedTuple):
    offset: k.Number  # of the first code point that it becomes
    further: k.Number  # up to two more, of 16 bits each and the lowest first
    role: k.Number


def _changed(points: Array, before: str, after: str, to_upper: bool) -> tuple[Array, Array]:
    """Changes the case of each code point in a context. Gives all the results, and where each starts."""
    probes = np.tile(np.array([*map(ord, f"{before}?{after}\0")], "<u4"), (len(points), 1))
    probes[:, len(before)] = points
    characters = probes.tobytes().decode("utf-32-le")
    changed = characters.upper() if to_upper else characters.lower()
    results = np.frombuffer(f"{changed}\0".encode("utf-32-le"), "<u4").astype(I64)
    return results, np.concatenate([[0], np.flatnonzero(results == 0)[: len(points) - 1] + 1])


def _roles(points: Array) -> Array:
    def keeps_sigma_final(after: str) -> Array:
        results, starts = _changed(points, f"a{chr(SIGMA)}", after, False)
        return np.asarray(results[starts + 1] == FINAL_SIGMA)

    return np.select([~keeps_sigma_final(""), ~keeps_sigma_final("a")], [Role.CASED, Role.IGNORABLE], Role.UNCASED)


@cache
def _tables(to_upper: bool) -> tuple[bytes, bytes, bytes]:
    """Gives the number of each block of code points, the number of each mapping in those blocks, and the mappings."""
    points = np.concatenate([np.arange(x.start, x.stop) for x in _PROBED])
    results, starts = _changed(points, "", "", to_upper)
    further = np.where(results[starts + 1] > 0, results[starts + 1] | results[starts + 2] << 16, 0)
    packed = (results[starts] - points) << 34 | (0 if to_upper else _roles(points)) << 32 | further
    mappings = np.unique(packed)
    numbers = np.full(sys.maxunicode + 1, np.searchsorted(mappings, 0), U16)
    numbers[points] = np.searchsorted(mappings, packed)
    blocks: dict[bytes, int] = {}
    index = [blocks.setdefault(block.tobytes(), len(blocks)) for block in numbers.reshape(-1, 1 << _BLOCK_BITS)]
    return bytes(index), b"".join(blocks), mappings.tobytes()


def look_up(point: k.Number, to_upper: bool) -> Mapping:
    index, blocks, mappings = map(k.static_bytes, _tables(to_upper))
    block = k.convert(index[point >> _BLOCK_BITS], I64)
    packed = mappings.cast(I64)[blocks.cast(U16)[block << _BLOCK_BITS | point & (1 << _BLOCK_BITS) - 1]]
    return Mapping(packed >> 34, k.convert(k.convert(packed, U32), I64), packed >> 32 & 3)
