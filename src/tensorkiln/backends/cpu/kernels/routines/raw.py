"""Copies strings into rows of numbers."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.backends.cpu.kernels import costs, text
from tensorkiln.backends.cpu.kernels.kernel import Kernel, Phase
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound
from tensorkiln.dtypes import U8
from tensorkiln.hlo.routines.raw import ReadRaw
from tensorkiln.hlo.sizes import hint
from tensorkiln.support.target import Target

_ROW_COST_IN_BYTES = 128


@kernel(ReadRaw)
def read_raw(it: ReadRaw, target: Target) -> Kernel:
    rows, unit = it.operands[0].size, it.dtype.itemsize
    size = it.count * unit

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        for row in k.loop(begin, end):
            string, out = text.read(buffers[0], row), buffers[1].cast(U8) + row * size
            length = k.minimum(string.length, size)
            k.copy_bytes(out, string.data, length)
            k.zero_bytes(out + length, k.as_number(size) - length)
            if it.is_big_endian and unit > 1:
                for at in k.loop(0, length, unit):
                    out.store(at, out.load(at, unit)[::-1])

    work = rows * (size + _ROW_COST_IN_BYTES)
    return Kernel([Phase(rows, hint(work) / costs.BYTES_PER_CYCLE, emit, work)])
