"""Gives every value a buffer, and so turns a fused computation into a schedule.

A value is computed straight into the place where it must end (a result, a loop's state, a ref) when nothing that
is still needed lies there. Otherwise it takes over an operand that dies, or a new buffer, and is copied later.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from tensorkiln.codegen.aliasing import is_update, overwritable_operands, running_order
from tensorkiln.codegen.schedule import Assertion, Branch, Buffer, Copy, Definition, Launch, Loop, Schedule, Space, Step
from tensorkiln.hlo import Computation, Instruction, RefType, Value
from tensorkiln.hlo.host_calls import HostCall
from tensorkiln.hlo.ir import Constant, Effect, Get, Load, Parameter, Reshape, Token
from tensorkiln.hlo.routines import Routine
from tensorkiln.hlo.specialization import is_late_type
from tensorkiln.hlo.structure import Box, Check, ControlFlow, NewRef, SetSizes, Store, Unbox, While
from tensorkiln.hlo.types import TupleType, Type


def plan(entry: Computation) -> Schedule:
    counts: Counter[Space] = Counter()

    def numbered(type: Type, space: Space) -> Buffer:
        counts[space] += 1
        return Buffer(type.content if isinstance(type, RefType) else type, space, counts[space] - 1)

    weights = set(entry.weights)
    given = [numbered(x.type, Space.WEIGHT if x in weights else Space.ARGUMENT) for x in entry.parameters]
    schedule = Schedule()
    for x in entry.results:
        schedule.results.append(buffer if (buffer := Buffer(x.type)).grows else numbered(x.type, Space.RESULT))
    constants: dict[Value, Buffer] = {}
    for constant in dict.fromkeys(_constants(entry)):
        constants[constant] = numbered(constant.type, Space.WEIGHT)
        schedule.constants.append(constant.value)
    schedule.steps = _Planner(entry, given, constants, schedule.results).run()
    return schedule


def _constants(computation: Computation) -> list[Constant]:
    found = [x for x in computation.instructions if isinstance(x, Constant)]
    controls = [x for x in computation.instructions if isinstance(x, ControlFlow)]
    return found + [constant for x in controls for region in x.computations for constant in _constants(region)]


def _stores_to(it: Instruction, ref: Value) -> bool:
    if isinstance(it, Store):
        return it.operands[1] is ref
    return isinstance(it, ControlFlow) and any(
        _stores_to(user, parameter)
        for region in it.computations
        for parameter, argument in zip(region.parameters, it.arguments)
        if argument is ref
        for user in region.users[parameter]
    )


class _Planner:
    """Plans one computation, whose results go to `destinations`. It may overwrite those, and `spare`."""

    def __init__(
        self,
        computation: Computation,
        given: Sequence[Buffer],
        constants: dict[Value, Buffer],
        destinations: Sequence[Buffer],
        spare: Collection[Buffer] = (),
    ) -> None:
        self.computation, self.constants, self.destinations = computation, constants, destinations
        self.steps: list[Step] = []
        self.writable = {*destinations, *spare}
        holder = dict(zip(given, computation.parameters))
        successors = [(x, holder[buffer]) for x, buffer in zip(computation.results, destinations) if buffer in holder]
        self.order = running_order(computation, successors)
        self.last_use: dict[Value, float] = {x: time for time, x in enumerate(self.order)}
        for time, x in enumerate(self.order):
            self.last_use.update(dict.fromkeys(x.operands, time))
        self.last_use.update(dict.fromkeys(computation.results, math.inf))

        self.now = 0
        self.buffer: dict[Value, Buffer] = {}
        self.tuples: dict[Value, Sequence[Buffer | None]] = {}
        self.occupants: defaultdict[Buffer, list[Value]] = defaultdict(list)
        for x, buffer in zip(computation.parameters, given):
            self.place(x, buffer)
        self.preferences, self.earliest_write = self.find_preferences(), self.find_earliest_writes()

    def find_preferences(self) -> dict[Value, Buffer | Instruction]:
        """Where each value had best be computed: a destination, or the ref of a store."""
        preferences: dict[Value, Buffer | Instruction] = dict(zip(self.computation.results, self.destinations))
        for x in reversed(self.order):
            if isinstance(x, Store):
                preferences[x.operands[2]] = x
            elif x in preferences:
                if isinstance(x, Reshape) or is_update(x):
                    preferences.setdefault(x.operands[0], preferences[x])
                elif isinstance(x, Get) and isinstance(x.operands[0], While) and isinstance(preferences[x], Buffer):
                    preferences.setdefault(x.operands[0].operands[x.index], preferences[x])
        # That a late size fits a fixed one is checked only after the value has been computed.
        return {
            x: to for x, to in preferences.items() if not is_late_type(x.type) or (isinstance(to, Buffer) and to.grows)
        }

    def preferred_buffer(self, x: Value) -> Buffer | None:
        preferred = self.preferences.get(x)
        if not isinstance(preferred, Instruction):
            return preferred
        ref = preferred.operands[1]
        return self.buffer[ref] if self.earliest_write[preferred] < self.now and ref in self.buffer else None

    def find_earliest_writes(self) -> dict[Instruction, int]:
        """For each store, the time after which its ref may change early: nothing can fail or look from then on."""
        earliest: dict[Instruction, int] = {}
        barrier = -1
        touched: dict[Value, int] = {}
        for time, x in enumerate(self.order):
            if isinstance(x, Store):
                earliest[x] = max(barrier, touched.get(x.operands[1], -1))
            if isinstance(x, Store | Load):
                touched[x.operands[1]] = time
            elif isinstance(x, Effect | Routine) or is_late_type(x.type):  # The last two may run out of memory.
                barrier = time
        return earliest

    def place(self, x: Value, buffer: Buffer) -> None:
        self.buffer[x] = buffer
        if not isinstance(x.type, RefType):
            self.occupants[buffer].append(x)

    def live_in(self, buffer: Buffer) -> list[Value]:
        """The values in `buffer` that this instruction or a later one needs."""
        self.occupants[buffer] = [x for x in self.occupants[buffer] if self.last_use[x] >= self.now]
        return self.occupants[buffer]

    def is_free(self, buffer: Buffer, it: Instruction, but: Collection[int] = ()) -> bool:
        """Whether nothing in `buffer` is needed after `it`, nor by `it` except as the operands `but`."""
        if any(self.last_use[x] > self.now for x in self.live_in(buffer)):
            return False
        return all(i in but for i, x in enumerate(it.operands) if self.buffer.get(x) is buffer)

    def new(self, type: Type) -> Buffer:
        buffer = Buffer(type)
        self.writable.add(buffer)
        return buffer

    def vacate(self, ref: Buffer, keep_for_now: bool) -> None:
        """Moves loaded values that are still needed out of a ref that is about to change."""
        if needed := [x for x in self.live_in(ref) if keep_for_now or self.last_use[x] > self.now]:
            copy = self.new(ref.type)
            self.steps.append(Copy(ref, copy))
            self.occupants[ref] = []
            for x in needed:
                self.place(x, copy)

    def copy(self, it: Instruction, index: int, destination: Buffer) -> None:
        source = self.buffer[it.operands[index]]
        if source is not destination:
            is_spare = source in self.writable and self.is_free(source, it, [index])
            self.steps.append(Copy(source, destination, is_spare, it.origin))

    def take_over(
        self, it: Instruction, index: int, preferred: Buffer | None, taken: Collection[Buffer | None] = ()
    ) -> Buffer:
        """A buffer that holds the operand, and that `it` may change."""
        source = self.buffer[it.operands[index]]
        for buffer in (source if source is preferred or source in self.writable else None, preferred):
            if buffer and buffer not in taken and self.is_free(buffer, it, [index]):
                break
        else:
            buffer = self.new(it.operands[index].type)
        self.copy(it, index, buffer)
        return buffer

    def output(self, it: Instruction, x: Value, taken: Collection[Buffer | None] = ()) -> Buffer:
        """A buffer for the result `x` of `it`."""
        shared = overwritable_operands(it, x)
        dying = [self.buffer[it.operands[i]] for i in sorted(shared)]
        for buffer in (
            self.preferred_buffer(x),
            *(b for b in dying if b in self.writable and b not in self.destinations),
        ):
            if buffer and buffer not in taken and self.is_free(buffer, it, shared):
                return buffer
        return self.new(x.type)

    def results_of(self, it: Instruction) -> list[Value]:
        """A value for each result, which is the `get` in use where there is one."""
        if not isinstance(it.type, TupleType):
            return [it]
        used = {get.index: get for get in self.computation.users[it] if isinstance(get, Get)}
        return [used.get(i, unused) for i, unused in enumerate(it.unpack())]

    def run(self) -> list[Step]:
        for time, it in enumerate(self.order):
            self.now = time
            match it:
                case Parameter() | Token():
                    pass
                case Constant():
                    self.place(it, self.constants[it])
                case Reshape() | Load():
                    self.place(it, self.buffer[it.operands[-1]])
                case Get():
                    if buffer := self.tuples[it.operands[0]][it.index]:
                        self.place(it, buffer)
                case Check():
                    holds, *shown = (self.buffer[x] for x in it.operands[1:])
                    self.steps.append(Assertion(it, holds, shown))
                case SetSizes():
                    self.steps.append(Definition(it.numbers, [self.buffer[x] for x in it.operands[1:]]))
                case Box() | Unbox():
                    self.convert(it)
                case HostCall():
                    outputs = [self.new(type) for type in it.result_types[1:]]
                    self.steps.append(Launch(it, [self.buffer[x] for x in it.operands[1:]], outputs))
                    self.tuples[it] = (None, *outputs)
                case NewRef():
                    ref = Buffer(it.operands[1].type)
                    self.tuples[it] = (None, ref)
                    self.copy(it, 1, ref)
                case Store():
                    ref = self.buffer[it.operands[1]]
                    if self.buffer[it.operands[2]] is not ref:
                        self.vacate(ref, keep_for_now=False)
                        self.copy(it, 2, ref)
                case ControlFlow():
                    self.control_flow(it)
                case _:
                    self.launch(it)
        self.move_results()
        return self.steps

    def convert(self, it: Box | Unbox) -> None:
        preferred = self.preferred_buffer(it)
        self.place(it, preferred if preferred and self.is_free(preferred, it) else self.new(it.type))
        self.copy(it, 0, self.buffer[it])

    def launch(self, it: Instruction) -> None:
        tokens = int(isinstance(it, Effect))
        inputs = [self.buffer[x] for x in it.operands[tokens:]]
        outputs: list[Buffer] = []
        if is_update(it):
            outputs.append(self.take_over(it, 0, self.preferred_buffer(it)))
            inputs[0] = outputs[0]
        else:
            for x in self.results_of(it)[tokens:]:
                outputs.append(self.output(it, x, outputs))
        self.steps.append(Launch(it, inputs, outputs))
        if isinstance(it.type, TupleType):
            self.tuples[it] = [*[None] * tokens, *outputs]
        else:
            self.place(it, outputs[0])

    def control_flow(self, it: ControlFlow) -> None:
        for x in it.operands:
            if isinstance(x.type, RefType) and _stores_to(it, x):
                self.vacate(self.buffer[x], keep_for_now=True)
        results = self.results_of(it)[1:]
        # A ref is not for the taking here, because the regions have effects of their own.
        preferences = [preferred if isinstance(preferred := self.preferences.get(x), Buffer) else None for x in results]
        outputs = self.loop(it, preferences) if isinstance(it, While) else self.branch(it, results, preferences)
        self.tuples[it] = (None, *outputs)

    def loop(self, it: While, preferences: Sequence[Buffer | None]) -> list[Buffer]:
        state: list[Buffer] = []
        for index, preferred in enumerate(preferences, 1):
            state.append(self.take_over(it, index, preferred, state))
        given = [*state, *(self.buffer[x] for x in it.operands[1 + len(state) :])]
        holds = Buffer(it.condition.results[0].type)
        test = _Planner(it.condition, given, self.constants, [holds]).run()
        carried = [(buffer, x.type) for buffer, x in zip(state, it.arguments)]
        carried += [(self.buffer[x], x.content) for x in it.arguments if isinstance(x.type, RefType)]
        self.steps.append(Loop(test, holds, _Planner(it.body, given, self.constants, state).run(), carried))
        return state

    def branch(self, it: ControlFlow, results: Sequence[Value], preferences: Sequence[Buffer | None]) -> list[Buffer]:
        given = [self.buffer[x] for x in it.arguments]
        spare = [b for i, b in enumerate(given, 2) if b in self.writable and self.is_free(b, it, [i])]
        outputs: list[Buffer] = []
        for x, preferred in zip(results, preferences):
            choices = [preferred] if preferred and (preferred in spare or self.is_free(preferred, it)) else []
            choices += [b for b in spare if b.type == x.type and (b not in self.destinations or b is preferred)]
            outputs.append(next((b for b in choices if b not in outputs), None) or self.new(x.type))
        branches = [_Planner(branch, given, self.constants, outputs, spare).run() for branch in it.computations]
        self.steps.append(Branch(self.buffer[it.operands[1]], branches))
        return outputs

    def move_results(self) -> None:
        """Copies as if all at once: no destination is written while it still holds a source."""
        sources = dict(zip(self.destinations, (self.buffer[x] for x in self.computation.results)))
        readers = Counter(sources.values())
        pending = {destination: source for destination, source in sources.items() if source is not destination}
        while pending:
            ready = [destination for destination in pending if not readers[destination]]
            if not ready:  # The copies form a cycle, which a spare buffer breaks.
                blocked = next(iter(pending))
                saved = self.new(blocked.type)
                self.steps.append(Copy(blocked, saved, may_spoil_source=True))
                readers[saved], readers[blocked] = readers[blocked], 0
                pending |= {destination: saved for destination, source in pending.items() if source is blocked}
            for destination in ready:
                source = pending.pop(destination)
                readers[source] -= 1
                self.steps.append(Copy(source, destination, source in self.writable and not readers[source]))
