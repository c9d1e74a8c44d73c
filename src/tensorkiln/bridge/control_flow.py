"""Branches and loops as HLO conditionals and whiles."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from typing import TYPE_CHECKING, Any

from tensorkiln import dtypes, errors, hlo, ops
from tensorkiln.bridge.forms import Form, Forms, flatten, unflatten, varying
from tensorkiln.bridge.plans import plan
from tensorkiln.bridge.variables import TracedVariable
from tensorkiln.errors import InvalidArgumentError, OpError, UnimplementedError
from tensorkiln.graph.nodes import Callee
from tensorkiln.hlo import Origin, Value
from tensorkiln.hlo.tracing import switch_traced
from tensorkiln.ops.symbolic import UNSET, Stacked

if TYPE_CHECKING:
    from tensorkiln.bridge.tracer import Tracer


@dataclass
class Outcome:
    error: OpError | None = None


@contextmanager
def failing_at_run_time() -> Iterator[Outcome]:
    """Turns an error found while tracing into a check, so that it is raised only if the program gets there."""
    outcome = Outcome()
    try:
        yield outcome
    except UnimplementedError:
        raise
    except OpError as error:
        outcome.error = error
        kind = next(kind for kind in type(error).__mro__ if kind.__name__ in errors.__all__)
        with hlo.origin(Origin(error.node_name, error.node_op or "") if error.node_name else None):
            hlo.check(hlo.constant(False), "; ".join(filter(None, [error.message, error.hint])), error=kind)


@dataclass
class _Construct:
    """One branch or loop node that is being lowered."""

    tracer: Tracer
    stored: set[Value] = field(default_factory=set)

    @contextmanager
    def region(self) -> Iterator[Outcome]:
        self.tracer.variables.enter_region()
        try:
            with failing_at_run_time() as outcome:
                try:
                    yield outcome
                except OpError as error:
                    raise error._at(self.tracer.node) from None
        finally:
            self.stored |= self.tracer.variables.leave_region().stored

    def carried(self, values: Sequence[Any], forwarded: Sequence[int | None]) -> tuple[Any, ...]:
        """One value for each output of the node, with references read. UNSET where an input is passed on."""
        node = self.tracer.node
        types = ops.all_ops()[node.op].output_dtypes(node.attrs)
        if len(values) != len(types):
            raise InvalidArgumentError(f"has {len(types)} outputs, but its function returns {len(values)}")

        def settled(x: Any, dtype: dtypes.DType | None) -> Any:
            is_reference = isinstance(x, TracedVariable) and dtype != dtypes.RESOURCE
            return self.tracer.tensor(x) if is_reference or isinstance(x, Stacked) else x

        return tuple(UNSET if at is not None else settled(*pair) for *pair, at in zip(values, types, forwarded))


def _with_forwarded(values: Sequence[Any], forwarded: Sequence[int | None], arguments: Sequence[Any]) -> list[Any]:
    return [x if at is None else arguments[at] for x, at in zip(values, forwarded)]


def branch(tracer: Tracer, index: Value, branches: Sequence[Callee], arguments: Sequence[Any]) -> list[Any]:
    chosen = tracer.known(index)
    if chosen is not None:
        return tracer.call(branches[int(chosen) if 0 <= chosen < len(branches) else -1], arguments)

    choices = zip(*(plan(callee.function).forwarded for callee in branches))
    forwarded = [first if set(rest) <= {first} else None for first, *rest in choices]
    construct, forms = _Construct(tracer), Forms(tracer.constants, arguments)
    scopes, results = [], []
    for callee in branches:
        returned: Any = UNSET
        with hlo.scope() as effects, construct.region() as outcome:
            returned = construct.carried(tracer.call(callee, arguments), forwarded)
        scopes.append(effects)
        results.append(returned)
    form = reduce(forms.join, (UNSET if values is UNSET else tuple(map(forms.of, values)) for values in results))
    parts = switch_traced(index, [(effects, flatten(values, form)) for effects, values in zip(scopes, results)])
    tracer.variables.forget(construct.stored)
    if form is UNSET:
        assert outcome.error
        raise outcome.error
    return _with_forwarded(unflatten(form, iter(parts)), forwarded, arguments)


class _Widened(Exception):
    """The loop's body changes something that was assumed to stay. Holds the form that allows for it."""


def loop(
    tracer: Tracer, condition: Callable[[Sequence[Any]], Value], body: Callee, arguments: Sequence[Any]
) -> list[Any]:
    # What the body passes on unchanged is used from outside, so that constants and weights stay known as such.
    forwarded = [at if at == position else None for position, at in enumerate(plan(body.function).forwarded)]
    if len(forwarded) != len(arguments):
        raise InvalidArgumentError(f"has {len(arguments)} loop variables, but its body returns {len(forwarded)}")
    construct = _Construct(tracer)
    start = construct.carried(arguments, forwarded)
    forms = Forms(tracer.constants, arguments)
    form: Form = tuple(varying(forms.of(x)) for x in start)

    def state(parts: Sequence[Value]) -> list[Any]:
        return _with_forwarded(unflatten(form, iter(parts)), forwarded, arguments)

    def goes_on(*parts: Value) -> Value:
        with construct.region():
            return condition(state(parts))
        return hlo.constant(False)

    def step(*parts: Value) -> Sequence[Value]:
        with construct.region():
            results = construct.carried(tracer.call(body, state(parts)), forwarded)
            wider = forms.join(form, tuple(map(forms.of, results)))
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
            tracer.variables.forget(construct.stored)
            return state(parts)
