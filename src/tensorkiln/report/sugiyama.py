"""Sugiyama's method for drawing an acyclic graph in rows: ranking, crossing reduction and x coordinates.

Vertices are numbers from 0, and every edge leads from a lower number to a higher one.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from graphlib import TopologicalSorter
from itertools import pairwise, product

_RANKING_PASSES = 4
_ORDERING_SWEEPS = 8

Edge = tuple[int, int]
Rows = list[list[int]]  # the vertices of each row, from left to right
Neighbours = list[list[int]]  # for each vertex, those that its edges reach in one direction


def assign_ranks(count: int, edges: Iterable[Edge]) -> list[int]:
    """Gives each vertex a row, so that every edge leads down and edges are short."""
    above, below = _neighbours(count, edges)
    ranks = [0] * count
    for vertex in range(count):
        ranks[vertex] = max((ranks[x] + 1 for x in above[vertex]), default=0)
    # A vertex moves toward the side on which it has more edges. On a tie it goes down, to be near its users.
    for _ in range(_RANKING_PASSES):
        for vertex in reversed(range(count)):
            if len(above[vertex]) > len(below[vertex]):
                ranks[vertex] = max(ranks[x] for x in above[vertex]) + 1
            elif below[vertex]:
                ranks[vertex] = min(ranks[x] for x in below[vertex]) - 1
    used = {rank: row for row, rank in enumerate(sorted(set(ranks)))}
    return [used[rank] for rank in ranks]


class LayeredGraph:
    """A ranked graph in which an edge passes through a dummy vertex in each row between its ends."""

    def __init__(self, ranks: Sequence[int], edges: Iterable[Edge]) -> None:
        self.ranks = list(ranks)
        self.first_dummy = len(ranks)
        self.dummies: dict[Edge, range] = {}
        segments: list[Edge] = []
        for upper, lower in edges:
            start = len(self.ranks)
            self.ranks += range(ranks[upper] + 1, ranks[lower])
            self.dummies[upper, lower] = range(start, len(self.ranks))
            segments += pairwise([upper, *self.dummies[upper, lower], lower])
        self.above, self.below = _neighbours(len(self.ranks), segments)


def order_rows(graph: LayeredGraph) -> Rows:
    """Orders each row so that few edges cross. It sweeps down and up, sorting by the neighbours' mean position."""
    rows = _depth_first_rows(graph)
    positions = _positions(rows)
    best, fewest = [row.copy() for row in rows], _count_crossings(rows, graph.below, positions)
    for sweep in range(_ORDERING_SWEEPS):
        if not fewest:
            break
        for row in reversed(rows) if sweep % 2 else rows:
            _sort_by_barycentre(row, graph.below if sweep % 2 else graph.above, positions)
        for row in rows:
            _swap_adjacent(row, graph, positions)
        if (crossings := _count_crossings(rows, graph.below, positions)) < fewest:
            best, fewest = [row.copy() for row in rows], crossings
    return best


def assign_x(graph: LayeredGraph, rows: Rows, widths: Sequence[int], gap: int) -> list[int]:
    """Gives the x of each vertex's middle, by the method of Brandes and Köpf.

    Four drawings each lean toward one corner. A vertex lies midway between the middle two of its four places.
    """
    drawings = []
    for upward, sign in product((False, True), (1, -1)):
        turned = [row[::sign] for row in (reversed(rows) if upward else rows)]
        columns = _align(turned, graph.below if upward else graph.above, graph.first_dummy)
        drawings.append([sign * x for x in _compact(turned, columns, widths, gap)])
    narrowest = min(drawings, key=lambda xs: max(xs) - min(xs))
    shifts = [side(narrowest) - side(xs) for xs, side in zip(drawings, (min, max, min, max))]
    return [sum(sorted(x + shift for x, shift in zip(xs, shifts))[1:3]) // 2 for xs in zip(*drawings)]


def _neighbours(count: int, edges: Iterable[Edge]) -> tuple[Neighbours, Neighbours]:
    above: Neighbours = [[] for _ in range(count)]
    below: Neighbours = [[] for _ in range(count)]
    for upper, lower in edges:
        above[lower].append(upper)
        below[upper].append(lower)
    return above, below


def _positions(rows: Rows) -> dict[int, int]:
    return {vertex: position for row in rows for position, vertex in enumerate(row)}


def _depth_first_rows(graph: LayeredGraph) -> Rows:
    """Fills the rows in the order of a depth-first walk, which leaves a tree without crossings."""
    rows: Rows = [[] for _ in range(max(graph.ranks) + 1)]
    pending, seen = list(reversed(range(graph.first_dummy))), set()
    while pending:
        if (vertex := pending.pop()) not in seen:
            seen.add(vertex)
            rows[graph.ranks[vertex]].append(vertex)
            pending += reversed(graph.above[vertex] + graph.below[vertex])
    return rows


def _sort_by_barycentre(row: list[int], neighbours: Neighbours, positions: dict[int, int]) -> None:
    """Sorts a row in place. A vertex without neighbours on that side stays where it is."""
    means = {x: sum(map(positions.__getitem__, neighbours[x])) / len(neighbours[x]) for x in row if neighbours[x]}
    for position, vertex in zip([positions[x] for x in means], sorted(means, key=means.__getitem__)):
        row[position], positions[vertex] = vertex, position


def _swap_adjacent(row: list[int], graph: LayeredGraph, positions: dict[int, int]) -> None:
    """Swaps two vertices that stand side by side wherever that removes more crossings than it adds."""
    for at in range(len(row) - 1):
        left, right, saved = row[at], row[at + 1], 0
        for neighbours in graph.above, graph.below:
            for a in neighbours[left]:
                for b in neighbours[right]:
                    if a != b:
                        saved += 1 if positions[a] > positions[b] else -1
        if saved > 0:
            row[at], row[at + 1] = right, left
            positions[right], positions[left] = at, at + 1


def _count_crossings(rows: Rows, below: Neighbours, positions: dict[int, int]) -> int:
    crossings = 0
    for row in rows:
        earlier_ends: list[int] = []
        for vertex in row:
            for end in sorted(map(positions.__getitem__, below[vertex])):
                at = bisect_right(earlier_ends, end)
                crossings += len(earlier_ends) - at
                earlier_ends.insert(at, end)
    return crossings


def _align(rows: Rows, previous: Neighbours, first_dummy: int) -> list[int]:
    """Puts each vertex in line with a median neighbour in the previous row, unless that crosses another such pair.

    Returns each vertex's column, which is named by its first vertex.
    """
    positions = _positions(rows)
    columns = list(range(len(previous)))
    for row in rows[1:]:
        # Pairs of dummies have priority, so that long edges are straight. Each bounds the vertices before it.
        bounds, bound = [], len(previous)
        for vertex in reversed(row):
            bounds.append(bound)
            if vertex >= first_dummy and previous[vertex][0] >= first_dummy:
                bound = min(bound, positions[previous[vertex][0]])
        taken = -1
        for vertex, bound in zip(row, reversed(bounds)):
            others = sorted(previous[vertex], key=positions.__getitem__)
            for median in others[(len(others) - 1) // 2 : len(others) // 2 + 1]:
                if taken < positions[median] < bound:
                    columns[vertex], taken = columns[median], positions[median]
                    break
    return columns


def _compact(rows: Rows, columns: Sequence[int], widths: Sequence[int], gap: int) -> list[int]:
    """Packs the columns to the left, and then moves each up to its nearest right neighbour to close the holes."""
    to_the_left: dict[int, dict[int, int]] = {column: {} for column in columns}  # with the least distance to each
    for row in rows:
        for left, right in pairwise(row):
            distances, distance = to_the_left[columns[right]], (widths[left] + widths[right]) // 2 + gap
            distances[columns[left]] = max(distances.get(columns[left], 0), distance)
    order = list(TopologicalSorter(to_the_left).static_order())
    xs: dict[int, int] = {}
    for column in order:
        xs[column] = max((xs[left] + distance for left, distance in to_the_left[column].items()), default=0)
    limits: dict[int, int] = {}
    for column in reversed(order):
        x = xs[column] = limits.get(column, xs[column])
        for left, distance in to_the_left[column].items():
            limits[left] = min(limits.get(left, x), x - distance)
    return [xs[column] for column in columns]
