"""Turns a GraphDef into `Node`s. Most of a saved graph is never run, so a node is converted when first needed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from weakref import WeakValueDictionary

import numpy as np

from tensorkiln.dtypes import VARIANT, DType
from tensorkiln.errors import InvalidArgumentError, NotFoundError, OpError, ResourceExhaustedError
from tensorkiln.formats import messages, tensors
from tensorkiln.formats.messages import Message
from tensorkiln.graph.nodes import (
    ARGUMENT,
    ASSUMED_OUTPUT,
    OUTPUT_DTYPES,
    OUTPUT_SHAPES,
    QUANTIZED,
    VARIABLES,
    Attributes,
    AttrValue,
    Callee,
    Endpoint,
    Function,
    Node,
    SignatureLookup,
    parse_endpoint,
    partial_shape,
    port_ranges,
)
from tensorkiln.hlo.types import PartialShape
from tensorkiln.limits import MAX_INSTANCES, MAX_NODES
from tensorkiln.stablehlo.artifact import Artifact
from tensorkiln.support.locks import Lock

_CALL = "StatefulPartitionedCall"
# Up to this version of the format, a Placeholder's empty shape meant an unknown one, as a Variable's still does.
_LAST_PRODUCER_WITHOUT_SCALAR_PLACEHOLDERS = 21
_ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"  # the shared_name of a variable that is not to be shared
# Retired ops that mean what a newer one does, though their handles were strings.
_SUCCESSORS = {
    f"TensorArray{verb}V2": f"TensorArray{verb}V3"
    for verb in ("", "Grad", "Size", "Read", "Write", "Gather", "Scatter", "Concat", "Split", "Close")
}
_STORED_TYPES = {**dict.fromkeys(VARIABLES, "dtype"), "SaveV2": "dtypes", "SaveSlices": "T", "Save": "T"}

Bindings = Mapping[str, AttrValue]  # what a generic function's attributes stand for in one use of it


class SavedNodes(Mapping[str, Node]):
    """A graph's nodes. `ops` tells each one's op without converting it."""

    def __init__(self, node_defs: Iterable[Message], convert: Callable[[Message], Node]) -> None:
        self.ops: dict[str, str] = {}
        # Bytes, because any one message would keep the memory of the whole parsed file.
        self._nodes: dict[str, Node | bytes] = {}
        self._convert, self._lock = convert, Lock()
        for node_def in node_defs:
            if (name := node_def.name) in self.ops:
                raise InvalidArgumentError(f"two nodes are named {name!r}")
            self.ops[name], self._nodes[name] = node_def.op, node_def.SerializeToString()

    def __getitem__(self, name: str) -> Node:
        if isinstance(node := self._nodes[name], Node):
            return node
        with self._lock:
            if isinstance(node := self._nodes[name], bytes):
                node = self._nodes[name] = self._convert(messages.NodeDef.FromString(node))
            return node

    def call_of(self, function: str) -> Node:
        """Makes a node that calls a function of the library, and has its name. It has no inputs yet."""
        with self._lock:
            node = self._convert(messages.NodeDef(name=function, op=function))
        if "f" not in node.attrs:
            raise NotFoundError(f"the graph's library has no function {function!r}")
        return node

    def override(self, node: Node) -> None:
        """Replaces a node by one of the same name and op. Only a front end may, before it hands the graph on."""
        assert self.ops[node.name] == node.op
        self._nodes[node.name] = node

    def __contains__(self, name: object) -> bool:
        return name in self.ops

    def __iter__(self) -> Iterator[str]:
        return iter(self.ops)

    def __len__(self) -> int:
        return len(self.ops)


def import_graph(graph_def: Message, lookup: SignatureLookup) -> Function:
    return Function("graph", import_nodes(graph_def, lookup, None, ()))


def import_nodes(
    graph_def: Message, lookup: SignatureLookup, contents: tensors.Contents | None, op_defs: Iterable[Message]
) -> SavedNodes:
    """Imports a graph lazily. `op_defs`, the file's own descriptions, serve for ops that `lookup` does not know."""
    count = len(graph_def.node) + sum(len(function.node_def) for function in graph_def.library.function)
    if count > MAX_NODES:
        raise ResourceExhaustedError(f"the graph has {count} nodes, which passes the limit of {MAX_NODES}")
    return SavedNodes(graph_def.node, _Importer(graph_def, lookup, contents, op_defs).graph_node)


def _control_inputs(node_def: Message) -> tuple[str, ...]:
    return tuple([name[1:] for name in node_def.input if name.startswith("^")])


def _data_inputs(node_def: Message) -> list[str]:
    return [name for name in node_def.input if not name.startswith("^")]


def _quantized_numbers(node_def: Message, key: str) -> list[int | None]:
    values = (attr.value for attr in node_def.attr if attr.key == key)
    return [tensors.quantized_number(number) for value in values for number in value.list.type or [value.type]]


def _output_shapes(node_def: Message) -> list[PartialShape]:
    """Reads the shapes that TensorFlow inferred. They are only hints, so malformed ones count as absent."""
    shapes = (shape for attr in node_def.attr if attr.key == OUTPUT_SHAPES for shape in attr.value.list.shape)
    try:
        return [partial_shape(tensors.to_shape(shape)) for shape in shapes]
    except OpError:
        return []


def _exact_repr(value: object) -> str:
    """Formats a value as `repr` does, but never abridges or rounds an array."""
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{value.shape}{value.tolist() if value.dtype.hasobject else value.tobytes()!r}"
    return f"[{','.join(map(_exact_repr, value))}]" if isinstance(value, list | tuple) else repr(value)


class _Importer:
    def __init__(
        self, graph_def: Message, lookup: SignatureLookup, contents: tensors.Contents | None, op_defs: Iterable[Message]
    ) -> None:
        functions = graph_def.library.function
        self._lookup, self._contents, self._producer = lookup, contents, graph_def.versions.producer
        self._functions = {function.signature.name: function.SerializeToString() for function in functions}
        self._op_defs = {op.name: op.SerializeToString() for op in [*op_defs, *(f.signature for f in functions)]}
        # By name and then by bindings. Weak, because each refers to this importer.
        self._callees: defaultdict[str, WeakValueDictionary[str, Callee]] = defaultdict(WeakValueDictionary)

    def graph_node(self, node_def: Message) -> Node:
        return self._node(node_def, tuple(map(parse_endpoint, _data_inputs(node_def))), {})

    def _node(self, node_def: Message, inputs: tuple[Endpoint, ...], bindings: Bindings) -> Node:
        try:
            op, attrs = self._op_and_attrs(node_def, bindings)
            if signature := self._lookup(op):
                signature.check_attrs(attrs)
            if (signature is None or signature.host) and (shapes := _output_shapes(node_def)):
                attrs[OUTPUT_SHAPES] = shapes
            if signature is None and op in self._op_defs:
                with suppress(OpError):  # They are only hints, too.
                    attrs[OUTPUT_DTYPES] = [dtype for x in self._op_def(op).output_arg for dtype in _dtypes(x, attrs)]
        except OpError as error:
            raise error.blame(node_def) from None
        return Node(node_def.name, op, inputs, _control_inputs(node_def), Attributes(attrs))

    def _op_and_attrs(self, node_def: Message, bindings: Bindings) -> tuple[str, dict[str, AttrValue]]:
        op = _SUCCESSORS.get(node_def.op, node_def.op)
        # A module may hold all the weights, which as text would take several times their size.
        modules = (
            {x.key: Artifact(x.value.s) for x in node_def.attr if x.key == "module"} if op == "XlaCallModule" else {}
        )
        given = (x for x in node_def.attr if x.key not in modules) if modules else node_def.attr
        attrs = self._defaults(op) | self._attrs(given, bindings) | modules
        if op in self._functions:
            op, attrs = _CALL, self._defaults(_CALL) | self._call_attrs(op, attrs)
        if op == "Placeholder" and self._producer <= _LAST_PRODUCER_WITHOUT_SCALAR_PLACEHOLDERS:
            attrs["shape"] = None if isinstance(shape := attrs["shape"], tuple | list) and not shape else shape
        if op == "BatchFunction":  # Each request is a batch of its own.
            op, attrs = _CALL, self._defaults(_CALL) | attrs
            attrs["Tin"] = [*_required_attr(attrs, "Tin", list), *_required_attr(attrs, "Tcaptured", list)]
        if op == "VarHandleOp" and attrs.get("shared_name") == _ANONYMOUS:
            op = "_AnonymousVarHandleOp"
        if op in ("Const", "HostConst") and getattr(attrs.get("value"), "dtype", None) == VARIANT:
            op = "_VariantConst"
        if op == "XlaVariadicSort" and "dimension" in attrs:
            op = "XlaVariadicSortLegacy"
        if op in _STORED_TYPES and any(numbers := _quantized_numbers(node_def, _STORED_TYPES[op])):
            attrs[QUANTIZED] = numbers
        return op, attrs

    def _op_def(self, op: str) -> Message:
        return messages.OpDef.FromString(self._op_defs.get(op, b""))

    def _defaults(self, op: str) -> dict[str, AttrValue]:
        if signature := self._lookup(op):
            return dict(signature.defaults)
        attrs = self._op_def(op).attr
        return {attr.name: self._value(attr.default_value, {}) for attr in attrs if attr.HasField("default_value")}

    def _call_attrs(self, function: str, bindings: Bindings) -> dict[str, AttrValue]:
        signature = self._op_def(function)
        return {
            "f": self._callee(function, bindings),
            "Tin": [dtype for argument in signature.input_arg for dtype in _dtypes(argument, bindings)],
            "Tout": [dtype for argument in signature.output_arg for dtype in _dtypes(argument, bindings)],
        }

    def _attrs(self, attrs: Iterable[Message], bindings: Bindings) -> dict[str, AttrValue]:
        # Those that start with "_" are hints to TensorFlow's runtime, and some are stale.
        return {key: self._value(attr.value, bindings) for attr in attrs if not (key := attr.key).startswith("_")}

    def _value(self, value: Message, bindings: Bindings) -> AttrValue:
        kind = value.WhichOneof("value")
        if kind is None:  # Old writers left an empty list unset.
            return []
        if kind == "list":
            return [
                self._item(field.name, item, bindings) for field, items in value.list.ListFields() for item in items
            ]
        return self._item(kind, getattr(value, kind), bindings)

    def _item(self, kind: str, item: Message, bindings: Bindings) -> AttrValue:
        match kind:
            case "type":
                return tensors.to_dtype(item) if item else None
            case "s":
                return item.decode(errors="surrogateescape")
            case "tensor":
                return tensors.to_constant(item, self._contents)
            case "shape":
                return tensors.to_shape(item)
            case "func":
                return self._callee(item.name, self._attrs(item.attr, bindings))
            case "placeholder":
                return _required_attr(bindings, item)
        return item

    def _callee(self, name: str, bindings: Bindings) -> Callee:
        instances = self._callees[name]
        callee = Callee(name, partial(self._read_function, name, bindings))
        callee = instances.setdefault(_exact_repr(sorted(bindings.items())), callee)
        if len(instances) > MAX_INSTANCES:  # A function that hands itself ever new attributes has no last instance.
            raise ResourceExhaustedError(f"the function {name!r} is used with over {MAX_INSTANCES} sets of attributes")
        return callee

    def _read_function(self, name: str, bindings: Bindings) -> Function:
        if name not in self._functions:
            raise NotFoundError(f"the graph's library has no function {name!r}")
        function = messages.FunctionDef.FromString(self._functions[name])
        bindings = self._defaults(name) | dict(bindings)
        scope = _FunctionScope(name, self._output_ports)
        for argument in function.signature.input_arg:
            scope.add_argument(argument.name, _dtypes(argument, bindings))
        arguments = tuple(scope.nodes)
        # Inputs name outputs, whose ports depend on attributes. So all nodes come first, and then their inputs.
        for node_def in function.node_def:
            scope.add_node(self._node(node_def, (), bindings), node_def.op)
        for node_def in function.node_def:
            if inputs := scope.endpoints(_data_inputs(node_def)):
                node = scope.nodes[node_def.name]
                scope.nodes[node.name] = Node(node.name, node.op, inputs, node.controls, node.attrs)
        results = scope.endpoints(function.ret.get(output.name, "") for output in function.signature.output_arg)
        # A function from before control outputs existed runs all of its stateful ops.
        targets = sorted(function.control_ret.values()) or [
            node.name
            for node in scope.nodes.values()
            if node.op != ARGUMENT and (signature := self._lookup(node.op)) and signature.stateful
        ]
        return Function(name, scope.nodes, arguments, results, tuple(targets))

    def _output_ports(self, node: Node, saved_op: str) -> dict[str, range] | None:
        if saved_op == "BatchFunction":
            return {"out_tensors": range(len(_required_attr(node.attrs, "Tout", list)))}
        if saved_op not in self._functions and (signature := self._lookup(saved_op)):
            return signature.output_ports(node.attrs)
        if saved_op not in self._op_defs:
            return None
        return port_ranges((x.name, _count(x, node.attrs)) for x in self._op_def(saved_op).output_arg)


class _FunctionScope:
    """Resolves the names that a function's body uses: "argument", "argument:1", "node:output" and "node:output:1"."""

    def __init__(self, function: str, output_ports: Callable[[Node, str], dict[str, range] | None]) -> None:
        self.nodes: dict[str, Node] = {}
        self._function, self._output_ports = function, output_ports
        self._arguments: dict[str, list[Endpoint]] = {}
        self._saved_ops: dict[str, str] = {}
        self._only_outputs: dict[str, str] = {}
        self._ports: dict[str, dict[str, range] | None] = {}

    def add_node(self, node: Node, saved_op: str) -> None:
        if node.name in self.nodes:
            raise InvalidArgumentError(f"two nodes of the function {self._function!r} are named {node.name!r}")
        self.nodes[node.name], self._saved_ops[node.name] = node, saved_op

    def add_argument(self, name: str, dtypes: list[DType]) -> None:
        names = [name] if len(dtypes) == 1 else [f"{name}/{index}" for index in range(len(dtypes))]
        self._arguments[name] = [Endpoint(each) for each in names]
        for each, dtype in zip(names, dtypes):
            self.add_node(Node(each, ARGUMENT, attrs={"T": dtype}), ARGUMENT)

    def endpoints(self, names: Iterable[str]) -> tuple[Endpoint, ...]:
        return tuple([endpoint for name in names for endpoint in self._resolve(name)])

    def _resolve(self, name: str) -> list[Endpoint]:
        if name in self._arguments:
            return self._arguments[name]
        group, index = parse_endpoint(name)
        if group in self._arguments and index < len(self._arguments[group]):
            return [self._arguments[group][index]]
        node, _, output = group.partition(":")
        if node in self.nodes:
            if (outputs := self._outputs(self.nodes[node])) is None:
                return [self._undescribed_output(node, output, index)]
            if output in outputs and group == name and len(outputs[output]) <= MAX_NODES:
                return [Endpoint(node, port) for port in outputs[output]]
            if output in outputs and index < len(outputs[output]):
                return [Endpoint(node, outputs[output][index])]
        raise InvalidArgumentError(f"the function {self._function!r} uses {name!r}, which it does not define")

    def _undescribed_output(self, node: str, output: str, index: int) -> Endpoint:
        """Takes an op that nothing describes to have one list of outputs. If it has more, no custom op may stand in."""
        if node not in self._only_outputs:
            attrs = Attributes({**self.nodes[node].attrs, ASSUMED_OUTPUT: output})
            self.nodes[node] = replace(self.nodes[node], attrs=attrs)
        if self._only_outputs.setdefault(node, output) != output:
            self.nodes[node] = replace(self.nodes[node], op=f"{self._saved_ops[node]} with outputs in an unknown order")
        return Endpoint(node, index)

    def _outputs(self, node: Node) -> dict[str, range] | None:
        if node.name not in self._ports:
            try:
                self._ports[node.name] = self._output_ports(node, self._saved_ops[node.name])
            except OpError as error:
                raise error.blame(node) from None
        return self._ports[node.name]


def _required_attr(bindings: Bindings, name: str, kind: type = object) -> AttrValue:
    if name not in bindings or not isinstance(bindings[name], kind):
        raise InvalidArgumentError(f"the attribute {name!r} is missing, or of the wrong kind")
    return bindings[name]


def _count(argument: Message, attrs: Bindings) -> int:
    if argument.type_list_attr:
        return len(_required_attr(attrs, argument.type_list_attr, list))
    return min(_required_attr(attrs, argument.number_attr, int), MAX_NODES) if argument.number_attr else 1


def _dtypes(argument: Message, attrs: Bindings) -> list[DType]:
    """Lists the dtype of each tensor that an input or output of a function stands for."""
    if argument.type_list_attr:
        return _required_attr(attrs, argument.type_list_attr, list)
    dtype = (
        _required_attr(attrs, argument.type_attr, np.dtype) if argument.type_attr else tensors.to_dtype(argument.type)
    )
    return [dtype] * _count(argument, attrs)
