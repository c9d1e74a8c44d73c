"""The inverses of the normal distribution function and of the error function."""

from __future__ import annotations

import math

import numpy as np

from tensorkiln import hlo
from tensorkiln.hlo import Value
from tensorkiln.ops.special.numerics import SpecialFunctions, cases

special = SpecialFunctions(__name__)

_WINITZKI = 0.147  # the constant of his closed form, which is good to 0.4%
_NEWTON_STEPS = 3


def _inverse_erf(y: Value, rest: Value) -> Value:
    """Inverts erf at `y`. `rest` is 1 - |y|, and whichever of the two is nearer to zero holds the precision."""
    spread = -hlo.log(rest * (2 - rest))
    middle = 2 / (math.pi * _WINITZKI) - spread / 2
    z = hlo.sqrt(hlo.maximum(hlo.sqrt(middle * middle + spread / _WINITZKI) - middle, 0))
    # Newton's method works on the logarithm of erfc, which is nearly a parabola even far out.
    for _ in range(_NEWTON_STEPS):
        excess = hlo.select(rest > 0.5, abs(y) - hlo.erf(z), hlo.erfc(z) - rest)
        step = hlo.log1p(excess / rest) * (rest + excess) * hlo.exp(z * z) * (math.sqrt(math.pi) / 2)
        z = hlo.select(hlo.is_finite(step), z + step, z)
    z = cases((rest < 0, np.nan), (rest <= 0, np.inf), otherwise=z)
    return hlo.select(y < 0, -z, z)


@special("Erfinv")
def erfinv(x: Value) -> Value:
    return _inverse_erf(x, 1 - abs(x))


@special("Ndtri")
def ndtri(p: Value) -> Value:
    return _inverse_erf(2 * p - 1, 2 * hlo.minimum(p, 1 - p)) * math.sqrt(2)
