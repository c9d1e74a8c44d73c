"""Describes a machine to the compiler: its instruction set, registers, caches and floating-point mode."""

from __future__ import annotations

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from tensorkiln.support import cgroups, libc
from tensorkiln.support.records import dataclass


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str  # names the instruction set, which alone decides the bits of the results
    features: str  # in LLVM's spelling: "+avx2,-avx512f"
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    tuning: str = ""  # the CPU to choose and order instructions for, if that is not `cpu`

    def has(self, feature: str) -> bool:
        return f"+{feature}," in f"{self.features},"

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def widens_halves(self) -> bool:
        """Whether one instruction turns f16 into f32. F16C is a part of the level that has AVX2."""
        return not self.is_x86 or self.has("avx2")

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx2") else 16

    @property
    def vector_registers(self) -> int:
        return 16 if self.is_x86 and not self.has("avx512f") else 32


_X86 = "x86_64-unknown-linux-gnu"
SSE2 = Target(_X86, "x86-64", "+sse2")
SSE4 = Target(_X86, "x86-64-v2", "+sse4.2")
AVX2 = Target(_X86, "x86-64-v3", "+avx2,+fma")
AVX512 = Target(_X86, "x86-64-v4", "+avx2,+fma,+avx512f", 48 << 10, 1 << 20)
NEON = Target("aarch64-unknown-linux-gnu", "generic", "+neon", 64 << 10, 1 << 20)
# What each level of x86's psABI adds, by NumPy's names.
_X86_NEEDS = {
    SSE4: "SSE3 SSSE3 SSE41 SSE42 POPCNT CX16 LAHF",
    AVX2: "AVX AVX2 F16C FMA3 BMI BMI2 LZCNT MOVBE",
    AVX512: "AVX512F AVX512CD AVX512DQ AVX512BW AVX512VL",
}


@cache
def host() -> Target:
    """Gives this machine's best instruction set, tuned for its CPU and caches. It loads LLVM."""
    import llvmlite.binding as llvm

    best = instruction_sets()[0]
    caches = {"1": best.l1_bytes, "2": best.l2_bytes}  # by level; Arm's firmware need not give the sizes
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with suppress(OSError, ValueError):
            level, kind, size = ((folder / name).read_text().strip() for name in ("level", "type", "size"))
            if level in caches and kind != "Instruction":
                caches[level] = int(size.removesuffix("K")) << 10
    return replace(best, l1_bytes=caches["1"], l2_bytes=caches["2"], tuning=llvm.get_host_cpu_name())


@cache
def instruction_sets() -> list[Target]:
    """Lists the instruction sets that this machine runs, the best first. It does not load LLVM."""
    from numpy._core._multiarray_umath import __cpu_features__ as found

    if platform.machine() != "x86_64":
        return [NEON]
    usable = [SSE2]
    for level, needed in _X86_NEEDS.items():
        # An older NumPy does not look for the few that every real CPU of the level has.
        if not all(found.get(name, True) for name in needed.split()):
            break
        usable.insert(0, level)
    return usable


def usable_cpus() -> int:
    """Counts the CPUs that this process may use, by its affinity and its cgroup's quota."""
    count = len(os.sched_getaffinity(0))
    return min(count, cgroups.cpu_limit() or count)


# The bits that flush denormals: FTZ and DAZ in x86's MXCSR, FZ in AArch64's FPCR.
X86_FLUSH_BITS, ARM_FLUSH_BITS = 0x8040, 1 << 24
# Which 32-bit word of libc's fenv_t is that register.
_CONTROL_WORD, _FLUSH_BITS = (7, X86_FLUSH_BITS) if platform.machine() == "x86_64" else (0, ARM_FLUSH_BITS)
_FloatEnvironment = ctypes.c_uint32 * 8


def flushing_denormals() -> AbstractContextManager[None]:
    """Makes this thread's arithmetic, NumPy's included, treat denormals as zero, as TensorFlow's does."""
    return _denormal_mode(_FLUSH_BITS)


def keeping_denormals() -> AbstractContextManager[None]:
    """Gives this thread the arithmetic that Python expects, whatever mode its caller has set."""
    return _denormal_mode(0)


@contextmanager
def _denormal_mode(bits: int) -> Iterator[None]:
    saved = _FloatEnvironment()
    libc.process_holding_gil.fegetenv(saved)
    wanted = _FloatEnvironment.from_buffer_copy(saved)
    wanted[_CONTROL_WORD] = saved[_CONTROL_WORD] & ~_FLUSH_BITS | bits
    libc.process_holding_gil.fesetenv(wanted)
    try:
        yield
    finally:
        libc.process_holding_gil.fesetenv(saved)
