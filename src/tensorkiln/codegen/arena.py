"""Lays temporary buffers out in one block of memory, in which those that never live together overlap."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from tensorkiln.codegen.schedule import Loop, Step, nested_steps
from tensorkiln.hlo.sizes import round_up
from tensorkiln.support.buffers import ALIGNMENT


def aligned(size: int) -> int:
    return round_up(size, ALIGNMENT)


def _lifetimes(steps: Sequence[Step], touched: Callable[[Step], Iterable[Hashable]]) -> dict[Hashable, list[int]]:
    spans: dict[Hashable, list[int]] = {}
    now = 0

    def visit(steps: Sequence[Step]) -> set[Hashable]:
        nonlocal now
        seen: set[Hashable] = set()
        for step in steps:
            start = now = now + 1
            own = set(touched(step))
            for item in touched(step):
                spans.setdefault(item, [now, now])[1] = now
            inside = own.union(*map(visit, nested_steps(step)))
            if isinstance(step, Loop):
                # What was there before the loop is needed again in its next iteration.
                for item in inside:
                    spans[item][1] = now if spans[item][0] <= start else spans[item][1]
            seen |= inside
        return seen

    visit(steps)
    return spans


def lay_out(
    steps: Sequence[Step], touched: Callable[[Step], Iterable[Hashable]], size_of: Callable[[Any], int]
) -> tuple[dict[Hashable, int], int]:
    """An offset for each item that the steps touch, and the size of the whole."""
    events: defaultdict[tuple[int, bool], list[Hashable]] = defaultdict(list)
    for item, (first, last) in _lifetimes(steps, touched).items():
        events[first, False].append(item)
        events[last, True].append(item)
    offsets: dict[Hashable, int] = {}
    holes: list[tuple[int, int]] = []  # start and end, in order
    total = 0
    for (_, is_death), items in sorted(events.items(), key=lambda event: event[0]):
        for item in items:
            size = aligned(max(size_of(item), 1))
            if is_death:
                _release(holes, offsets[item], offsets[item] + size)
                continue
            fitting = [hole for hole in holes if hole[1] - hole[0] >= size]
            hole = min(fitting, key=lambda hole: hole[1] - hole[0], default=None)
            if hole is None and holes and holes[-1][1] == total:
                hole = holes[-1]  # it grows past the end
            if hole:
                position = holes.index(hole)
                holes[position : position + 1] = [(hole[0] + size, hole[1])] if hole[1] - hole[0] > size else []
            offsets[item] = hole[0] if hole else total
            total = max(total, offsets[item] + size)
    return offsets, total


def _release(holes: list[tuple[int, int]], start: int, end: int) -> None:
    first = last = bisect.bisect(holes, (start, end))
    if first and holes[first - 1][1] == start:
        first -= 1
        start = holes[first][0]
    if last < len(holes) and holes[last][0] == end:
        end = holes[last][1]
        last += 1
    holes[first:last] = [(start, end)]
