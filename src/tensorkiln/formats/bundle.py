"""V2 checkpoints: PREFIX.index, a table of where each tensor lies, and the PREFIX.data files that hold them."""

from __future__ import annotations

import math
import os
import shutil
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array
from tensorkiln.errors import DataLossError, UnimplementedError
from tensorkiln.formats import files, messages, slices, tensors
from tensorkiln.formats.encoding import checksum, read_varints, varints
from tensorkiln.formats.messages import Message
from tensorkiln.formats.table import read_table, write_table
from tensorkiln.formats.wire import read_bytes

_HEADER_KEY = b""


def index_path(prefix: Path) -> Path:
    return Path(f"{prefix}.index")


def _data_path(prefix: Path, shard: int, shards: int) -> Path:
    return Path(f"{prefix}.data-{shard:05}-of-{shards:05}")


def _key(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


class Bundle(Mapping[str, Array]):
    """Reads a tensor, and verifies it, each time that it is asked for."""

    def __init__(self, prefix: Path) -> None:
        self._prefix, self._index = prefix, index_path(prefix)
        with files.opened(self._index) as file, files.decoding(self._index):
            self._entries = read_table(file.read())
            if _HEADER_KEY not in self._entries:
                raise DataLossError("it has no header")
            self._header = messages.parse(messages.BundleHeaderProto, self._entries.pop(_HEADER_KEY))
            if self._header.endianness:
                raise UnimplementedError("checkpoints of big-endian machines are not supported")

    def __iter__(self) -> Iterator[str]:
        return (key.decode(errors="surrogateescape") for key in self._entries if not key.startswith(b"\0"))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and _key(name) in self._entries

    def __getitem__(self, name: str) -> Array:
        with files.decoding(self._index):
            entry = messages.parse(messages.BundleEntryProto, self._entries[_key(name)])
        if not entry.slices:
            return self._read(name, entry)
        with files.decoding(self._index):
            shape = tensors.to_known_shape(entry.shape)
            extents = [slices.extents_of(part) for part in entry.slices]
            regions = [slices.region_of(part, shape) for part in extents]
            keys = [slices.slice_key(_key(name), part) for part in extents]
            if len(self._entries.keys() & keys) != len(keys):
                raise DataLossError(f"a slice of {name!r} is missing")
            entries = [messages.parse(messages.BundleEntryProto, self._entries[key]) for key in keys]
        parts = [self._read(name, entry) for entry in entries]
        with files.decoding(self._index):
            return slices.assemble(name, shape, list(zip(regions, parts)))

    def _read(self, name: str, entry: Message) -> Array:
        path = _data_path(self._prefix, entry.shard_id, self._header.num_shards)
        with files.opened(path) as file, files.decoding(path):
            dtype, shape = tensors.to_element_dtype(entry.dtype), tensors.to_known_shape(entry.shape)
            if min(entry.offset, entry.size) < 0 or entry.offset + entry.size > file.seek(0, os.SEEK_END):
                raise DataLossError(f"it ends before the tensor {name!r} does")
            file.seek(entry.offset)
            data = read_bytes(file, entry.size)
            if dtype == dtypes.STRING:
                lengths, start = read_varints(data.data, math.prod(shape))
                found = checksum(_fixed_lengths(lengths), data[start:])
            else:
                found = checksum(data)
            if found != entry.crc32c:
                raise DataLossError(f"the tensor {name!r} does not match its checksum")
            if dtype == dtypes.STRING:
                return tensors.split_strings(data.data[start + 4 :], lengths).reshape(shape)
            return tensors.from_content(data, dtype, shape)


def _fixed_lengths(lengths: Sequence[int]) -> bytes:
    """The lengths of strings as a checksum takes them, which is not as they are stored."""
    return b"".join(length.to_bytes(4 if length < 1 << 32 else 10, "little")[:8] for length in lengths)


def _write_tensor(file: BinaryIO, array: Array) -> bytes:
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
        dtype=tensors.NUMBER_OF_DTYPE[array.dtype],
        shape=tensors.shape_fields(array.shape),
        offset=offset,
        size=file.tell() - offset,
        crc32c=crc,
    ).SerializeToString()


def write_bundle(prefix: Path, values: Mapping[str, Array]) -> None:
    """Writes a checkpoint of one shard. At every moment, `prefix` is the old checkpoint or the new one, whole."""
    index_file, data_file = index_path(prefix), _data_path(prefix, 0, 1)
    with files.accessing(prefix, "write"), ExitStack() as cleanup:
        index_file.parent.mkdir(parents=True, exist_ok=True)
        data = cleanup.enter_context(files.temporary_beside(index_file))
        with files.durable(data) as file:
            entries = {_key(name): _write_tensor(file, values[name]) for name in sorted(values)}

        def new_index(shards: int) -> Path:
            header = messages.BundleHeaderProto(num_shards=shards, version={"producer": 1})
            path = cleanup.enter_context(files.temporary_beside(index_file))
            with files.durable(path) as file:
                file.write(write_table(entries | {_HEADER_KEY: header.SerializeToString()}))
            return path

        index, spare = new_index(1), None
        cleanup.enter_context(files.taking_turns(index_file.parent))  # lest one's index describe another's data
        if index_file.exists():
            # Two files cannot be replaced at once. But the number of shards is part of a data file's name, so an
            # index that claims more of them takes readers to a second name for the new data in the meantime.
            shards = 2
            while _data_path(prefix, 0, shards).exists():
                shards += 1
            spare, interim_index = _data_path(prefix, 0, shards), new_index(shards)
            _duplicate(data, spare)
            interim_index.replace(index_file)
        data.replace(data_file)
        index.replace(index_file)
        if spare:
            spare.unlink()


def _duplicate(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # Some file systems have no hard links.
        with files.replacing(target) as copy, open(source, "rb") as original:
            shutil.copyfileobj(original, copy)
