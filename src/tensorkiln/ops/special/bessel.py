"""Bessel functions of order 0 and 1. The formulas are those of chapter 10 of NIST's DLMF."""

from __future__ import annotations

import math
from functools import cache, partial

import numpy as np

from tensorkiln import hlo
from tensorkiln.dtypes import F32, F64, FLOATS, Array
from tensorkiln.hlo import Value
from tensorkiln.ops.special.numerics import SpecialFunctions, cases, chebyshev, power_series

special = SpecialFunctions(__name__, are_stable=True)

# Up to a limit, so many terms of the power series are enough. That of I has no cancellation, so it reaches further.
_LIMIT, _TERMS = 2, 13
_I_LIMITS, _I_TERMS = {F32: 9, F64: 20}, 38
_AMPLITUDE_DEGREE = 28


def _series(order: int, x: Value, sign: int, weights: list[float], limit: int = _LIMIT) -> Value:
    coefficients = (weight / (math.factorial(k) * math.factorial(k + order)) for k, weight in enumerate(weights))
    total = power_series(x * x * (sign / 4), coefficients, limit**2 / 4)
    return total * (x / 2) if order else total


def _second_kind_series(order: int, x: Value, sign: int) -> Value:
    """Computes, near zero, K up to its sign if `sign` is 1, and Y times pi / 2 if it is -1."""
    digammas = np.cumsum([-np.euler_gamma, *(1 / np.arange(1, _TERMS + 1))])
    weights = [(digammas[k] + digammas[k + order]) / 2 for k in range(_TERMS)]
    total = hlo.log(x / 2) * _series(order, x, sign, [1] * _TERMS) - _series(order, x, sign, weights)
    return total + sign / x if order else total


@cache
def _amplitude(order: int, direction: complex) -> Array:
    """Fits K(z) exp(z) sqrt(2 z / pi) for z = x / direction, as a Chebyshev series in 2 * _LIMIT / x - 1."""
    s = np.linspace(-7, 7, 141)[:, None]

    def integral(u: Array) -> Array:
        weights = np.exp(-(s**2)) * s ** (2 * order)
        return (weights * (1 + s**2 * direction * (u + 1) / (4 * _LIMIT)) ** (order - 0.5)).sum(0) / weights.sum()

    return np.polynomial.chebyshev.chebinterpolate(integral, _AMPLITUDE_DEGREE)


def _scaled_i(order: int, x: Value) -> Value:
    size, limit = abs(x), _I_LIMITS[x.dtype]
    factors = [((2 * k - 1) ** 2 - 4 * order**2) / (8 * k) for k in range(1, limit + 4)]
    inverse = 1 / size
    far = power_series(inverse, np.cumprod([1 / math.sqrt(2 * math.pi), *factors]), 1 / limit) * hlo.sqrt(inverse)
    near = _series(order, x, 1, [1] * _I_TERMS, limit) * hlo.exp(-size)
    return hlo.select(size <= limit, near, _with_parity(order, x, far))


def _with_parity(order: int, x: Value, at_magnitude: Value) -> Value:
    return hlo.select(x < 0, -at_magnitude, at_magnitude) if order else at_magnitude


def _i(order: int, x: Value) -> Value:
    return _scaled_i(order, x) * hlo.exp(abs(x))


def _scaled_k(order: int, x: Value) -> Value:
    far = chebyshev(2 * _LIMIT / x - 1, _amplitude(order, 1)) * hlo.sqrt(math.pi / 2 / x)
    near = _second_kind_series(order, x, 1) * hlo.exp(x) * (1 if order else -1)
    return cases((x <= 0, np.inf), (x <= _LIMIT, near), otherwise=far)


def _k(order: int, x: Value) -> Value:
    return _scaled_k(order, x) * hlo.exp(-x)


def _hankel(order: int, x: Value) -> tuple[Value, Value]:
    """Computes J and Y beyond the limit."""
    coefficients = _amplitude(order, 1j) * np.exp(-1j * math.pi * (order / 2 + 1 / 4))
    real, imag = (chebyshev(2 * _LIMIT / x - 1, part) for part in (coefficients.real, coefficients.imag))
    size, cos, sin = hlo.sqrt(2 / math.pi / x), hlo.cos(x), hlo.sin(x)
    return (real * cos - imag * sin) * size, (real * sin + imag * cos) * size


def _j(order: int, x: Value) -> Value:
    far = _with_parity(order, x, _hankel(order, abs(x))[0])
    return hlo.select(abs(x) <= _LIMIT, _series(order, x, -1, [1] * _TERMS), far)


def _y(order: int, x: Value) -> Value:
    near = _second_kind_series(order, x, -1) * (2 / math.pi)
    return cases((x <= 0, -np.inf), (x <= _LIMIT, near), otherwise=_hankel(order, x)[1])


for _name, _function in {"I{}": _i, "I{}e": _scaled_i, "K{}": _k, "K{}e": _scaled_k, "J{}": _j, "Y{}": _y}.items():
    for _order in (0, 1):
        special(f"Bessel{_name.format(_order)}", types=FLOATS)(partial(_function, _order))
