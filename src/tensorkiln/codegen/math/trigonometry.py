"""sin, cos and tan, from an angle's quadrant and what is left of it; and atan2."""

from __future__ import annotations

import math
from typing import NamedTuple

from tensorkiln import dtypes, hlo
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.math import coefficients, floats
from tensorkiln.dtypes import F32, F64, I64, U64

# Up to the limit, the number of quarter turns times any piece of pi / 2 but the last is exact.
_LIMIT = {F32: 2.0**12 * 1.5, F64: 2.0**26 * 1.5}
_HALF_PI = {F32: floats.pieces(coefficients.HALF_PI, 12, 12, 12), F64: floats.pieces(coefficients.HALF_PI, 27, 27, 27)}
# Entry i has the 64 bits of 2 / pi that start 32 (i - 2) bits after the point.
_DIGITS = "0" * 16 + coefficients.TWO_OVER_PI
_WINDOWS = [int(_DIGITS[at : at + 16], 16) for at in range(0, len(_DIGITS) - 16, 8)]
_LIMBS, _LIMB_MASK = 6, (1 << 32) - 1


class _Angle(NamedTuple):
    """quadrant pi / 2 + remainder. Only the quadrant's two lowest bits count."""

    quadrant: k.Number
    remainder: k.Number


def _reduce(x: k.Number) -> _Angle:
    rounded = k.fma(x, 2 / math.pi, floats.rounder(x.dtype))
    turns, rest = rounded - floats.rounder(x.dtype), x
    for piece in _HALF_PI[x.dtype]:
        rest = k.fma(turns, -piece, rest)
    quadrant, remainder = k.Variable(floats.bits(rounded)), k.Variable(rest)
    large = k.absolute(x) > _LIMIT[x.dtype]
    with k.when(k.any_lane(large), likely=False):
        precise = _reduce(k.convert(x, F64)) if x.dtype == F32 else _reduce_each_lane(x)
        quadrant.value = k.select(large, k.convert(precise.quadrant, dtypes.signed(x.dtype)), quadrant.value)
        remainder.value = k.select(large, k.convert(precise.remainder, x.dtype), rest)
    return _Angle(quadrant.value, remainder.value)


def _reduce_each_lane(x: k.Number) -> _Angle:
    """A loop over the lanes, which keeps the code of this rare path short."""
    windows = k.stack_array(U64, len(_WINDOWS))
    windows[0] = k.constant(_WINDOWS, U64)
    quadrants, angles = k.stack_array(I64, x.lanes), k.stack_array(F64, x.lanes)
    angles[0] = x
    for lane in k.loop(x.lanes):
        quadrants[lane], angles[lane] = _reduce_huge(angles[lane], windows)
    return _Angle(quadrants.load(0, x.lanes), angles.load(0, x.lanes))


def _reduce_huge(x: k.Number, windows: k.Pointer) -> _Angle:
    """Payne and Hanek's way: multiplies by only those bits of 2 / pi that give neither whole turns nor noise."""
    raw = k.bitcast(k.maximum(k.absolute(x), 1), U64)
    significand = (raw & ((1 << 52) - 1)) | (1 << 52)
    first_bit = (raw >> 52) - (1023 + 52 + 2 - 64)
    # A long multiplication in limbs of 32 bits, from the lowest up, leaves the fraction of a turn in high and low.
    carry, high, low = (k.Variable(k.constant(0, U64)) for _ in range(3))
    for step in k.loop(_LIMBS):
        limb = (windows[k.convert(first_bit >> 5, I64) + (_LIMBS - 1) - step] << (first_bit & 31)) >> 32
        column = (significand & _LIMB_MASK) * limb + (carry.value & _LIMB_MASK)
        carry.value = (significand >> 32) * limb + (carry.value >> 32) + (column >> 32)
        low.value = (low.value >> 32) | (high.value << 32)
        high.value = (high.value >> 32) | (column << 32)
    quadrant = k.bitcast((high.value + (1 << 61)) >> 62, I64)
    # Both words are read as signed, so that a small negative fraction does not cancel.
    upper, lower = k.bitcast(high.value << 2, I64) >> 2, k.bitcast(low.value, I64)
    fraction = k.fma(k.convert(lower, F64), 2.0**-64, k.convert(upper - (lower >> 63), F64))
    remainder = k.fma(fraction, math.pi / 2 * 2.0**-62, x - x)  # NaN for an infinity
    return _Angle(k.select(x < 0, -quadrant, quadrant), k.select(x < 0, -remainder, remainder))


@k.once_per_block
def _quadrant_sine_cosine(x: k.Number) -> tuple[k.Number, k.Number, k.Number]:
    """The quadrant of `x`, and the sine and cosine of the remainder."""
    quadrant, r = _reduce(x)
    square = r * r
    sine = r * floats.polynomial(square, (1.0, *coefficients.SIN[x.dtype]))  # a product keeps the sign of a zero
    return quadrant, sine, floats.polynomial(square, (1.0, *coefficients.COS[x.dtype]))


def _is_odd(quadrant: k.Number) -> k.Number:
    return quadrant << (8 * quadrant.dtype.itemsize - 1) < 0


def _negate_in_second_half(x: k.Number, quadrant: k.Number) -> k.Number:
    return floats.flip_sign(x, (quadrant & 2) << (8 * quadrant.dtype.itemsize - 2))


@floats.computes(hlo.sin)
def sin(x: k.Number) -> k.Number:
    quadrant, sine, cosine = _quadrant_sine_cosine(x)
    return _negate_in_second_half(k.select(_is_odd(quadrant), cosine, sine), quadrant)


@floats.computes(hlo.cos)
def cos(x: k.Number) -> k.Number:
    quadrant, sine, cosine = _quadrant_sine_cosine(x)
    return _negate_in_second_half(k.select(_is_odd(quadrant), sine, cosine), quadrant + 1)


@floats.computes(hlo.tan)
def tan(x: k.Number) -> k.Number:
    quadrant, sine, cosine = _quadrant_sine_cosine(x)
    odd = _is_odd(quadrant)
    return k.select(odd, -cosine, sine) / k.select(odd, sine, cosine)


@floats.computes(hlo.atan2)
def atan2(y: k.Number, x: k.Number) -> k.Number:
    rise, run = k.absolute(y), k.absolute(x)
    steep = rise > run
    slope = k.select(steep, run, rise) / k.select(steep, rise, run)
    slope = k.select(rise.eq(run), k.convert(rise.ne(0), x.dtype), slope)  # not 0 / 0 or infinity / infinity
    square = slope * slope
    angle = k.fma(slope * square, floats.polynomial(square, coefficients.ATAN[x.dtype]), slope)
    angle = k.select(steep, math.pi / 2 - angle, angle)
    return floats.flip_sign(k.select(floats.bits(x) < 0, math.pi - angle, angle), floats.sign_bit(y))
