"""The S-shaped functions: logistic, tanh, erf and erfc."""

from __future__ import annotations

from tensorkiln import hlo
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.math import coefficients, exponential, floats
from tensorkiln.dtypes import F32, F64

# Beyond these the function has reached its limit.
_LOGISTIC_END = {F32: 88.0, F64: 709.0}
_TANH_END = {F32: 10.0, F64: 20.0}
_ERF_END = 4.25
_ERFC_END = {F32: 9.3, F64: 26.6}


@floats.computes(hlo.logistic)
def logistic(x: k.Number) -> k.Number:
    end = _LOGISTIC_END[x.dtype]
    reduced = exponential.reduce(floats.clamp(-x, -end, end), floats.exponent_bias(x.dtype))
    return 1 / k.fma(exponential.exp_near_zero(reduced.remainder), reduced.scale, 1)


@floats.computes(hlo.tanh)
def tanh(x: k.Number) -> k.Number:
    end = _TANH_END[x.dtype]
    if x.dtype == F64:
        grown = exponential.expm1(2 * k.minimum(end, k.absolute(x)))
        return floats.flip_sign(grown / (grown + 2), floats.sign_bit(x))
    x = floats.clamp(x, -end, end)
    square = x * x
    numerator = k.fma(x * square, floats.shallow_polynomial(square, coefficients.TANH[F32]), x)
    denominator = k.fma(square, floats.shallow_polynomial(square, coefficients.TANH_DENOMINATOR[F32]), 1)
    # The quotient passes 1 before the end, so it saturates exactly however it is rounded.
    return floats.clamp(numerator / denominator, -1, 1)


@floats.computes(hlo.erf)
def erf(x: k.Number) -> k.Number:
    if x.dtype == F64:
        near_zero = x * floats.polynomial(x * x, coefficients.ERF_NEAR_ZERO[F64])
        return k.select(k.absolute(x) < 1, near_zero, floats.flip_sign(1 - _erfc_of_size(x), floats.sign_bit(x)))
    x = floats.clamp(x, -_ERF_END, _ERF_END)
    square = x * x
    numerator = x * floats.polynomial(square, coefficients.ERF[F32])
    return floats.clamp(numerator / floats.polynomial(square, (1.0, *coefficients.ERF_DENOMINATOR[F32])), -1, 1)


@floats.computes(hlo.erfc)
def erfc(x: k.Number) -> k.Number:
    tail = _erfc_of_size(x)
    return k.select(x < 0, 2 - tail, tail)


def _erfc_of_size(x: k.Number) -> k.Number:
    x = k.minimum(_ERFC_END[x.dtype], k.absolute(x))
    # exp would magnify the rounding of x^2, so that is kept as upper^2 + (x - upper) (x + upper).
    upper = floats.upper_half(x)
    reduced = exponential.reduce(-x * x, floats.exponent_bias(x.dtype), head=-upper * upper)
    gaussian = exponential.exp_near_zero(k.fma(upper - x, upper + x, reduced.remainder))
    numerator = floats.polynomial(x, (1.0, *coefficients.ERFC[x.dtype]))
    denominator = floats.polynomial(x, (1.0, *coefficients.ERFC_DENOMINATOR[x.dtype]))
    return numerator / denominator * gaussian * reduced.scale
