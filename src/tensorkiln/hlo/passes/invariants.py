"""Moves work to where it is done least often: out of loops, and out of the request if it needs only weights."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

from tensorkiln import hlo
from tensorkiln.hlo import Computation, Instruction, Opcode, TensorType, Value
from tensorkiln.hlo.opcodes import CONTROL_FLOW, EFFECTS, ELEMENTWISE, VIEWS
from tensorkiln.hlo.passes.control_flow import arguments, regions, state_count, substituted, with_regions
from tensorkiln.hlo.passes.rewriting import Rebuilder, Replacement, inline

_VARYING = EFFECTS | {Opcode.PARAMETER, Opcode.TOKEN, Opcode.LOAD}
# These cost nothing where they are used, and memory if they are moved.
_FREE = {Opcode.PARAMETER, Opcode.CONSTANT, Opcode.IOTA, Opcode.BROADCAST, Opcode.RESHAPE}
# The evaluator prepares weights, so it gets only what takes time in proportion to their size. The model's own
# products are fusions by then, and any dot is a backend's small transform.
_PREPARABLE = _FREE | ELEMENTWISE | VIEWS | {Opcode.PAD, Opcode.CONCATENATE, Opcode.GATHER, Opcode.REDUCE, Opcode.DOT}
_SMALL = 4096
_MAX_GROWTH = 32


def _weights(entry: Computation) -> list[Value]:
    return [x for x in entry.parameters if x.attrs.get("weight")]


def _invariants(
    computation: Computation, sources: Iterable[Value], only: Collection[Opcode] | None = None
) -> set[Value]:
    """The tensors that follow from `sources` and constants alone, and are not much larger than those."""
    footprints = {x: x.size for x in sources if isinstance(x.type, TensorType)}
    for x in computation.instructions:
        if x.opcode in _VARYING or not isinstance(x.type, TensorType) or (only and x.opcode not in only):
            continue
        if all(operand in footprints for operand in x.operands):
            inputs = x.size if x.opcode is Opcode.CONSTANT else sum(footprints[operand] for operand in x.operands)
            if x.opcode in _FREE:
                footprints[x] = inputs
            elif x.size <= max(_SMALL, _MAX_GROWTH * inputs):
                footprints[x] = x.size
    return set(footprints)


def weight_values(entry: Computation) -> set[Value]:
    """The values that are computed when the weights are prepared, and not in each call."""
    return _invariants(entry, _weights(entry), _PREPARABLE)


def _steady_parameters(it: Instruction, region: Computation, invariants: Collection[Value]) -> list[Value]:
    """All of a loop's captures; of a branch's, those that are invariant around it."""
    if it.opcode is Opcode.WHILE:
        return list(region.parameters[state_count(it) :])
    return [parameter for parameter, value in zip(region.parameters, arguments(it)) if value in invariants]


def rewrite_knowing_invariants(
    entry: Computation, visit: Callable[[Instruction, Callable[[int], bool]], Replacement]
) -> Computation:
    """Offers each instruction to `visit`, with a test of whether work on its nth operand would be moved away."""

    def run(computation: Computation, sources: Iterable[Value]) -> Computation:
        invariants, rebuilder = _invariants(computation, sources), Rebuilder()
        for old in computation.instructions:

            def replace(it: Instruction, old: Instruction = old) -> Replacement:
                if it.opcode in CONTROL_FLOW:
                    inner = [run(region, _steady_parameters(old, region, invariants)) for region in regions(it)]
                    return with_regions(it, inner, arguments(it))
                return visit(it, lambda index: old.operands[index] in invariants)

            rebuilder.add(old, replace)
        return rebuilder.finish(computation)

    return run(entry, _weights(entry))


def _frontier(computation: Computation, invariants: Collection[Value]) -> list[Value]:
    """The invariant values that other instructions need, less those that are best left where they are."""
    wanted = [x for user in computation.instructions if user not in invariants for x in user.operands]
    frontier = []
    for x in (*wanted, *computation.results):
        while x in invariants and x.opcode in _FREE and x.operands:
            (x,) = x.operands
        if x in invariants and x.opcode not in _FREE:
            frontier.append(x)
    return list(dict.fromkeys(frontier))


def _hoist(computation: Computation, sources: Iterable[Value]) -> Computation:
    invariants, rebuilder = _invariants(computation, sources), Rebuilder()
    for old in computation.instructions:
        rebuilder.add(old)
        if old.opcode not in CONTROL_FLOW:
            continue
        it = rebuilder.values[old]
        values, inner, moved = list(arguments(it)), [], []
        for region in regions(it):
            steady = _steady_parameters(old, region, invariants)
            inner.append(region := _hoist(region, steady))
            moved.append(_frontier(region, _invariants(region, steady)))
            values += inline(Computation(region.parameters, moved[-1]), arguments(it))
        for i, region in enumerate(inner):
            extra = [[hlo.parameter(x.type) for x in frontier] for frontier in moved]
            parameters = [*region.parameters, *(x for group in extra for x in group)]
            inner[i] = substituted(region, dict(zip(moved[i], extra[i])), parameters)
        rebuilder.set(old, with_regions(it, inner, values))
    return rebuilder.finish(computation)


def hoist_invariants(entry: Computation) -> Computation:
    return _hoist(entry, _weights(entry))


def split_weights(entry: Computation) -> tuple[Computation, Computation]:
    """A computation from the weights to their prepared forms, and the rest, whose last parameters are those."""
    weights = _weights(entry)
    frontier = _frontier(entry, weight_values(entry))
    changes = {x: hlo.parameter(x.type, weight=True) for x in frontier}
    others = [x for x in entry.parameters if not x.attrs.get("weight")]
    rest = substituted(entry, changes, others)
    used = set(rest.instructions)
    raw = [x for x in weights if x in used]
    rest = Computation([*others, *changes.values(), *raw], rest.results, rest.token)
    return Computation(weights, [*frontier, *raw]), rest
