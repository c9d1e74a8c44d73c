"""Merges a fusion with the elementwise fusions that follow it, into one kernel with several results.

An optimiser's step then passes over its moments and weights once, and a recurrent cell is one kernel.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tensorkiln import hlo
from tensorkiln.hlo import Computation, Instruction, TensorType, Value
from tensorkiln.hlo.contractions import Product, product_in
from tensorkiln.hlo.ir import Broadcast, Constant, Effect, Elementwise, Parameter, Reshape, Sizes, post_order
from tensorkiln.hlo.passes.control_flow import in_every_region
from tensorkiln.hlo.passes.grouping import replace_groups
from tensorkiln.hlo.passes.patterns import read_in_order, without_reshapes
from tensorkiln.hlo.passes.rewriting import inline
from tensorkiln.hlo.primitives import Reverse, Slice
from tensorkiln.hlo.sizes import hint
from tensorkiln.hlo.structure import Fusion, stages
from tensorkiln.support.records import dataclass

_MERGEABLE = Elementwise | Broadcast | Reshape | Slice | Reverse | Parameter | Constant | Sizes
_MAX_MEMBERS = 6
_MAX_MOVED = 32
# Smaller fusions cost next to nothing apart.
_MIN_ELEMENTS = 256


@dataclass(eq=False)
class _Group:
    members: list[Fusion]


def _is_mergeable(x: Fusion, may_have_product: bool) -> bool:
    if not isinstance(x.type, TensorType) or hint(x.size) < _MIN_ELEMENTS:
        return False
    return all(isinstance(y, _MERGEABLE) or (may_have_product and isinstance(y, Product)) for y in x.body.instructions)


def _find_groups(computation: Computation) -> list[_Group]:
    groups: dict[Instruction, _Group] = {}
    last_reader: dict[Value, _Group] = {}
    # A group runs where its first member did. These positions always stay an order that could run.
    position: dict[Value, float] = {x: i for i, x in enumerate(computation.instructions)}
    stage = stages(computation)

    def join(x: Fusion, group: _Group) -> bool:
        first = group.members[0]
        if stage[x] != stage[first]:
            return False
        inside = [i for i, y in enumerate(x.operands) if groups.get(without_reshapes(y)) is group]
        if x.size != first.size or len(group.members) == _MAX_MEMBERS or not read_in_order(x.body).issuperset(inside):
            return False
        # A product's tiles visit memory in no order that a prefetcher could follow for many arrays.
        streams = sum(
            y.size == x.size for member in (*group.members[1:], x) for y in member.operands if y not in groups
        )
        if streams and product_in(first.body):
            return False
        moved: list[Value] = []

        def later_inputs(y: Value) -> list[Value]:
            moved.append(y)
            return [z for z in y.operands if position[z] >= position[first]] if len(moved) <= _MAX_MOVED else []

        others = [y for i, y in enumerate(x.operands) if i not in inside and position[y] >= position[first]]
        order = post_order(others, later_inputs)
        if len(moved) > _MAX_MOVED or any(isinstance(y, Effect) or y is first or is_merged(y) for y in order):
            return False
        for y in order:
            position[y] = (max((position[z] for z in y.operands), default=-1) + position[first]) / 2
        position[x], groups[x] = position[first], group
        group.members.append(x)
        return True

    def is_merged(x: Value) -> bool:
        return x in groups and len(groups[x].members) > 1

    for x in computation.instructions:
        if not (isinstance(x, Fusion) and _is_mergeable(x, may_have_product=True)):
            continue
        # A group that made an operand, or that reads one too.
        alike = [y for y in map(without_reshapes, x.operands) if y.size == x.size]
        neighbours = [group for y in alike for group in (groups.get(y), last_reader.get(y)) if group]
        nearest = max(neighbours, key=lambda group: position[group.members[0]], default=None)
        if not (nearest and _is_mergeable(x, may_have_product=False) and join(x, nearest)):
            groups[x] = _Group([x])
        if _is_mergeable(groups[x].members[0], may_have_product=False):
            last_reader.update(dict.fromkeys(alike, groups[x]))
    return [group for group in dict.fromkeys(groups.values()) if len(group.members) > 1]


def _join(members: Sequence[Fusion], outputs: Sequence[Fusion], new: Mapping[Value, Value]) -> Instruction:
    inputs: dict[Value, Value] = {}
    inner: dict[Value, Value] = {}
    for x in members:
        sources = [
            inner.get(y) or inputs.setdefault(y, hlo.parameter(y.type)) for y in map(without_reshapes, x.operands)
        ]
        (inner[x],) = inline(x.body, [hlo.reshape(source, y.shape) for source, y in zip(sources, x.operands)])
    body = Computation(inputs.values(), [hlo.reshape(inner[x], members[0].shape) for x in outputs])
    return Fusion(tuple(new[y] for y in inputs), body)


@in_every_region
def merge_fusions(computation: Computation) -> Computation:
    return replace_groups(computation, [group.members for group in _find_groups(computation)], _join)
