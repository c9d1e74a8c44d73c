"""Calls the C library that this process is linked with."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import platform
from collections.abc import Callable
from functools import cache

from tensorkiln.errors import PermissionDeniedError, ResourceExhaustedError

# The process's own symbols. Python links libc and libm, under names that depend on the C library.
process = ctypes.CDLL(None, use_errno=True)
# The same, for functions that are too brief to release the GIL for.
process_holding_gil = ctypes.PyDLL(None)

# Frees what `malloc` gave to generated code or to LLVM.
free: Callable[[int | None], None] = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(("free", process))
calloc: Callable[[int, int], int | None] = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(
    ("calloc", process)
)
realloc: Callable[[int, int], int | None] = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("realloc", process)
)


@cache
def address_of(function: str) -> int | None:
    """Looks up a function of the process by its name."""
    return ctypes.cast(process[function], ctypes.c_void_p).value


@cache
def _libgcc() -> ctypes.CDLL:
    """Opens the compiler's support library, which NumPy has loaded."""
    return ctypes.CDLL("libgcc_s.so.1")


def make_executable(address: int, size: int) -> None:
    """Makes mapped pages executable and read-only."""
    if not process.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.PROT_READ | mmap.PROT_EXEC):
        if platform.machine() == "aarch64":
            # Linux updates the instruction cache only once for a page, which may be a large one that other code shares.
            _libgcc().__clear_cache(ctypes.c_void_p(address), ctypes.c_void_p(address + size))
        return
    code = ctypes.get_errno()
    if code == errno.ENOMEM:
        raise ResourceExhaustedError(f"cannot make memory executable: {os.strerror(code)}")
    raise PermissionDeniedError(
        f"the system denies this process executable memory, which compiled code needs: {os.strerror(code)}",
        hint="allow it, as with systemd's MemoryDenyWriteExecute=no or SELinux's execmem, or use `tensorkiln export`",
    )


def trim_heap() -> None:
    """Returns the freed blocks that glibc keeps to the system. With another C library it does nothing."""
    if trim := getattr(process, "malloc_trim", None):
        trim(0)
