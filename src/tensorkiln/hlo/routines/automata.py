"""Matches and replaces regular expressions that have been turned into finite automata."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensorkiln.dtypes import BOOL, STRING, Array
from tensorkiln.hlo.ir import need
from tensorkiln.hlo.routines import Routine
from tensorkiln.hlo.types import TensorType, Type


class Automaton(NamedTuple):
    """A table with a row for each state, and a column for each class of bytes and then one for the edge of the text.

    A state is the offset of its row, and nothing matches after state 0. The second row gives the first state, by the
    byte before. An assertion may need the next byte, so a state tells of a match that ended one byte earlier.
    """

    columns: bytes  # of each byte
    edge: int  # the last column
    table: bytes  # of u16
    first_matched: int  # This state and all later ones tell of a match.

    def scan(self, text: bytes, start: int, stop: int, step: int) -> int:
        """Reads forwards or backwards from `start`. Gives the last place up to `stop` where a match ends, or -1."""
        table, found, ahead = memoryview(self.table).cast("H"), -1, min(step, 0)

        def column(at: int) -> int:
            return self.columns[text[at]] if 0 <= at < len(text) else self.edge

        state = table[self.edge + 1 + column(start + ahead - step)]
        for at in range(start, stop + step, step):
            if not (state := table[state + column(at + ahead)]):
                break
            if state >= self.first_matched:
                found = at
        return found


class MatchAutomaton(Routine):
    """Whether the automaton finds a match in each string."""

    automaton: Automaton

    def infer(self) -> Type:
        need(self.operands[0].dtype == STRING, "cannot match {}", self.operands[0].type)
        return TensorType(BOOL, self.operands[0].shape)

    def evaluate(self, *operands: Array) -> Array:
        found = (self.automaton.scan(x, 0, len(x), 1) >= 0 for x in operands[0].flat)
        return np.fromiter(found, BOOL).reshape(self.shape)


class ReplaceMatches(Routine):
    """Replaces the matches of a pattern, none of which is empty."""

    forwards: Automaton  # finds the end of the next match
    backwards: Automaton  # finds its start from there
    pieces: tuple[bytes, ...]  # The replacement is these, with the match between them.
    everywhere: bool  # or only the first match in each string

    def infer(self) -> Type:
        need(self.operands[0].dtype == STRING, "cannot replace matches in {}", self.operands[0].type)
        return self.operands[0].type

    def _parts(self, text: bytes) -> Iterator[bytes]:
        at = 0
        while (self.everywhere or not at) and (end := self.forwards.scan(text, at, len(text), 1)) > at:
            start = max(self.backwards.scan(text, end, at, -1), at)
            yield from (text[at:start], text[start:end].join(self.pieces))
            at = end
        yield text[at:]

    def evaluate(self, *operands: Array) -> Array:
        return np.fromiter((b"".join(self._parts(x)) for x in operands[0].flat), STRING).reshape(self.shape)
