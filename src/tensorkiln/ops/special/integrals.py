"""Dawson's, Fresnel's and the exponential integral, and the dilogarithm."""

from __future__ import annotations

import math
from functools import cache, reduce

import numpy as np

from tensorkiln import hlo
from tensorkiln.dtypes import F32, F64, Array
from tensorkiln.hlo import Value
from tensorkiln.ops.special.gamma import bernoulli
from tensorkiln.ops.special.numerics import SpecialFunctions, cases, chebyshev, epsilon, power_series

special = SpecialFunctions(__name__, are_stable=True)

_DAWSON_SAMPLES = {F32: (0.375, 12), F64: (0.25, 28)}  # their spacing and their number
_EXPINT_LIMITS, _EXPINT_TERMS = {F32: 20, F64: 40}, 110
_EXPINT_UNIT = 16  # in which `x` is measured, so that the coefficients are in float32's range
_FRESNEL_LIMIT, _FRESNEL_DEGREE = 1.6, 32
_FRESNEL_FLAT = 36974  # TensorFlow drops the ripple from here on
_TERMS = 20  # of each power series


@special("Dawsn")
def dawson(x: Value) -> Value:
    spacing, count = _DAWSON_SAMPLES[x.dtype]
    near = x * power_series(x * x, np.cumprod([1, *(-2 / (2 * k + 1) for k in range(1, _TERMS))]), 1)
    # Rybicki's sampling formula: a sum of Gaussians at the odd multiples of a spacing. They share two exponentials.
    centre = 2 * hlo.round_even(x * (0.5 / spacing))
    offset = x - centre * spacing
    ratio = hlo.exp(offset * (2 * spacing))
    terms = []
    for sign, power in (1, ratio), (-1, 1 / ratio):
        square = power * power
        for odd in range(1, count, 2):
            terms.append(power * math.exp(-((odd * spacing) ** 2)) / (centre + sign * odd))
            power = power * square
    sampled = reduce(hlo.add, terms) * hlo.exp(-offset * offset) * (1 / math.sqrt(math.pi))
    return cases((abs(x) < 1, near), (x * x * epsilon(x) > 1, 0.5 / x), otherwise=sampled)


@special("Expint")
def exponential_integral(x: Value) -> Value:
    limit, scaled = _EXPINT_LIMITS[x.dtype], x * (1 / _EXPINT_UNIT)
    rising = (_EXPINT_UNIT**n / (n * math.factorial(n)) for n in range(1, _EXPINT_TERMS))
    near = np.euler_gamma + hlo.log(x) + scaled * power_series(scaled, rising, limit / _EXPINT_UNIT)
    far = power_series(1 / x, map(math.factorial, range(limit)), 1 / limit) * hlo.exp(x) / x
    return hlo.select(x < limit, near, far)


@special("Spence")
def spence(x: Value) -> Value:
    """Computes the dilogarithm of 1 - x. Inversion and reflection bring x between 1/2 and 1."""
    y = hlo.select(x > 1, 1 / x, x)
    u = -hlo.select(y < 0.5, hlo.log1p(-y), hlo.log(y))
    series = u * power_series(u, (bernoulli(n) / math.factorial(n + 1) for n in range(_TERMS)), math.log(2))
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
    coefficients = (1 / (math.factorial(n) * (2 * n + 1)) for n in powers)
    series = power_series(-angle * angle, coefficients, (_FRESNEL_LIMIT**2 * math.pi / 2) ** 2)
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
