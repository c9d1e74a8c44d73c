"""Reads this process's use of memory from /proc. It imports no NumPy, so that a benchmark can time that import."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple


class MemoryUsage(NamedTuple):
    peak_bytes: int
    resident_bytes: int


def memory_usage() -> MemoryUsage:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return MemoryUsage(*(int(status[field].split()[0]) << 10 for field in ("VmHWM", "VmRSS")))
