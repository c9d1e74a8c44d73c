"""Runs one op as a program of its own. Nodes that are alike share it, so that it is traced and compiled once."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from tensorkiln.backends.device_arrays import TENSORS
from tensorkiln.bridge.symbols import FixedAxes
from tensorkiln.errors import OpError
from tensorkiln.graph.nodes import ARGUMENT, Endpoint, Function, Node
from tensorkiln.ops.registry import OpDef
from tensorkiln.runtime.compiler import Compiler, Role
from tensorkiln.runtime.dispatcher import Dispatcher
from tensorkiln.runtime.executor.steps import Call, Slot
from tensorkiln.support import profiling


def contiguous(values: Sequence[Slot]) -> list[Slot]:
    """Copies the views that host kernels may give, which a program cannot take."""
    return [np.asarray(x, order="C") if isinstance(x, np.ndarray) else x for x in values]


class LoneOp:
    """The kernel of one node. Its program reads references by itself."""

    def __init__(self, node: Node, choose: Callable[[list[Slot]], Dispatcher]) -> None:
        self._node, self._choose = node, choose
        self._dispatcher: Dispatcher | None = None

    def dispatcher(self, inputs: list[Slot]) -> Dispatcher:
        self._dispatcher = self._dispatcher or self._choose(inputs)
        return self._dispatcher

    def __call__(self, inputs: list[Slot], call: Call) -> Sequence[Slot]:
        try:
            return (self._dispatcher or self.dispatcher(inputs))(contiguous(inputs), call.deadline)
        except OpError as error:
            if error.node_op == self._node.op:
                error.node_name = self._node.name
            raise


class LoneOps:
    """Makes the kernels of one request's lone ops."""

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self._dispatchers: dict[Hashable, Dispatcher] = {}
        # A program bears the name of the node that it was made for, and a profile would show that.
        self._may_share = profiling.current() is None

    def kernel(self, node: Node, fixed: Sequence[FixedAxes], definition: OpDef) -> LoneOp:
        return LoneOp(node, partial(self._dispatcher, node, fixed, definition))

    def _dispatcher(self, node: Node, fixed: Sequence[FixedAxes], definition: OpDef, inputs: list[Slot]) -> Dispatcher:
        key: Hashable = node
        if self._may_share and inputs and not definition.stateful and all(isinstance(x, TENSORS) for x in inputs):
            # Named for its op, so that its key on disk does not depend on which of the nodes runs first.
            key, node = _likeness(node, fixed, definition, inputs), replace(node, name=node.op)
        if key not in self._dispatchers:
            self._dispatchers.setdefault(
                key, Dispatcher(self._compiler, cache(partial(_function_of, node, definition)), fixed, Role.LONE_OP)
            )
        return self._dispatchers[key]


def _likeness(node: Node, fixed: Sequence[FixedAxes], definition: OpDef, inputs: list[Slot]) -> Hashable:
    """Makes a key that is equal for nodes whose first inputs need one program, as their later ones likely will."""
    attrs = [(name, x if isinstance(x, np.dtype) else repr(x)) for name, x in node.attrs.items()]
    constants = [inputs[port].tobytes() for port in definition.constant_ports(node.attrs)]
    types = [
        (x.dtype, *[n if axis in axes else None for axis, n in enumerate(x.shape)]) for x, axes in zip(inputs, fixed)
    ]
    return node.op, *attrs, *constants, *types


def _function_of(node: Node, definition: OpDef) -> Function:
    names = tuple(f"{node.name}:input{position}" for position in range(len(node.inputs)))
    nodes = {name: Node(name, ARGUMENT) for name in names}
    nodes[node.name] = replace(node, inputs=tuple(map(Endpoint, names)), controls=())
    results = tuple(Endpoint(node.name, port) for port in range(len(definition.carried_dtypes(node.attrs))))
    return Function(node.name, nodes, names, results, (node.name,))
