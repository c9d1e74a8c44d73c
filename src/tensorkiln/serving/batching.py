"""Queues tasks that can share a batch, and starts each batch once it is full or has waited long enough."""

from __future__ import annotations

import asyncio
import copy
import time
from collections import deque
from collections.abc import Hashable
from dataclasses import field
from functools import partial
from typing import NamedTuple

import numpy as np

from tensorkiln.errors import FailedPreconditionError, InvalidArgumentError, OpError, ResourceExhaustedError
from tensorkiln.serving.batches import Member, run_batch
from tensorkiln.serving.calls import Context, Task, Tensors
from tensorkiln.serving.config import BatchingParameters
from tensorkiln.serving.metrics import Metrics
from tensorkiln.serving.models.servable import Servable
from tensorkiln.serving.threads import Threads
from tensorkiln.support.records import dataclass

_MAX_THREADS = 256


class _Waiting(NamedTuple):
    member: Member
    since: float
    outcome: asyncio.Future[Tensors | OpError]


@dataclass
class _Queue:
    servable: Servable
    parameters: BatchingParameters
    waiting: deque[_Waiting] = field(default_factory=deque)
    rows: int = 0
    timer: asyncio.TimerHandle | None = None

    def take_batch(self) -> list[_Waiting]:
        """Takes out the first batch, without the members whose clients have gone."""
        batch, room = [], self.parameters.max_batch_size
        while self.waiting and self.waiting[0].member.rows <= room:
            first = self.waiting.popleft()
            self.rows -= first.member.rows
            if not first.outcome.done():
                batch.append(first)
                room -= first.member.rows
        return batch


class Batcher:
    """Only the event loop may use it."""

    def __init__(self, metrics: Metrics | None) -> None:
        self._metrics, self._threads = metrics, Threads(_MAX_THREADS)
        self._queues: dict[Hashable, _Queue] = {}  # those that are not empty, in the order of their turns
        self._running: set[asyncio.Task[None]] = set()

    @staticmethod
    def takes(task: Task) -> bool:
        """Tells whether the inputs share a first axis that is not empty."""
        sizes = {x.shape[:1] for x in task.inputs.values()}
        return len(sizes) == 1 and sizes.isdisjoint([(), (0,)])

    async def run(self, servable: Servable, task: Task, context: Context) -> Tensors:
        parameters, rows = servable.batching, len(next(iter(task.inputs.values())))
        assert parameters
        if rows > parameters.max_task_size:
            raise InvalidArgumentError(
                f"Task size {rows} is larger than maximum input batch size {parameters.max_task_size}"
            )
        outcomes = self._enqueue(servable, parameters, Member(task, rows, context))
        try:
            parts = [_outputs(await outcome) for outcome in outcomes]
        finally:
            for outcome in outcomes:
                outcome.cancel()
        try:
            return parts[0] if len(parts) == 1 else {key: np.concatenate([x[key] for x in parts]) for key in parts[0]}
        except ValueError:
            raise FailedPreconditionError("the outputs of a task that was split cannot be joined") from None

    def _enqueue(
        self, servable: Servable, parameters: BatchingParameters, member: Member
    ) -> list[asyncio.Future[Tensors | OpError]]:
        task, rows, context = member
        forms = [(key, x.dtype, x.ndim if parameters.pads_inputs else x.shape[1:]) for key, x in task.inputs.items()]
        key = servable, task.signature, task.outputs, frozenset(forms)
        queue, step = self._queues.get(key) or _Queue(servable, parameters), parameters.max_batch_size
        if queue.rows and queue.rows + rows > parameters.max_enqueued_batches * step:
            raise ResourceExhaustedError("The batch scheduling queue to which this task was submitted is full")
        self._queues[key], outcomes = queue, []
        for start in range(0, rows, step):
            part = task._replace(inputs={key: x[start : start + step] for key, x in task.inputs.items()})
            outcomes.append(asyncio.get_running_loop().create_future())
            queue.waiting.append(
                _Waiting(Member(part, min(step, rows - start), context), time.monotonic(), outcomes[-1])
            )
        queue.rows += rows
        self._dispatch(key, queue)
        return outcomes

    def _dispatch(self, key: Hashable, queue: _Queue) -> None:
        """Starts the queue's batches that are due, and sets a timer for the next."""
        parameters, loop = queue.parameters, asyncio.get_running_loop()
        while queue.waiting and len(self._running) < parameters.threads:
            delay = queue.waiting[0].since + parameters.timeout - time.monotonic()
            if delay > 0 and queue.rows < parameters.max_batch_size:
                queue.timer = queue.timer or loop.call_later(delay, self._time_is_up, key, queue)
                return
            if queue.timer:
                queue.timer.cancel()
            queue.timer = None
            if batch := queue.take_batch():
                self._running.add(running := loop.create_task(self._run_batch(queue, batch)))
                running.add_done_callback(self._thread_is_free)
            del self._queues[key]
            if queue.waiting:
                self._queues[key] = queue

    def _time_is_up(self, key: Hashable, queue: _Queue) -> None:
        queue.timer = None
        self._dispatch(key, queue)

    def _thread_is_free(self, ended: asyncio.Task[None]) -> None:
        self._running.remove(ended)
        for key, queue in list(self._queues.items()):
            self._dispatch(key, queue)

    async def _run_batch(self, queue: _Queue, batch: list[_Waiting]) -> None:
        started, members = time.monotonic(), [x.member for x in batch]
        if self._metrics:
            self._metrics.record_batch(sum(x.rows for x in members), [started - x.since for x in batch])
        outcomes = await self._threads.run(partial(run_batch, queue.servable, members, queue.parameters.allowed_sizes))
        for waiting, outcome in zip(batch, outcomes):
            waiting.member.context.runtime = time.monotonic() - started
            if not waiting.outcome.done():
                waiting.outcome.set_result(outcome)


def _outputs(outcome: Tensors | OpError) -> Tensors:
    if isinstance(outcome, OpError):
        raise copy.copy(outcome)
    return outcome
