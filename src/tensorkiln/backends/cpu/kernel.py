"""What a CPU kernel is: phases that run one after another, each a range of independent tasks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorkiln.kernels import loops as k

# Given pointers to the operands, the results and then the scratch memory, emits the tasks from `begin` up to `end`.
# Tensors' pointers have their storage dtype, and the scratch pointer is to bytes. `begin` and `end` are Python ints
# where they are known, and otherwise s64 values.
Emitter = Callable[[Sequence[k.Pointer], k.Operand, k.Operand], None]

# Every thread has room for this much in `k.stack_array`s.
MAX_STACK_BYTES = 256 << 10


@dataclass(frozen=True)
class Phase:
    """Tasks may run in any order, on any thread. So that answers never vary, they do not depend on the thread count."""

    tasks: int
    cycles: float  # a rough total for all tasks, which decides whether threads are worth waking
    emit: Emitter
    splits_evenly: bool = False  # one range for each thread, because each range has a large fixed cost


@dataclass(frozen=True)
class Kernel:
    phases: Sequence[Phase]
    scratch_bytes: int = 0  # shared by all tasks and phases, aligned to 64, uninitialised
