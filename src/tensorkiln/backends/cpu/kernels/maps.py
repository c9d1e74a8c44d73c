"""The kernel of a `map`: each task runs a small schedule of its own, with its temporaries in the thread's memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorkiln.backends.cpu.kernels.costs import CACHE_LINE
from tensorkiln.backends.cpu.kernels.kernel import Kernel, NativeKernel, Phase
from tensorkiln.codegen import arena
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound
from tensorkiln.codegen.planning import plan
from tensorkiln.codegen.schedule import Buffer, Launch, Space, buffers_of
from tensorkiln.dtypes import U8
from tensorkiln.hlo import Instruction
from tensorkiln.hlo.sizes import Dim, ceil_divide, covering, hint, is_fixed
from tensorkiln.hlo.structure import Map
from tensorkiln.support.target import Target

KernelFor = Callable[[Instruction, Target], NativeKernel]


def map_kernel(it: Map, target: Target, kernel_for: KernelFor, rows: Dim | None = None) -> Kernel:
    """Given `rows`, the kernel does only the first so many."""
    rows = rows or it.rows
    steps = plan(it.body).steps
    launches = [(step, kernel_for(step.instruction, target)) for step in steps if isinstance(step, Launch)]
    assert len(launches) == len(steps), "every result of a map is a fusion of its own, so nothing is copied"
    offsets, size = arena.lay_out(
        steps, lambda step: [x for x in buffers_of(step) if x.space is Space.TEMPORARY], lambda x: x.nbytes
    )
    # Where blocks overlap, two threads write the same values: the plan puts nothing else in a result's memory.
    count = ceil_divide(rows, it.height)
    # The last kernel is often too short to hide its stores, so the next block's results are fetched all along.
    results = [x for step, _ in launches for x in step.outputs if x.space is Space.RESULT]
    fetched = [x for x in results if hint(x.nbytes * count) > target.l2_bytes]

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        temporaries = k.thread_array(U8, size)
        for_callees = k.thread_array(U8, covering(native.thread_bytes for _, native in launches))
        table = k.thread_array(k.ADDRESS, max(len(buffers_of(step)) for step in steps) + 2)

        def pointer(buffer: Buffer, row: k.Number) -> k.Pointer:
            if buffer.space is Space.TEMPORARY:
                return temporaries + offsets[buffer]
            whole = buffers[buffer.index + (len(it.operands) if buffer.space is Space.RESULT else 0)]
            is_mapped = buffer.space is Space.RESULT or it.mapped[buffer.index]
            return whole.cast(U8) + row * (buffer.nbytes // it.height) if is_mapped else whole

        for task in k.loop(begin, end):
            row = k.minimum(task * it.height, rows - it.height)
            for place, (step, native) in enumerate(launches):
                for buffer in fetched:
                    lines = ceil_divide(buffer.nbytes, len(launches) * CACHE_LINE)
                    following = pointer(buffer, row + it.height)
                    for line in k.loop(place * lines, (place + 1) * lines):
                        following.prefetch(line * CACHE_LINE, level=2)
                for i, buffer in enumerate(buffers_of(step)):
                    table[i] = pointer(buffer, row)
                table[len(native.dtypes)] = k.size_table()
                for number, phase in enumerate(native.kernel.phases):
                    k.call(native.phase_name(number), table, 0, phase.tasks, for_callees)

    cycles = sum(max(phase.cycles for phase in native.kernel.phases) for _, native in launches)
    largest = max(
        (x for step, _ in launches for x in buffers_of(step)), key=lambda x: (not is_fixed(x.nbytes), hint(x.nbytes))
    )
    phase = Phase(count, hint(count) * cycles, emit, count * largest.nbytes)
    return Kernel([phase], callees=[native for _, native in launches])
