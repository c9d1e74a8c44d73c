"""Reads protobuf's wire format in kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tensorkiln.backends.cpu.kernels.text import Text
from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import I64
from tensorkiln.hlo.routines.examples import MAX_COUNT, MAX_VARINT_BYTES, WireType


class Wire:
    """A cursor that never leaves `data[at:stop]`. On malformed bytes it calls `fail`, which must jump away.

    Unless it is strict, a message that claims to be longer than its parent ends with that.
    """

    def __init__(
        self, data: k.Pointer, at: k.Operand, stop: k.Number, is_strict: bool, fail: Callable[[], object]
    ) -> None:
        self.data, self.stop, self.is_strict, self.fail = data, stop, is_strict, fail
        self._at = k.Variable(at)

    @property
    def at(self) -> k.Number:
        return self._at.value

    @property
    def left(self) -> k.Number:
        return self.stop - self.at

    def need(self, holds: k.Number) -> None:
        with k.when(~holds, likely=False):
            self.fail()

    @contextmanager
    def until_end(self) -> Iterator[None]:
        with k.forever():
            k.leave_if(self.at >= self.stop)
            yield

    def peek(self) -> k.Number:
        """Gives the next byte, or -1 at the end."""
        byte = k.Variable(-1)
        with k.when(self.at < self.stop, likely=True):
            byte.value = k.convert(self.data[self.at], I64)
        return byte.value

    def byte(self) -> k.Number:
        return k.convert(self.take(1).data[0], I64)

    def take(self, count: k.Operand) -> Text:
        self.need(self.left >= count)
        start, self._at.value = self.at, self.at + count
        return Text(self.data + start, k.as_number(count))

    def varint(self) -> k.Number:
        value = k.Variable(self.byte())
        with k.when(value.value >= 0x80, likely=False):
            value.value, shift = value.value & 0x7F, k.Variable(7)
            with k.forever():
                byte = self.byte()
                value.value, shift.value = value.value | (byte & 0x7F) << shift.value, shift.value + 7
                k.leave_if(byte < 0x80)
                self.need(shift.value < 7 * MAX_VARINT_BYTES)
        return value.value

    def varint32(self) -> k.Number:
        return self.varint() & 0xFFFFFFFF

    def part(self, length: k.Number, must_fit: bool = False) -> Wire:
        start = self.at
        self.take(length if must_fit or self.is_strict else k.minimum(length, self.left))
        return Wire(self.data, start, self.at, self.is_strict, self.fail)

    def message(self) -> Wire:
        return self.part(self.varint32())

    def skip_field(self) -> None:
        wire_type = self.varint() & 7
        is_delimited = wire_type.eq(WireType.DELIMITED)
        with k.when(is_delimited | wire_type.eq(WireType.VARINT)):
            length = self.varint32()
            self.part(k.select(is_delimited if self.is_strict else is_delimited & (length <= MAX_COUNT), length, 0))
        with k.otherwise():
            self.need(wire_type.eq(WireType.FIXED32) | wire_type.eq(WireType.FIXED64))
            self.take(k.select(wire_type.eq(WireType.FIXED32), 4, 8))
