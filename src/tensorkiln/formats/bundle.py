"""Reads and writes V2 checkpoints: PREFIX.index tells where each tensor lies in the PREFIX.data files."""

from __future__ import annotations

import hashlib
import math
import os
import re
import shutil
import struct
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

import numpy as np

from tensorkiln import dtypes
from tensorkiln.backends.disk_cache import DiskCache, remembered
from tensorkiln.dtypes import Array
from tensorkiln.errors import DataLossError
from tensorkiln.formats import messages, slices, tensors
from tensorkiln.formats.slices import Sliced
from tensorkiln.formats.table import read_table, write_table
from tensorkiln.support import files
from tensorkiln.support.buffers import aligned_empty
from tensorkiln.support.encoding import checksum, read_varints, varints

_HEADER_KEY = b""
_DATA_FILE = re.compile(r"(?P<prefix>.*)\.data-\d{5}-of-(?P<shards>\d{5})", re.DOTALL)
# An empty file that stands while a checkpoint's files are renamed. It shows whose data a killed writer may have left.
_MARKER = re.compile(r"\.(?P<prefix>.+)\.[0-9a-f]{8}\.saving", re.DOTALL)


def index_path(prefix: Path) -> Path:
    return Path(f"{prefix}.index")


def _data_path(prefix: Path, shard: int, shards: int) -> Path:
    return Path(f"{prefix}.data-{shard:05}-of-{shards:05}")


def _key(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


class _DataFile:
    """An open shard, from which several threads may read at once."""

    def __init__(self, prefix: Path, shard: int, shards: int) -> None:
        self.shard, self.path = shard, _data_path(prefix, shard, shards)
        with files.opened(self.path) as file:
            self.size, self._descriptor = file.seek(0, os.SEEK_END), os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)

    def read(self, offset: int, size: int) -> Array:
        data, done = aligned_empty((size,), dtypes.U8), 0
        with files.accessing(self.path):
            while done < size:  # One call reads at most 2 GiB.
                if not (count := os.preadv(self._descriptor, [data.data[done:]], offset + done)):
                    raise DataLossError("the file is cut short")
                done += count
        return data


class _Entry(NamedTuple):
    """Where a tensor lies. Its fields are checked when it is read."""

    dtype: int
    shape: tensors.Shape | None
    shard: int
    offset: int
    size: int
    crc32c: int
    slices: list[slices.Extents]

    @classmethod
    def parse(cls, serialized: bytes) -> _Entry:
        x = messages.parse(messages.BundleEntryProto, serialized)
        extents = [slices.extents_of(part) for part in x.slices]
        return cls(x.dtype, tensors.to_shape(x.shape), x.shard_id, x.offset, x.size, x.crc32c, extents)


def _parse_index(content: bytes) -> tuple[int, Literal["little", "big"], dict[bytes, _Entry]]:
    """Gives the number of shards, the byte order and the entries."""
    table = read_table(content)
    if _HEADER_KEY not in table:
        raise DataLossError("it has no header")
    header = messages.parse(messages.BundleHeaderProto, table.pop(_HEADER_KEY))
    return header.num_shards, "big" if header.endianness else "little", {k: _Entry.parse(x) for k, x in table.items()}


class Bundle(Mapping[str, Array]):
    """A V2 checkpoint. It reads and verifies a tensor each time that it is looked up."""

    def __init__(self, prefix: Path, cache: DiskCache | None = None) -> None:
        self._prefix, self._index = prefix, index_path(prefix)
        with files.opened(self._index) as file:
            content = file.read()
        self.digest = hashlib.sha256(content).hexdigest()  # The index has each tensor's checksum.

        def parse() -> tuple[int, Literal["little", "big"], dict[bytes, _Entry]]:
            with files.decoding(self._index):
                return _parse_index(content)

        self.shards, self._byte_order, self._entries = remembered(cache, ("index", self.digest), parse)
        self._last_file: _DataFile | None = None

    def __iter__(self) -> Iterator[str]:
        return (key.decode(errors="surrogateescape") for key in self._entries if not key.startswith(b"\0"))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and _key(name) in self._entries

    def __getitem__(self, name: str) -> Array:
        if not isinstance(value := self.stored(name), Sliced):
            return value
        with files.decoding(self._index):
            return slices.assemble(name, *value)

    def quantized_number(self, name: str) -> int | None:
        return tensors.quantized_number(self._entries[_key(name)].dtype)

    def stored(self, name: str) -> Array | Sliced:
        """Reads a tensor without joining its slices."""
        entry = self._entries[_key(name)]
        if not entry.slices:
            return self._read(name, entry)
        with files.decoding(self._index):
            shape = tensors.known_shape(entry.shape)
            regions = [slices.region_of(part, shape) for part in entry.slices]
            keys = [slices.slice_key(_key(name), part) for part in entry.slices]
            if len(self._entries.keys() & keys) != len(keys):
                raise DataLossError(f"a slice of {name!r} is missing")
        return Sliced(shape, [(region, self._read(name, self._entries[key])) for region, key in zip(regions, keys)])

    def _read(self, name: str, entry: _Entry) -> Array:
        if (file := self._last_file) is None or file.shard != entry.shard:
            file = self._last_file = _DataFile(self._prefix, entry.shard, self.shards)
        with files.decoding(file.path):
            dtype, shape = tensors.to_element_dtype(entry.dtype), tensors.known_shape(entry.shape)
            if min(entry.offset, entry.size) < 0 or entry.offset + entry.size > file.size:
                raise DataLossError(f"it ends before the tensor {name!r} does")
            data = file.read(entry.offset, entry.size)
            if dtype == dtypes.STRING:
                lengths, start = read_varints(data.data, math.prod(shape))
                found = checksum(_fixed_lengths(lengths, self._byte_order), data[start:])
            else:
                found = checksum(data)
            if found != entry.crc32c:
                raise DataLossError(f"the tensor {name!r} does not match its checksum")
            if dtype == dtypes.STRING:
                return tensors.split_strings(data.data[start + 4 :], lengths).reshape(shape)
            array = tensors.from_content(data, dtype, shape)
            if self._byte_order == "big":
                data.view(dtypes.unsigned(dtypes.real_part(dtype))).byteswap(inplace=True)
            return array


def _fixed_lengths(lengths: Sequence[int], byte_order: Literal["little", "big"] = "little") -> bytes:
    """Encodes the lengths of strings for the checksum, which takes them at a fixed width and not as varints."""
    return b"".join((length % (1 << 64)).to_bytes(4 if length < 1 << 32 else 8, byte_order) for length in lengths)


def _write_tensor(file: BinaryIO, array: Array, quantized: int | None) -> bytes:
    """Appends `array` to a data file, and returns its entry in the index."""
    offset = file.tell()
    if array.dtype == dtypes.STRING:
        lengths = [len(string) for string in array.flat]
        fixed = _fixed_lengths(lengths)
        data = b"".join([struct.pack("<I", checksum(fixed)), *array.flat])
        file.write(varints(*lengths) + data)
        crc = checksum(fixed, data)
    else:
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        file.write(content.data)
        crc = checksum(content)
    return messages.BundleEntryProto(
        dtype=quantized or tensors.NUMBER_OF_DTYPE[array.dtype],
        shape=tensors.shape_fields(array.shape),
        offset=offset,
        size=file.tell() - offset,
        crc32c=crc,
    ).SerializeToString()


def _write_value(file: BinaryIO, key: bytes, value: Array | Sliced, quantized: int | None) -> dict[bytes, bytes]:
    """Appends a tensor or its slices to a data file, and returns their entries in the index."""
    if not isinstance(value, Sliced):
        return {key: _write_tensor(file, value, quantized)}
    whole = messages.BundleEntryProto(
        dtype=quantized or tensors.NUMBER_OF_DTYPE[value.parts[0][1].dtype],
        shape=tensors.shape_fields(value.shape),
        slices=[slices.slice_fields(region) for region, _ in value.parts],
    )
    keys = [slices.slice_key(key, slices.extents_of(where)) for where in whole.slices]
    entries = {key: _write_tensor(file, part, quantized) for key, (_, part) in zip(keys, value.parts)}
    return entries | {key: whole.SerializeToString()}


@contextmanager
def writing(prefix: Path, values: Mapping[str, Array | Sliced], quantized: Mapping[str, int]) -> Iterator[None]:
    """Writes a checkpoint of one shard, and then runs the block while the folder's other writers still wait.

    At every moment, `prefix` is the old checkpoint or the new one, whole. `quantized` has TensorFlow's dtype number
    for the values that are not to be stored as plain integers.
    """
    index_file, data_file = index_path(prefix), _data_path(prefix, 0, 1)
    folder, name = index_file.parent, index_file.name.removesuffix(".index")
    with files.accessing(prefix, "write"), ExitStack() as cleanup:
        folder.mkdir(parents=True, exist_ok=True)
        files.remove_abandoned_temporaries(folder)  # first, since they may be what fills the disk
        data = cleanup.enter_context(files.temporary_in(folder))
        entries: dict[bytes, bytes] = {}
        for key in sorted(values):
            entries |= _write_value(data, _key(key), values[key], quantized.get(key))
        files.sync(data)

        def new_index(shards: int) -> Path:
            header = messages.BundleHeaderProto(num_shards=shards, version={"producer": 1})
            file = cleanup.enter_context(files.temporary_in(folder))
            file.write(write_table(entries | {_HEADER_KEY: header.SerializeToString()}))
            files.sync(file)
            return Path(file.name)

        index = new_index(1)
        cleanup.enter_context(files.folder_locked(folder))  # so that one writer's index never describes another's data
        files.remove_abandoned(folder, _MARKER, lambda marker: _remove_orphans(folder, marker["prefix"]))
        interim: tuple[Path, Path] | None = None
        if index_file.exists():
            # Two files cannot be replaced at once. But the number of shards is part of a data file's name, so an
            # index that claims more of them takes readers to a second name for the new data in the meantime.
            shards = 2
            while _data_path(prefix, 0, shards).exists():
                shards += 1
            interim = _data_path(prefix, 0, shards), new_index(shards)
        marker = folder / f".{name}.{os.urandom(4).hex()}.saving"
        with files.created_and_locked(marker):
            try:
                if interim:
                    _duplicate(Path(data.name), interim[0])
                    interim[1].replace(index_file)
                Path(data.name).replace(data_file)
                index.replace(index_file)
            finally:
                with suppress(OSError, DataLossError):  # The next writer tries again.
                    _remove_orphans(folder, name)
                    marker.unlink()
        yield


def remove(prefix: Path) -> None:
    index_path(prefix).unlink()
    _remove_orphans(prefix.parent, prefix.name)


def _remove_orphans(folder: Path, name: str) -> None:
    """Removes the data files of the checkpoint `name` to which its index does not refer."""
    shards = Bundle(folder / name).shards if index_path(folder / name).exists() else None
    for match in map(_DATA_FILE.fullmatch, os.listdir(folder)):
        if match and match["prefix"] == name and int(match["shards"]) != shards:
            (folder / match[0]).unlink()


def _duplicate(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # Some file systems have no hard links.
        with files.replacing(target) as copy, open(source, "rb") as original:
            shutil.copyfileobj(original, copy)
