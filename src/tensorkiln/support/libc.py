"""Calls the C library that this process is linked with."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from tensorkiln.errors import PermissionDeniedError, ResourceExhaustedError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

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


@contextmanager
def large_blocks_mapped() -> Iterator[None]:
    """Makes glibc map each large block by itself for a while, so that freeing it later returns it to the system.

    Otherwise blocks of up to 32 MiB may lie at the top of a thread's heap, which `trim_heap` does not shrink.
    It changes the whole process for good: afterwards the thresholds are the highest that glibc would reach by itself.
    """
    configure = getattr(process, "mallopt", lambda parameter, value: None)
    configure(_M_MMAP_THRESHOLD, 128 << 10)
    try:
        yield
    finally:
        configure(_M_MMAP_THRESHOLD, 32 << 20)
        configure(_M_TRIM_THRESHOLD, 64 << 20)


def trim_heap() -> None:
    """Returns the freed blocks that glibc keeps to the system. With another C library it does nothing."""
    if trim := getattr(process, "malloc_trim", None):
        trim(0)
