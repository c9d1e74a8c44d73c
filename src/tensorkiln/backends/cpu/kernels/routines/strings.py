"""Compares and joins strings."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.backends.cpu.kernels import text
from tensorkiln.backends.cpu.kernels.kernel import Kernel, Phase
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound
from tensorkiln.dtypes import I8
from tensorkiln.hlo.routines import Routine
from tensorkiln.hlo.routines.strings import CompareStrings, JoinStrings
from tensorkiln.hlo.sizes import hint
from tensorkiln.support.target import Target

_CYCLES_PER_STRING = 25


def _operands_at(it: Routine, buffers: Sequence[k.Pointer], index: k.Number) -> list[text.Text]:
    return [text.read(strings, index if x.shape else 0) for x, strings in zip(it.operands, buffers)]


@kernel(CompareStrings)
def compare(it: CompareStrings, target: Target) -> Kernel:
    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        for i in k.loop(begin, end):
            order = text.compare(*_operands_at(it, buffers, i))
            buffers[2][i] = k.convert(order > 0, I8) - k.convert(order < 0, I8)

    return Kernel([Phase(it.size, _CYCLES_PER_STRING * hint(it.size), emit, it.size)])


@kernel(JoinStrings)
def join(it: JoinStrings, target: Target) -> Kernel:
    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        heap, between = text.Heap(), [text.literal(it.separator)] if it.separator else []
        for i in k.loop(begin, end):
            first, *others = _operands_at(it, buffers, i)
            buffers[len(it.operands)][i] = heap.join(first, *(piece for x in others for piece in (*between, x)))

    return Kernel([Phase(it.size, _CYCLES_PER_STRING * len(it.operands) * hint(it.size), emit, it.size)])
