"""Spreads work that releases the GIL over a few short-lived threads.

ThreadPoolExecutor refuses work once the main thread has ended, which in a server may be long before the last request.
"""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import copy_context
from queue import SimpleQueue
from typing import TypeVar

from tensorkiln.support import deadlines
from tensorkiln.support.locks import Lock

Item = TypeVar("Item")
Result = TypeVar("Result")

# LLVM's analyses recurse deeply, and the caller's stack, like the default for new threads, may be only 128 KiB.
_STACK_BYTES = 16 << 20
_stack_size_lock = Lock()


class HelperThread(threading.Thread):
    """A thread of tensorkiln's own, which lives only while the thread that started it waits or compiles."""


def has_other_application_threads() -> bool:
    """Tells whether Python has any thread besides this one and tensorkiln's helpers."""
    me = threading.get_ident()
    return any(thread.ident != me and not isinstance(thread, HelperThread) for thread in threading.enumerate())


def _start(work: Callable[[], None], count: int) -> list[threading.Thread]:
    """Starts `count` threads with large stacks, or as many as the process may."""
    threads: list[threading.Thread] = []
    with _stack_size_lock:
        previous = threading.stack_size(_STACK_BYTES)
        try:
            with suppress(RuntimeError):
                for _ in range(count):
                    thread = HelperThread(target=copy_context().run, args=[work], daemon=True)
                    thread.start()
                    threads.append(thread)
        finally:
            threading.stack_size(previous)
    return threads


def map_with_helpers(function: Callable[[Item], Result], items: Iterable[Item], helpers: int) -> list[Result]:
    """Maps `function` over `items` on `helpers` threads, and raises the first failure.

    The caller produces the items, and works on them only if no thread could start. A failure drops the rest.
    """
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

    threads: list[threading.Thread] = []
    try:
        threads = _start(work, helpers)
        for job in enumerate(items):
            jobs.put(job)
        jobs.put(None)
        if not threads:
            work()
        for thread in threads:
            thread.join()
    except BaseException as error:
        failures.append(error)
        jobs.put(None)
        for thread in threads:
            thread.join()
    try:
        if failures:
            raise failures[0]
    finally:
        failures.clear()  # or its traceback would be a cycle
    return [results[index] for index in range(len(results))]


def on_helper(work: Callable[[], Result]) -> Result:
    """Calls `work` on a large stack, and waits for it."""
    return map_with_helpers(operator.call, [work], 1)[0]
