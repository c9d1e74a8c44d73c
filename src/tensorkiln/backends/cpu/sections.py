"""Cuts a long schedule into functions, since LLVM's time grows faster than a function's length."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import field

from tensorkiln.codegen.schedule import Step, nested_steps, walk
from tensorkiln.support.records import dataclass

MAX_STEPS = 500


@dataclass(eq=False)
class Section:
    """Consecutive steps, which the entry function calls as one."""

    name: str
    steps: list[Step] = field(default_factory=list)


def _length(steps: Sequence[Step]) -> int:
    return sum(1 for _ in walk(steps))


def cut(schedule: Sequence[Step]) -> list[Section]:
    """The entry function keeps only the loops and branches that are too long for a section."""
    sections: list[Section] = []
    sequences = [schedule] if _length(schedule) > MAX_STEPS else []
    for steps in sequences:
        room = 0
        for step in steps:
            length = _length([step])
            if length > MAX_STEPS:
                sequences += nested_steps(step)
                room = 0
                continue
            if length > room:
                sections.append(Section(f"section_{len(sections)}"))
                room = MAX_STEPS
            sections[-1].steps.append(step)
            room -= length
    return sections
