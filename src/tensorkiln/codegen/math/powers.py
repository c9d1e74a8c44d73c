"""power, as exp(y log x) in about twice the precision of its operands."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import NamedTuple

from tensorkiln import hlo
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.math import coefficients, exponential, floats, logarithm
from tensorkiln.dtypes import F32, F64


class _Pair(NamedTuple):
    """A sum of two f64s, of which the second is much the smaller."""

    high: k.Number
    low: k.Number


def _sum(larger: k.Number, smaller: k.Number) -> _Pair:
    """Exact, provided that `larger` is zero or has no lower exponent than `smaller`."""
    high = larger + smaller
    return _Pair(high, (larger - high) + smaller)


def _product(a: k.Number, b: k.Number) -> _Pair:
    """By halves, since an fma that rounds twice cannot give the error of a product."""
    high, a_upper, b_upper = a * b, floats.upper_half(a), floats.upper_half(b)
    return _Pair(high, k.fma(a - a_upper, b, k.fma(a_upper, b - b_upper, k.fma(a_upper, b_upper, -high))))


def _times(a: _Pair, b: _Pair) -> _Pair:
    high, low = _product(a.high, b.high)
    return _Pair(high, k.fma(a.high, b.low, k.fma(a.low, b.high, low)))


def _plus(larger: _Pair, smaller: _Pair) -> _Pair:
    high, low = _sum(larger.high, smaller.high)
    return _Pair(high, low + larger.low + smaller.low)


def _precise_log(x: k.Number) -> _Pair:
    """n log 2 + 2 s + 2/3 s^3 + ..., where x = 2^n (1 + s) / (1 - s)."""
    n, f = logarithm.decompose(x)
    divisor = _sum(k.constant(2.0, F64), f)
    quotient = f / divisor.high
    back = _product(quotient, divisor.high)
    s = _Pair(quotient, (f - back.high - back.low - quotient * divisor.low) / divisor.high)
    square = _times(s, s)
    two_thirds = _Pair(*(k.constant(piece, F64) for piece in floats.pieces(Fraction(2, 3), 53)))
    tail = _sum(two_thirds.high, square.high * floats.polynomial(square.high, coefficients.LOG_RATIO_TAIL[F64]))
    series = _times(_times(s, square), _Pair(tail.high, tail.low + two_thirds.low))
    multiple = _Pair(*(n * piece for piece in exponential.LN2[F64]))
    return _sum(*_plus(multiple, _plus(_Pair(2 * s.high, 2 * s.low), series)))


def _precise_exp(x: _Pair) -> k.Number:
    """Rounds only once to speak of, so that a power which an f64 can hold comes out exactly."""
    reduced = exponential.reduce(floats.clamp(x.high, -720.0, 720.0))
    low = k.fma(reduced.n, -exponential.LN2[F64][1], k.select(k.absolute(x.high) < 720, x.low, 0))
    r, r_low = _sum(reduced.head, low)
    leading = _sum(k.constant(1.0, F64), r)
    rest = k.fma(r * r, floats.polynomial(r, coefficients.EXPM1[F64]), k.fma(r_low, leading.high, leading.low))
    # 2^n in two factors, each of which is a normal number.
    width, bias = floats.fraction_bits(F64), floats.exponent_bias(F64)
    n = floats.bits(reduced.n + floats.rounder(F64))
    first, second = (k.bitcast((part + bias) << width, F64) for part in (n >> 1, n - (n >> 1)))
    return (leading.high + rest) * first * second


def _power_of_size(size: k.Number, y: k.Number) -> k.Number:
    if size.dtype == F32:
        return k.convert(exponential.exp(k.convert(y, F64) * logarithm.log(k.convert(size, F64))), F32)
    log = _precise_log(size)
    high, low = _product(y, k.select(size.eq(0), -math.inf, k.select(size < math.inf, log.high, size)))
    return _precise_exp(_Pair(high, k.fma(y, log.low, low)))


def _is_integer(size: k.Number) -> k.Number:
    all_integers = 2.0 ** floats.fraction_bits(size.dtype)
    return (size >= all_integers) | (size + all_integers - all_integers).eq(size)


@floats.computes(hlo.power)
def power(x: k.Number, y: k.Number) -> k.Number:
    size, y_size = k.absolute(x), k.absolute(y)
    result = k.select(y.eq(0) | x.eq(1) | (size.eq(1) & y.eq(y)), 1, _power_of_size(size, y))
    whole = _is_integer(y_size)
    result = k.select(whole & ~_is_integer(y_size * 0.5), floats.flip_sign(result, floats.sign_bit(x)), result)
    return k.select((x < 0) & (x > -math.inf) & ~whole, math.nan, result)
