"""The inverses of the normal distribution function and of the error function."""

from __future__ import annotations

import math
from functools import cache
from itertools import pairwise
from statistics import NormalDist

import numpy as np

from tensorkiln import hlo
from tensorkiln.dtypes import F32, F64, Array
from tensorkiln.hlo import Value
from tensorkiln.ops.special.numerics import SpecialFunctions, cases, chebyshev

special = SpecialFunctions(__name__, are_stable=True)

# erfinv(y) / y is smooth in the spread, -log(1 - y^2), up to the first limit. Between the others it is smoother in the
# fourth root of that. The last is the spread of the least normal number.
_LIMITS = {F32: (5, 88), F64: (5, 25, 120, 709)}
_DEGREE = 30


@cache
def _fit(low: float, high: float, power: int) -> Array:
    """Fits erfinv(y) / y as a Chebyshev series, over a range of the number whose `power` is the spread."""

    def ratio(u: float) -> float:
        spread = (low + (u + 1) / 2 * (high - low)) ** power
        y = math.sqrt(-math.expm1(-spread))
        z = -NormalDist().inv_cdf(math.exp(-spread) / (1 + y) / 2) / math.sqrt(2)
        # Near zero the probability has lost digits, which one step of Newton's method brings back.
        return (z + (y - math.erf(z)) * math.exp(z * z) * math.sqrt(math.pi) / 2 if y < 0.5 else z) / y

    return np.polynomial.chebyshev.chebinterpolate(np.vectorize(ratio), _DEGREE)


def _inverse_erf(y: Value, rest: Value) -> Value:
    """Inverts erf at `y`. `rest` is 1 - |y|, and whichever of the two is nearer to zero holds the precision."""

    def fitted(x: Value, low: float, high: float, power: int) -> Value:
        return chebyshev((x - (low + high) / 2) * (2 / (high - low)), _fit(low, high, power))

    spread, limits = -hlo.log(rest * (2 - rest)), _LIMITS[y.dtype]
    ratio, root = fitted(spread, 0, limits[0], 1), hlo.sqrt(hlo.sqrt(spread))
    for low, high in pairwise(limits):
        ratio = hlo.select(spread < low, ratio, fitted(root, low**0.25, high**0.25, 4))
    return y * cases((rest < 0, np.nan), (rest <= 0, np.inf), otherwise=ratio)


@special("Erfinv")
def erfinv(x: Value) -> Value:
    return _inverse_erf(x, 1 - abs(x))


@special("Ndtri")
def ndtri(p: Value) -> Value:
    return _inverse_erf(2 * p - 1, 2 * hlo.minimum(p, 1 - p)) * math.sqrt(2)
