"""Tables with a small number for each code point. As attributes they are packed into runs."""

from __future__ import annotations

import sys
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from tensorkiln.dtypes import U8, U16, U32, Array

CodePointTable: TypeAlias = bytes

COUNT = sys.maxunicode + 1
BLOCK_BITS = 7


def packed(values: Array) -> CodePointTable:
    """Takes a value below 256 for each code point."""
    starts = np.concatenate([[0], np.flatnonzero(values[1:] != values[:-1]) + 1])
    return bytes((starts << 8 | values[starts]).astype(U32).data)


@lru_cache(maxsize=16)
def unpacked(table: CodePointTable) -> bytes:
    runs = np.frombuffer(table, U32)
    return np.repeat(runs.astype(U8), np.diff(runs >> 8, append=COUNT)).tobytes()


@lru_cache(maxsize=16)
def in_blocks(table: CodePointTable) -> tuple[Array, Array]:
    """Gives the number of each block of code points, and the values of the distinct blocks. The first is ASCII."""
    values, size = unpacked(table), 1 << BLOCK_BITS
    blocks: dict[bytes, int] = {}
    numbers = [blocks.setdefault(values[start : start + size], len(blocks)) for start in range(0, COUNT, size)]
    return np.array(numbers, U16), np.frombuffer(b"".join(blocks), U8)
