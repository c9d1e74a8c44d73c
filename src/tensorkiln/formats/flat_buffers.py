"""Reads the root table of a FlatBuffer, and checks every offset."""

from __future__ import annotations

import struct

from tensorkiln.errors import InvalidArgumentError


class RootTable:
    """Fields are named by their positions in the schema. One that was left out is zero or empty."""

    def __init__(self, data: bytes, name: str) -> None:
        self._data, self._name = data, name
        self._start = self._number("I", 0)
        self._layout = self._start - self._number("i", self._start)

    def _require_inside(self, start: int, size: int) -> None:
        if not 0 <= start <= len(self._data) - size:
            raise InvalidArgumentError(f"{self._name} is damaged: it points outside its {len(self._data):,} bytes")

    def _number(self, code: str, at: int) -> int:
        self._require_inside(at, struct.calcsize(code))
        return int(struct.unpack_from(f"<{code}", self._data, at)[0])

    def _place(self, field: int) -> int | None:
        entry = 4 + 2 * field
        offset = self._number("H", self._layout + entry) if entry < self._number("H", self._layout) else 0
        return self._start + offset if offset else None

    def _pointed_to(self, place: int, item_bytes: int) -> tuple[int, int]:
        start = place + self._number("I", place) + 4
        size = self._number("I", start - 4)
        self._require_inside(start, size * item_bytes)
        return start, size

    def _bytes(self, start: int, size: int) -> bytes:
        return self._data[start : start + size]

    def scalar(self, field: int, code: str) -> int:
        """Takes a code of the `struct` module."""
        return 0 if (place := self._place(field)) is None else self._number(code, place)

    def vector(self, field: int, item_bytes: int) -> tuple[int, int]:
        """Gives the offset of the first item, and the number of items."""
        return (0, 0) if (place := self._place(field)) is None else self._pointed_to(place, item_bytes)

    def string(self, field: int) -> bytes:
        return self._bytes(*self.vector(field, 1))

    def strings(self, field: int) -> list[bytes]:
        start, size = self.vector(field, 4)
        parts = [self._pointed_to(place, 1) for place in range(start, start + 4 * size, 4)]
        self._require_inside(0, sum(size for _, size in set(parts)))  # Overlapping ones could take any memory.
        distinct = {part: self._bytes(*part) for part in set(parts)}
        return [distinct[part] for part in parts]
