"""Arrays that only one thread sees and that may be too large for its stack."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tensorkiln.codegen.loops.values import Pointer, stack_array
from tensorkiln.dtypes import DType
from tensorkiln.hlo.sizes import Dim, natural, round_up
from tensorkiln.support.records import dataclass

# Up to this size an array stays on the stack, where LLVM can turn it into registers.
_MAX_STACK_ARRAY_BYTES = 1024
# No two threads share a pair of cache lines, and no vector lies across two lines.
_ALIGNMENT = 128


@dataclass
class ThreadMemory:
    """The running thread's part of the arena, and how many of its bytes have been given out."""

    start: Pointer
    size: Dim = 0


_current: ContextVar[ThreadMemory] = ContextVar("thread_memory")


@contextmanager
def thread_memory(start: Pointer) -> Iterator[ThreadMemory]:
    """Makes `thread_array` allocate from the bytes at `start`."""
    previous = _current.set(ThreadMemory(start))
    try:
        yield _current.get()
    finally:
        _current.reset(previous)


def thread_array(dtype: DType, length: Dim) -> Pointer:
    """Allocates uninitialised memory that lasts until the kernel returns."""
    size = length * dtype.itemsize
    if isinstance(length, int) and length * dtype.itemsize <= _MAX_STACK_ARRAY_BYTES:
        return stack_array(dtype, length)
    memory = _current.get()
    offset, memory.size = memory.size, memory.size + round_up(natural(size), _ALIGNMENT)
    return (memory.start + offset).cast(dtype)
