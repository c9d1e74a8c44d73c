"""Reads an HDF5 file, and never anything outside it."""

from __future__ import annotations

import io
import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array
from tensorkiln.errors import DataLossError, PermissionDeniedError, ResourceExhaustedError, UnimplementedError
from tensorkiln.limits import MAX_DECOMPRESSED_BYTES
from tensorkiln.ops.libraries import library

SIGNATURE = b"\x89HDF\r\n\x1a\n"
# Deflate, shuffle, checksums, SZIP, N-bit, scale-offset and LZF. For any other filter, HDF5 would look for a plug-in.
_BUILT_IN_FILTERS = {1, 2, 3, 4, 5, 6, 32000}
_HEAP = b"GCOL\x01"
_HEAP_HEADER_BYTES = 16  # of the heap, and of each item


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError, SystemError) as error:
        raise DataLossError(f"its HDF5 data cannot be read: {error}") from None


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


class _CheckedHeaps(io.RawIOBase):
    """A file that checks each heap of strings as HDF5 reads it, since HDF5 loops for ever over an item of no size."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]  # h5py gives nothing else.
        start, data = self._file.tell(), self._file.read(len(buffer))
        if data.startswith(_HEAP):
            self._check(start, start + int.from_bytes(data[8:16], "little"))
        memoryview(buffer).cast("B")[: len(data)] = data
        return len(data)

    def _check(self, start: int, end: int) -> None:
        position = start + _HEAP_HEADER_BYTES
        while position + _HEAP_HEADER_BYTES <= end:
            self._file.seek(position)
            header = self._file.read(_HEAP_HEADER_BYTES)
            size = int.from_bytes(header[8:], "little")
            is_free_space = not any(header[:2])  # Its size counts its header.
            position += size if is_free_space else _HEAP_HEADER_BYTES + -(size // -8) * 8
            if (is_free_space and not size) or position > end:
                raise ValueError(f"the heap at byte {start} has an item of a wrong size")


class Hdf5File:
    """An open file. Its objects are named by their paths from the root."""

    def __init__(self, file: IO[bytes]) -> None:
        self._h5py = library("h5py")
        self._allowance = file.seek(0, 2) + MAX_DECOMPRESSED_BYTES  # the bytes that its datasets may have in all
        self._checked: set[str] = set()
        links: list[tuple[bytes, int]] = []
        with _reading():
            self._file = self._h5py.File(_CheckedHeaps(file), "r")
            # This follows only hard links, and each of them once.
            self._file.id.links.visit(lambda name, link: links.append((name, link.type)), info=True)
        for name, kind in links:
            if kind != self._h5py.h5l.TYPE_HARD:
                raise PermissionDeniedError(f"{_text(name)!r} is an HDF5 link, which could lead to another file")
        self.paths = {_text(name): name for name, _ in links}

    def close(self) -> None:
        with _reading():
            self._file.close()

    def text(self, group: str, name: str) -> str | None:
        """Reads an attribute that is one string."""
        found = self._attribute(group, name)
        return found[0] if found else None

    def texts(self, group: str, name: str) -> list[str] | None:
        """Reads an attribute that lists strings. Keras cuts a long one into NAME0, NAME1 and so on."""
        if (whole := self._attribute(group, name)) is not None:
            return whole
        found = (self._attribute(group, f"{name}{index}") for index in itertools.count())
        chunks = list(itertools.takewhile(lambda chunk: chunk is not None, found))
        return [text for chunk in chunks for text in chunk or ()] if chunks else None

    def _attribute(self, group: str, name: str) -> list[str] | None:
        if group and group not in self.paths:
            return None
        with _reading():
            attrs = self._file[self.paths[group] if group else "/"].attrs
            if name not in attrs:
                return None
            if 0 in ((attribute := attrs.get_id(name)).shape or ()):  # An empty list is stored as one of floats.
                return []
            if attribute.get_type().get_class() != self._h5py.h5t.STRING:  # HDF5 may crash on a damaged type.
                raise DataLossError(f"the attribute {name!r} does not hold strings")
            value = attrs[name]
            return list(map(_text, value.flat if isinstance(value, np.ndarray) else [value]))

    def shape(self, path: str) -> tuple[int, ...]:
        """Returns a dataset's shape, having checked that it is safe to read."""
        with _reading():
            dataset = self._file[self.paths[path]]
            if not isinstance(dataset, self._h5py.Dataset):
                raise DataLossError(f"{path!r} is not an array")
            # First, because HDF5 may open a virtual dataset's sources to learn more of it.
            if dataset.is_virtual or dataset.external:
                raise PermissionDeniedError(f"the dataset {path!r} keeps its values in another file")
            properties = dataset.id.get_create_plist()
            if {properties.get_filter(index)[0] for index in range(properties.get_nfilters())} - _BUILT_IN_FILTERS:
                raise UnimplementedError(f"the dataset {path!r} is compressed with an HDF5 plug-in")
            if dataset.shape is None or (dataset.dtype.kind not in "biuf" and dataset.dtype != np.dtype("V2")):
                raise DataLossError(f"the dataset {path!r} does not hold numbers")
            shape: tuple[int, ...] = dataset.shape
            if path not in self._checked:
                self._checked.add(path)
                self._allowance -= max(math.prod(shape), math.prod(dataset.chunks or ())) * dataset.dtype.itemsize
        if self._allowance < 0:
            raise ResourceExhaustedError(
                f"with {path!r}, its datasets expand by more than the limit of {MAX_DECOMPRESSED_BYTES} bytes"
            )
        return shape

    def read(self, path: str) -> Array:
        self.shape(path)
        with _reading():
            array = np.asarray(self._file[self.paths[path]][()])
        return array.view(dtypes.BF16) if array.dtype.kind == "V" else array  # HDF5 has no name for bfloat16.
