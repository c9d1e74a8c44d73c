"""What a GPU kernel is: phases that run one after another, over the operands, the results and scratch memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from tensorkiln.backends.checks import CheckMessage
from tensorkiln.codegen import indexing
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Index
from tensorkiln.dtypes import I64
from tensorkiln.hlo import TensorType
from tensorkiln.hlo.sizes import ceil_divide
from tensorkiln.support.records import dataclass

GROUP_SIZE = 256
# About as many threads as keep a large GPU busy. It is no property of the device, so all devices run the same kernels.
ENOUGH_THREADS = 1 << 16
# A phase is small if one group can do it in this many operations a thread, which takes about as long as a launch.
SMALL_OPERATIONS = 512

# To the operands, the results and then the scratch tensors, each with its storage dtype.
Pointers: TypeAlias = Sequence[k.Pointer]


class Pause(Enum):
    POLL = auto()  # look at the clock and at signals
    GROW_HEAP = auto()  # to the number of bytes in the details


# Why a program stops at a gate: a check has failed, or the host must do something before the program goes on.
Stop: TypeAlias = CheckMessage | Pause


class Capabilities(NamedTuple):
    """What a device can do."""

    has_f64: bool = True
    has_gemm: bool = False
    is_cpu: bool = False  # it runs the threads of a group in turn, so small work gains nothing from having several


def index_of(number: int | k.Number, count: int) -> Index:
    """Makes an index of an integer of any type that is known to lie in range(count)."""
    return indexing.symbol(number if isinstance(number, int) else k.convert(number, I64), count)


def if_below(index: Index, count: int) -> Iterator[Index]:
    """Runs the body of a `for` at most once, with `index` known to be less than `count`."""
    holds = index.below(count)
    if holds is True:
        yield index
    elif holds is not False:
        with k.when(holds):
            yield index_of(index.emit(), count)


class Threads(NamedTuple):
    """The threads that share a phase's tasks, as one of them sees it. The first task goes to the first thread."""

    me: Index
    total: int

    def each(self, count: int) -> Iterator[Index]:
        if count <= self.total:
            yield from if_below(self.me, count)
            return
        for task in self.each_of(count):
            yield indexing.symbol(task, count)

    def each_of(self, count: k.Operand) -> Iterator[k.Number]:
        """Loops over this thread's share of the tasks, whose number may be known only on the device."""
        return k.loop(self.me.emit(), count, self.total)


@dataclass(frozen=True)
class Tasks:
    """Work that needs no barrier. It runs with a thread for each task, or in a single group if it is small."""

    count: int
    operations: int  # roughly, in each task
    emit: Callable[[Pointers, Threads], None]
    is_growing: bool = False  # whether there may be many more tasks than `count`

    @property
    def serial_operations(self) -> int:
        return ceil_divide(self.count, GROUP_SIZE) * self.operations


@dataclass(frozen=True)
class Groups:
    """Work for groups of threads. It is launched once for each round: a number of groups, and then some scalars."""

    size: int
    rounds: Sequence[tuple[int, ...]]
    emit: Callable[..., None]  # takes the pointers, the group's number, the thread's index and the scalars


@dataclass(frozen=True)
class Gate:
    """The program stops here unless a condition holds, which every thread of one group computes for itself."""

    holds: Callable[[Pointers], k.Number]
    details: Callable[[Pointers], Sequence[k.Number]]  # what the host is told, as memory holds it
    reason: Stop


class Matrix(NamedTuple):
    """Row-major matrices, or their transposes, in one of a kernel's buffers. All counts are in elements."""

    buffer: int
    start: int
    is_transposed: bool
    row_stride: int
    batch_stride: int


@dataclass(frozen=True)
class Gemm:
    """An f32 product for the vendor's library."""

    batches: int
    rows: int
    depth: int
    columns: int
    block_depth: int  # Each call adds this much of the depth to the result, since the library keeps one running sum.
    left: Matrix
    right: Matrix
    result: Matrix


Phase: TypeAlias = Tasks | Groups | Gate | Gemm


class Kernel(NamedTuple):
    phases: Sequence[Phase]
    scratch: Sequence[TensorType] = ()
