"""Counts the items of rows, and finds the rows of items."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.backends.cpu.kernels.kernel import Kernel, Phase
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound
from tensorkiln.dtypes import I64, U64
from tensorkiln.hlo.routines.rows import CountRows, ExpandRows
from tensorkiln.hlo.sizes import hint
from tensorkiln.support.target import Target

_LANES = 8


@kernel(CountRows)
def count_rows(it: CountRows, target: Target) -> Kernel:
    count = it.operands[0].size

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        rows, lengths, columns = buffers[:3]
        k.zero_bytes(lengths, it.height * I64.itemsize)
        i = k.Variable(0)
        with k.forever():
            k.leave_if(i.value >= count)
            row = rows[i.value]
            with k.when(k.convert(row, U64) < it.height, likely=True):
                # Through a run of one row its length stays in a register, so no step waits for the last one's store.
                length = k.Variable(lengths[row])
                with k.forever():
                    columns[i.value] = length.value
                    i.value, length.value = i.value + 1, length.value + 1
                    k.leave_if(i.value >= count)
                    k.leave_if(rows[i.value].ne(row))
                lengths[row] = length.value
            with k.otherwise():
                columns[i.value] = 0
                i.value = i.value + 1

    return Kernel([Phase(1, 3 * hint(count), emit, count)])


@kernel(ExpandRows)
def expand_rows(it: ExpandRows, target: Target) -> Kernel:
    height = it.operands[0].size

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        (ends, rows), start = buffers[:2], k.Variable(0)
        for row in k.loop(height):
            stop = k.minimum(k.maximum(ends[row], start.value), it.length)
            # Whole vectors spare short rows a branch that is hard to predict. Later rows overwrite the excess.
            with k.when(stop + _LANES <= it.length, likely=True):
                for i in k.loop(start.value, stop + 1, _LANES):
                    rows[i] = k.splat(row, _LANES)
            with k.otherwise():
                for i in k.loop(start.value, stop):
                    rows[i] = row
            start.value = stop
        for i in k.loop(start.value, it.length):
            rows[i] = height

    return Kernel([Phase(1, 5 * hint(height) + hint(it.length), emit, it.length)])
