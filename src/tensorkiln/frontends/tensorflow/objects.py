"""Reads a TF2 SavedModel's object graph, and ties its variables, tables, constants and assets to the graph's nodes."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from tensorkiln.errors import DataLossError, OpError, UnimplementedError
from tensorkiln.formats import messages
from tensorkiln.formats.messages import Message
from tensorkiln.frontends.source import SignatureSpec
from tensorkiln.frontends.tensorflow import saver
from tensorkiln.graph.importer import SavedNodes
from tensorkiln.graph.nodes import CALLS, Attributes, Callee, Endpoint, Function, Node, parse_endpoint
from tensorkiln.limits import MAX_DEPTH
from tensorkiln.ops.resources import shared_key
from tensorkiln.support.locks import cached_property
from tensorkiln.support.records import dataclass

_CHECKPOINT_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"


@dataclass(frozen=True, eq=False)
class ObjectGraph:
    """The objects that were saved, by number. Nothing is parsed until it is needed."""

    serialized: bytes
    nodes: SavedNodes
    restore_op: str | None
    save_op: str | None
    asset_tensors: Sequence[str]  # the placeholder of each asset's path

    @cached_property
    def _parsed(self) -> Message:
        return messages.parse(messages.SavedObjectGraph, self.serialized)

    def __getitem__(self, number: int) -> Message:
        if not 0 <= number < len(self._parsed.nodes):
            raise DataLossError(f"its object graph has no object {number}")
        return self._parsed.nodes[number]

    def kind(self, number: int) -> str | None:
        return self[number].WhichOneof("kind")

    def children(self, number: int) -> dict[str, int]:
        return {child.local_name: child.node_id for child in self[number].children}

    def concrete(self, name: str) -> Message:
        if name not in self._parsed.concrete_functions:
            raise DataLossError(f"its object graph does not describe the function {name!r}")
        return self._parsed.concrete_functions[name]

    def tie_variables(self) -> None:
        """Makes each variable that a signature takes the one that the saver restores.

        For a Keras 3 model, TensorFlow writes two nodes for one variable, and only the object graph relates them.
        """
        if self.restore_op is None:
            return
        restored = {source.node for source in self.nodes[self.restore_op].inputs}
        taken = {source.node for call in self._calls for source in call.inputs}
        if not (strays := {name for name in taken - restored if self.nodes.ops.get(name) == "VarHandleOp"}):
            return
        for number, tensor in self._captured.items():
            if tensor.node in strays and (saved := self._saved_variables.get(number)):
                node, (container, name) = self.nodes[tensor.node], shared_key(saved)
                attrs = Attributes({**node.attrs, "container": container, "shared_name": name})
                self.nodes.override(replace(node, attrs=attrs))

    def nodes_to_call(self, signature: SignatureSpec) -> dict[str, Node]:
        """Makes the nodes that a trace's signature names: a placeholder for each input, and the call."""
        assert signature.call is not None
        inputs = [parse_endpoint(tensor.name) for tensor in signature.inputs.values()]
        added: dict[str, Node] = {}
        call = self._add_call(signature.call, inputs, added, 0)
        if len(signature.outputs) > len(call.attrs["Tout"]):
            raise DataLossError(f"its object graph gives the function {call.name!r} too many results")
        for tensor, given, dtype in zip(inputs, signature.inputs.values(), call.attrs["Tin"]):
            shape = given.spec.shape and tuple(-1 if size is None else size for size in given.spec.shape)
            added[tensor.node] = Node(tensor.node, "Placeholder", attrs={"dtype": dtype, "shape": shape})
        return added

    def _add_call(self, function: str, inputs: Sequence[Endpoint], added: dict[str, Node], depth: int) -> Node:
        if function in added:
            return added[function]
        if depth > MAX_DEPTH:
            raise DataLossError("its object graph has a resource that is made from itself")
        call, bound = self.nodes.call_of(function), self.concrete(function).bound_inputs
        if len(inputs) + len(bound) != len(call.attrs["Tin"]):
            raise DataLossError(f"its object graph gives the function {function!r} the wrong number of arguments")
        added[function] = replace(call, inputs=(*inputs, *(self._tensor(number, added, depth) for number in bound)))
        return added[function]

    def _tensor(self, number: int, added: dict[str, Node], depth: int) -> Endpoint:
        """Finds the tensor that stands for an object which a function has captured."""
        kind, saved = self.kind(number), self[number]
        if number in self._captured:
            return self._captured[number]
        if kind == "variable" and number in self._saved_variables:
            return Endpoint(self._saved_variables[number].name)
        if kind == "constant" and saved.constant.operation in self.nodes:
            return Endpoint(saved.constant.operation)
        if kind == "asset" and (variable := self._asset_variables.get(saved.asset.asset_file_def_index)):
            name, attrs = f"_asset/{number}", {"dtype": variable.attrs["dtype"]}
            added[name] = Node(name, "ReadVariableOp", (Endpoint(variable.name),), attrs=attrs)
            return Endpoint(name)
        if kind == "resource" and (creator := self.children(number).get("_create_resource")) is not None:
            # It gives the resource that the init op and the saver use, since the two have one shared_name.
            for name in self[creator].function.concrete_functions:
                return Endpoint(self._add_call(name, (), added, depth + 1).name)
        raise UnimplementedError(f"a function uses the {kind or 'object'} {number}, which the graph does not hold")

    @cached_property
    def _calls(self) -> list[Node]:
        """The calls of the signatures, the initialisers and the restorer."""
        calls = []
        for name in (name for name, op in self.nodes.ops.items() if op in CALLS and name != self.save_op):
            with suppress(OpError):  # A malformed node is no fault until a request needs it.
                calls.append(self.nodes[name])
        return calls

    @cached_property
    def _captured(self) -> dict[int, Endpoint]:
        """The tensor of each object that the graph's own calls hand to their functions."""
        captured: dict[int, Endpoint] = {}
        for call in self._calls:
            if isinstance(callee := call.attrs.get("f"), Callee) and callee.name in self._parsed.concrete_functions:
                captured |= dict(zip(reversed(self.concrete(callee.name).bound_inputs), reversed(call.inputs)))
        # An initialiser reads an asset's path only once it has assigned it, which no other request can do.
        return {number: tensor for number, tensor in captured.items() if self.kind(number) in ("variable", "resource")}

    @cached_property
    def _saved_variables(self) -> dict[int, Node]:
        """The node that the saver restores for each variable. A checkpoint numbers the objects as we do."""
        if self.restore_op is None or self.save_op is None:
            return {}
        graph = Function("graph", self.nodes)
        by_key = {x.entry.key: x.variable for x in saver.read_restorer(graph, self.restore_op).bindings}
        described = saver.saved_string(graph, self.save_op, _CHECKPOINT_GRAPH_KEY)
        return {
            number: by_key[attribute.checkpoint_key]
            for number, saved in enumerate(messages.parse(messages.TrackableObjectGraph, described).nodes)
            for attribute in saved.attributes
            if attribute.name == "VARIABLE_VALUE" and attribute.checkpoint_key in by_key
        }

    @cached_property
    def _asset_variables(self) -> dict[int, Node]:
        """The variable to which the init op assigns each asset's path."""
        indices = {parse_endpoint(name): index for index, name in enumerate(self.asset_tensors)}
        assigns = (self.nodes[name].inputs for name, op in self.nodes.ops.items() if op == "AssignVariableOp")
        return {
            indices[x[-1]]: self.nodes[x[0].node] for x in assigns if x and x[-1] in indices and x[0].node in self.nodes
        }
