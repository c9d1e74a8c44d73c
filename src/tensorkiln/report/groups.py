"""Cuts a graph into groups that fold: functions, name scopes, and parts of a scope that is too large to draw."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import field
from typing import Literal

from tensorkiln import dtypes
from tensorkiln.graph.components import strong_components
from tensorkiln.graph.frames import ENTERS, EXITS, MERGES, NEXT_ITERATIONS, SWITCHES
from tensorkiln.graph.nodes import ARGUMENT, VARIABLES, Endpoint, Node
from tensorkiln.graph.pruning import predecessors
from tensorkiln.support.records import dataclass

_MAX_BOXES = 200
_BOXES_PER_PART = 100
_READS = {"Identity", "ReadVariableOp", *ENTERS}

# For each node, those at the other ends of its edges, with the port. A control edge has none.
_Edges = dict[str, list[tuple[str, int | None]]]


@dataclass(eq=False)
class Box:
    kind: Literal["node", "scope", "part"]
    label: str
    members: list[str]
    inner: Group | None = None
    output: Endpoint | None = None  # if only one tensor leaves the box


@dataclass(eq=False)
class Group:
    """Boxes, each after those that it needs, loops aside. An edge's end is a box's position, or None for outside."""

    boxes: list[Box] = field(default_factory=list)
    edges: dict[tuple[int | None, int | None], bool] = field(default_factory=dict)  # whether each carries a tensor


class Grouping:
    """Builds the groups of one graph or function. `ends` are the nodes whose values leave it, or that are fed."""

    def __init__(self, nodes: Mapping[str, Node], ends: Collection[str]) -> None:
        # Constants and variables would crowd the picture, so each is hidden, and shown by its first user.
        self.shown_by = _hide_weights(nodes, ends)
        self._nodes = {name: node for name, node in nodes.items() if name not in self.shown_by}
        self._paths = {name: name.split("/") for name in self._nodes}
        self._inputs: _Edges = {name: [] for name in self._nodes}
        self._users: _Edges = {name: [] for name in self._nodes}
        for name, node in self._nodes.items():
            for source, port in (*node.inputs, *((control, None) for control in node.controls)):
                # Every Switch of a loop takes its condition, which says nothing new.
                if source in self._nodes and self._nodes[source].op != "LoopCond":
                    self._inputs[name].append((source, port))
                    self._users[source].append((name, port))
        self._gather_loop_variables()
        self.groups = [Group()]
        pending = [(self.groups[0], _topological_order(self._nodes), 0)]
        for group, members, depth in pending:
            self._fill(group, members, depth)
            for box in (box for box in group.boxes if box.kind != "node"):
                box.inner = Group()
                self.groups.append(box.inner)
                pending.append(
                    (box.inner, box.members, self._shared_depth(box.members) if box.kind == "scope" else depth)
                )

    def _gather_loop_variables(self) -> None:
        """Puts the six nodes with which TF1 carries one value round a loop in a scope of their own."""

        def neighbours(names: Iterable[str], edges: _Edges, ops: Collection[str]) -> list[str]:
            return [other for name in names for other, _ in edges[name] if self._nodes[other].op in ops]

        counts: Counter[tuple[str, ...]] = Counter()
        for merge in (name for name, node in self._nodes.items() if node.op in MERGES):
            if steps := neighbours([merge], self._inputs, NEXT_ITERATIONS):
                switches = neighbours([merge], self._users, SWITCHES)
                ends = neighbours([merge], self._inputs, ENTERS) + neighbours(
                    switches, self._users, {"Identity", *EXITS}
                )
                scope = tuple(merge.split("/")[:-1])
                counts[scope] += 1
                for name in (merge, *steps, *switches, *ends):
                    self._paths[name] = [*scope, f"loop variable {counts[scope]}", name]

    def _shared_depth(self, members: Iterable[str]) -> int:
        """Counts the enclosing scopes that all the nodes share."""
        levels = zip(*(self._paths[name] for name in members))
        return sum(1 for _ in itertools.takewhile(lambda names: len(set(names)) == 1, levels))

    def _fill(self, group: Group, members: Sequence[str], depth: int) -> None:
        """Gives a group its boxes and the edges between them."""
        boxes = self._sort_boxes(self._scope_boxes(members, depth))
        group.boxes = _split_into_parts(boxes) if len(boxes) > _MAX_BOXES else boxes
        position = {name: at for at, box in enumerate(group.boxes) for name in box.members}
        for at, box in enumerate(group.boxes):
            links: list[tuple[int | None, int | None, int | None]] = []
            links += [(position.get(x), at, port) for name in box.members for x, port in self._inputs[name]]
            leaving = [
                (name, x, port) for name in box.members for x, port in self._users[name] if position.get(x) != at
            ]
            links += [(at, None, port) for _, user, port in leaving if user not in position]
            for source, user, port in links:
                if source != user:
                    group.edges[source, user] = group.edges.get((source, user), False) or port is not None
            tensors = {Endpoint(name, port) for name, _, port in leaving if port is not None}
            box.output = tensors.pop() if len(tensors) == 1 else None

    def _scope_boxes(self, members: Sequence[str], depth: int) -> list[Box]:
        """Makes a box for each scope at this depth. A scope that holds only one thing is drawn as that thing."""
        scopes = defaultdict(list)
        for name in members:
            scopes[tuple(self._paths[name][depth : depth + 1])].append(name)
        boxes = []
        for names in scopes.values():
            path = self._paths[names[0]][: self._shared_depth(names)]
            boxes.append(Box("scope" if len(names) > 1 else "node", "/".join(path[depth:] or path[-1:]), names))
        return boxes

    def _sort_boxes(self, boxes: Sequence[Box]) -> list[Box]:
        """Sorts boxes topologically. Scopes can form a cycle where nodes do not, and then keep their order."""
        first = {name: box.members[0] for box in boxes for name in box.members}
        position = {box.members[0]: at for at, box in enumerate(boxes)}
        needs = {
            box.members[0]: [first[x] for name in box.members for x, _ in self._inputs[name] if x in first]
            for box in boxes
        }
        return [boxes[at] for cycle in strong_components(needs) for at in sorted(position[x] for x in cycle)]


def _topological_order(nodes: Mapping[str, Node]) -> list[str]:
    """Lists each node after its inputs, ignoring the back edges of loops."""
    needs = {
        name: [x for x in predecessors(node) if x in nodes and nodes[x].op not in NEXT_ITERATIONS]
        for name, node in nodes.items()
    }
    return list(itertools.chain.from_iterable(strong_components(needs)))


def _split_into_parts(boxes: Sequence[Box]) -> list[Box]:
    size = math.ceil(len(boxes) / min(math.ceil(len(boxes) / _BOXES_PER_PART), _BOXES_PER_PART))
    runs = (boxes[start : start + size] for start in range(0, len(boxes), size))
    return [Box("part", f"{run[0].label} … {run[-1].label}", [x for box in run for x in box.members]) for run in runs]


def _hide_weights(nodes: Mapping[str, Node], ends: Collection[str]) -> dict[str, str]:
    """Maps each constant, variable, handle and read of one to the drawn node that stands for it."""
    order = _topological_order(nodes)
    weights: set[str] = set()
    for name in order:
        node = nodes[name]
        is_read = node.op in _READS and all(x.node in weights for x in node.inputs)
        if name not in ends and (is_read or _is_weight(node)):
            weights.add(name)
    shown_by: dict[str, str] = {}
    for name in reversed(order):
        shown_by |= {x.node: shown_by.get(name, name) for x in nodes[name].inputs if x.node in weights}
    return shown_by


def _is_weight(node: Node) -> bool:
    is_handle = node.op == ARGUMENT and node.attrs.get("T") is dtypes.RESOURCE
    return is_handle or node.op == "Const" or node.op in VARIABLES
