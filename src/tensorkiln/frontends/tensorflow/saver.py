"""Reads a graph's saver: which entry of a checkpoint goes to which variable or table, and where each comes from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import repeat
from typing import NamedTuple

import numpy as np

from tensorkiln import dtypes
from tensorkiln.errors import InvalidArgumentError, ResourceExhaustedError, UnimplementedError
from tensorkiln.formats import slices
from tensorkiln.formats.tensors import Shape
from tensorkiln.graph.nodes import CALLS, QUANTIZED, VARIABLES, Attributes, Callee, Endpoint, Function, Node
from tensorkiln.graph.pruning import prune
from tensorkiln.limits import MAX_NODES
from tensorkiln.support.records import dataclass

_ASSIGNS = ("Assign", "AssignVariableOp")
_TABLE_IMPORTS = ("LookupTableImport", "LookupTableImportV2")
# How many inputs follow the file name: the keys, and then the slices if the op takes any.
_RESTORES = {"RestoreV2": 2, "RestoreSlice": 2, "Restore": 1}
_SAVES = {"SaveV2": 2, "SaveSlices": 2, "Save": 1}
_MAX_CALL_DEPTH = 8
_MAX_IDENTITIES = 100


class Entry(NamedTuple):
    """A tensor of a checkpoint, or the region of one that is a part of a partitioned variable."""

    key: str
    whole_shape: Shape | None = None
    region: slices.Region | None = None


class Binding(NamedTuple):
    """A variable's node, and the entry that it is restored from."""

    variable: Node
    entry: Entry
    checks_shape: bool = True


class SavedTensor(NamedTuple):
    entry: Entry
    tensor: Endpoint
    quantized: int | None  # TensorFlow's number for its dtype, if that is a quantized one


@dataclass(frozen=True)
class Restorer:
    """What a saver's restore op does."""

    bindings: list[Binding]  # variables that take an entry as it is
    graph: Function
    other_writes: list[str]  # nodes of `graph` that must run: tables' imports, and assignments of computed values
    entries: Mapping[Endpoint, Entry]  # what the tensors of `graph` that come from the checkpoint hold

    @classmethod
    def of(cls, bindings: list[Binding]) -> Restorer:
        return cls(bindings, Function("restore", {}), [], {})


def detached(binding: Binding) -> Binding:
    """Keeps of the variable's node only what names and describes it, which is plain data."""
    node = binding.variable
    attrs = {key: node.attrs[key] for key in ("container", "shared_name", "dtype", "shape") if key in node.attrs}
    return binding._replace(variable=Node(node.name, node.op, attrs=Attributes(attrs)))


def read_restorer(graph: Function, restore_op: str) -> Restorer:
    """Traces each tensor that `restore_op` reads from a checkpoint to where it is written."""
    nodes = _flattened(graph, restore_op)
    entries = {
        Endpoint(node.name, port): entry
        for node in nodes.values()
        if node.op in _RESTORES
        for port, entry in enumerate(_entries(nodes, node, _RESTORES[node.op]))
    }
    bindings, other_writes = [], []
    for node in nodes.values():
        for source in node.inputs:
            if nodes[source.node].op in _RESTORES and source not in entries:
                raise InvalidArgumentError(f"has no key for its output {source.port}", node=nodes[source.node])
        if node.op in _ASSIGNS and len(node.inputs) == 2:
            target, value = (_origin(nodes, source) for source in node.inputs)
            if value in entries and nodes[target.node].op in VARIABLES:
                checks_shape = node.op != "Assign" or bool(node.attrs.get("validate_shape"))
                bindings.append(Binding(nodes[target.node], entries[value], checks_shape))
                continue
        if node.op in _ASSIGNS or node.op in _TABLE_IMPORTS:
            other_writes.append(node.name)
    return Restorer(bindings, Function("restore", nodes), other_writes, entries)


def saved_tensors(graph: Function, save_op: str) -> tuple[Function, list[SavedTensor]]:
    """Returns the graph of `save_op`, and the tensor of it that goes to each entry."""
    nodes = _flattened(graph, save_op)
    saved: list[SavedTensor] = []
    for node in nodes.values():
        if count := _SAVES.get(node.op):
            entries, tensors = _entries(nodes, node, count), node.inputs[1 + count :]
            if len(entries) != len(tensors):
                raise InvalidArgumentError(f"has {len(entries)} keys for {len(tensors)} tensors", node=node)
            saved += map(SavedTensor, entries, tensors, node.attrs.get(QUANTIZED) or repeat(None))
    return Function("save", nodes), saved


def saved_string(graph: Function, save_op: str, key: str) -> bytes:
    """Returns the constant string that `save_op` writes under `key`. It is empty if there is none."""
    saver, saved = saved_tensors(graph, save_op)
    for tensor in (x.tensor for x in saved if x.entry.key == key):
        value = saver.nodes[_origin(saver.nodes, tensor).node].attrs.get("value")
        if isinstance(value, np.ndarray) and value.dtype == dtypes.STRING and value.size == 1:
            return value.item()
    return b""


def _flattened(graph: Function, target: str) -> dict[str, Node]:
    """Returns the nodes that `target` needs, with control edges dropped and calls inlined: TF2's savers are calls."""
    nodes: dict[str, Node] = {}
    pending = [(node, 0) for node in prune(graph, (), (), [target]).nodes.values()]
    for node, depth in pending:
        if node.op in CALLS and isinstance(callee := node.attrs.get("f"), Callee):
            if depth > _MAX_CALL_DEPTH or len(pending) > MAX_NODES:
                raise ResourceExhaustedError("the saver's calls nest too deeply", node=node)
            pending += [(inner, depth + 1) for inner in _inlined(node, callee.function)]
        else:
            nodes[node.name] = replace(node, controls=()) if node.controls else node
    return nodes


def _inlined(call: Node, function: Function) -> Iterator[Node]:
    def outer(source: Endpoint) -> Endpoint:
        return passed.get(source.node) or Endpoint(f"{call.name}/{source.node}", source.port)

    if len(call.inputs) != len(function.arguments):
        raise InvalidArgumentError(f"has {len(call.inputs)} inputs, but needs {len(function.arguments)}", node=call)
    passed = dict(zip(function.arguments, call.inputs))
    for node in function.nodes.values():
        if node.name not in passed:
            yield Node(f"{call.name}/{node.name}", node.op, tuple(map(outer, node.inputs)), (), node.attrs)
    yield Node(call.name, "IdentityN", tuple(map(outer, function.results)), (), {"T": call.attrs.get("Tout", [])})


def _origin(nodes: Mapping[str, Node], tensor: Endpoint) -> Endpoint:
    """Follows Identity nodes back to the tensor that they copy."""
    for _ in range(_MAX_IDENTITIES):
        node = nodes[tensor.node]
        if node.op not in ("Identity", "IdentityN") or tensor.port >= len(node.inputs):
            break
        tensor = node.inputs[tensor.port]
    return tensor


def _entries(nodes: Mapping[str, Node], node: Node, count: int) -> list[Entry]:
    constants = [nodes[_origin(nodes, source).node].attrs.get("value") for source in node.inputs[1 : 1 + count]]
    strings = [list(x.flat) for x in constants if isinstance(x, np.ndarray) and x.dtype == dtypes.STRING]
    if len(strings) != count or len(strings[0]) != len(strings[-1]):
        raise UnimplementedError("a saver's keys and slices must be constant strings, as many of each", node=node)
    specs = strings[1] if count == 2 else [b""] * len(strings[0])
    return [
        Entry(key.decode(errors="surrogateescape"), *(slices.parse_spec(spec) if spec else ()))
        for key, spec in zip(strings[0], specs)
    ]
