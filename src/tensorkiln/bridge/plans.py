"""Orders a function's nodes and finds the arguments that it passes on, once however often it is lowered."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tensorkiln.graph.nodes import ARGUMENT, CALLS, Endpoint, Function, Node, callees_of
from tensorkiln.graph.pruning import execution_order
from tensorkiln.limits import MAX_COMPILED_DEPTH
from tensorkiln.ops.control.functional import BRANCHES, LOOPS
from tensorkiln.support.records import dataclass

_IDENTITIES = ("Identity", "IdentityN", "RefIdentity", "StopGradient", "Snapshot")
_FORWARDERS = {*_IDENTITIES, *CALLS, *BRANCHES, *LOOPS}


@dataclass(frozen=True)
class Plan:
    nodes: list[Node]  # in the order in which they run, without the arguments
    forwarded: list[int | None]  # for each result, the argument that it merely passes on

    @property
    def invariant(self) -> list[int | None]:
        """Gives `forwarded` for a loop's body: only those results that stay in their place."""
        return [at if at == position else None for position, at in enumerate(self.forwarded)]


def plan(function: Function, callers: tuple[Function, ...] = ()) -> Plan:
    if Plan not in function.analyses:
        nodes = {name: _whole_array_gather(node, function) or node for name, node in function.nodes.items()}
        order = [node for node in execution_order(replace(function, nodes=nodes)) if node.op != ARGUMENT]
        arguments = {Endpoint(name): index for index, name in enumerate(function.arguments)}
        for node in order:
            if node.op in _FORWARDERS and not arguments.keys().isdisjoint(node.inputs):
                for port, position in enumerate(_forwarded_inputs(node, (*callers, function))):
                    if position is not None and position < len(node.inputs) and node.inputs[position] in arguments:
                        arguments[Endpoint(node.name, port)] = arguments[node.inputs[position]]
        function.analyses[Plan] = Plan(order, [arguments.get(result) for result in function.results])
    return function.analyses[Plan]


def _forwarded_inputs(node: Node, callers: tuple[Function, ...]) -> list[int | None]:
    """Finds, for each output, the position of the input that it equals."""
    if node.op in _IDENTITIES:
        return list(range(len(node.inputs)))
    functions = [callee.function for callee in callees_of(node)]
    if not functions or len(callers) > MAX_COMPILED_DEPTH or not set(functions).isdisjoint(callers):
        return []
    if node.op in CALLS:
        return plan(functions[0], callers).forwarded
    if node.op in LOOPS and "body" in node.attrs:
        return plan(node.attrs["body"].function, callers).invariant
    if node.op in BRANCHES:
        return [at if at is None else at + 1 for at in commonly_forwarded([plan(x, callers) for x in functions])]
    return []


def commonly_forwarded(branches: Sequence[Plan]) -> list[int | None]:
    return [first if set(rest) <= {first} else None for first, *rest in zip(*(x.forwarded for x in branches))]


def _whole_array_gather(node: Node, function: Function) -> Node | None:
    """Rewrites TF1's gather of `range(size)` as a stack, since that range has no static shape if the array grows."""

    def producer(user: Node | None, position: int, op: str) -> Node | None:
        found = function.nodes.get(user.inputs[position].node) if user and position < len(user.inputs) else None
        return found if found and found.op == op else None

    def holds(constant: Node | None, number: int) -> bool:
        value = constant.attrs.get("value") if constant else None
        return value is not None and value.shape == () and value.item() == number

    if node.op != "TensorArrayGatherV3" or len(node.inputs) != 3:
        return None
    handle, _, flow = node.inputs
    indices = producer(node, 1, "Range")
    size = producer(indices, 1, "TensorArraySizeV3")
    if not (indices and size and size.inputs == (handle, flow)):
        return None
    if not (holds(producer(indices, 0, "Const"), 0) and holds(producer(indices, 2, "Const"), 1)):
        return None
    controls = (*node.controls, *indices.controls, *(source.node for source in indices.inputs))
    return replace(node, op="_TensorArrayStack", inputs=(handle, flow), controls=controls)
