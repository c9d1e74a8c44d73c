"""How elements lie in memory and in registers.

In memory a bool is a byte, and f16 and bf16 are 16 bits. In registers they are a bit, and an f32 that has been
rounded to the narrow type. The conversions are integer arithmetic, since not every target has them built in.
A string is a handle of 64 bits, and 0 stands for the empty one.
"""

from __future__ import annotations

import numpy as np

from tensorkiln import dtypes
from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import BF16, BOOL, F16, F32, STRING, U8, U16, U32, U64, DType

_F32_INFINITY = 0x7F80_0000
_F16_BIAS_GAP = (127 - 15) << 23


class _Half(k.Number):
    """An f32 that remembers the f16 it came from, so that storing it does not round again."""

    __slots__ = ("stored",)
    stored: k.Number


def memory_dtype(dtype: DType) -> DType:
    return U8 if dtype == BOOL else U16 if dtype in dtypes.NARROW_FLOATS else register_dtype(dtype)


def register_dtype(dtype: DType) -> DType:
    return F32 if dtype in dtypes.NARROW_FLOATS else U64 if dtype == STRING else dtype


def literal(value: float | np.generic, dtype: DType) -> k.Number:
    if dtype == STRING:
        assert not value
        return k.constant(0, U64)
    return k.constant(dtype.type(value).astype(register_dtype(dtype)), register_dtype(dtype))


def decode(stored: k.Number, dtype: DType) -> k.Number:
    """From what memory holds to a register."""
    if dtype == BF16:
        return k.bitcast(k.convert(stored, U32) << 16, F32)
    if dtype == F16:
        return _from_half(stored)
    return k.convert(stored, register_dtype(dtype))


def encode(value: k.Number, dtype: DType) -> k.Number:
    """From a register to what memory holds, rounding to nearest even."""
    if dtype == BF16:
        bits = k.bitcast(value, U32)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        # A NaN whose payload lies in the low half would otherwise become an infinity.
        quieted = (bits >> 16) | k.select((bits & 0xFFFF).ne(0), k.constant(0x40, U32), 0)
        return k.convert(k.select((bits & 0x7FFF_FFFF) > _F32_INFINITY, quieted, rounded), U16)
    if dtype == F16:
        return value.stored if isinstance(value, _Half) else k.convert(_to_half(k.bitcast(value, U32)), U16)
    return k.convert(value, memory_dtype(dtype))


def rounded(value: k.Number, dtype: DType) -> k.Number:
    return decode(encode(value, dtype), dtype) if dtype in dtypes.NARROW_FLOATS else value


def _from_half(stored: k.Number) -> k.Number:
    half = k.convert(stored, U32)
    magnitude = half & 0x7FFF
    subnormal = k.bitcast(k.convert(k.bitcast(magnitude, dtypes.I32), F32) * 2.0**-24, U32)
    normal = (magnitude << 13) + _F16_BIAS_GAP
    bits = k.select(magnitude < 0x400, subnormal, k.select(magnitude < 0x7C00, normal, normal | _F32_INFINITY))
    value = _Half(k.Op.BITCAST, k.Kind(F32, half.lanes), (bits | ((half & 0x8000) << 16),))
    value.stored = stored
    return value


def _to_half(bits: k.Number) -> k.Number:
    magnitude = bits & 0x7FFF_FFFF
    # Beside 0.5 an f32's last place is worth 2**-24, as a subnormal f16's is, so the addition does the rounding.
    subnormal = k.bitcast(k.bitcast(magnitude, F32) + 0.5, U32) - 0x3F00_0000
    normal = k.minimum((magnitude - _F16_BIAS_GAP + 0xFFF + ((magnitude >> 13) & 1)) >> 13, 0x7C00)
    payload = (magnitude >> 13) & 0x3FF
    nan = k.select(payload.eq(0), 0x7E00, payload | 0x7C00)
    half = k.select(magnitude > _F32_INFINITY, nan, k.select(magnitude < _F16_BIAS_GAP + (1 << 23), subnormal, normal))
    return half | ((bits >> 16) & 0x8000)
