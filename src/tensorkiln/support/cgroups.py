"""Reads the limits of the process's control groups, of version 1 or 2. A group is bound by all those above it."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")


def memory_limit() -> int | None:
    """Returns the most bytes that the process may use, or None if no group limits that."""
    limits: list[int] = []
    for folder in _folders("memory"):
        for name in "memory.max", "memory.limit_in_bytes":
            with suppress(ValueError):  # "max", or no such file
                limits.append(int(_read(folder / name)))
        # Version 1 also tells of the groups that a container cannot see.
        limits += map(int, re.findall(r"^hierarchical_memory_limit (\d+)", _read(folder / "memory.stat"), re.MULTILINE))
    return min(limits, default=None)


def cpu_limit() -> int | None:
    """Returns the process's CPU quota as a number of CPUs, rounded up, or None if it has none."""
    limits = []
    for folder in _folders("cpu"):
        for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            with suppress(ValueError):  # "max", or no such file
                quota, period = map(int, " ".join(_read(folder / name) for name in names).split())
                if quota > 0 and period > 0:
                    limits.append(math.ceil(quota / period))
    return min(limits, default=None)


def _folders(controller: str) -> Iterator[Path]:
    """Yields the folders of the process's group and of those above it, as far as they are mounted."""
    groups = {
        name: PurePosixPath(path)
        for names, path in re.findall(r"^\d+:([^:\n]*):(.*)", _read(_PROCESS / "cgroup"), re.MULTILINE)
        for name in names.split(",")  # version 2 has the one name ""
    }
    mounts = re.findall(
        r"^(?:\S+ ){3}(\S+) (\S+) .* - cgroup(2?) \S* (\S+)", _read(_PROCESS / "mountinfo"), re.MULTILINE
    )
    for root, mount_point, is_version_2, options in mounts:
        group = groups.get("" if is_version_2 else controller)
        if group and (is_version_2 or controller in options.split(",")) and group.is_relative_to(_unescape(root)):
            inner = group.relative_to(_unescape(root))
            if ".." not in inner.parts:  # or the process has left its namespace's groups
                yield from (Path(_unescape(mount_point), path) for path in (inner, *inner.parents))


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
