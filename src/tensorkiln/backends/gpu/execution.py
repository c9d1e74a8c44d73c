"""Runs a launch plan: sends the arguments, walks the host's steps, and brings back the results."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tensorkiln.backends.device_arrays import Tensor, on_host
from tensorkiln.backends.gpu.driver import Block, Driver, GpuArray
from tensorkiln.backends.gpu.kernels.phases import Pause
from tensorkiln.backends.gpu.launch_plan import Batch, HostBranch, HostLoop, HostStep, LaunchPlan, Resumable
from tensorkiln.backends.gpu.memory_map import ARENA, HEAP, Record
from tensorkiln.backends.lists import ListHeader
from tensorkiln.dtypes import I64, U8, DType
from tensorkiln.errors import ResourceExhaustedError
from tensorkiln.hlo import ListType, RefType, TensorType
from tensorkiln.hlo.sizes import fixed_shape
from tensorkiln.support import memory
from tensorkiln.support.deadlines import timed_out
from tensorkiln.support.locks import pause_for_fork

_FIRST_HEAP_BYTES = 1 << 20


class _ArrayType(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType


class Workspace:
    """The memory of one call at a time. A model's programs share it, so it is as large as the largest needs."""

    def __init__(self) -> None:
        self.arena: Block = None
        self.heap: Block = None
        self.arena_bytes = self.heap_bytes = 0


class LoadedPlan:
    """A launch plan with its kernels on the device. The results at the positions `kept` stay there.

    `results` has the types that the caller sees, which may be complex. For a list it has that of the elements.
    """

    def __init__(
        self,
        plan: LaunchPlan,
        driver: Driver,
        results: Sequence[TensorType],
        kept: Collection[int],
        memory_limit: int | None,
    ) -> None:
        self.driver, self.layout, self.stops, self.kept = driver, plan.layout, plan.stops, kept
        self.results = [_ArrayType(fixed_shape(x.shape), x.dtype) for x in results]
        self._large = {at: self.results[at] for at, slot in enumerate(self.layout.results) if slot.place.block != ARENA}
        needed = self.layout.arena_bytes + sum(math.prod(x.shape) * x.dtype.itemsize for x in self._large.values())
        if memory_limit and needed > memory_limit:
            raise memory.limit_exceeded(needed, memory_limit)
        self.list_budget = (memory_limit or 1 << 62) - needed
        self._kernels = driver.load(plan.sources)
        self.constants = driver.hold(self.layout.constants)
        self.steps = self._prepared(plan.steps)

    def _prepared(self, steps: Sequence[HostStep]) -> list[Callable[[_Call], None]]:
        return list(map(self._step, steps))

    def _step(self, step: HostStep) -> Callable[[_Call], None]:
        match step:
            case Batch():
                launch = self.driver.launcher(step.calls, self._kernels)
                return lambda call: call.launch(launch)
            case Resumable():
                launch = self.driver.launcher([step.call], self._kernels)
                return lambda call: call.launch_until_done(launch)
            case HostLoop():
                body = self._prepared(step.body)
                return lambda call: call.repeat(body)
            case HostBranch():
                branches = list(map(self._prepared, step.branches))
                return lambda call: call.choose(branches)

    def run(
        self, workspace: Workspace, arguments: Sequence[Tensor], weights: Sequence[Block], deadline: float | None
    ) -> list[Tensor]:
        """Makes one call, with arguments on either side. A ref on the host gets its new value even if it fails."""
        driver, given = self.driver, list(zip(arguments, self.layout.arguments))
        held = {
            position: x if isinstance(x, GpuArray) else driver.hold(on_host(x))
            for position, (x, slot) in enumerate(given)
            if slot.place.block != ARENA
        }
        with driver.active():
            large = {position: GpuArray(driver, type.shape, type.dtype) for position, type in self._large.items()}
        call = _Call(self, workspace, [*(x.block for x in (*held.values(), *large.values())), *weights], deadline)
        try:
            call.send([(x, slot.place.offset) for x, slot in given if slot.place.block == ARENA])
            call.run(self.steps)
            return call.receive(large)
        finally:
            for position, array in held.items():
                ref, slot = given[position]
                if isinstance(slot.type, RefType):
                    array.mirror = None
                    if isinstance(ref, np.ndarray):
                        ref[...] = array.download()


class _Call:
    def __init__(self, plan: LoadedPlan, workspace: Workspace, others: list[Block], deadline: float | None) -> None:
        self._plan, self._workspace, self._deadline = plan, workspace, deadline
        self._driver, self._layout = plan.driver, plan.layout
        self._blocks = [None, None, plan.constants.block, *others]
        self._parcel = np.zeros(self._layout.received_end, U8)  # the host's copy of the start of the arena
        self._record = self._parcel[self._layout.record : self._layout.sent_end].view(I64)

    def send(self, small: Sequence[tuple[Tensor, int]]) -> None:
        driver, layout, workspace = self._driver, self._layout, self._workspace
        with driver.active():
            if workspace.arena_bytes < layout.arena_bytes:
                workspace.arena, workspace.arena_bytes = None, 0
                workspace.arena, workspace.arena_bytes = driver.allocate(layout.arena_bytes), layout.arena_bytes
            if layout.has_lists and not workspace.heap_bytes:
                workspace.heap, workspace.heap_bytes = driver.allocate(_FIRST_HEAP_BYTES), _FIRST_HEAP_BYTES
            self._blocks[ARENA], self._blocks[HEAP] = workspace.arena, workspace.heap
            self._record[Record.HEAP_SIZE] = min(workspace.heap_bytes, self._plan.list_budget)
            for x, offset in small:
                if not isinstance(x, GpuArray):
                    np.ndarray(x.shape, x.dtype, self._parcel, offset)[...] = x
            driver.upload(workspace.arena, 0, self._parcel[: layout.sent_end])
            for x, offset in small:
                if isinstance(x, GpuArray):
                    driver.copy(workspace.arena, offset, x.block, 0, x.nbytes)

    def run(self, steps: Sequence[Callable[[_Call], None]]) -> None:
        for step in steps:
            step(self)

    def launch(self, launcher: Callable[[Sequence[Block]], None]) -> None:
        with self._driver.active():
            launcher(self._blocks)

    def launch_until_done(self, launcher: Callable[[Sequence[Block]], None]) -> None:
        while True:
            self.launch(launcher)
            match self._wait(self._layout.sent_end):
                case Pause.POLL:
                    self._poll()
                case Pause.GROW_HEAP:
                    self._grow_heap(int(self._record[Record.DETAILS]))
                case None:
                    return

    def repeat(self, body: Sequence[Callable[[_Call], None]]) -> None:
        while self._steer():
            self._poll()
            self.run(body)

    def choose(self, branches: Sequence[Sequence[Callable[[_Call], None]]]) -> None:
        index = self._steer()
        self.run(branches[index if 0 <= index < len(branches) else -1])

    def receive(self, large: Mapping[int, GpuArray]) -> list[Tensor]:
        self._wait(self._layout.received_end)
        results: list[Tensor] = []
        for position, (slot, type) in enumerate(zip(self._layout.results, self._plan.results)):
            stays, offset = position in self._plan.kept, slot.place.offset
            if isinstance(slot.type, ListType):
                header = np.ndarray((len(ListHeader),), I64, self._parcel, offset).tolist()
                stacked = _ArrayType((header[ListHeader.LENGTH], *type.shape), type.dtype)
                array = self._copied(stacked, HEAP, header[ListHeader.DATA])
            elif position in large or stays:
                array = large.get(position) or self._copied(type, ARENA, offset)
            else:
                results.append(np.ndarray(type.shape, type.dtype, self._parcel, offset).copy())
                continue
            results.append(array if stays else array.download())
        return results

    def _copied(self, type: _ArrayType, block: int, offset: int) -> GpuArray:
        with self._driver.active():
            array = GpuArray(self._driver, type.shape, type.dtype)
            self._driver.copy(array.block, 0, self._blocks[block], offset, array.nbytes)
        return array

    def _steer(self) -> int:
        self._wait(self._layout.sent_end)
        return int(self._record[Record.STEER])

    def _wait(self, end: int) -> Pause | None:
        """Brings back the arena from the record up to `end`. Raises the error of a check that has failed."""
        with self._driver.active():
            self._driver.download(self._parcel[self._layout.record : end], self._blocks[ARENA], self._layout.record)
        status = self._record[Record.STATUS]
        reason = self._plan.stops[status - 1] if status else None
        if reason is None or isinstance(reason, Pause):
            return reason
        details = self._record[Record.DETAILS :]
        shown = [np.ndarray((), dtype, details.data, 8 * i) for i, dtype in enumerate(reason.dtypes)]
        raise reason.failure(shown)

    def _poll(self) -> None:
        pause_for_fork()
        if self._deadline is not None and time.monotonic() > self._deadline:
            raise timed_out()

    def _grow_heap(self, needed: int) -> None:
        driver, workspace, budget = self._driver, self._workspace, self._plan.list_budget
        if needed > budget:
            raise ResourceExhaustedError(f"the request's lists need more than the {budget:,} bytes left")
        size = min(max(needed, 2 * workspace.heap_bytes), budget)
        with driver.active():
            heap = driver.allocate(size)
            driver.copy(heap, 0, workspace.heap, 0, int(self._record[Record.HEAP_USED]))
            self._blocks[HEAP], workspace.heap, workspace.heap_bytes = heap, heap, size
            self._record[Record.HEAP_SIZE] = size
            driver.upload(workspace.arena, self._layout.record, self._record)
