"""Decides where each temporary lies: on the stack, in the arena, or in memory that grows."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import TypeAlias

from tensorkiln.backends.cpu.launches import KernelCall
from tensorkiln.backends.cpu.sections import Section
from tensorkiln.backends.lists import HEADER_BYTES
from tensorkiln.codegen import arena
from tensorkiln.codegen.schedule import Assertion, Buffer, Definition, Launch, Schedule, Space, Step, buffers_of, walk
from tensorkiln.hlo import Dim, ListType
from tensorkiln.hlo.sizes import hint, is_fixed, is_late, power_of_two

_REGISTER_BYTES = 128
_MAX_IN_REGISTERS = 500
_MAX_FRAME_BYTES = 24 << 10  # of the temporaries on the stack
_SIZE_CLASS_BITS = 4

# A launch stands for its scratch memory.
Item: TypeAlias = Buffer | Launch


class MemoryPlan:
    """The records hold a failed check's scalars, then the late symbols' values, then the headers of what grows."""

    def __init__(
        self,
        schedule: Schedule,
        calls: Mapping[Step, KernelCall],
        inlined: Collection[Step],
        section_of: Mapping[Step, Section],
    ) -> None:
        self._calls, steps = calls, list(walk(schedule.steps))
        passed = {buffer for step in calls if step not in inlined for buffer in buffers_of(step)}
        self.on_stack = _choose_on_stack(steps, passed, section_of)
        self.late_offset = 8 * max((len(step.shown) for step in steps if isinstance(step, Assertion)), default=0)
        self.late_count = max((max(x.numbers) + 1 for x in steps if isinstance(x, Definition)), default=0)
        self.record_bytes = self.late_offset + 8 * self.late_count
        self.all_headers: list[int] = []
        lists = (buffer for step in steps for buffer in buffers_of(step) if isinstance(buffer.type, ListType))
        lasting = dict.fromkeys([*lists, *(buffer for buffer in schedule.results if buffer.grows)])
        self.headers: dict[Item, int] = {buffer: self.new_header() for buffer in lasting}
        late = [x for step in steps for x in self._items(step) if is_late(self._size_of(x))]
        self._share_headers(schedule.steps, late)
        self.offsets, self.arena_bytes = arena.lay_out(schedule.steps, self._items, self._size_of)

    def new_header(self) -> int:
        self.all_headers.append(self.record_bytes)
        self.record_bytes += HEADER_BYTES
        return self.all_headers[-1]

    def _share_headers(self, steps: Sequence[Step], items: Sequence[Item]) -> None:
        """Items of a like size that never live together get one header, whose memory grows to fit them all."""
        classes: defaultdict[int, set[Item]] = defaultdict(set)
        for x in items:
            classes[hint(self._size_of(x)).bit_length() // _SIZE_CLASS_BITS].add(x)
        for members in classes.values():
            places, _ = arena.lay_out(steps, partial(self._among, members), lambda _: 1)
            headers = {place: self.new_header() for place in dict.fromkeys(places.values())}
            self.headers |= {x: headers[place] for x, place in places.items()}

    def _among(self, members: Collection[Item], step: Step) -> list[Item]:
        return [x for x in self._items(step) if x in members]

    def _items(self, step: Step) -> Iterator[Item]:
        """Yields those that have no place yet."""
        for buffer in buffers_of(step):
            if buffer.space is Space.TEMPORARY and buffer not in self.on_stack and buffer not in self.headers:
                yield buffer
        if isinstance(step, Launch) and step in self._calls and self._size_of(step) and step not in self.headers:
            yield step

    def _size_of(self, item: Item) -> Dim:
        return self._calls[item].scratch_bytes if isinstance(item, Launch) else item.nbytes


def _choose_on_stack(
    steps: Sequence[Step], passed: Collection[Buffer], section_of: Mapping[Step, Section]
) -> dict[Buffer, Section | None]:
    """Finds the small temporaries that only one function sees, each with that function's section."""
    homes: defaultdict[Buffer, set[Section | None]] = defaultdict(set)
    for step in steps:
        for buffer in buffers_of(step):
            if buffer.space is Space.TEMPORARY and buffer not in passed and not buffer.grows:
                homes[buffer].add(section_of.get(step))
    small = [x for x in homes if len(homes[x]) == 1 and is_fixed(x.nbytes) and x.nbytes <= _REGISTER_BYTES]
    ends = itertools.accumulate(power_of_two(int(buffer.nbytes)) for buffer in small[:_MAX_IN_REGISTERS])
    return {buffer: homes[buffer].pop() for buffer, end in zip(small, ends) if end <= _MAX_FRAME_BYTES}
