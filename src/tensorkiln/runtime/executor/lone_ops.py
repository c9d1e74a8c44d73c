"""Runs one op as a program of its own. Nodes that are alike share it, so that it is traced and compiled once."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from tensorkiln.backends.device_arrays import TENSORS
from tensorkiln.errors import OpError
from tensorkiln.graph.nodes import ARGUMENT, Endpoint, Function, Node
from tensorkiln.ops.registry import OpDef
from tensorkiln.runtime.executor.steps import Kernel, Request
from tensorkiln.runtime.programs import Programs, Runner
from tensorkiln.support import profiling


class LoneOps:
    def __init__(self, programs: Programs) -> None:
        self._programs = programs
        self._runners: dict[Hashable, Runner] = {}
        # A program bears the name of the node that it was made for, and a profile would show that.
        self._may_share = profiling.current() is None

    def kernel(self, node: Node, definition: OpDef) -> Kernel:
        """The program reads references by itself."""
        runner: Runner | None = None

        def run(inputs: list[Any], request: Request) -> list[Any]:
            nonlocal runner
            runner = runner or self._runner(node, definition, inputs)
            try:
                return runner(inputs, request.deadline)
            except OpError as error:
                if error.node_op == node.op:
                    error.node_name = node.name
                raise

        return run

    def _runner(self, node: Node, definition: OpDef, inputs: list[Any]) -> Runner:
        is_pure = inputs and not definition.stateful and all(isinstance(x, TENSORS) for x in inputs)
        key = _likeness(node, definition, inputs) if is_pure and self._may_share else node
        if key not in self._runners:
            self._runners.setdefault(
                key, self._programs.runner(_function_of(node, definition), lazy=True, is_lone=True)
            )
        return self._runners[key]


def _likeness(node: Node, definition: OpDef, inputs: list[Any]) -> Hashable:
    """Nodes whose first inputs need one program are likely to go on so, and then do not crowd each other's cache."""
    attrs = [(name, x if isinstance(x, np.dtype) else repr(x)) for name, x in node.attrs.items()]
    constants = [inputs[port].tobytes() for port in definition.constant_ports(node.attrs)]
    return node.op, *attrs, *constants, *[(x.shape, x.dtype) for x in inputs]


def _function_of(node: Node, definition: OpDef) -> Function:
    names = tuple(f"{node.name}:input{position}" for position in range(len(node.inputs)))
    nodes = {name: Node(name, ARGUMENT) for name in names}
    nodes[node.name] = replace(node, inputs=tuple(map(Endpoint, names)), controls=())
    results = tuple(Endpoint(node.name, port) for port in range(len(definition.carried_dtypes(node.attrs))))
    return Function(node.name, nodes, names, results, (node.name,))
