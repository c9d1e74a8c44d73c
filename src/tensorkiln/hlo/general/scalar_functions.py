"""Comparators, reducers and combiners: functions of scalars that have no effects."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tensorkiln import hlo
from tensorkiln.errors import UnimplementedError
from tensorkiln.hlo import Computation, Instruction, Value
from tensorkiln.hlo.ir import Elementwise
from tensorkiln.hlo.passes.rewriting import Rebuilder, Replacement
from tensorkiln.hlo.structure import Check, Conditional, NewRef, While

OnScalars: TypeAlias = Callable[..., list[Value]]


def straight_line(function: OnScalars) -> OnScalars:
    """Wraps `function` to take all its branches and select, and like XLA to make no checks."""
    return lambda *scalars: _without_effects(hlo.trace(function, *(x.type for x in scalars)), scalars)


def for_each_element(function: Computation, xs: Sequence[Value]) -> list[Value]:
    """Applies a function of scalars to tensors of one shape."""
    shape, values = xs[0].shape, dict(zip(function.parameters, xs))
    for x in function.instructions[len(xs) :]:
        if isinstance(x, Elementwise) and not x.shape:
            values[x] = x.with_operands(values[y] for y in x.operands)
        elif x.operands or x.shape:
            raise UnimplementedError(f"a function that is mapped must be arithmetic on scalars, but has a {x.opcode}")
        else:
            values[x] = hlo.broadcast(x, shape, ())
    return [values[result] for result in function.results]


def _without_effects(computation: Computation, arguments: Sequence[Value]) -> list[Value]:
    rebuilder = Rebuilder(zip(computation.parameters, arguments))
    for instruction in computation.instructions:
        rebuilder.add(instruction, _drop_effect)
    return [rebuilder.values[result] for result in computation.results]


def _drop_effect(instruction: Instruction) -> Replacement:
    if isinstance(instruction, Check):
        return instruction.operands[0]
    if isinstance(instruction, Conditional):
        token, index, *captures = instruction.operands
        *earlier, results = (_without_effects(branch, captures) for branch in instruction.branches)
        for position, taken in enumerate(earlier):
            results = [hlo.select(hlo.equal(index, position), *pair) for pair in zip(taken, results)]
        return [token, *results]
    if isinstance(instruction, While | NewRef):
        raise UnimplementedError("a comparator or reducer cannot loop or keep state", node=instruction.origin)
    return None
