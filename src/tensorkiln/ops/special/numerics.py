"""What the special functions share: registration, polynomials and iteration."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import SupportsFloat, TypeVar

import numpy as np

from tensorkiln import hlo
from tensorkiln.dtypes import F32, F64, Array, DType
from tensorkiln.hlo import Value
from tensorkiln.ops.registry import Lowerings

_Function = TypeVar("_Function", bound=Callable[..., Value])

WIDE_FLOATS = frozenset({F32, F64})
EPSILON = float(np.finfo(F64).eps)
_MAX_ITERATIONS = 2000


def _in_at_least(least: DType, function: Callable[..., Value], operands: Sequence[Value]) -> Value:
    dtype = F64 if operands[0].dtype == F64 else least
    return hlo.convert(function(*hlo.unify(*(hlo.convert(x, dtype) for x in operands))), operands[0].dtype)


def in_float64(function: Callable[..., Value], *operands: Value) -> Value:
    return _in_at_least(F64, function, operands)


def epsilon(x: Value) -> float:
    return float(np.finfo(x.dtype).eps)


class SpecialFunctions:
    """Registers a module's functions of float values of one shape as ops that broadcast.

    They get float64 values, unless their formulas are stable: those serve the narrower types in float32.
    """

    def __init__(self, module: str, *, are_stable: bool = False) -> None:
        self._op, self._least = Lowerings(module), F32 if are_stable else F64

    def __call__(
        self, name: str, inputs: Sequence[str] = ("x",), output: str = "y", types: Collection[DType] = WIDE_FLOATS
    ) -> Callable[[_Function], _Function]:
        def register(function: _Function) -> _Function:
            declared = self._op(name, inputs=[f"{x}: T" for x in inputs], outputs=[f"{output}: T"], T=types)
            declared(lambda *operands: _in_at_least(self._least, function, operands))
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


def _significant(x: Value, sizes: Array) -> int:
    """Counts the leading terms of a series that matter in the type of `x`, given how large each can be."""
    return int(np.flatnonzero(sizes > sizes.max() * epsilon(x) / 8)[-1]) + 1


def _in_two_chains(x: Value, coefficients: Array) -> Value:
    """Evaluates the even and the odd powers apart, which halves the time that a core spends waiting."""
    square = x * x
    return polynomial(square, coefficients[::2]) + x * polynomial(square, coefficients[1::2])


def power_series(x: Value, coefficients: Iterable[SupportsFloat], reach: float) -> Value:
    """Evaluates as many terms as matter where `x` is at most `reach` in size."""
    given = np.array(list(map(float, coefficients)))
    return _in_two_chains(x, given[: _significant(x, abs(given) * float(reach) ** np.arange(given.size))])


def chebyshev(x: Value, coefficients: Array) -> Value:
    """Evaluates a Chebyshev series on [-1, 1]. It must fall off fast, so that its powers of `x` hardly cancel."""
    return _in_two_chains(x, np.polynomial.chebyshev.cheb2poly(coefficients[: _significant(x, abs(coefficients))]))


def converge(step: Callable[..., Sequence[Value]], wanted: Value, state: Sequence[Value]) -> list[Value]:
    """Runs `go_on, *state = step(n, *state)` for n = 1, 2, ... on the wanted elements, each until it stops."""

    def body(n: Value, active: Value, *old: Value) -> list[Value]:
        go_on, *new = step(n, *old)
        return [n + 1, active & go_on, *(hlo.select(active, a, b) for a, b in zip(new, old))]

    def unfinished(n: Value, active: Value, *_: Value) -> Value:
        return (n <= _MAX_ITERATIONS) & hlo.reduce_any(active)

    return hlo.while_loop(unfinished, body, [hlo.constant(1, F64), wanted, *state])[2:]
