"""Matches text against a double-array trie, which lies with its tables in a vector of bytes.

A unit of the trie is a u32 in the layout of the darts-clone library, and a node is the index of its unit. The bytes
may hold anything: an index beyond a section reads that section's last item.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np

from tensorkiln.dtypes import STRING, U8, U32, Array
from tensorkiln.hlo import code_points
from tensorkiln.hlo.code_points import CodePointTable
from tensorkiln.hlo.ir import Value, need
from tensorkiln.hlo.routines import Routine
from tensorkiln.hlo.routines.spans import Span, Spanning, characters
from tensorkiln.hlo.types import Type
from tensorkiln.support import memory

HAS_VALUE, VALUE_MASK, LABEL_MASK = 1 << 8, (1 << 31) - 1, 1 << 31 | 0xFF
NO_NODE = (1 << 32) - 1
FLAG = 1 << 30  # of a value
REPLACEMENT_BITS = 6


class Section(NamedTuple):
    start: int  # in bytes
    size: int  # in items

    def words(self, data: Array) -> list[int]:
        return list(map(int, np.frombuffer(data.tobytes(), U32, self.size, self.start)))


class Boundary(IntEnum):
    NONE = 0
    SPACE = 1  # It ends a word.
    PUNCTUATION = 2  # It is a word.


def _need_sections(data: Value, *sections: tuple[Section, int]) -> None:
    """Takes each section with the size of its items."""
    need(data.dtype == U8 and data.rank == 1 and isinstance(data.size, int), "a trie cannot lie in {}", data.type)
    for (start, size), item_bytes in sections:
        need(0 <= start <= start + size * item_bytes <= data.size, "a section lies outside {}", data.type)


def _item(items: list[int], index: int) -> int:
    return items[min(index, len(items) - 1)] if items else 0


class _Trie:
    def __init__(self, units: list[int]) -> None:
        self._unit = partial(_item, units)

    def _children(self, node: int) -> int:
        unit = self._unit(node)
        return node ^ (unit >> 10 << ((unit & 1 << 9) >> 6))

    def descend(self, node: int, text: bytes) -> int | None:
        for byte in text:
            if self._unit(node := self._children(node) ^ byte) & LABEL_MASK != byte:
                return None
        return node

    def value(self, node: int) -> int | None:
        return self._unit(self._children(node)) & VALUE_MASK if self._unit(node) & HAS_VALUE else None


def _rewritten(
    it: RewriteCharacters | TraceRewriting, data: Array
) -> Callable[[bytes], Iterator[tuple[int, bytes, bool]]]:
    trie, pool = _Trie(it.units.words(data)), data[it.pool.start :][: it.pool.size].tobytes()

    def pieces(text: bytes) -> Iterator[tuple[int, bytes, bool]]:
        """Yields each character's offset, what it becomes, and whether that is a replacement."""
        for start, stop, point in characters(text):
            node = trie.descend(0, text[start:stop])
            value = it.value_of_nul if point == 0 else 0 if node is None else trie.value(node) or 0
            offset, length = divmod(value & FLAG - 1, 1 << REPLACEMENT_BITS)
            yield start, pool[offset : offset + length] if value & FLAG else text[start:stop], bool(value & FLAG)

    return pieces


class RewriteCharacters(Routine):
    """(strings, bytes). Replaces each character whose value is `FLAG` | an offset in the pool << 6 | a length."""

    units: Section
    pool: Section  # of bytes
    value_of_nul: int

    def infer(self) -> Type:
        strings, data = self.operands
        need(strings.dtype == STRING, "cannot rewrite {}", strings.type)
        _need_sections(data, (self.units, 4), (self.pool, 1))
        return strings.type

    def evaluate(self, *operands: Array) -> Array:
        strings, pieces = operands[0], _rewritten(self, operands[1])
        memory.require_strings(strings.size, sum(len(new) for text in strings.flat for _, new, _ in pieces(text)))
        results = (b"".join(new for _, new, _ in pieces(text)) for text in strings.flat)
        return np.fromiter(results, STRING).reshape(self.shape)


class TraceRewriting(Spanning):
    """Gives for each byte of what `RewriteCharacters` makes of a string, and for its end, where that came from."""

    units: Section
    pool: Section
    value_of_nul: int
    fields: ClassVar[int] = 1

    def infer(self) -> Type:
        _need_sections(self.operands[1], (self.units, 4), (self.pool, 1))
        return super().infer()

    def evaluate(self, *operands: Array) -> Sequence[Array]:
        pieces = _rewritten(self, operands[1])

        def sources(text: bytes) -> Iterator[Span]:
            for start, new, is_replaced in pieces(text):
                yield from ((start if is_replaced else start + i,) for i in range(len(new)))
            yield (len(text),)

        return self.collect(sources, operands[0])


class MatchWordPieces(Spanning):
    """(strings, bytes). Cuts words into their longest pieces, as in Song et al., "Fast WordPiece Tokenization" (2021).

    A piece is `FLAG` if it continues a word | its id << 8 | its length - 1. Where a node has no child for the text, it
    gives up its own piece or else some from `pops`, and matching goes on at its link. A span's further fields are its
    id, and 1 if it does not start its word. A word that cannot be cut is one span with `unknown_id`.
    """

    units: Section
    failures: Section  # two u32s for each node: its link, and the offset of its pops << 8 | their number - 1
    pops: Section
    prefix_pieces: Section  # of a word that is just the prefix of continuing pieces
    prefix_bytes: int
    continuing_root: int
    punctuation_link: int
    unknown_id: int
    max_word_bytes: int
    boundaries: CodePointTable  # It is empty if each string is one word.
    fields: ClassVar[int] = 4

    def infer(self) -> Type:
        _need_sections(self.operands[1], *((x, 4) for x in (self.units, self.failures, self.pops, self.prefix_pieces)))
        return super().infer()

    def evaluate(self, *operands: Array) -> Sequence[Array]:
        return self.collect(_Matcher(self, operands[1]).spans, operands[0])


class _Matcher:
    def __init__(self, it: MatchWordPieces, data: Array) -> None:
        self._it, self._trie = it, _Trie(it.units.words(data))
        self._failures, self._pops, self._prefix = (x.words(data) for x in (it.failures, it.pops, it.prefix_pieces))
        self._boundaries = code_points.unpacked(it.boundaries) if it.boundaries else b""
        self._node, self._word, self._done, self._pieces = 0, 0, 0, list[Span]()

    def _add(self, piece: int) -> None:
        is_first = self._done == self._word
        stop = self._done + (piece & 0xFF) + 1 + (self._it.prefix_bytes if is_first and piece & FLAG else 0)
        self._pieces.append((self._done, stop, (piece & FLAG - 1) >> 8, int(not is_first)))
        self._done = stop

    def _fall_back(self, at: int) -> bool:
        link, value = _item(self._failures, 2 * self._node), self._trie.value(self._node)
        if self._done >= at or (value is None and link == NO_NODE):
            return False
        first, more = divmod(_item(self._failures, 2 * self._node + 1), 256)
        for piece in [_item(self._pops, first + i) for i in range(more + 1)] if value is None else [value]:
            self._add(piece)
        self._node = link
        return True

    def _advance(self, text: bytes, start: int, stop: int) -> bool:
        while (child := self._trie.descend(self._node, text[start:stop])) is None:
            if not self._fall_back(start):
                return False
        self._node = child
        return True

    def _finish(self, at: int) -> bool:
        it = self._it
        if self._node == it.continuing_root and not self._pieces:
            for piece in self._prefix:
                self._add(piece)
            return [piece[2] for piece in self._pieces] != [it.unknown_id]
        while self._node not in (it.continuing_root, it.punctuation_link):
            if not self._fall_back(at):
                return False
        return True

    def _boundary(self, point: int) -> int:
        return self._boundaries[point] if self._boundaries and point >= 0 else Boundary.NONE

    def spans(self, text: bytes) -> Iterator[Span]:
        steps = list(characters(text)) if self._boundaries else [(at, at + 1, -1) for at in range(len(text))]
        kinds = [*(self._boundary(point) for _, _, point in steps), Boundary.SPACE]
        starts, i = [*(start for start, _, _ in steps), len(text)], 0
        while i < len(steps):
            first, self._node, self._pieces = i, 0, []
            self._word = self._done = starts[i]
            while i < len(steps) and starts[i + 1] - self._word <= self._it.max_word_bytes:
                if not self._advance(text, starts[i], starts[i + 1]):
                    break
                i += 1
            if i > first and (kinds[i] or kinds[i - 1] == Boundary.PUNCTUATION):
                is_known = self._finish(starts[i])
            elif kinds[i]:
                is_known = kinds[i] == Boundary.SPACE
                i += not is_known
            else:
                is_known, i = False, next(at for at in range(i, len(kinds)) if kinds[at])
            yield from self._pieces if is_known else [(self._word, starts[i], self._it.unknown_id, 0)]
            i += kinds[i] == Boundary.SPACE
