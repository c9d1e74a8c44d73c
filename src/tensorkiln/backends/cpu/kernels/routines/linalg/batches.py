"""Runs an algorithm on each matrix of a stack, in working memory that is planned here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorkiln.backends.cpu.abi import Context
from tensorkiln.backends.cpu.kernels import services
from tensorkiln.backends.cpu.kernels.kernel import Kernel, Phase
from tensorkiln.backends.cpu.kernels.routines.linalg.matrices import Matrix
from tensorkiln.backends.cpu.kernels.subroutines import Machine
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound
from tensorkiln.hlo.routines import Routine
from tensorkiln.hlo.sizes import Dim, ceil_divide, hint, minimum, product, round_up
from tensorkiln.support.target import Target

# Each task has working memory of its own, which its matrices take turns in.
_MAX_TASKS = 64
_ALIGNMENT = 128
_CYCLES_PER_ELEMENT = 8


class Area(NamedTuple):
    """The place of a padded matrix in working memory."""

    offset: Dim
    stride: Dim

    def matrix(self, memory: k.Pointer) -> Matrix:
        return Matrix(memory + self.offset, k.as_number(self.stride))

    def vector(self, memory: k.Pointer) -> k.Pointer:
        return memory + self.offset


def dense(data: k.Pointer, columns: Dim) -> Matrix:
    return Matrix(data, k.as_number(columns))


class Batch:
    def __init__(self, it: Routine, target: Target) -> None:
        self._it, self._target, self._dtype = it, target, it.operands[0].dtype
        self.strip_width = 2 * target.vector_bytes // self._dtype.itemsize
        self._elements: Dim = 0

    def area(self, rows: Dim, columns: Dim) -> Area:
        """Sets memory aside. An odd number of strips from row to row spreads a column over the caches' sets."""
        area = Area(self._elements, (ceil_divide(columns, self.strip_width) // 2 * 2 + 1) * self.strip_width)
        self._elements += rows * area.stride
        return area

    def kernel(self, multiplications: Dim, emit_one: Callable[..., None]) -> Kernel:
        """`emit_one` gets the machine, the working memory, and one matrix's part of each operand and result."""
        count, tensors = self._it.operands[0].shape[0], (*self._it.operands, *self._it.unpack())
        tasks, elements = minimum(count, _MAX_TASKS), round_up(self._elements, _ALIGNMENT // self._dtype.itemsize)
        work = multiplications // (self.strip_width // 2) + _CYCLES_PER_ELEMENT * product(tensors[0].shape[1:]) + 1

        def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
            context, timeout = services.call_context(), services.Timeout()
            threads = k.select(k.as_number(count) > 1, 1, context[Context.THREADS])
            on = Machine(self._dtype, self._target, context, threads)
            memory = buffers[-1].cast(self._dtype) + k.as_number(begin) * elements
            first, stop = (k.as_number(x) * count // k.maximum(tasks, 1) for x in (begin, end))
            for i in k.loop(first, stop):
                emit_one(on, memory, *(data + i * product(x.shape[1:]) for data, x in zip(buffers, tensors)))
                timeout.spend(work)

        phase = Phase(tasks, hint(count * work), emit, count * work)
        return Kernel([phase], tasks * elements * self._dtype.itemsize, has_subroutines=True)
