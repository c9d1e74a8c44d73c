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

from tensorkiln.backends import disk_cache
from tensorkiln.backends.disk_cache import DiskCache
from tensorkiln.errors import NotFoundError, OpError
from tensorkiln.formats import checkpoints, folders, latest, model_files
from tensorkiln.formats.assets import Assets
from tensorkiln.formats.bundle import index_path
from tensorkiln.frontends.source import SignatureSpec, Source
from tensorkiln.frontends.state import NamedVariable, SavedState, SavePlan, SetupStep
from tensorkiln.frontends.tensorflow import saver, saving
from tensorkiln.frontends.tensorflow.outline import Tags, read_outline
from tensorkiln.frontends.tensorflow.restoring import CheckpointReader
from tensorkiln.frontends.tensorflow.saved_graph import Deferred, SavedGraph
from tensorkiln.frontends.tensorflow.variables import bindings_by_name, named_variable
from tensorkiln.graph.nodes import VARIABLES, Node
from tensorkiln.graph.pruning import prune
from tensorkiln.support import files
from tensorkiln.support.files import quoted
from tensorkiln.support.locks import cached_property
from tensorkiln.support.records import dataclass

if TYPE_CHECKING:
    from tensorkiln.frontends.functions import SavedFunction

# Each takes a file's name as its last input.
_FILE_READERS = ("ReadFile", "InitializeTableFromTextFile", "InitializeTableFromTextFileV2")


class _LoadPlan(NamedTuple):
    """All that loading needs to know of the nodes."""

    named_files: list[bytes]  # by constants
    has_variables: bool
    bindings: list[saver.Binding] | None  # None if the saver writes more than those
    initializers: list[str]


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
    saved_graph: SavedGraph
    cache: DiskCache | None

    @cached_property
    def _plan(self) -> _LoadPlan:
        def plan() -> _LoadPlan:
            restorer, has_variables = self._restorer, bool(self.nodes_of(VARIABLES))
            bindings = None if restorer.other_writes else list(map(saver.detached, restorer.bindings))
            return _LoadPlan(self._named_files(), has_variables, bindings, self._initializers())

        return disk_cache.remembered(self.cache, ("load", self.fingerprint.digest), plan)

    @cached_property
    def _restorer(self) -> saver.Restorer:
        if self.restore_op is None:
            return saver.Restorer.of([])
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

        objects = self.saved_graph.parsed().objects
        return SavedFunctions(objects, self.path) if objects else {}

    @property
    def functions(self) -> Mapping[str, SavedFunction]:
        return self._functions

    def including(self, signature: SignatureSpec) -> Source:
        if signature.call is None or (objects := self.saved_graph.parsed().objects) is None:
            return self
        with files.decoding(self.path):
            return replace(self, nodes=_Extended(self.nodes, objects.nodes_to_call(signature)))

    def read_assets(self) -> Assets:
        """Reads the files that the model lists as its assets, and those that constants in its graph name."""
        names = [*map(os.fsencode, self.assets.values()), *self._plan.named_files]
        return Assets(self.path.parent.absolute(), names, self.path)

    def _named_files(self) -> list[bytes]:
        names: list[bytes] = []
        for reader in (name for name, op in self.node_ops.items() if op in _FILE_READERS):
            with suppress(OpError):  # A malformed node is no fault until a request needs it.
                given = (self.node(x.node) for x in self.nodes[reader].inputs[-1:])
                values = [node.attrs["value"] for node in given if node.op == "Const"]
                names += [value.item() for value in values if value.dtype == object and not value.ndim]
        return names

    def read_state(self) -> SavedState | None:
        planned, prefix = self._plan.bindings, self.checkpoint
        restorer = self._restorer if planned is None else saver.Restorer.of(planned)
        has_saver = bool(restorer.bindings or restorer.other_writes)
        if prefix is None or not (self.is_checkpoint_given or self._uses_default_checkpoint(prefix, has_saver)):
            return None
        reader = CheckpointReader(prefix, self.cache)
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
        if not has_saver and not self._plan.has_variables:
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
        if not (leaves := self._plan.initializers):
            return None
        paths = {self.tensor(name): np.array(os.fsencode(path), object) for name, path in self.assets.items()}
        return SetupStep(self.graph, leaves, list(paths), paths.__getitem__)

    def _initializers(self) -> list[str]:
        if self.init_op is None:
            return []
        # An init op is a tree of groups. Its leaves can fail one by one.
        leaves, pending, seen = [], [self.node(self.init_op)], {self.init_op}
        for node in pending:
            if node.op != "NoOp":
                leaves.append(node.name)
            else:
                pending += [self.node(name) for name in dict.fromkeys(node.controls) if name not in seen]
                seen.update(node.controls)
        return leaves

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


def read_source(
    given: Path, tags: Collection[str] | None, checkpoint: Path | None, cache: DiskCache | None = None
) -> Source:
    """Reads the graph at the `given` path, and finds its checkpoint without opening it."""
    with files.accessing(given):
        path = model_files.locate(given)
    outline, fingerprint = read_outline(path, tags, cache)
    graph = SavedGraph(path, outline, fingerprint.contents)
    if cache is None:  # With one, a graph that is malformed has no stored plan, and making that will raise.
        graph.parsed()
    return TensorFlowSource(
        path=path,
        format=outline.kind,
        nodes=Deferred(lambda: graph.parsed().nodes),
        node_ops=Deferred(lambda: graph.parsed().nodes.ops),
        signatures=outline.signatures,
        checkpoint=latest.find(checkpoint) if checkpoint else model_files.default_checkpoint(path, outline.kind, given),
        fingerprint=fingerprint,
        tags=outline.tags,
        signature_defs=outline.signature_defs,
        is_checkpoint_given=checkpoint is not None,
        restore_op=outline.restore_op,
        save_op=outline.save_op,
        init_op=outline.init_op,
        assets={tensor: path.parent.absolute() / "assets" / name for tensor, name in outline.assets.items()},
        saved_graph=graph,
        cache=cache,
    )
