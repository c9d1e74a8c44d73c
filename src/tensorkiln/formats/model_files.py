"""Finds the model that a path means, and reads its MetaGraph. A bare GraphDef is a MetaGraph with nothing else."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from io import BufferedReader
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tensorkiln.errors import DataLossError, InvalidArgumentError, NotFoundError, PermissionDeniedError
from tensorkiln.formats import checkpoints, folders, foreign, latest, messages, table, wire
from tensorkiln.formats.messages import Message, MessageClass
from tensorkiln.formats.tensors import Contents
from tensorkiln.support import files
from tensorkiln.support.files import quoted
from tensorkiln.support.records import dataclass

INIT_SIGNATURE = "__saved_model_init_op"

_SIDE_FILES = ("fingerprint.pb", "keras_metadata.pb")
_KINDS = "a SavedModel folder, a GraphDef (.pb or .pbtxt), a .meta file or a Keras file"
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1f]")  # a binary graph has one before its first op; a text has none
_STEP = re.compile(r"-\d+$")
_OP_NAME = re.compile(r"[\w>./-]+")


class Fingerprint(NamedTuple):
    digest: str  # equal only for equal graphs, in any process
    contents: Contents


@dataclass(frozen=True)
class ModelFile:
    path: Path
    kind: str  # "SavedModel", "MetaGraphDef" or "GraphDef"
    meta_graph: Message
    contents: Contents
    tag_sets: list[list[str]]  # of each MetaGraph in the file

    def init_op(self) -> str | None:
        """Names the op that must run once the variables are restored. TensorFlow runs none for a .meta file."""
        if self.kind != "SavedModel":
            return None
        signatures, collections = self.meta_graph.signature_def, self.meta_graph.collection_def
        names = (
            [info.name for info in signatures[INIT_SIGNATURE].outputs.values()] if INIT_SIGNATURE in signatures else []
        )
        for key in ("saved_model_main_op", "legacy_init_op"):
            names += collections[key].node_list.value if key in collections else []
        return names[0] if names else None

    def object_graph(self) -> bytes:
        """Gives a TF2 SavedModel's SavedObjectGraph, unparsed. Any other model's is empty."""
        return self.meta_graph.object_graph_bytes or self.meta_graph.object_graph_def.SerializeToString()

    def assets(self) -> dict[str, str]:
        """Maps each asset's tensor to the file in the folder `assets` whose path it is fed."""
        assets, collections = list(self.meta_graph.asset_file_def), self.meta_graph.collection_def
        if not assets and "saved_model_assets" in collections:
            with files.decoding(self.path):
                assets = [
                    messages.parse(messages.AssetFileDef, packed.value) if packed.value else packed.AssetFileDef
                    for packed in collections["saved_model_assets"].any_list.value
                ]
        for asset in assets:
            if (name := PurePosixPath(asset.filename)).is_absolute() or ".." in name.parts:
                raise PermissionDeniedError(
                    f"{quoted(self.path)} names the asset {asset.filename!r}, which lies outside the model's folder"
                )
        return {asset.tensor_info.name: asset.filename for asset in assets}


def read_model(path: Path, file: BufferedReader, tags: Collection[str] | None) -> ModelFile:
    file.seek(0)
    message, contents = _parse(path, file)
    kind = message.DESCRIPTOR.name
    meta_graphs = _meta_graphs(message)
    tag_sets = [sorted(meta_graph.meta_info_def.tags) for meta_graph in meta_graphs]
    if kind != "SavedModel" and tag_sets == [[]]:
        is_bare = len(message.ListFields()) == 1 and path.suffix != ".meta"
        return ModelFile(path, "GraphDef" if is_bare else kind, message, contents, [])
    wanted = sorted(set(tags)) if tags is not None else tag_sets[0] if len(tag_sets) == 1 else ["serve"]
    if wanted not in tag_sets:
        raise NotFoundError(
            f"{quoted(path)} has no MetaGraph with the tags {wanted}",
            hint=f"choose the tags {' or '.join(map(str, tag_sets))}",
        )
    return ModelFile(path, kind, meta_graphs[tag_sets.index(wanted)], contents, tag_sets)


def default_checkpoint(path: Path, kind: str, given: Path) -> Path | None:
    """Finds the checkpoint that goes with the path that was `given` for the graph's file. It may be missing."""
    with files.accessing(path):
        folder, own = path.parent, path.with_suffix("")
        if kind == "SavedModel":
            return latest.of_saved_model(given if given.is_dir() else folder) or folders.variables_prefix(folder)
        if given.is_dir() and (recorded := latest.recorded_in(given)):
            return recorded[0]
        if kind == "GraphDef":
            return None
        if own != path and (checkpoints.exists(own) or (given != path and not given.is_dir())):
            return own
        other = latest.latest_in(folder)
        return own if other and not given.is_dir() and _had_checkpoint(own, other) else other


def _had_checkpoint(prefix: Path, other: Path) -> bool:
    """Tells whether PREFIX.meta was saved with values of its own, rather than once for checkpoints such as `other`."""
    if _STEP.sub("", other.name) == prefix.name != other.name:
        return False
    known = [*latest.recorded_in(prefix.parent), *checkpoints.prefixes_in(prefix.parent)]
    return bool(_STEP.search(prefix.name)) or prefix.name in (path.name for path in known)


def locate(path: Path) -> Path:
    """Finds the file that holds the graph."""
    if path.is_dir():
        return _locate_in(path)
    prefix = checkpoints.prefix_of(path)
    if (meta := checkpoints.meta_path(prefix)).is_file():
        return meta
    if checkpoints.exists(prefix) and (prefix != path or not path.exists()):
        raise _no_graph(path)
    return path


def _locate_in(folder: Path) -> Path:
    if found := folders.saved_model_in(folder):
        return found
    if version := folders.newest_version(folder):
        return _locate_in(version)
    entries = folders.entries(folder)
    inner = [entry for entry in entries if entry.is_dir() and folders.saved_model_in(entry)]
    graphs = [
        entry for entry in entries if entry.suffix in (".pb", ".pbtxt", ".meta") and entry.name not in _SIDE_FILES
    ]
    if len(graphs) == 1:
        return graphs[0]
    # A checkpoint that was saved without a graph has that of the one before it.
    recorded = latest.recorded_in(folder)
    if meta := next(filter(Path.is_file, map(checkpoints.meta_path, recorded)), None):
        return meta
    with_values = [x for x in graphs if x.suffix == ".meta" and checkpoints.exists(x.with_suffix(""))]
    if len(with_values) == 1:
        return with_values[0]
    if not graphs and (latest.latest_in(folder) or checkpoints.exists(folders.variables_prefix(folder))):
        raise _no_graph(folder)
    if candidates := [*graphs, *inner, *(entry for entry in entries if entry.suffix in (".keras", ".h5", ".hdf5"))]:
        hint = f"load one of {', '.join(map(quoted, candidates[:10]))}"
    else:
        known = (error for entry in entries if (error := foreign.explain(entry, b"")))
        hint = str(next(known, f"give {_KINDS}"))
    raise NotFoundError(f"the folder {quoted(folder)} holds no saved_model.pb", hint=hint)


def _no_graph(path: Path) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{quoted(path)} is a checkpoint, which holds values but no graph",
        hint=f"load {_KINDS} with this as its checkpoint; if there is none, export a SavedModel from the model's code",
    )


def _parse(path: Path, file: BufferedReader) -> tuple[Message, Contents]:
    """Returns a SavedModel or a MetaGraphDef. People misname these files, so the name only tells what to try first."""
    head = file.read(foreign.HEAD_BYTES)
    is_saved_model = path.name in folders.SAVED_MODEL_NAMES
    likely = (
        messages.SavedModel
        if is_saved_model
        else messages.MetaGraphDef
        if path.suffix == ".meta"
        else messages.GraphDef
    )
    faults = []
    for kind in dict.fromkeys([likely, messages.GraphDef, messages.SavedModel, messages.MetaGraphDef]):
        try:
            message, contents = _parse_as(kind, file, is_text=not _CONTROL_BYTE.search(head))
        except DataLossError as error:
            faults.append(error.message)
            continue
        if any(_has_nodes(meta_graph.graph_def) for meta_graph in _meta_graphs(message)):
            return message, contents
        faults.append("it holds no graph" if head else "it is empty")
    file.seek(max(0, file.seek(0, 2) - len(table.MAGIC)))
    if file.read() == table.MAGIC or head.startswith(b"model_checkpoint_path"):
        raise _no_graph(path)
    raise foreign.explain(path, head) or DataLossError(
        f"{quoted(path)} is damaged, or is not a TensorFlow model: {faults[0]}", hint=f"give {_KINDS}"
    )


def _parse_as(kind: MessageClass, file: BufferedReader, is_text: bool) -> tuple[Message, Contents]:
    file.seek(0)
    message, contents = (messages.parse_text(kind, file.read()), {}) if is_text else wire.read_message(kind, file)
    return messages.MetaGraphDef(graph_def=message) if kind is messages.GraphDef else message, contents


def _meta_graphs(message: Message) -> Sequence[Message]:
    return message.meta_graphs if isinstance(message, messages.SavedModel) else [message]


def _has_nodes(graph_def: Message) -> bool:
    """Tells whether a graph has real nodes. Protobuf parses many other messages as one, but with garbled ops."""
    return bool(graph_def.node and _OP_NAME.fullmatch(graph_def.node[0].op))
