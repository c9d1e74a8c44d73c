"""Compares, joins, measures and cuts strings."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from tensorkiln.dtypes import BOOL, I8, I32, I64, STRING, Array
from tensorkiln.hlo.ir import need
from tensorkiln.hlo.routines import Routine
from tensorkiln.hlo.sizes import Dim, agree
from tensorkiln.hlo.types import TensorType, TupleType, Type, shapes_agree
from tensorkiln.support import memory

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_CHARACTER = re.compile(rb".[\x80-\xbf]*", re.DOTALL)


def _need_strings(it: Routine) -> None:
    """Each operand is a scalar, which stands for every element, or has the result's shape."""
    shape = max((x.shape for x in it.operands), key=len)
    valid = all(x.dtype == STRING and (not x.shape or shapes_agree(x.shape, shape)) for x in it.operands)
    need(valid, "{} needs strings of one shape, not {}", it.opcode, [x.type for x in it.operands])


class CompareStrings(Routine):
    """Gives -1, 0 or 1, by the order of unsigned bytes."""

    def infer(self) -> Type:
        _need_strings(self)
        return TensorType(I8, max((x.shape for x in self.operands), key=len))

    def evaluate(self, *operands: Array) -> Array:
        left, right = operands
        return np.asarray(np.asarray(left > right, I8) - np.asarray(left < right, I8))


class JoinStrings(Routine):
    separator: bytes = b""

    def infer(self) -> Type:
        _need_strings(self)
        return TensorType(STRING, max((x.shape for x in self.operands), key=len))

    def evaluate(self, *operands: Array) -> Array:
        arrays = np.broadcast_arrays(*operands)
        gaps = arrays[0].size * (len(arrays) - 1) * len(self.separator)
        memory.require_strings(arrays[0].size, gaps + sum(sum(map(len, x.flat)) for x in arrays))
        columns = [x.flat for x in arrays]
        return np.fromiter(map(self.separator.join, zip(*columns)), STRING).reshape(self.shape)


class JoinSegments(Routine):
    """Joins, in order, the rows of a matrix of strings that have one s64 id. Ids out of range are left out."""

    segments: Dim
    separator: bytes
    separates_empty_start: bool  # whether a separator follows where all that came before is empty

    def infer(self) -> Type:
        strings, ids = self.operands
        valid = (strings.dtype, strings.rank, ids.dtype, ids.rank) == (STRING, 2, I64, 1)
        need(valid and agree(strings.shape[0], ids.size), "cannot join {} by {}", strings.type, ids.type)
        return TensorType(STRING, (self.segments, strings.shape[1]))

    def evaluate(self, *operands: Array) -> Array:
        strings, ids = operands
        size = sum(map(len, strings.flat)) + strings.size * len(self.separator)
        memory.require_strings(2 * int(self.size), size)  # Each result starts as a list.
        width = strings.shape[1]
        pieces: list[list[bytes]] = [[] for _ in range(int(self.size))]
        for segment, row in zip(ids.tolist(), strings):
            for found, text in zip(pieces[segment * width : (segment + 1) * width] if segment >= 0 else (), row):
                if found or text or self.separates_empty_start:
                    found.append(text)
        return np.fromiter(map(self.separator.join, pieces), STRING).reshape(self.shape)


class OfEachString(Routine):
    """Gives a string for each string, unless a subclass says otherwise."""

    def infer(self) -> Type:
        (strings,) = self.operands
        need(strings.dtype == STRING, "{} needs strings, not {}", self.opcode, strings.type)
        return strings.type


class MeasureStrings(OfEachString):
    """Counts the bytes, or only those that do not continue a character of UTF-8."""

    in_characters: bool

    def infer(self) -> Type:
        super().infer()
        return TensorType(I32, self.operands[0].shape)

    def evaluate(self, *operands: Array) -> Array:
        left_out = _CONTINUATION_BYTES if self.in_characters else b""
        return np.fromiter((len(x.translate(None, left_out)) for x in operands[0].flat), I32).reshape(self.shape)


class StripStrings(OfEachString):
    """Drops ASCII's white space at both ends."""

    def evaluate(self, *operands: Array) -> Array:
        return np.fromiter(map(bytes.strip, operands[0].flat), STRING).reshape(self.shape)


class Substrings(Routine):
    """Takes strings, and s64 positions and lengths of their shape. Gives the parts, and whether each exists.

    A negative position counts from the end. A negative length takes all the bytes that follow, but no characters, and
    is not valid for characters counted from the end. A character is a byte and the UTF-8 continuations after it.
    """

    in_characters: bool

    def infer(self) -> Type:
        strings, positions, lengths = self.operands
        valid = all(x.dtype == I64 and shapes_agree(x.shape, strings.shape) for x in (positions, lengths))
        need(valid and strings.dtype == STRING, "cannot cut {} at {}", strings.type, [positions.type, lengths.type])
        return TupleType((strings.type, TensorType(BOOL, strings.shape)))

    def evaluate(self, *operands: Array) -> Sequence[Array]:
        strings, positions, lengths = operands
        sizes = np.fromiter(map(len, strings.flat), I64).reshape(strings.shape)
        longest = np.minimum(lengths, sizes) * (4 if self.in_characters else 1)
        memory.require_strings(2 * strings.size, int(np.where(lengths < 0, sizes, np.minimum(longest, sizes)).sum()))
        parts = list(map(self._cut, strings.flat, map(int, positions.flat), map(int, lengths.flat)))
        exists = np.fromiter((part is not None for part in parts), BOOL).reshape(strings.shape)
        return np.fromiter((part or b"" for part in parts), STRING).reshape(strings.shape), exists

    def _cut(self, text: bytes, position: int, length: int) -> bytes | None:
        characters = _CHARACTER.findall(text) if self.in_characters else []
        size = len(characters if self.in_characters else text)
        if abs(position) > size or (self.in_characters and position < 0 and length < 0):
            return None
        start = position + size if position < 0 else position
        if self.in_characters:
            return b"".join(characters[start : start + max(length, 0)])
        return text[start:] if length < 0 else text[start : start + length]
