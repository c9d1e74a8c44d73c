"""Pools adjacent violators, with a stack of the runs so far."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.backends.cpu.kernels.kernel import Kernel, Phase
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.codegen import loops as k
from tensorkiln.codegen import storage
from tensorkiln.codegen.indexing import Bound
from tensorkiln.dtypes import I32, I64
from tensorkiln.hlo.routines.isotonic import PoolViolators
from tensorkiln.hlo.sizes import hint, minimum
from tensorkiln.support.target import Target

_CYCLES_PER_ELEMENT = 30


@kernel(PoolViolators)
def pool_violators(it: PoolViolators, target: Target) -> Kernel:
    (x,) = it.operands
    (height, width), dtype, wide = x.shape, x.dtype, storage.register_dtype(x.dtype)

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        means, totals, starts = (k.thread_array(of, minimum(width, x.size)) for of in (wide, wide, I64))
        for row in k.loop(begin, end):
            given, fitted, numbers = (buffer + row * width for buffer in buffers[:3])
            depth = k.Variable(0)
            for column in k.loop(width):
                value = storage.decode(given[column], dtype)
                mean, total, start = k.Variable(value), k.Variable(value), k.Variable(column)
                with k.forever():
                    k.leave_if(depth.value.eq(0))
                    top = depth.value - 1
                    k.leave_if(~(means[top] < mean.value))
                    depth.value, start.value = top, starts[top]
                    total.value = storage.rounded(totals[top] + total.value, dtype)
                    length = storage.rounded(k.convert(column + 1 - start.value, wide), dtype)
                    mean.value = storage.rounded(total.value / length, dtype)
                means[depth.value], totals[depth.value], starts[depth.value] = mean.value, total.value, start.value
                depth.value = depth.value + 1
            for run in k.loop(depth.value):
                stop = k.select(run + 1 < depth.value, starts[k.minimum(run + 1, depth.value - 1)], width)
                stored = storage.encode(means[run], dtype)
                for column in k.loop(starts[run], stop):
                    fitted[column], numbers[column] = stored, k.convert(run, I32)

    return Kernel([Phase(height, _CYCLES_PER_ELEMENT * hint(x.size), emit, x.size)])
