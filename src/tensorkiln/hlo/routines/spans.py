"""Finds the words of UTF-8 strings, as spans of bytes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import field
from itertools import chain
from typing import ClassVar

import numpy as np

from tensorkiln.dtypes import I64, STRING, Array
from tensorkiln.hlo import code_points
from tensorkiln.hlo.code_points import CodePointTable
from tensorkiln.hlo.ir import Value, need
from tensorkiln.hlo.routines import Routine
from tensorkiln.hlo.routines.ragged_rows import fitted, need_splits
from tensorkiln.hlo.sizes import Dim
from tensorkiln.hlo.types import TensorType, TupleType, Type

MAX_CLASSES = 4

# A whole character, or else as many bytes as could start one, but at least one.
_CHARACTER = re.compile(
    rb"""[\xc2-\xdf][\x80-\xbf]
       | (?: \xe0[\xa0-\xbf] | \xed[\x80-\x9f] | [\xe1-\xec\xee\xef][\x80-\xbf] ) [\x80-\xbf]?
       | (?: \xf0[\x90-\xbf] | \xf4[\x80-\x8f] | [\xf1-\xf3][\x80-\xbf] ) [\x80-\xbf]{0,2}
       | .""",
    re.VERBOSE | re.DOTALL,
)

Span = tuple[int, ...]


def characters(text: bytes, start: int = 0) -> Iterator[tuple[int, int, int]]:
    """Yields where each character starts and stops, and its code point, which is -1 for malformed bytes."""
    for match in _CHARACTER.finditer(text, start):
        character = match[0].decode(errors="ignore")
        yield *match.span(), ord(character) if character else -1


class Spanning(Routine):
    """Takes a vector of strings and what a subclass adds. Without `count`, gives the number of spans in each string.

    With it, also takes the row splits of those numbers, and gives an s64 vector for each field of the spans.
    """

    count: Dim | None = field(default=None, kw_only=True)
    fields: ClassVar[int] = 2  # Unless a subclass says otherwise, they begin with a span's start and stop.

    @property
    def strings(self) -> Value:
        return self.operands[0]

    def span_types(self) -> tuple[Type, ...]:
        strings = self.strings
        need(
            strings.dtype == STRING and strings.rank == 1,
            "{} needs a vector of strings, not {}",
            self.opcode,
            strings.type,
        )
        if self.count is None:
            return (TensorType(I64, strings.shape),)
        need_splits(self.operands[-1], strings.size)
        return (TensorType(I64, (self.count,)),) * self.fields

    def infer(self) -> Type:
        return TupleType(self.span_types())

    def collect(self, find: Callable[[bytes], Iterable[Span]], strings: Array) -> Sequence[Array]:
        if self.count is None:
            return [np.fromiter((sum(1 for _ in find(text)) for text in strings.flat), I64)]
        numbers = np.fromiter(chain.from_iterable(chain.from_iterable(map(find, strings.flat))), I64)
        return [fitted(column.copy(), self.count) for column in numbers.reshape(-1, self.fields).T]


class SplitOnBitmap(Spanning):
    """Also takes a scalar string, with a bit for each of the first code points that is set if it separates words.

    A word keeps all but the last byte of the separator that ends it.
    """

    def evaluate(self, *operands: Array) -> Sequence[Array]:
        bitmap = int.from_bytes(operands[1].item(), "little")

        def words(text: bytes) -> Iterator[Span]:
            word = 0
            for start, stop, point in characters(text):
                if point >= 0 and bitmap >> point & 1:
                    if start > word:
                        yield word, stop - 1
                    word = stop
            if word < len(text):
                yield word, len(text)

        return self.collect(words, operands[0])


class SplitOnClasses(Spanning):
    """Gives what lies between delimiters, unless it is empty, and some of the delimiters. A string ends at a NUL.

    The table has a bit for each of `MAX_CLASSES` classes of delimiters, and above those as many for classes that are
    kept. A delimiter is a character of the first class that has it, or a run of them if that bit is set in `repeats`.
    It is kept if a class has all of it, and likewise takes runs if it is one.
    """

    classes: CodePointTable
    repeats: int

    def evaluate(self, *operands: Array) -> Sequence[Array]:
        return self.collect(self._words, operands[0])

    def _words(self, text: bytes) -> Iterator[Span]:
        table, text = code_points.unpacked(self.classes), text.partition(b"\0")[0]
        delimiters: list[list[int]] = []  # the start, stop, class and common bits of each
        for start, stop, point in characters(text):
            bits = table[point] if point >= 0 else 0
            if delimiters and (last := delimiters[-1])[1] == start and last[2] & bits & self.repeats:
                last[1], last[3] = stop, last[3] & bits & self.repeats
            elif bits % (1 << MAX_CLASSES):
                delimiters.append([start, stop, bits & -bits, bits])
        word = 0
        for start, stop, _, common in [*delimiters, [len(text), len(text), 0, 0]]:
            if start > word:
                yield word, start
            if common >> MAX_CLASSES:
                yield start, stop
            word = stop
