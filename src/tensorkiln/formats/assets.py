"""Confines a model's ops to the files in its folder."""

from __future__ import annotations

import copy
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from tensorkiln.errors import OpError, PermissionDeniedError
from tensorkiln.support import files


class Assets:
    """Reads files for ops. Those that are `named` are read at once, so later changes on disk do not affect them."""

    def __init__(self, folder: Path | None = None, named: Iterable[bytes] = (), graph: Path | None = None) -> None:
        self._folder = folder
        self._real_folder = folder and os.path.realpath(folder)
        self._store = Path(os.path.realpath(graph)).parent if graph else None  # where the graph's file really is
        self._kept: dict[str, bytes | OpError] = {}
        for name in set(named):
            try:
                self._kept[self._path(name)] = self._from_disk(name)
            except OpError as error:  # It is no fault until an op asks for the file.
                self._kept[self._path(name)] = copy.copy(error)

    def read(self, name: bytes) -> bytes:
        kept = self._kept.get(self._path(name))
        if isinstance(kept, OpError):
            raise copy.copy(kept)
        return self._from_disk(name) if kept is None else kept

    def digest(self) -> str:
        """Hashes the files that were read at once."""
        digest = hashlib.sha256()
        for _, kept in sorted(self._kept.items()):
            digest.update(b"unreadable" if isinstance(kept, OpError) else hashlib.sha256(kept).digest())
        return digest.hexdigest()

    def _path(self, name: bytes) -> str:
        return os.path.join(self._folder or "", os.fsdecode(name))

    def _from_disk(self, name: bytes) -> bytes:
        path = None if b"\0" in name else Path(os.path.realpath(self._path(name)))
        if not (path and self._is_allowed(Path(self._path(name)), path)):
            raise PermissionDeniedError(f"the file {os.fsdecode(name)!r} lies outside the model's folder")
        with files.opened(path) as file:
            return file.read()

    def _is_allowed(self, named: Path, real: Path) -> bool:
        """Allows the model's folder, and links to where the graph's file really lies, as in a cache of blobs."""
        if self._real_folder and real.is_relative_to(self._real_folder):
            return True
        if not (self._folder and self._store and named.is_relative_to(self._folder)):
            return False
        is_stored = real.parent == self._store or real.is_relative_to(self._store / "assets")
        return is_stored and ".." not in named.relative_to(self._folder).parts
