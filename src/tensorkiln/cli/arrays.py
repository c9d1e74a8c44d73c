"""The command line's inputs and outputs: literals, .npy and .npz files."""

from __future__ import annotations

import ast
import json
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array
from tensorkiln.errors import DataLossError, InvalidArgumentError
from tensorkiln.formats import files

_MAX_NAME_LENGTH = 16_000  # A zip file allows 65,535 bytes.


def read_inputs(assignments: Iterable[str], archive: Path | None) -> dict[str, Any]:
    """What --input gives, over what --inputs does."""
    given: dict[str, Any] = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not name or not equals:
            raise InvalidArgumentError(f"--input {assignment!r} must be NAME=FILE.npy or NAME=LITERAL")
        if name in given:
            raise InvalidArgumentError(f"--input gives {name!r} twice")
        is_file = text.lower().endswith((".npy", ".npz"))
        given[name] = _read(Path(text).expanduser(), ".npy") if is_file else _literal(text)
    return (_read(archive, ".npz") if archive else {}) | given


def _literal(text: str) -> Any:
    """JSON or Python. Any other text stands for itself."""
    for parse in (json.loads, ast.literal_eval, float):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text)
    return text


def _read(path: Path, kind: str) -> Any:
    with files.opened(path) as file:
        if not file.peek().startswith(b"PK" if kind == ".npz" else np.lib.format.MAGIC_PREFIX):
            hint = "--input takes a file from numpy.save, and --inputs one from numpy.savez"
            raise InvalidArgumentError(f"{files.quoted(path)} is not a {kind} file", hint=hint)
        try:
            loaded = np.load(file, allow_pickle=False)
            return dict(loaded) if kind == ".npz" else loaded
        except Exception as error:  # NumPy, zipfile and zlib have many ways of saying that a file is damaged.
            pickled = "save strings with the dtype 'S' or 'U', not object" if "pickle" in str(error) else None
            raise DataLossError(f"cannot read {files.quoted(path)}: {error}", hint=pickled) from None


def write_outputs(path: Path, results: Mapping[str, Array]) -> None:
    for name in results:
        parts = name.replace("\\", "/").split("/")
        if ".." in parts or not parts[0] or "\0" in name or len(name) > _MAX_NAME_LENGTH:
            raise InvalidArgumentError(f"the output {name!r} cannot be saved under that name in an archive")
    # Not numpy.savez, which would take an output named "file" for its own argument.
    with files.replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in results.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, _portable(array), allow_pickle=False)


def _portable(array: Array) -> Array:
    """`array` with a dtype that NumPy alone can load, without unpickling."""
    if array.dtype == dtypes.STRING:
        return array.astype(bytes)
    return array.astype(dtypes.F32) if array.dtype == dtypes.BF16 else array
