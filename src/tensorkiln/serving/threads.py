"""Runs blocking work for the event loop."""

from __future__ import annotations

import asyncio
import copy
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import TypeVar, cast

from tensorkiln.errors import OpError
from tensorkiln.serving.status import detached

Result = TypeVar("Result")


class Threads:
    """A pool whose queue, unlike an executor's, forgets work and its request as soon as the caller is cancelled."""

    def __init__(self, limit: int) -> None:
        self._started = self._busy = 0
        self._free = asyncio.Semaphore(limit)
        self._jobs: SimpleQueue[tuple[Callable[[], object], asyncio.Future[object]]] = SimpleQueue()

    async def run(self, work: Callable[[], Result]) -> Result:
        """Calls `work` on a thread once one is free. It raises only OpErrors."""
        await self._free.acquire()
        self._busy += 1
        if self._busy > self._started:
            self._started += 1
            threading.Thread(target=self._work, name="model", daemon=True).start()
        future = asyncio.get_running_loop().create_future()
        self._jobs.put((work, future))
        if isinstance(outcome := await future, OpError):
            raise copy.copy(outcome)  # The original is in this frame, so its traceback would be a cycle.
        return cast(Result, outcome)

    def _work(self) -> None:
        while True:
            self._do(*self._jobs.get())

    def _do(self, work: Callable[[], object], future: asyncio.Future[object]) -> None:
        try:
            outcome = work()
        except Exception as error:
            outcome = detached(error)
        future.get_loop().call_soon_threadsafe(self._finish, future, outcome)

    def _finish(self, future: asyncio.Future[object], outcome: object) -> None:
        self._busy -= 1
        self._free.release()
        if not future.done():
            future.set_result(outcome)
