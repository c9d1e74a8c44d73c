"""Expands routines into loops, for a backend that has no kernels for them."""

from __future__ import annotations

from tensorkiln import hlo
from tensorkiln.hlo.ir import Computation, Effect, Instruction
from tensorkiln.hlo.passes.rewriting import Replacement, everywhere, rebuild
from tensorkiln.hlo.routines import PortableRoutine


def _expanded(computation: Computation) -> Computation:
    if not any(isinstance(x, PortableRoutine) for x in computation.instructions):
        return computation
    with hlo.scope() as effects:

        def visit(it: Instruction) -> Replacement:
            if isinstance(it, PortableRoutine):
                return it.expansion(*it.operands)
            if not isinstance(it, Effect):
                return None
            # The new loops join the chain of effects, so what follows them takes their token.
            results = it.with_operands([effects.token, *it.operands[1:]]).unpack()
            effects.token = results[0]
            return results

        rebuilt = rebuild(computation, visit)
    return Computation(rebuilt.parameters, rebuilt.results, effects.token)


expand_routines = everywhere(_expanded)
