"""Trigonometric and hyperbolic functions, and their inverses. The complex inverses follow Kahan's formulas."""

from __future__ import annotations

import math

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import COMPLEX, FLOATS, INEXACT
from tensorkiln.hlo import Value
from tensorkiln.ops.math.elementwise import unary
from tensorkiln.ops.operands import widened
from tensorkiln.ops.registry import Lowerings

op = Lowerings(__name__)

op("Sin", unary(INEXACT))(hlo.sin)
op("Cos", unary(INEXACT))(hlo.cos)
op("Tan", unary(INEXACT))(hlo.tan)
op("Tanh", unary(INEXACT))(hlo.tanh)
op("Atan2", inputs=["y: T", "x: T"], outputs=["z: T"], broadcasts=True, T=FLOATS)(hlo.atan2)


def _times_i(z: Value) -> Value:
    return hlo.make_complex(-hlo.imag(z), hlo.real(z))


def _over_i(z: Value) -> Value:
    return hlo.make_complex(hlo.imag(z), -hlo.real(z))


def _plus(z: Value, amount: float) -> Value:
    """Keeps the sign of a zero imaginary part, which picks the side of a branch cut."""
    return hlo.make_complex(hlo.real(z) + amount, hlo.imag(z))


def _with_sign_of(x: Value, magnitude: Value) -> Value:
    return hlo.select(x > 0, magnitude, hlo.select(x < 0, -magnitude, x))


def _half_exp(x: Value) -> Value:
    """Computes exp(x) / 2, which is finite a little further than exp(x) is."""
    root = hlo.exp(x * 0.5)
    return root * 0.5 * root


def _is_huge(x: Value) -> Value:
    """Tells whether adding 1 to `x` changes nothing."""
    return x > 2 / float(dtypes.finfo(x.dtype).eps)


@op("Sinh", unary(INEXACT))
@widened
def sinh(x: Value) -> Value:
    if x.dtype in COMPLEX:
        real, imag = hlo.real(x), hlo.imag(x)
        return hlo.make_complex(sinh(real) * hlo.cos(imag), cosh(real) * hlo.sin(imag))
    grown = hlo.expm1(abs(x))
    return _with_sign_of(x, hlo.select(_is_huge(grown), _half_exp(abs(x)), (grown + grown / (grown + 1)) * 0.5))


@op("Cosh", unary(INEXACT))
@widened
def cosh(x: Value) -> Value:
    if x.dtype in COMPLEX:
        real, imag = hlo.real(x), hlo.imag(x)
        return hlo.make_complex(cosh(real) * hlo.cos(imag), sinh(real) * hlo.sin(imag))
    half = _half_exp(abs(x))
    return half + 0.25 / half


@op("Asin", unary(INEXACT))
@widened
def asin(x: Value) -> Value:
    if x.dtype in COMPLEX:
        below, above = hlo.sqrt(_plus(-x, 1)), hlo.sqrt(_plus(x, 1))
        angle = hlo.atan2(hlo.real(x), hlo.real(below * above))
        return hlo.make_complex(angle, asinh(hlo.imag(hlo.conjugate(below) * above)))
    return hlo.atan2(x, hlo.sqrt((1 - x) * (1 + x)))


@op("Acos", unary(INEXACT))
@widened
def acos(x: Value) -> Value:
    if x.dtype in COMPLEX:
        below, above = hlo.sqrt(_plus(-x, 1)), hlo.sqrt(_plus(x, 1))
        angle = 2 * hlo.atan2(hlo.real(below), hlo.real(above))
        return hlo.make_complex(angle, asinh(hlo.imag(hlo.conjugate(above) * below)))
    return hlo.atan2(hlo.sqrt((1 - x) * (1 + x)), x)


@op("Atan", unary(INEXACT))
def atan(x: Value) -> Value:
    return _over_i(atanh(_times_i(x))) if x.dtype in COMPLEX else hlo.atan2(x, 1)


def _log1p_or_log_of_twice(x: Value, moderate: Value) -> Value:
    """Computes log(2x) for huge x, where `moderate` may have overflowed, and else log1p(moderate)."""
    huge = _is_huge(x)
    logarithm = hlo.log1p(hlo.select(huge, x, moderate))
    return hlo.select(huge, logarithm + math.log(2), logarithm)


@op("Asinh", unary(INEXACT))
@widened
def asinh(x: Value) -> Value:
    if x.dtype in COMPLEX:
        return _over_i(asin(_times_i(x)))
    size, square = abs(x), x * x
    return _with_sign_of(x, _log1p_or_log_of_twice(size, size + square / (1 + hlo.sqrt(1 + square))))


@op("Acosh", unary(INEXACT))
@widened
def acosh(x: Value) -> Value:
    if x.dtype in COMPLEX:
        below, above = hlo.sqrt(_plus(x, -1)), hlo.sqrt(_plus(x, 1))
        angle = 2 * hlo.atan2(hlo.imag(below), hlo.real(above))
        return hlo.make_complex(asinh(hlo.real(hlo.conjugate(below) * above)), angle)
    excess = x - 1
    return _log1p_or_log_of_twice(x, excess + hlo.sqrt(excess) * hlo.sqrt(x + 1))


@op("Atanh", unary(INEXACT))
@widened
def atanh(x: Value) -> Value:
    if x.dtype in COMPLEX:
        real, imag = hlo.real(x), hlo.imag(x)
        stretch = hlo.log1p(4 * real / ((1 - real) * (1 - real) + imag * imag))
        return hlo.make_complex(stretch * 0.25, hlo.atan2(2 * imag, (1 - real) * (1 + real) - imag * imag) * 0.5)
    return (hlo.log1p(x) - hlo.log1p(-x)) * 0.5
