"""Operations on the bits of numbers."""

from __future__ import annotations

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import COMPLEX, FLOATS, DType
from tensorkiln.hlo import Value
from tensorkiln.hlo.ir import need


def _as_words(x: Value) -> Value:
    """Returns the bits of `x` as unsigned integers. A complex number gives two, along a new last axis."""
    if x.dtype in COMPLEX:
        x = hlo.stack([hlo.real(x), hlo.imag(x)], x.rank)
    return hlo.bitcast(x, dtypes.unsigned(x.dtype))


def _regroup(words: Value, target: DType) -> Value:
    """Regroups little-endian bytes into words of another size, in no particular shape."""
    narrow, wide = sorted([words.dtype, target], key=lambda dtype: dtype.itemsize)
    count, bits = wide.itemsize // narrow.itemsize, 8 * narrow.itemsize
    if count == 1:
        return words
    if target == narrow:
        shifts = hlo.iota(wide, [count]) * bits
        return hlo.convert(hlo.expand_dims(words, words.rank) >> shifts, target)
    pieces = hlo.convert(hlo.reshape(words, [words.size // count, count]), wide)
    return hlo.reduce_sum(pieces << hlo.iota(wide, [count]) * bits, [1])


def reinterpret(x: Value, type: DType) -> Value:
    """Reads the bytes as another type. The narrower type has a further last axis."""
    need({x.dtype, type} <= dtypes.NUMBERS, "cannot reinterpret {} as {}", x.type, dtypes.name(type))
    shape = x.shape
    if x.dtype.itemsize > type.itemsize:
        shape = (*shape, x.dtype.itemsize // type.itemsize)
    elif x.dtype.itemsize < type.itemsize:
        count = type.itemsize // x.dtype.itemsize
        need(shape[-1:] == (count,), "one {} needs a last axis of size {}, but the input is {}", type, count, x.type)
        shape = shape[:-1]
    part = dtypes.real_part(type)
    parts = hlo.bitcast(_regroup(_as_words(x), dtypes.unsigned(part)), part)
    if type not in COMPLEX:
        return hlo.reshape(parts, shape)
    return hlo.make_complex(*hlo.unstack(hlo.reshape(parts, (*shape, 2)), len(shape)))


def reduce_precision(x: Value, exponent_bits: int, mantissa_bits: int) -> Value:
    """Rounds to the nearest number of a narrower format without denormals, and ties to even."""
    need(x.dtype in FLOATS, "cannot reduce the precision of {}", x.type)
    need(exponent_bits >= 1, "exponent_bits is {}, but must be at least 1", exponent_bits)
    need(mantissa_bits >= 0, "mantissa_bits is {}, but must not be negative", mantissa_bits)
    limits, bits = dtypes.finfo(x.dtype), hlo.bitcast(x, dtypes.unsigned(x.dtype))
    magnitude = bits & (np.iinfo(bits.dtype).max >> 1)
    sign = bits ^ magnitude
    if (dropped := limits.nmant - mantissa_bits) > 0:
        magnitude += ((magnitude >> dropped) & 1) + ((1 << (dropped - 1)) - 1)
        magnitude = (magnitude >> dropped) << dropped
    if exponent_bits < limits.nexp:
        exponent = magnitude >> limits.nmant
        bias, narrow_bias = 2 ** (limits.nexp - 1) - 1, 2 ** (exponent_bits - 1) - 1
        magnitude = hlo.select(exponent > bias + narrow_bias, (2 * bias + 1) << limits.nmant, magnitude)
        magnitude = hlo.select(exponent <= bias - narrow_bias, 0, magnitude)
    return hlo.select(hlo.is_nan(x), x, hlo.bitcast(sign | magnitude, x.dtype))


def _flip_negatives(bits: Value) -> Value:
    """Turns sign and magnitude into two's complement, or back."""
    return hlo.select(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def ordinals(x: Value) -> Value:
    """Maps floats to integers that rise in IEEE's total order: -NaN, -inf, ..., -0, +0, ..., inf, NaN."""
    return _flip_negatives(hlo.bitcast(x, dtypes.signed(x.dtype))) if x.dtype in FLOATS else x


def from_ordinals(x: Value, dtype: DType) -> Value:
    return hlo.bitcast(_flip_negatives(x), dtype) if dtype in FLOATS else x
