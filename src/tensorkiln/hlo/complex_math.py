"""Complex arithmetic and functions, written on the real and imaginary parts.

They avoid overflow and cancellation in between, take the principal branch by the sign of a zero imaginary part, and
keep a real argument's result real where infinity times zero would give NaN.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from tensorkiln import dtypes
from tensorkiln.hlo import builder as b
from tensorkiln.hlo import elementwise as e
from tensorkiln.hlo.composites import full_like, is_inf, is_nan
from tensorkiln.hlo.ir import Operand, Value


class Parts(NamedTuple):
    real: Value
    imag: Value


def _is_zero(x: Value) -> Value:
    return b.equal(x, 0)


def _times_sign(sign: Value, x: Value) -> Value:
    return b.select(b.bitcast(sign, dtypes.signed(sign.dtype)) < 0, -x, x)


def _from_real(like: Parts, real: Operand) -> Parts:
    return Parts(full_like(like.real, real), full_like(like.real, 0))


def select(condition: Value, then: Parts, otherwise: Parts) -> Parts:
    return Parts(b.select(condition, then.real, otherwise.real), b.select(condition, then.imag, otherwise.imag))


def is_zero(z: Parts) -> Value:
    return _is_zero(z.real) & _is_zero(z.imag)


def negate(z: Parts) -> Parts:
    return Parts(-z.real, -z.imag)


def add(z: Parts, w: Parts) -> Parts:
    return Parts(z.real + w.real, z.imag + w.imag)


def subtract(z: Parts, w: Parts) -> Parts:
    return Parts(z.real - w.real, z.imag - w.imag)


def multiply(z: Parts, w: Parts) -> Parts:
    return Parts(z.real * w.real - z.imag * w.imag, z.real * w.imag + z.imag * w.real)


def divide(z: Parts, w: Parts) -> Parts:
    """Smith's method, which divides through by the larger part of `w`."""
    upright = abs(w.real) >= abs(w.imag)
    (x, y), (large, small) = (select(upright, v, Parts(v.imag, -v.real)) for v in (z, w))
    ratio = small / large
    scale = large + small * ratio
    by_zero = Parts(z.real / abs(w.real), z.imag / abs(w.real))
    return select(is_zero(w), by_zero, Parts((x + y * ratio) / scale, (y - x * ratio) / scale))


def _larger_and_ratio(z: Parts) -> tuple[Value, Value]:
    """The larger magnitude of the two parts, and the smaller one's share of it."""
    x, y = abs(z.real), abs(z.imag)
    large = b.select(is_inf(x) | is_inf(y), math.inf, e.maximum(x, y))
    return large, b.select(_is_zero(large) | is_inf(large), 0, e.minimum(x, y) / large)


def absolute(z: Parts) -> Value:
    large, ratio = _larger_and_ratio(z)
    return large * e.sqrt(1 + ratio * ratio)


def sqrt(z: Parts) -> Parts:
    x, y = z
    large, ratio = _larger_and_ratio(z)
    share = b.select(abs(x) >= abs(y), 1, ratio)
    major = e.sqrt(large) * e.sqrt((share + e.sqrt(1 + ratio * ratio)) / 2)
    minor = b.select(is_inf(y), math.inf, b.select(_is_zero(major), 0, abs(y) / (2 * major)))
    real, imag = select(x < 0, Parts(minor, major), Parts(major, minor))
    return Parts(real, _times_sign(y, imag))


def rsqrt(z: Parts) -> Parts:
    return divide(_from_real(z, 1), sqrt(z))


def _scaled_exp(x: Value, factor: Value) -> Value:
    """`factor * exp(x)`, which can be finite where exp(x) is not."""
    whole, half = e.exp(x), e.exp(x / 2)
    return b.select(_is_zero(factor), factor, b.select(is_inf(whole), factor * half * half, factor * whole))


def exp(z: Parts) -> Parts:
    x, y = z
    real = _scaled_exp(x, e.cos(y))
    real = b.select(b.equal(x, math.inf) & is_nan(real), math.inf, real)  # An infinity of unknown direction.
    return select(b.equal(x, -math.inf), _from_real(z, 0), Parts(real, _scaled_exp(x, e.sin(y))))


def expm1(z: Parts) -> Parts:
    x, y = z
    whole, half_sine = exp(z), e.sin(y / 2)
    return Parts(b.select(x < 1, e.expm1(x) * e.cos(y) - 2 * half_sine * half_sine, whole.real - 1), whole.imag)


def log(z: Parts) -> Parts:
    large, ratio = _larger_and_ratio(z)
    return Parts(e.log(large) + e.log1p(ratio * ratio) / 2, e.atan2(z.imag, z.real))


def log1p(z: Parts) -> Parts:
    x, y = z
    far = log(Parts(1 + x, y))
    return Parts(b.select((abs(x) < 0.5) & (abs(y) < 0.5), e.log1p(x * (2 + x) + y * y) / 2, far.real), far.imag)


def power(z: Parts, w: Parts) -> Parts:
    """exp(w log z) with no special case, as in C, so 0 to the power 0 is NaN."""
    # The exponential magnifies the logarithm's rounding, so both are taken in f64.
    base, exponent = (Parts(*(b.convert(part, dtypes.F64) for part in v)) for v in (z, w))
    return Parts(*(b.convert(part, z.real.dtype) for part in exp(multiply(exponent, log(base)))))


def logistic(z: Parts) -> Parts:
    is_left, one = z.real < 0, _from_real(z, 1)
    small = exp(select(is_left, z, negate(z)))
    return divide(select(is_left, small, one), add(one, small))


def _hyperbolic(x: Value, of_cosh: Value, of_sinh: Value) -> Parts:
    """`of_cosh * cosh(x)` and `of_sinh * sinh(x)`."""
    grown, odd_factor = e.expm1(abs(x)), _times_sign(x, of_sinh / 2)
    near = Parts(of_cosh / 2 * (grown + 1 + 1 / (grown + 1)), odd_factor * (grown + grown / (grown + 1)))
    far = Parts(_scaled_exp(abs(x), of_cosh / 2), _scaled_exp(abs(x), odd_factor))
    even, odd = select(abs(x) < 20, near, far)
    return Parts(even, b.select(_is_zero(x) & is_nan(odd), x, odd))


def sin(z: Parts) -> Parts:
    return _hyperbolic(z.imag, e.sin(z.real), e.cos(z.real))


def cos(z: Parts) -> Parts:
    return _hyperbolic(z.imag, e.cos(z.real), -e.sin(z.real))


def tanh(z: Parts) -> Parts:
    """(sinh 2x + i sin 2y) / (cosh 2x + cos 2y), divided through by exp(2|x|) and free of differences."""
    x, y = z
    decay, rest = e.exp(-2 * abs(x)), -e.expm1(-2 * abs(x))
    sine, cosine = e.sin(y), e.cos(y)
    scale = rest * rest + 4 * decay * cosine * cosine
    result = Parts(
        _times_sign(x, rest * (1 + decay) / scale), b.select(_is_zero(y), y, 4 * decay * sine * cosine / scale)
    )
    return select(is_inf(x), Parts(_times_sign(x, full_like(x, 1)), full_like(x, 0)), result)


def tan(z: Parts) -> Parts:
    imag, real = tanh(Parts(z.imag, z.real))
    return Parts(real, imag)
