"""Dawson's, Fresnel's and the exponential integral, and the dilogarithm."""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from tensorkiln import hlo
from tensorkiln.dtypes import F64, Array
from tensorkiln.hlo import Value
from tensorkiln.ops.special.gamma import bernoulli
from tensorkiln.ops.special.numerics import EPSILON, SpecialFunctions, cases, chebyshev, converge, polynomial

special = SpecialFunctions(__name__)

_DAWSON_SPACING, _DAWSON_SAMPLES = 0.25, 28
_EXPINT_LIMIT = 40
_FRESNEL_LIMIT, _FRESNEL_DEGREE = 1.6, 32
_FRESNEL_FLAT = 36974  # TensorFlow drops the ripple from here on
_TERMS = 20  # of each power series


@special("Dawsn")
def dawson(x: Value) -> Value:
    near = x * polynomial(x * x, np.cumprod([1, *(-2 / (2 * k + 1) for k in range(1, _TERMS))]))
    # Rybicki's sampling formula: a sum of Gaussians at the odd multiples of a spacing.
    odd = 2 * (hlo.round_even(x / (2 * _DAWSON_SPACING)) + hlo.iota(F64, (_DAWSON_SAMPLES, *x.shape)))
    odd -= _DAWSON_SAMPLES - 1
    distance = x - odd * _DAWSON_SPACING
    sampled = hlo.reduce_sum(hlo.exp(-distance * distance) / odd, [0]) / math.sqrt(math.pi)
    return cases((abs(x) < 1, near), (x * x * EPSILON > 1, 0.5 / x), otherwise=sampled)


@special("Expint")
def exponential_integral(x: Value) -> Value:
    def step(n: Value, term: Value, total: Value) -> list[Value]:
        term = term * x / n
        return [term > total * EPSILON, term, total + term / n]

    _, series = converge(step, (x > 0) & (x < _EXPINT_LIMIT), [hlo.full_like(x, 1), hlo.full_like(x, 0)])
    far = polynomial(1 / x, map(math.factorial, range(_EXPINT_LIMIT))) * hlo.exp(x) / x
    return hlo.select(x < _EXPINT_LIMIT, np.euler_gamma + hlo.log(x) + series, far)


@special("Spence")
def spence(x: Value) -> Value:
    """Computes the dilogarithm of 1 - x. Inversion and reflection bring x between 1/2 and 1."""
    y = hlo.select(x > 1, 1 / x, x)
    u = -hlo.select(y < 0.5, hlo.log1p(-y), hlo.log(y))
    series = u * polynomial(u, (bernoulli(n) / math.factorial(n + 1) for n in range(_TERMS)))
    reflected = math.pi**2 / 6 + hlo.select(hlo.equal(y, 0), 0, hlo.log(y) * u) - series
    value = hlo.select(y < 0.5, reflected, series)
    return cases((x >= np.inf, np.nan), (x > 1, -value - hlo.log(x) * hlo.log(x) / 2), otherwise=value)


@cache
def _fresnel_amplitude() -> Array:
    """Fits the integral of exp(i pi t^2 / 2) from x on, over exp(i pi x^2 / 2) / x, in 2 * _FRESNEL_LIMIT / x - 1."""
    nodes, weights = np.polynomial.laguerre.laggauss(48)

    def integral(u: Array) -> Array:
        inverse = (u + 1) / (2 * _FRESNEL_LIMIT)
        return 1j / math.pi * (weights @ (1 + 2j / math.pi * np.outer(nodes, inverse**2)) ** -0.5)

    return np.polynomial.chebyshev.chebinterpolate(integral, _FRESNEL_DEGREE)


def _fresnel(x: Value, parity: int) -> Value:
    """Computes the integral of the cosine for parity 0, and of the sine for parity 1."""
    size, angle = abs(x), x * x * (math.pi / 2)
    powers = range(parity, 2 * _TERMS, 2)
    series = polynomial(-angle * angle, (1 / (math.factorial(n) * (2 * n + 1)) for n in powers))
    amplitude = _fresnel_amplitude() / 1j**parity
    real, imag = (chebyshev(2 * _FRESNEL_LIMIT / size - 1, part) for part in (amplitude.real, amplitude.imag))
    far = 0.5 - hlo.select(size > _FRESNEL_FLAT, 0, (real * hlo.cos(angle) - imag * hlo.sin(angle)) / size)
    return cases((size < _FRESNEL_LIMIT, series * (x * angle if parity else x)), (x < 0, -far), otherwise=far)


@special("FresnelCos")
def fresnel_cos(x: Value) -> Value:
    return _fresnel(x, 0)


@special("FresnelSin")
def fresnel_sin(x: Value) -> Value:
    return _fresnel(x, 1)
