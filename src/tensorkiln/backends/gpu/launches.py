"""Decides which actions share a kernel and what is left to the host, and prints the kernels."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np

from tensorkiln.backends.gpu import single_group
from tensorkiln.backends.gpu.actions import MAX_BLOCKS, Action, Item, Repeat, actions_in, blocks_in, steering
from tensorkiln.backends.gpu.kernels.phases import (
    ENOUGH_THREADS,
    GROUP_SIZE,
    Capabilities,
    Gemm,
    Groups,
    Pause,
    Stop,
    Tasks,
    Threads,
    index_of,
)
from tensorkiln.backends.gpu.launch_plan import (
    Batch,
    Call,
    HostBranch,
    HostLoop,
    HostStep,
    KernelCall,
    LaunchPlan,
    LibraryCall,
    Resumable,
)
from tensorkiln.backends.gpu.memory_map import ARENA, CONSTANTS, MemoryMap, Place, Record
from tensorkiln.backends.gpu.printer import print_kernel
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Index
from tensorkiln.codegen.loops import groups
from tensorkiln.dtypes import F32, I64, U8
from tensorkiln.errors import UnimplementedError
from tensorkiln.hlo.sizes import ceil_divide
from tensorkiln.support import deadlines
from tensorkiln.support.buffers import ALIGNMENT

# These bound the time to compile one kernel.
_MAX_SHARED_ACTIONS = 48
_MAX_LOOP_ACTIONS = 256
# A kernel with more operands than this has their offsets built in, and so is not shared.
_MAX_OFFSETS = 56


def plan_launches(items: Sequence[Item], memory_map: MemoryMap, capabilities: Capabilities) -> LaunchPlan:
    builder = _Builder(memory_map.record, capabilities)
    steps = builder.steps(items)
    return LaunchPlan(builder.sources, steps, builder.stops, memory_map.layout)


def _fits_one_group(item: Item) -> bool:
    actions = list(actions_in([item]))
    return (
        len(actions) <= _MAX_LOOP_ACTIONS
        and len(blocks_in([item])) < MAX_BLOCKS
        and all(map(single_group.is_small, actions))
    )


class _Builder:
    def __init__(self, record: Place, capabilities: Capabilities) -> None:
        self.sources: dict[str, str] = {}
        self.stops: list[Stop] = []
        self._record, self._capabilities = record, capabilities

    def steps(self, items: Sequence[Item]) -> list[HostStep]:
        steps: list[HostStep] = []
        for part in self._parts(self._steered(items)):
            if isinstance(part, Batch) and steps and isinstance(steps[-1], Batch):
                steps[-1] = Batch([*steps[-1].calls, *part.calls])
            else:
                steps.append(part)
        return steps

    def _steered(self, items: Sequence[Item]) -> Iterator[Item]:
        """Puts what the host must know before each loop or branch that it runs."""
        for item in items:
            if not isinstance(item, Action) and not _fits_one_group(item):
                yield from self._steered(item.test if isinstance(item, Repeat) else ())
                yield steering(item, self._record)
            yield item

    def _parts(self, items: Iterator[Item]) -> Iterator[HostStep]:
        small: list[Item] = []
        for item in items:
            fits = _fits_one_group(item)
            joined = [*small, item]
            is_full = len(blocks_in(joined)) >= MAX_BLOCKS or len(list(actions_in(joined))) > _MAX_SHARED_ACTIONS
            if small and (is_full or not fits):
                yield self._single_group(small)
                small = []
            if fits:
                small.append(item)
            elif isinstance(item, Action):
                yield Batch(self._calls(item))
            elif isinstance(item, Repeat):
                yield HostLoop(self.steps([*item.body, *item.test, steering(item, self._record)]))
            else:
                yield HostBranch(list(map(self.steps, item.branches)))
        if small:
            yield self._single_group(small)

    def _single_group(self, items: Sequence[Item]) -> Batch | Resumable:
        blocks, first_stop = sorted({ARENA, *blocks_in(items)}), len(self.stops)
        threads = 1 if self._capabilities.is_cpu else single_group.thread_count(items)
        with k.function("", [k.pointer_to(U8)] * len(blocks)) as function:
            bases = dict(zip(blocks, function.parameters))
            single_group.SingleGroup(
                threads, lambda place: bases[place.block] + place.offset, self._record, self.stops
            ).emit(items)
        call = KernelCall(self._named(function, threads, items), 1, threads, blocks, ())
        return Resumable(call) if any(isinstance(x, Pause) for x in self.stops[first_stop:]) else Batch([call])

    def _calls(self, action: Action) -> list[Call]:
        phase = action.phase
        if isinstance(phase, Gemm):
            starts = [
                (action.places[x.buffer], x.start * F32.itemsize) for x in (phase.left, phase.right, phase.result)
            ]
            return [LibraryCall(phase, [Place(place.block, place.offset + start) for place, start in starts])]
        if isinstance(phase, Tasks):
            phase = _in_groups(phase)
        assert isinstance(phase, Groups)
        places = [*action.places, self._record] if action.is_guarded else action.places
        blocks = list(dict.fromkeys(place.block for place in places))
        # Offsets are parameters, so that layers that are alike share a kernel.
        movable = [i for i, x in enumerate(places) if x.block in (ARENA, CONSTANTS) and len(places) <= _MAX_OFFSETS]
        kinds = [k.pointer_to(U8)] * len(blocks) + [k.Kind(I64)] * (len(movable) + len(phase.rounds[0]) - 1)
        with k.function("", kinds) as function:
            parameters = iter(function.parameters)
            bases = dict(zip(blocks, parameters))
            given = {i: offset * ALIGNMENT for i, offset in zip(movable, parameters)}
            pointers = [bases[place.block] + given.get(i, place.offset) for i, place in enumerate(places)]
            if action.is_guarded:
                with k.when(pointers[-1].cast(I64)[Record.STATUS].ne(0)):
                    k.return_()
            typed = [pointer.cast(dtype) for pointer, dtype in zip(pointers, action.dtypes)]
            phase.emit(typed, groups.group_number(), index_of(groups.thread_number(), phase.size), *parameters)
        name, offsets = self._named(function, phase.size, [action]), [places[i].offset // ALIGNMENT for i in movable]
        return [
            KernelCall(name, count, phase.size, blocks, [*map(np.int64, (*offsets, *rest))])
            for count, *rest in phase.rounds
        ]

    def _named(self, function: k.Function, threads: int, items: Sequence[Item]) -> str:
        deadlines.check()
        text = print_kernel(function)
        if not self._capabilities.has_f64 and "f64" in text:
            origin = next((x.origin for x in actions_in(items) if x.origin), None)
            raise UnimplementedError("this needs float64 arithmetic, which the device lacks", node=origin)
        name = f"kernel_{hashlib.sha256(f'{threads}{text}'.encode()).hexdigest()[:24]}"
        self.sources[name] = f"KERNEL({threads}) {name}{text}"
        return name


def _in_groups(tasks: Tasks) -> Groups:
    count = ceil_divide(ENOUGH_THREADS if tasks.is_growing else tasks.count, GROUP_SIZE)

    def emit(pointers: Sequence[k.Pointer], group: k.Number, thread: Index) -> None:
        tasks.emit(pointers, Threads(index_of(group, count) * GROUP_SIZE + thread, count * GROUP_SIZE))

    return Groups(GROUP_SIZE, [(count,)], emit)
