"""Covers a length with vectors."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tensorkiln.codegen import indexing
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Index
from tensorkiln.hlo.sizes import Dim, Size


class Strip(NamedTuple):
    start: Index
    lanes: int
    mask: k.Number | None = None


def strips(length: Dim, lanes: int) -> Iterator[Strip]:
    """Loops over the whole vectors. The rest is a narrower vector, or a masked one if its length is open."""
    steps, rest = length // lanes, length % lanes
    if isinstance(rest, Size):
        for start in k.loop(0, length - rest, lanes):
            yield Strip(indexing.vector_start(start, length, lanes), lanes)
        with k.when(k.as_number(rest) > 0):
            yield Strip(
                indexing.vector_start(k.as_number(length - rest), length, lanes),
                lanes,
                indexing.first_lanes(rest, lanes),
            )
        return
    for step in indexing.counting(steps):
        yield Strip(step * lanes, lanes)
    if rest:
        yield Strip(indexing.fixed(length - rest), rest)


def largest_lane(x: k.Number) -> k.Number:
    """Reduces a power of two of lanes."""
    while half := x.lanes // 2:
        x = k.maximum(x[half:], x[:half])
    return x
