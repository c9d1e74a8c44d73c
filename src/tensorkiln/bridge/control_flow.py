"""Lowers branches and loops to HLO conditionals and whiles."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Protocol

from tensorkiln import dtypes, hlo, ops
from tensorkiln.bridge.constants import Constants
from tensorkiln.bridge.forms import Form, Forms, filled, flatten, parts_of, varying
from tensorkiln.bridge.late_sizes import LateSizes, check_unless
from tensorkiln.bridge.plans import commonly_forwarded, plan
from tensorkiln.bridge.variables import TracedVariable, Variables
from tensorkiln.errors import DeadlineExceededError, InvalidArgumentError, OpError, UnimplementedError
from tensorkiln.graph.nodes import Callee, Node
from tensorkiln.hlo import Value
from tensorkiln.hlo.tracing import switch_traced
from tensorkiln.ops.context import TracingContext
from tensorkiln.ops.symbolic import UNSET, Choice, NotCompilableError, OptionalValue, Stacked, Traced
from tensorkiln.support.records import dataclass


class RegionTracer(TracingContext, Protocol):
    """What branches and loops need of the tracer."""

    constants: Constants
    late: LateSizes
    variables: Variables
    taken: dict[tuple[Value, int], int]  # the branch that is being lowered, by its selector and the number of branches

    def follow(self, selector: Value) -> bool:
        """Has later traces take only the branch that this node's selector picks. Fails unless sizes decide that."""

    def is_followed(self) -> bool:
        """Tells whether an earlier trace has called `follow` for this node."""


@dataclass
class Outcome:
    error: OpError | None = None


@contextmanager
def failing_at_run_time(node: Node | None = None) -> Iterator[Outcome]:
    """Turns an error found while tracing into a check, so that it is raised only if the program gets there."""
    outcome = Outcome()
    try:
        yield outcome
    except (UnimplementedError, DeadlineExceededError):
        raise
    except OpError as error:
        outcome.error = error.blame(node)
        check_unless(hlo.constant(False), error)


@contextmanager
def _region(tracer: RegionTracer, stored: set[Value]) -> Iterator[Outcome]:
    """Surrounds the tracing of a nested computation, and adds to `stored` the variables' refs that it writes."""
    tracer.variables.enter_region()
    with tracer.late.region(), failing_at_run_time(tracer.node) as outcome:
        try:
            yield outcome
        finally:
            stored |= tracer.variables.leave_region().stored


def _carried(tracer: RegionTracer, values: Sequence[Traced], forwarded: Sequence[int | None]) -> tuple[Traced, ...]:
    """Gives a value for each output of the node, with references read, and UNSET where an input is passed on."""
    types = ops.definition(tracer.node.op).output_dtypes(tracer.node.attrs)
    if not len(values) == len(types) == len(forwarded):
        raise InvalidArgumentError(f"has {len(types)} outputs, but its function does not return as many")

    def settled(x: Traced, dtype: dtypes.DType | None) -> Traced:
        is_reference = isinstance(x, TracedVariable) and dtype != dtypes.RESOURCE
        return tracer.tensor(x) if is_reference or isinstance(x, Stacked) else x

    return tuple(settled(x, dtype) if at is None else UNSET for x, dtype, at in zip(values, types, forwarded))


def _with_forwarded(
    values: Sequence[Traced], forwarded: Sequence[int | None], arguments: Sequence[Traced]
) -> list[Traced]:
    return [x if at is None else arguments[at] for x, at in zip(values, forwarded)]


def _taken(tracer: RegionTracer, selector: Value, count: int) -> int | None:
    """Finds the branch that `selector` picks, if that is known, or if this node lies in a branch that it picked."""
    known = tracer.known(selector)
    if known is None:
        return tracer.taken.get((selector, count))
    index = int(not known) if selector.dtype == dtypes.BOOL else int(known)
    return index if 0 <= index < count else count - 1


def branch(
    tracer: RegionTracer, selector: Value, branches: Sequence[Callee], arguments: Sequence[Traced]
) -> list[Traced]:
    count = len(branches)
    if tracer.is_followed():
        tracer.constants.require(selector)
    if (taken := _taken(tracer, selector, count)) is not None:
        return tracer.call(branches[taken], arguments)
    forwarded = commonly_forwarded([plan(callee.function) for callee in branches])

    def lower(index: int) -> tuple[Traced, ...]:
        def kept_apart(optional: OptionalValue | Choice) -> Choice:
            return Choice(selector, tuple(optional if other == index else UNSET for other in range(count)))

        results = _carried(tracer, tracer.call(branches[index], arguments), forwarded)
        return tuple(kept_apart(x) if isinstance(x, OptionalValue | Choice) else x for x in results)

    try:
        return _with_forwarded(_conditional(tracer, selector, count, lower, arguments), forwarded, arguments)
    except NotCompilableError:
        # Branches that cannot be joined get a program each, if the sizes alone choose between them.
        if tracer.follow(selector):
            tracer.trace_again()
        raise


def chosen(tracer: RegionTracer, x: Traced) -> Traced:
    """Resolves a Choice to the optional that it stands for at this point. Returns any other `x` as it is."""
    if not isinstance(x, Choice):
        return x
    if (taken := _taken(tracer, x.selector, len(x.options))) is not None:
        return chosen(tracer, x.options[taken])
    return _conditional(tracer, x.selector, len(x.options), lambda index: chosen(tracer, x.options[index]), ())


def _conditional(
    tracer: RegionTracer, selector: Value, count: int, lower: Callable[[int], Form], arguments: Sequence[Traced]
) -> Form:
    def may_grow() -> bool:
        return not tracer.constants.follows_from_sizes(selector) or tracer.late.serve_for_specializing()

    forms, stored = Forms(tracer.constants, tracer.late, arguments, may_grow), set[Value]()
    scopes, results = [], []
    for index in range(count):
        result = UNSET
        tracer.taken[selector, count] = index
        with hlo.scope() as effects, _region(tracer, stored) as outcome:
            result = lower(index)
        del tracer.taken[selector, count]
        scopes.append(effects)
        results.append(result)
    form = reduce(forms.join, map(forms.of, results))
    # A value that leaves twice is one value afterwards too, so that a selector stays recognisable.
    columns = list(zip(*(parts_of(result, form) for result in results)))
    distinct = list(dict.fromkeys(columns))
    branches = [(effects, [filled(column[index]) for column in distinct]) for index, effects in enumerate(scopes)]
    number = hlo.convert(~selector, dtypes.I32) if selector.dtype == dtypes.BOOL else selector
    parts = dict(zip(distinct, switch_traced(number, branches)))
    tracer.variables.forget(stored)
    if form is UNSET and outcome.error:
        raise outcome.error
    return forms.unflatten(form, (parts[column] for column in columns))


class _Widened(Exception):
    """The loop's body changes something that was assumed to stay. Holds the form that allows for it."""


def loop(
    tracer: RegionTracer, condition: Callable[[Sequence[Traced]], Value], body: Callee, arguments: Sequence[Traced]
) -> list[Traced]:
    # What the body passes on unchanged is used from outside, so that constants and weights stay known as such.
    forwarded = plan(body.function).invariant

    def carried(values: Sequence[Traced]) -> tuple[Traced, ...]:
        return tuple(chosen(tracer, x) for x in _carried(tracer, values, forwarded))

    start, stored = carried(arguments), set[Value]()
    forms = Forms(tracer.constants, tracer.late, arguments)
    form: Form = tuple(varying(forms.of(x)) for x in start)

    def state(parts: Sequence[Value]) -> list[Traced]:
        return _with_forwarded(forms.unflatten(form, iter(parts)), forwarded, arguments)

    def goes_on(*parts: Value) -> Value:
        with _region(tracer, stored):
            return condition(state(parts))
        return hlo.constant(False)

    def step(*parts: Value) -> Sequence[Value]:
        with _region(tracer, stored):
            results = carried(tracer.call(body, state(parts)))
            wider = forms.join(form, forms.of(results))
            if wider is not form:
                raise _Widened(wider)
            return flatten(results, form)
        return parts

    while True:
        try:
            parts = hlo.while_loop(goes_on, step, flatten(start, form))
        except _Widened as widened:
            (form,) = widened.args
        else:
            tracer.variables.forget(stored)
            return state(parts)
