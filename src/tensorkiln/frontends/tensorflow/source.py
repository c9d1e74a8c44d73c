"""Reads a SavedModel, a MetaGraphDef or a GraphDef, with its tags, saver, init op and assets."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tensorkiln import ops
from tensorkiln.errors import NotFoundError, OpError
from tensorkiln.formats import checkpoints, folders, latest, model_files
from tensorkiln.formats.assets import Assets
from tensorkiln.formats.bundle import index_path
from tensorkiln.frontends.source import SignatureSpec, Source
from tensorkiln.frontends.state import NamedVariable, SavedState, SavePlan, SetupStep
from tensorkiln.frontends.tensorflow import saver, saving
from tensorkiln.frontends.tensorflow.objects import ObjectGraph
from tensorkiln.frontends.tensorflow.restoring import CheckpointReader
from tensorkiln.frontends.tensorflow.signatures import read_signatures
from tensorkiln.frontends.tensorflow.variables import bindings_by_name, named_variable
from tensorkiln.graph.importer import import_nodes, parse_endpoint
from tensorkiln.graph.nodes import VARIABLES, Function, Node
from tensorkiln.graph.pruning import prune
from tensorkiln.support import files
from tensorkiln.support.files import quoted
from tensorkiln.support.locks import cached_property
from tensorkiln.support.records import dataclass

if TYPE_CHECKING:
    from tensorkiln.frontends.functions import SavedFunction

# Each takes a file's name as its last input.
_FILE_READERS = ("ReadFile", "InitializeTableFromTextFile", "InitializeTableFromTextFileV2")


class Tags(NamedTuple):
    chosen: list[str]  # of the MetaGraph that was read
    available: list[list[str]]  # of each MetaGraph in the file


@dataclass(frozen=True, eq=False)
class _Extended(Mapping[str, Node]):
    """A graph's nodes and some more. Unlike a merged dict, it looks up only those that are asked for."""

    own: Mapping[str, Node]
    added: Mapping[str, Node]

    def __getitem__(self, name: str) -> Node:
        return self.added.get(name) or self.own[name]

    def __iter__(self) -> Iterator[str]:
        return chain(self.own, (name for name in self.added if name not in self.own))

    def __len__(self) -> int:
        return sum(1 for _ in self)


@dataclass(frozen=True)
class TensorFlowSource(Source):
    """One MetaGraph. A bare GraphDef counts as one that has only a graph."""

    tags: Tags
    signature_defs: Mapping[str, bytes]  # serialized as the file has them, with those for TensorFlow's own use
    is_checkpoint_given: bool  # by the user, and not found beside the graph
    restore_op: str | None
    save_op: str | None
    init_op: str | None
    assets: Mapping[str, Path]  # the file whose path each of these tensors is fed
    objects: ObjectGraph | None  # of a TF2 SavedModel

    @cached_property
    def _restorer(self) -> saver.Restorer:
        if self.restore_op is None:
            return saver.Restorer([], Function("restore", {}), [], {})
        return saver.read_restorer(self.graph, self.restore_op)

    @cached_property
    def _variables(self) -> dict[str, NamedVariable]:
        named = bindings_by_name(self.nodes_of(VARIABLES), self._restorer.bindings)
        return {name: named_variable(parts) for name, parts in named.items()}

    @property
    def variables(self) -> Mapping[str, NamedVariable]:
        return self._variables

    @cached_property
    def _functions(self) -> Mapping[str, SavedFunction]:
        from tensorkiln.frontends.tensorflow.functions import SavedFunctions  # Most processes call only signatures.

        return SavedFunctions(self.objects, self.path) if self.objects else {}

    @property
    def functions(self) -> Mapping[str, SavedFunction]:
        return self._functions

    def including(self, signature: SignatureSpec) -> Source:
        if signature.call is None or self.objects is None:
            return self
        with files.decoding(self.path):
            return replace(self, nodes=_Extended(self.nodes, self.objects.nodes_to_call(signature)))

    def read_assets(self) -> Assets:
        """Reads the files that the model lists as its assets, and those that constants in its graph name."""
        names = list(map(os.fsencode, self.assets.values()))
        for reader in (name for name, op in self.node_ops.items() if op in _FILE_READERS):
            with suppress(OpError):  # A malformed node is no fault until a request needs it.
                given = (self.node(x.node) for x in self.nodes[reader].inputs[-1:])
                values = [node.attrs["value"] for node in given if node.op == "Const"]
                names += [value.item() for value in values if value.dtype == object and not value.ndim]
        return Assets(self.path.parent.absolute(), names, self.path)

    def read_state(self) -> SavedState | None:
        restorer, prefix = self._restorer, self.checkpoint
        has_saver = bool(restorer.bindings or restorer.other_writes)
        if prefix is None or not (self.is_checkpoint_given or self._uses_default_checkpoint(prefix, has_saver)):
            return None
        reader = CheckpointReader(prefix)
        if has_saver:
            return reader.state_for(restorer)
        # Without a saver, a variable takes the checkpoint's tensor of its own name.
        named = bindings_by_name(self.nodes_of(VARIABLES), ())
        if bindings := [parts[0] for name, parts in named.items() if name in reader.tensors]:
            return reader.state_for(replace(restorer, bindings=bindings))
        if self.is_checkpoint_given:
            raise NotFoundError(f"the checkpoint {quoted(prefix)} holds no variable of {quoted(self.path)}")
        return None

    def _uses_default_checkpoint(self, prefix: Path, has_saver: bool) -> bool:
        """Tells whether there is anything to restore from `prefix`. Raises if it is needed but missing."""
        if not has_saver and not self.nodes_of(VARIABLES):
            return False
        with files.accessing(prefix):
            if checkpoints.exists(prefix):
                return True
        is_exported = prefix == folders.variables_prefix(self.path.parent)
        if is_exported and not has_saver:
            return False
        raise NotFoundError(
            f"the model {quoted(self.path)} has variables, but {quoted(index_path(prefix))} is missing",
            hint="copy the whole of the model, with its 'variables' folder"
            if is_exported
            else "to restore another checkpoint, give it as `checkpoint`",
        )

    def initializer(self) -> SetupStep | None:
        """Returns the init op, which fills tables and local variables, with the assets' paths as its feeds."""
        if self.init_op is None:
            return None
        # An init op is a tree of groups. Its leaves can fail one by one.
        leaves, pending, seen = [], [self.node(self.init_op)], {self.init_op}
        for node in pending:
            if node.op != "NoOp":
                leaves.append(node.name)
            else:
                pending += [self.node(name) for name in dict.fromkeys(node.controls) if name not in seen]
                seen.update(node.controls)
        paths = {self.tensor(name): np.array(os.fsencode(path), object) for name, path in self.assets.items()}
        return SetupStep(self.graph, leaves, list(paths), paths.__getitem__) if leaves else None

    def initializer_nodes(self) -> list[str]:
        return [self.node(self.init_op).name] if self.init_op else []

    def plan_save(self) -> SavePlan:
        return saving.plan_save(self.graph, self.save_op, self._restorer.bindings, self.variables)

    def saver_nodes(self) -> Collection[str]:
        return prune(self.graph, (), (), [name for name in (self.restore_op, self.save_op) if name]).nodes

    def separate_checkpoint(self) -> Path | None:
        # A folder's latest checkpoint need not be that of the graph's file.
        is_separate = self.checkpoint != folders.variables_prefix(self.path.parent) and self.nodes_of(VARIABLES)
        return self.checkpoint if is_separate else None


def tags_of(source: Source) -> Tags:
    """Returns a model's tags. Other formats than TensorFlow's have none."""
    return source.tags if isinstance(source, TensorFlowSource) else Tags([], [])


def signature_defs_of(source: Source) -> Mapping[str, bytes]:
    """Returns a model's serialized SignatureDefs. Other formats than TensorFlow's have none."""
    return source.signature_defs if isinstance(source, TensorFlowSource) else {}


def read_source(path: Path, tags: Collection[str] | None, checkpoint: Path | None) -> Source:
    """Reads the graph at `path`, and finds its checkpoint without opening it."""
    file = model_files.read_model(path, tags)
    meta_graph, assets = file.meta_graph, file.assets()
    with files.decoding(file.path):
        op_defs = meta_graph.meta_info_def.stripped_op_list.op
        nodes = import_nodes(meta_graph.graph_def, ops.lookup, file.contents, op_defs)
        signatures = read_signatures(meta_graph)

    def existing(*names: str | None) -> str | None:
        return next((node for name in names if name and (node := parse_endpoint(name).node) in nodes), None)

    # A bare GraphDef may hold a saver too, which then has the default names.
    restore_op = existing(meta_graph.saver_def.restore_op_name, "save/restore_all")
    save_op = existing(meta_graph.saver_def.save_tensor_name, "save/control_dependency")
    objects = None
    if serialized := file.object_graph():
        objects = ObjectGraph(serialized, nodes, restore_op, save_op, list(assets))
        with files.decoding(file.path):
            objects.tie_variables()
    return TensorFlowSource(
        path=file.path,
        format=file.kind,
        nodes=nodes,
        node_ops=nodes.ops,
        signatures=signatures,
        checkpoint=latest.find(checkpoint) if checkpoint else file.default_checkpoint(path),
        fingerprint=file.fingerprint(),
        tags=Tags(sorted(meta_graph.meta_info_def.tags), file.tag_sets),
        signature_defs={name: x.SerializeToString() for name, x in meta_graph.signature_def.items()},
        is_checkpoint_given=checkpoint is not None,
        restore_op=restore_op,
        save_op=save_op,
        init_op=file.init_op(),
        assets=assets,
        objects=objects,
    )
