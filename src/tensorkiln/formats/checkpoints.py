"""Finds the checkpoint that a path means, and opens it as a mapping from names to whole tensors."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath

from tensorkiln.dtypes import Array
from tensorkiln.errors import DataLossError, InvalidArgumentError, NotFoundError
from tensorkiln.formats import files, messages, slices, tensors
from tensorkiln.formats.bundle import Bundle, index_path
from tensorkiln.formats.files import quoted
from tensorkiln.formats.table import read_table

_V2_SUFFIX = re.compile(r"\.(index|data-\d{5}-of-\d{5})$")
_V1_SUFFIX = re.compile(r"-(\d{5}|\?{5})-of-(\d{5}|\?{5})$")


def prefix_of(file: Path) -> Path:
    """The prefix of the V2 checkpoint that `file` is a part of. Any other path is returned as it is."""
    return Path(_V2_SUFFIX.sub("", str(file)))


def _v1_files(prefix: Path) -> list[Path]:
    if prefix.is_file():
        return [prefix]
    stem = _V1_SUFFIX.sub("", prefix.name)
    return sorted(file for file in prefix.parent.glob("*-of-?????") if _V1_SUFFIX.sub("", file.name) == stem)


def exists(prefix: Path) -> bool:
    return index_path(prefix).exists() or bool(_v1_files(prefix))


def latest_in(folder: Path) -> Path | None:
    """The checkpoint that the folder's `checkpoint` file names, or else its only one."""
    if (state := folder / "checkpoint").is_file():
        with files.opened(state) as file, files.decoding(state):
            recorded = messages.parse_text(messages.CheckpointState, file.read()).model_checkpoint_path
        # The recorded folder is one on the machine that trained the model, which may have run Windows.
        name = PureWindowsPath(recorded).name
        if name not in ("", "..") and "\0" not in name and exists(folder / name):
            return folder / name
    found = sorted({prefix_of(file) for file in folder.iterdir() if _V2_SUFFIX.search(file.name)})
    if len(found) > 1:
        names = ", ".join(repr(prefix.name) for prefix in found)
        raise InvalidArgumentError(f"{quoted(folder)} holds several checkpoints: {names}", hint="give one's prefix")
    return found[0] if found else None


def find(path: Path) -> Path:
    """The prefix of the checkpoint that a prefix, one of its files or its folder stands for."""
    with files.accessing(path):
        for prefix in (path, path / "variables" / "variables"):
            if index_path(prefix).exists():
                return prefix
        if found := latest_in(path) if path.is_dir() else exists(prefix_of(path)) and prefix_of(path):
            return found
    raise NotFoundError(
        f"there is no checkpoint at {quoted(path)}",
        hint="give its folder, or the prefix of its files, such as 'model.ckpt-100' for 'model.ckpt-100.index'",
    )


def read(prefix: Path) -> Mapping[str, Array]:
    with files.accessing(prefix):
        shards = [] if index_path(prefix).exists() else _v1_files(prefix)
    return _read_v1(shards) if shards else Bundle(prefix)


def _read_v1(shards: list[Path]) -> dict[str, Array]:
    """A V1 file is a table of slices, each a TensorProto, whose first entry has the shapes and dtypes."""
    shapes: dict[str, tensors.Shape] = {}
    parts: dict[str, list[tuple[slices.Region, Array]]] = defaultdict(list)
    for path in shards:
        with files.opened(path) as file, files.decoding(path):
            table = read_table(file.read())
            header = messages.parse(messages.SavedTensorSlices, table.pop(b"", b""))
            described = {tensor.name: tensor for tensor in header.meta.tensor}
            while table:
                saved = messages.parse(messages.SavedTensorSlices, table.popitem()[1]).data
                if saved.name not in described:
                    raise DataLossError(f"its header does not list the tensor {saved.name!r}")
                shape = shapes.setdefault(saved.name, tensors.to_known_shape(described[saved.name].shape))
                region = slices.region_of(slices.extents_of(saved.slice), shape)
                values = tensors.listed_values(saved.data, tensors.to_element_dtype(described[saved.name].type))
                if len(values) != math.prod(slices.shape_of(region)):
                    raise DataLossError(f"a slice of {saved.name!r} has the wrong number of values")
                parts[saved.name].append((region, values.reshape(slices.shape_of(region))))
    with files.decoding(shards[0]):
        return {name: slices.assemble(name, shape, parts.pop(name)) for name, shape in shapes.items()}
