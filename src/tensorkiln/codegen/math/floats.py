"""The fields of a float, and the evaluation of polynomials."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from tensorkiln import dtypes
from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import DType
from tensorkiln.hlo.ir import Function
from tensorkiln.hlo.rules import Rules

FUNCTIONS: Rules[Function, k.Number] = Rules()
computes = FUNCTIONS.rule


def fraction_bits(dtype: DType) -> int:
    return np.finfo(dtype).nmant


def exponent_bias(dtype: DType) -> int:
    return np.finfo(dtype).maxexp - 1


def bits(x: k.Number) -> k.Number:
    """As a signed integer."""
    return k.bitcast(x, dtypes.signed(x.dtype))


def sign_bit(x: k.Number) -> k.Number:
    return bits(x) & np.iinfo(dtypes.signed(x.dtype)).min


def flip_sign(x: k.Number, sign: k.Number) -> k.Number:
    """Negates `x` where `sign`, which has no other bit set, has its top bit set."""
    return k.bitcast(bits(x) ^ sign, x.dtype)


def clamp(x: k.Number, low: float, high: float) -> k.Number:
    """NaN stays NaN."""
    return k.minimum(high, k.maximum(low, x))


def rounder(dtype: DType) -> float:
    """Adding this rounds a small number to an integer, which the low bits of the sum then hold."""
    return 1.5 * 2.0 ** fraction_bits(dtype)


def upper_half(x: k.Number) -> k.Number:
    """`x` cut to half its precision, so that the product of two such numbers is exact."""
    return k.bitcast(bits(x) & -(1 << (fraction_bits(x.dtype) + 2) // 2), x.dtype)


def pieces(number: str | Fraction, *widths: int) -> list[float]:
    """Positive floats that add up to `number`: one with each of these numbers of bits, and then the rest."""
    rest, result = Fraction(number), []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(rest)[1] - width)
        result.append(float(rest - rest % unit))
        rest %= unit
    return [*result, float(rest)]


def polynomial(x: k.Number, coefficients: Sequence[k.Operand]) -> k.Number:
    """By Horner's rule, which takes the fewest instructions. The constant term comes first."""
    total = k.constant(coefficients[-1], x.dtype) if isinstance(coefficients[-1], float) else coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = k.fma(total, x, coefficient)
    return k.as_number(total, x.dtype)


def shallow_polynomial(x: k.Number, coefficients: Sequence[float]) -> k.Number:
    """By Horner's rule in x squared: one more multiplication, for half the latency."""
    return polynomial(x * x, [polynomial(x, coefficients[at : at + 2]) for at in range(0, len(coefficients), 2)])
