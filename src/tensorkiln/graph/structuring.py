"""Turns TF1's control flow into If and While nodes, as far as that can be done."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from weakref import WeakValueDictionary

from tensorkiln.graph.branches import UnstructuredError, structure_branches
from tensorkiln.graph.frames import PRIMITIVES, Frame, find_frames
from tensorkiln.graph.loops import entry_guards, structure_loop
from tensorkiln.graph.nodes import Callee, Function, Node, SignatureLookup, callees_in, callees_of
from tensorkiln.graph.pruning import needed_nodes
from tensorkiln.graph.subgraphs import TensorTypes


class Structurer:
    """Structures functions and those that they call. What cannot be structured stays, and goes to `on_failure`."""

    def __init__(self, lookup: SignatureLookup, on_failure: Callable[[UnstructuredError], None]) -> None:
        self._lookup, self._on_failure = lookup, on_failure
        self._callees: WeakValueDictionary[Callee, Callee] = WeakValueDictionary()  # each refers to this

    def structure(self, function: Function) -> Function:
        nodes = {name: self._with_structured_callees(node) for name, node in needed_nodes(function).items()}
        function = replace(function, nodes=nodes)
        if not any(node.op in PRIMITIVES for node in nodes.values()):
            return function
        function, has_frames = self._structure_loops(function)
        if not has_frames:
            try:
                return structure_branches(function, self._lookup)
            except UnstructuredError as error:
                self._on_failure(error)
        return function

    def _with_structured_callees(self, node: Node) -> Node:
        changed = {name: self._structured(value) for name, value in node.attrs.items() if callees_in(value)}
        return replace(node, attrs={**node.attrs, **changed}) if changed else node

    def _structured(self, attribute: Callee | list[Callee]) -> Callee | list[Callee]:
        if isinstance(attribute, list):
            return list(map(self._structured_callee, attribute))
        return self._structured_callee(attribute)

    def _structured_callee(self, callee: Callee) -> Callee:
        return self._callees.setdefault(callee, Callee(callee.name, lambda: self.structure(callee.function)))

    def _structure_loops(self, function: Function) -> tuple[Function, bool]:
        """Makes a While of each loop that can be one. Also returns whether any frame is left."""
        root, *frames = find_frames(function)
        nodes = dict(function.nodes)
        types = TensorTypes(nodes, self._lookup)
        entries = {name: guard for frame in (root, *frames) for name, guard in entry_guards(frame, types).items()}
        loops: dict[Frame, list[Node]] = {}
        moved: dict[str, str] = {}  # the While that now holds each node
        for frame in reversed(frames):
            if any(isinstance(step, Frame) and step not in loops for step in frame.steps):
                continue
            inner = [node for step in frame.steps for node in (loops[step] if isinstance(step, Frame) else [step])]
            try:
                loops[frame] = structure_loop(frame, inner, entries, types, self._lookup)
            except UnstructuredError as error:
                self._on_failure(error)
                continue
            moved |= dict.fromkeys((node.name for node in (*frame.enters, *inner)), loops[frame][0].name)
            for node in loops[frame]:
                nodes[node.name] = node
                moved.pop(node.name, None)

        def outermost(name: str) -> str:
            while name in moved:
                name = moved[name]
            return name

        remaining = {name: node for name, node in nodes.items() if name not in moved}
        targets = tuple(map(outermost, function.targets))
        return replace(function, nodes=remaining, targets=targets), len(loops) < len(frames)


def functions_within(root: Function) -> Iterator[Function]:
    """Yields `root`, and then each function that its needed nodes call, directly or not."""
    functions, seen = [root], {root}
    for function in functions:
        yield function
        called = {x.function: None for node in needed_nodes(function).values() for x in callees_of(node)}
        functions += [inner for inner in called if inner not in seen]
        seen.update(called)


def nodes_within(root: Function) -> Iterator[Node]:
    return (node for function in functions_within(root) for node in needed_nodes(function).values())
