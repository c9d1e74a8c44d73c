"""Reads, classifies and writes the characters of UTF-8."""

from __future__ import annotations

from collections.abc import Iterator

from tensorkiln.backends.cpu.kernels.scanning import byte_at
from tensorkiln.backends.cpu.kernels.text import Text
from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import I64, U8, U16
from tensorkiln.hlo.code_points import BLOCK_BITS, CodePointTable, in_blocks

MAX_BYTES = 4


def is_continuation(byte: k.Number) -> k.Number:
    return (byte & 0xC0).eq(0x80)


def read(string: Text, at: k.Number) -> tuple[k.Number, k.Number]:
    """Gives the code point that starts at a byte of the string, and its number of bytes.

    For malformed bytes it gives -1, and takes as many as could start a character, but at least one.
    """
    lead = byte_at(string, at)
    point, size = k.Variable(lead), k.Variable(1)
    with k.when(lead >= 0x80):
        needed = 2 + k.convert(lead >= 0xE0, I64) + k.convert(lead >= 0xF0, I64)
        # The second byte rules out overlong forms, surrogates, and what lies beyond the last code point.
        low = k.Variable(k.select(lead.eq(0xE0), 0xA0, k.select(lead.eq(0xF0), 0x90, 0x80)))
        high = k.Variable(k.select(lead.eq(0xED), 0x9F, k.select(lead.eq(0xF4), 0x8F, 0xBF)))
        available = k.select((lead >= 0xC2) & (lead <= 0xF4), k.minimum(needed, string.length - at), 1)
        point.value = lead & (0x7F >> needed)
        for taken in k.loop(1, available):
            byte = byte_at(string, at + taken)
            k.leave_if((byte < low.value) | (byte > high.value))
            point.value, size.value, low.value, high.value = point.value << 6 | byte & 0x3F, taken + 1, 0x80, 0xBF
        point.value = k.select(size.value.eq(needed), point.value, -1)
    return point.value, size.value


def characters(string: Text) -> Iterator[tuple[k.Number, k.Number, k.Number]]:
    """Loops over where each character starts and stops, and its code point as `read` gives it."""
    at = k.Variable(0)
    with k.forever():
        k.leave_if((start := at.value) >= string.length)
        point, size = read(string, start)
        at.value = stop = start + size
        yield start, stop, point


def start_of_last(string: Text) -> k.Number:
    """Finds the last character, as `read` would from the start, of a string that is not empty."""
    start = k.Variable(string.length - 1)
    with k.when(is_continuation(string.data[start.value])):
        for back in k.loop(2, k.minimum(string.length, MAX_BYTES) + 1):
            start.value = k.select(read(string, string.length - back)[1].eq(back), string.length - back, start.value)
    return start.value


def look_up(table: CodePointTable, point: k.Number) -> k.Number:
    """Gives a code point's value, or 0 for -1."""
    numbers, values = (k.static_bytes(x.tobytes()) for x in in_blocks(table))
    inside = k.maximum(point, 0)
    block = k.convert(numbers.cast(U16)[inside >> BLOCK_BITS], I64)
    return k.select(point < 0, 0, k.convert(values[block << BLOCK_BITS | inside & (1 << BLOCK_BITS) - 1], I64))


def write(out: k.Pointer, point: k.Number) -> k.Pointer:
    """Writes a code point, and gives the address after it."""
    size = k.Variable(1)
    with k.when(point < 0x80):
        out[0] = k.convert(point, U8)
    with k.otherwise():
        last = 1 + k.convert(point >= 0x800, I64) + k.convert(point >= 0x10000, I64)
        out[0] = k.convert(0xFF80 >> last | point >> 6 * last, U8)
        for i in k.loop(last):
            out[last - i] = k.convert(point >> 6 * i & 0x3F | 0x80, U8)
        size.value = last + 1
    return out + size.value
