"""Gives every value a buffer, and so turns a fused computation into a schedule.

A value is computed straight into the place where it must end (a result, a loop's state, a ref) when nothing that
is still needed lies there. Otherwise it takes over an operand that dies, or a new buffer, and is copied later.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from tensorkiln.codegen.aliasing import is_update, overwritable_operands, running_order
from tensorkiln.codegen.schedule import Branch, Buffer, Check, Copy, Launch, Loop, Schedule, Space, Step
from tensorkiln.hlo import Computation, Instruction, ListType, Opcode, RefType, Value
from tensorkiln.hlo.opcodes import CONTROL_FLOW, EFFECTS
from tensorkiln.hlo.passes.control_flow import arguments, regions
from tensorkiln.hlo.types import TupleType


def plan(entry: Computation) -> Schedule:
    counts: Counter[Space] = Counter()

    def numbered(type: object, space: Space) -> Buffer:
        counts[space] += 1
        return Buffer(type.content if isinstance(type, RefType) else type, space, counts[space] - 1)

    given = [numbered(x.type, Space.WEIGHT if x.attrs.get("weight") else Space.ARGUMENT) for x in entry.parameters]
    schedule = Schedule()
    for x in entry.results:
        schedule.results.append(Buffer(x.type) if isinstance(x.type, ListType) else numbered(x.type, Space.RESULT))
    constants: dict[Value, Buffer] = {}
    for x in _constants(entry):
        if x not in constants:
            constants[x] = numbered(x.type, Space.WEIGHT)
            schedule.constants.append(x.value)
    schedule.steps = _Planner(entry, given, constants, schedule.results).run()
    return schedule


def _constants(computation: Computation) -> list[Value]:
    found = [x for x in computation.instructions if x.opcode is Opcode.CONSTANT]
    controls = [x for x in computation.instructions if x.opcode in CONTROL_FLOW]
    return found + [constant for x in controls for region in regions(x) for constant in _constants(region)]


def _stores_to(it: Instruction, ref: Value) -> bool:
    if it.opcode is Opcode.STORE:
        return it.operands[1] is ref
    return it.opcode in CONTROL_FLOW and any(
        _stores_to(user, parameter)
        for region in regions(it)
        for parameter, argument in zip(region.parameters, arguments(it))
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
        self.tenants: defaultdict[Buffer, list[Value]] = defaultdict(list)
        for x, buffer in zip(computation.parameters, given):
            self.place(x, buffer)
        self.wishes, self.earliest = self.find_wishes(), self.find_earliest()

    def find_wishes(self) -> dict[Value, Buffer | Instruction]:
        """Where each value had best be computed: a destination, or the ref of a store."""
        wishes: dict[Value, Buffer | Instruction] = dict(zip(self.computation.results, self.destinations))
        for x in reversed(self.order):
            if x.opcode is Opcode.STORE:
                wishes[x.operands[2]] = x
            elif x in wishes:
                if x.opcode is Opcode.RESHAPE or is_update(x):
                    wishes.setdefault(x.operands[0], wishes[x])
                elif x.opcode is Opcode.GET and x.operands[0].opcode is Opcode.WHILE and isinstance(wishes[x], Buffer):
                    wishes.setdefault(x.operands[0].operands[x.index], wishes[x])
        return wishes

    def wish(self, x: Value) -> Buffer | None:
        wish = self.wishes.get(x)
        if not isinstance(wish, Instruction):
            return wish
        ref = wish.operands[1]
        return self.buffer[ref] if self.earliest[wish] < self.now and ref in self.buffer else None

    def find_earliest(self) -> dict[Instruction, int]:
        """For each store, the time after which its ref may change early: nothing can fail or look from then on."""
        earliest, barrier = {}, -1
        touched: dict[Value, int] = {}
        for time, x in enumerate(self.order):
            if x.opcode is Opcode.STORE:
                earliest[x] = max(barrier, touched.get(x.operands[1], -1))
            if x.opcode in (Opcode.STORE, Opcode.LOAD):
                touched[x.operands[1]] = time
            elif x.opcode in EFFECTS:
                barrier = time
        return earliest

    def place(self, x: Value, buffer: Buffer) -> None:
        self.buffer[x] = buffer
        if not isinstance(x.type, RefType):
            self.tenants[buffer].append(x)

    def living(self, buffer: Buffer) -> list[Value]:
        """The values in `buffer` that this instruction or a later one needs."""
        self.tenants[buffer] = [x for x in self.tenants[buffer] if self.last_use[x] >= self.now]
        return self.tenants[buffer]

    def is_free(self, buffer: Buffer, it: Instruction, but: Collection[int] = ()) -> bool:
        """Whether nothing in `buffer` is needed after `it`, nor by `it` except as the operands `but`."""
        if any(self.last_use[x] > self.now for x in self.living(buffer)):
            return False
        return all(i in but for i, x in enumerate(it.operands) if self.buffer.get(x) is buffer)

    def new(self, type: object) -> Buffer:
        buffer = Buffer(type)
        self.writable.add(buffer)
        return buffer

    def vacate(self, ref: Buffer, keep_for_now: bool) -> None:
        """Moves loaded values that are still needed out of a ref that is about to change."""
        if needed := [x for x in self.living(ref) if keep_for_now or self.last_use[x] > self.now]:
            copy = self.new(ref.type)
            self.steps.append(Copy(ref, copy))
            self.tenants[ref] = []
            for x in needed:
                self.place(x, copy)

    def copy(self, it: Instruction, index: int, destination: Buffer) -> None:
        source = self.buffer[it.operands[index]]
        if source is not destination:
            self.steps.append(Copy(source, destination, source in self.writable and self.is_free(source, it, [index])))

    def take_over(
        self, it: Instruction, index: int, wish: Buffer | None, taken: Collection[Buffer | None] = ()
    ) -> Buffer:
        """A buffer that holds the operand, and that `it` may change."""
        source = self.buffer[it.operands[index]]
        for buffer in (source if source is wish or source in self.writable else None, wish):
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
        for buffer in (self.wish(x), *(b for b in dying if b in self.writable and b not in self.destinations)):
            if buffer and buffer not in taken and self.is_free(buffer, it, shared):
                return buffer
        return self.new(x.type)

    def results_of(self, it: Instruction) -> list[Value]:
        """A value for each result, which is the `get` in use where there is one."""
        if not isinstance(it.type, TupleType):
            return [it]
        used = {get.index: get for get in self.computation.users[it]}
        return [used.get(i, unused) for i, unused in enumerate(it.unpack())]

    def run(self) -> list[Step]:
        for time, it in enumerate(self.order):
            self.now = time
            match it.opcode:
                case Opcode.PARAMETER | Opcode.TOKEN:
                    pass
                case Opcode.CONSTANT:
                    self.place(it, self.constants[it])
                case Opcode.RESHAPE | Opcode.LOAD:
                    self.place(it, self.buffer[it.operands[-1]])
                case Opcode.GET:
                    if buffer := self.tuples[it.operands[0]][it.index]:
                        self.place(it, buffer)
                case Opcode.CHECK:
                    holds, *shown = (self.buffer[x] for x in it.operands[1:])
                    self.steps.append(Check(it, holds, shown))
                case Opcode.NEW_REF:
                    ref = Buffer(it.operands[1].type)
                    self.tuples[it] = (None, ref)
                    self.copy(it, 1, ref)
                case Opcode.STORE:
                    ref = self.buffer[it.operands[1]]
                    if self.buffer[it.operands[2]] is not ref:
                        self.vacate(ref, keep_for_now=False)
                        self.copy(it, 2, ref)
                case Opcode.WHILE | Opcode.CONDITIONAL:
                    self.control_flow(it)
                case _:
                    self.launch(it)
        self.move_results()
        return self.steps

    def launch(self, it: Instruction) -> None:
        inputs, outputs = [self.buffer[x] for x in it.operands], []
        if is_update(it):
            outputs.append(self.take_over(it, 0, self.wish(it)))
            inputs[0] = outputs[0]
        else:
            for x in self.results_of(it):
                outputs.append(self.output(it, x, outputs))
        self.steps.append(Launch(it, inputs, outputs))
        if isinstance(it.type, TupleType):
            self.tuples[it] = outputs
        else:
            self.place(it, outputs[0])

    def control_flow(self, it: Instruction) -> None:
        for x in it.operands:
            if isinstance(x.type, RefType) and _stores_to(it, x):
                self.vacate(self.buffer[x], keep_for_now=True)
        results = self.results_of(it)[1:]
        # A ref is not for the taking here, because the regions have effects of their own.
        wishes = [wish if isinstance(wish := self.wishes.get(x), Buffer) else None for x in results]
        outputs = self.loop(it, wishes) if it.opcode is Opcode.WHILE else self.branch(it, results, wishes)
        self.tuples[it] = (None, *outputs)

    def loop(self, it: Instruction, wishes: Sequence[Buffer | None]) -> list[Buffer]:
        state: list[Buffer] = []
        for index, wish in enumerate(wishes, 1):
            state.append(self.take_over(it, index, wish, state))
        given = [*state, *(self.buffer[x] for x in it.operands[1 + len(state) :])]
        holds = Buffer(it.condition.results[0].type)
        test = _Planner(it.condition, given, self.constants, [holds]).run()
        self.steps.append(Loop(test, holds, _Planner(it.body, given, self.constants, state).run()))
        return state

    def branch(self, it: Instruction, results: Sequence[Value], wishes: Sequence[Buffer | None]) -> list[Buffer]:
        given = [self.buffer[x] for x in arguments(it)]
        spare = [b for i, b in enumerate(given, 2) if b in self.writable and self.is_free(b, it, [i])]
        outputs: list[Buffer] = []
        for x, wish in zip(results, wishes):
            choices = [wish] if wish and (wish in spare or self.is_free(wish, it)) else []
            choices += [b for b in spare if b.type == x.type and (b not in self.destinations or b is wish)]
            outputs.append(next((b for b in choices if b not in outputs), None) or self.new(x.type))
        branches = [_Planner(branch, given, self.constants, outputs, spare).run() for branch in it.branches]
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
