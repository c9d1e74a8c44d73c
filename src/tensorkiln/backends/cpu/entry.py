"""Compiles a schedule into the one function that runs a whole request."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from tensorkiln.backends.cpu import abi, lists
from tensorkiln.backends.cpu.abi import Context, Status
from tensorkiln.backends.cpu.kernels import costs
from tensorkiln.backends.cpu.kernels.kernel import NativeKernel, Phase
from tensorkiln.backends.cpu.kernels.selection import kernel_for
from tensorkiln.backends.cpu.sections import Section, cut
from tensorkiln.backends.cpu.timers import Timers
from tensorkiln.backends.lists import HEADER_BYTES
from tensorkiln.codegen import arena
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound
from tensorkiln.codegen.schedule import (
    Assertion,
    Branch,
    Buffer,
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
from tensorkiln.dtypes import F64, I32, I64, U8, U32
from tensorkiln.hlo import Instruction, ListType
from tensorkiln.hlo.contractions import Product
from tensorkiln.hlo.sizes import Dim, covering, hint, is_fixed, power_of_two
from tensorkiln.hlo.structure import Check, Fusion, ListOperation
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
_OPEN_STEPS_BETWEEN_POLLS = 8
_RUN_OPEN_PHASE = "run_open_phase"


def _needs_kernel(it: Instruction) -> bool:
    return not isinstance(it, ListOperation) and any(x.size for x in it.unpack())


def _share_out(
    context: k.Pointer,
    kernel: k.Pointer,
    table: k.Pointer,
    tasks: Bound,
    threads: k.Number,
    grains: k.Number,
    least: Bound,
) -> None:
    grain = k.maximum((grains + tasks - 1) // grains, least)
    k.call(context.address(Context.PARALLEL_FOR), context, kernel, table, tasks, grain, threads)


def _run_open_phase() -> k.Function:
    """Makes at run time the choice of threads that is made at compile time for a phase of fixed sizes."""
    with k.function(
        _RUN_OPEN_PHASE, [k.pointer_to(I64), k.pointer_to(U8), k.pointer_to(U8), I64, I64, I64]
    ) as function:
        context, kernel, table, tasks, cycles, grains = function.parameters
        threads = k.minimum(k.minimum(context[Context.THREADS], tasks), cycles // (_PARALLEL_CYCLES // 2))
        with k.when(threads < 2):
            k.call(kernel, table, 0, tasks, context.address(Context.THREAD_MEMORY))
        with k.otherwise():
            _share_out(context, kernel, table, tasks, threads, threads * grains, tasks * _GRAIN_CYCLES // cycles)
    return function


class Entry:
    """The entry function, and the layout of the memory that it works in."""

    def __init__(self, schedule: Schedule, argument_count: int, target: Target, *, timed: bool = False) -> None:
        self._argument_count, self._is_timed = argument_count, timed
        steps = list(walk(schedule.steps))
        launches = [step for step in steps if isinstance(step, Launch) and _needs_kernel(step.instruction)]
        self._kernel: dict[Step, NativeKernel] = {step: kernel_for(step.instruction, target) for step in launches}
        # A profile's clock is local to one function.
        sections = [] if timed else cut(schedule.steps)
        self._section_of = {step: section for section in sections for step in walk(section.steps)}
        self._inlined = self._choose_inlined(steps, launches)
        self._polls = set(stopping_points(schedule.steps, self._feared_cycles, _STRAIGHT_CYCLES_BETWEEN_POLLS))
        called = [step for step in launches if step not in self._inlined]
        natives = [self._kernel[step] for step in called]
        self.kernels = list({x.name: x for native in natives for x in (native, *native.kernel.callees)}.values())
        self.checks: list[Check] = []
        self.timers: Timers | None = None
        self.thread_bytes: Dim = 0  # that the inlined kernels need

        temporaries = dict.fromkeys(b for step in steps for b in buffers_of(step) if b.space is Space.TEMPORARY)
        headers = [buffer for buffer in temporaries if isinstance(buffer.type, ListType)]
        self._on_stack = self._choose_on_stack(steps, {buffer for step in called for buffer in buffers_of(step)})

        start = 8 * max((len(step.shown) for step in steps if isinstance(step, Assertion)), default=0)
        self.headers = {buffer: start + HEADER_BYTES * i for i, buffer in enumerate(headers)}
        self.record_bytes = start + HEADER_BYTES * len(headers)
        is_bounded = not headers and not any(isinstance(step, Loop) for step in steps)
        self.cost = [term for step in steps for term in self._cost(step)] if is_bounded else None
        self._offsets, self.arena_bytes = arena.lay_out(schedule.steps, self._in_arena, self._size_of)
        self._table_length = max((len(buffers_of(step)) + 2 for step in called), default=0)
        self.functions = [*map(self._section_function, sections), self._entry_function(schedule)]
        if not all(phase.is_fixed for native in natives for phase in native.kernel.phases):
            self.functions.append(_run_open_phase())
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
            if isinstance(it, Fusion) and self._is_quick(step):
                size = sum(_PRODUCT_SIZE if isinstance(x, Product) else 1 for x in it.body.instructions)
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
        small = [
            buffer
            for buffer in homes
            if len(homes[buffer]) == 1 and is_fixed(buffer.nbytes) and buffer.nbytes <= _REGISTER_BYTES
        ]
        ends = itertools.accumulate(power_of_two(int(buffer.nbytes)) for buffer in small[:_MAX_IN_REGISTERS])
        return {buffer: homes[buffer].pop() for buffer, end in zip(small, ends) if end <= _MAX_FRAME_BYTES}

    def _in_arena(self, step: Step) -> Iterator[Buffer | Launch]:
        for buffer in buffers_of(step):
            if buffer.space is Space.TEMPORARY and buffer not in self._on_stack and buffer not in self.headers:
                yield buffer
        if isinstance(step, Launch) and step in self._kernel and self._size_of(step):
            yield step  # stands for its scratch memory

    def _size_of(self, item: Buffer | Launch) -> Dim:
        return self._kernel[item].kernel.scratch_bytes if isinstance(item, Launch) else item.nbytes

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
            self._context: k.Pointer = function.parameters[0]
            self._buffers: k.Pointer = function.parameters[1]
            self._arena: k.Pointer = self._context.address(Context.ARENA)
            self._records: k.Pointer = self._context.address(Context.RECORDS)
            self._weights: k.Pointer = self._context.address(Context.WEIGHTS)
            self._table = k.stack_array(k.ADDRESS, self._table_length)
            self._stack = {
                buffer: k.stack_array(U8, int(buffer.nbytes))
                for buffer, home in self._on_stack.items()
                if home is section
            }
            # A section does not know when the last poll was, so its first loop polls at once.
            self._until_poll = k.Variable(0 if section else _CYCLES_BETWEEN_POLLS)
            self._status = k.Variable(Status.OK)
            with k.open_sizes(lambda: self._context.address(Context.SIZES, I64)):
                yield function
            k.return_(self._status.value)

    def _pointer(self, buffer: Buffer) -> k.Pointer:
        match buffer.space:
            case Space.ARGUMENT:
                return self._buffers.address(buffer.index)
            case Space.RESULT:
                return self._buffers.address(self._argument_count + buffer.index)
            case Space.WEIGHT:
                return self._weights.address(buffer.index)
        if buffer in self._stack:
            return self._stack[buffer]
        return self._records + self.headers[buffer] if buffer in self.headers else self._arena + self._offsets[buffer]

    def _operand(self, buffer: Buffer) -> k.Pointer | lists.List:
        pointer = self._pointer(buffer)
        if not isinstance(buffer.type, ListType):
            return pointer
        return lists.List(pointer, buffer.type, self._context, self._stop_if, self._until_poll)

    def _stop(self, status: k.Operand) -> None:
        self._status.value = status
        self._escape()

    def _stop_if(self, status: k.Number) -> None:
        with k.when(status.ne(Status.OK), likely=False):
            self._stop(status)

    def _timing(self, part: Schedule | Step) -> AbstractContextManager[None]:
        if self.timers is None or isinstance(part, Assertion | Branch):
            return nullcontext()
        if isinstance(part, Launch | Copy):
            return nullcontext() if self._is_quick(part) else self.timers.timing(kernel_work(part))
        steps = walk(part.steps if isinstance(part, Schedule) else [part])
        return self.timers.timing(remaining_work(part, filter(self._is_quick, steps)))

    def _is_quick(self, step: Step) -> bool:
        """Reading the clock takes about as long, so its time counts for the loop or the program around it."""
        return self._is_fixed(step) and self._cycles(step) < _INLINE_CYCLES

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
            case Launch(instruction=ListOperation()):
                lists.emit(step.instruction, [self._operand(x) for x in step.inputs], self._operand(step.outputs[0]))
            case Copy():
                self._copy(step)
            case Assertion():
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
            with k.thread_memory(self._context.address(Context.THREAD_MEMORY)) as memory:
                for phase in native.kernel.phases:
                    phase.emit([pointer.cast(dtype) for pointer, dtype in zip(pointers, native.dtypes)], 0, phase.tasks)
            self.thread_bytes = covering([self.thread_bytes, memory.size])
            return
        pointers.append(self._context.address(Context.SIZES))
        for i, pointer in enumerate(pointers):
            self._table[i] = pointer
        for number, phase in enumerate(native.kernel.phases):
            self._run_phase(native.phase_name(number), phase)

    def _run_phase(self, name: str, phase: Phase) -> None:
        if not phase.is_fixed:
            cycles = k.convert(k.as_number(phase.work, F64) * (phase.cycles / max(hint(phase.work), 1)), I64)
            arguments = k.function_address(name), self._table, phase.tasks, cycles, phase.grains
            with k.when(k.as_number(phase.tasks) > 0):
                k.call(_RUN_OPEN_PHASE, self._context, *arguments)
                self._until_poll.value = self._until_poll.value - cycles
            return
        tasks = int(phase.tasks)
        most_threads = min(tasks, int(2 * phase.cycles / _PARALLEL_CYCLES))
        if most_threads < 2:
            k.call(name, self._table, 0, phase.tasks, self._context.address(Context.THREAD_MEMORY))
            return
        context = self._context
        threads = k.minimum(context[Context.THREADS], most_threads)
        least = max(int(tasks * _GRAIN_CYCLES / phase.cycles), 1)
        _share_out(context, k.function_address(name), self._table, tasks, threads, threads * phase.grains, least)

    def _copy(self, step: Copy) -> None:
        match self._operand(step.source), self._operand(step.destination):
            case lists.List() as source, lists.List() as destination:
                if step.may_spoil_source:
                    destination.swap(source)
                else:
                    destination.fill(source.item(0), source.length)
            case k.Pointer() as source, k.Pointer() as destination:
                k.copy_bytes(destination, source, step.source.nbytes)
                if not is_fixed(step.source.nbytes):
                    self._until_poll.value = self._until_poll.value - step.source.nbytes // costs.BYTES_PER_CYCLE

    def _check(self, step: Assertion) -> None:
        self.checks.append(step.instruction)
        with k.when(self._pointer(step.holds)[0].eq(0), likely=False):
            for i, buffer in enumerate(step.shown):
                k.copy_bytes(self._records + 8 * i, self._pointer(buffer), buffer.nbytes)
            self._stop(len(self.checks))

    def _loop(self, step: Loop) -> None:
        with k.forever():
            self._steps(step.test)
            k.leave_if(self._pointer(step.holds)[0].eq(0))
            self._steps(step.body)
            self._until_poll.value = self._until_poll.value - int(
                sum(self._cycles(x) if self._is_fixed(x) else _STEP_CYCLES for x in walk([step]))
            )
            with k.when(self._until_poll.value < 0, likely=False):
                self._until_poll.value = _CYCLES_BETWEEN_POLLS
                self._poll()

    def _poll(self) -> None:
        self._stop_if(k.call(self._context.address(Context.POLL), self._context, returns=I64))

    def _cost(self, step: Step) -> list[tuple[Dim, float]]:
        """Estimates a step's cycles, as a sum of sizes times factors."""
        if step in self._kernel:
            phases = self._kernel[step].kernel.phases
            return [(phase.work, phase.cycles / max(hint(phase.work), 1)) for phase in phases]
        moved = sum(buffer.nbytes for buffer in buffers_of(step) if not isinstance(buffer.type, ListType))
        return [(1, _STEP_CYCLES), (moved, 1 / costs.BYTES_PER_CYCLE)]

    def _cycles(self, step: Step) -> float:
        return sum(hint(size) * factor for size, factor in self._cost(step))

    def _is_fixed(self, step: Step) -> bool:
        if step in self._kernel:
            return all(phase.is_fixed for phase in self._kernel[step].kernel.phases) and is_fixed(
                self._kernel[step].result_size
            )
        return is_fixed(*(size for size, _ in self._cost(step)))

    def _feared_cycles(self, step: Step) -> float:
        """A step of open sizes may take any time."""
        return (
            self._cycles(step) if self._is_fixed(step) else _STRAIGHT_CYCLES_BETWEEN_POLLS / _OPEN_STEPS_BETWEEN_POLLS
        )

    def _branch(self, index: k.Number, branches: Sequence[Sequence[Step]]) -> None:
        for number, branch in enumerate(branches):
            is_last = number == len(branches) - 1
            with k.when(k.convert(index, U32) >= number if is_last else index.eq(number)):
                self._steps(branch)
