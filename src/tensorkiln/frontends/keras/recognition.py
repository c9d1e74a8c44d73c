"""Tells Keras's files from others, without importing the rest of the front end."""

from __future__ import annotations

import re
from pathlib import Path

from tensorkiln.formats.foreign import HEAD_BYTES
from tensorkiln.support import files

HDF5_SUFFIXES = (".h5", ".hdf5")

_HEAD = re.compile(
    rb"\x89HDF\r\n|PK\x03\x04.{26}(metadata|config)\.json"
    rb'|(\xef\xbb\xbf)?\s*"?\{(\s|\\n)*\\?"(backend|class_name|config|keras_version|module)\\?"',
    re.DOTALL,
)


def is_unpacked(config: Path) -> bool:
    """Tells whether a file is the architecture in a folder that holds the members of a .keras file."""
    return config.name == "config.json" and config.is_file() and config.with_name("metadata.json").is_file()


def keras_file(path: Path) -> Path | None:
    """Returns the Keras file that `path` means, or None if it means something else."""
    with files.accessing(path):
        if path.is_dir():
            return path / "config.json" if is_unpacked(path / "config.json") else None
        if path.suffix.lower() in (".keras", *HDF5_SUFFIXES) and not path.with_name(f"{path.name}.index").exists():
            return path
        if not path.is_file():
            return None
    with files.opened(path) as file:
        return path if _HEAD.match(file.read(HEAD_BYTES)) else None
