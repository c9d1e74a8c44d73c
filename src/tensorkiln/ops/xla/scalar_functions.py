"""Turns a function of the graph's library into a comparator, reducer or combiner."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import cast

from tensorkiln import hlo
from tensorkiln.errors import UnimplementedError
from tensorkiln.graph.nodes import Callee
from tensorkiln.hlo import Computation, Instruction, Value
from tensorkiln.hlo.passes.rewriting import Rebuilder, Replacement
from tensorkiln.hlo.structure import Check, Conditional, NewRef, While
from tensorkiln.ops.context import LoweringContext


def scalar_function(context: LoweringContext, callee: Callee) -> Callable[..., list[Value]]:
    """Lowers `callee` as straight-line code: it takes all branches and selects, and like XLA it makes no checks."""

    def call(*arguments: Value) -> list[Value]:
        return cast("list[Value]", context.call(callee, arguments))

    def apply(*scalars: Value) -> list[Value]:
        traced = hlo.trace(call, *(x.type for x in scalars))
        return _without_effects(traced, scalars)

    return apply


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
