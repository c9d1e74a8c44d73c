"""Reads the numbers, lists and sections of which MLIR's bytecode is made. Every length is checked before it is used."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from tensorkiln.stablehlo.module import damaged

Item = TypeVar("Item")


def entry(table: Sequence[Item], index: int) -> Item:
    if index >= len(table):
        raise damaged(f"it refers to entry {index} of a table of {len(table)}")
    return table[index]


class Cursor:
    """A position in one part of the file."""

    __slots__ = ("_at", "_content", "_end")

    def __init__(self, content: bytes, start: int, end: int) -> None:
        self._content, self._at, self._end = content, start, end

    @property
    def remaining(self) -> int:
        return self._end - self._at

    def copy(self) -> Cursor:
        return Cursor(self._content, self._at, self._end)

    def _advance(self, count: int) -> int:
        start = self._at
        if count > self._end - start:
            raise damaged(f"it needs {count} bytes at offset {start}, where {self.remaining} are left")
        self._at += count
        return start

    def byte(self) -> int:
        return self._content[self._advance(1)]

    def take(self, count: int) -> memoryview:
        return memoryview(self._content)[self._advance(count) : self._at]

    def part(self, count: int) -> Cursor:
        return Cursor(self._content, self._advance(count), self._at)

    def skip_text(self) -> None:
        """Passes a string that ends with a zero."""
        end = self._content.find(b"\0", self._at, self._end)
        self._advance((self._end if end < 0 else end) + 1 - self._at)

    def number(self) -> int:
        """Reads an integer whose first byte has a trailing zero bit for each further byte."""
        first = self.byte()
        if first & 1:
            return first >> 1
        if not first:
            return int.from_bytes(self.take(8), "little")
        length = (first & -first).bit_length()
        return (int.from_bytes(self.take(length - 1), "little") << 8 | first) >> length

    def signed(self) -> int:
        zigzag = self.number()
        return (zigzag >> 1) ^ -(zigzag & 1)

    def flagged(self) -> tuple[int, bool]:
        number = self.number()
        return number >> 1, bool(number & 1)

    def items(self, count: int | None = None) -> range:
        """Counts out a list, whose length comes next unless it is given. Each item takes at least a byte."""
        count = self.number() if count is None else count
        if count > self.remaining:
            raise damaged(f"it lists {count} items at offset {self._at}, where {self.remaining} bytes are left")
        return range(count)

    def section(self) -> tuple[int, Cursor]:
        """Reads a section's identifier, and passes its contents."""
        is_aligned, identifier = divmod(self.byte(), 0x80)
        length = self.number()
        if is_aligned:
            alignment = max(self.number(), 1)
            self._advance(-self._at % alignment)
        return identifier, self.part(length)
