"""Runs an image: sends the arguments, walks the host's steps, and brings back the results."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.backends.gpu.driver import Block, Driver, GpuArray
from tensorkiln.backends.gpu.image import Batch, HostBranch, HostLoop, HostStep, Image, Resumable
from tensorkiln.backends.gpu.kernels.phases import Pause
from tensorkiln.backends.gpu.layout import ARENA, HEAP, ListHeader, Record
from tensorkiln.dtypes import I64, U8, Array
from tensorkiln.errors import ResourceExhaustedError
from tensorkiln.hlo import ListType, RefType, TensorType
from tensorkiln.hlo.evaluator import check_failure
from tensorkiln.support import memory
from tensorkiln.support.deadlines import timed_out
from tensorkiln.support.locks import pause_for_fork

_FIRST_HEAP_BYTES = 1 << 20


class Workspace:
    """The memory of one call at a time. A model's programs share it, so it is as large as the largest needs."""

    def __init__(self) -> None:
        self.arena: Block = None
        self.heap: Block = None
        self.arena_bytes = self.heap_bytes = 0


class LoadedImage:
    """Results at the positions `kept` stay on the device. Types are as the caller sees them: complex ones, too."""

    def __init__(
        self, image: Image, driver: Driver, results: Sequence[Any], kept: Collection[int], memory_limit: int | None
    ) -> None:
        self.driver, self.ports, self.stops, self.results, self.kept = driver, image.ports, image.stops, results, kept
        self._large = {at: results[at] for at, port in enumerate(self.ports.results) if port.place.block != ARENA}
        needed = self.ports.arena_bytes + sum(type.nbytes for type in self._large.values())
        if memory_limit and needed > memory_limit:
            raise memory.limit_exceeded(needed, memory_limit)
        self.list_budget = (memory_limit or 1 << 62) - needed
        self._kernels = driver.load(image.sources)
        self.constants = driver.hold(self.ports.constants)
        self.steps = self._prepared(image.steps)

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
        self, workspace: Workspace, arguments: Sequence[Any], weights: Sequence[Block], deadline: float | None
    ) -> list[Any]:
        """An argument may lie on either side. A ref on the host gets its new value even if the call fails."""
        driver, given = self.driver, list(zip(arguments, self.ports.arguments))
        held = {
            position: x if isinstance(x, GpuArray) else driver.hold(x)
            for position, (x, port) in enumerate(given)
            if port.place.block != ARENA
        }
        with driver.active():
            large = {position: GpuArray(driver, type.shape, type.dtype) for position, type in self._large.items()}
        call = _Call(self, workspace, [*(x.block for x in (*held.values(), *large.values())), *weights], deadline)
        try:
            call.send([(x, port.place.offset) for x, port in given if port.place.block == ARENA])
            call.run(self.steps)
            return call.receive(large)
        finally:
            for position, array in held.items():
                ref, port = given[position]
                if isinstance(port.type, RefType):
                    array.mirror = None
                    if ref is not array:
                        ref[...] = array.download()


class _Call:
    def __init__(self, image: LoadedImage, workspace: Workspace, others: list[Block], deadline: float | None) -> None:
        self._image, self._workspace, self._deadline = image, workspace, deadline
        self._driver, self._ports = image.driver, image.ports
        self._blocks = [None, None, image.constants.block, *others]
        self._parcel = np.zeros(self._ports.received_end, U8)  # the host's copy of the start of the arena
        self._record = self._parcel[self._ports.record : self._ports.sent_end].view(I64)

    def send(self, small: Sequence[tuple[Array | GpuArray, int]]) -> None:
        driver, ports, workspace = self._driver, self._ports, self._workspace
        with driver.active():
            if workspace.arena_bytes < ports.arena_bytes:
                workspace.arena, workspace.arena_bytes = None, 0
                workspace.arena, workspace.arena_bytes = driver.allocate(ports.arena_bytes), ports.arena_bytes
            if ports.has_lists and not workspace.heap_bytes:
                workspace.heap, workspace.heap_bytes = driver.allocate(_FIRST_HEAP_BYTES), _FIRST_HEAP_BYTES
            self._blocks[ARENA], self._blocks[HEAP] = workspace.arena, workspace.heap
            self._record[Record.HEAP_SIZE] = min(workspace.heap_bytes, self._image.list_budget)
            for x, offset in small:
                if not isinstance(x, GpuArray):
                    np.ndarray(x.shape, x.dtype, self._parcel, offset)[...] = x
            driver.upload(workspace.arena, 0, self._parcel[: ports.sent_end])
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
            match self._wait(self._ports.sent_end):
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

    def receive(self, large: Mapping[int, GpuArray]) -> list[Any]:
        self._wait(self._ports.received_end)
        results: list[Any] = []
        for position, (port, type) in enumerate(zip(self._ports.results, self._image.results)):
            stays, offset = position in self._image.kept, port.place.offset
            if isinstance(type, ListType):
                header = np.ndarray((len(ListHeader),), I64, self._parcel, offset).tolist()
                stacked = TensorType(type.element.dtype, (header[ListHeader.LENGTH], *type.element.shape))
                array = self._copied(stacked, HEAP, header[ListHeader.START])
            elif position in large or stays:
                array = large.get(position) or self._copied(type, ARENA, offset)
            else:
                results.append(np.ndarray(type.shape, type.dtype, self._parcel, offset).copy())
                continue
            results.append(array if stays else array.download())
        return results

    def _copied(self, type: TensorType, block: int, offset: int) -> GpuArray:
        with self._driver.active():
            array = GpuArray(self._driver, type.shape, type.dtype)
            self._driver.copy(array.block, 0, self._blocks[block], offset, array.nbytes)
        return array

    def _steer(self) -> int:
        self._wait(self._ports.sent_end)
        return int(self._record[Record.STEER])

    def _wait(self, end: int) -> Pause | None:
        """Brings back the arena from the record up to `end`. Raises the error of a check that has failed."""
        with self._driver.active():
            self._driver.download(self._parcel[self._ports.record : end], self._blocks[ARENA], self._ports.record)
        status = self._record[Record.STATUS]
        reason = self._image.stops[status - 1] if status else None
        if reason is None or isinstance(reason, Pause):
            return reason
        details = self._record[Record.DETAILS :]
        shown = [np.ndarray((), x.dtype, details.data, 8 * i) for i, x in enumerate(reason.operands[2:])]
        raise check_failure(reason.error, reason.message, reason.origin, shown)

    def _poll(self) -> None:
        pause_for_fork()
        if self._deadline is not None and time.monotonic() > self._deadline:
            raise timed_out()

    def _grow_heap(self, needed: int) -> None:
        driver, workspace, budget = self._driver, self._workspace, self._image.list_budget
        if needed > budget:
            raise ResourceExhaustedError(f"the request's lists need more than the {budget:,} bytes left")
        size = min(max(needed, 2 * workspace.heap_bytes), budget)
        with driver.active():
            heap = driver.allocate(size)
            driver.copy(heap, 0, workspace.heap, 0, int(self._record[Record.HEAP_USED]))
            self._blocks[HEAP], workspace.heap, workspace.heap_bytes = heap, heap, size
            self._record[Record.HEAP_SIZE] = size
            driver.upload(workspace.arena, self._ports.record, self._record)
