"""How generated code and its caller meet: `s64 entry(context*, buffers**)`.

`buffers` holds the arguments' addresses and then the results'. The code has no globals and no baked addresses.
"""

from __future__ import annotations

from enum import IntEnum, auto

from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import I32, I64

ENTRY = "entry"
_CLOCK_MONOTONIC = 1


class Context(IntEnum):
    """The 64-bit fields of a context, which serves one call at a time."""

    ARENA = 0
    RECORDS = auto()  # a failed check's scalars, then the list headers; zeros before the first call
    WEIGHTS = auto()  # a table of addresses
    SIZES = auto()  # a table of the symbols' values
    THREADS = auto()
    THREAD_MEMORY = auto()  # a part for each thread, the caller's first
    THREAD_BYTES = auto()  # of each such part
    POOL = auto()
    PARALLEL_FOR = auto()  # (context, kernel, buffers, tasks, grain, threads)
    POLL = auto()  # (context) -> status; called from loops every few milliseconds
    LIST_BUDGET = auto()  # the bytes that lists, strings and tensors of late sizes may still take
    KERNEL_STATUS = auto()  # set by a routine that has had to give up
    DEADLINE = auto()  # nanoseconds on the monotonic clock, or 0
    HASH_SECRET = auto()  # and the next: random bits, on which no result depends
    HASH_SECRET_2 = auto()
    TIMERS = auto()  # used only by code that is built for a profile
    # The rest is for the Python caller and its POLL.
    ENTRY = auto()
    ALLOCATE = auto()  # (context, bytes) -> memory for strings that lasts until the call ends, or null
    HEAP_LOCK = auto()
    HEAP_CHUNK = auto()  # the newest
    HEAP_USED = auto()  # bytes of that chunk
    HEAP_BYTES = auto()  # of all chunks
    NEXT_SIGNAL_CHECK = auto()
    THREAD_STATE = auto()
    PAUSE_FOR_FORK = auto()  # the Python function
    HOST_CALL = auto()  # (context, table) -> status; see runtime/host_calls.py
    HOST_CALLER = auto()  # the Python function to which that hands the table
    BUFFERS = auto()  # the table itself starts here


class Status(IntEnum):
    """What `entry` returns. A failed check returns its number, from 1, and leaves its scalars in the records."""

    OK = 0
    TIMED_OUT = -1
    INTERRUPTED = -2
    OUT_OF_MEMORY = -3


def nanoseconds() -> k.Number:
    """The monotonic clock."""
    time = k.stack_array(I64, 2)
    k.call("clock_gettime", k.constant(_CLOCK_MONOTONIC, I32), time)
    return time[0] * 1_000_000_000 + time[1]
