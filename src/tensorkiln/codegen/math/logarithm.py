"""log and log1p, from log(2^n m) = n log 2 + log m."""

from __future__ import annotations

import math

from tensorkiln import hlo
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.math import coefficients, floats
from tensorkiln.dtypes import F32, I32


def decompose(x: k.Number) -> tuple[k.Number, k.Number]:
    """The n and f for which a positive `x` is 2^n (1 + f), with 1 + f between the square roots of 1/2 and 2."""
    width = floats.fraction_bits(x.dtype)
    lowest = floats.bits(k.constant(math.sqrt(0.5), x.dtype))
    above = floats.bits(x) - lowest
    n = k.convert(k.convert(above >> width, I32), x.dtype)
    return n, k.bitcast((above & ((1 << width) - 1)) + lowest, x.dtype) - 1


def _log1p_near_zero(f: k.Number) -> k.Number:
    if f.dtype == F32:
        return k.fma(f * f, floats.shallow_polynomial(f, coefficients.LOG1P[F32]), f)
    # 1 + f = (1 + s) / (1 - s), and 2 s = f - s f keeps the division's rounding out of the leading term.
    s = f / (f + 2)
    square = s * s
    return k.fma(s, k.fma(square, floats.polynomial(square, coefficients.LOG_RATIO[f.dtype]), -f), f)


@floats.computes(hlo.log)
def log(x: k.Number) -> k.Number:
    n, f = decompose(x)
    # Special values go in by way of n, beside the polynomial rather than after it.
    n = k.select(x.eq(0), -math.inf, k.select(x < math.inf, n, x))
    n = k.bitcast(floats.bits(n) | -k.convert(x < 0, floats.bits(n).dtype), x.dtype)  # all ones are a NaN
    return k.fma(n, math.log(2), _log1p_near_zero(f))


@floats.computes(hlo.log1p)
def log1p(x: k.Number) -> k.Number:
    total = x + 1
    correction = (x - (total - 1)) / total  # for what the sum has rounded away
    return k.select(total.eq(1), x, log(total) + k.select(correction.eq(correction), correction, 0))
