"""Confines a model's ops to its own files, which they may only read, and to the folders that the user allows."""

from __future__ import annotations

import copy
import glob
import hashlib
import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from tensorkiln.errors import InvalidArgumentError, OpError, PermissionDeniedError
from tensorkiln.formats import checkpoints
from tensorkiln.support import files

_HINT = "to allow its folder, list that in load(folders=[...]) or give it as --folder"


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def _outside(name: bytes) -> PermissionDeniedError:
    return PermissionDeniedError(f"the file {os.fsdecode(name)!r} lies outside the model's folder", hint=_HINT)


class Assets:
    """Opens files for ops. Those that are `named` are read at once, so later changes on disk do not affect them."""

    def __init__(self, folder: Path | None = None, named: Iterable[bytes] = (), graph: Path | None = None) -> None:
        self._folder = folder
        self._real_folder = folder and os.path.realpath(folder)
        self._store = _real(graph).parent if graph else None  # where the graph's file really is
        self._allowed: list[Path] = []
        self._checkpoint: Path | None = None
        self._written: set[Path] = set()
        self._kept: dict[str, bytes | OpError] = {}
        self._is_sealed = False
        for name in set(named):
            try:
                self._kept[self._own_path(name)] = self._from_disk(name)
            except OpError as error:  # It is no fault until an op asks for the file.
                self._kept[self._own_path(name)] = copy.copy(error)

    def allow(self, folders: Sequence[Path], checkpoint: Path | None) -> None:
        """Lets ops read and write in `folders`, and restore `checkpoint`."""
        self._allowed = list(map(_real, folders))
        self._checkpoint = checkpoint and _real(checkpoint.parent) / checkpoint.name

    def read(self, name: bytes) -> bytes:
        kept = self._kept.get(self._own_path(name))
        if isinstance(kept, OpError) and not self._is_writable(_real(self._path(name))):
            raise copy.copy(kept)
        if isinstance(kept, bytes) and not (self._written and _real(self._path(name)) in self._written):
            return kept
        return self._from_disk(name)

    def write(self, name: bytes, contents: bytes) -> None:
        """Replaces a file once it is whole, and makes its folder if need be."""
        path = self._writable(name, _real(self._path(name)))
        with files.accessing(path, "write"):
            path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path) as file:
            file.write(contents)
        self._written.add(path)

    def prefix_to_read(self, name: bytes) -> Path:
        """Resolves a checkpoint's prefix, and makes sure that none of its files is a link to somewhere forbidden."""
        prefix = self._prefix(name)
        if prefix != self._checkpoint:
            if not self._is_readable(prefix, prefix):
                raise _outside(name)
            self._require_readable(checkpoints.files_of(prefix))
        return prefix

    def prefix_to_write(self, name: bytes) -> Path:
        prefix = self._writable(name, self._prefix(name))
        self._require_readable(checkpoints.files_of(prefix))
        return prefix

    def remove_if_empty(self, folder: Path) -> None:
        with files.accessing(folder, "remove"):
            if self._is_writable(folder) and folder.is_dir() and not any(folder.iterdir()):
                folder.rmdir()

    def matching(self, pattern: bytes) -> list[bytes]:
        """Lists the files that match a pattern with the shell's wildcards, among those that may be read."""
        parts = pattern.split(b"/")
        fixed = list(itertools.takewhile(lambda part: glob.escape(part) == part, parts))
        start = b"/".join(fixed) or (b"/" if fixed else b".")
        path = Path(self._path(start))
        real = _real(path)
        if (
            b"\0" in pattern
            or b".." in parts[len(fixed) :]
            or not (real in self._allowed or self._is_readable(path, real))
        ):
            raise _outside(pattern)
        if not (rest := b"/".join(parts[len(fixed) :])):
            return [pattern] if os.path.exists(real) else []
        found = glob.glob(os.fsdecode(rest).replace("[^", "[!"), root_dir=real, include_hidden=True)
        return [b"/".join([*fixed, os.fsencode(x)]) for x in found if self._is_readable(path / x, _real(real / x))]

    def seal(self) -> None:
        """Refuses from now on every file that was not read at once, so that no input can choose what is opened."""
        self._is_sealed = True

    def digest(self) -> str:
        """Hashes the files that were read at once."""
        digest = hashlib.sha256()
        for _, kept in sorted(self._kept.items()):
            digest.update(b"unreadable" if isinstance(kept, OpError) else hashlib.sha256(kept).digest())
        return digest.hexdigest()

    def _own_path(self, name: bytes) -> str:
        return os.path.join(self._folder or "", os.fsdecode(name))

    def _path(self, name: bytes) -> str:
        """Takes a relative name from the working directory if it is then in an allowed folder, else the model's."""
        if self._is_sealed:
            raise PermissionDeniedError(f"{os.fsdecode(name)!r} is none of the model's assets, and it may open no file")
        if b"\0" in name:
            raise _outside(name)
        text = os.fsdecode(name)
        is_in_allowed = any(_real(text).is_relative_to(folder) for folder in self._allowed)
        return text if is_in_allowed else self._own_path(name)

    def _prefix(self, name: bytes) -> Path:
        folder, base = os.path.split(self._path(name))
        if base in ("", ".", ".."):
            raise InvalidArgumentError(f"{os.fsdecode(name)!r} is a folder, but must be the prefix of files in one")
        return _real(folder) / base

    def _from_disk(self, name: bytes) -> bytes:
        named = Path(self._path(name))
        if not self._is_readable(named, real := _real(named)):
            raise _outside(name)
        with files.opened(real) as file:
            return file.read()

    def _is_writable(self, real: Path) -> bool:
        return any(folder in real.parents for folder in self._allowed)

    def _writable(self, name: bytes, real: Path) -> Path:
        if not self._is_writable(real):
            raise PermissionDeniedError(f"the model may not write {os.fsdecode(name)!r}", hint=_HINT)
        return real

    def _require_readable(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if not self._is_readable(path, _real(path)):
                raise _outside(os.fsencode(path))

    def _is_readable(self, named: Path, real: Path) -> bool:
        """Allows also the model's folder, and links to where the graph's file really lies, as in a cache of blobs."""
        if self._is_writable(real):
            return True
        if self._real_folder and real.is_relative_to(self._real_folder):
            return True
        if not (self._folder and self._store and named.is_relative_to(self._folder)):
            return False
        is_stored = real.parent == self._store or real.is_relative_to(self._store / "assets")
        return is_stored and ".." not in named.relative_to(self._folder).parts
