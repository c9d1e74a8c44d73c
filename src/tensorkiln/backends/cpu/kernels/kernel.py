"""What a CPU kernel is: phases that run one after another, each a range of independent tasks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorkiln.backends.cpu.abi import address_at
from tensorkiln.backends.cpu.llvm.llvm_printer import print_module
from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import I64, U8, DType
from tensorkiln.support.locks import cached_property
from tensorkiln.support.target import Target

# Given pointers to the operands, the results and then the scratch memory, emits the tasks from `begin` up to `end`.
# Tensors' pointers have their storage dtype, and the scratch pointer is to bytes. `begin` and `end` are Python ints
# where they are known, and otherwise s64 values.
Emitter = Callable[[Sequence[k.Pointer], k.Operand, k.Operand], None]

# The most that the kernels of a chain may hand on to each other, in each thread's memory.
MAX_WINDOW_BYTES = 768 << 10


@dataclass(frozen=True)
class Phase:
    """Tasks may run in any order, on any thread. So that answers never vary, they do not depend on the thread count."""

    tasks: int
    cycles: float  # a rough total for all tasks, which decides whether threads are worth waking
    emit: Emitter
    grains: int = 48  # a thread's least range is its share over this, so fewer where each range has a fixed cost


@dataclass(frozen=True)
class Kernel:
    phases: Sequence[Phase]
    scratch_bytes: int = 0  # shared by all tasks and phases, aligned to 64, uninitialised
    callees: Sequence[NativeKernel] = ()  # which call no others


class Source(NamedTuple):
    llvm: str
    thread_bytes: int  # what its `k.thread_array`s take


@dataclass(eq=False)
class NativeKernel:
    """A kernel as functions `(buffers**, begin, end, thread_memory*)`, one for each phase."""

    name: str
    kernel: Kernel
    dtypes: Sequence[DType]  # of what each buffer points to
    target: Target
    code: bytes = b""  # once it has been compiled
    _source: Source | None = None

    def phase_name(self, number: int) -> str:
        return f"{self.name}_{number}"

    def llvm(self) -> str:
        return self._emitted().llvm

    @cached_property
    def thread_bytes(self) -> int:
        return self._emitted().thread_bytes

    def keep_code(self, code: bytes) -> None:
        """Stores the object code, and drops the much longer text that it was made from."""
        self.code, self.thread_bytes, self._source = code, self.thread_bytes, None

    def _emitted(self) -> Source:
        if source := self._source:
            return source
        functions, thread_bytes = [], 0
        for number, phase in enumerate(self.kernel.phases):
            with k.function(self.phase_name(number), [k.pointer_to(k.ADDRESS), I64, I64, k.pointer_to(U8)]) as function:
                table, begin, end, start = function.parameters
                with k.thread_memory(start) as memory:
                    phase.emit([address_at(table, i, dtype) for i, dtype in enumerate(self.dtypes)], begin, end)
            functions.append(function)
            thread_bytes = max(thread_bytes, memory.size)
        source = Source(print_module(functions, self.target), thread_bytes)
        self._source = None if self.code else source
        return source
