"""Repairs a frozen graph in which a constant stands where a variable was.

TensorFlow's freezing tools replace each variable by a Const, but leave some of the ops that need a reference or a
resource. Here those ops take the value. An update gives its new value to its own users, and the constant stays.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import OpError
from tensorkiln.graph.nodes import Attributes, AttrValue, Endpoint, Function, Node
from tensorkiln.graph.pruning import users_by_name

_FORWARDING = ("Identity", "Switch", "Merge", "Enter", "Exit", "NextIteration")
_ON_VALUES = {"AssignAdd": "AddV2", "AssignSub": "Sub", **{f"Ref{op}": op for op in _FORWARDING}}
_GATHERS = {"ResourceGather": "Gather", "ResourceGatherNd": "GatherNd"}
_UPDATES = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")
_SCATTERS = ("Update", "Add", "Sub", "Mul", "Div", "Min", "Max", "NdUpdate", "NdAdd", "NdSub")
# These get a variable that lasts for the request.
_TAKING_REFERENCES = {"IsVariableInitialized", *(f"Scatter{kind}" for kind in _SCATTERS)}
_TAKING_RESOURCES = {"VarIsInitializedOp", "VariableShape", *_GATHERS, *(f"ResourceScatter{x}" for x in _SCATTERS)}
# The attribute that lists the dtypes of an op's arguments, and how many inputs come before those.
_CALLS = {"PartitionedCall": ("Tin", 0), "StatefulPartitionedCall": ("Tin", 0), "If": ("Tin", 1), "While": ("T", 0)}
_TAKERS = {*_ON_VALUES, *_UPDATES, *_TAKING_REFERENCES, *_TAKING_RESOURCES, "Assign", "ReadVariableOp"}


def repair_frozen(request: Function) -> Function:
    nodes = request.nodes
    pending = [
        (node, port, nodes[source.node].attrs["value"])
        for node in nodes.values()
        for port in _variable_ports(node)
        if nodes[(source := node.inputs[port]).node].op == "Const" and "value" in nodes[source.node].attrs
    ]
    if not pending:
        return request
    repaired, users, seen = dict(nodes), users_by_name(nodes.values()), set()
    for node, port, value in pending:
        if (node.name, port) in seen or (repaired[node.name] is not node and node.op not in _CALLS):
            continue
        seen.add((node.name, port))
        with suppress(OpError):  # Validation reports a malformed node.
            if plain := _on_value(node, value.dtype):
                repaired[node.name] = plain
                takers = ((user, at) for user in users[node.name] for at in _variable_ports(user))
                pending += [(user, at, value) for user, at in takers if user.inputs[at].node == node.name]
            else:
                repaired |= {x.name: x for x in _with_variable(repaired[node.name], port, value, repaired)}
    return replace(request, nodes=repaired)


def _variable_ports(node: Node) -> list[int] | range:
    """Lists the inputs at which a node may take a variable."""
    if node.op in _CALLS:
        attribute, start = _CALLS[node.op]
        types = zip(range(start, len(node.inputs)), node.attrs.get(attribute, ()))
        return [port for port, dtype in types if dtype == dtypes.RESOURCE]
    if node.op in _TAKERS or (node.op in _FORWARDING and node.attrs.get("T") == dtypes.RESOURCE):
        return range(len(node.inputs if node.op.endswith("Merge") else node.inputs[:1]))
    return []


def _on_value(node: Node, dtype: DType) -> Node | None:
    """Gives the node that does with a value what `node` does with a variable, if there is one."""

    def becomes(op: str, **attrs: AttrValue) -> Node:
        return replace(node, op=op, attrs=Attributes({**node.attrs, **attrs}))

    if node.op in _FORWARDING:
        return becomes(node.op, T=dtype)
    if node.op in _ON_VALUES:
        return becomes(_ON_VALUES[node.op])
    if node.op == "Assign":
        return replace(becomes("Identity"), inputs=node.inputs[1:])
    if node.op == "ReadVariableOp":
        return becomes("Identity", T=node.attrs["dtype"])
    if node.op in _GATHERS and not node.attrs.get("batch_dims"):
        return becomes(_GATHERS[node.op], Tparams=node.attrs["dtype"], bad_indices_policy="")
    # It takes its inputs so that it is dead where the update would be.
    return becomes("IdentityN", T=[dtype, node.attrs["dtype"]]) if node.op in _UPDATES else None


def _with_variable(node: Node, port: int, value: Array, nodes: Mapping[str, Node]) -> Iterator[Node]:
    """Yields the nodes that put an input's value in a new variable, and then `node`, which takes that instead."""
    scope = f"{node.name}/frozen_{port}"
    while any(f"{scope}/{name}" in nodes for name in ("value", "variable", "assign")):
        scope += "_"
    read = Node(f"{scope}/value", "Identity", (node.inputs[port],), attrs={"T": value.dtype})
    is_reference = node.op in _TAKING_REFERENCES
    attrs = {"dtype": value.dtype, "T": value.dtype, "shape": value.shape, "validate_shape": False}
    # Waiting for the value puts the variable in the same loop and branch.
    variable = Node(
        f"{scope}/variable", "TemporaryVariable" if is_reference else "_AnonymousVarHandleOp", (), (read.name,), attrs
    )
    operands = Endpoint(variable.name), Endpoint(read.name)
    assign = Node(f"{scope}/assign", "Assign" if is_reference else "AssignVariableOp", operands, (), attrs)
    inputs = (*node.inputs[:port], operands[0], *node.inputs[port + 1 :])
    yield from (read, variable, assign, replace(node, inputs=inputs, controls=(*node.controls, assign.name)))
