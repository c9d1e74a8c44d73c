"""Compiled code and facts about files, on disk. It is safe to delete, and any trouble with it costs only time."""

from __future__ import annotations

import errno
import hashlib
import io
import os
import pickle
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import platformdirs

from tensorkiln import dtypes
from tensorkiln.support import files

if TYPE_CHECKING:
    from typing_extensions import Buffer

MAX_BYTES = 512 << 20
# In the place of an instruction set, for an entry that holds no code and so serves every machine.
PORTABLE = "any"
_MAX_REMEMBERED_BYTES = 16 << 20
_DIGEST_BYTES = 32
_WRITES_BETWEEN_TRIMS = 16
# What these hold has no bearing on compiled code.
_IRRELEVANT_FOLDERS = {"__pycache__", "bench", "cli", "export", "gpu", "ray", "report", "serving"}

Value = TypeVar("Value")


@cache
def _version() -> str:
    """Hashes the source and the libraries that make code, so that not even an edited checkout meets a stale entry."""
    import llvmlite

    # Code that reads strings depends on how Python lays them out.
    return key(llvmlite.__version__, np.__version__, repr([object.__basicsize__, bytes.__basicsize__]), _source())[:16]


def _source() -> str:
    """Hashes the source. Reading it would take a tenth of a warm start, so the digest is kept until a file changes."""
    found = [(entry.path, entry.stat()) for entry in _source_files(str(Path(__file__).parents[1]))]
    folder, name = _users_folder(), key(repr([(path, x.st_size, x.st_ctime_ns) for path, x in found])) + ".source"
    if folder:
        with suppress(OSError):
            return _read(folder / name, is_trusted=False).decode()
    digest = hashlib.sha256(b"".join(Path(path).read_bytes() for path, _ in found)).hexdigest()
    if folder:
        with suppress(OSError):
            _store(folder / name, digest.encode(), 0o600)
    return digest


def _source_files(folder: str) -> Iterator[os.DirEntry[str]]:
    for entry in sorted(os.scandir(folder), key=attrgetter("name")):
        if entry.name.endswith(".py"):
            yield entry
        elif entry.name not in _IRRELEVANT_FOLDERS and entry.is_dir():
            yield from _source_files(entry.path)


def key(*parts: str) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]


def _is_private(status: os.stat_result) -> bool:
    """Whoever can write an entry can run code in this process."""
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _seal(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _users_folder() -> Path | None:
    """Gives None if there can be none that is this user's alone."""
    with suppress(OSError, RuntimeError):  # the latter for a user with no home
        folder = platformdirs.user_cache_path("tensorkiln")
        if folder.is_absolute():
            folder.mkdir(0o700, parents=True, exist_ok=True)
            return folder if _is_private(folder.stat()) else None
    return None


def _name(key: str, instruction_set: str) -> str:
    return f"{key}.{_version()}.{instruction_set}"


class _Buffer(io.BytesIO):
    def write(self, data: Buffer, /) -> int:
        if self.tell() + memoryview(data).nbytes > _MAX_REMEMBERED_BYTES:
            raise BufferError
        return super().write(data)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        # A dtype would come back as a copy, and warm calls compare dtypes by identity first.
        return (np.dtype, (value.type,)) if isinstance(value, np.dtype) and value in dtypes.ALL else NotImplemented


class DiskCache:
    """Entries by key and instruction set, in the user's own folder and before that in one that the caller names.

    A named folder is trusted whoever owns it, may be read-only, and is never trimmed. With `must_write`, a failure to
    write there is an error.
    """

    def __init__(self, named: Path | None = None, *, must_write: bool = False) -> None:
        self.named, self._must_write = named, must_write

    def read(self, key: str, instruction_sets: Sequence[str], what: str | None = None) -> bytes | None:
        """Finds a sound entry for the first of the instruction sets that has one. A miss of `what` is logged.

        Only a named folder serves any but the first.
        """
        if self.named:
            for name in (_name(key, instruction_set) for instruction_set in instruction_sets):
                with suppress(OSError):
                    return _read(self.named / name, is_trusted=True)
            if what and not self._must_write:
                import logging

                logging.getLogger("tensorkiln").warning(
                    "%s is not in the cache %s: %s", what, self.named, _why_missed(self.named, key, instruction_sets)
                )
        if folder := _users_folder():
            with suppress(OSError):
                content = _read(folder / (name := _name(key, instruction_sets[0])), is_trusted=False)
                return content if not self.named else self._kept(name, content)
        return None

    def write(self, key: str, instruction_set: str, content: bytes) -> None:
        name = _name(key, instruction_set)
        if not self._write_named(name, content) and (folder := _users_folder()):
            with suppress(OSError):
                _store(folder / name, content, 0o600)
                # A key is as good as a random number, and spreads the cost of listing the folder.
                if int(key, 16) % _WRITES_BETWEEN_TRIMS == 0:
                    _trim(folder)

    def fetch(self, key: str, instruction_sets: Sequence[str], what: str, build: Callable[[], bytes]) -> bytes:
        """Reads an entry, or builds and stores it for the first of the instruction sets."""
        if (content := self.read(key, instruction_sets, what)) is None:
            self.write(key, instruction_sets[0], content := build())
        return content

    def remembered(self, key: str, compute: Callable[[], Value]) -> Value:
        """Reads plain data that follows from `key` alone, or computes it and stores it unless it is large."""
        if (content := self.read(key, [PORTABLE])) is not None:
            value: Value = pickle.loads(content)  # The cache is trusted as code is.
            return value
        value, buffer = compute(), _Buffer()
        with suppress(BufferError):
            _Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
            self.write(key, PORTABLE, buffer.getvalue())
        return value

    def _kept(self, name: str, content: bytes) -> bytes:
        self._write_named(name, content)
        return content

    def _write_named(self, name: str, content: bytes) -> bool:
        if self.named:
            with files.accessing(self.named, "write to the cache") if self._must_write else suppress(OSError):
                self.named.mkdir(parents=True, exist_ok=True)
                _store(self.named / name, content, 0o644)
                return True
        return False


def remembered(cache: DiskCache | None, parts: object, compute: Callable[[], Value]) -> Value:
    return compute() if cache is None else cache.remembered(key(repr(parts)), compute)


def _open_without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)


def _read(path: Path, *, is_trusted: bool) -> bytes:
    with open(path, "rb", opener=_open_without_waiting) as file:
        status = os.fstat(file.fileno())
        if stat.S_ISREG(status.st_mode) and status.st_size <= MAX_BYTES and (is_trusted or _is_private(status)):
            seal, content = file.read(_DIGEST_BYTES), file.read()
            if not is_trusted:
                with suppress(OSError):
                    os.utime(file.fileno())
            if seal == _seal(path.name, content):
                return content
    raise OSError(errno.EBADMSG, "its entry is damaged")


def _why_missed(folder: Path, key: str, instruction_sets: Sequence[str]) -> str:
    try:
        found = [name.split(".") for name in os.listdir(folder) if name.startswith(f"{key}.")]
        current = [parts[-1] for parts in found if parts[1] == _version()]
        for instruction_set in set(current).intersection(instruction_sets):
            _read(folder / _name(key, instruction_set), is_trusted=True)
    except OSError as error:
        return str(error.strerror)
    if current:
        return f"it was compiled for {', '.join(sorted(current))}, and this CPU runs {', '.join(instruction_sets)}"
    if found:
        return "it was compiled by another version of tensorkiln, llvmlite or NumPy"
    return "it was not compiled for this graph, these inputs and these flags"


def _store(path: Path, content: bytes, mode: int) -> None:
    import tempfile  # A warm start writes nothing.

    descriptor, temporary = tempfile.mkstemp(dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            os.fchmod(descriptor, mode)
            file.write(_seal(path.name, content) + content)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def _trim(folder: Path) -> None:
    """Removes the entries that were used longest ago."""
    entries = sorted(((entry.stat(), entry.path) for entry in os.scandir(folder)), key=lambda item: -item[0].st_mtime)
    total = 0
    for status, path in entries:
        total += status.st_blocks * 512
        if total > MAX_BYTES:
            with suppress(OSError):
                os.unlink(path)
