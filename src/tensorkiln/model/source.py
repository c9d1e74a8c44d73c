"""All that is kept of a model's graph file, as plain data."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tensorkiln import ops
from tensorkiln.dtypes import Array
from tensorkiln.errors import NotFoundError, OpError, nearest
from tensorkiln.formats import latest, model_files, tensors
from tensorkiln.formats.assets import Assets
from tensorkiln.formats.messages import Message
from tensorkiln.graph.importer import SavedNodes, import_nodes, parse_endpoint
from tensorkiln.graph.nodes import Endpoint, Function, Node
from tensorkiln.model.inputs import TensorSpec, partial_shape
from tensorkiln.support import files

# Each takes a file's name as its last input.
_FILE_READERS = ("ReadFile", "InitializeTableFromTextFile", "InitializeTableFromTextFileV2")


@dataclass(frozen=True)
class NamedTensor:
    """An input or output of a signature."""

    name: str
    spec: TensorSpec


@dataclass(frozen=True)
class SignatureDef:
    inputs: Mapping[str, NamedTensor]
    outputs: Mapping[str, NamedTensor]
    defaults: Mapping[str, Array]


@dataclass(frozen=True)
class Source:
    path: Path
    kind: str
    tags: list[str]
    tag_sets: list[list[str]]
    nodes: SavedNodes
    signatures: Mapping[str, SignatureDef]
    checkpoint: Path | None
    restore_op: str | None
    save_op: str | None
    init_op: str | None
    assets: Mapping[str, Path]
    fingerprint: model_files.Fingerprint

    @property
    def graph(self) -> Function:
        return Function("graph", self.nodes)

    def nodes_of(self, op_names: Collection[str]) -> list[Node]:
        return [self.nodes[name] for name, op in self.nodes.ops.items() if op in op_names]

    def read_assets(self) -> Assets:
        """The files that the model lists as its assets, and those that constants in its graph name."""
        names = list(map(os.fsencode, self.assets.values()))
        for reader in (name for name, op in self.nodes.ops.items() if op in _FILE_READERS):
            with suppress(OpError):  # A malformed node is no fault until a request needs it.
                given = (self.node(x.node) for x in self.nodes[reader].inputs[-1:])
                values = [node.attrs["value"] for node in given if node.op == "Const"]
                names += [value.item() for value in values if value.dtype == object and not value.ndim]
        return Assets(self.path.parent.absolute(), names, self.path)

    def node(self, name: str) -> Node:
        """The node of a name that the user gave, with or without a port."""
        if (node := self.nodes.get(parse_endpoint(name).node)) is None:
            raise NotFoundError(f"the graph has no tensor or op {name!r}", hint=nearest(name, self.nodes))
        return node

    def output_count(self, name: str) -> int | None:
        """None for an op that is not supported."""
        node = self.node(name)
        definition = ops.lookup(node.op)
        try:
            return sum(map(len, definition.output_ports(node.attrs).values())) if definition else None
        except OpError as error:
            raise error.blame(node) from None

    def tensor(self, name: str) -> Endpoint:
        endpoint, count = parse_endpoint(name), self.output_count(name)
        if count is not None and endpoint.port >= count:
            raise NotFoundError(f"there is no tensor {name!r}: the number of outputs is {count}", node=self.node(name))
        return endpoint


def read_source(path: Path, tags: Collection[str] | None, checkpoint: Path | None) -> Source:
    file = model_files.read_model(path, tags)
    meta_graph, assets = file.meta_graph, file.assets()
    with files.decoding(file.path):
        op_defs = meta_graph.meta_info_def.stripped_op_list.op
        nodes = import_nodes(meta_graph.graph_def, ops.lookup, file.contents, op_defs)
        signatures = {
            key: _signature(definition)
            for key, definition in sorted(meta_graph.signature_def.items())
            if not key.startswith("__saved_model_")
        }

    def existing(*names: str | None) -> str | None:
        return next((node for name in names if name and (node := parse_endpoint(name).node) in nodes), None)

    return Source(
        file.path,
        file.kind,
        sorted(meta_graph.meta_info_def.tags),
        file.tag_sets,
        nodes,
        signatures,
        latest.find(checkpoint) if checkpoint else file.default_checkpoint(path),
        # A bare GraphDef may hold a saver too, which then has the default names.
        existing(meta_graph.saver_def.restore_op_name, "save/restore_all"),
        existing(meta_graph.saver_def.save_tensor_name, "save/control_dependency"),
        file.init_op(),
        assets,
        file.fingerprint(),
    )


def _signature(definition: Message) -> SignatureDef:
    inputs, outputs = (
        {key: tensor for name, info in sorted(side.items()) for key, tensor in _components(name, info)}
        for side in (definition.inputs, definition.outputs)
    )
    defaults = {key: tensors.to_array(value) for key, value in definition.defaults.items() if key in inputs}
    return SignatureDef(inputs, outputs, defaults)


def _components(key: str, info: Message) -> Iterator[tuple[str, NamedTensor]]:
    """A sparse or other composite tensor is one entry for each of its dense parts."""
    if info.HasField("coo_sparse"):
        for part in ("indices", "values", "dense_shape"):
            yield f"{key}.{part}", NamedTensor(getattr(info.coo_sparse, f"{part}_tensor_name"), TensorSpec(None, None))
    elif info.HasField("composite_tensor"):
        for index, component in enumerate(info.composite_tensor.components):
            yield from _components(f"{key}.{index}", component)
    else:
        # Signatures that were written by hand often leave these out.
        dtype = tensors.to_dtype(info.dtype) if info.dtype else None
        shape = partial_shape(tensors.to_shape(info.tensor_shape)) if info.HasField("tensor_shape") else None
        yield key, NamedTensor(info.name, TensorSpec(dtype, shape))
