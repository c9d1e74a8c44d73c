"""Checks that the nodes of a request fit together, before any analysis or engine relies on it.

The importer has checked each node's attributes. Shapes are left to the ops, since they depend on what is fed.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import DType
from tensorkiln.errors import InvalidArgumentError, OpError, UnimplementedError
from tensorkiln.graph.frames import PRIMITIVES
from tensorkiln.graph.nodes import ARGUMENT, CALLS, Endpoint, Function, Node, callees_of, missing_attribute
from tensorkiln.graph.pruning import needed_nodes
from tensorkiln.ops.control.functional import BRANCHES, LOOPS
from tensorkiln.ops.registry import Argument, OpDef
from tensorkiln.runtime.expansion import require_bounded_calls

_Nodes = Mapping[str, Node]

_HANDLES = {dtypes.RESOURCE, dtypes.STRING}


class _Port(NamedTuple):
    """An input or an output. Its dtype is None where the graph does not say."""

    name: str
    dtype: DType | None
    is_ref: bool = False


_UNKNOWN = _Port("", None)


def validate(request: Function, custom_ops: Collection[str]) -> None:
    """Raises for the first node that is malformed, unless there are unsupported ops. Those are reported all at once."""
    bodies = dict(_bodies(request, custom_ops))
    if unsupported := _unsupported(bodies.values(), custom_ops):
        first, *others = sorted({node.op: node for node in reversed(unsupported)}.values(), key=lambda node: node.op)
        listed = ", ".join(f"{node.op} (node {node.name!r})" for node in others)
        message = "this op is not supported" + (f", nor is {listed}" if others else "")
        raise UnimplementedError(message, node=first, hint="pass a Python function for an op in custom_ops")
    checker = _Checker(custom_ops)
    for nodes in bodies.values():
        for node in nodes.values():
            if node.op != ARGUMENT and node.op not in custom_ops:
                try:
                    checker.check(node, nodes)
                except OpError as error:
                    raise error.blame(node) from None
    require_bounded_calls(bodies, custom_ops)


def unsupported_nodes(request: Function, custom_ops: Collection[str] = ()) -> list[Node]:
    """Lists the nodes that a request needs, in whichever function, and that no engine can run."""
    return _unsupported([nodes for _, nodes in _bodies(request, custom_ops)], custom_ops)


def all_needed_nodes(request: Function) -> list[Node]:
    """Lists the nodes that a request needs, in whichever function."""
    return [node for _, nodes in _bodies(request, ()) for node in nodes.values()]


def is_supported(op: str) -> bool:
    definition = ops.lookup(op)
    return definition is not None and bool(definition.lower or definition.host or op in PRIMITIVES)


def _unsupported(bodies: Collection[_Nodes], custom_ops: Collection[str]) -> list[Node]:
    nodes = (node for body in bodies for node in body.values())
    return [node for node in nodes if not (node.op == ARGUMENT or node.op in custom_ops or is_supported(node.op))]


def _bodies(request: Function, custom_ops: Collection[str]) -> Iterator[tuple[Function, _Nodes]]:
    """Yields the request and each function that it may call, with the nodes that they need."""
    functions, seen = [request], {request}
    for function in functions:
        nodes = needed_nodes(function)
        yield function, nodes
        for node in nodes.values():
            if node.op not in custom_ops and (callees := callees_of(node)) and is_supported(node.op):
                try:
                    called = dict.fromkeys(callee.function for callee in callees)
                except OpError as error:
                    raise error.blame(node) from None
                functions += [inner for inner in called if inner not in seen]
                seen.update(called)


def _ports(node: Node, definition: OpDef, arguments: Sequence[Argument]) -> list[_Port]:
    for name in definition.argument_attrs:
        if name not in node.attrs:
            raise missing_attribute(name).blame(node)
    return [_Port(x.name, dtype, x.is_ref) for x in arguments for dtype in x.dtypes(node.attrs)]


class _Checker:
    def __init__(self, custom_ops: Collection[str]) -> None:
        self._custom_ops = custom_ops
        self._outputs: dict[Node, list[_Port]] = {}

    def check(self, node: Node, nodes: _Nodes) -> None:
        definition = ops.definition(node.op)
        needed = _ports(node, definition, definition.inputs)
        definition.check_types(node.attrs)
        if definition.verify:
            definition.verify(node.attrs)
        if len(needed) != len(node.inputs):
            raise InvalidArgumentError(f"has {len(node.inputs)} inputs, but needs {len(needed)}")
        for port, source in zip(needed, node.inputs):
            found = self._tensor(source, nodes)
            # The handles of TensorArrayV2 were strings, and so are the Enters and Switches that carry them.
            may_be_old = node.op.startswith("TensorArray") or nodes[source.node].op.startswith("TensorArray")
            if not _agree(found, port) and not (may_be_old and {found.dtype, port.dtype} == _HANDLES):
                raise InvalidArgumentError(f"{port.name} must be {_name(port)}, but {str(source)!r} is {_name(found)}")
            if port.is_ref and not found.is_ref:
                raise InvalidArgumentError(
                    f"{port.name} must be a reference to a variable, but {str(source)!r} is none"
                )
        if node.op in ("Const", "HostConst") and (held := node.attrs["value"].dtype) != node.attrs["dtype"]:
            raise InvalidArgumentError(
                f"its value is {dtypes.name(held)}, but its dtype is {dtypes.name(node.attrs['dtype'])}"
            )
        self._check_callees(node, needed)

    def _tensor(self, source: Endpoint, nodes: _Nodes) -> _Port:
        node = nodes[source.node]
        if node.op in self._custom_ops:
            return _UNKNOWN
        outputs = self._outputs_of(node)
        if source.port >= len(outputs):
            raise InvalidArgumentError(f"there is no tensor {str(source)!r}: the number of outputs is {len(outputs)}")
        return outputs[source.port]

    def _outputs_of(self, node: Node) -> list[_Port]:
        if node not in self._outputs:
            if node.op == ARGUMENT:
                self._outputs[node] = [_Port(node.name, node.attrs.get("T"))]
            else:
                definition = ops.definition(node.op)
                self._outputs[node] = _ports(node, definition, definition.outputs)
        return self._outputs[node]

    def _check_callees(self, node: Node, inputs: list[_Port]) -> None:
        outputs = self._outputs_of(node)
        if node.op in CALLS or node.op in BRANCHES:
            for callee in callees_of(node):
                self._check_call(callee.function, inputs[node.op in BRANCHES :], outputs)
        elif node.op in LOOPS:
            self._check_call(node.attrs["cond"].function, inputs, [_UNKNOWN])
            self._check_call(node.attrs["body"].function, inputs, outputs)
        elif node.op == "For":
            self._check_call(node.attrs["body"].function, [inputs[0], *inputs[3:]], outputs)

    def _check_call(self, function: Function, inputs: list[_Port], outputs: list[_Port]) -> None:
        for verb, noun, tensors, ports in (
            ("takes", "argument", list(map(Endpoint, function.arguments)), inputs),
            ("returns", "result", function.results, outputs),
        ):
            said = f"the function {function.name!r} {verb}"
            if len(tensors) != len(ports):
                raise InvalidArgumentError(f"{said} {len(tensors)} {noun}s, but here it needs {len(ports)}")
            for position, (tensor, port) in enumerate(zip(tensors, ports)):
                if not _agree(found := self._tensor(tensor, function.nodes), port):
                    raise InvalidArgumentError(
                        f"{said} {_name(found)} as {noun} {position}, but here it is {_name(port)}"
                    )


def _agree(a: _Port, b: _Port) -> bool:
    return a.dtype is None or b.dtype is None or a.dtype == b.dtype


def _name(port: _Port) -> str:
    assert port.dtype is not None
    return dtypes.name(port.dtype)
