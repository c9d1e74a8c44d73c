"""A compiled computation as plain data, which the disk cache keeps."""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln.backends.checks import CheckMessage
from tensorkiln.backends.cpu.runtime.library import Linked
from tensorkiln.backends.weights import Recipe
from tensorkiln.codegen.work import StepWork
from tensorkiln.hlo import Dim, TensorType


@dataclass(frozen=True)
class Image:
    buffer_count: int  # of parameters and results
    results: list[TensorType]  # or that of its elements, for a list
    weights: list[Recipe]  # for each entry in the table of weights: prepared ones, then constants
    arena_bytes: Dim
    thread_bytes: Dim  # that each thread needs besides
    record_bytes: int
    list_headers: list[int]  # offsets in the records
    result_headers: dict[int, int]  # for each result that is a list
    checks: list[CheckMessage]
    timed: list[StepWork]  # for each timer, in an image that is built for a profile
    cost: list[tuple[Dim, float]] | None  # a call's cycles as sizes times factors, unless it has loops or lists
    code: Linked | None = None
