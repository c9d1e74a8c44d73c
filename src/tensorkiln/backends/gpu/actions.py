"""Expands a schedule into the phases of its kernels, each with the places that it works on."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from tensorkiln.backends.checks import CheckMessage
from tensorkiln.backends.gpu.kernels import kernel_for
from tensorkiln.backends.gpu.kernels.bookkeeping import check_kernel, copy_kernel, steering_kernel
from tensorkiln.backends.gpu.kernels.lists import list_copy_kernel
from tensorkiln.backends.gpu.kernels.phases import Capabilities, Kernel, Phase, Tasks
from tensorkiln.backends.gpu.memory_map import HEAP, MemoryMap, Place, argument_types, size_of
from tensorkiln.codegen import storage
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
from tensorkiln.dtypes import I32, I64, U8, DType
from tensorkiln.hlo import Computation, ListType, Origin, RefType
from tensorkiln.support import deadlines
from tensorkiln.support.records import dataclass

# OpenCL promises only 1024 bytes of parameters, and the rest of those are for offsets and scalars.
MAX_BLOCKS = 64
_MAX_INPUT_BLOCKS = 48


@dataclass(frozen=True)
class Action:
    phase: Phase
    places: Sequence[Place]
    dtypes: Sequence[DType]  # of what lies there
    # Whether it must not run once the program has stopped. Any other work is harmless, whatever its operands hold.
    is_guarded: bool = False
    origin: Origin | None = None


@dataclass(frozen=True)
class Repeat:
    test: Sequence[Item]
    holds: Place
    body: Sequence[Item]


@dataclass(frozen=True)
class Choice:
    index: Place
    branches: Sequence[Sequence[Item]]


Item: TypeAlias = Action | Repeat | Choice


def actions_in(items: Sequence[Item]) -> Iterator[Action]:
    for item in items:
        if isinstance(item, Action):
            yield item
        else:
            for nested in (item.test, item.body) if isinstance(item, Repeat) else item.branches:
                yield from actions_in(nested)


def blocks_in(items: Sequence[Item]) -> set[int]:
    blocks: set[int] = set()
    for item in items:
        match item:
            case Action():
                blocks.update(place.block for place in item.places)
            case Repeat():
                blocks |= {item.holds.block} | blocks_in([*item.test, *item.body])
            case Choice():
                blocks = blocks.union([item.index.block], *map(blocks_in, item.branches))
    return blocks


def steering(item: Repeat | Choice, record: Place) -> Action:
    """Hands the host the predicate or the index."""
    place, dtype = (item.holds, U8) if isinstance(item, Repeat) else (item.index, I32)
    return Action(steering_kernel().phases[0], [place, record], [dtype, I64])


def expand(request: Computation, schedule: Schedule, capabilities: Capabilities) -> tuple[list[Item], MemoryMap]:
    refs = {index for index, type in enumerate(argument_types(request)) if isinstance(type, RefType)}
    schedule = replace(schedule, steps=list(_with_few_blocks(schedule.steps)))
    simple = [step for step in walk(schedule.steps) if isinstance(step, Launch | Copy | Assertion)]
    kernels: dict[Step, Kernel] = {step: _kernel(step, capabilities, _writes(step, refs)) for step in simple}
    scratch = {step: list(map(Buffer, kernel.scratch)) for step, kernel in kernels.items()}
    memory_map = MemoryMap(request, schedule, scratch)

    def items(steps: Sequence[Step]) -> list[Item]:
        return [item for step in steps for item in items_of(step)]

    def items_of(step: Step) -> Sequence[Item]:
        if isinstance(step, Loop):
            return [Repeat(items(step.test), memory_map[step.holds], items(step.body))]
        if isinstance(step, Branch):
            return [Choice(memory_map[step.index], list(map(items, step.branches)))]
        assert not isinstance(step, Definition)
        buffers = [*buffers_of(step), *scratch[step]]
        places, dtypes = [memory_map[x] for x in buffers], [*_dtypes(step), *(x.dtype for x in kernels[step].scratch)]
        if has_lists := any(isinstance(x.type, ListType) for x in buffers):
            places, dtypes = [*places, memory_map.record, Place(HEAP)], [*dtypes, I64, U8]
        is_guarded = has_lists or _writes(step, refs)
        origin = None if isinstance(step, Copy) else step.instruction.origin
        phases = [x for x in kernels[step].phases if not isinstance(x, Tasks) or x.count]
        return [Action(x, places, list(map(storage.memory_dtype, dtypes)), is_guarded, origin) for x in phases]

    return items(schedule.steps), memory_map


def _kernel(step: Launch | Copy | Assertion, capabilities: Capabilities, writes_variable: bool) -> Kernel:
    deadlines.check()
    if isinstance(step, Launch):
        return kernel_for(step.instruction, capabilities, writes_variable)
    if isinstance(step, Assertion):
        return check_kernel(CheckMessage.of(step.instruction))
    if isinstance(step.source.type, ListType):
        return list_copy_kernel(step.source.type, step.may_spoil_source)
    return copy_kernel(size_of(step.source))


def _dtypes(step: Launch | Copy | Assertion) -> list[DType]:
    """Gives the dtype of each buffer that a step touches. Its own type will not do, as others pass through it."""
    if isinstance(step, Copy):
        return [I64, I64]
    it = step.instruction
    values = it.operands[1:] if isinstance(step, Assertion) else (*it.operands, *it.unpack())
    return [I64 if isinstance(x.type, ListType) else x.dtype for x in values]


def _writes(step: Step, refs: Collection[int]) -> bool:
    written = step.outputs if isinstance(step, Launch) else [step.destination] if isinstance(step, Copy) else []
    return any(buffer.space is Space.ARGUMENT and buffer.index in refs for buffer in written)


def _with_few_blocks(steps: Sequence[Step]) -> Iterator[Step]:
    """Copies some arguments, results or weights to the arena, where a kernel would read too many of them."""

    def staged(inputs: Sequence[Buffer], kept: Collection[Buffer]) -> dict[Buffer, Buffer]:
        outside = [x for x in dict.fromkeys(inputs) if x.space is not Space.TEMPORARY and x not in kept]
        return {x: Buffer(x.type) for x in outside[_MAX_INPUT_BLOCKS:]}

    for step in steps:
        match step:
            case Loop():
                yield Loop(list(_with_few_blocks(step.test)), step.holds, list(_with_few_blocks(step.body)))
            case Branch():
                yield Branch(step.index, [list(_with_few_blocks(branch)) for branch in step.branches])
            case Launch():
                copies = staged(step.inputs, step.outputs)
                yield from (Copy(*pair) for pair in copies.items())
                yield replace(step, inputs=[copies.get(x, x) for x in step.inputs])
            case Assertion():
                copies = staged(step.shown, ())
                yield from (Copy(*pair) for pair in copies.items())
                yield replace(step, shown=[copies.get(x, x) for x in step.shown])
            case _:
                yield step
