"""Turns regular expressions into finite automata that find the matches that RE2 finds."""

from __future__ import annotations

import string
from collections import defaultdict
from collections.abc import Iterable
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from tensorkiln.dtypes import U16
from tensorkiln.hlo.routines.automata import Automaton
from tensorkiln.ops.text.pattern_trees import (
    Assertion,
    Choices,
    Repeat,
    Series,
    TooHardError,
    Tree,
    may_be_empty,
    parse,
)

_WORD, _NEWLINE = frozenset(f"{string.ascii_letters}{string.digits}_".encode()), frozenset(b"\n")
_ANYTHING = Repeat(frozenset(range(256)), 0, None, is_lazy=True)
_MAX_ENTRIES = 1 << 16
_MAX_WORK = 500_000  # a few tenths of a second
_MAX_LOOKAHEAD = 64
_MATCH = 0


class _Side(Enum):
    """What an assertion can tell of the byte on one side."""

    EDGE = auto()
    NEWLINE = auto()
    WORD = auto()
    OTHER = auto()


def _holds(assertion: Assertion, before: _Side, after: _Side) -> bool:
    match assertion:
        case Assertion.TEXT_START | Assertion.TEXT_END:
            return (before if assertion is Assertion.TEXT_START else after) is _Side.EDGE
        case Assertion.LINE_START | Assertion.LINE_END:
            return (before if assertion is Assertion.LINE_START else after) in (_Side.EDGE, _Side.NEWLINE)
    return ((before is _Side.WORD) != (after is _Side.WORD)) == (assertion is Assertion.BOUNDARY)


# What a step reads or asserts, if anything, and the steps that may follow, the preferred one first.
_Step: TypeAlias = tuple[frozenset[int] | Assertion | None, list[int]]


class _State(NamedTuple):
    steps: tuple[int, ...]  # those that are under way, the preferred one first
    last: _Side
    has_matched: bool


_DEAD = _State((), _Side.OTHER, False)


class _Builder:
    """Makes Thompson's automaton, and then a state of each list of its steps that some text leads to.

    If `prefers`, a match ends the steps that come after it, as in Perl. Otherwise the longest match wins.
    """

    def __init__(self, tree: Tree, *, prefers: bool = False, backwards: bool = False) -> None:
        self._prefers, self._backwards, self._work = prefers, backwards, 0
        self._steps: list[_Step] = [(None, [])]
        self._shared: dict[tuple[Tree, int], int] = {}
        self._first = self._add(tree, _MATCH)
        sets = {test for test, _ in self._steps if isinstance(test, frozenset)}
        asserts = any(isinstance(test, Assertion) for test, _ in self._steps)
        sets |= {_WORD, _NEWLINE} if asserts else set()
        self._spend(16 * len(sets))
        kinds: dict[tuple[bool, ...], int] = {}
        self._columns = bytes(kinds.setdefault(tuple(byte in x for x in sets), len(kinds)) for byte in range(256))
        self._columns_of = {x: {self._columns[byte] for byte in x} for x in sets}
        self._sides = [_Side.OTHER] * len(kinds) + [_Side.EDGE if asserts else _Side.OTHER]
        for members, side in ((_WORD, _Side.WORD), (_NEWLINE, _Side.NEWLINE)) if asserts else ():
            for column in self._columns_of[members]:
                self._sides[column] = side

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > _MAX_WORK:
            raise TooHardError

    def _step(self, test: frozenset[int] | Assertion | None, following: Iterable[int]) -> int:
        self._steps.append((test, list(following)))
        return len(self._steps) - 1

    def _add(self, tree: Tree, then: int) -> int:
        """Adds the steps that match `tree` and go on to `then`. Returns the first."""
        self._spend(4)
        match tree:
            case Series(parts):
                for part in parts if self._backwards else reversed(parts):
                    then = self._add(part, then)
                return then
            case Choices(parts):
                firsts = [self._add(part, then) for part in parts]
                return firsts[0] if len(firsts) == 1 else self._step(None, firsts)
            case Repeat(part, least, most, is_lazy):
                first, order = then, -1 if is_lazy else 1
                if most is None:
                    first = self._step(None, [])
                    self._steps[first][1].extend([self._add(part, first), then][::order])
                for _ in range(least, most or 0):
                    first = self._step(None, [self._add(part, first), then][::order])
                return self._add(Series((part,) * least), first)
        # The many encodings in a Unicode class end alike, and would otherwise each lead to states of their own.
        if (tree, then) not in self._shared:
            self._shared[tree, then] = self._step(tree, [then])
        return self._shared[tree, then]

    def _moves(self, state: _State, coming: _Side) -> tuple[dict[int, list[int]], bool]:
        """Gives the steps that each column leads to, and whether a match ends before it."""
        sides = (coming, state.last) if self._backwards else (state.last, coming)
        moves, seen, pending = defaultdict[int, list[int]](list), set[int](), list(reversed(state.steps))
        while pending and not (self._prefers and _MATCH in seen):
            if (step := pending.pop()) in seen:
                continue
            seen.add(step)
            test, following = self._steps[step]
            if isinstance(test, frozenset):
                for column in self._columns_of[test]:
                    moves[column] += following
            elif test is None or _holds(test, *sides):
                pending += reversed(following)
        self._spend(len(seen) + sum(map(len, moves.values())))
        return moves, _MATCH in seen

    def _row(self, state: _State) -> list[_State]:
        row, by_side = [], {side: self._moves(state, side) for side in set(self._sides)}
        for column, side in enumerate(self._sides):
            moves, has_matched = by_side[side]
            steps = tuple(dict.fromkeys(moves[column]) if self._prefers else sorted(set(moves[column])))
            row.append(_State(steps, side, has_matched) if steps else _State((), _Side.OTHER, has_matched))
        return row

    def build(self) -> Automaton:
        width, opening = len(self._sides), _State((), _Side.EDGE, False)
        rows = {_DEAD: [_DEAD] * width, opening: [_State((self._first,), side, False) for side in self._sides]}
        pending = list(rows[opening])
        while pending:
            if (state := pending.pop()) not in rows:
                rows[state] = self._row(state)
                pending += rows[state]
                if len(rows) * width >= _MAX_ENTRIES:
                    raise TooHardError
        offsets = {state: n * width for n, state in enumerate(sorted(rows, key=lambda state: state.has_matched))}
        table = np.array([[offsets[x] for x in rows[state]] for state in offsets], U16)
        return Automaton(self._columns, width - 1, table.tobytes(), width * sum(not x.has_matched for x in rows))


def _stops_soon_after_matching(it: Automaton) -> bool:
    """The next search reads again what this one read past its match, so without a bound the time is quadratic."""
    rows = np.frombuffer(it.table, U16).reshape(-1, it.edge + 1)
    states = np.arange(it.first_matched, rows.size, it.edge + 1)
    for _ in range(_MAX_LOOKAHEAD):
        following = rows[states // (it.edge + 1)]
        states = np.unique(following[(following > 0) & (following < it.first_matched)])
    return not states.size


class Search(NamedTuple):
    forwards: Automaton
    backwards: Automaton
    is_one_group: bool


@lru_cache(maxsize=64)
def for_full_match(pattern: bytes) -> Automaton | None:
    try:
        return _Builder(Series((parse(pattern).tree, Assertion.TEXT_END))).build()
    except TooHardError:
        return None


@lru_cache(maxsize=64)
def for_search(pattern: bytes) -> Search | None:
    """Gives None also for a pattern that may match no text."""
    try:
        tree, is_one_group = parse(pattern)
        if may_be_empty(tree):
            return None
        forwards = _Builder(Series((_ANYTHING, tree)), prefers=True).build()
        if not _stops_soon_after_matching(forwards):
            return None
        return Search(forwards, _Builder(tree, backwards=True).build(), is_one_group)
    except TooHardError:
        return None
