"""Reads numbers from text in kernels, by the grammar of `hlo.routines.numerals`.

Each function calls `fail`, which must jump away, if the text is no number.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from tensorkiln.backends.cpu.kernels.scanning import is_between, is_space
from tensorkiln.backends.cpu.kernels.text import Text
from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import F32, F64, I32, I64, U8, U32, U64
from tensorkiln.hlo.routines.numerals import MAX_DIGITS, MAX_EXPONENT

_POWERS = range(-330, 310)  # of ten, beyond which no 19 digits make a normal f64
_EXPONENT_BYTES = 32


def _unsigned(value: int) -> k.Number:
    return k.constant(value, U64)


class _Cursor:
    """Goes through a text, without the white space at its ends."""

    def __init__(self, text: Text, fail: Callable[[], object]) -> None:
        self.data, self._fail = text.data, fail
        self.at, stop = k.Variable(0), k.Variable(text.length)
        with k.forever():
            self.need(stop.value > 0)
            k.leave_if(~is_space(text.data[stop.value - 1]))
            stop.value = stop.value - 1
        self.stop = stop.value
        with k.forever():
            k.leave_if(~is_space(text.data[self.at.value]))
            self.advance()

    def need(self, holds: k.Number) -> None:
        with k.when(~holds, likely=False):
            self._fail()

    def advance(self, count: k.Operand = 1) -> None:
        self.at.value = self.at.value + count

    def peek(self, ahead: k.Operand = 0) -> k.Number:
        """Gives a u64, which is 0 past the end."""
        at = self.at.value + ahead
        return k.select(at < self.stop, k.convert(self.data[k.minimum(at, self.stop - 1)], U64), 0)

    def accept(self, word: bytes) -> k.Number:
        """Steps over a word if it is there, in either case."""
        found = k.constant(1).eq(1)
        for ahead, byte in enumerate(word):
            found &= (self.peek(ahead) | 0x20 * chr(byte).isalpha()).eq(byte)
        self.advance(k.select(found, len(word), 0))
        return found

    def sign(self) -> k.Number:
        """Steps over a sign, and tells whether it is a minus."""
        byte = self.peek()
        self.advance(k.convert(byte.eq(ord("-")) | byte.eq(ord("+")), I64))
        return byte.eq(ord("-"))

    @property
    def is_done(self) -> k.Number:
        return self.at.value >= self.stop


def integer_bits(text: Text, highest: k.Number, is_signed: bool, fail: Callable[[], object]) -> k.Number:
    """Gives a u64 in two's complement. `highest` is a u64 too."""
    cursor, value = _Cursor(text, fail), k.Variable(_unsigned(0))
    is_negative = cursor.sign()
    cursor.need(~cursor.is_done if is_signed else ~cursor.is_done & ~is_negative)
    for at in k.loop(cursor.at.value, cursor.stop):
        digit = k.convert(cursor.data[at], U64) - ord("0")
        longer = value.value * 10 + digit
        cursor.need((digit < 10) & (value.value <= 2**64 // 10) & (longer >= digit))
        value.value = longer
    cursor.need(value.value <= highest + k.convert(is_negative, U64))
    return k.select(is_negative, -value.value, value.value)


@cache
def _power_table() -> bytes:
    """Holds the first 64 bits of each power of ten."""
    scaled = [10**power << 64 if power >= 0 else (1 << 1200) // 10**-power for power in _POWERS]
    return np.array([x >> x.bit_length() - 64 for x in scaled], U64).tobytes()


def _high_product(a: k.Number, b: k.Number) -> k.Number:
    """Gives the upper half of the product of two u64s."""
    low = 0xFFFFFFFF
    middle = (a >> 32) * (b & low) + ((a & low) * (b & low) >> 32)
    return (a >> 32) * (b >> 32) + (middle >> 32) + (((a & low) * (b >> 32) + (middle & low)) >> 32)


class _Format(NamedTuple):
    """That of an f32 or an f64, in u64s."""

    mantissa_bits: k.Number
    bias: k.Number

    @property
    def infinity(self) -> k.Number:
        return (2 * self.bias + 1) << self.mantissa_bits


def _estimate(digits: k.Number, power: k.Number, is_cut: k.Number, format: _Format) -> k.Number:
    """Rounds `digits * 10**power` from the first 64 bits of each factor.

    Gives 0 if the result is not normal, or if the bits that were left out could change it.
    """
    # The conversion may round up to a power of two.
    rough = 63 + 1023 - (k.bitcast(k.convert(digits, F64), U64) >> 52)
    zeros = rough + 1 - (digits << rough >> 63)
    known = k.minimum(k.maximum(power, _POWERS[0]), _POWERS[-1])
    product = _high_product(digits << zeros, k.static_bytes(_power_table()).cast(U64)[known - _POWERS.start])
    is_full = product >> 63
    product <<= 1 - is_full
    # The factor is log2(10), in 16 bits after the point.
    exponent = k.convert(known * 217706 >> 16, U64) + 63 - zeros + is_full + format.bias
    half = _unsigned(1) << (62 - format.mantissa_bits)
    rest, error = product & (2 * half - 1), k.select(is_cut, _unsigned(36), 4)
    mantissa = (product >> (63 - format.mantissa_bits)) + k.convert(rest > half, U64)
    is_sure = (half - rest > error) & (exponent - 1 < 2 * format.bias) & known.eq(power)
    return k.select(is_sure, ((exponent - 1) << format.mantissa_bits) + mantissa, 0)


def _round_exactly(digits: Text, exponent: k.Number, is_hexadecimal: k.Number, is_double: k.Number) -> k.Number:
    """Asks the C library. What it gets has no point, so the locale does not matter."""
    buffer = k.stack_array(U8, 4 + MAX_DIGITS + _EXPONENT_BYTES)
    buffer[0], buffer[1], buffer[2] = ord("0"), k.convert(k.select(is_hexadecimal, ord("x"), ord("0")), U8), ord("0")
    kept, scale, is_fraction, is_cut = (k.Variable(0) for _ in range(4))
    for at in k.loop(digits.length):
        byte = digits.data[at]
        with k.when(byte.eq(ord("."))):
            is_fraction.value = 1
        with k.otherwise():
            is_nonzero, has_room = byte.ne(ord("0")), kept.value < MAX_DIGITS
            buffer[3 + kept.value] = byte
            kept.value = kept.value + k.convert(has_room & (is_nonzero | (kept.value > 0)), I64)
            scale.value = scale.value + k.convert(~has_room, I64) - is_fraction.value
            is_cut.value = is_cut.value | k.convert(~has_room & is_nonzero, I64)
    buffer[3 + kept.value] = ord("1")
    power = exponent + (scale.value - is_cut.value) * k.select(is_hexadecimal, 4, 1)
    marker = k.convert(k.select(is_hexadecimal, ord("p"), ord("e")), I32)
    k.format_text(buffer + (3 + kept.value + is_cut.value), _EXPONENT_BYTES, "%c%ld", marker, power)
    bits = k.Variable(_unsigned(0))
    with k.when(is_double):
        bits.value = k.bitcast(k.call("strtod", buffer, k.null(), returns=F64), U64)
    with k.otherwise():
        bits.value = k.convert(k.bitcast(k.call("strtof", buffer, k.null(), returns=F32), U32), U64)
    return bits.value


def _named_bits(cursor: _Cursor, format: _Format) -> k.Number:
    """Reads the name of infinity or NaN."""
    is_nan = cursor.accept(b"nan")
    with k.when(is_nan), k.when(cursor.accept(b"(")):
        with k.forever():
            byte = cursor.peek()
            k.leave_if(~(is_between(byte | 0x20, *b"az") | is_between(byte, *b"09") | byte.eq(ord("_"))))
            cursor.advance()
        cursor.need(cursor.accept(b")"))
    with k.otherwise():
        cursor.need(cursor.accept(b"inf"))
        cursor.accept(b"inity")
    cursor.need(cursor.is_done)
    return format.infinity | k.convert(is_nan, U64) << (format.mantissa_bits - 1)


def _exponent(cursor: _Cursor, marker: k.Number) -> k.Number:
    """Reads all that follows the digits."""
    value = k.Variable(0)
    with k.when(~cursor.is_done):
        cursor.need((cursor.peek() | 0x20).eq(marker))
        cursor.advance()
        is_negative = cursor.sign()
        cursor.need(~cursor.is_done)
        for at in k.loop(cursor.at.value, cursor.stop):
            cursor.need(is_between(cursor.data[at], *b"09"))
            value.value = k.minimum(10 * value.value + k.convert(cursor.data[at] - ord("0"), I64), MAX_EXPONENT)
        value.value = k.select(is_negative, -value.value, value.value)
    return value.value


def _take_long_fraction(cursor: _Cursor, digits: k.NumberVariable) -> k.Number:
    """Adds the digits after the cursor eight at a time, while there is room. Stops at the last, and counts them."""
    start, ones = cursor.at.value, 0x0101010101010101
    with k.forever():
        k.leave_if((cursor.at.value + 9 > cursor.stop) | (digits.value >= 10**11))
        word = (cursor.data + (cursor.at.value + 1)).cast(U64)[0] ^ ord("0") * ones
        k.leave_if(((word | word + 6 * ones) & 0xF0 * ones).ne(0))
        for width, mask in (1, 0x00FF00FF00FF00FF), (2, 0x0000FFFF0000FFFF), (4, 0xFFFFFFFF):
            word = (word * 10**width + (word >> 8 * width)) & mask
        digits.value = digits.value * 10**8 + word
        cursor.advance(8)
    return cursor.at.value - start


def _numeral_bits(cursor: _Cursor, format: _Format, is_double: k.Number) -> k.Number:
    is_hexadecimal = cursor.accept(b"0x")
    start, digits = cursor.at.value, k.Variable(_unsigned(0))
    scale, is_fraction, is_cut = (k.Variable(0) for _ in range(3))
    with k.forever():
        k.leave_if(cursor.is_done)
        byte = k.convert(cursor.data[cursor.at.value], U64)
        with k.when(is_between(byte, *b"09") & (digits.value < 10**18), likely=True):
            digits.value, scale.value = digits.value * 10 + (byte - ord("0")), scale.value - is_fraction.value
        with k.otherwise():
            with k.when(byte.eq(ord(".")) & is_fraction.value.eq(0)):
                is_fraction.value = 1
                scale.value = scale.value - _take_long_fraction(cursor, digits)
            with k.otherwise():
                k.leave_if(~(is_between(byte, *b"09") | is_hexadecimal & is_between(byte | 0x20, *b"af")))
                scale.value, is_cut.value = scale.value + 1 - is_fraction.value, 1
        cursor.advance()
    text = Text(cursor.data + start, cursor.at.value - start)
    cursor.need(text.length > is_fraction.value)
    exponent, bits = (
        _exponent(cursor, k.select(is_hexadecimal, _unsigned(ord("p")), ord("e"))),
        k.Variable(_unsigned(0)),
    )
    with k.when(digits.value.ne(0) | is_hexadecimal, likely=True):
        with k.when(~is_hexadecimal, likely=True):
            bits.value = _estimate(digits.value, exponent + scale.value, is_cut.value.ne(0), format)
        with k.when(bits.value.eq(0), likely=False):
            bits.value = _round_exactly(text, exponent, is_hexadecimal, is_double)
    return bits.value


def float_bits(text: Text, is_double: k.Number, fail: Callable[[], object]) -> k.Number:
    """Gives the bits of an f32 or an f64, as a u64."""
    cursor, bits = _Cursor(text, fail), k.Variable(_unsigned(0))
    format = _Format(k.select(is_double, _unsigned(52), 23), k.select(is_double, _unsigned(1023), 127))
    is_negative = cursor.sign()
    with k.when(cursor.peek() > ord("9"), likely=False):
        bits.value = _named_bits(cursor, format)
    with k.otherwise():
        bits.value = _numeral_bits(cursor, format, is_double)
    return bits.value | k.convert(is_negative, U64) << k.select(is_double, _unsigned(63), 31)
