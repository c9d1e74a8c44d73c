"""Places the boxes of one group in rows. Grandalf orders and aligns them, by Sugiyama's method."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from grandalf.graphs import Edge, Graph, Vertex
from grandalf.layouts import SugiyamaLayout, VertexViewer

# In pixels, as in layout.js.
_BOX_WIDTH = 184
_LANE_WIDTH = 2
_GAP = 20

_SHELF_WIDTH = 5 * (_BOX_WIDTH + _GAP)
# An edge takes a lane in each row that it passes. Too many would take long to place, and hide the boxes.
_LANES_FOR_EACH_BOX = 6
_LONGEST_EDGE = 24
_ORDERING_ROUNDS = 2.5

Link = tuple[int, int]


class Layout(NamedTuple):
    places: dict[int, tuple[int, int]]  # each box's row, and the x of its middle
    lanes: dict[Link, list[int]]  # each drawn edge's x in the rows between its ends


@lru_cache(maxsize=1024)  # Networks repeat their blocks.
def lay_out(count: int, links: tuple[Link, ...], points: tuple[int, ...]) -> Layout:
    """Each link leads from a lower number to a higher one. `points` are the boxes that have no size."""
    vertices = [Vertex(number) for number in range(count)]
    for vertex in vertices:
        vertex.view = VertexViewer(_LANE_WIDTH if vertex.data in points else _BOX_WIDTH)
    graph = Graph(vertices, [Edge(vertices[a], vertices[b], data=(a, b)) for a, b in _affordable(count, links)])
    parts = sorted(map(_lay_out_connected, graph.C), key=lambda x: (x.places.keys().isdisjoint(points), min(x.places)))
    return _on_shelves(parts)


def _affordable(count: int, links: Sequence[Link]) -> list[Link]:
    """The shortest links."""
    rows = [0] * count
    for a, b in sorted(links):
        rows[b] = max(rows[b], rows[a] + 1)
    latest: dict[int, int] = {}
    for a, b in sorted(links, reverse=True):
        rows[a] = latest[a] = min(latest.get(a, count), rows[b] - 1)
    kept, budget = [], _LANES_FOR_EACH_BOX * max(count, _LONGEST_EDGE)
    for length, link in sorted((rows[b] - rows[a], (a, b)) for a, b in links):
        budget -= length
        if budget < 0 or length > _LONGEST_EDGE:
            break
        kept.append(link)
    return sorted(kept)


def _lay_out_connected(component: Any) -> Layout:
    sugiyama = SugiyamaLayout(component)
    sugiyama.xspace, sugiyama.dw = _GAP, _LANE_WIDTH
    sugiyama.init_all(inverted_edges=[], optimize=True)
    sugiyama.draw(_ORDERING_ROUNDS)

    def x_of(vertex: Any) -> int:
        return round(vertex.view.xy[0])

    def lanes_of(edge: Any) -> list[int]:
        by_row = sugiyama.ctrls.get(edge, {})
        return [x_of(by_row[row]) for row in sorted(by_row)[1:-1]]

    return Layout(
        {vertex.data: (sugiyama.grx[vertex].rank, x_of(vertex)) for vertex in component.sV},
        {edge.data: lanes_of(edge) for edge in component.sE},
    )


def _on_shelves(parts: Sequence[Layout]) -> Layout:
    """Parts that no edge joins stand side by side, and below each other once that gets wide."""
    whole = Layout({}, {})
    left = top = bottom = 0
    for part in parts:
        xs = [x for _, x in part.places.values()] + [x for lanes in part.lanes.values() for x in lanes]
        width = max(xs) - min(xs) + _BOX_WIDTH + _GAP
        if left and left + width > _SHELF_WIDTH:
            left, top = 0, bottom
        shift = left - min(xs)
        whole.places.update({box: (top + row, x + shift) for box, (row, x) in part.places.items()})
        whole.lanes.update({link: [x + shift for x in lanes] for link, lanes in part.lanes.items()})
        left, bottom = left + width, max(bottom, top + 1 + max(row for row, _ in part.places.values()))
    return whole
