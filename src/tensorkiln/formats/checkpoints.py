"""Opens a checkpoint of either version as a mapping from names to whole tensors."""

from __future__ import annotations

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from tensorkiln.backends.disk_cache import DiskCache
from tensorkiln.dtypes import Array
from tensorkiln.errors import DataLossError, InvalidArgumentError
from tensorkiln.formats import folders, messages, slices, tensors
from tensorkiln.formats.bundle import Bundle, index_path
from tensorkiln.formats.slices import Sliced
from tensorkiln.formats.table import read_table, write_table
from tensorkiln.support import files

_V2_SUFFIX = re.compile(r"\.(index|data-\d{5}-of-\d{5})$")
_V1_SUFFIX = re.compile(r"-(\d{5}|\?{5})-of-(\d{5}|\?{5})$")


class V1Checkpoint(dict[str, Array]):
    def __init__(self, values: dict[str, Array], digest: str) -> None:
        super().__init__(values)
        self.digest = digest


def prefix_of(file: Path) -> Path:
    """Returns the prefix of the V2 checkpoint that `file` is a part of. Any other path is returned as it is."""
    return Path(_V2_SUFFIX.sub("", str(file)))


def _v1_files(prefix: Path) -> list[Path]:
    if prefix.is_file():
        return [prefix]
    stem = _V1_SUFFIX.sub("", prefix.name)
    return sorted(file for file in prefix.parent.glob("*-of-?????") if _V1_SUFFIX.sub("", file.name) == stem)


def exists(prefix: Path) -> bool:
    return index_path(prefix).exists() or bool(_v1_files(prefix))


def files_of(prefix: Path) -> list[Path]:
    """Lists the files that belong to a checkpoint of either version."""
    with files.accessing(prefix):
        if not prefix.parent.is_dir():
            return []
        return sorted({*_v1_files(prefix), *(file for file in prefix.parent.iterdir() if _is_v2_file(file, prefix))})


def _is_v2_file(file: Path, prefix: Path) -> bool:
    return file.name.startswith(prefix.name) and bool(_V2_SUFFIX.fullmatch(file.name, len(prefix.name)))


def prefixes_in(folder: Path) -> list[Path]:
    """Lists the V2 checkpoints of which the folder has any file."""
    return sorted({prefix_of(file) for file in folders.entries(folder) if _V2_SUFFIX.search(file.name)})


def meta_path(prefix: Path) -> Path:
    return Path(f"{prefix}.meta")


def read(prefix: Path, cache: DiskCache | None = None) -> Bundle | V1Checkpoint:
    if not (shards := _v1_shards(prefix)):
        return Bundle(prefix, cache)
    stored, digest = _read_v1(shards)
    with files.decoding(shards[0]):
        return V1Checkpoint({name: slices.assemble(name, *stored.pop(name)) for name in list(stored)}, digest)


def read_stored(prefix: Path, names: Iterable[str]) -> dict[str, Array | Sliced]:
    """Reads those of `names` that a checkpoint has, as it has them. Its slices need not make up a whole tensor."""
    if shards := _v1_shards(prefix):
        stored, _ = _read_v1(shards)
        return {name: stored[name] for name in names if name in stored}
    bundle = Bundle(prefix)
    return {name: bundle.stored(name) for name in names if name in bundle}


def _v1_shards(prefix: Path) -> list[Path]:
    with files.accessing(prefix):
        return [] if index_path(prefix).exists() else _v1_files(prefix)


def _read_v1(shards: list[Path]) -> tuple[dict[str, Sliced], str]:
    """Reads V1 files. Each is a table of slices as TensorProtos, whose first entry has the shapes and dtypes."""
    shapes: dict[str, tensors.Shape] = {}
    parts: dict[str, list[tuple[slices.Region, Array]]] = defaultdict(list)
    digest = hashlib.sha256()
    for path in shards:
        with files.opened(path) as file, files.decoding(path):
            table = read_table(file.read())
            for entry in table.values():
                digest.update(entry)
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
    return {name: Sliced(shape, parts[name]) for name, shape in shapes.items()}, digest.hexdigest()


def encode_v1(values: Mapping[str, Array | Sliced], quantized: Mapping[str, int]) -> bytes:
    """Makes the contents of a V1 file."""
    header, table = messages.SavedTensorSlices(meta={"versions": {"producer": 1}}), {}
    for name, value in values.items():
        if name.encode(errors="replace").decode() != name:
            raise InvalidArgumentError(f"a V1 checkpoint cannot hold the name {name!r}, which is not UTF-8")
        shape, parts = slices.as_sliced(value)
        dtype = quantized.get(name) or tensors.NUMBER_OF_DTYPE[parts[0][1].dtype]
        described = header.meta.tensor.add(name=name, shape=tensors.shape_fields(shape), type=dtype)
        for region, part in parts:
            where = described.slice.add(**slices.slice_fields(region))
            saved = messages.SavedTensorSlices(data={"name": name, "slice": where, "data": tensors.as_listed(part)})
            table[slices.slice_key(name.encode(), slices.extents_of(where))] = saved.SerializeToString()
    return write_table(table | {b"": header.SerializeToString()})
