"""What the special functions share: registration, polynomials and iteration."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import SupportsFloat, TypeVar

import numpy as np

from tensorkiln import hlo
from tensorkiln.dtypes import F32, F64, DType
from tensorkiln.hlo import Value
from tensorkiln.ops.registry import Lowerings

_Function = TypeVar("_Function", bound=Callable[..., Value])

WIDE_FLOATS = frozenset({F32, F64})
EPSILON = float(np.finfo(F64).eps)
_MAX_ITERATIONS = 2000


def in_float64(function: Callable[..., Value], *operands: Value) -> Value:
    return hlo.convert(function(*hlo.unify(*(hlo.convert(x, F64) for x in operands))), operands[0].dtype)


class SpecialFunctions:
    """Registers a module's functions of float64 values of one shape as ops that broadcast."""

    def __init__(self, module: str) -> None:
        self._op = Lowerings(module)

    def __call__(
        self, name: str, inputs: Sequence[str] = ("x",), output: str = "y", types: Collection[DType] = WIDE_FLOATS
    ) -> Callable[[_Function], _Function]:
        def register(function: _Function) -> _Function:
            declared = self._op(name, inputs=[f"{x}: T" for x in inputs], outputs=[f"{output}: T"], T=types)
            declared(lambda *operands: in_float64(function, *operands))
            return function

        return register


def cases(*choices: tuple[Value, hlo.Operand], otherwise: Value) -> Value:
    """Returns the value of the first choice whose condition holds."""
    for condition, value in reversed(choices):
        otherwise = hlo.select(condition, value, otherwise)
    return otherwise


def is_integer(x: Value) -> Value:
    return hlo.equal(x, hlo.floor(x))


def polynomial(x: Value, coefficients: Iterable[SupportsFloat]) -> Value:
    """Evaluates a polynomial whose coefficients start with the constant one."""
    *lower, highest = map(float, coefficients)
    total = hlo.full_like(x, highest)
    for coefficient in reversed(lower):
        total = total * x + coefficient
    return total


def chebyshev(x: Value, coefficients: Iterable[SupportsFloat]) -> Value:
    """Evaluates a Chebyshev series on [-1, 1], by Clenshaw's recurrence."""
    constant, *higher = map(float, coefficients)
    current = previous = hlo.full_like(x, 0)
    twice = x * 2
    for coefficient in reversed(higher):
        current, previous = twice * current - previous + coefficient, current
    return x * current - previous + constant


def converge(step: Callable[..., Sequence[Value]], wanted: Value, state: Sequence[Value]) -> list[Value]:
    """Runs `go_on, *state = step(n, *state)` for n = 1, 2, ... on the wanted elements, each until it stops."""

    def body(n: Value, active: Value, *old: Value) -> list[Value]:
        go_on, *new = step(n, *old)
        return [n + 1, active & go_on, *(hlo.select(active, a, b) for a, b in zip(new, old))]

    def unfinished(n: Value, active: Value, *_: Value) -> Value:
        return (n <= _MAX_ITERATIONS) & hlo.reduce_any(active)

    return hlo.while_loop(unfinished, body, [hlo.constant(1, F64), wanted, *state])[2:]
