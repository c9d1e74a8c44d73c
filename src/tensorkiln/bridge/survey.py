"""Counts ops and finds what cannot be compiled, from the graph alone."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from tensorkiln import ops
from tensorkiln.bridge.host_calls import can_call
from tensorkiln.graph.frames import PRIMITIVES
from tensorkiln.graph.nodes import ARGUMENT, Function, Node, callees_of
from tensorkiln.limits import MAX_COMPILED_DEPTH
from tensorkiln.ops.filters import OpFilter, cpu_filter

UNSTRUCTURED = "its control flow does not form branches and loops"


class Obstacle(NamedTuple):
    node: Node
    reason: str


class Findings(NamedTuple):
    """The op count, first obstacle and first custom op of a node or a function, with all that it calls."""

    size: int = 0
    obstacle: Obstacle | None = None
    custom_op: Node | None = None


class Survey:
    """Examines nodes and functions, each function once. If it `calls_host`, what a program can call is no obstacle."""

    def __init__(
        self, custom_ops: Collection[str], op_filter: OpFilter = cpu_filter, *, calls_host: bool = False
    ) -> None:
        self._custom_ops, self._op_filter, self._calls_host = custom_ops, op_filter, calls_host
        self._functions: dict[Function, Findings] = {}
        self._depth = 0
        self.takes_strings = op_filter is cpu_filter

    def of_node(self, node: Node) -> Findings:
        if node.op == ARGUMENT:
            return Findings()
        if self.is_host_call(node):
            return Findings(1)
        if node.op in self._custom_ops:
            return Findings(1, Obstacle(node, "it is a custom op"), node)
        reason = _own_obstacle(node) or self._op_filter(node)
        own = Findings(1, Obstacle(node, reason) if reason else None)
        return _sum([own, *(self._of_callee(node, callee.function) for callee in callees_of(node))])

    def is_host_call(self, node: Node) -> bool:
        if not (self._calls_host and can_call(node, self._custom_ops)):
            return False
        return node.op in self._custom_ops or not ops.definition(node.op).lowers(node.attrs)

    def of_function(self, function: Function) -> Findings:
        return _sum(map(self.of_node, function.nodes.values()))

    def _of_callee(self, caller: Node, function: Function) -> Findings:
        if function not in self._functions:
            self._functions[function] = Findings(1, Obstacle(caller, "its function is recursive or nested too deeply"))
            if self._depth < MAX_COMPILED_DEPTH:
                self._depth += 1
                try:
                    self._functions[function] = self.of_function(function)
                finally:
                    self._depth -= 1
        return self._functions[function]


def _own_obstacle(node: Node) -> str | None:
    definition = ops.lookup(node.op)
    if definition is None:
        return "its op is not supported"
    if node.op in PRIMITIVES:
        return UNSTRUCTURED
    return None if definition.lowers(node.attrs) else "its op runs only on the host"


def _sum(parts: Iterable[Findings]) -> Findings:
    size, obstacle, custom_op = Findings()
    for part in parts:
        size, obstacle, custom_op = size + part.size, obstacle or part.obstacle, custom_op or part.custom_op
    return Findings(size, obstacle, custom_op)
