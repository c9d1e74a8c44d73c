"""Spreads work that releases the GIL over a few short-lived threads.

ThreadPoolExecutor refuses work once the main thread has ended, which in a server may be long before the last request.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import copy_context
from queue import SimpleQueue
from typing import TypeVar

from tensorkiln import deadlines

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_with_helpers(function: Callable[[Item], Result], items: Iterable[Item], helpers: int) -> list[Result]:
    """The caller makes the items and then takes part, so it can finish alone. A failure drops those not yet begun."""
    jobs: SimpleQueue[tuple[int, Item] | None] = SimpleQueue()
    results: dict[int, Result] = {}
    failures: list[BaseException] = []

    def work() -> None:
        try:
            while (job := jobs.get()) and not failures:
                deadlines.check()
                results[job[0]] = function(job[1])
        except BaseException as error:
            failures.append(error)
        jobs.put(None)

    threads = [threading.Thread(target=copy_context().run, args=[work], daemon=True) for _ in range(helpers)]
    try:
        with suppress(RuntimeError):  # The process may start no more threads.
            for thread in threads:
                thread.start()
        for job in enumerate(items):
            jobs.put(job)
    except BaseException as error:
        failures.append(error)
    jobs.put(None)
    work()
    for thread in filter(threading.Thread.is_alive, threads):
        thread.join()
    try:
        if failures:
            raise failures[0]
    finally:
        failures.clear()  # or its traceback would be a cycle
    return [results[index] for index in range(len(results))]
