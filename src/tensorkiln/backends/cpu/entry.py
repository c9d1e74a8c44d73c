"""Compiles a schedule into the one function that runs a whole request."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from tensorkiln.backends.cpu import abi, lists
from tensorkiln.backends.cpu.abi import Context, ListHeader, Status, address_at
from tensorkiln.backends.cpu.kernels import costs
from tensorkiln.backends.cpu.kernels.kernel import Phase
from tensorkiln.backends.cpu.kernels.selection import kernel_for
from tensorkiln.backends.cpu.sections import Section, cut
from tensorkiln.backends.cpu.timers import Timers
from tensorkiln.codegen import arena
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.schedule import (
    Branch,
    Buffer,
    Check,
    Copy,
    Launch,
    Loop,
    Schedule,
    Space,
    Step,
    buffers_of,
    walk,
)
from tensorkiln.codegen.stopping import stopping_points
from tensorkiln.codegen.work import kernel_work, remaining_work
from tensorkiln.dtypes import I32, I64, U8, U32
from tensorkiln.hlo import Instruction, ListType, Opcode
from tensorkiln.hlo.opcodes import LISTS
from tensorkiln.hlo.sizes import power_of_two
from tensorkiln.support.target import Target

# Below this a kernel is part of the entry function, where its operands can stay in registers.
_INLINE_CYCLES = 200
_MAX_INLINED_SIZE = 2500  # in instructions of HLO
_PRODUCT_SIZE = 100
_MAX_COPIES_OUTSIDE_LOOPS = 16
_REGISTER_BYTES = 128
_MAX_IN_REGISTERS = 500
_MAX_FRAME_BYTES = 24 << 10  # of the temporaries on the stack
# Below this, handing work to other threads takes longer than doing it.
_PARALLEL_CYCLES = 16_000
_GRAIN_CYCLES = 2000
_CYCLES_BETWEEN_POLLS = 5_000_000
_STRAIGHT_CYCLES_BETWEEN_POLLS = 300_000_000
_STEP_CYCLES = 10
_BRIEF_CYCLES = 100_000


class Entry:
    """The entry function, and the layout of the memory that it works in."""

    def __init__(self, schedule: Schedule, argument_count: int, target: Target, *, timed: bool = False) -> None:
        self._argument_count, self._is_timed = argument_count, timed
        steps = list(walk(schedule.steps))
        launches = [step for step in steps if isinstance(step, Launch) and step.instruction.opcode not in LISTS]
        self._kernel = {step: kernel_for(step.instruction, target) for step in launches}
        # A profile's clock is local to one function.
        sections = [] if timed else cut(schedule.steps)
        self._section_of = {step: section for section in sections for step in walk(section.steps)}
        self._inlined = self._choose_inlined(steps, launches)
        self._polls = set(stopping_points(schedule.steps, self._cycles, _STRAIGHT_CYCLES_BETWEEN_POLLS))
        called = [step for step in launches if step not in self._inlined]
        natives = [self._kernel[step] for step in called]
        self.kernels = list({x.name: x for native in natives for x in (native, *native.kernel.callees)}.values())
        self.checks: list[Instruction] = []
        self.timers: Timers | None = None
        self.thread_bytes = 0  # that the inlined kernels need

        temporaries = dict.fromkeys(b for step in steps for b in buffers_of(step) if b.space is Space.TEMPORARY)
        headers = [buffer for buffer in temporaries if isinstance(buffer.type, ListType)]
        self._on_stack = self._choose_on_stack(steps, {buffer for step in called for buffer in buffers_of(step)})

        start = 8 * max((len(step.shown) for step in steps if isinstance(step, Check)), default=0)
        self.headers = {buffer: start + 8 * len(ListHeader) * i for i, buffer in enumerate(headers)}
        self.record_bytes = start + 8 * len(ListHeader) * len(headers)
        is_bounded = not headers and not any(isinstance(step, Loop) for step in steps)
        self.is_brief = is_bounded and sum(map(self._cycles, steps)) < _BRIEF_CYCLES
        self._offsets, self.arena_bytes = arena.lay_out(schedule.steps, self._in_arena, self._size_of)
        self._table_length = max((len(buffers_of(step)) + 1 for step in called), default=0)
        self.functions = [*map(self._section_function, sections), self._entry_function(schedule)]
        if headers:
            self.functions.append(lists.reserve_function())

    def _choose_inlined(self, steps: Sequence[Step], launches: Sequence[Launch]) -> set[Launch]:
        """Small kernels, those in loops first, up to a size of code that LLVM still compiles in linear time."""
        in_loops = {inner for step in steps if isinstance(step, Loop) for inner in walk([step])}
        inlined, budget, uses = set(), _MAX_INLINED_SIZE, Counter(self._kernel.values())
        for step in sorted(launches, key=lambda step: step not in in_loops):
            it = step.instruction
            if step not in in_loops and uses[self._kernel[step]] > _MAX_COPIES_OUTSIDE_LOOPS:
                continue
            if it.opcode is Opcode.FUSION and self._cycles(step) < _INLINE_CYCLES:
                size = sum(_PRODUCT_SIZE if x.opcode is Opcode.FUSION else 1 for x in it.body.instructions)
                if size <= budget:
                    inlined.add(step)
                    budget -= size
        return inlined

    def _choose_on_stack(self, steps: Sequence[Step], passed: set[Buffer]) -> dict[Buffer, Section | None]:
        """The small temporaries that only one function sees, each with that function's section."""
        homes: defaultdict[Buffer, set[Section | None]] = defaultdict(set)
        for step in steps:
            for buffer in buffers_of(step):
                if buffer.space is Space.TEMPORARY and buffer not in passed and not isinstance(buffer.type, ListType):
                    homes[buffer].add(self._section_of.get(step))
        small = [buffer for buffer in homes if len(homes[buffer]) == 1 and buffer.type.nbytes <= _REGISTER_BYTES]
        ends = itertools.accumulate(power_of_two(buffer.type.nbytes) for buffer in small[:_MAX_IN_REGISTERS])
        return {buffer: homes[buffer].pop() for buffer, end in zip(small, ends) if end <= _MAX_FRAME_BYTES}

    def _in_arena(self, step: Step) -> Iterator[Hashable]:
        for buffer in buffers_of(step):
            if buffer.space is Space.TEMPORARY and buffer not in self._on_stack and buffer not in self.headers:
                yield buffer
        if step in self._kernel and self._size_of(step):
            yield step  # stands for its scratch memory

    def _size_of(self, item: Hashable) -> int:
        if isinstance(item, Launch):
            return self._kernel[item].kernel.scratch_bytes
        assert isinstance(item, Buffer)
        return item.type.nbytes

    def _entry_function(self, schedule: Schedule) -> k.Function:
        with self._function(None) as function:
            mode = k.flush_denormals()
            self.timers = Timers(self._context) if self._is_timed else None
            with k.escapable() as self._escape, self._timing(schedule):
                self._steps(schedule.steps)
            k.restore_float_mode(mode)
        return function

    def _section_function(self, section: Section) -> k.Function:
        with self._function(section) as function, k.escapable() as self._escape:
            self._steps(section.steps)
        function.is_cold = self._inlined.isdisjoint(walk(section.steps))
        return function

    @contextmanager
    def _function(self, section: Section | None) -> Iterator[k.Function]:
        self._section = section
        name = section.name if section else abi.ENTRY
        with k.function(name, [k.pointer_to(I64), k.pointer_to(k.ADDRESS)], I64) as function:
            self._context, self._buffers = function.parameters
            self._arena = address_at(self._context, Context.ARENA)
            self._records = address_at(self._context, Context.RECORDS)
            self._weights = address_at(self._context, Context.WEIGHTS)
            self._table = k.stack_array(k.ADDRESS, self._table_length)
            self._stack = {
                buffer: k.stack_array(U8, buffer.type.nbytes)
                for buffer, home in self._on_stack.items()
                if home is section
            }
            # A section does not know when the last poll was, so its first loop polls at once.
            self._until_poll = k.Variable(0 if section else _CYCLES_BETWEEN_POLLS)
            self._status = k.Variable(Status.OK)
            yield function
            k.return_(self._status.value)

    def _pointer(self, buffer: Buffer) -> k.Pointer:
        match buffer.space:
            case Space.ARGUMENT:
                return address_at(self._buffers, buffer.index)
            case Space.RESULT:
                return address_at(self._buffers, self._argument_count + buffer.index)
            case Space.WEIGHT:
                return address_at(self._weights, buffer.index)
        if buffer in self._stack:
            return self._stack[buffer]
        return self._records + self.headers[buffer] if buffer in self.headers else self._arena + self._offsets[buffer]

    def _operand(self, buffer: Buffer) -> k.Pointer | lists.List:
        pointer = self._pointer(buffer)
        if buffer not in self.headers:
            return pointer
        return lists.List(pointer, buffer.type, self._context, self._stop_if, self._until_poll)

    def _stop(self, status: k.Operand) -> None:
        self._status.value = status
        self._escape()

    def _stop_if(self, status: k.Number) -> None:
        with k.when(status.ne(Status.OK), likely=False):
            self._stop(status)

    def _timing(self, part: Schedule | Step) -> AbstractContextManager[None]:
        if self.timers is None or isinstance(part, Check | Branch):
            return nullcontext()
        if isinstance(part, Launch | Copy):
            return nullcontext() if self._is_quick(part) else self.timers.timing(kernel_work(part))
        steps = walk(part.steps if isinstance(part, Schedule) else [part])
        return self.timers.timing(remaining_work(part, filter(self._is_quick, steps)))

    def _is_quick(self, step: Step) -> bool:
        """Reading the clock takes about as long, so its time counts for the loop or the program around it."""
        return self._cycles(step) < _INLINE_CYCLES

    def _steps(self, steps: Sequence[Step]) -> None:
        for step in steps:
            section = self._section_of.get(step)
            if section is self._section:
                with self._timing(step):
                    self._step(step)
                if step in self._polls:
                    self._poll()
            elif section and step is section.steps[0]:
                self._stop_if(k.call(section.name, self._context, self._buffers, returns=I64))

    def _step(self, step: Step) -> None:
        match step:
            case Launch() if step in self._kernel:
                self._launch(step)
            case Launch():
                lists.emit(step.instruction, [self._operand(x) for x in step.inputs], self._operand(step.outputs[0]))
            case Copy():
                self._copy(step)
            case Check():
                self._check(step)
            case Loop():
                self._loop(step)
            case Branch():
                self._branch(self._pointer(step.index).cast(I32)[0], step.branches)

    def _launch(self, step: Launch) -> None:
        native = self._kernel[step]
        pointers = [self._pointer(buffer) for buffer in buffers_of(step)]
        pointers.append(self._arena + self._offsets.get(step, 0))
        if step in self._inlined:
            with k.thread_memory(address_at(self._context, Context.THREAD_MEMORY)) as memory:
                for phase in native.kernel.phases:
                    phase.emit([pointer.cast(dtype) for pointer, dtype in zip(pointers, native.dtypes)], 0, phase.tasks)
            self.thread_bytes = max(self.thread_bytes, memory.size)
            return
        for i, pointer in enumerate(pointers):
            self._table[i] = pointer
        for number, phase in enumerate(native.kernel.phases):
            self._run_phase(native.phase_name(number), phase)

    def _run_phase(self, name: str, phase: Phase) -> None:
        most_threads = min(phase.tasks, int(2 * phase.cycles / _PARALLEL_CYCLES))
        if most_threads < 2:
            k.call(name, self._table, 0, phase.tasks, address_at(self._context, Context.THREAD_MEMORY))
            return
        context = self._context
        threads = k.minimum(context[Context.THREADS], most_threads)
        least = max(int(phase.tasks * _GRAIN_CYCLES / phase.cycles), 1)
        grains = threads * phase.grains
        grain = k.maximum((grains + (phase.tasks - 1)) // grains, least)
        arguments = k.function_address(name), self._table, phase.tasks, grain, threads
        k.call(address_at(context, Context.PARALLEL_FOR), context, *arguments)

    def _copy(self, step: Copy) -> None:
        match self._operand(step.source), self._operand(step.destination):
            case lists.List() as source, lists.List() as destination:
                if step.may_spoil_source:
                    destination.swap(source)
                else:
                    destination.fill(source.item(0), source.length)
            case k.Pointer() as source, k.Pointer() as destination:
                k.copy_bytes(destination, source, step.source.type.nbytes)

    def _check(self, step: Check) -> None:
        self.checks.append(step.instruction)
        with k.when(self._pointer(step.holds)[0].eq(0), likely=False):
            for i, buffer in enumerate(step.shown):
                k.copy_bytes(self._records + 8 * i, self._pointer(buffer), buffer.type.nbytes)
            self._stop(len(self.checks))

    def _loop(self, step: Loop) -> None:
        with k.forever():
            self._steps(step.test)
            k.leave_if(self._pointer(step.holds)[0].eq(0))
            self._steps(step.body)
            self._until_poll.value = self._until_poll.value - int(sum(map(self._cycles, walk([step]))))
            with k.when(self._until_poll.value < 0, likely=False):
                self._until_poll.value = _CYCLES_BETWEEN_POLLS
                self._poll()

    def _poll(self) -> None:
        self._stop_if(k.call(address_at(self._context, Context.POLL), self._context, returns=I64))

    def _cycles(self, step: Step) -> float:
        if step in self._kernel:
            assert isinstance(step, Launch)
            return sum(phase.cycles for phase in self._kernel[step].kernel.phases)
        moved = sum(buffer.type.nbytes for buffer in buffers_of(step) if not isinstance(buffer.type, ListType))
        return _STEP_CYCLES + moved / costs.BYTES_PER_CYCLE

    def _branch(self, index: k.Number, branches: Sequence[Sequence[Step]]) -> None:
        for number, branch in enumerate(branches):
            is_last = number == len(branches) - 1
            with k.when(k.convert(index, U32) >= number if is_last else index.eq(number)):
                self._steps(branch)
