"""What the passes that join several fusions into one instruction have in common."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeVar

from tensorkiln import hlo
from tensorkiln.hlo import Computation, Instruction, Value
from tensorkiln.hlo.ir import Reshape, post_order
from tensorkiln.hlo.passes.patterns import without_reshapes
from tensorkiln.hlo.passes.rewriting import Rebuilder

Member = TypeVar("Member", bound=Instruction)


def _escapes(x: Value, members: Collection[Instruction], computation: Computation) -> bool:
    return x in computation.results or any(
        _escapes(user, members, computation) if isinstance(user, Reshape) else user not in members
        for user in computation.users[x]
    )


def replace_groups(
    computation: Computation,
    groups: Sequence[Sequence[Member]],
    join: Callable[[Sequence[Member], Sequence[Member], Mapping[Value, Value]], Instruction],
) -> Computation:
    """Replaces each group by one instruction. No path may leave a group and come back to it.

    `join` gets the members, those whose values are needed outside, and the new form of each value from outside.
    Members read their operands under any reshapes.
    """
    group_of: dict[Value, Sequence[Member]] = {x: members for members in groups for x in members}

    def inputs(x: Value) -> Sequence[Value]:
        if x not in group_of:
            return x.operands
        members = group_of[x]
        return [y for member in members for y in map(without_reshapes, member.operands) if y not in members]

    rebuilder = Rebuilder()
    for x in post_order([*computation.parameters, *computation.roots], inputs) if groups else ():
        if x not in group_of:
            rebuilder.add(x)
        elif x not in rebuilder.values:
            outputs = [y for y in group_of[x] if _escapes(y, group_of[x], computation)]
            with hlo.origin(group_of[x][0].origin):
                for y, result in zip(outputs, join(group_of[x], outputs, rebuilder.values).unpack()):
                    rebuilder.set(y, hlo.reshape(result, y.shape))
    return rebuilder.finish(computation) if groups else computation
