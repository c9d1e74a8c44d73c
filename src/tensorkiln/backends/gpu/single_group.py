"""Runs many small phases, with the loops, branches and checks around them, in one kernel of one group.

Every thread has the same `state`, and works only while that is 0. So all come to every barrier, even in a branch that
is not taken. A kernel that stops at gate n gets the state -n, and leaves n in the record. Launched again, it starts
with the state n, passes over everything up to that gate, and goes on from there if the gate was only a pause.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum, auto

from tensorkiln.backends.gpu.actions import Action, Choice, Item, Repeat, actions_in
from tensorkiln.backends.gpu.kernels.phases import (
    GROUP_SIZE,
    SMALL_OPERATIONS,
    Gate,
    Pause,
    Stop,
    Tasks,
    Threads,
    index_of,
)
from tensorkiln.backends.gpu.memory_map import Place, Record
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.loops import groups
from tensorkiln.dtypes import I32, I64, U32
from tensorkiln.hlo.sizes import power_of_two

_WARP = 32
_MAX_COUNT_FOR_ONE_THREAD = 4
_PHASE_OPERATIONS = 50  # what its barrier and its first load take
_OPERATIONS_BETWEEN_POLLS = 4_000_000  # some milliseconds
_SKIPPING = -(1 << 30)


def is_small(action: Action) -> bool:
    phase = action.phase
    return isinstance(phase, Gate) or (isinstance(phase, Tasks) and phase.serial_operations <= SMALL_OPERATIONS)


def thread_count(items: Sequence[Item]) -> int:
    most = max((x.phase.count for x in actions_in(items) if isinstance(x.phase, Tasks)), default=1)
    return 1 if most <= _MAX_COUNT_FOR_ONE_THREAD else min(max(power_of_two(most), _WARP), GROUP_SIZE)


class _Access(Enum):
    """How threads have used memory since the last barrier. Only the same kind of use may follow without one."""

    NONE = auto()
    FIRST_THREAD = auto()
    ALL_READ = auto()
    ALL_WRITE = auto()


class SingleGroup:
    """Emits one such kernel, and adds the reasons of its gates to the program's `stops`."""

    def __init__(self, threads: int, pointer: Callable[[Place], k.Pointer], record: Place, stops: list[Stop]) -> None:
        self._pointer, self._record, self._stops = pointer, pointer(record).cast(I64), stops
        self._threads = Threads(index_of(groups.thread_number(), threads), threads)
        self._state = k.Variable(k.convert(self._record[Record.STATUS], I32))
        self._until_poll = k.Variable(k.constant(_OPERATIONS_BETWEEN_POLLS, I32))
        self._access = _Access.NONE

    def emit(self, items: Sequence[Item]) -> None:
        first_stop = len(self._stops)
        self._items(items)
        if len(self._stops) > first_stop:  # then a barrier lies between here and every thread's reading the status
            for _ in self._threads.each(1):
                self._record[Record.STATUS] = k.convert(k.maximum(self._state.value, -self._state.value), I64)

    def _use(self, access: _Access) -> None:
        if self._access is not _Access.NONE and (access is not self._access or access is _Access.ALL_WRITE):
            self._barrier()
        self._access = access

    def _barrier(self) -> None:
        if self._threads.total > 1:
            groups.barrier()
        self._access = _Access.NONE

    def _items(self, items: Sequence[Item]) -> None:
        for item in items:
            match item:
                case Repeat():
                    self._repeat(item)
                case Choice():
                    self._choose(item)
                case Action(phase=Gate() as gate):
                    self._gate(gate, self._pointers(item))
                case Action(phase=Tasks() as tasks):
                    self._use(_Access.FIRST_THREAD if tasks.count == 1 and not tasks.is_growing else _Access.ALL_WRITE)
                    with k.when(self._state.value.eq(0)):
                        tasks.emit(self._pointers(item), self._threads)

    def _pointers(self, action: Action) -> list[k.Pointer]:
        return [self._pointer(place).cast(dtype) for place, dtype in zip(action.places, action.dtypes)]

    def _new_stop(self, reason: Stop) -> int:
        self._stops.append(reason)
        if isinstance(reason, Pause):
            self._state.value = k.select(self._state.value.eq(len(self._stops)), 0, self._state.value)
        return len(self._stops)

    def _gate(self, gate: Gate, pointers: Sequence[k.Pointer]) -> None:
        if self._access is not _Access.ALL_READ:
            self._barrier()
        self._access, number = _Access.ALL_READ, self._new_stop(gate.reason)
        with k.when(self._state.value.eq(0) & ~gate.holds(pointers)):
            self._state.value = -number
            for _ in self._threads.each(1):
                for at, detail in enumerate(gate.details(pointers), Record.DETAILS):
                    (self._record + at).cast(detail.dtype)[0] = detail

    def _repeat(self, loop: Repeat) -> None:
        phases = [x.phase for x in actions_in([loop])]
        cost = sum(_PHASE_OPERATIONS + (x.serial_operations if isinstance(x, Tasks) else 0) for x in phases)
        self._barrier()
        with k.forever():
            number = self._new_stop(Pause.POLL)
            self._items(loop.test)
            self._use(_Access.ALL_READ)
            state, first = self._state.value, len(self._stops) + 1
            resumes_in_body = (state >= first) & (state < first + _stop_count(loop.body))
            goes_on = k.select(state.eq(0), self._pointer(loop.holds)[0].ne(0), resumes_in_body)
            self._barrier()
            k.leave_if(~goes_on)
            self._items(loop.body)
            self._until_poll.value = self._until_poll.value - (cost + _PHASE_OPERATIONS)
            self._state.value = k.select(
                self._state.value.eq(0) & (self._until_poll.value < 0), -number, self._state.value
            )
            self._barrier()

    def _choose(self, choice: Choice) -> None:
        self._use(_Access.ALL_READ)
        count = len(choice.branches)
        index = k.minimum(self._pointer(choice.index).cast(U32)[0], count - 1)
        chosen = k.select(self._state.value.eq(0), index, count)  # none, if the kernel resumes inside one
        for number, branch in enumerate(choice.branches):
            skips = self._state.value.eq(0) & chosen.ne(number)
            self._state.value = k.select(skips, _SKIPPING, self._state.value)
            self._items(branch)
            self._state.value = k.select(skips, 0, self._state.value)


def _stop_count(items: Sequence[Item]) -> int:
    def count(item: Item) -> int:
        if isinstance(item, Action):
            return isinstance(item.phase, Gate)
        return (
            1 + _stop_count([*item.test, *item.body])
            if isinstance(item, Repeat)
            else sum(map(_stop_count, item.branches))
        )

    return sum(map(count, items))
