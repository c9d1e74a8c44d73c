"""Decides which checkpoint a folder or a path stands for, and makes a new checkpoint its folder's latest."""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath

from tensorkiln.dtypes import Array
from tensorkiln.errors import DataLossError, InvalidArgumentError, NotFoundError
from tensorkiln.formats import bundle, checkpoint_state, checkpoints, folders
from tensorkiln.formats.checkpoint_state import CheckpointState, Record
from tensorkiln.support import files
from tensorkiln.support.files import quoted


def _resolve(folder: Path, recorded: str) -> Path:
    """Finds the prefix that a path in the folder's state file means. The checkpoint may be missing."""
    if "\0" in recorded:
        raise DataLossError(f"{quoted(folder / checkpoint_state.FILE_NAME)} is damaged: {recorded!r} is not a path")
    named, portable = folder / recorded, PureWindowsPath(recorded)  # The writer may have run Windows.
    if not portable.root and "://" not in recorded:
        return named if checkpoints.exists(named) else folder.joinpath(*portable.parts)
    is_reachable = os.path.isabs(recorded) and os.access(named.parent, os.R_OK | os.X_OK)
    if os.path.isabs(recorded) and Path(os.path.realpath(named.parent)).is_relative_to(os.path.realpath(folder)):
        return named
    # A saver records the absolute path of the folder that it writes the state file to. So this folder has been moved
    # or copied from there, unless there is no state file.
    exists = is_reachable and checkpoints.exists(named)
    if exists and not named.with_name(checkpoint_state.FILE_NAME).is_file():
        return named
    for start in range(1, len(portable.parts) - 1):
        inner = folder.joinpath(*portable.parts[start:])
        is_inside = ".." not in portable.parts[start:] and inner.parent.is_dir()
        if is_inside and (checkpoints.exists(inner) or checkpoints.prefixes_in(inner.parent)):
            return inner
    return named if exists and not checkpoints.exists(folder / portable.name) else folder / portable.name


def recorded_in(folder: Path) -> list[Path]:
    """Lists the prefixes that the folder's state file names, the latest first. They may be missing."""
    return [_resolve(folder, record.path) for record in reversed(checkpoint_state.read(folder).records)]


def latest_in(folder: Path) -> Path | None:
    """Gives the checkpoint that the folder's state file names, even if it is missing, or else its only one."""
    if records := checkpoint_state.read(folder).records:
        return _resolve(folder, records[-1].path)
    found = checkpoints.prefixes_in(folder)
    if len(found) > 1:
        names = ", ".join(repr(prefix.name) for prefix in found)
        raise InvalidArgumentError(f"{quoted(folder)} holds several checkpoints: {names}", hint="give one's prefix")
    return found[0] if found else None


def _exported_in(folder: Path) -> Path | None:
    """Finds the checkpoint as `of_saved_model` does, but ignores this folder's state file."""
    if folders.saved_model_in(folder):
        return folders.variables_prefix(folder)
    version = folders.newest_version(folder)
    return of_saved_model(version) if version else None


def _index_digest(prefix: Path) -> str:
    digest = hashlib.sha256()
    if (index := bundle.index_path(prefix)).exists():
        with files.opened(index) as file:
            digest.update(file.read())
    return digest.hexdigest()


def of_saved_model(folder: Path) -> Path | None:
    """Gives the checkpoint of a SavedModel, or of a folder of numbered ones, even if it is missing.

    That is its own variables, unless `save` has written a checkpoint to the folder since they were exported.
    A state file that TensorFlow left there does not count, as it does not for TensorFlow.
    """
    exported = _exported_in(folder)
    supersedes = exported and checkpoint_state.superseded_digest(folder)
    return latest_in(folder) if exported and supersedes and supersedes == _index_digest(exported) else exported


def find(path: Path) -> Path:
    """Gives the prefix of the checkpoint that a prefix, one of its files or its folder stands for."""
    with files.accessing(path):
        if bundle.index_path(path).exists():
            return path
        if not path.is_dir():
            found: Path | None = checkpoints.prefix_of(path)
        elif folders.saved_model_in(path):
            found = of_saved_model(path)
        elif bundle.index_path(folders.variables_prefix(path)).exists():
            found = folders.variables_prefix(path)
        else:
            found = latest_in(path)
        if found and checkpoints.exists(found):
            return found
        if found and path.is_dir():
            raise NotFoundError(f"the latest checkpoint of {quoted(path)} is {quoted(found)}, which is missing")
    raise NotFoundError(
        f"there is no checkpoint at {quoted(path)}",
        hint="give its folder, or the prefix of its files, such as 'model.ckpt-100' for 'model.ckpt-100.index'",
    )


def save(prefix: Path, values: Mapping[str, Array], quantized: Mapping[str, int] | None = None) -> None:
    """Writes a checkpoint, and then names it in its folder's state file."""
    folder, model_folder = prefix.parent, prefix.parent.parent
    with bundle.writing(prefix, values, quantized or {}):
        if prefix == folders.variables_prefix(model_folder) and folders.saved_model_in(model_folder):
            if checkpoint_state.superseded_digest(model_folder):
                with files.folder_locked(model_folder):
                    _record(model_folder, prefix)
        elif not (folder / checkpoint_state.FILE_NAME).is_dir():
            _record(folder, prefix)


def _record(folder: Path, prefix: Path) -> None:
    """Keeps the earlier records too, by which `load` finds a graph and a CheckpointManager deletes old files."""
    try:
        state = checkpoint_state.read(folder)
        earlier = [(record, _resolve(folder, record.path)) for record in state.records]
    except DataLossError:
        state, earlier = CheckpointState([]), []
    kept = [
        record
        for record, path in earlier
        if os.path.abspath(path) != os.path.abspath(prefix)
        and (checkpoints.exists(path) or checkpoints.meta_path(path).exists())
    ]
    new = Record(str(prefix.relative_to(folder)), time.time() if state.last_preserved_timestamp else None)
    exported = _exported_in(folder)
    supersedes = _index_digest(exported) if exported else None
    checkpoint_state.write(folder, CheckpointState([*kept, new], state.last_preserved_timestamp), supersedes)
