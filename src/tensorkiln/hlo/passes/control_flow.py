"""Rewrites that slim loops and branches."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.hlo import Computation, TensorType, Value, evaluate
from tensorkiln.hlo.ir import Constant, Elementwise, Get, Token, post_order
from tensorkiln.hlo.passes.patterns import known_scalar
from tensorkiln.hlo.passes.rewriting import (
    Rebuilder,
    Replacement,
    Transformation,
    everywhere,
    inline,
    map_nested,
    rewrite,
    with_attributes_of,
)
from tensorkiln.hlo.structure import Conditional, ControlFlow, While
from tensorkiln.hlo.tracing import is_free

_MAX_UNROLLED_ITERATIONS = 8
_MAX_UNROLLED_INSTRUCTIONS = 256


def in_every_region(transform: Transformation) -> Transformation:
    """Applies `transform` to the entry and to loops and branches, but not to fusions or functions of scalars."""

    def run(computation: Computation) -> Computation:
        controls = [x for x in computation.instructions if isinstance(x, ControlFlow)]
        changed: dict[Value, Value] = {x: new for x in controls if (new := map_nested(x, run)) is not x}
        return transform(with_attributes_of(changed, computation))

    return run


def substituted(computation: Computation, changes: dict[Value, Value], parameters: Sequence[Value]) -> Computation:
    """`computation` with some values replaced, and with these parameters."""
    rebuilder = Rebuilder(changes.items())
    for instruction in computation.instructions:
        rebuilder.add(instruction)
    results = [rebuilder.values[result] for result in computation.results]
    return Computation(parameters, results, computation.token and rebuilder.values[computation.token])


@rewrite(Conditional)
def take_known_branch(it: Conditional) -> Replacement:
    token, index, *captures = it.operands
    if (known := known_scalar(index)) is None:
        return None
    branch = it.branches[int(known) if 0 <= known < len(it.branches) else -1]
    changes = dict(zip(branch.parameters, captures))
    changes |= {x: token for x in branch.instructions if isinstance(x, Token)}
    taken = substituted(branch, changes, ())
    return [taken.token or token, *taken.results]


@rewrite(While)
def capture_unchanged_state(it: While) -> Replacement:
    body, values, count = it.body, it.arguments, it.state_count
    changing = [i for i in range(count) if body.results[i] is not body.parameters[i]]
    if len(changing) == count:
        return None
    order = changing + sorted(set(range(len(values))) - set(changing))
    return _keeping(it, order, changing, values[:count])


def _keeping(it: ControlFlow, order: Sequence[int], kept: Sequence[int], others: Sequence[Value]) -> list[Value]:
    """Rebuilds `it` with the arguments in `order` and the results `kept`. `others` stand in for the rest."""
    computations = []
    for position, region in enumerate(it.computations):
        is_condition = isinstance(it, While) and position == 0
        results = region.results if is_condition else [region.results[i] for i in kept]
        computations.append(Computation([region.parameters[i] for i in order], results, region.token))
    token, *results = it.with_regions(computations, [it.arguments[i] for i in order]).unpack()
    new = dict(zip(kept, results))
    return [token, *(new.get(i, other) for i, other in enumerate(others))]


@rewrite(ControlFlow)
def trim_captures(it: ControlFlow) -> Replacement:
    """Drops captures that are unused or repeated, and moves those that cost nothing inside."""
    values, count, computations = it.arguments, it.state_count, it.computations
    first: dict[Value, int] = {}
    for i, value in list(enumerate(values))[count:]:
        is_used = any(c.users[c.parameters[i]] or c.parameters[i] in c.results for c in computations)
        if is_used and not is_free(value):
            first.setdefault(value, i)
    kept = [*range(count), *first.values()]
    if len(kept) == len(values):
        return None
    trimmed = []
    for region in computations:
        pairs = list(zip(region.parameters, values))[count:]
        changes = {parameter: region.parameters[first[x]] if x in first else x for parameter, x in pairs}
        trimmed.append(substituted(region, changes, [region.parameters[i] for i in kept]))
    return it.with_regions(trimmed, [values[i] for i in kept])


def _is_scalar_arithmetic(x: Value) -> bool:
    return isinstance(x, Elementwise | Constant) and not x.shape


def _operands_of_arithmetic(x: Value) -> Sequence[Value]:
    return x.operands if _is_scalar_arithmetic(x) else ()


@rewrite(While)
def unroll_short_loop(it: While) -> Replacement:
    """A few iterations of a small, pure body become straight code, which later passes can treat as a whole."""
    if it.body.token or it.condition.token:
        return None
    state, captures = list(it.arguments[: it.state_count]), it.arguments[it.state_count :]
    if any(not isinstance(x.type, TensorType) for x in (*state, *captures)):
        return None
    for _ in range(min(_MAX_UNROLLED_ITERATIONS, _MAX_UNROLLED_INSTRUCTIONS // (len(it.body.instructions) + 1)) + 1):
        (holds,) = inline(it.condition, [*state, *captures])
        if not all(map(_is_scalar_arithmetic, post_order([holds], _operands_of_arithmetic))):
            return None
        if not evaluate(Computation([], [holds]), [])[0]:
            return [it.operands[0], *state]
        state = inline(it.body, [*state, *captures])
    return None


REWRITES = (take_known_branch, capture_unchanged_state, trim_captures, unroll_short_loop)


def _live_results(it: ControlFlow, used: set[int]) -> list[int]:
    if isinstance(it, Conditional):
        return sorted(used)
    condition, body = it.computations
    count = it.state_count
    live = used | {i for i in range(count) if condition.users[condition.parameters[i]]}
    live |= {i for i in range(count) if condition.parameters[i] in condition.results}
    while True:
        needed = set(post_order([*([body.token] if body.token else []), *(body.results[i] for i in live)]))
        grown = live | {i for i in range(count) if body.parameters[i] in needed}
        if grown == live:
            return sorted(live)
        live = grown


def _drop_dead_results(computation: Computation) -> Computation:
    if computation.token is None:
        return computation
    rebuilder = Rebuilder()
    for old in computation.instructions:
        rebuilder.add(old)
        if isinstance(it := rebuilder.values.get(old), ControlFlow):
            live = _live_results(
                it, {get.index - 1 for get in computation.users[old] if isinstance(get, Get) and get.index}
            )
            if len(live) < len(it.result_types) - 1:
                count = it.state_count
                order = [*(live if count else ()), *range(count, len(it.arguments))]
                rebuilder.set(old, _keeping(it, order, live, it.unpack()[1:]))
    return rebuilder.finish(computation)


# Other dead code needs no pass, since a computation is only what its roots depend on.
drop_dead_results = everywhere(_drop_dead_results)
