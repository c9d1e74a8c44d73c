"""Controls Python's cycle collector, and the free memory that libraries keep."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tensorkiln.support import libc
from tensorkiln.support.helper_threads import has_other_application_threads
from tensorkiln.support.locks import forks_postponed

# For each open GPU, a function that gives back its unused memory.
pools: list[Callable[[], None]] = []


@contextmanager
def paused() -> Iterator[None]:
    """Postpones forks, and turns the cycle collector off if the application has no other thread.

    Loading and compiling make many objects and little cyclic garbage, so collecting only slows them. But the switch
    is the whole process's, and other threads' garbage would pile up meanwhile.
    """
    with forks_postponed():
        turns_off = gc.isenabled() and not has_other_application_threads()
        try:
            if turns_off:
                gc.disable()
            yield
        finally:
            if turns_off:
                gc.enable()


def promote_all() -> None:
    """Moves all objects to the oldest generation unexamined. After an import, examining them would find no garbage."""
    if not gc.get_freeze_count():  # What the application has frozen must stay so.
        gc.freeze()
        gc.unfreeze()


def return_free_memory() -> None:
    """Returns to the system the freed memory that the C library and the GPUs' drivers keep for later."""
    libc.trim_heap()
    for release in pools:
        release()
