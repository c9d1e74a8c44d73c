"""Reduces runs of rows. A segment's total stays in registers, and its rows are read where they lie in the table."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import hlo
from tensorkiln.backends.cpu.kernels.costs import BYTES_PER_CYCLE, CACHE_LINE
from tensorkiln.backends.cpu.kernels.kernel import Kernel, Phase
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.backends.cpu.kernels.vectors import Strip, strips
from tensorkiln.codegen import elementwise, storage
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound
from tensorkiln.dtypes import I64
from tensorkiln.hlo.primitives import SUM_BLOCK
from tensorkiln.hlo.routines.segments import Combination, ReduceSegments
from tensorkiln.hlo.sizes import hint, is_fixed, minimum
from tensorkiln.hlo.tracing import scalar_function
from tensorkiln.support.target import Target

_FUNCTIONS = dict(zip(Combination, (hlo.add, hlo.multiply, hlo.maximum, hlo.minimum)))
_ROWS_AHEAD = 16
_CYCLES_PER_ROW, _CYCLES_PER_PICK = 4, 20


def _first_at_least(ids: k.Pointer, length: k.Operand, least: k.Operand) -> k.Number:
    low, high = k.Variable(0), k.Variable(length)
    with k.forever():
        k.leave_if(low.value >= high.value)
        middle = (low.value + high.value) >> 1
        is_before = k.convert(ids[middle], I64) < least
        low.value, high.value = k.select(is_before, middle + 1, low.value), k.select(is_before, high.value, middle)
    return low.value


@kernel(ReduceSegments)
def reduce_segments(it: ReduceSegments, target: Target) -> Kernel:
    table, ids, *picks = it.operands
    (height, width), dtype = table.shape, it.unpack()[0].dtype
    length = minimum(height, 1) * ids.size if picks else ids.size
    lanes = (8 if is_fixed(width) else 2) * target.vector_bytes // max(dtype.itemsize, 4)
    reducer = scalar_function(_FUNCTIONS[it.combination], [dtype] * 2)

    def start(lanes: int) -> k.NumberVariable:
        return k.Variable(k.splat(storage.literal(it.combination.identity(dtype), dtype), lanes))

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        totals, sizes = buffers[len(it.operands) :][:2]

        def row(i: k.Number) -> k.Number:
            return k.minimum(k.maximum(k.convert(buffers[2][i], I64), 0), height - 1) if picks else i

        def reduced(first: k.Number, stop: k.Number, columns: k.Pointer, strip: Strip) -> k.Number:
            total, strip_bytes = start(strip.lanes), strip.lanes * table.dtype.itemsize
            for block in k.loop(first, stop, SUM_BLOCK):
                part = start(strip.lanes)
                for i in k.loop(block, k.minimum(block + SUM_BLOCK, stop)):
                    if picks:
                        ahead = columns + k.convert(buffers[2][k.minimum(i + _ROWS_AHEAD, length - 1)], I64) * width
                        for byte in range(0, strip_bytes, CACHE_LINE):
                            ahead.prefetch(byte // table.dtype.itemsize)
                    value = storage.decode(columns.load(row(i) * width, strip.lanes, strip.mask), table.dtype)
                    (part.value,) = elementwise.apply_function(reducer, [part.value, value])
                (total.value,) = elementwise.apply_function(reducer, [total.value, part.value])
            return total.value

        at = k.Variable(_first_at_least(buffers[1], length, begin))
        for segment in k.loop(begin, end):
            first = at.value
            with k.forever():
                k.leave_if(at.value >= length)
                k.leave_if(k.convert(buffers[1][at.value], I64) > segment)
                at.value = at.value + 1
            sizes[segment] = at.value - first
            for strip in strips(width, lanes):
                column = strip.start.emit()
                totals.store(segment * width + column, reduced(first, at.value, buffers[0] + column, strip), strip.mask)

    row_cycles = (_CYCLES_PER_PICK if picks else _CYCLES_PER_ROW) + hint(width) * dtype.itemsize / BYTES_PER_CYCLE
    return Kernel([Phase(it.count, hint(ids.size) * row_cycles, emit, ids.size * (width + 1))])
