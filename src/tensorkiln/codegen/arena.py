"""Lays temporary buffers out in one block of memory, in which those that never live together overlap."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar, overload

from tensorkiln.codegen.schedule import Loop, Step, nested_steps
from tensorkiln.hlo.sizes import Dim, fixed_factor, is_fixed, round_up
from tensorkiln.support.buffers import ALIGNMENT

Item = TypeVar("Item", bound=Hashable)
# From here on, rounding a size's factor up wastes little.
_LARGE_FACTOR = 16 * ALIGNMENT


@overload
def aligned(size: int) -> int: ...
@overload
def aligned(size: Dim) -> Dim: ...
def aligned(size: Dim) -> Dim:
    return round_up(size, ALIGNMENT)


def _lifetimes(steps: Sequence[Step], touched: Callable[[Step], Iterable[Item]]) -> dict[Item, list[int]]:
    spans: dict[Item, list[int]] = {}
    now = 0

    def visit(steps: Sequence[Step]) -> set[Item]:
        nonlocal now
        seen: set[Item] = set()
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
    steps: Sequence[Step], touched: Callable[[Step], Iterable[Item]], size_of: Callable[[Item], Dim]
) -> tuple[dict[Item, Dim], Dim]:
    """Gives an offset to each item that the steps touch, and finds the size of the whole.

    Items whose sizes are multiples of one open size are laid out together, in units of that.
    """
    families: defaultdict[Dim, dict[Item, tuple[int, list[int]]]] = defaultdict(dict)
    for item, span in _lifetimes(steps, touched).items():
        size = size_of(item)
        factor = fixed_factor(size)
        size = size if factor >= _LARGE_FACTOR else aligned(size)
        factor = fixed_factor(size)
        families[size // factor if factor else 1][item] = aligned(max(factor, 1)), span
    offsets: dict[Item, Dim] = {}
    total: Dim = 0
    for unit, items in sorted(families.items(), key=lambda family: not is_fixed(family[0])):
        places, length = _best_fit(items)
        offsets.update({item: total + place * unit for item, place in places.items()})
        total += length * unit
    return offsets, total


def _best_fit(sizes_and_spans: dict[Item, tuple[int, list[int]]]) -> tuple[dict[Item, int], int]:
    events: defaultdict[tuple[int, bool], list[Item]] = defaultdict(list)
    for item, (_, (first, last)) in sizes_and_spans.items():
        events[first, False].append(item)
        events[last, True].append(item)
    offsets: dict[Item, int] = {}
    holes: list[tuple[int, int]] = []  # start and end, in order
    total = 0
    for (_, is_death), items in sorted(events.items(), key=lambda event: event[0]):
        for item in items:
            size = sizes_and_spans[item][0]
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
