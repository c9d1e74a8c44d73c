"""Puts linked code into this process."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import struct
from functools import cache

from tensorkiln.errors import OpError, PermissionDeniedError, ResourceExhaustedError

# The code; the places in it that hold an address, each of an offset in the code or of a function of the process; and
# the offsets of its own functions. Plain data, for the disk cache.
Linked = tuple[bytes, dict[int, int | str], dict[str, int]]

_process = ctypes.CDLL(None, use_errno=True)


@cache
def _address_in_process(name: str) -> int | None:
    return ctypes.cast(_process[name], ctypes.c_void_p).value


def _not_executable(code: int) -> OpError:
    if code == errno.ENOMEM:
        return ResourceExhaustedError(f"cannot make memory executable: {os.strerror(code)}")
    return PermissionDeniedError(
        f"the system denies this process executable memory, which compiled code needs: {os.strerror(code)}",
        hint="allow it, as with systemd's MemoryDenyWriteExecute=no or SELinux's execmem, or use `tensorkiln export`",
    )


class Library:
    """The code is freed with this object. Its memory is never writable and executable at once."""

    def __init__(self, linked: Linked) -> None:
        code, addresses, self._functions = linked
        self._memory = mmap.mmap(-1, len(code), mmap.MAP_PRIVATE)
        self._memory.write(code)
        self._start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        for place, target in addresses.items():
            address = _address_in_process(target) if isinstance(target, str) else self._start + target
            struct.pack_into("Q", self._memory, place, address)
        # On AArch64 the kernel also brings the instruction cache up to date here.
        if _process.mprotect(ctypes.c_void_p(self._start), ctypes.c_size_t(len(code)), mmap.PROT_READ | mmap.PROT_EXEC):
            raise _not_executable(ctypes.get_errno())

    def address(self, name: str) -> int:
        return self._start + self._functions[name]
