"""Kernels in which the order of the steps matters: scatter and scan."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensorkiln.backends.cpu.kernels import costs
from tensorkiln.backends.cpu.kernels.kernel import Kernel, Phase
from tensorkiln.backends.cpu.kernels.vectors import strips
from tensorkiln.codegen import elementwise, indexing, storage
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.elements import Elements
from tensorkiln.codegen.indexing import Bound, Index, counting, ravel, unravel
from tensorkiln.dtypes import BOOL, I64, U64
from tensorkiln.hlo import Computation
from tensorkiln.hlo.primitives import Scan, Scatter
from tensorkiln.hlo.sizes import Dim, at_most, hint, product
from tensorkiln.support.target import Target

_CACHED_BYTES = 1 << 20  # a larger table is taken to lie in memory
_ROWS_AHEAD = 12
_BATCH = 1024
_OWNERS = 64


def _columns(read: Elements, length: Dim, lanes: int) -> Iterator[tuple[Index, k.Number | None]]:
    for start, width, mask in strips(length, lanes):
        with read.scope(mask):
            yield start + indexing.lanes(width), mask


def scatter_kernel(body: Computation, root: Scatter, target: Target) -> Kernel:
    """Updates the result in place. Each row belongs to one task, which applies that row's updates in order."""
    table, updates, *indices = root.operands
    count, lines, line = indices[0].size, indices[0].shape[:-1], product(indices[0].shape[-1:])
    width, lanes = product(table.shape[len(indices) :]), 2 * costs.register_lanes(body, target)
    row_bytes, is_large = hint(width) * root.dtype.itemsize, hint(root.nbytes) > _CACHED_BYTES
    # Every thread reads all the indices, which pays only if the rows are the larger part of the work.
    owners = _OWNERS if row_bytes >= costs.CACHE_LINE and count != 1 else 1
    cycles = costs.fusion_cycles(Computation(body.parameters, [updates]), target) + hint(count) * (
        100 if is_large else 5
    )

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        read, output = Elements(dict(zip(body.parameters, buffers))), buffers[len(body.parameters)]

        def locate(update: Index) -> tuple[k.Number, k.Number]:
            """Gives the row of an update, and whether it is this task's to apply."""
            row, mine = k.constant(0), k.constant(True, BOOL)
            with read.scope(None):
                for index, size in zip(indices, table.shape):
                    at = k.convert(read(index, unravel(update, index.shape)), I64)
                    row, mine = row * size + at, mine & (k.convert(at, U64) < size)
            if owners > 1:
                owner = (row * 0x9E37_79B1 >> 16) & (owners - 1)
                mine = mine & (owner >= begin) & (owner < end)
            return row, mine

        def combine(update: Index, row: k.Pointer) -> None:
            for column, mask in _columns(read, width, lanes):
                place = row + column.without_lanes()[0].emit()
                old = storage.decode(place.load(0, column.lanes, mask), root.dtype)
                new = read(updates, unravel(update * width + column, updates.shape))
                (new,) = elementwise.apply_function(root.combiner, [old, new])
                place.store(0, k.splat(storage.encode(new, root.dtype), column.lanes), mask)

        def apply_line(start: Index) -> None:
            """Graphs mask updates by sending them out of range, mostly in runs, which this skips a vector at a time."""
            column = k.Variable(0)
            with k.forever():
                k.leave_if(column.value >= line)
                update = start + indexing.symbol(column.value, line)
                row, mine = locate(update)
                column.value = following = column.value + 1
                with k.when(mine, likely=True), read.scope(None):
                    combine(update, output + row * width)
                with k.otherwise(), k.when(following <= line - lanes):
                    _, ahead = locate(start + indexing.vector_start(following, line, lanes) + indexing.lanes(lanes))
                    skipped = k.trailing_zeros(k.lane_bits(k.splat(ahead, lanes)) | 1 << lanes)
                    column.value = following + k.convert(skipped, I64)

        if owners == 1 and not is_large and hint(line) >= 2 * lanes:
            for number in counting(product(lines)):
                apply_line(ravel(indexing.digits(number, lines), lines) * line)
            return
        if owners == 1 and not is_large:
            for update in counting(count):
                row, mine = locate(update)
                with k.when(mine, likely=True), read.scope(None):
                    combine(update, output + row * width)
            return
        sources, rows = (k.thread_array(I64, count if at_most(count, _BATCH) else _BATCH) for _ in range(2))
        for first in k.loop(0, count, _BATCH):
            chosen = k.Variable(0)
            for update in counting(count, first, k.minimum(first + _BATCH, count)):
                row, mine = locate(update)
                sources[chosen.value], rows[chosen.value] = update.emit(), row
                chosen.value = chosen.value + k.convert(mine, I64)
            for i in k.loop(chosen.value):
                if is_large:
                    ahead = output + rows[k.minimum(i + _ROWS_AHEAD, chosen.value - 1)] * width
                    for byte in range(0, min(row_bytes + costs.CACHE_LINE - 1, 8 * costs.CACHE_LINE), costs.CACHE_LINE):
                        ahead.prefetch(min(byte, row_bytes - 1) // root.dtype.itemsize)
                combine(indexing.symbol(sources[i], count), output + rows[i] * width)

    return Kernel([Phase(owners, cycles, emit, updates.size, grains=1)])


def scan_kernel(body: Computation, root: Scan, target: Target) -> Kernel:
    (x,), length = root.operands, root.shape[root.axis]
    inner, lanes = product(root.shape[root.axis + 1 :]), 4 * costs.register_lanes(body, target)
    outer = product(root.shape[: root.axis])

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        read, output = Elements(dict(zip(body.parameters, buffers))), buffers[len(body.parameters)]
        for row in counting(outer, begin, end):
            for column, mask in _columns(read, inner, lanes):
                stride = -inner if root.reverse else inner
                first = (row * length + (length - 1 if root.reverse else 0)) * inner + column
                start = first.without_lanes()[0]
                total = k.Variable(k.splat(read(x, unravel(first, x.shape)), column.lanes))
                output.store(start.emit(), storage.encode(total.value, x.dtype), mask)
                for step in read.loop(length - 1):
                    value = read(x, unravel(first + (step + 1) * stride, x.shape))
                    (total.value,) = elementwise.apply_function(root.reducer, [total.value, value])
                    output.store((start + (step + 1) * stride).emit(), storage.encode(total.value, x.dtype), mask)

    return Kernel(
        [
            Phase(
                outer,
                costs.fusion_cycles(body, target) + 3 * hint(root.size) / min(hint(inner), lanes),
                emit,
                root.size,
            )
        ]
    )
