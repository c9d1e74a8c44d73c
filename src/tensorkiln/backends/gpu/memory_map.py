"""Where each buffer of a schedule lies on the device."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from tensorkiln.backends.lists import HEADER_BYTES
from tensorkiln.codegen import arena
from tensorkiln.codegen.schedule import Assertion, Buffer, Schedule, Space, Step, buffers_of, walk
from tensorkiln.dtypes import U8, Array
from tensorkiln.hlo import Computation, ListType, RefType
from tensorkiln.hlo.types import Type

# The blocks of memory that a call works in. Those of refs, large arguments, large results and weights follow, in turn.
ARENA, HEAP, CONSTANTS = range(3)
# Arguments and results up to this size lie in the arena, and travel with the record in one copy each way.
_PARCEL_BYTES = 32 << 10


class Record(IntEnum):
    """The s64 words through which the host and the kernels talk."""

    STATUS = 0  # 0, or the number of the gate at which the program stopped
    STEER = 1  # a loop's predicate or a branch's index, where the host decides
    HEAP_USED = 2
    HEAP_SIZE = 3
    DETAILS = 4  # and on


class Place(NamedTuple):
    block: int
    offset: int = 0  # in bytes, and aligned


class Slot(NamedTuple):
    """An argument or a result. The place of a list is that of its header."""

    type: Type
    place: Place


class CallLayout(NamedTuple):
    """Where the host puts a call's arguments and finds its results.

    The arena starts with the small arguments, the record, the lists' headers and the small results, in that order.
    """

    arguments: Sequence[Slot]
    results: Sequence[Slot]
    record: int
    sent_end: int
    received_end: int
    arena_bytes: int
    constants: Array  # the bytes of that block
    has_lists: bool


class MemoryMap:
    """Gives each buffer its place."""

    def __init__(self, request: Computation, schedule: Schedule, scratch: Mapping[Step, Sequence[Buffer]]) -> None:
        self._scratch, self._end = scratch, 0
        given = argument_types(request)
        arguments = [Buffer(type, Space.ARGUMENT, index) for index, type in enumerate(given)]
        weights = len(request.parameters) - len(given)
        apart = [_key(x) for x in (*arguments, *schedule.results) if _has_own_block(x)]
        apart += [(Space.WEIGHT, index) for index in range(weights)]
        self._places: dict[Hashable, Place] = {key: Place(block) for block, key in enumerate(apart, CONSTANTS + 1)}
        constants = self._pack(schedule.constants, weights)

        steps = list(walk(schedule.steps))
        touched = [*(buffer for step in steps for buffer in buffers_of(step)), *schedule.results]
        lists = [buffer for buffer in touched if isinstance(buffer.type, ListType)]
        self._append(arguments)
        details = max([1, *(len(step.shown) for step in steps if isinstance(step, Assertion))])
        self.record = self._take(8 * (Record.DETAILS + details))
        self._append(lists)
        sent_end = self._end
        self._append(schedule.results)
        offsets, size = arena.lay_out(schedule.steps, self._temporaries, size_of)
        self._places |= {buffer: Place(ARENA, self._end + int(offset)) for buffer, offset in offsets.items()}
        inputs, outputs = ([Slot(x.type, self[x]) for x in buffers] for buffers in (arguments, schedule.results))
        ends = self.record.offset, sent_end, self._end, self._end + int(size)
        self.layout = CallLayout(inputs, outputs, *ends, constants, bool(lists))

    def __getitem__(self, buffer: Buffer) -> Place:
        return self._places[_key(buffer)]

    def _take(self, size: int) -> Place:
        start, self._end = self._end, self._end + arena.aligned(size)
        return Place(ARENA, start)

    def _append(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            if _key(buffer) not in self._places:
                self._places[_key(buffer)] = self._take(size_of(buffer))

    def _pack(self, constants: Sequence[Array], first: int) -> Array:
        packed = bytearray()
        for index, constant in enumerate(constants, first):
            self._places[Space.WEIGHT, index] = Place(CONSTANTS, len(packed))
            packed += constant.tobytes().ljust(arena.aligned(constant.nbytes), b"\0")
        return np.frombuffer(packed, U8)

    def _temporaries(self, step: Step) -> Iterator[Buffer]:
        return (x for x in (*buffers_of(step), *self._scratch.get(step, ())) if _key(x) not in self._places)


def argument_types(request: Computation) -> list[Type]:
    """Lists the types of the parameters that are no weights."""
    weights = set(request.weights)
    return [x.type for x in request.parameters if x not in weights]


def _key(buffer: Buffer) -> Hashable:
    return buffer if buffer.space is Space.TEMPORARY else (buffer.space, buffer.index)


def size_of(buffer: Buffer) -> int:
    return HEADER_BYTES if isinstance(buffer.type, ListType) else int(buffer.nbytes)


def _has_own_block(buffer: Buffer) -> bool:
    return isinstance(buffer.type, RefType) or size_of(buffer) > _PARCEL_BYTES
