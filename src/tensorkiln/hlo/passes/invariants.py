"""Moves work to where it is done least often: out of loops, and out of the request if it needs only weights."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

from tensorkiln import hlo
from tensorkiln.hlo import Computation, Instruction, TensorType, Value
from tensorkiln.hlo.ir import Broadcast, Constant, Effect, Elementwise, Load, Parameter, Reshape, Sizes, Token, View
from tensorkiln.hlo.passes.control_flow import substituted
from tensorkiln.hlo.passes.rewriting import Rebuilder, Replacement, inline
from tensorkiln.hlo.primitives import Concatenate, Dot, Gather, Iota, Pad, Reduce
from tensorkiln.hlo.sizes import hint, is_late
from tensorkiln.hlo.specialization import is_open, open_sizes
from tensorkiln.hlo.structure import ControlFlow, While

_VARYING = Effect | Parameter | Token | Load
# These cost nothing where they are used, and memory if they are moved.
_FREE = Parameter | Constant | Sizes | Iota | Broadcast | Reshape
# The evaluator prepares weights, so it gets only what takes time in proportion to their size. The model's own
# products are contractions by then, and any dot is a backend's small transform.
_PREPARABLE = _FREE | Elementwise | View | Pad | Concatenate | Gather | Reduce | Dot
_SMALL = 4096
_MAX_GROWTH = 32


def _invariants(
    computation: Computation, sources: Iterable[Value], may_move: Callable[[Value], bool] = lambda x: True
) -> set[Value]:
    """Finds the tensors that follow from `sources` and constants alone, and are not much larger than those."""
    footprints = {x: hint(x.size) for x in sources if isinstance(x.type, TensorType)}
    for x in computation.instructions:
        if isinstance(x, _VARYING) or not isinstance(x.type, TensorType):
            continue
        if all(operand in footprints for operand in x.operands) and may_move(x) and not is_late(*open_sizes(x)):
            inputs = x.value.size if isinstance(x, Constant) else sum(footprints[operand] for operand in x.operands)
            if isinstance(x, _FREE):
                footprints[x] = inputs
            elif hint(x.size) <= max(_SMALL, _MAX_GROWTH * inputs):
                footprints[x] = hint(x.size)
    return set(footprints)


def _weight_values(entry: Computation) -> set[Value]:
    """Finds the values that are computed when the weights are prepared, and not in each call."""
    return _invariants(entry, entry.weights, lambda x: isinstance(x, _PREPARABLE) and not is_open(x))


def _steady_parameters(it: ControlFlow, region: Computation, invariants: Collection[Value]) -> list[Value]:
    """All of a loop's captures; of a branch's, those that are invariant around it."""
    if isinstance(it, While):
        return list(region.parameters[it.state_count :])
    return [parameter for parameter, value in zip(region.parameters, it.arguments) if value in invariants]


def rewrite_knowing_invariants(
    entry: Computation, visit: Callable[[Instruction, Callable[[int], bool]], Replacement]
) -> Computation:
    """Offers each instruction to `visit`, with a test of whether work on its nth operand would be moved away."""

    def run(computation: Computation, sources: Iterable[Value]) -> Computation:
        invariants, rebuilder = _invariants(computation, sources), Rebuilder()
        for old in computation.instructions:

            def replace(it: Instruction, old: Instruction = old) -> Replacement:
                if isinstance(it, ControlFlow) and isinstance(old, ControlFlow):
                    inner = [run(region, _steady_parameters(old, region, invariants)) for region in it.computations]
                    return it.with_regions(inner, it.arguments)
                return visit(it, lambda index: old.operands[index] in invariants)

            rebuilder.add(old, replace)
        return rebuilder.finish(computation)

    return run(entry, entry.weights)


def _frontier(computation: Computation, invariants: Collection[Value]) -> list[Value]:
    """The invariant values that other instructions need, less those that are best left where they are."""
    wanted = [x for user in computation.instructions if user not in invariants for x in user.operands]
    frontier = []
    for x in (*wanted, *computation.results):
        while x in invariants and isinstance(x, _FREE) and x.operands:
            (x,) = x.operands
        if x in invariants and not isinstance(x, _FREE):
            frontier.append(x)
    return list(dict.fromkeys(frontier))


def _hoist(computation: Computation, sources: Iterable[Value]) -> Computation:
    invariants, rebuilder = _invariants(computation, sources), Rebuilder()
    for old in computation.instructions:
        rebuilder.add(old)
        it = rebuilder.values.get(old)
        if not (isinstance(it, ControlFlow) and isinstance(old, ControlFlow)):
            continue
        values, inner, moved = list(it.arguments), [], []
        for region in it.computations:
            steady = _steady_parameters(old, region, invariants)
            inner.append(region := _hoist(region, steady))
            moved.append(_frontier(region, _invariants(region, steady)))
            values += inline(Computation(region.parameters, moved[-1]), it.arguments)
        for i, region in enumerate(inner):
            extra = [[hlo.parameter(x.type) for x in frontier] for frontier in moved]
            parameters = [*region.parameters, *(x for group in extra for x in group)]
            inner[i] = substituted(region, dict(zip(moved[i], extra[i])), parameters)
        rebuilder.set(old, it.with_regions(inner, values))
    return rebuilder.finish(computation)


def hoist_invariants(entry: Computation) -> Computation:
    return _hoist(entry, entry.weights)


def split_weights(entry: Computation) -> tuple[Computation, Computation]:
    """A computation from the weights to their prepared forms, and the rest, whose last parameters are those."""
    weights = entry.weights
    frontier = _frontier(entry, _weight_values(entry))
    changes: dict[Value, Value] = {x: hlo.parameter(x.type, weight=True) for x in frontier}
    others = [x for x in entry.parameters if not (isinstance(x, Parameter) and x.weight)]
    rest = substituted(entry, changes, others)
    used = set(rest.instructions)
    raw = [x for x in weights if x in used]
    rest = Computation([*others, *changes.values(), *raw], rest.results, rest.token)
    return Computation(weights, [*frontier, *raw]), rest
