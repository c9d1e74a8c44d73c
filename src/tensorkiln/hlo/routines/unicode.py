"""Strings to and from code points. A `replacement` takes the place of what is not wanted, or is `DROP`."""

from __future__ import annotations

import codecs
import sys
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tensorkiln.dtypes import BOOL, I32, I64, STRING, Array
from tensorkiln.hlo.ir import need
from tensorkiln.hlo.routines import Routine
from tensorkiln.hlo.routines.ragged_rows import bounded, fitted, need_splits
from tensorkiln.hlo.sizes import Dim
from tensorkiln.hlo.types import TensorType, TupleType, Type

DROP, REPLACEMENT_CHARACTER = -1, 0xFFFD
LAST_CONTROL, LAST_CODE_POINT, SURROGATES = 0x1F, sys.maxunicode, range(0xD800, 0xE000)
OUTPUT_ENCODINGS = "UTF-8", "UTF-16-BE", "UTF-32-BE"
# The handler of errors with which to decode the texts for `code_points`.
MARK_MALFORMED = "tensorkiln.mark"


def _mark_malformed(error: UnicodeError) -> tuple[str, int]:
    """Stands for n malformed bytes with the nth surrogate, which no well-formed text holds."""
    assert isinstance(error, UnicodeDecodeError)
    return chr(SURROGATES[error.end - error.start]), error.end


codecs.register_error(MARK_MALFORMED, _mark_malformed)


def _is_surrogate(points: Array) -> Array:
    return (points >= SURROGATES.start) & (points < SURROGATES.stop)


class Decoded(NamedTuple):
    splits: Array
    points: Array
    offsets: Array  # of each code point's first byte in its string
    is_clean: Array  # whether each string has nothing to replace or drop


def code_points(texts: Sequence[str], encoding: str, replacement: int, rejects_controls: bool) -> Decoded:
    characters, mark = "".join(texts), len("".encode(encoding))
    points = np.frombuffer(characters.encode("utf-32-le", "surrogatepass"), "<i4")
    bounds = np.cumsum([0, *map(len, texts)])
    unwanted = _is_surrogate(points) | (rejects_controls & (points <= LAST_CONTROL))
    kept = np.flatnonzero(~unwanted | (replacement != DROP))
    sizes = {
        c: SURROGATES.index(ord(c)) if ord(c) in SURROGATES else len(c.encode(encoding, "replace")) - mark
        for c in set(characters)
    }
    starts, splits = np.cumsum([0, *map(sizes.__getitem__, characters)]), np.searchsorted(kept, bounds)
    return Decoded(
        splits,
        np.where(unwanted, replacement, points)[kept].astype(I32),
        starts[kept] - np.repeat(starts[bounds[:-1]], np.diff(splits)),
        np.diff(np.searchsorted(np.flatnonzero(unwanted), bounds)) == 0,
    )


def encoded(points: Array, splits: Array, encoding: str, replacement: int) -> Array:
    unwanted = (points < 0) | (points > LAST_CODE_POINT) | _is_surrogate(points)
    kept = np.flatnonzero(~unwanted | (replacement != DROP))
    text = np.where(unwanted, replacement, points)[kept].astype("<i4").tobytes().decode("utf-32-le", "surrogatepass")
    bounds = pairwise(np.searchsorted(kept, bounded(splits, len(points))).tolist())
    return np.fromiter((text[start:stop].encode(encoding, "surrogatepass") for start, stop in bounds), STRING)


class Utf8Decoding(Routine):
    """Takes a vector of strings. As many malformed bytes as could start a character are replaced together."""

    replacement: int
    rejects_controls: bool

    def _need_strings(self) -> None:
        strings = self.operands[0]
        need(strings.dtype == STRING and strings.rank == 1, "cannot decode {}", strings.type)

    def _decoded(self, strings: Array) -> Decoded:
        texts = [text.decode("utf-8", MARK_MALFORMED) for text in strings.flat]
        return code_points(texts, "utf-8", self.replacement, self.rejects_controls)


class CountCodePoints(Utf8Decoding):
    """Also tells whether each string has nothing to replace or drop."""

    def infer(self) -> Type:
        self._need_strings()
        return TupleType((TensorType(I64, self.operands[0].shape), TensorType(BOOL, self.operands[0].shape)))

    def evaluate(self, *operands: Array) -> Sequence[Array]:
        decoded = self._decoded(operands[0])
        return np.diff(decoded.splits), decoded.is_clean


class DecodeUtf8(Utf8Decoding):
    """Also takes the row splits of the counts. Gives the code points, and the offset of each in its string."""

    count: Dim

    def infer(self) -> Type:
        self._need_strings()
        need_splits(self.operands[1], self.operands[0].size)
        return TupleType((TensorType(I32, (self.count,)), TensorType(I64, (self.count,))))

    def evaluate(self, *operands: Array) -> Sequence[Array]:
        decoded = self._decoded(operands[0])
        return fitted(decoded.points, self.count), fitted(decoded.offsets, self.count)


class EncodeCodePoints(Routine):
    """Takes code points and their row splits. Surrogates and numbers out of range are not wanted."""

    encoding: str
    replacement: int

    def infer(self) -> Type:
        points, splits = self.operands
        valid = points.dtype == I32 and points.rank == 1 and self.encoding in OUTPUT_ENCODINGS
        need(
            valid and DROP <= self.replacement <= LAST_CODE_POINT, "cannot encode {} as {}", points.type, self.encoding
        )
        need_splits(splits)
        return TensorType(STRING, (splits.size - 1,))

    def evaluate(self, *operands: Array) -> Array:
        points, splits = operands
        return encoded(points, splits, self.encoding, self.replacement)
