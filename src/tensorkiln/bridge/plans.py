"""What is worked out once for a function, however often it is lowered."""

from __future__ import annotations

from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from tensorkiln.graph.nodes import ARGUMENT, Callee, Endpoint, Function, Node
from tensorkiln.graph.pruning import execution_order, needed_nodes
from tensorkiln.ops.functional import BRANCHES, CALLS, LOOPS, branches_of

_IDENTITIES = ("Identity", "IdentityN", "RefIdentity", "StopGradient", "Snapshot")


@dataclass(frozen=True)
class Plan:
    nodes: list[Node]  # in the order in which they run, without the arguments
    forwarded: list[int | None]  # for each result, the argument that it merely passes on


_plans: WeakKeyDictionary[Function, Plan] = WeakKeyDictionary()


def plan(function: Function, callers: tuple[Function, ...] = ()) -> Plan:
    if function not in _plans:
        nodes = {name: _whole_array_gather(node, function) or node for name, node in needed_nodes(function).items()}
        order = [node for node in execution_order(replace(function, nodes=nodes)) if node.op != ARGUMENT]
        arguments = {Endpoint(name): index for index, name in enumerate(function.arguments)}
        for node in order:
            if any(source in arguments for source in node.inputs):
                for port, position in enumerate(_forwarded_inputs(node, (*callers, function))):
                    if position is not None and position < len(node.inputs) and node.inputs[position] in arguments:
                        arguments[Endpoint(node.name, port)] = arguments[node.inputs[position]]
        _plans[function] = Plan(order, [arguments.get(result) for result in function.results])
    return _plans[function]


# Functions nested deeper than this are not compiled. It also ends recursion.
MAX_NESTING = 48


def _forwarded_inputs(node: Node, callers: tuple[Function, ...]) -> list[int | None]:
    """For each output, the position of the input that it equals."""

    def forwarded(callee: Callee | None) -> list[int | None]:
        if not isinstance(callee, Callee) or callee.function in callers or len(callers) > MAX_NESTING:
            return []
        return plan(callee.function, callers).forwarded

    if node.op in _IDENTITIES:
        return list(range(len(node.inputs)))
    if node.op in CALLS:
        return forwarded(node.attrs.get("f"))
    if node.op in LOOPS:
        return [port if port == source else None for port, source in enumerate(forwarded(node.attrs.get("body")))]
    if node.op in BRANCHES:
        choices = zip(*map(forwarded, branches_of(node)))
        return [first + 1 if first is not None and set(rest) <= {first} else None for first, *rest in choices]
    return []


def _whole_array_gather(node: Node, function: Function) -> Node | None:
    """TF1 stacks a TensorArray by gathering `range(size)`, which has no static shape if the array grows."""

    def producer(user: Node | None, position: int, op: str) -> Node | None:
        found = function.nodes.get(user.inputs[position].node) if user and position < len(user.inputs) else None
        return found if found and found.op == op else None

    def holds(constant: Node | None, number: int) -> bool:
        return constant is not None and "value" in constant.attrs and constant.attrs["value"].tolist() == number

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
