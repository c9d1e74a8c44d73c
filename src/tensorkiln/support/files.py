"""Reads and writes files, and reports failures as OpErrors that name the file."""

from __future__ import annotations

import errno
import fcntl
import os
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO

from tensorkiln import errors
from tensorkiln.errors import DataLossError, InvalidArgumentError, OpError

_ERRORS = {
    errno.ENOENT: errors.NotFoundError,
    errno.ENOTDIR: errors.NotFoundError,
    errno.EACCES: errors.PermissionDeniedError,
    errno.EPERM: errors.PermissionDeniedError,
    errno.EROFS: errors.PermissionDeniedError,
    errno.ENOSPC: errors.ResourceExhaustedError,
    errno.EDQUOT: errors.ResourceExhaustedError,
    errno.EFBIG: errors.ResourceExhaustedError,
}
_LFS_POINTER = b"version https://git-lfs"
_TEMPORARY = re.compile(r"\.[0-9a-f]{16}\.tmp")


def quoted(path: Path) -> str:
    return repr(str(path))


@contextmanager
def accessing(path: Path, verb: str = "read") -> Iterator[None]:
    """Turns an OSError in the block into the OpError of the same meaning."""
    if "\0" in str(path):
        raise InvalidArgumentError(f"{quoted(path)} is not a valid path")
    try:
        yield
    except OSError as error:
        kind = _ERRORS.get(error.errno or 0, errors.FailedPreconditionError)
        raise kind(f"cannot {verb} {quoted(path)}: {error.strerror or error}") from None


@contextmanager
def decoding(path: Path) -> Iterator[None]:
    """Reports malformed data that the block finds as damage to the file `path`."""
    try:
        yield
    except (DataLossError, InvalidArgumentError) as error:
        raise DataLossError(f"{quoted(path)} is damaged: {error}") from None
    except OpError as error:
        error.message = f"{quoted(path)}: {error.message}"
        raise


@contextmanager
def opened(path: Path) -> Iterator[BufferedReader]:
    """Opens a regular file for reading."""
    with accessing(path):
        if not stat.S_ISREG(path.stat().st_mode):  # Reading a pipe or a device might never end.
            raise InvalidArgumentError(f"{quoted(path)} is not a regular file")
        with open(path, "rb") as file:
            if file.peek(len(_LFS_POINTER)).startswith(_LFS_POINTER):
                message = f"{quoted(path)} is a Git LFS pointer, not the file that it stands for"
                raise DataLossError(message, hint="fetch it with `git lfs pull`")
            yield file


@contextmanager
def created_and_locked(path: Path) -> Iterator[BinaryIO]:
    """Creates a file and locks it until the block ends. An unlocked one was abandoned by its writer."""
    while True:
        with open(path, "xb") as file:
            with suppress(OSError):  # Where there are no locks, nothing counts as abandoned.
                fcntl.flock(file, fcntl.LOCK_EX)
            if path.exists():  # Else it was removed before it was locked.
                yield file
                return


def remove_abandoned(folder: Path, names: re.Pattern[str], undo: Callable[[re.Match[str]], None] | None = None) -> None:
    """Removes the files from `created_and_locked` whose writers were killed, calling `undo` before each.

    A file that cannot be removed stays.
    """
    with suppress(OSError):
        for match in filter(None, map(names.fullmatch, os.listdir(folder))):
            with suppress(OSError, OpError), ExitStack() as cleanup:
                descriptor = os.open(folder / match[0], os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
                cleanup.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
                if undo:
                    undo(match)
                (folder / match[0]).unlink()


def remove_abandoned_temporaries(folder: Path) -> None:
    remove_abandoned(folder, _TEMPORARY)


@contextmanager
def temporary_in(folder: Path) -> Iterator[BinaryIO]:
    """Creates a file with a fresh name. It is removed afterwards, unless it has been renamed."""
    path = folder / f".{os.urandom(8).hex()}.tmp"
    try:
        with created_and_locked(path) as file:
            yield file
    finally:
        path.unlink(missing_ok=True)


def sync(file: BinaryIO) -> None:
    """Waits until the file's bytes are on the disk."""
    file.flush()
    os.fsync(file.fileno())


@contextmanager
def folder_locked(folder: Path) -> Iterator[None]:
    """Locks a folder against other callers of this function, in any process, if the file system has locks."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        with suppress(OSError):  # Closing would not unlock it if a child has been forked meanwhile.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


@contextmanager
def replacing_together(paths: Sequence[Path]) -> Iterator[list[BinaryIO]]:
    """Opens new files that replace `paths`, in that order, once all of them are completely written."""
    for path in paths:
        if path.exists() and not path.is_file():
            raise InvalidArgumentError(f"cannot write {quoted(path)}, which is not a regular file")
    targets = [path.resolve() for path in paths]
    for folder in {target.parent for target in targets}:
        remove_abandoned_temporaries(folder)
    with ExitStack() as cleanup:
        new_files = [cleanup.enter_context(temporary_in(target.parent)) for target in targets]
        for file, target in zip(new_files, targets):
            with suppress(OSError):  # There may be no old file, or no permissions on this file system.
                os.fchmod(file.fileno(), target.stat().st_mode & 0o777)
        yield new_files
        for file in new_files:
            sync(file)
        for file, target in zip(new_files, targets):
            Path(file.name).replace(target)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Opens a new file that replaces `path` once it is completely written."""
    with accessing(path, "write"), replacing_together([path]) as (file,):
        yield file
