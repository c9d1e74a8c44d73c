"""Places the boxes of one group in rows, and routes the edges between them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from tensorkiln.graph.components import strong_components
from tensorkiln.report.sugiyama import Edge, LayeredGraph, assign_ranks, assign_x, order_rows

# In pixels, as in layout.js.
_BOX_WIDTH = 184
_LANE_WIDTH = 2
_GAP = 20

_SHELF_WIDTH = 5 * (_BOX_WIDTH + _GAP)
# An edge takes a lane in each row that it passes. Too many would take long to place, and hide the boxes.
_LANES_PER_BOX = 6
_MAX_EDGE_LENGTH = 24


class GroupLayout(NamedTuple):
    places: dict[int, tuple[int, int]]  # each box's row, and the x of its middle
    lanes: dict[Edge, list[int]]  # each drawn edge's x in the rows between its ends


@lru_cache(maxsize=1024)  # Networks repeat their blocks.
def lay_out(count: int, edges: tuple[Edge, ...], points: tuple[int, ...]) -> GroupLayout:
    """Lays out `count` boxes. Each edge leads from a lower number to a higher one. `points` are boxes without size."""
    components = _connected_components(count, _edges_to_draw(count, edges))
    parts = [_lay_out_connected(boxes, inner_edges, points) for boxes, inner_edges in components]
    return _pack_on_shelves(sorted(parts, key=lambda x: (x.places.keys().isdisjoint(points), min(x.places))))


def _edges_to_draw(count: int, edges: Sequence[Edge]) -> list[Edge]:
    """Chooses the shortest edges, until the lanes run out."""
    rows = assign_ranks(count, edges)
    kept, budget = [], _LANES_PER_BOX * max(count, _MAX_EDGE_LENGTH)
    for length, edge in sorted((rows[b] - rows[a], (a, b)) for a, b in edges):
        budget -= length
        if budget < 0 or length > _MAX_EDGE_LENGTH:
            break
        kept.append(edge)
    return sorted(kept)


def _connected_components(count: int, edges: Sequence[Edge]) -> Iterator[tuple[list[int], list[Edge]]]:
    neighbours: dict[int, list[int]] = {box: [] for box in range(count)}
    for a, b in edges:
        neighbours[a].append(b)
        neighbours[b].append(a)
    for boxes in map(sorted, strong_components(neighbours)):
        yield boxes, [(a, b) for a in boxes for b in neighbours[a] if a < b]


def _lay_out_connected(boxes: Sequence[int], edges: Sequence[Edge], points: Collection[int]) -> GroupLayout:
    vertices = {box: vertex for vertex, box in enumerate(boxes)}
    renumbered = [(vertices[a], vertices[b]) for a, b in edges]
    graph = LayeredGraph(assign_ranks(len(boxes), renumbered), renumbered)
    widths = [_LANE_WIDTH if box in points else _BOX_WIDTH for box in boxes]
    widths += [_LANE_WIDTH] * (len(graph.ranks) - len(boxes))
    xs = assign_x(graph, order_rows(graph), widths, _GAP)
    return GroupLayout(
        {box: (graph.ranks[vertex], xs[vertex]) for box, vertex in vertices.items()},
        {edge: [xs[dummy] for dummy in graph.dummies[ends]] for edge, ends in zip(edges, renumbered)},
    )


def _pack_on_shelves(parts: Sequence[GroupLayout]) -> GroupLayout:
    """Sets unconnected parts side by side, and below each other once that gets wide."""
    whole = GroupLayout({}, {})
    left = top = bottom = 0
    for part in parts:
        xs = [x for _, x in part.places.values()] + [x for lanes in part.lanes.values() for x in lanes]
        width = max(xs) - min(xs) + _BOX_WIDTH + _GAP
        if left and left + width > _SHELF_WIDTH:
            left, top = 0, bottom
        shift = left - min(xs)
        whole.places.update({box: (top + row, x + shift) for box, (row, x) in part.places.items()})
        whole.lanes.update({edge: [x + shift for x in lanes] for edge, lanes in part.lanes.items()})
        left, bottom = left + width, max(bottom, top + 1 + max(row for row, _ in part.places.values()))
    return whole
