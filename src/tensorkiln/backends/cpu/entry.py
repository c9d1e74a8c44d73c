"""Compiles a schedule into the one function that runs a whole request."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

from tensorkiln.backends.cpu import abi, lists
from tensorkiln.backends.cpu.abi import Context, Status
from tensorkiln.backends.cpu.kernels import costs
from tensorkiln.backends.cpu.kernels.kernel import Phase
from tensorkiln.backends.cpu.launches import KernelCall
from tensorkiln.backends.cpu.memory_plan import Item, MemoryPlan
from tensorkiln.backends.cpu.runtime.thread_pool import MAX_THREADS
from tensorkiln.backends.cpu.sections import Section, cut
from tensorkiln.backends.cpu.string_collector import StringCollector, evacuate_function
from tensorkiln.backends.cpu.timers import Timers
from tensorkiln.backends.lists import MAX_BYTES
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound
from tensorkiln.codegen.schedule import (
    Assertion,
    Branch,
    Buffer,
    Copy,
    Definition,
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
from tensorkiln.dtypes import F64, I32, I64, STRING, U8, U32
from tensorkiln.hlo import Instruction, ListType, TensorType
from tensorkiln.hlo.contractions import Product
from tensorkiln.hlo.host_calls import HostCall
from tensorkiln.hlo.routines import Routine
from tensorkiln.hlo.sizes import Dim, covering, hint, is_fixed, is_late
from tensorkiln.hlo.structure import Check, Fusion, ListOperation
from tensorkiln.hlo.types import TOKEN, holds
from tensorkiln.support.target import Target

# Below this a kernel is part of the entry function, where its operands can stay in registers.
_INLINE_CYCLES = 200
_MAX_INLINED_SIZE = 2500  # in instructions of HLO
_PRODUCT_SIZE = 100
_MAX_COPIES_OUTSIDE_LOOPS = 16
# Below this, handing work to other threads takes longer than doing it.
_PARALLEL_CYCLES = 16_000
_GRAIN_CYCLES = 2000
_CYCLES_BETWEEN_POLLS = 5_000_000
_STRAIGHT_CYCLES_BETWEEN_POLLS = 300_000_000
_STEP_CYCLES = 10
_OPEN_STEPS_BETWEEN_POLLS = 8
_RUN_OPEN_PHASE = "run_open_phase"


def _needs_kernel(it: Instruction) -> bool:
    return not isinstance(it, ListOperation | HostCall) and any(x.type != TOKEN and x.size for x in it.unpack())


def _makes_strings(step: Step) -> bool:
    launches = (x.instruction for x in walk([step]) if isinstance(x, Launch))
    makers = (it for it in launches if isinstance(it, Routine | HostCall))
    return any(holds(type, STRING) for it in makers for type in it.result_types)


def _host_table_length(step: Step) -> int:
    if not (isinstance(step, Launch) and isinstance(it := step.instruction, HostCall)):
        return 0
    return 1 + len(buffers_of(step)) + sum(len(x.shape) for x in (*it.takes, *it.gives))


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
    """The entry function, and the plan of the memory that it works in."""

    def __init__(self, schedule: Schedule, argument_count: int, target: Target, *, timed: bool = False) -> None:
        self._argument_count, self._is_timed = argument_count, timed
        steps = list(walk(schedule.steps))
        launches = [step for step in steps if isinstance(step, Launch) and _needs_kernel(step.instruction)]
        self._call: dict[Step, KernelCall] = {step: KernelCall(step.instruction, target) for step in launches}
        # A profile's clock is local to one function.
        sections = [] if timed else cut(schedule.steps)
        self._section_of = {step: section for section in sections for step in walk(section.steps)}
        self._inlined = self._choose_inlined(steps, launches)
        self._polls = set(stopping_points(schedule.steps, self._feared_cycles, _STRAIGHT_CYCLES_BETWEEN_POLLS))
        called = [step for step in launches if step not in self._inlined]
        self.calls = [self._call[step] for step in called]
        self.checks: list[Check] = []
        self.host_calls: list[HostCall] = []
        self.timers: Timers | None = None
        self.thread_bytes: Dim = 0  # that the inlined kernels need

        self.memory = memory = MemoryPlan(schedule, self._call, self._inlined, self._section_of)
        needs_late_memory = any(x.symbols and is_late(x.thread_bytes) for x in self.calls)
        self._late_thread_memory = memory.new_header() if needs_late_memory else None
        is_bounded = not memory.all_headers and not any(isinstance(step, Loop | Definition) for step in steps)
        self.cost = [term for step in steps for term in self._cost(step)] if is_bounded else None
        self._table_length = max([0, *(len(buffers_of(x)) + 3 for x in called), *map(_host_table_length, steps)])
        self._symbol_count = max((len(x.symbols) for x in self._call.values()), default=0)
        self.functions = [*map(self._section_function, sections), self._entry_function(schedule)]
        if not all(phase.is_fixed for call in self.calls for phase in call.phases):
            self.functions.append(_run_open_phase())
        if any(_makes_strings(step) for step in steps if isinstance(step, Loop)):
            self.functions.append(evacuate_function())
        if memory.all_headers:
            self.functions.append(lists.reserve_function())

    def _choose_inlined(self, steps: Sequence[Step], launches: Sequence[Launch]) -> set[Launch]:
        """Small kernels, those in loops first, up to a size of code that LLVM still compiles in linear time."""
        in_loops = {inner for step in steps if isinstance(step, Loop) for inner in walk([step])}
        inlined, budget, uses = set(), _MAX_INLINED_SIZE, Counter(x.native for x in self._call.values())
        for step in sorted(launches, key=lambda step: step not in in_loops):
            it = step.instruction
            if step not in in_loops and uses[self._call[step].native] > _MAX_COPIES_OUTSIDE_LOOPS:
                continue
            if isinstance(it, Fusion) and self._is_quick(step):
                size = sum(_PRODUCT_SIZE if isinstance(x, Product) else 1 for x in it.body.instructions)
                if size <= budget:
                    inlined.add(step)
                    budget -= size
        return inlined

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
            self._symbol_table = k.stack_array(I64, self._symbol_count)
            self._stack = {
                buffer: k.stack_array(U8, int(buffer.nbytes))
                for buffer, home in self.memory.on_stack.items()
                if home is section
            }
            # A section does not know when the last poll was, so its first loop polls at once.
            self._until_poll = k.Variable(0 if section else _CYCLES_BETWEEN_POLLS)
            self._status = k.Variable(Status.OK)
            with k.open_sizes(self._sizes):
                yield function
            k.return_(self._status.value)

    def _sizes(self) -> k.Pointer:
        return self._context.address(Context.SIZES, I64)

    def _late_sizes(self) -> k.Pointer:
        return (self._records + self.memory.late_offset).cast(I64)

    def _pointer(self, buffer: Buffer) -> k.Pointer:
        match buffer.space:
            case Space.ARGUMENT:
                return self._buffers.address(buffer.index)
            case Space.RESULT:
                return self._buffers.address(self._argument_count + buffer.index)
            case Space.WEIGHT:
                return self._weights.address(buffer.index)
        return self._stack[buffer] if buffer in self._stack else self._temporary(buffer)

    def _temporary(self, item: Item) -> k.Pointer:
        headers = self.memory.headers
        return self._list(headers[item]).item(0) if item in headers else self._arena + self.memory.offsets.get(item, 0)

    def _list(self, header: int, item_bytes: Dim = 1) -> lists.List:
        return lists.List(self._records + header, item_bytes, self._context, self._stop_if, self._until_poll)

    def _storage(self, buffer: Buffer) -> k.Pointer | lists.List:
        if not buffer.grows:
            return self._pointer(buffer)
        item_bytes = buffer.type.element.nbytes if type(buffer.type) is ListType else 1
        return self._list(self.memory.headers[buffer], item_bytes)

    def _operand(self, buffer: Buffer) -> k.Pointer | lists.List:
        return self._storage(buffer) if isinstance(buffer.type, ListType) else self._pointer(buffer)

    def _reserve(self, item: Item, size: Dim) -> None:
        if item in self.memory.headers:
            self._list(self.memory.headers[item]).set_length(k.saturated(size, MAX_BYTES))

    def _stop(self, status: k.Operand) -> None:
        self._status.value = status
        self._escape()

    def _stop_if(self, status: k.Number) -> None:
        with k.when(status.ne(Status.OK), likely=False):
            self._stop(status)

    def _timing(self, part: Schedule | Step) -> AbstractContextManager[None]:
        if self.timers is None or isinstance(part, Assertion | Branch | Definition):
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
            case Launch() | Copy():
                with k.open_sizes(self._sizes, self._late_sizes()) if self.memory.late_count else nullcontext():
                    self._copy(step) if isinstance(step, Copy) else self._launch(step)
            case Assertion():
                self._check(step)
            case Definition():
                for number, buffer in zip(step.numbers, step.values):
                    self._late_sizes()[number] = self._pointer(buffer).cast(I64)[0]
            case Loop():
                self._loop(step)
            case Branch():
                self._branch(self._pointer(step.index).cast(I32)[0], step.branches)

    def _call_host(self, step: Launch, it: HostCall) -> None:
        """Fills the table that `runtime/host_calls.py` reads."""
        addresses = [
            (self._records + self.memory.headers[x] if isinstance(x.type, ListType) else self._pointer(x)).as_integer()
            for x in buffers_of(step)
        ]
        sizes = [size for x in (*it.takes, *it.gives) for size in x.shape]
        words, tensors = self._table.cast(I64), len(it.takes) + len(it.gives)
        contents: list[k.Operand] = [len(self.host_calls), *addresses[:tensors], *sizes, *addresses[tensors:]]
        for i, word in enumerate(contents):
            words[i] = word
        self.host_calls.append(it)
        self._stop_if(k.call(self._context.address(Context.HOST_CALL), self._context, words, returns=I64))
        k.flush_denormals()  # Python's code may have changed the mode.

    def _launch(self, step: Launch) -> None:
        if isinstance(step.instruction, HostCall):
            self._call_host(step, step.instruction)
            return
        for buffer, result in zip(step.outputs, (x for x in step.instruction.result_types if x != TOKEN)):
            if isinstance(result, TensorType):
                self._reserve(buffer, result.nbytes)
        if isinstance(step.instruction, ListOperation):
            lists.emit(step.instruction, [self._operand(x) for x in step.inputs], self._operand(step.outputs[0]))
        elif step in self._call:
            self._call_kernel(step, self._call[step])

    def _call_kernel(self, step: Launch, call: KernelCall) -> None:
        self._reserve(step, call.scratch_bytes)
        pointers = [*map(self._pointer, buffers_of(step)), self._temporary(step)]
        for number, size in enumerate(call.symbols):
            self._symbol_table[number] = size
        if step in self._inlined:
            typed = [pointer.cast(dtype) for pointer, dtype in zip(pointers, call.native.dtypes)]
            with (
                k.open_sizes(lambda: self._symbol_table) if call.symbols else nullcontext(),
                k.thread_memory(self._context.address(Context.THREAD_MEMORY)) as memory,
            ):
                for phase in call.phases:
                    phase.emit(typed, 0, phase.tasks)
            self.thread_bytes = covering([self.thread_bytes, call.size(memory.size)])
            return
        is_routine = isinstance(step.instruction, Routine)
        pointers += [self._symbol_table if call.symbols else self._sizes(), *[self._context] * is_routine]
        for i, pointer in enumerate(pointers):
            self._table[i] = pointer
        with self._thread_memory(call.thread_bytes) if call.symbols and is_late(call.thread_bytes) else nullcontext():
            for number, phase in enumerate(call.phases):
                self._run_phase(call.native.phase_name(number), phase)
                if is_routine:
                    self._stop_if(self._context[Context.KERNEL_STATUS])

    @contextmanager
    def _thread_memory(self, size: Dim) -> Iterator[None]:
        """Gives each thread `size` bytes in the place of its part of the arena."""
        assert self._late_thread_memory is not None
        context, parts = self._context, self._list(self._late_thread_memory, size)
        parts.set_length(k.minimum(context[Context.THREADS], MAX_THREADS))
        usual = context[Context.THREAD_MEMORY], context[Context.THREAD_BYTES]
        context[Context.THREAD_MEMORY], context[Context.THREAD_BYTES] = parts.item(0).as_integer(), size
        yield
        context[Context.THREAD_MEMORY], context[Context.THREAD_BYTES] = usual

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
        match self._storage(step.source), self._storage(step.destination):
            case lists.List() as source, lists.List() as destination:
                if step.may_spoil_source:
                    destination.swap(source)
                else:
                    destination.fill(source.item(0), source.length)
            case k.Pointer() as source, lists.List() as destination:
                destination.fill(source, k.as_number(step.source.nbytes))
            case _, k.Pointer() as destination:
                k.copy_bytes(destination, self._pointer(step.source), step.destination.nbytes)
                if not is_fixed(step.destination.nbytes):
                    self._until_poll.value = self._until_poll.value - step.destination.nbytes // costs.BYTES_PER_CYCLE

    def _check(self, step: Assertion) -> None:
        self.checks.append(step.instruction)
        with k.when(self._pointer(step.holds)[0].eq(0), likely=False):
            for i, buffer in enumerate(step.shown):
                k.copy_bytes(self._records + 8 * i, self._pointer(buffer), buffer.nbytes)
            self._stop(len(self.checks))

    def _loop(self, step: Loop) -> None:
        collector = StringCollector(self._context) if _makes_strings(step) else None
        with k.forever():
            self._steps(step.test)
            k.leave_if(self._pointer(step.holds)[0].eq(0))
            self._steps(step.body)
            if collector:
                collector.collect(partial(self._carried_strings, step), self._stop_if)
            self._until_poll.value = self._until_poll.value - int(
                sum(self._cycles(x) if self._is_fixed(x) else _STEP_CYCLES for x in walk([step]))
            )
            with k.when(self._until_poll.value < 0, likely=False):
                self._until_poll.value = _CYCLES_BETWEEN_POLLS
                self._poll()

    def _carried_strings(self, loop: Loop) -> Iterator[tuple[k.Pointer, k.Number]]:
        for buffer, type in loop.carried:
            if holds(type, STRING):
                with k.open_sizes(self._sizes, self._late_sizes()):
                    storage = self._storage(buffer)
                    size = storage.length * storage.size if isinstance(storage, lists.List) else buffer.nbytes
                    count = k.as_number(size) // STRING.itemsize
                yield self._pointer(buffer), count

    def _poll(self) -> None:
        self._stop_if(k.call(self._context.address(Context.POLL), self._context, returns=I64))

    def _cost(self, step: Step) -> list[tuple[Dim, float]]:
        """Estimates a step's cycles, as a sum of sizes times factors."""
        if step in self._call:
            phases = self._call[step].phases
            return [(phase.work, phase.cycles / max(hint(phase.work), 1)) for phase in phases]
        moved = sum(buffer.nbytes for buffer in buffers_of(step) if not isinstance(buffer.type, ListType))
        return [(1, _STEP_CYCLES), (moved, 1 / costs.BYTES_PER_CYCLE)]

    def _cycles(self, step: Step) -> float:
        return sum(hint(size) * factor for size, factor in self._cost(step))

    def _is_fixed(self, step: Step) -> bool:
        if isinstance(step, Launch) and isinstance(step.instruction, HostCall):
            return False
        if step in self._call:
            return all(phase.is_fixed for phase in self._call[step].phases) and is_fixed(self._call[step].result_size)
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
