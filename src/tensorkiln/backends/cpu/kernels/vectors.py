"""Covers a length with vectors."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from typing import NamedTuple

from tensorkiln.codegen import indexing
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound, Index
from tensorkiln.hlo.sizes import Dim, Size


class Strip(NamedTuple):
    start: Index
    lanes: int
    mask: k.Number | None = None


def strips(length: Dim, lanes: int, part: tuple[k.Number, k.Number] | None = None) -> Iterator[Strip]:
    """Loops over the whole vectors. The rest is a narrower vector, or a masked one if its length is open.

    A `part` is the range of the vectors' numbers to visit. It may reach past the end.
    """
    steps, rest = length // lanes, length % lanes
    bounds: tuple[Bound, Bound] = (part[0], k.minimum(part[1], steps)) if part else (0, steps)
    if isinstance(rest, Size):
        for number in k.loop(*bounds):
            yield Strip(indexing.vector_start(number * lanes, length, lanes), lanes)
    else:
        for step in indexing.counting(steps, *bounds):
            yield Strip(step * lanes, lanes)
    with k.when(part[1] > steps) if part and rest else nullcontext():
        if isinstance(rest, Size):
            with k.when(k.as_number(rest) > 0):
                start = indexing.vector_start(k.as_number(length - rest), length, lanes)
                yield Strip(start, lanes, indexing.first_lanes(rest, lanes))
        elif rest:
            yield Strip(indexing.fixed(length - rest), rest)


def largest_lane(x: k.Number) -> k.Number:
    """Reduces a power of two of lanes."""
    while half := x.lanes // 2:
        x = k.maximum(x[half:], x[:half])
    return x
