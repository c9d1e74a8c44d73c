"""Groups instructions into fusions, each of which becomes one kernel.

From the results backwards, an instruction joins its users' fusion if that computes none of its elements twice.
Views are free, so they join every fusion that uses them. Anything else is the root of a new fusion.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorkiln import hlo
from tensorkiln.hlo import Computation, Instruction, Opcode, TensorType, Value
from tensorkiln.hlo.ir import post_order
from tensorkiln.hlo.opcodes import ELEMENTWISE, TRANSCENDENTAL, VIEWS
from tensorkiln.hlo.passes.control_flow import in_every_region
from tensorkiln.hlo.passes.patterns import without_reshapes
from tensorkiln.hlo.passes.rewriting import Rebuilder

_FREE = VIEWS | {Opcode.IOTA, Opcode.DYNAMIC_SLICE}
_SIMPLE = ELEMENTWISE - TRANSCENDENTAL - {Opcode.DIVIDE, Opcode.REMAINDER, Opcode.SQRT, Opcode.RSQRT}
_SINGLE_USE = ELEMENTWISE | {Opcode.CONCATENATE, Opcode.PAD, Opcode.GATHER, Opcode.REDUCE_WINDOW}
# An anchor decides its kernel's loops, so a fusion has one, and only elementwise work may follow it.
_ANCHORS = {Opcode.REDUCE, Opcode.FUSION}
UPDATES = frozenset({Opcode.DYNAMIC_UPDATE_SLICE, Opcode.SCATTER})
_FUSIBLE = _FREE | _SINGLE_USE | _ANCHORS | UPDATES | {Opcode.SCAN}

# These bound the time to compile one kernel, and the depth to which element functions recurse.
_MAX_INSTRUCTIONS = 600
_MAX_PATH = 24
_MAX_PIECES = 6
_MAX_REPEATED_OPERATIONS = 8


@dataclass(eq=False)
class _Group:
    root: Instruction
    members: set[Instruction] = field(default_factory=set)
    has_anchor: bool = False


class _Use(NamedTuple):
    group: _Group
    path: tuple[Hashable, ...]  # what changes the order of the elements between the group's root and here
    repeats: bool = False  # whether an element is read more than once


def _is_free(x: Instruction) -> bool:
    return x.opcode in _FREE or (x.opcode is Opcode.CONSTANT and not x.shape)


def is_stack(x: Instruction) -> bool:
    return x.opcode is Opcode.CONCATENATE and math.prod(x.shape[x.axis :]) == len(x.operands)


def _operand_uses(x: Instruction, use: _Use) -> Iterator[tuple[Value, _Use | None]]:
    """How `x`, used in this way, uses each operand. None: the operand must lie in memory."""
    opcode = x.opcode
    for i, operand in enumerate(x.operands):
        if opcode is Opcode.FUSION or (opcode in UPDATES and i == 0):
            yield operand, None
        elif opcode in ELEMENTWISE or opcode is Opcode.RESHAPE:
            yield operand, use
        else:
            # The pieces of a stack are computed together, so they may share their producers.
            step = x if is_stack(x) or opcode is Opcode.REDUCE else (x, i)
            yield operand, _Use(use.group, (*use.path, step), use.repeats or _repeats(x, i))


def _repeats(x: Instruction, index: int) -> bool:
    operand = x.operands[index]
    match x.opcode:
        case Opcode.BROADCAST:
            return x.size > operand.size
        case Opcode.GATHER:
            return index == 0 or x.size > operand.size
        case Opcode.REDUCE_WINDOW:
            return not operand.shape or any(taps > stride for taps, stride in zip(x.window, x.strides))
        case Opcode.REDUCE:
            return index >= len(x.operands) // 2
        case Opcode.SCATTER | Opcode.DYNAMIC_UPDATE_SLICE:
            return index > 1
        case Opcode.PAD | Opcode.DYNAMIC_SLICE:
            return index > 0
    return False


def _cheap_to_repeat(computation: Computation) -> set[Value]:
    """Values that a few simple operations make from counters and broadcasts, faster than memory could give them."""
    costs: dict[Value, int] = {}
    for x in computation.instructions:
        if x.opcode in (Opcode.IOTA, Opcode.BROADCAST):
            costs[x] = 0
        elif x.opcode in _SIMPLE and all(operand in costs for operand in x.operands):
            costs[x] = 1 + sum(costs[operand] for operand in x.operands)
    return {x for x, cost in costs.items() if cost <= _MAX_REPEATED_OPERATIONS}


def _may_join(x: Instruction, uses: Collection[_Use], is_cheap: bool) -> bool:
    for group, path, _ in uses:
        if len(path) > _MAX_PATH or (len(group.members) > _MAX_INSTRUCTIONS and not _is_free(x)):
            return False
        # An update that reads what it changes cannot work in place.
        if group.root.opcode in UPDATES and x.opcode is not Opcode.RESHAPE:
            updated = without_reshapes(group.root.operands[0])
            if any(without_reshapes(operand) is updated for operand in x.operands):
                return False
    if _is_free(x) or (is_cheap and not any(use.repeats for use in uses)):
        return True
    if len(uses) > 1 or not isinstance(x.type, TensorType):
        return False
    ((group, path, repeats),) = uses
    if x.opcode in _ANCHORS:
        return not path and not group.has_anchor
    if x.opcode is Opcode.PAD and repeats:
        return group.root.opcode is Opcode.REDUCE_WINDOW  # it only adds a test to each tap
    return x.opcode in _SINGLE_USE and not repeats and len(x.operands) <= _MAX_PIECES


def _find_groups(computation: Computation, roots: Collection[Value]) -> dict[Instruction, _Group]:
    groups: dict[Instruction, _Group] = {}
    uses: defaultdict[Value, dict[_Use, None]] = defaultdict(dict)
    stored, cheap = {*computation.results, *roots}, _cheap_to_repeat(computation)

    def add(x: Instruction, use: _Use) -> None:
        use.group.members.add(x)
        use.group.has_anchor |= x.opcode in _ANCHORS
        for operand, operand_use in _operand_uses(x, use):
            if operand_use is None:
                stored.add(operand)
            else:
                uses[operand][operand_use] = None

    for x in reversed(computation.instructions):
        mine = uses.pop(x, {})
        if x.opcode not in _FUSIBLE and not _is_free(x):
            stored.update(x.operands)
            continue
        if mine and (x not in stored or _is_free(x)) and _may_join(x, mine, x in cheap):
            for use in mine:
                add(x, use)
            if x not in stored:
                continue
        if x.opcode is Opcode.RESHAPE:
            stored.add(x.operands[0])  # the same memory under another shape
        else:
            groups[x] = _Group(x)
            add(x, _Use(groups[x], ()))
    return groups


def _misplaced_stacks(group: _Group) -> list[Instruction]:
    """A stack's pieces are computed together only by a loop that runs straight through all the elements."""
    stacks = [x for x in group.members if is_stack(x) and x is not group.root and x.size > len(x.operands)]

    def is_straight(x: Instruction) -> bool:
        if x.opcode in _ANCHORS or not isinstance(x.type, TensorType):
            return False
        is_flat = x.size == 1 or (x.rank == 1 and x.opcode in _FREE) or (x.opcode is Opcode.BROADCAST and not x.axes)
        return is_flat or x.opcode in ELEMENTWISE or x.opcode is Opcode.RESHAPE or is_stack(x)

    return [] if not stacks or all(map(is_straight, group.members)) else stacks


def _outline(group: _Group) -> tuple[Computation, list[Value]]:
    """The group as a computation, and the values that it reads. What an update changes is the first of those."""
    root = group.root
    updated = root.operands[: root.opcode in UPDATES]
    own = [hlo.parameter(x.type) for x in updated]
    inputs: dict[Value, Value] = {}
    inner: dict[Value, Value] = {}

    def computed_operands(x: Value) -> list[Value]:
        # A product reads memory, even where its epilogue computes the same value for itself.
        operands = () if x.opcode is Opcode.FUSION else x.operands[len(updated) if x is root else 0 :]
        return [y for y in operands if y in group.members]

    def read(x: Value) -> Value:
        if x not in inputs:
            inputs[x] = hlo.parameter(x.type)
        return inputs[x]

    for x in post_order([root], computed_operands):
        given, computed = own if x is root else [], computed_operands(x)
        inner[x] = x.replace([*given, *(inner[y] if y in computed else read(y) for y in x.operands[len(given) :])])
    return Computation([*own, *inputs.values()], inner[root].unpack()), [*updated, *inputs]


@in_every_region
def fuse(computation: Computation) -> Computation:
    groups, rebuilder = _find_groups(computation, ()), Rebuilder()
    if stacks := [x for group in groups.values() for x in _misplaced_stacks(group)]:
        groups = _find_groups(computation, stacks)
    for x in computation.instructions:
        if x in groups:
            body, inputs = _outline(groups[x])
            with hlo.origin(next((y.origin for y in body.instructions if y.opcode in _ANCHORS), x.origin)):
                rebuilder.set(x, Instruction(Opcode.FUSION, [rebuilder.values[y] for y in inputs], body=body))
        else:
            rebuilder.add(x)
    return rebuilder.finish(computation)
