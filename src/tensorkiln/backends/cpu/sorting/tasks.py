"""Phases whose tasks are the parts of rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorkiln.backends.cpu.kernel import Phase
from tensorkiln.kernels import loops as k

# Given the kernel's pointers, a row and which part of it.
Task = Callable[[Sequence[k.Pointer], k.Number, k.Operand], None]


def phase(task: Task, rows: int, parts: int, cycles: float) -> Phase:
    def emit(pointers: Sequence[k.Pointer], begin: k.Operand, end: k.Operand) -> None:
        for number in k.loop(begin, end):
            task(pointers, number // parts, number % parts if parts > 1 else 0)

    return Phase(rows * parts, cycles, emit)


def share(length: int, parts: int, part: k.Operand) -> tuple[k.Operand, k.Operand]:
    """Where one of a row's nearly equal parts begins and ends."""
    return part * length // parts, (part + 1) * length // parts
