"""Control of Python's cycle collector, and of the free memory that libraries keep."""

from __future__ import annotations

import ctypes
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tensorkiln.support.locks import forks_postponed

# For each open GPU, a function that gives back its unused memory.
pools: list[Callable[[], None]] = []


@contextmanager
def paused() -> Iterator[None]:
    """For loading and compiling, which make many objects and little cyclic garbage: collecting only slows them.

    A fork waits for its end, or the child would never collect again.
    """
    with forks_postponed():
        was_enabled = gc.isenabled()
        try:
            gc.disable()
            yield
        finally:
            if was_enabled:
                gc.enable()


def return_free_memory() -> None:
    """glibc keeps freed blocks for later, and the process would look as large as ever."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    for empty in pools:
        empty()
