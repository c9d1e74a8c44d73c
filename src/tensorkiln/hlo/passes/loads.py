"""Moves each load up to the last effect that could have changed its ref, and forwards stored values."""

from __future__ import annotations

from tensorkiln.hlo import Computation, Instruction, Opcode, Value
from tensorkiln.hlo.opcodes import EFFECTS
from tensorkiln.hlo.passes.control_flow import in_every_region
from tensorkiln.hlo.passes.rewriting import Rebuilder


@in_every_region
def forward_loads(computation: Computation) -> Computation:
    rebuilder = Rebuilder()
    last_change: dict[Value, Instruction] = {}  # by ref
    start = next((x for x in computation.instructions if x.opcode is Opcode.TOKEN), None)
    for x in computation.instructions:
        if x.opcode is not Opcode.LOAD:
            rebuilder.add(x)
            if x.opcode in EFFECTS:
                last_change.update(dict.fromkeys(x.operands, x))
            continue
        ref = x.operands[1]
        change = last_change.get(ref, ref.operands[0] if ref.operands else start)
        assert change is not None
        if change.opcode is Opcode.STORE:
            rebuilder.set(x, rebuilder.values[change.operands[2]])
        else:
            token = next((get for get in computation.users[change] if get.attrs.get("index") == 0), change)
            rebuilder.set(x, x.replace([rebuilder.values[token], rebuilder.values[ref]]))
    return rebuilder.finish(computation)
