"""Builds one HTML file that holds a model's description, the layout of its graph, and the script that shows them."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from importlib.resources import files
from string import Template
from typing import Literal, NotRequired, TypedDict

from tensorkiln.graph.nodes import Endpoint, Node
from tensorkiln.graph.pruning import predecessors
from tensorkiln.graph.subgraphs import closure
from tensorkiln.model.summary import Summary
from tensorkiln.report.contents import Contents
from tensorkiln.report.document import document
from tensorkiln.report.groups import Box, Group, Grouping
from tensorkiln.report.layout import lay_out
from tensorkiln.support import progress

_SCRIPTS = ("dom.js", "views.js", "layout.js", "picture.js", "camera.js", "panel.js", "main.js")

_EdgeJson = TypedDict("_EdgeJson", {"from": int, "to": int, "isControl": bool, "lanes": list[int] | None})


class _BoxJson(TypedDict):
    kind: Literal["node", "scope", "part", "point"]
    row: int
    x: int
    label: NotRequired[str]
    output: NotRequired[Endpoint | None]
    node: NotRequired[str]
    group: NotRequired[int]  # of what it holds, as a position among the page's groups


class _GroupJson(TypedDict):
    boxes: list[_BoxJson]
    edges: list[_EdgeJson]


class _PictureJson(TypedDict):
    group: int  # the outermost
    shownBy: dict[str, str]  # for each hidden node, the drawn one that stands for it


class _PicturesJson(TypedDict):
    graph: _PictureJson
    requests: list[_PictureJson]
    functions: dict[str, _PictureJson]


def page(summary: Summary) -> str:
    contents = Contents(summary.source)
    model = document(summary, contents)
    pictures, groups = _pictures(summary, contents)
    data = {"model": model, "pictures": pictures, "groups": groups}
    assets = files(__package__) / "assets"
    return Template((assets / "page.html").read_text("utf-8")).substitute(
        style=(assets / "page.css").read_text("utf-8"),
        script="\n".join((assets / name).read_text("utf-8") for name in _SCRIPTS),
        # Without a "<", no name can end the element that holds it.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _pictures(summary: Summary, contents: Contents) -> tuple[_PicturesJson, list[_GroupJson]]:
    """Lays out the graph, each request's share of it, and each function."""
    groups: list[Group] = []

    def picture(nodes: Mapping[str, Node], ends: Collection[str]) -> _PictureJson:
        grouping = Grouping(nodes, ends)
        groups.extend(grouping.groups)
        return {"group": len(groups) - len(grouping.groups), "shownBy": grouping.shown_by}

    pictures: _PicturesJson = {
        "graph": picture(_without_saver(summary, contents.nodes), ()),
        "requests": [
            picture({x: contents.nodes[x] for x in request.nodes}, request.ends) for request in summary.requests
        ],
        "functions": {
            name: picture(function.nodes, {result.node for result in function.results})
            for name, function in contents.functions.items()
        },
    }
    numbers = {group: number for number, group in enumerate(groups)}
    return pictures, [_lay_out_group(group, numbers) for group in progress.counted(groups, "laying out groups")]


def _without_saver(summary: Summary, nodes: Mapping[str, Node]) -> dict[str, Node]:
    """Drops the saver's nodes. They would show as unsupported, though tensorkiln handles checkpoints by itself."""
    saver = summary.source.saver_nodes()
    others = (node for name, node in nodes.items() if name not in saver)
    kept = closure(others, lambda node: (nodes[name] for name in predecessors(node) if name in nodes))
    return {name: node for name, node in nodes.items() if node in kept}


def _lay_out_group(group: Group, numbers: Mapping[Group, int]) -> _GroupJson:
    """Places a group's boxes. Edges from and to the outside meet in a point each: the first box and the last."""
    has_entry, has_exit = (any(ends[side] is None for ends in group.edges) for side in (0, 1))
    boxes: list[Box | None] = [*[None] * has_entry, *group.boxes, *[None] * has_exit]
    last = len(boxes) - 1
    edges = {
        (0 if source is None else source + has_entry, last if user is None else user + has_entry): has_tensor
        for (source, user), has_tensor in group.edges.items()
    }
    downward = {ends: (min(ends), max(ends)) for ends in edges}
    layout = lay_out(len(boxes), tuple(sorted(set(downward.values()))), (0,) * has_entry + (last,) * has_exit)
    return {
        "boxes": [_box_json(box, *layout.places[at], numbers) for at, box in enumerate(boxes)],
        "edges": [
            {"from": ends[0], "to": ends[1], "isControl": not has_tensor, "lanes": layout.lanes.get(downward[ends])}
            for ends, has_tensor in edges.items()
        ],
    }


def _box_json(box: Box | None, row: int, x: int, numbers: Mapping[Group, int]) -> _BoxJson:
    if box is None:
        return {"kind": "point", "row": row, "x": x}
    common: _BoxJson = {"kind": box.kind, "row": row, "x": x, "label": box.label, "output": box.output}
    return {**common, "node": box.members[0]} if box.inner is None else {**common, "group": numbers[box.inner]}
