"""Conversions from and to fewer bits."""

from __future__ import annotations

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import BF16, FLOATS
from tensorkiln.hlo import Value
from tensorkiln.ops.preconditions import require, require_choice, require_min_rank
from tensorkiln.ops.registry import Lowerings

op = Lowerings(__name__)


@op("XlaDequantize", inputs=["input: uint32"], outputs=["output: bfloat16"])
def dequantize(words: Value, *, min_range: float, max_range: float, mode: str, transpose_output: bool) -> Value:
    """Unpacks bytes into bfloat16. Each word holds four bytes of the last axis, the first in its highest bits."""
    require_choice("mode", mode, ["MIN_COMBINED"])
    require_min_rank("input", words, 1)
    low, high = BF16.type(min_range), BF16.type(max_range)
    unpacked = hlo.stack([(words >> shift) & 0xFF for shift in (24, 16, 8, 0)], words.rank)
    levels = hlo.convert(hlo.reshape(unpacked, [*words.shape[:-1], 4 * words.shape[-1]]), BF16)
    values = levels * ((high - low) / BF16.type(0xFF)) + low
    return hlo.transpose(values, reversed(range(words.rank))) if transpose_output else values


@op("XlaReducePrecision", inputs=["operand: T"], outputs=["output: T"], T=FLOATS)
def reduce_precision(x: Value, *, exponent_bits: int, mantissa_bits: int) -> Value:
    """Rounds to the nearest number of a narrower format without denormals, and ties to even."""
    require(exponent_bits >= 1, f"exponent_bits is {exponent_bits}, but must be at least 1")
    require(mantissa_bits >= 0, f"mantissa_bits is {mantissa_bits}, but must not be negative")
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
