"""Looks at the folders of a model's versions."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from tensorkiln.serving.config import ModelConfig, missing_base_path
from tensorkiln.support import files


def list_versions(name: str, config: ModelConfig) -> dict[int, Path]:
    """Lists the versions on disk, the newest first."""
    base, found = config.base_path, {}
    with files.accessing(base):
        if base.is_dir():
            entries = sorted(x for x in base.iterdir() if x.name.isascii() and x.name.isdecimal() and x.is_dir())
            found = {number: x for x in entries if (number := int(x.name)) < 1 << 63}
        elif not config.may_be_unversioned:
            raise missing_base_path(name, config)
    if config.may_be_unversioned and not found:
        return {1: base}
    return dict(sorted(found.items(), reverse=True))


def stamp(path: Path) -> int:
    """Returns a number that changes whenever a file under `path` does."""
    seen = []
    for file in [str(path), *(os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)]:
        with suppress(OSError):
            status = os.stat(file)
            seen.append((file, status.st_size, status.st_ctime_ns))
    return hash(frozenset(seen))
