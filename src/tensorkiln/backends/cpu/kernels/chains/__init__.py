"""Chains of kernels that take turns on a few rows at a time, so that what they hand on never leaves the cache.

The pass makes a chain one instruction. Its kernels still see whole tensors, but a tensor between two of them is only a
window in the thread's memory, and its address is shifted so that the rows at hand fall in that window.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tensorkiln import hlo
from tensorkiln.backends.cpu.kernels.chains import rows, separable
from tensorkiln.backends.cpu.kernels.chains.links import contraction_of, operands_of
from tensorkiln.backends.cpu.kernels.kernel import Kernel
from tensorkiln.backends.cpu.kernels.maps import KernelFor
from tensorkiln.hlo import Computation, Instruction, Value
from tensorkiln.hlo.contractions import Algorithm
from tensorkiln.hlo.passes.control_flow import in_every_region
from tensorkiln.hlo.passes.grouping import replace_groups
from tensorkiln.hlo.structure import Fusion, Group, Map
from tensorkiln.support.target import Target


class Chain(Group):
    """Its body is the members, each of which hands its result only to the next."""


def _join(members: Sequence[Instruction], outputs: Sequence[Instruction], new: Mapping[Value, Value]) -> Instruction:
    inputs: dict[Value, Value] = {}
    inner: dict[Value, Value] = {}
    for x in members:
        sources = [inner.get(y) or inputs.setdefault(y, hlo.parameter(y.type)) for y in operands_of(x)]
        inner[x] = x.with_operands([hlo.reshape(source, y.shape) for source, y in zip(sources, x.operands)])
    return Chain(tuple(new[x] for x in inputs), Computation(inputs.values(), [inner[members[-1]]]))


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
    members = [x for x in body.instructions if isinstance(x, Fusion | Map)]
    if any(contraction_of(x, Algorithm.DEPTHWISE) for x in members):
        return separable.kernel(body.parameters, members, target)
    return rows.kernel(body.parameters, members, target, kernel_for)
