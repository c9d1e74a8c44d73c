"""Builds computations by running Python functions, and threads the token through their effects.

A traced function may use any value of the functions around it. Such values become extra parameters.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import field

from tensorkiln import dtypes
from tensorkiln.dtypes import DType
from tensorkiln.errors import InvalidArgumentError, OpError, UnimplementedError
from tensorkiln.hlo.ir import (
    Broadcast,
    Computation,
    Constant,
    Convert,
    Effect,
    Load,
    Operand,
    Parameter,
    Sizes,
    Token,
    Value,
    constant,
    next_serial,
    parameter,
    post_order,
    unify,
)
from tensorkiln.hlo.primitives import Iota
from tensorkiln.hlo.sizes import Dim, is_recording, split_sizes
from tensorkiln.hlo.structure import Check, Conditional, NewRef, SetSizes, Store, While
from tensorkiln.hlo.types import TensorType, Type
from tensorkiln.support.records import dataclass

Traceable = Callable[..., Value | Sequence[Value]]


@dataclass
class Scope:
    """A computation that is being built. `token` follows its last effect so far."""

    start: int = field(default_factory=next_serial)
    token: Value = field(default_factory=lambda: Token(()))


_scope: ContextVar[Scope] = ContextVar("scope")


@contextmanager
def scope() -> Iterator[Scope]:
    """Collects effects, for a caller that learns its parameters as it goes and builds the Computation itself."""
    previous = _scope.set(Scope())
    try:
        yield _scope.get()
    finally:
        _scope.reset(previous)


@dataclass
class _Trace:
    parameters: list[Value]
    results: list[Value]
    scope: Scope

    def is_outer(self, value: Value) -> bool:
        if isinstance(value, Parameter):
            return value not in self.own_parameters
        return value.serial < self.scope.start and not is_free(value)

    def __post_init__(self) -> None:
        self.own_parameters = set(self.parameters)
        roots = [self.scope.token, *self.results]
        self.order = post_order(roots, lambda value: () if self.is_outer(value) else value.operands)

    def close(self, captures: Sequence[Value]) -> Computation:
        inner: dict[Value, Value] = {value: parameter(value.type) for value in captures}
        extra = list(inner.values())
        for value in self.order:
            if value not in inner and any(operand in inner for operand in value.operands):
                inner[value] = value.with_operands(inner.get(operand, operand) for operand in value.operands)
        token, *results = (inner.get(value, value) for value in (self.scope.token, *self.results))
        return Computation([*self.parameters, *extra], results, token)


def is_free(value: Value) -> bool:
    """Whether `value` costs nothing to compute again."""
    if isinstance(value, Broadcast):
        (value,) = value.operands
    return isinstance(value, Constant | Iota | Sizes)


def _trace(function: Traceable, types: Sequence[Type]) -> _Trace:
    with scope() as effects:
        parameters: list[Value] = [parameter(type) for type in types]
        results = function(*parameters)
    return _Trace(parameters, [results] if isinstance(results, Value) else list(results), effects)


def _close(*traces: _Trace) -> tuple[list[Computation], list[Value]]:
    """Computations with the same extra parameters, and the values to pass for those."""
    captures = list(dict.fromkeys(value for trace in traces for value in trace.order if trace.is_outer(value)))
    return [trace.close(captures) for trace in traces], captures


def trace(function: Traceable, *types: Type) -> Computation:
    """The computation of a function that uses only its arguments and constants."""
    (computation,), captures = _close(_trace(function, types))
    if captures:
        raise UnimplementedError("this function must use nothing but its arguments and constants")
    return computation


def scalar_function(function: Traceable | Computation, scalars: Sequence[DType]) -> Computation:
    """A reducer, combiner or comparator. Its checks are dropped, as XLA has none there."""
    if isinstance(function, Computation):
        return function
    traced = trace(function, *map(TensorType, scalars))
    return Computation(traced.parameters, traced.results)


def _after_token(*operands: Value) -> tuple[Value, ...]:
    return _scope.get().token, *operands


def _commit(effect: Effect) -> list[Value]:
    _scope.get().token, *results = effect.unpack()
    return results


def perform(effect: Callable[[tuple[Value, ...]], Effect], *operands: Value) -> list[Value]:
    """Adds an effect, given its operands and giving its results without their tokens."""
    return _commit(effect(_after_token(*operands)))


def while_loop(condition: Traceable, body: Traceable, state: Sequence[Value]) -> list[Value]:
    """Runs `state = body(*state)` while `condition(*state)`, and returns the last state."""
    types = [value.type for value in state]
    (test, step), captures = _close(_trace(condition, types), _trace(body, types))
    return _commit(While(_after_token(*state, *captures), test, step))


def for_loop(count: Operand, body: Traceable, state: Sequence[Value]) -> list[Value]:
    """Runs `state = body(i, *state)` for the s32 scalars i from 0 up to `count`."""

    def step(i: Value, *values: Value) -> list[Value]:
        results = body(i, *values)
        return [i + 1, *([results] if isinstance(results, Value) else results)]

    (zero,) = unify(dtypes.I32.type(0))
    return while_loop(lambda i, *_: i < count, step, [zero, *state])[1:]


def switch(index: Value, branches: Sequence[Traceable]) -> list[Value]:
    """Runs `branches[index]()`, or the last branch if there is no such one."""
    computations, captures = _close(*(_trace(branch, ()) for branch in branches))
    return _commit(Conditional(_after_token(index, *captures), tuple(computations)))


def switch_traced(index: Value, branches: Sequence[tuple[Scope, Sequence[Value]]]) -> list[Value]:
    """As `switch`, for branches built in scopes of their own, whose results may depend on what the others give."""
    computations, captures = _close(*(_Trace([], list(results), effects) for effects, results in branches))
    return _commit(Conditional(_after_token(index, *captures), tuple(computations)))


def cond(predicate: Value, then: Traceable, otherwise: Traceable) -> list[Value]:
    """Runs `then()` or `otherwise()`, in that order when tracing."""
    return switch(Convert((~predicate,), dtypes.I32), [then, otherwise])


def check(
    holds: Value, *message: str | Value | Dim, error: type[OpError] = InvalidArgumentError, kind: type[Check] = Check
) -> None:
    """Fails at run time unless the scalar `holds` is true. The message is pieces of text, sizes and scalar values."""
    texts, shown = [""], []
    # A size may also stand in a text, as an f-string puts it there.
    for piece in (y for x in message for y in (split_sizes(x) if is_recording() and isinstance(x, str) else [x])):
        if isinstance(piece, str | int):
            texts[-1] += str(piece)
        else:
            shown.append(piece if isinstance(piece, Value) else constant(piece))
            texts.append("")
    _commit(kind(_after_token(holds, *shown), error.__name__, tuple(texts)))


def set_sizes(symbols: Sequence[Dim], values: Sequence[Value]) -> None:
    _commit(SetSizes(_after_token(*values), tuple(symbols)))


def commit(effect: Callable[[tuple[Value, ...]], Effect], *operands: Value) -> list[Value]:
    """Adds the effect that `effect` makes of the token and the operands, and gives its other results."""
    return _commit(effect(_after_token(*operands)))


def current_scope() -> Scope:
    return _scope.get()


def new_ref(value: Value) -> Value:
    """A cell that holds `value`. Nested computations may use it, but it cannot be a result."""
    return _commit(NewRef(_after_token(value)))[0]


def load(ref: Value) -> Value:
    return Load(_after_token(ref))


def store(ref: Value, value: Value) -> None:
    _commit(Store(_after_token(ref, value)))
