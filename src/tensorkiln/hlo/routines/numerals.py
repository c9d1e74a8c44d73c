"""The routine that reads numbers from text, and the grammar that it shares with CSV.

A numeral may have ASCII's white space around it, and one sign. An integer is decimal. A float is decimal or
hexadecimal, or names infinity or NaN as in C. It is rounded once, to the nearest value with ties to even.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import FLOATS, I64, STRING, Array, DType
from tensorkiln.hlo.routines import Routine
from tensorkiln.hlo.types import TensorType, TupleType, Type

MAX_SHOWN_BYTES = 100  # of the text that caused a fault
MAX_DIGITS = 800  # No tie between two f64s has more, so of the rest it only matters whether all are 0.
MAX_EXPONENT = 10**12

_INTEGER = re.compile(rb"\s*+([+-]?)(?=\d)0*+(\d{0,20})\s*")
_DECIMAL = re.compile(rb"(?=\.?\d)(\d*+)\.?(\d*+)(?:e([+-]?)(?=\d)0*+(\d*+))?")
_HEXADECIMAL = re.compile(rb"0x(?=\.?[\da-f])([\da-f]*+)\.?([\da-f]*+)(?:p([+-]?)(?=\d)0*+(\d*+))?")
_NAN = re.compile(rb"nan(\(\w*\))?")


@cache
def _range(dtype: DType) -> range:
    return range(int(np.iinfo(dtype).min), int(np.iinfo(dtype).max) + 1)


def _integer_bits(text: bytes, dtype: DType) -> int | None:
    if not (match := _INTEGER.fullmatch(text)) or (match[1] == b"-" and dtype.kind == "u"):
        return None
    value = int(match[1] + b"0" + match[2])
    return value % (1 << 8 * dtype.itemsize) if value in _range(dtype) else None


def _rounded(numerator: int, denominator: int, mantissa_bits: int, least_exponent: int) -> int:
    """Gives the bits of the float that is nearest to a positive fraction, if exponents had no upper limit."""
    exponent = numerator.bit_length() - denominator.bit_length()
    exponent -= numerator << max(-exponent, 0) < denominator << max(exponent, 0)
    exponent = max(exponent, least_exponent)
    shift = mantissa_bits - exponent
    denominator <<= max(-shift, 0)
    mantissa, rest = divmod(numerator << max(shift, 0), denominator)
    return ((exponent - least_exponent) << mantissa_bits) + mantissa + (2 * rest + mantissa % 2 > denominator)


def _magnitude_bits(text: bytes, dtype: DType) -> int | None:
    # In integers, since floats may be flushing denormals, and would round an f32 twice.
    limits = dtypes.finfo(dtype)
    infinity = ((1 << int(limits.nexp)) - 1) << int(limits.nmant)
    if text in (b"inf", b"infinity"):
        return infinity
    if not (match := _DECIMAL.fullmatch(text) or _HEXADECIMAL.fullmatch(text)):
        return infinity | 1 << (int(limits.nmant) - 1) if _NAN.fullmatch(text) else None
    whole, fraction, sign, power = match.groups(b"")
    base, radix, step = (10, 10, 1) if match.re is _DECIMAL else (16, 2, 4)
    if not (digits := (whole + fraction).lstrip(b"0")):
        return 0
    kept = digits[:MAX_DIGITS] + (b"1" if digits[MAX_DIGITS:].strip(b"0") else b"")
    exponent = int(sign + b"0" + power[: len(str(MAX_EXPONENT))]) + step * (len(digits) - len(kept) - len(fraction))
    exponent = min(max(exponent, -6 * MAX_DIGITS), 6 * MAX_DIGITS)
    scales = radix ** max(exponent, 0), radix ** max(-exponent, 0)
    return min(_rounded(int(kept, base) * scales[0], scales[1], int(limits.nmant), int(limits.minexp)), infinity)


def number_bits(text: bytes, dtype: DType) -> int | None:
    """Gives None if the text is no number of that dtype."""
    if dtype not in FLOATS:
        return _integer_bits(text, dtype)
    text = text.strip().lower()
    bits = _magnitude_bits(text[text.startswith((b"+", b"-")) :], dtype)
    return bits if bits is None else bits | text.startswith(b"-") << (8 * dtype.itemsize - 1)


def from_bits(bits: Sequence[object], dtype: DType) -> Array:
    return np.array(bits, f"u{dtype.itemsize}").view(dtype)


class ParseNumbers(Routine):
    """Gives the numbers, with 0 for a string that is none; and the first such string's position, or -1, and start."""

    number_dtype: DType

    def infer(self) -> Type:
        self.need_operands((STRING, shape := self.operands[0].shape))
        return TupleType((TensorType(self.number_dtype, shape), TensorType(I64), TensorType(STRING)))

    def evaluate(self, *operands: Array) -> Sequence[Array]:
        (strings,) = operands
        bits = [number_bits(text, self.number_dtype) for text in strings.flat]
        first = bits.index(None) if None in bits else -1
        shown = strings.flat[first][:MAX_SHOWN_BYTES] if first >= 0 else b""
        numbers = from_bits([x or 0 for x in bits], self.number_dtype).reshape(strings.shape)
        return numbers, np.array(first, I64), np.array(shown, STRING)
