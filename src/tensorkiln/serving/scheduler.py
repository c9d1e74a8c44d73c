"""Decides where each request runs: at once on the event loop, on a thread, or in a batch. It also bounds the queue."""

from __future__ import annotations

import asyncio
import time
from functools import partial

from tensorkiln.errors import ResourceExhaustedError
from tensorkiln.serving.batching import Batcher
from tensorkiln.serving.calls import BRIEF_BYTES, Call, Context, Decode, WouldBlockError
from tensorkiln.serving.metrics import Metrics
from tensorkiln.serving.options import Options
from tensorkiln.serving.status import Code
from tensorkiln.serving.threads import Threads


class Scheduler:
    """Only the event loop may use it."""

    def __init__(self, options: Options, threads: int, metrics: Metrics | None) -> None:
        self._options, self._metrics, self._threads = options, metrics, Threads(threads)
        self._batcher = Batcher(metrics) if options.enable_batching else None
        self._queued = self._held_bytes = 0
        self.in_flight = 0
        self.is_draining = False

    def begin(self, timeout: float | None) -> Context:
        self.in_flight += 1
        return Context(timeout)

    def end(self, context: Context, api: str, entrypoint: str, code: Code) -> None:
        self.in_flight -= 1
        self._held_bytes -= context.held_bytes
        if self._metrics:
            self._metrics.record_request(context, api, entrypoint, code)

    def hold(self, context: Context, size: int) -> None:
        """Counts `size` more bytes until the request ends. A lone request always fits."""
        if self._held_bytes + size > self._options.max_queued_bytes and self._held_bytes > context.held_bytes:
            raise _queue_is_full(f"{self._options.max_queued_bytes:,} bytes", "max_queued_bytes")
        self._held_bytes += size
        context.held_bytes += size

    async def answer(self, decode: Decode, context: Context) -> bytes:
        """Decodes, runs and encodes a request whose bytes are held."""
        try:
            call = decode(context) if context.held_bytes <= BRIEF_BYTES else None
        except WouldBlockError:
            call = None
        if call and not call.tasks:
            return call.encode()
        if call and not self._batcher and len(call.tasks) == 1:
            started = time.monotonic()
            if outputs := call.servable.run_if_brief(call.tasks[0]):
                context.runtime = time.monotonic() - started
                return call.encode(outputs)
        if self._queued >= self._options.max_queued_requests:
            raise _queue_is_full(f"{self._queued:,} requests", "max_queued_requests")
        self._queued += 1
        context.may_block = True
        try:
            async with asyncio.timeout(context.time_left()):
                if self._batcher:
                    return await self._in_batches(self._batcher, call, decode, context)
                return await self._threads.run(lambda: _run(call or decode(context), context))
        finally:
            self._queued -= 1

    async def _in_batches(self, batcher: Batcher, call: Call | None, decode: Decode, context: Context) -> bytes:
        call = call or await self._threads.run(partial(decode, context))
        self.hold(context, sum(x.nbytes for task in call.tasks for x in task.inputs.values()))
        if not all(map(batcher.takes, call.tasks)):
            return await self._threads.run(partial(_run, call, context))
        outputs = [await batcher.run(call.servable, task, context) for task in call.tasks]
        if sum(x.nbytes for tensors in outputs for x in tensors.values()) <= BRIEF_BYTES:
            return call.encode(*outputs)
        return await self._threads.run(partial(call.encode, *outputs))


def _run(call: Call, context: Context) -> bytes:
    started = time.monotonic()
    outputs = [call.servable.run(task, context.time_left()) for task in call.tasks]
    context.runtime = time.monotonic() - started
    return call.encode(*outputs)


def _queue_is_full(content: str, flag: str) -> ResourceExhaustedError:
    return ResourceExhaustedError(f"the server's queue is full, with {content}", hint=f"try later, or raise --{flag}")
