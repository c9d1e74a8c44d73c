"""What a CPU kernel is: phases that run one after another, each a range of independent tasks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorkiln.backends.cpu.abi import address_at
from tensorkiln.backends.cpu.llvm_printer import print_module
from tensorkiln.dtypes import I64, DType
from tensorkiln.kernels import loops as k
from tensorkiln.target import Target

# Given pointers to the operands, the results and then the scratch memory, emits the tasks from `begin` up to `end`.
# Tensors' pointers have their storage dtype, and the scratch pointer is to bytes. `begin` and `end` are Python ints
# where they are known, and otherwise s64 values.
Emitter = Callable[[Sequence[k.Pointer], k.Operand, k.Operand], None]

# Every thread has room for this much in `k.stack_array`s.
MAX_STACK_BYTES = 1 << 20
MAX_WINDOW_BYTES = MAX_STACK_BYTES * 3 // 4  # of that, for what the kernels of a chain hand on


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


@dataclass(eq=False)
class NativeKernel:
    """A kernel as functions `(buffers**, begin, end)`, one for each phase."""

    name: str
    kernel: Kernel
    dtypes: Sequence[DType]  # of what each buffer points to
    target: Target
    code: bytes = b""  # once it has been compiled

    def phase_name(self, number: int) -> str:
        return f"{self.name}_{number}"

    def llvm(self) -> str:
        functions = []
        for number, phase in enumerate(self.kernel.phases):
            with k.function(self.phase_name(number), [k.pointer_to(k.ADDRESS), I64, I64]) as function:
                table, begin, end = function.parameters
                phase.emit([address_at(table, i, dtype) for i, dtype in enumerate(self.dtypes)], begin, end)
            functions.append(function)
        return print_module(functions, self.target)
