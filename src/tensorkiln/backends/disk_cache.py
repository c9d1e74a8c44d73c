"""Compiled code on disk. It is safe to delete, and any trouble with it costs only time."""

from __future__ import annotations

import hashlib
import os
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import platformdirs

MAX_BYTES = 512 << 20
_DIGEST_BYTES = 32
_WRITES_BETWEEN_TRIMS = 16


@cache
def _compiler_version() -> str:
    """Changes with any source file, so that an edited checkout never meets stale code."""
    import llvmlite

    files = []
    for folder, subfolders, names in os.walk(Path(__file__).parents[1]):
        subfolders[:] = [name for name in subfolders if name != "__pycache__"]
        files += [(path := os.path.join(folder, name), (s := os.stat(path)).st_size, s.st_mtime_ns) for name in names]
    return hashlib.sha256(repr([llvmlite.__version__, np.__version__, sorted(files)]).encode()).hexdigest()


def key(*parts: str) -> str:
    return hashlib.sha256(repr((_compiler_version(), parts)).encode()).hexdigest()


def _is_private(status: os.stat_result) -> bool:
    """Whoever can write an entry can run code in this process."""
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _seal(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _folder() -> Path | None:
    """None if there can be none that is this user's alone."""
    with suppress(OSError, RuntimeError):  # the latter for a user with no home
        folder = platformdirs.user_cache_path("tensorkiln")
        if folder.is_absolute():
            folder.mkdir(0o700, parents=True, exist_ok=True)
            return folder if _is_private(folder.stat()) else None
    return None


def _open_without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)


def read(name: str) -> bytes | None:
    """The entry `name`, if there is a sound one."""
    if folder := _folder():
        with suppress(OSError), open(folder / name, "rb", opener=_open_without_waiting) as file:
            status = os.fstat(file.fileno())
            if stat.S_ISREG(status.st_mode) and _is_private(status) and status.st_size <= MAX_BYTES:
                seal, content = file.read(_DIGEST_BYTES), file.read()
                with suppress(OSError):
                    os.utime(file.fileno())
                return content if seal == _seal(name, content) else None
    return None


def write(name: str, content: bytes) -> None:
    if folder := _folder():
        with suppress(OSError):
            _store(folder, name, content)


def fetch(name: str, build: Callable[[], bytes]) -> bytes:
    """The entry `name`, which is built and stored if there is no sound one."""
    if (content := read(name)) is None:
        write(name, content := build())
    return content


def _store(folder: Path, name: str, content: bytes) -> None:
    descriptor, temporary = tempfile.mkstemp(dir=folder)
    try:
        with open(descriptor, "wb") as file:
            file.write(_seal(name, content) + content)
        os.replace(temporary, folder / name)
    finally:
        Path(temporary).unlink(missing_ok=True)
    # A name is as good as a random number, and spreads the cost of listing the folder.
    if int(name, 16) % _WRITES_BETWEEN_TRIMS == 0:
        _trim(folder)


def _trim(folder: Path) -> None:
    """Removes the entries that were used longest ago."""
    entries = sorted(((entry.stat(), entry.path) for entry in os.scandir(folder)), key=lambda item: -item[0].st_mtime)
    total = 0
    for status, path in entries:
        total += status.st_blocks * 512
        if total > MAX_BYTES:
            with suppress(OSError):
                os.unlink(path)
