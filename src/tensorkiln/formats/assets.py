"""The files in a model's folder that its ops may read."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable
from pathlib import Path

from tensorkiln.errors import OpError, PermissionDeniedError
from tensorkiln.formats import files


class Assets:
    """The files that are `named` are read at once, so that what happens to them later changes nothing."""

    def __init__(self, folder: Path | None = None, named: Iterable[bytes] = ()) -> None:
        self._folder = folder
        self._real_folder = folder and os.path.realpath(folder)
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

    def _path(self, name: bytes) -> str:
        return os.path.join(self._folder or "", os.fsdecode(name))

    def _from_disk(self, name: bytes) -> bytes:
        path = None if b"\0" in name else Path(os.path.realpath(self._path(name)))
        if not (path and self._real_folder and path.is_relative_to(self._real_folder)):
            raise PermissionDeniedError(f"the file {os.fsdecode(name)!r} lies outside the model's folder")
        with files.opened(path) as file:
            return file.read()
