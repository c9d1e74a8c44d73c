"""Groups instructions into fusions, each of which becomes one kernel.

From the results backwards, an instruction joins its users' fusion if that computes none of its elements twice.
Views are free, so they join every fusion that uses them. Anything else is the root of a new fusion.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from dataclasses import field
from typing import NamedTuple

from tensorkiln import hlo
from tensorkiln.hlo import Computation, Instruction, TensorType, Value
from tensorkiln.hlo.contractions import Product
from tensorkiln.hlo.ir import Apply, Broadcast, Constant, Cost, Elementwise, Parameter, Reshape, Sizes, View, post_order
from tensorkiln.hlo.passes.control_flow import in_every_region
from tensorkiln.hlo.passes.patterns import has_cost, without_reshapes
from tensorkiln.hlo.passes.rewriting import Rebuilder
from tensorkiln.hlo.primitives import (
    Concatenate,
    DynamicSlice,
    Fft,
    Gather,
    Iota,
    Pad,
    Reduce,
    ReduceWindow,
    Scan,
    Update,
)
from tensorkiln.hlo.sizes import at_most, hint
from tensorkiln.hlo.structure import Fusion
from tensorkiln.support.records import dataclass

_FREE = View | Iota | Sizes | DynamicSlice
_SINGLE_USE = Elementwise | Concatenate | Pad | Gather | ReduceWindow
# An anchor decides its kernel's loops, so a fusion has one, and only elementwise work may follow it.
_ANCHORS = Reduce | Product
_FUSIBLE = _FREE | _SINGLE_USE | _ANCHORS | Update | Scan | Fft

# These bound the time to compile one kernel, and the depth to which element functions recurse.
_MAX_INSTRUCTIONS = 600
_MAX_PATH = 24
_MAX_PIECES = 6
_MAX_REPEATED_OPERATIONS = 8
_LARGE_BYTES = 256 << 10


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
    return isinstance(x, _FREE) or (isinstance(x, Constant) and not x.shape)


def is_stack(x: Instruction) -> bool:
    return isinstance(x, Concatenate) and math.prod(x.shape[x.axis :]) == len(x.operands)


def _operand_uses(x: Instruction, use: _Use) -> Iterator[tuple[Value, _Use | None]]:
    """How `x`, used in this way, uses each operand. None: the operand must lie in memory."""
    for i, operand in enumerate(x.operands):
        if isinstance(x, Product) or (isinstance(x, Update) and i == 0):
            yield operand, None
        elif isinstance(x, Elementwise | Reshape):
            yield operand, use
        else:
            # A stack's pieces and a transform's parts are computed together, so they may share their producers.
            step = x if is_stack(x) or isinstance(x, Reduce | Fft) else (x, i)
            yield operand, _Use(use.group, (*use.path, step), use.repeats or _repeats(x, i))


def _repeats(x: Instruction, index: int) -> bool:
    operand = x.operands[index]
    match x:
        case Broadcast():
            return not at_most(x.size, operand.size)
        case Gather():
            return index == 0 or not at_most(x.size, operand.size)
        case ReduceWindow():
            return not operand.shape or not all(map(at_most, x.window.sizes, x.window.strides))
        case Reduce():
            return index >= len(x.operands) // 2
        case Update():
            return index > 1
        case Pad() | DynamicSlice():
            return index > 0
    return False


def _is_simple(x: Value) -> bool:
    return has_cost(x, Cost.SIMPLE) if isinstance(x, Apply) else isinstance(x, Elementwise)


def _cheap_to_repeat(computation: Computation) -> set[Value]:
    """Values that a few simple operations make from counters and broadcasts, faster than memory could give them."""
    costs: dict[Value, int] = {}
    for x in computation.instructions:
        if isinstance(x, Iota | Broadcast):
            costs[x] = 0
        elif _is_simple(x) and all(operand in costs for operand in x.operands):
            costs[x] = 1 + sum(costs[operand] for operand in x.operands)
    return {x for x, cost in costs.items() if cost <= _MAX_REPEATED_OPERATIONS}


def _is_shift_of_shared(x: Value, computation: Computation) -> bool:
    """Whether `x` shifts or scales, as a normalisation does, a large tensor that lies in memory anyway.

    Its users may as well read that tensor, which saves a pass over memory.
    """
    if not (isinstance(x, Apply) and _is_simple(x) and len(x.operands) == 2 and hint(x.nbytes) >= _LARGE_BYTES):
        return False
    whole, vector = x.operands
    return (
        isinstance(vector, Broadcast)
        and bool(vector.axes)
        and (isinstance(whole, Parameter) or len(computation.users[whole]) > 1)
    )


def _may_join(x: Instruction, uses: Collection[_Use], is_cheap: bool) -> bool:
    for group, path, _ in uses:
        if len(path) > _MAX_PATH or (len(group.members) > _MAX_INSTRUCTIONS and not _is_free(x)):
            return False
        # An update that reads what it changes cannot work in place.
        if isinstance(group.root, Update) and not isinstance(x, Reshape):
            updated = without_reshapes(group.root.operands[0])
            if any(without_reshapes(operand) is updated for operand in x.operands):
                return False
    if _is_free(x) or (is_cheap and not any(use.repeats for use in uses)):
        return True
    if len(uses) > 1 or not isinstance(x.type, TensorType):
        return False
    ((group, path, repeats),) = uses
    if isinstance(x, _ANCHORS):
        return not path and not group.has_anchor
    if isinstance(x, Pad) and repeats:
        return isinstance(group.root, ReduceWindow)  # it only adds a test to each tap
    return isinstance(x, _SINGLE_USE) and not repeats and len(x.operands) <= _MAX_PIECES


def _find_groups(computation: Computation, roots: Collection[Value]) -> dict[Instruction, _Group]:
    groups: dict[Instruction, _Group] = {}
    uses: defaultdict[Value, dict[_Use, None]] = defaultdict(dict)
    stored, cheap = {*computation.results, *roots}, _cheap_to_repeat(computation)
    shifts = {x for x in computation.instructions if _is_shift_of_shared(x, computation)}
    cheap |= {x for x in shifts if x.operands[0] not in shifts}

    def add(x: Instruction, use: _Use) -> None:
        use.group.members.add(x)
        use.group.has_anchor |= isinstance(x, _ANCHORS)
        for operand, operand_use in _operand_uses(x, use):
            if operand_use is None:
                stored.add(operand)
            else:
                uses[operand][operand_use] = None

    for x in reversed(computation.instructions):
        mine = uses.pop(x, {})
        if not isinstance(x, _FUSIBLE) and not _is_free(x):
            stored.update(x.operands)
            continue
        if mine and (x not in stored or _is_free(x)) and _may_join(x, mine, x in cheap):
            for use in mine:
                add(x, use)
            if x not in stored:
                continue
        if isinstance(x, Reshape):
            stored.add(x.operands[0])  # the same memory under another shape
        else:
            groups[x] = _Group(x)
            add(x, _Use(groups[x], ()))
    return groups


def _misplaced_stacks(group: _Group) -> list[Instruction]:
    """A stack's pieces are computed together only by a loop that runs straight through all the elements."""
    stacks = [x for x in group.members if is_stack(x) and x is not group.root and x.size != len(x.operands)]

    def is_straight(x: Instruction) -> bool:
        if isinstance(x, _ANCHORS) or not isinstance(x.type, TensorType):
            return False
        is_flat = x.size == 1 or (x.rank == 1 and isinstance(x, _FREE)) or (isinstance(x, Broadcast) and not x.axes)
        return is_flat or isinstance(x, Elementwise | Reshape) or is_stack(x)

    return [] if not stacks or all(map(is_straight, group.members)) else stacks


def _outline(group: _Group) -> tuple[Computation, list[Value]]:
    """The group as a computation, and the values that it reads. What an update changes is the first of those."""
    root = group.root
    updated = root.operands[: isinstance(root, Update)]
    own: list[Value] = [hlo.parameter(x.type) for x in updated]
    inputs: dict[Value, Value] = {}
    inner: dict[Value, Value] = {}

    def computed_operands(x: Value) -> list[Value]:
        # A product reads memory, even where its epilogue computes the same value for itself.
        operands = () if isinstance(x, Product) else x.operands[len(updated) if x is root else 0 :]
        return [y for y in operands if y in group.members]

    def read(x: Value) -> Value:
        if x not in inputs:
            inputs[x] = hlo.parameter(x.type)
        return inputs[x]

    for x in post_order([root], computed_operands):
        given, computed = own if x is root else [], computed_operands(x)
        inner[x] = x.with_operands(
            [*given, *(inner[y] if y in computed else read(y) for y in x.operands[len(given) :])]
        )
    return Computation([*own, *inputs.values()], inner[root].unpack()), [*updated, *inputs]


@in_every_region
def fuse(computation: Computation) -> Computation:
    groups, rebuilder = _find_groups(computation, ()), Rebuilder()
    if stacks := [x for group in groups.values() for x in _misplaced_stacks(group)]:
        groups = _find_groups(computation, stacks)
    for x in computation.instructions:
        if x in groups:
            body, inputs = _outline(groups[x])
            with hlo.origin(next((y.origin for y in body.instructions if isinstance(y, _ANCHORS)), x.origin)):
                rebuilder.set(x, Fusion(tuple(rebuilder.values[y] for y in inputs), body))
        else:
            rebuilder.add(x)
    return rebuilder.finish(computation)
