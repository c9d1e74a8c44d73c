"""Where each buffer of a schedule lies on the device."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from tensorkiln.codegen import arena
from tensorkiln.codegen.schedule import Buffer, Check, Schedule, Space, Step, buffers_of, walk
from tensorkiln.dtypes import U8, Array
from tensorkiln.hlo import Computation, ListType, RefType, TensorType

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


class ListHeader(IntEnum):
    START = 0  # in bytes, in the heap
    LENGTH = 1
    CAPACITY = 2  # in bytes


class Place(NamedTuple):
    block: int
    offset: int = 0  # in bytes, and aligned


class Port(NamedTuple):
    """An argument or a result. The place of a list is that of its header."""

    type: TensorType | ListType | RefType
    place: Place


class Ports(NamedTuple):
    """What the host must know. The arena starts: small arguments, the record, lists' headers, small results."""

    arguments: Sequence[Port]
    results: Sequence[Port]
    record: int
    sent_end: int
    received_end: int
    arena_bytes: int
    constants: Array  # the bytes of that block
    has_lists: bool


class Layout:
    def __init__(self, request: Computation, schedule: Schedule, scratch: Mapping[Step, Sequence[Buffer]]) -> None:
        self._scratch, self._end = scratch, 0
        given = [x.type for x in request.parameters if not x.attrs.get("weight")]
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
        details = max([1, *(len(step.shown) for step in steps if isinstance(step, Check))])
        self.record = self._take(8 * (Record.DETAILS + details))
        self._append(lists)
        sent_end = self._end
        self._append(schedule.results)
        offsets, size = arena.lay_out(schedule.steps, self._temporaries, _size_of)
        self._places |= {buffer: Place(ARENA, self._end + offset) for buffer, offset in offsets.items()}
        inputs, outputs = ([Port(x.type, self[x]) for x in buffers] for buffers in (arguments, schedule.results))
        ends = self.record.offset, sent_end, self._end, self._end + size
        self.ports = Ports(inputs, outputs, *ends, constants, bool(lists))

    def __getitem__(self, buffer: Buffer) -> Place:
        return self._places[_key(buffer)]

    def _take(self, size: int) -> Place:
        start, self._end = self._end, self._end + arena.aligned(size)
        return Place(ARENA, start)

    def _append(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            if _key(buffer) not in self._places:
                self._places[_key(buffer)] = self._take(_size_of(buffer))

    def _pack(self, constants: Sequence[Array], first: int) -> Array:
        packed = bytearray()
        for index, constant in enumerate(constants, first):
            self._places[Space.WEIGHT, index] = Place(CONSTANTS, len(packed))
            packed += constant.tobytes().ljust(arena.aligned(constant.nbytes), b"\0")
        return np.frombuffer(packed, U8)

    def _temporaries(self, step: Step) -> Iterator[Buffer]:
        return (x for x in (*buffers_of(step), *self._scratch.get(step, ())) if _key(x) not in self._places)


def _key(buffer: Buffer) -> Hashable:
    return buffer if buffer.space is Space.TEMPORARY else (buffer.space, buffer.index)


def _size_of(buffer: Buffer) -> int:
    return 8 * len(ListHeader) if isinstance(buffer.type, ListType) else buffer.type.nbytes


def _has_own_block(port: Buffer) -> bool:
    return isinstance(port.type, RefType) or _size_of(port) > _PARCEL_BYTES
