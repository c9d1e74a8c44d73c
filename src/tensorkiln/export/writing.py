"""Puts the three files in place together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from tensorkiln.support import files


def write_together(folder: Path, contents: Mapping[str, Sequence[bytes | memoryview]]) -> None:
    """No old file is replaced until every new one is whole and on the disk. Then they are, in the order given."""
    with files.accessing(folder, "write"):
        folder.mkdir(parents=True, exist_ok=True)
        with files.folder_locked(folder), files.replacing_together([folder / name for name in contents]) as new_files:
            for file, pieces in zip(new_files, contents.values()):
                file.writelines(pieces)
