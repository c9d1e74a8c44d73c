"""A compiled program as plain data, which the disk cache keeps."""

from __future__ import annotations

import marshal
from dataclasses import dataclass
from typing import Any, Self

from tensorkiln.backends.cpu.runtime.library import Linked
from tensorkiln.backends.weights import Recipe


@dataclass(frozen=True)
class Image:
    buffer_count: int  # of parameters and results
    results: list[tuple[str, tuple[int, ...]]]  # the dtype and shape of each, or of its elements if it is a list
    weights: list[Recipe]  # for each entry in the table of weights: prepared ones, then constants
    arena_bytes: int
    thread_bytes: int  # that each thread needs besides
    record_bytes: int
    list_headers: list[int]  # offsets in the records
    result_headers: dict[int, int]  # for each result that is a list
    checks: list[tuple[str, tuple[str, ...], tuple[str, ...] | None, list[str]]]  # error, message, origin, dtypes
    timed: list[tuple[Any, ...]]  # the Work of each timer, in an image that is built for a profile
    is_brief: bool  # a call is sure to end within microseconds
    code: Linked | None = None

    def to_bytes(self) -> bytes:
        return marshal.dumps(vars(self))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return cls(**marshal.loads(data))
