"""What a routine's kernel may ask of the call that it runs in: memory for strings, and whether time is up.

A kernel that gives up for either reason may leave its results unwritten, since the program stops right after it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tensorkiln.backends.cpu.abi import Context, Status, nanoseconds
from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import U8, U64

_STEPS_BETWEEN_CLOCKS = 1 << 18

_context: ContextVar[Callable[[], k.Pointer]] = ContextVar("context")
_buffers: ContextVar[k.Pointer] = ContextVar("buffers")


@contextmanager
def provided(load_context: Callable[[], k.Pointer]) -> Iterator[None]:
    previous = _context.set(load_context)
    try:
        yield
    finally:
        _context.reset(previous)


@contextmanager
def buffer_table(table: k.Pointer) -> Iterator[None]:
    previous = _buffers.set(table)
    try:
        yield
    finally:
        _buffers.reset(previous)


def buffer(position: k.Operand) -> k.Pointer:
    """Gives the bytes of one of the kernel's operands or results, which is chosen at run time."""
    return _buffers.get().address(position)


def allocate(size: k.Operand) -> k.Pointer:
    """Gives an even number of bytes that last until the call ends. Where there are none, the kernel returns."""
    context = call_context()
    memory = k.call(context.address(Context.ALLOCATE), context, size, returns=k.pointer_to(U8))
    with k.when(memory.is_null(), likely=False):
        k.return_()
    return memory


def run_out_of_memory_if(condition: k.Number) -> None:
    with k.when(condition, likely=False):
        _context.get()()[Context.KERNEL_STATUS] = Status.OUT_OF_MEMORY
        k.return_()


def allocate_lasting(size: k.Number) -> k.Pointer:
    """Gives zeros from `calloc`, which outlast the call but must fit its budget. Otherwise the kernel returns."""
    run_out_of_memory_if(size > _context.get()()[Context.LIST_BUDGET])
    memory = k.call("calloc", size, 1, returns=k.pointer_to(U8))
    run_out_of_memory_if(memory.is_null())
    return memory


def hash_secret() -> tuple[k.Number, k.Number]:
    """Gives two odd u64s that each process draws at random."""
    context = call_context()
    return k.convert(context[Context.HASH_SECRET] | 1, U64), k.convert(context[Context.HASH_SECRET_2] | 1, U64)


def call_context() -> k.Pointer:
    return _context.get()()


def return_if_late() -> None:
    """Leaves the function once the deadline has passed."""
    context = call_context()
    with k.when(context[Context.DEADLINE].ne(0)), k.when(nanoseconds() > context[Context.DEADLINE], likely=False):
        context[Context.KERNEL_STATUS] = Status.TIMED_OUT
        k.return_()


class Timeout:
    """Lets a kernel whose time is not linear in its operands' sizes heed the deadline. Make it outside the loops."""

    def __init__(self) -> None:
        self._steps = k.Variable(0)

    def spend(self, steps: k.Operand) -> None:
        """Counts work of a few cycles a step. Once the deadline has passed, the kernel returns."""
        self._steps.value = self._steps.value + steps
        with k.when(self._steps.value > _STEPS_BETWEEN_CLOCKS, likely=False):
            self._steps.value = 0
            return_if_late()
