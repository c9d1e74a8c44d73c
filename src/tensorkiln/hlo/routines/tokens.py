"""Cuts strings into tokens, and joins neighbouring tokens into n-grams."""

from __future__ import annotations

import re
from collections.abc import Callable
from enum import StrEnum
from itertools import accumulate, chain, pairwise

import numpy as np

from tensorkiln.dtypes import I64, STRING, Array
from tensorkiln.hlo.ir import need
from tensorkiln.hlo.routines import Routine
from tensorkiln.hlo.routines.ragged_rows import bounded, fitted, need_splits
from tensorkiln.hlo.sizes import Dim
from tensorkiln.hlo.types import TensorType, Type
from tensorkiln.support import memory


class Delimiter(StrEnum):
    """What the delimiter means. For the first two, an empty one makes a token of each byte."""

    RUNS = "runs"  # Any run of its bytes ends a token, and no token is empty.
    BYTES = "bytes"  # Each of its bytes ends a token. The empty string has no tokens.
    WHOLE = "whole"  # All of it ends a token. An empty one stands for runs of white space.


class Splitting(Routine):
    """Takes a vector of strings and a scalar delimiter."""

    delimiter: Delimiter
    max_splits: int  # If it is not negative, what follows that many tokens is one more, even if it is empty.

    def _need_operands(self) -> None:
        strings, delimiter = self.operands[:2]
        valid = strings.dtype == delimiter.dtype == STRING and (strings.rank, delimiter.rank) == (1, 0)
        need(valid, "{} needs a vector of strings and one more, not {}", self.opcode, [strings.type, delimiter.type])
        need(self.max_splits < 0 or self.delimiter == Delimiter.WHOLE, "only a whole delimiter takes max_splits")

    def _splitter(self, delimiter: bytes) -> Callable[[bytes], list[bytes]]:
        def by_whole(text: bytes) -> list[bytes]:
            tokens = text.split(delimiter or None, self.max_splits) if self.max_splits else [text]
            return [*tokens, b""] if not delimiter and len(tokens) == self.max_splits else tokens

        if self.delimiter == Delimiter.WHOLE:
            return by_whole
        if not delimiter:
            return re.compile(b".", re.DOTALL).findall
        if self.delimiter == Delimiter.RUNS:
            return re.compile(b"[^%s]+" % re.escape(delimiter)).findall
        pattern = re.compile(b"[%s]" % re.escape(delimiter))
        return lambda text: pattern.split(text) if text else []


class CountTokens(Splitting):
    def infer(self) -> Type:
        self._need_operands()
        return TensorType(I64, self.operands[0].shape)

    def evaluate(self, *operands: Array) -> Array:
        strings, delimiter = operands
        return np.fromiter(map(len, map(self._splitter(delimiter.item()), strings.flat)), I64)


class SplitStrings(Splitting):
    """Also takes the row splits of the counts. Gives all the tokens."""

    count: Dim

    def infer(self) -> Type:
        self._need_operands()
        need_splits(self.operands[2], self.operands[0].size)
        return TensorType(STRING, (self.count,))

    def evaluate(self, *operands: Array) -> Array:
        strings, delimiter, _ = operands
        memory.require_strings(int(self.count), sum(map(len, strings.flat)))
        tokens = chain.from_iterable(map(self._splitter(delimiter.item()), strings.flat))
        return fitted(np.fromiter(tokens, STRING), self.count)


class NGrams(Routine):
    """Takes tokens, their row splits, and those of the result. Gives each row's n-grams, for one width after another.

    Where a row of the result still has room, it gets all its tokens as one n-gram, with `short_padding`.
    """

    widths: tuple[int, ...]
    paddings: tuple[int, ...]  # for each width, how many pads lie at either end of a row
    short_padding: int
    separator: bytes
    left_pad: bytes
    right_pad: bytes
    count: Dim

    def infer(self) -> Type:
        tokens, splits, result_splits = self.operands
        need(tokens.dtype == STRING and tokens.rank == 1, "n-grams need a vector of strings, not {}", tokens.type)
        need_splits(splits)
        need_splits(result_splits, splits.size - 1)
        valid = all(0 <= padding < width for width, padding in zip(self.widths, self.paddings, strict=True))
        need(valid and self.short_padding >= 0, "paddings {} do not fit the widths {}", self.paddings, self.widths)
        return TensorType(STRING, (self.count,))

    def evaluate(self, *operands: Array) -> Array:
        tokens, splits, result_splits = operands
        memory.require_strings(int(self.count), 0)
        items: list[bytes] = tokens.tolist()
        rows = [items[start:stop] for start, stop in pairwise(bounded(splits, len(items)))]
        rooms = np.diff(result_splits).tolist()
        sizes = [size for row, room in zip(rows, rooms) for size in self._sizes(row, room)]
        memory.require_strings(len(sizes), sum(sizes) + max(sizes, default=0))  # One is copied as it is made.
        ngrams = (self._ngram(row, *span) for row, room in zip(rows, rooms) for span in self._spans(len(row), room))
        return fitted(np.fromiter(ngrams, STRING), self.count)

    def _spans(self, length: int, room: int) -> list[tuple[int, int]]:
        """Gives where each n-gram starts and stops. Places outside the row are padding."""
        spans: list[tuple[int, int]] = []
        for width, padding in zip(self.widths, self.paddings):
            starts = range(-padding, length + padding - width + 1)[: max(room - len(spans), 0)]
            spans += ((start, start + width) for start in starts)
        return [*spans, (-self.short_padding, length + self.short_padding)] if len(spans) < room else spans

    def _sizes(self, row: list[bytes], room: int) -> list[int]:
        ends, gap = list(accumulate(map(len, row), initial=0)), len(self.separator)
        pad = max(len(self.left_pad), len(self.right_pad))
        inside = ((max(start, 0), min(stop, len(row)), stop - start) for start, stop in self._spans(len(row), room))
        return [ends[stop] - ends[start] + (width - stop + start) * pad + width * gap for start, stop, width in inside]

    def _ngram(self, row: list[bytes], start: int, stop: int) -> bytes:
        gap, left, right = self.separator, self.left_pad, self.right_pad
        before, after, inside = max(-start, 0), max(stop - len(row), 0), row[max(start, 0) : stop]
        if not inside and after:
            inside, after = [right], after - 1
        return b"".join([(left + gap) * before, gap.join(inside), (gap + right) * after])
