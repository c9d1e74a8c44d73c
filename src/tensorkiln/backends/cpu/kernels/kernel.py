"""What a CPU kernel is: phases that run one after another, each a range of independent tasks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext

from tensorkiln.backends.cpu.kernels import services
from tensorkiln.backends.cpu.kernels.units import Unit
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound
from tensorkiln.dtypes import I64, U8, DType
from tensorkiln.hlo.sizes import Dim, covering, is_fixed, minimum, natural
from tensorkiln.support.records import dataclass

# Given pointers to the operands, the results and then the scratch memory, emits the tasks from `begin` up to `end`.
# Tensors' pointers have their storage dtype, and the scratch pointer is to bytes.
Emitter = Callable[[Sequence[k.Pointer], Bound, Bound], None]

# The most that the kernels of a chain should hand on to each other, in each thread's memory.
MAX_WINDOW_BYTES = 768 << 10


@dataclass(frozen=True)
class Phase:
    """Tasks may run in any order, on any thread. So that answers never vary, they do not depend on the thread count."""

    tasks: Dim
    cycles: float  # a rough total for all tasks at the sizes' hints, which decides whether threads are worth waking
    emit: Emitter
    work: Dim = 1  # what the cycles are in proportion to
    grains: int = 48  # a thread's least range is its share over this, so fewer where each range has a fixed cost

    @property
    def is_fixed(self) -> bool:
        return is_fixed(self.tasks, self.work)


def one_if_above(size: Dim, limit: Dim) -> Dim:
    """Gives 1 or 0. As a factor of their tasks, it chooses between phases at run time."""
    return minimum(natural(size - limit), 1)


@dataclass(frozen=True)
class Kernel:
    phases: Sequence[Phase]
    scratch_bytes: Dim = 0  # shared by all tasks and phases, aligned to 64, uninitialised
    callees: Sequence[NativeKernel] = ()  # which call no others
    has_subroutines: bool = False


def one_of(*kernels: Kernel) -> Kernel:
    """Joins kernels of which all but one have no tasks in any call."""
    return Kernel([phase for x in kernels for phase in x.phases], covering(x.scratch_bytes for x in kernels))


@dataclass(eq=False)
class NativeKernel(Unit):
    """A kernel as functions `(buffers**, begin, end, thread_memory*)`, one for each phase.

    After the kernel's own pointers, `buffers` has that of the symbols' values, and for a routine the context.
    """

    kernel: Kernel
    dtypes: Sequence[DType]  # of what each buffer points to
    result_size: Dim  # Where this is zero, it does nothing.

    def phase_name(self, number: int) -> str:
        return f"{self.name}_{number}"

    def functions(self) -> tuple[Sequence[k.Function], Dim]:
        functions, needs = zip(*(self._function(*x) for x in enumerate(self.kernel.phases)))
        return functions, covering(needs)

    def _function(self, number: int, phase: Phase) -> tuple[k.Function, Dim]:
        with k.function(self.phase_name(number), [k.pointer_to(k.ADDRESS), I64, I64, k.pointer_to(U8)]) as function:
            table, begin, end, start = function.parameters
            with (
                k.open_sizes(lambda: table.address(len(self.dtypes), I64)),
                nullcontext() if is_fixed(self.result_size) else k.when(k.as_number(self.result_size) > 0),
                services.provided(lambda: table.address(len(self.dtypes) + 1, I64)),
                services.buffer_table(table),
                k.thread_memory(start) as memory,
            ):
                phase.emit([table.address(i, dtype) for i, dtype in enumerate(self.dtypes)], begin, end)
        return function, memory.size
