"""Puts linked code into this process."""

from __future__ import annotations

import ctypes
import mmap
import struct

from tensorkiln.support import libc

# The code; the places in it that hold an address, each of an offset in the code or of a function of the process; and
# the offsets of its own functions. Plain data, for the disk cache.
Linked = tuple[bytes, dict[int, int | str], dict[str, int]]


class Library:
    """The code is freed with this object. Its memory is never writable and executable at once."""

    def __init__(self, linked: Linked) -> None:
        code, addresses, self._functions = linked
        self._memory = mmap.mmap(-1, len(code), mmap.MAP_PRIVATE)
        self._memory.write(code)
        self._start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        for place, target in addresses.items():
            address = libc.address_of(target) if isinstance(target, str) else self._start + target
            struct.pack_into("Q", self._memory, place, address)
        libc.make_executable(self._start, len(code))

    def address(self, name: str) -> int:
        return self._start + self._functions[name]
