"""Puts the three files in place together."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from tensorkiln.formats import files


def write_together(folder: Path, contents: Mapping[str, Sequence[bytes | memoryview]]) -> None:
    """No old file is replaced until every new one is whole and on the disk."""
    with files.accessing(folder, "write"):
        folder.mkdir(parents=True, exist_ok=True)
    with files.accessing(folder, "write"), files.taking_turns(folder), ExitStack() as replacements:
        for name, pieces in contents.items():
            file = replacements.enter_context(files.replacing(folder / name))
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
