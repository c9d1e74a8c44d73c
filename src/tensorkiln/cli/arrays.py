"""Reads and writes the command line's inputs and outputs: literals, .npy and .npz files."""

from __future__ import annotations

import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array
from tensorkiln.errors import DataLossError, InvalidArgumentError, NotFoundError, nearest
from tensorkiln.model.literals import Literal
from tensorkiln.support import files

_MAX_NAME_LENGTH = 16_000  # A zip file allows 65,535 bytes.
# NumPy takes a string's trailing zero bytes for padding. Where there are any, this array has each string's length.
_LENGTHS = ":lengths"


def read_inputs(assignments: Iterable[str], archive: Path | None) -> dict[str, Array | Literal]:
    """Reads the values of --inputs and --input. Where both give a name, --input counts."""
    given: dict[str, Array | Literal] = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not name or not equals:
            raise InvalidArgumentError(f"--input {assignment!r} must be NAME=FILE.npy or NAME=LITERAL")
        if name in given:
            raise InvalidArgumentError(f"--input gives {name!r} twice")
        is_file = text.lower().endswith((".npy", ".npz"))
        given[name] = _read_one(Path(text).expanduser(), name) if is_file else Literal(text)
    return {**(_read_archive(archive) if archive else {}), **given}


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[BinaryIO]:
    with files.opened(path) as file:
        if not file.peek().startswith(b"PK" if kind == ".npz" else np.lib.format.MAGIC_PREFIX):
            hint = "--input takes a file from numpy.save, and --inputs one from numpy.savez"
            raise InvalidArgumentError(f"{files.quoted(path)} is not a {kind} file", hint=hint)
        try:
            yield file
        except Exception as error:  # NumPy, zipfile and zlib have many ways of saying that a file is damaged.
            pickled = "save strings with the dtype 'S' or 'U', not object" if "pickle" in str(error) else None
            raise DataLossError(f"cannot read {files.quoted(path)}: {error}", hint=pickled) from None


def _read_one(path: Path, name: str) -> Array:
    """Reads a .npy file, or an archive's array of that name, or else its only one."""
    if path.suffix.lower() != ".npz":
        with _reading(path, ".npy") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    arrays = _read_archive(path)
    if name not in arrays and len(arrays) != 1:
        raise NotFoundError(f"{files.quoted(path)} has no array {name!r}", hint=nearest(name, arrays))
    return arrays[name] if name in arrays else arrays.popitem()[1]


def _read_archive(path: Path) -> dict[str, Array]:
    with _reading(path, ".npz") as file:
        arrays: dict[str, Array] = dict(np.load(file, allow_pickle=False))
        for name in [name for name in arrays if name + _LENGTHS in arrays and arrays[name].dtype.kind == "S"]:
            arrays[name] = _with_trailing_zeros(name, arrays[name], arrays.pop(name + _LENGTHS))
        return arrays


def _with_trailing_zeros(name: str, strings: Array, lengths: Array) -> Array:
    is_whole = lengths.shape == strings.shape and lengths.dtype.kind in "iu"
    if not (is_whole and np.all((np.strings.str_len(strings) <= lengths) & (lengths <= strings.itemsize))):
        raise ValueError(f"{name + _LENGTHS!r} does not hold the lengths of the strings in {name!r}")
    padded = (bytes(string).ljust(length, b"\0") for string, length in zip(strings.flat, lengths.flat))
    return np.fromiter(padded, object, strings.size).reshape(strings.shape)


def write_outputs(path: Path, results: Mapping[str, Array]) -> None:
    for name, array in results.items():
        parts = name.replace("\\", "/").split("/")
        if ".." in parts or not parts[0] or "\0" in name or len(name) > _MAX_NAME_LENGTH:
            raise InvalidArgumentError(f"the output {name!r} cannot be saved under that name in an archive")
        if array.dtype == dtypes.STRING and name + _LENGTHS in results:
            raise InvalidArgumentError(f"the output {name + _LENGTHS!r} would be read as the lengths of {name!r}")
    # Not numpy.savez, which would take an output named "file" for its own argument.
    with files.replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in _portable(results):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def _portable(results: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
    """Gives the results in dtypes that NumPy alone can load, without unpickling."""
    for name, array in results.items():
        if array.dtype != dtypes.STRING:
            yield name, array.astype(dtypes.F32) if array.dtype == dtypes.BF16 else array
            continue
        lengths = np.fromiter(map(len, array.flat), np.int64, array.size).reshape(array.shape)
        yield name, array.astype(f"S{lengths.max(initial=1)}")
        if any(string.endswith(b"\0") for string in array.flat):
            yield name + _LENGTHS, lengths
