"""Moves each load up to the last effect that could have changed its ref, and forwards stored values."""

from __future__ import annotations

from tensorkiln.hlo import Computation, Instruction, Value
from tensorkiln.hlo.ir import Effect, Get, Load, Token
from tensorkiln.hlo.passes.control_flow import in_every_region
from tensorkiln.hlo.passes.rewriting import Rebuilder
from tensorkiln.hlo.structure import Store


@in_every_region
def forward_loads(computation: Computation) -> Computation:
    rebuilder = Rebuilder()
    last_change: dict[Value, Instruction] = {}  # by ref
    start = next((x for x in computation.instructions if isinstance(x, Token)), None)
    for x in computation.instructions:
        if not isinstance(x, Load):
            rebuilder.add(x)
            if isinstance(x, Effect):
                last_change.update(dict.fromkeys(x.operands, x))
            continue
        ref = x.operands[1]
        change = last_change.get(ref, ref.operands[0] if ref.operands else start)
        assert change is not None
        if isinstance(change, Store):
            rebuilder.set(x, rebuilder.values[change.operands[2]])
        else:
            token = next((get for get in computation.users[change] if isinstance(get, Get) and get.index == 0), change)
            rebuilder.set(x, x.with_operands([rebuilder.values[token], rebuilder.values[ref]]))
    return rebuilder.finish(computation)
