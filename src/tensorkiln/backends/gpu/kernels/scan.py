"""Scans. A long one is cut into chunks, whose totals are scanned in the same way and then carried back in."""

from __future__ import annotations

import math

from tensorkiln import dtypes
from tensorkiln.backends.gpu.kernels.fusions import FusionElements, operations
from tensorkiln.backends.gpu.kernels.phases import (
    ENOUGH_THREADS,
    Capabilities,
    Kernel,
    Pointers,
    Tasks,
    Threads,
    index_of,
)
from tensorkiln.codegen import elementwise, storage
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Index, ravel, unravel
from tensorkiln.hlo import Computation, TensorType
from tensorkiln.hlo.primitives import Scan
from tensorkiln.hlo.sizes import ceil_divide, fixed_shape

_CHUNK = 16
_SHORT = 128


def scan_kernel(body: Computation, root: Scan, capabilities: Capabilities) -> Kernel:
    (x,), dtype, sizes = root.operands, root.dtype, fixed_shape(root.shape)
    outer, inner = math.prod(sizes[: root.axis]), math.prod(sizes[root.axis + 1 :])
    # The input is level 0, and each further level has the totals of the chunks of the one before.
    lengths = [sizes[root.axis]]
    # Narrow floats round so coarsely that another order would give another answer.
    is_in_order = dtype in dtypes.NARROW_FLOATS or (inner > 1 and outer * inner >= ENOUGH_THREADS)
    while lengths[-1] > _SHORT and not is_in_order:
        lengths.append(ceil_divide(lengths[-1], _CHUNK))
    cost = operations([x]) + operations(root.reducer.results)

    def offset(level: int, row: Index, step: Index, column: Index) -> Index:
        step = step * -1 + (lengths[0] - 1) if root.reverse and level == 0 else step
        return ravel((row, step, column), (outer, lengths[level], inner))

    def get(fusion: FusionElements, level: int, *position: Index) -> k.Number:
        at = offset(level, *position)
        with fusion.scope(None):
            return storage.decode(fusion.scratch[level - 1][at.emit()], dtype) if level else fusion.flat(x, at)

    def put(fusion: FusionElements, value: k.Number, level: int, *position: Index) -> None:
        [*fusion.outputs, *fusion.scratch][level][offset(level, *position).emit()] = storage.encode(value, dtype)

    def combine(total: k.Number, value: k.Number) -> k.Number:
        return elementwise.apply_function(root.reducer, [total, value])[0]

    def over_chunks(level: int, keeps_totals: bool) -> Tasks:
        """Either keeps each chunk's total for the next level, or scans it from the total of the chunks before."""
        length = lengths[level]
        size = _CHUNK if level + 1 < len(lengths) else length
        shape = outer, ceil_divide(length, size), inner

        def emit(pointers: Pointers, threads: Threads) -> None:
            fusion = FusionElements(body, pointers, capabilities)
            for task in threads.each(math.prod(shape)):
                row, chunk, column = unravel(task, shape)
                total, first = k.Variable(get(fusion, level, row, chunk * size, column)), (chunk * size).emit()
                if shape[1] > 1 and not keeps_totals:
                    with k.when(first > 0):
                        before = index_of(chunk.emit() - 1, shape[1])
                        total.value = combine(get(fusion, level + 1, row, before, column), total.value)
                if not keeps_totals:
                    put(fusion, total.value, level, row, chunk * size, column)
                for step in k.loop(1, size):
                    k.leave_if(first + step >= length)
                    position = row, index_of(first + step, length), column
                    total.value = combine(total.value, get(fusion, level, *position))
                    if not keeps_totals:
                        put(fusion, total.value, level, *position)
                if keeps_totals:
                    put(fusion, total.value, level + 1, row, chunk, column)

        return Tasks(math.prod(shape), size * cost, emit)

    levels = range(len(lengths))
    phases = [*(over_chunks(level, True) for level in levels[:-1]), *(over_chunks(x, False) for x in reversed(levels))]
    return Kernel(phases, [TensorType(dtype, (outer, length, inner)) for length in lengths[1:]])
