"""Tables of Unicode's decompositions and compositions, made from what Python's `unicodedata` does.

An item is a code point, with its combining class << `CLASS_SHIFT`, and `JOINS` if it can join an earlier character.
"""

from __future__ import annotations

import unicodedata
from functools import cache

import numpy as np

from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import I64, U16, U32
from tensorkiln.hlo import code_points
from tensorkiln.hlo.code_points import BLOCK_BITS
from tensorkiln.hlo.routines.normalization import decomposed

POINT_BITS, CLASS_SHIFT = 21, 24
POINT_MASK, JOINS = (1 << POINT_BITS) - 1, 1 << POINT_BITS
# Hangul syllables follow from arithmetic. The first of the trailing consonants stands for none.
LEADS, VOWELS, TRAILS, SYLLABLES = (
    range(0x1100, 0x1113),
    range(0x1161, 0x1176),
    range(0x11A7, 0x11C3),
    range(0xAC00, 0xD7A4),
)

# The rest holds only syllables, unified ideographs and private characters.
_PROBED = (
    range(1, 0x3400),
    range(0xA000, 0xAC00),
    range(0xF900, 0x20000),
    range(0x2F800, 0x2FB00),
    range(0xE0000, 0xE1000),
)
_LENGTH_BITS = 6


def _probed() -> list[str]:
    return [chr(point) for points in _PROBED for point in points]


@cache
def _compositions() -> list[tuple[int, int, int]]:
    """Lists each pair of code points with what it composes to, in order."""
    found = [(unicodedata.decomposition(x), x) for x in _probed() if not unicodedata.is_normalized("NFD", x)]
    pairs = [(parts.split(), x) for parts, x in found if unicodedata.is_normalized("NFC", x)]
    return sorted((int(first, 16), int(second, 16), ord(x)) for (first, second), x in pairs)


@cache
def _decompositions(is_compatible: bool, folds: bool) -> tuple[bytes, bytes, bytes]:
    """Gives the number of each block of code points, the entries of those blocks, and the items that they point to."""
    joining = {*(second for _, second, _ in _compositions()), *VOWELS, *TRAILS[1:]}
    characters, entries, items = _probed(), np.zeros(code_points.COUNT, U32), list[int]()
    for x, parts in zip(characters, decomposed("\0".join(characters), is_compatible, folds).split("\0")):
        if parts != x or unicodedata.combining(x) or ord(x) in joining:
            entries[ord(x)] = len(items) << _LENGTH_BITS | len(parts) + 1
            items += (unicodedata.combining(y) << CLASS_SHIFT | JOINS * (ord(y) in joining) | ord(y) for y in parts)
    blocks: dict[bytes, int] = {}
    numbers = [blocks.setdefault(block.tobytes(), len(blocks)) for block in entries.reshape(-1, 1 << BLOCK_BITS)]
    return np.array(numbers, U16).tobytes(), b"".join(blocks), np.array(items, U32).tobytes()


def decomposition(point: k.Number, is_compatible: bool, folds: bool) -> tuple[k.Pointer, k.Number]:
    """Gives a code point's u32 items and their number, which is -1 if the code point is its own item."""
    numbers, blocks, items = map(k.static_bytes, _decompositions(is_compatible, folds))
    block = k.convert(numbers.cast(U16)[point >> BLOCK_BITS], I64)
    entry = k.convert(blocks.cast(U32)[block << BLOCK_BITS | point & (1 << BLOCK_BITS) - 1], I64)
    return items.cast(U32) + (entry >> _LENGTH_BITS), (entry & (1 << _LENGTH_BITS) - 1) - 1


def is_among(point: k.Number, points: range) -> k.Number:
    return (point >= points.start) & (point < points.stop)


def composition(first: k.Number, second: k.Number) -> k.Number:
    """Gives what two code points compose to, or 0."""
    triples, result = _compositions(), k.Variable(0)
    with k.when(is_among(second, VOWELS) & is_among(first, LEADS)):
        result.value = SYLLABLES.start + ((first - LEADS.start) * len(VOWELS) + second - VOWELS.start) * len(TRAILS)
    with k.when(is_among(second, TRAILS[1:]) & is_among(first, SYLLABLES)):
        result.value = k.select(((first - SYLLABLES.start) % len(TRAILS)).eq(0), first + second - TRAILS.start, 0)
    with k.when(result.value.eq(0)):
        packed = np.array([(a << POINT_BITS | b) << POINT_BITS | c for a, b, c in triples], I64)
        table, key, at = k.static_bytes(packed.tobytes()).cast(I64), first << POINT_BITS | second, k.constant(0)
        for bit in reversed(range(len(triples).bit_length())):
            later = k.minimum(at + (1 << bit), len(triples) - 1)
            at = k.select(table[later] >> POINT_BITS <= key, later, at)
        result.value = k.select((table[at] >> POINT_BITS).eq(key), table[at] & POINT_MASK, 0)
    return result.value
