"""Reads what a graph's file says besides its nodes. The cache keeps that, so a later load need not parse the file."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Collection, Mapping
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

from tensorkiln.backends import disk_cache
from tensorkiln.backends.disk_cache import DiskCache
from tensorkiln.errors import DataLossError
from tensorkiln.formats import model_files, wire
from tensorkiln.formats.model_files import Fingerprint, ModelFile
from tensorkiln.formats.tensors import Contents
from tensorkiln.frontends.source import SignatureSpec
from tensorkiln.frontends.tensorflow.signatures import read_signatures
from tensorkiln.graph.nodes import parse_endpoint
from tensorkiln.support import files


class Tags(NamedTuple):
    chosen: list[str]  # of the MetaGraph that was read
    available: list[list[str]]  # of each MetaGraph in the file


class SerializedGraph(NamedTuple):
    graph_def: bytes  # without its large tensors
    op_defs: list[bytes]
    object_graph: bytes  # empty for all but a TF2 SavedModel


class Outline(NamedTuple):
    kind: str
    tags: Tags
    signatures: Mapping[str, SignatureSpec]
    signature_defs: Mapping[str, bytes]
    restore_op: str | None
    save_op: str | None
    init_op: str | None
    assets: Mapping[str, str]
    graph: SerializedGraph
    large_tensors: Mapping[int, int]  # their sizes, by where they lie in the file


def read_outline(path: Path, tags: Collection[str] | None, cache: DiskCache | None) -> tuple[Outline, Fingerprint]:
    contents: Contents | None = None

    def parse() -> Outline:
        nonlocal contents
        model = model_files.read_model(path, file, tags)
        contents = model.contents
        outline = _outline_of(model)
        require_unchanged()
        return outline

    def require_unchanged() -> None:
        # Or the cache would give one graph for the digest of another.
        if _version(file) != version:
            raise DataLossError(f"{files.quoted(path)} was changed while it was being read")

    with files.opened(path) as file:
        version, file_digest = _version(file), hashlib.file_digest(file, "sha256").hexdigest()
        wanted = None if tags is None else sorted(set(tags))
        outline = disk_cache.remembered(cache, ("outline", file_digest, path.name, wanted), parse)
        if contents is None:
            with files.decoding(path):
                contents = wire.read_contents(file, outline.large_tensors)
            require_unchanged()
    return outline, Fingerprint(disk_cache.key(file_digest, outline.kind, *outline.tags.chosen), contents)


def _version(file: BufferedReader) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def _outline_of(file: ModelFile) -> Outline:
    meta_graph, assets = file.meta_graph, file.assets()
    nodes, op_defs = {node.name for node in meta_graph.graph_def.node}, meta_graph.meta_info_def.stripped_op_list.op
    with files.decoding(file.path):
        signatures = read_signatures(meta_graph)

    def existing(*names: str) -> str | None:
        return next((node for name in names if name and (node := parse_endpoint(name).node) in nodes), None)

    return Outline(
        kind=file.kind,
        tags=Tags(sorted(meta_graph.meta_info_def.tags), file.tag_sets),
        signatures=signatures,
        signature_defs={name: x.SerializeToString() for name, x in meta_graph.signature_def.items()},
        # A bare GraphDef may hold a saver too, which then has the default names.
        restore_op=existing(meta_graph.saver_def.restore_op_name, "save/restore_all"),
        save_op=existing(meta_graph.saver_def.save_tensor_name, "save/control_dependency"),
        init_op=file.init_op(),
        assets=assets,
        graph=SerializedGraph(
            meta_graph.graph_def.SerializeToString(), [x.SerializeToString() for x in op_defs], file.object_graph()
        ),
        large_tensors={start: tensor.size for start, tensor in file.contents.items()},
    )
