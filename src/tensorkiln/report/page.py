"""One HTML file that holds a model's description, the layout of its graph, and the script that shows them."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from importlib.resources import files
from string import Template
from typing import Any

from tensorkiln import progress
from tensorkiln.graph.nodes import Node
from tensorkiln.graph.pruning import predecessors
from tensorkiln.graph.subgraphs import closure
from tensorkiln.model import guesses
from tensorkiln.model.summary import Summary
from tensorkiln.report.contents import Contents
from tensorkiln.report.document import document
from tensorkiln.report.groups import Box, Group, Grouping
from tensorkiln.report.layout import lay_out

_SCRIPTS = ("dom.js", "views.js", "layout.js", "picture.js", "camera.js", "panel.js", "main.js")


def page(summary: Summary) -> str:
    contents = Contents(summary.source)
    data = {"model": document(summary, contents), **_pictures(summary, contents)}
    assets = files(__package__) / "assets"
    return Template((assets / "page.html").read_text("utf-8")).substitute(
        style=(assets / "page.css").read_text("utf-8"),
        script="\n".join((assets / name).read_text("utf-8") for name in _SCRIPTS),
        # Without a "<", no name can end the element that holds it.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _pictures(summary: Summary, contents: Contents) -> dict[str, Any]:
    """A picture for the graph, for each request's share of it, and for each function."""
    groups: list[Group] = []

    def picture(nodes: Mapping[str, Node], ends: Collection[str]) -> dict[str, Any]:
        grouping = Grouping(nodes, ends)
        groups.extend(grouping.groups)
        return {"group": len(groups) - len(grouping.groups), "tucked": grouping.tucked}

    pictures = {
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
    drawn = [_drawn(group, numbers) for group in progress.counted(groups, "laying out groups")]
    return {"pictures": pictures, "groups": drawn}


def _without_saver(summary: Summary, nodes: Mapping[str, Node]) -> dict[str, Node]:
    """tensorkiln reads and writes checkpoints by itself, so it does not matter that it has no ops for that."""
    saver = guesses.saver_nodes(summary.source)
    others = (node for name, node in nodes.items() if name not in saver)
    kept = closure(others, lambda node: (nodes[name] for name in predecessors(node) if name in nodes))
    return {name: node for name, node in nodes.items() if node in kept}


def _drawn(group: Group, numbers: Mapping[Group, int]) -> dict[str, Any]:
    """Edges from and to the outside meet in a point each: the first box and the last."""
    has_entry, has_exit = (any(ends[side] is None for ends in group.edges) for side in (0, 1))
    boxes = [{"kind": "point"}] * has_entry + [_box(x, numbers) for x in group.boxes] + [{"kind": "point"}] * has_exit
    last = len(boxes) - 1
    edges = {
        (0 if source is None else source + has_entry, last if user is None else user + has_entry): has_tensor
        for (source, user), has_tensor in group.edges.items()
    }
    links = {ends: (min(ends), max(ends)) for ends in edges}
    layout = lay_out(len(boxes), tuple(sorted(set(links.values()))), (0,) * has_entry + (last,) * has_exit)
    return {
        "boxes": [{**box, "row": layout.places[at][0], "x": layout.places[at][1]} for at, box in enumerate(boxes)],
        "edges": [
            {"from": ends[0], "to": ends[1], "isControl": not has_tensor, "lanes": layout.lanes.get(links[ends])}
            for ends, has_tensor in edges.items()
        ],
    }


def _box(box: Box, numbers: Mapping[Group, int]) -> dict[str, Any]:
    contents = {"node": box.members[0]} if box.inner is None else {"group": numbers[box.inner]}
    return {"kind": box.kind, "label": box.label, "output": box.output, **contents}
