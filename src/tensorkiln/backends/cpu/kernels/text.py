"""Reads and makes strings in kernels. No kernel may read past a string's last byte."""

from __future__ import annotations

from typing import NamedTuple

from tensorkiln.backends.cpu.kernels import services
from tensorkiln.backends.cpu.runtime.string_heap import BYTES_OFFSET, LENGTH_OFFSET
from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import I32, I64, U64

_HEADER_BYTES = BYTES_OFFSET - LENGTH_OFFSET
_MAX_SPARE_BYTES = 32 << 10
_MAX_LENGTH = 1 << 60


class Text(NamedTuple):
    """Some bytes, such as a string or a part of one."""

    data: k.Pointer
    length: k.Number

    def part(self, start: k.Operand, stop: k.Operand | None = None) -> Text:
        return Text(self.data + start, k.as_number(self.length if stop is None else stop) - start)


def read(strings: k.Pointer, index: k.Operand = 0) -> Text:
    """Reads an element of a tensor of strings."""
    string = strings.address(index)
    # Even an empty one gets a mapped address: libc's masked loads are very slow on any other.
    header = k.select(string.is_null(), k.static_bytes(bytes(_HEADER_BYTES + 1)), string + LENGTH_OFFSET)
    return Text(header + _HEADER_BYTES, header.cast(I64)[0])


def literal(contents: bytes) -> Text:
    return Text(k.static_bytes(contents), k.constant(len(contents)))


def compare(a: Text, b: Text) -> k.Number:
    """Gives an s64 that is negative, zero or positive."""
    order = k.convert(k.call("memcmp", a.data, b.data, k.minimum(a.length, b.length), returns=I32), I64)
    return k.select(order.eq(0), a.length - b.length, order)


class Heap:
    """Makes new strings. Make it outside a kernel's loops: it takes memory from the call's heap in growing pieces."""

    def __init__(self) -> None:
        self._next, self._left, self._spare = k.Variable(k.null()), k.Variable(0), k.Variable(0)

    def reserve(self, most: k.Number) -> k.Pointer:
        """Gives room for up to `most` bytes, which `finish` then makes a string."""
        needed = (k.minimum(most, _MAX_LENGTH) + _HEADER_BYTES + 3) & -2
        with k.when(needed > self._left.value, likely=False):
            size = needed + self._spare.value
            self._next.value, self._left.value = services.allocate(size) + 1, size
            self._spare.value = k.minimum(2 * size, _MAX_SPARE_BYTES)
        return self._next.value + _HEADER_BYTES

    def finish(self, length: k.Number) -> k.Number:
        """Gives the handle of the first `length` bytes in the room that was last reserved."""
        record, used = self._next.value, (length + _HEADER_BYTES + 1) & -2
        record.cast(I64)[0] = length
        self._next.value, self._left.value = record + used, self._left.value - used
        return k.convert(record.as_integer() - LENGTH_OFFSET, U64)

    def join(self, *pieces: Text) -> k.Number:
        """Gives the handle of a new string."""
        length = k.as_number(sum(piece.length for piece in pieces))
        at = self.reserve(length)
        for piece in pieces:
            k.copy_bytes(at, piece.data, piece.length)
            at += piece.length
        return self.finish(length)
