"""The logarithm of the gamma function, its derivatives, and Hurwitz's zeta function."""

from __future__ import annotations

import math
from fractions import Fraction
from functools import cache, reduce

import numpy as np

from tensorkiln import hlo
from tensorkiln.dtypes import F64, FLOATS
from tensorkiln.hlo import Value
from tensorkiln.ops.special.numerics import SpecialFunctions, cases, is_integer, polynomial

special = SpecialFunctions(__name__)

# From this argument on, this many terms of each asymptotic series reach float64's precision.
_LARGE = 10
_TERMS = 10


@cache
def bernoulli(n: int) -> Fraction:
    return -sum((math.comb(n + 1, k) * bernoulli(k) for k in range(n)), Fraction()) / (n + 1) if n else Fraction(1)


def _even_bernoulli() -> list[tuple[int, Fraction]]:
    return [(n, bernoulli(n)) for n in range(2, 2 * _TERMS + 1, 2)]


def _angle(x: Value) -> Value:
    """Returns pi times `x`, less whole half turns."""
    return math.pi * (x - hlo.round_even(x))


def positive_lgamma(x: Value) -> Value:
    small = x < _LARGE
    z = hlo.select(small, x + _LARGE, x)
    correction = polynomial(1 / (z * z), (b / (n * (n - 1)) for n, b in _even_bernoulli())) / z
    stirling = (z - 0.5) * (hlo.log(z) - 1) + (math.log(2 * math.pi) - 1) / 2 + correction
    rising = reduce(hlo.multiply, (x + k for k in range(_LARGE)))
    return cases((hlo.equal(x, 1) | hlo.equal(x, 2), 0), (small, stirling - hlo.log(rising)), otherwise=stirling)


@special("Lgamma", types=FLOATS)
def lgamma(x: Value) -> Value:
    positive = positive_lgamma(hlo.select(x < 0, 1 - x, x))
    reflected = math.log(math.pi) - hlo.log(abs(hlo.sin(_angle(x)))) - positive
    return cases(((x <= 0) & is_integer(x), np.inf), (x < 0, reflected), otherwise=positive)


def positive_digamma(x: Value) -> Value:
    z = x + _LARGE
    series = polynomial(1 / (z * z), (0, *(b / n for n, b in _even_bernoulli())))
    return hlo.log(z) - 0.5 / z - series - reduce(hlo.add, (1 / (x + k) for k in reversed(range(_LARGE))))


@special("Digamma", types=FLOATS)
def digamma(x: Value) -> Value:
    positive = positive_digamma(hlo.select(x < 0, 1 - x, x))
    reflected = positive - math.pi / hlo.tan(_angle(x))
    return cases(((x < 0) & is_integer(x), np.nan), (x < 0, reflected), otherwise=positive)


def _positive_zeta(x: Value, q: Value) -> Value:
    """Sums the first terms, and takes the Euler-Maclaurin formula for the rest."""
    counts = hlo.iota(F64, (_LARGE, *q.shape))
    head = hlo.reduce_sum(hlo.power(q + counts, -x), [0])
    z = q + _LARGE
    derivative, tail = x / z, z / (x - 1) + 0.5
    for n, b in _even_bernoulli():
        tail += derivative * float(b / math.factorial(n))
        derivative *= (x + (n - 1)) * (x + n) / (z * z)
    next_term = hlo.power(z, -x)
    return hlo.select(hlo.equal(next_term, 0), head, head + next_term * tail)


def _alternating(n: Value) -> Value:
    """Returns -1 to the whole power `n`. Infinity is even, as every large float is."""
    return hlo.select(hlo.is_inf(n), 1, 1 - 2 * abs(hlo.remainder(n, 2)))


@special("Zeta", ["x", "q"], "z")
def zeta(x: Value, q: Value) -> Value:
    fraction = q - hlo.floor(q)
    positive = _positive_zeta(x, hlo.select(q > 0, q, fraction))

    def negative_terms() -> Value:
        """Sums the terms of negative base, as the difference of two sums over positive ones."""
        from_nearest, from_beyond = hlo.unstack(_positive_zeta(x, hlo.stack([1 - fraction, 1 - q])))
        return _alternating(x) * (from_nearest - from_beyond)

    (negative,) = hlo.cond(hlo.reduce_any(q < 0), negative_terms, lambda: hlo.full_like(q, 0))
    return cases(
        (hlo.equal(x, 1), np.inf),
        (x < 1, np.nan),
        (q > 0, positive),
        (is_integer(q) & is_integer(x / 2), np.inf),
        (is_integer(q) | ~is_integer(x), np.nan),
        otherwise=positive + negative,
    )


@special("Polygamma", ["a", "x"], "z")
def polygamma(n: Value, x: Value) -> Value:
    derivative = _alternating(n + 1) * hlo.exp(positive_lgamma(n + 1)) * zeta(n + 1, x)
    undefined = (n < 0) | ~is_integer(n) | (hlo.equal(n, 0) & hlo.equal(x, 0))
    return cases((undefined, np.nan), (hlo.equal(n, 0), digamma(x)), otherwise=derivative)
