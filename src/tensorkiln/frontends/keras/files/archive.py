"""Reads the members of a .keras file, or of a folder that holds the same. Nothing is ever unpacked to the disk."""

from __future__ import annotations

import io
import os
import stat
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import IO

from tensorkiln.errors import DataLossError, PermissionDeniedError, ResourceExhaustedError, UnimplementedError
from tensorkiln.formats.assets import Assets
from tensorkiln.limits import MAX_DECOMPRESSED_BYTES

CONFIG, METADATA, WEIGHTS = "config.json", "metadata.json", "model.weights.h5"
_HEADER_BYTES = 30  # of a member, before its name


@contextmanager
def _unzipping() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OSError, OverflowError) as error:
        raise DataLossError(f"its archive cannot be read: {error}") from None


class _Window(io.RawIOBase):
    """A part of a file. Unlike the files that `zipfile` opens, it seeks without reading."""

    def __init__(self, file: IO[bytes], start: int, size: int) -> None:
        self._descriptor, self._start, self._size, self._position = file.fileno(), start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]  # A BufferedReader gives only these.
        count = os.preadv(
            self._descriptor, [buffer[: max(0, self._size - self._position)]], self._start + self._position
        )
        self._position += count
        return count


class Archive:
    """A zip file, whose members are named with forward slashes."""

    def __init__(self, file: IO[bytes]) -> None:
        size = file.seek(0, 2)
        with _unzipping():
            self._file, self._zip = file, zipfile.ZipFile(file)
        self._members = {x.filename.replace("\\", "/"): x for x in self._zip.infolist()}
        for name, member in self._members.items():
            if PureWindowsPath(name).anchor or ".." in name.split("/") or stat.S_ISLNK(member.external_attr >> 16):
                raise PermissionDeniedError(f"the member {name!r} leads outside the archive")
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # Others expand without bound.
                raise UnimplementedError(f"the member {name!r} is compressed in a way that Keras does not use")
        if sum(x.file_size for x in self._members.values()) > size + MAX_DECOMPRESSED_BYTES:
            raise ResourceExhaustedError(
                f"the archive expands by more than the limit of {MAX_DECOMPRESSED_BYTES} bytes"
            )

    def names(self) -> list[str]:
        return list(self._members)

    def read(self, name: str) -> bytes:
        if name not in self._members:
            raise DataLossError(f"its archive has no member {name!r}")
        with _unzipping(), self._zip.open(member := self._members[name]) as file:
            return file.read(member.file_size + 1)  # With no size, it would expand more than the member declares.

    def open(self, name: str) -> IO[bytes]:
        member = self._members.get(name)
        if member is None or member.compress_type != zipfile.ZIP_STORED:
            return io.BytesIO(self.read(name))
        with _unzipping():
            self._zip.open(member).close()  # which checks the header
            header = os.pread(self._file.fileno(), _HEADER_BYTES, member.header_offset)
        variable_part = int.from_bytes(header[-4:-2], "little") + int.from_bytes(header[-2:], "little")
        start = member.header_offset + _HEADER_BYTES + variable_part
        return io.BufferedReader(_Window(self._file, start, member.file_size))

    def verify(self, name: str) -> None:
        """Compares a member with its checksum, which `open` does not."""
        with _unzipping(), self._zip.open(self._members[name]) as file:
            while file.read(1 << 20):
                pass


class Folder:
    """An archive that was saved with `zipped=False`, or unpacked."""

    def __init__(self, config: Path) -> None:
        self._folder = config.parent.absolute()
        self._assets = Assets(self._folder, (), config)

    def names(self) -> list[str]:
        return [str(x.relative_to(self._folder)) for x in self._folder.glob("assets/**/*")]

    def read(self, name: str) -> bytes:
        return self._assets.read(os.fsencode(name))
