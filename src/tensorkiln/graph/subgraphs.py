"""Makes a function of some of a graph's nodes: a branch, a loop's body or a cluster."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from tensorkiln import dtypes
from tensorkiln.dtypes import DType
from tensorkiln.graph.nodes import ARGUMENT, Endpoint, Function, Node, SignatureLookup

CONTROL = -1  # the port that a control edge comes from


class TensorTypes:
    """The dtype of each tensor in `nodes`: RESOURCE for a reference, and None where the graph does not say."""

    def __init__(self, nodes: Mapping[str, Node], lookup: SignatureLookup) -> None:
        self._nodes, self._lookup = nodes, lookup
        self._known: dict[Node, list[DType | None]] = {}

    def of_node(self, node: Node) -> list[DType | None]:
        if node not in self._known:
            if node.op == ARGUMENT:
                self._known[node] = [node.attrs.get("T")]
            else:
                signature = self._lookup(node.op)
                self._known[node] = signature.carried_dtypes(node.attrs) if signature else []
        return self._known[node]

    def __getitem__(self, tensor: Endpoint) -> DType | None:
        outputs = self.of_node(self._nodes[tensor.node])
        return outputs[tensor.port] if tensor.port < len(outputs) else None

    def is_handle(self, tensor: Endpoint) -> bool:
        return self[tensor] == dtypes.RESOURCE

    def forwards(self, node: Node) -> bool:
        """Tells whether the node's output is its input. An Identity of a reference is not: it reads the variable."""
        if node.op not in ("Identity", "RefIdentity") or len(node.inputs) != 1:
            return False
        return self.is_handle(node.inputs[0]) == self.is_handle(Endpoint(node.name))


def as_identity(node: Node, source: Endpoint, controls: Iterable[str] = ()) -> Node:
    """Makes an Identity with the name and type of a dataflow primitive. It hands on a reference if that did."""
    op = "RefIdentity" if node.op.startswith("Ref") else "Identity"
    return Node(node.name, op, (source,), tuple(controls), {"T": node.attrs.get("T")})


def closure(start: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """Returns `start`, and all that can be reached from it."""
    found = set(start)
    pending = list(found)
    while pending:
        new = set(neighbours(pending.pop())) - found
        found |= new
        pending += new
    return found


def outside_inputs(nodes: Iterable[Node], inside: Collection[str]) -> list[Endpoint]:
    return list(dict.fromkeys(source for node in nodes for source in node.inputs if source.node not in inside))


def extract(
    name: str,
    nodes: Iterable[Node],
    arguments: Mapping[Endpoint, DType | None],
    results: Sequence[Endpoint],
    targets: Iterable[str],
) -> Function:
    """Makes a function of `nodes`, which take `arguments` from outside. Control edges from outside are dropped."""
    inside = {node.name: node for node in nodes}
    # No node of a file has a colon in its name.
    renamed = {tensor: Endpoint(f"{tensor}:argument") for tensor in arguments}
    body = {x.node: Node(x.node, ARGUMENT, attrs={"T": arguments[tensor]}) for tensor, x in renamed.items()}
    for node in inside.values():
        inputs = tuple(renamed.get(source, source) for source in node.inputs)
        controls = tuple(control for control in node.controls if control in inside)
        is_same = inputs == node.inputs and controls == node.controls
        body[node.name] = node if is_same else replace(node, inputs=inputs, controls=controls)
    return Function(
        name,
        body,
        tuple(argument.node for argument in renamed.values()),
        tuple(renamed.get(result, result) for result in results),
        tuple(targets),
    )
