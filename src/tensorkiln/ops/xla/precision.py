"""Conversions from and to fewer bits."""

from __future__ import annotations

from tensorkiln import hlo
from tensorkiln.dtypes import BF16, FLOATS
from tensorkiln.hlo import Value
from tensorkiln.hlo.general import bits
from tensorkiln.ops.preconditions import require_choice, require_min_rank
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
    return bits.reduce_precision(x, exponent_bits, mantissa_bits)
