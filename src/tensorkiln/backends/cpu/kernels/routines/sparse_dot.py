"""Multiplies a sparse matrix by a dense one. A row's total stays in registers for each run of entries in that row."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.backends.cpu.kernels.costs import BYTES_PER_CYCLE, CACHE_LINE
from tensorkiln.backends.cpu.kernels.kernel import Kernel, Phase
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.backends.cpu.kernels.services import Timeout
from tensorkiln.backends.cpu.kernels.vectors import Strip, strips
from tensorkiln.codegen import loops as k
from tensorkiln.codegen import storage
from tensorkiln.codegen.indexing import Bound
from tensorkiln.dtypes import U64
from tensorkiln.hlo.routines.sparse_dot import SparseDot
from tensorkiln.hlo.sizes import hint, is_fixed
from tensorkiln.support.target import Target

_ENTRIES_AHEAD = 16
_CYCLES_PER_ENTRY = 4


@kernel(SparseDot)
def sparse_dot(it: SparseDot, target: Target) -> Kernel:
    _, entries, table = it.operands
    count, (depth, width) = entries.size, table.shape
    lanes = (8 if is_fixed(width) else 2) * target.vector_bytes // max(it.dtype.itemsize, 4)
    row_bytes = hint(width) * table.dtype.itemsize
    # Every thread reads all the indices, which pays only if the rows are the larger part of the work.
    is_wide = row_bytes >= CACHE_LINE

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        indices, values, dense, result = buffers[:4]
        rows, picks = indices + it.outer, indices + (1 - it.outer)
        low, high = map(k.as_number, (begin, end) if is_wide else (0, it.height))

        def add_run(first: k.Number, row: k.Number, strip: Strip, at: k.NumberVariable) -> None:
            """Adds one strip of the entries from `first` on that are in `row`, and leaves `at` behind them."""
            column = strip.start.emit()
            total = k.Variable(result.load(row * width + column, strip.lanes, strip.mask))
            at.value = first
            with k.forever():
                if is_wide:
                    ahead = dense + picks[2 * k.minimum(at.value + _ENTRIES_AHEAD, count - 1)] * width + column
                    for element in range(0, strip.lanes, CACHE_LINE // table.dtype.itemsize):
                        ahead.prefetch(element)
                pick = picks[2 * at.value]
                with k.when(k.convert(pick, U64) < depth, likely=True):
                    factors = values[at.value], dense.load(pick * width + column, strip.lanes, strip.mask)
                    value, picked = (storage.decode(x, table.dtype) for x in factors)
                    total.value = total.value + value * picked
                at.value = at.value + 1
                k.leave_if(at.value >= count)
                k.leave_if(rows[2 * at.value].ne(row))
            result.store(row * width + column, total.value, strip.mask)

        k.zero_bytes(result + low * width, (high - low) * width * it.dtype.itemsize)
        at, timeout = k.Variable(0), Timeout()
        with k.forever():
            k.leave_if(at.value >= count)
            first, row = at.value, rows[2 * at.value]
            at.value = first + 1
            with k.when((row >= low) & (row < high)):
                for strip in strips(width, lanes):
                    add_run(first, row, strip, at)
                    timeout.spend((at.value - first) * strip.lanes)

    cycles = hint(count) * (_CYCLES_PER_ENTRY + row_bytes / BYTES_PER_CYCLE)
    return Kernel([Phase(it.height if is_wide else 1, cycles, emit, count * (width + 1), grains=1)])
