"""Chains of kernels that take turns on a few rows at a time, so that what they hand on never leaves the cache.

The pass makes a chain one `call`. Its kernels still see whole tensors, but a tensor between two of them is only a
window in the thread's memory, and its address is shifted so that the rows at hand fall in that window.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tensorkiln import hlo
from tensorkiln.backends.cpu.kernels.blocks import KernelFor
from tensorkiln.backends.cpu.kernels.chains import rows, separable
from tensorkiln.backends.cpu.kernels.chains.links import kind_of, operands_of
from tensorkiln.backends.cpu.kernels.kernel import Kernel
from tensorkiln.hlo import Computation, Instruction, Opcode, Value
from tensorkiln.hlo.passes.control_flow import in_every_region
from tensorkiln.hlo.passes.grouping import replace_groups
from tensorkiln.support.target import Target


def _join(members: Sequence[Instruction], outputs: Sequence[Instruction], new: Mapping[Value, Value]) -> Instruction:
    inputs: dict[Value, Value] = {}
    inner: dict[Value, Value] = {}
    for x in members:
        sources = [inner.get(y) or inputs.setdefault(y, hlo.parameter(y.type)) for y in operands_of(x)]
        inner[x] = x.replace([hlo.reshape(source, y.shape) for source, y in zip(sources, x.operands)])
    return Instruction(Opcode.CALL, [new[x] for x in inputs], body=Computation(inputs.values(), [inner[members[-1]]]))


def chain_kernels(entry: Computation, target: Target) -> Computation:
    @in_every_region
    def run(computation: Computation) -> Computation:
        chains, taken = [], set[Instruction]()
        for find in (separable.chain_around, rows.chain_from):
            for x in computation.instructions:
                if x not in taken and len(chain := find(x, computation, taken, target)) > 1:
                    chains.append(chain)
                    taken.update(chain)
        return replace_groups(computation, chains, _join)

    return run(entry)


def chain_kernel(body: Computation, target: Target, kernel_for: KernelFor) -> Kernel:
    members = [x for x in body.instructions if x.opcode in (Opcode.FUSION, Opcode.MAP)]
    if "depthwise" in map(kind_of, members):
        return separable.kernel(body.parameters, members, target)
    return rows.kernel(body.parameters, members, target, kernel_for)
