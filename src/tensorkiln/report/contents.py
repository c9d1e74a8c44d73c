"""Reads every node of a model, and every function that one calls, as far as they can be read."""

from __future__ import annotations

from tensorkiln.errors import OpError
from tensorkiln.frontends.source import Source
from tensorkiln.graph.nodes import Function, Node, callees_of


class Contents:
    """A model's nodes and functions. One that is malformed is left empty, and `faults` says why."""

    def __init__(self, source: Source) -> None:
        self.faults: dict[str, str] = {}
        self.nodes = {name: self._read(source, name) for name in source.nodes}
        self.functions: dict[str, Function] = {}
        pending = list(self.nodes.values())
        for callee in (callee for node in pending for callee in callees_of(node)):
            if callee.name not in self.functions:
                try:
                    self.functions[callee.name] = callee.function
                except OpError as error:
                    self.functions[callee.name] = Function(callee.name, {})
                    self.faults[f"the function {callee.name}"] = str(error)
                pending += self.functions[callee.name].nodes.values()

    def _read(self, source: Source, name: str) -> Node:
        try:
            return source.nodes[name]
        except OpError as error:
            self.faults[f"the node {name}"] = str(error)
            return Node(name, source.node_ops[name])
