"""Calls from generated code into Linux's C library. The numbers are the same on x86-64 and AArch64."""

from __future__ import annotations

from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import I32, I64, U8

BYTES = k.pointer_to(U8)
MUTEX_BYTES = 48  # all zeros is an unlocked one

_PROT_READ_WRITE, _MAP_PRIVATE_ANONYMOUS, _MADV_HUGEPAGE = 0x3, 0x22, 14
_SC_PAGESIZE, _SC_NPROCESSORS_ONLN, _SC_PHYS_PAGES = 30, 84, 85
_BYTES_WORTH_HUGE_PAGES = 4 << 20
_AFFINITY_WORDS = 128


def c_int(value: int) -> k.Number:
    return k.constant(value, I32)


def literally(text: str) -> str:
    """Gives the template that formats to `text`."""
    return text.replace("%", "%%")


def open_to_read(path: k.Pointer) -> k.Pointer:
    return k.call("fopen", path, k.text("rbe"), returns=BYTES)


def read(file: k.Pointer, destination: k.Pointer, count: k.Operand) -> k.Number:
    return k.call("fread", destination, 1, count, file, returns=I64)


def map_zeros(size: k.Number) -> k.Pointer:
    """Maps whole pages of zeros, or gives null."""
    protection, kind = c_int(_PROT_READ_WRITE), c_int(_MAP_PRIVATE_ANONYMOUS)
    pages = k.call("mmap", k.null(), size, protection, kind, c_int(-1), 0, returns=BYTES)
    is_mapped = pages.as_integer().ne(-1)
    with k.when(is_mapped & (size >= _BYTES_WORTH_HUGE_PAGES)):
        k.call("madvise", pages, size, c_int(_MADV_HUGEPAGE))
    return k.select(is_mapped, pages, k.null())


def _sysconf(name: int) -> k.Number:
    return k.call("sysconf", c_int(name), returns=I64)


def physical_memory() -> k.Number:
    return _sysconf(_SC_PHYS_PAGES) * _sysconf(_SC_PAGESIZE)


def allowed_cpus() -> k.Number:
    """Counts the CPUs in the process's affinity mask."""
    mask, count = k.stack_array(I64, _AFFINITY_WORDS), k.Variable(0)
    with k.when(k.call("sched_getaffinity", c_int(0), 8 * _AFFINITY_WORDS, mask, returns=I32).eq(0)):
        for word in k.loop(_AFFINITY_WORDS):
            count.value = count.value + k.popcount(mask[word])
    with k.otherwise():
        count.value = _sysconf(_SC_NPROCESSORS_ONLN)
    return k.maximum(count.value, 1)
