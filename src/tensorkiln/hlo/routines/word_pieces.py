"""Cuts words into the longest pieces that a hash table holds."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import ClassVar

import numpy as np

from tensorkiln.dtypes import I64, STRING, Array
from tensorkiln.hlo.ir import Value
from tensorkiln.hlo.routines import StatefulRoutine
from tensorkiln.hlo.routines.spans import Span, Spanning, characters
from tensorkiln.hlo.table_layout import Block, Column
from tensorkiln.hlo.types import TOKEN, TupleType, Type

ABSENT = -1  # A key with this value counts as missing.


class FindWordPieces(StatefulRoutine, Spanning):
    """(token, cell, words), for a table from strings to s64. A span's third field is 1 if the table lacks it.

    A word that is too long, or has a part that no piece matches, is one such span.
    """

    prefix: bytes  # of the keys of pieces that do not start a word
    max_word_bytes: int
    max_characters: int  # of a piece, if it is positive
    splits_unknown: bool  # whether a character that no piece matches is a span of its own instead
    fields: ClassVar[int] = 3

    @property
    def strings(self) -> Value:
        return self.operands[2]

    def infer(self) -> Type:
        return TupleType((TOKEN, *self.span_types()))

    def evaluate(self, *operands: Array) -> Sequence[Array]:
        return self.collect(partial(self._pieces, Block(operands[0])), operands[1])

    def _pieces(self, table: Block, word: bytes) -> list[Span]:
        if len(word) > self.max_word_bytes:
            return [(0, len(word), 1)]
        pieces: list[Span] = []
        start = 0
        while start < len(word):
            stops = [stop for _, stop, _ in characters(word, start)][: max(self.max_characters, 0) or None]
            keys = np.fromiter((self.prefix * bool(start) + word[start:stop] for stop in stops), STRING)
            records = table.find(keys[:, None])
            held = np.flatnonzero(records)
            found = held[table.values(records[held], Column(I64, 1))[:, 0] != ABSENT]
            if not (found.size or self.splits_unknown):
                return [(0, len(word), 1)]
            pieces.append((start, stops[found.max(initial=0)], int(not found.size)))
            start = pieces[-1][1]
        return pieces
