"""exp and expm1, from exp(x) = 2^n exp(x - n log 2)."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tensorkiln import hlo
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.math import coefficients, floats
from tensorkiln.dtypes import F32, F64

# The first piece is short enough for its product with any exponent to be exact.
LN2 = {F32: floats.pieces(coefficients.LN2, 15), F64: floats.pieces(coefficients.LN2, 41)}
# The largest argument with a finite result, and one whose result lies just below the normal numbers.
_HIGHEST = {F32: 88.72283, F64: 709.782712893384}
_LOWEST = {F32: -87.5, F64: -708.5}


class Reduced(NamedTuple):
    """An argument as n log 2 + remainder, where the remainder is within log(2) / 2 of zero."""

    exponent: k.Number  # n plus an offset, in the place of a float's exponent
    n: k.Number
    head: k.Number  # the remainder but for the second piece of log 2, which is exact

    @property
    def remainder(self) -> k.Number:
        return k.fma(self.n, -LN2[self.n.dtype][1], self.head)

    @property
    def scale(self) -> k.Number:
        """The float with that exponent."""
        return k.bitcast(self.exponent, self.n.dtype)


def reduce(x: k.Number, offset: int = 0, head: k.Number | None = None) -> Reduced:
    """Chooses n by `x`, and takes its multiple of log 2 from `head`, which by default is all of `x`."""
    rounder = floats.rounder(x.dtype) + offset
    rounded = k.fma(x, 1 / math.log(2), rounder)
    n = rounded - rounder
    exponent = floats.bits(rounded) << floats.fraction_bits(x.dtype)
    return Reduced(exponent, n, k.fma(n, -LN2[x.dtype][0], x if head is None else head))


def exp_near_zero(x: k.Number) -> k.Number:
    return floats.polynomial(x, (1.0, *coefficients.EXP[x.dtype]))


@floats.computes(hlo.exp)
def exp(x: k.Number) -> k.Number:
    raised = k.maximum(_LOWEST[x.dtype], x)
    clamped = k.minimum(_HIGHEST[x.dtype], raised)
    reduced = reduce(clamped)
    # Adding to the exponent reaches both ends of the range, where 2^n itself is no normal number.
    result = k.bitcast(floats.bits(exp_near_zero(reduced.remainder)) + reduced.exponent, x.dtype)
    # This one instruction overflows if x was too large, restores a NaN and flushes a denormal.
    return k.fma(raised - clamped, np.finfo(x.dtype).max, result)


@floats.computes(hlo.expm1)
def expm1(x: k.Number) -> k.Number:
    reduced = reduce(floats.clamp(x, -40.0, _HIGHEST[x.dtype] + 0.1), floats.exponent_bias(x.dtype) - 1)
    r, half_scale = reduced.remainder, reduced.scale  # halved, since 2^n may overflow where the result does not
    near_zero = k.fma(r * r, floats.polynomial(r, coefficients.EXPM1[x.dtype]), r)
    half = k.fma(half_scale, near_zero, half_scale - 0.5)
    return k.select(k.absolute(x) < 2.0**-60, x, half + half)
