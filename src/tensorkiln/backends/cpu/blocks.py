"""The kernel of a `map`: each task runs a small schedule of its own, with its temporaries on the stack."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorkiln.backends.cpu.kernel import Kernel, Phase
from tensorkiln.dtypes import U8
from tensorkiln.hlo import Instruction
from tensorkiln.kernels import arena, storage
from tensorkiln.kernels import loops as k
from tensorkiln.kernels.planning import plan
from tensorkiln.kernels.schedule import Buffer, Launch, Space, buffers_of


def map_kernel(it: Instruction, kernel_of: Callable[[Instruction], Kernel]) -> Kernel:
    steps = plan(it.body).steps
    launches = [(step, kernel_of(step.instruction)) for step in steps if isinstance(step, Launch)]
    assert len(launches) == len(steps), "every result of a map is a fusion of its own, so nothing is copied"
    offsets, size = arena.lay_out(
        steps, lambda step: [x for x in buffers_of(step) if x.space is Space.TEMPORARY], lambda x: x.type.nbytes
    )

    def emit(buffers: Sequence[k.Pointer], begin: k.Operand, end: k.Operand) -> None:
        temporaries = k.stack_array(U8, size)

        def pointer(buffer: Buffer, task: k.Number) -> k.Pointer:
            if buffer.space is Space.TEMPORARY:
                return temporaries + offsets[buffer]
            if buffer.space is Space.RESULT:
                return buffers[len(it.operands) + buffer.index] + task * buffer.type.size
            return buffers[buffer.index] + (task * buffer.type.size if it.mapped[buffer.index] else 0)

        for task in k.loop(begin, end):
            for step, kernel in launches:
                values = (*step.instruction.operands, step.instruction)
                pairs = zip(buffers_of(step), values)
                pointers = [pointer(buffer, task).cast(storage.memory_dtype(x.dtype)) for buffer, x in pairs]
                for phase in kernel.phases:
                    phase.emit(pointers, 0, phase.tasks)

    cycles = sum(phase.cycles for _, kernel in launches for phase in kernel.phases)
    return Kernel([Phase(it.count, it.count * cycles, emit)])
