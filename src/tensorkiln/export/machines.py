"""The machines that an object can be made for, and the code that tells whether it is on one.

An x86 object uses exactly one level of the psABI, so that what it needs is known and can be checked. The name of a
CPU chooses that level and the tuning. An AArch64 object uses only what every such CPU has.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace

from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import U32
from tensorkiln.errors import InvalidArgumentError, UnimplementedError, nearest
from tensorkiln.support import target
from tensorkiln.support.target import AVX2, AVX512, NEON, SSE2, Target

_EAX, _EBX, _ECX = range(3)
_EXTENDED = 0x8000_0000
# What each level adds, under the leaf and the register where CPUID has a bit for it.
_ADDED: dict[str, dict[tuple[int, int], dict[str, int]]] = {
    "x86-64": {},
    "x86-64-v2": {
        (1, _ECX): {"sse3": 0, "ssse3": 9, "cx16": 13, "sse4.1": 19, "sse4.2": 20, "popcnt": 23},
        (_EXTENDED + 1, _ECX): {"sahf": 0},
    },
    "x86-64-v3": {
        (7, _EBX): {"avx2": 5, "bmi": 3, "bmi2": 8},
        (1, _ECX): {"fma": 12, "movbe": 22, "xsave": 26, "avx": 28, "f16c": 29},
        (_EXTENDED + 1, _ECX): {"lzcnt": 5},
    },
    "x86-64-v4": {(7, _EBX): {"avx512f": 16, "avx512dq": 17, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31}},
}
_OSXSAVE = 1 << 27
_XCR0_BITS = {32: 0x06, 64: 0xE6}  # by the bytes in a vector

_X86_CPUS = {
    "x86-64": "generic nocona core2 penryn atom bonnell k8 opteron amdfam10 barcelona btver1",
    "x86-64-v2": "nehalem corei7 westmere sandybridge ivybridge silvermont goldmont goldmont-plus tremont btver2 "
    "bdver1 bdver2 bdver3",
    "x86-64-v3": "haswell core-avx2 broadwell skylake alderlake raptorlake meteorlake arrowlake lunarlake gracemont "
    "sierraforest bdver4 znver1 znver2 znver3",
    "x86-64-v4": "skylake-avx512 cascadelake cooperlake cannonlake icelake-client icelake-server tigerlake rocketlake "
    "sapphirerapids emeraldrapids graniterapids znver4 znver5",
}
_ARM_CPUS = (
    "generic cortex-a35 cortex-a53 cortex-a55 cortex-a57 cortex-a72 cortex-a73 cortex-a75 cortex-a76 cortex-a77 "
    "cortex-a78 cortex-a510 cortex-a520 cortex-a710 cortex-a715 cortex-a720 cortex-x1 cortex-x2 cortex-x3 cortex-x4 "
    "neoverse-n1 neoverse-n2 neoverse-n3 neoverse-v1 neoverse-v2 neoverse-v3 a64fx ampere1 grace apple-m1 apple-m2 "
    "apple-m3 apple-m4"
)
_TRIPLE = re.compile(r"(?:(?P<x86>x86_64|amd64)|aarch64|arm64)(?:(?:-[a-z]+)?-linux(?:-gnu)?)?")


def _levels() -> dict[str, Target]:
    levels, features = {}, SSE2.features
    for (level, added), like in zip(_ADDED.items(), (SSE2, SSE2, AVX2, AVX512)):
        features += "".join(f",+{name}" for bits in added.values() for name in bits)
        levels[level] = replace(like, cpu=level, features=features)
    return levels


_LEVELS = _levels()
_X86 = _LEVELS | {cpu: replace(_LEVELS[level], tuning=cpu) for level in _LEVELS for cpu in _X86_CPUS[level].split()}
_ARM = {cpu: replace(NEON, tuning=cpu) for cpu in _ARM_CPUS.split()}


def choose(triple: str | None, cpu: str | None) -> Target:
    """Chooses the machine: this one by default, and any CPU of its kind if only a triple is given."""
    host = target.host()
    if not (match := _TRIPLE.fullmatch(host.triple if triple is None else triple)):
        hint = "give --target x86_64-linux-gnu or --target aarch64-linux-gnu"
        raise InvalidArgumentError(f"cannot make an object for the target {triple or host.triple!r}", hint=hint)
    is_x86 = bool(match["x86"])
    if is_x86 and not host.is_x86:  # llvmlite has only its own machine's assembler, and CPUID needs one.
        raise UnimplementedError("an object for x86-64 can be made only on such a machine")
    if cpu is None:
        cpu = "native" if triple is None else "generic"
    if cpu == "native" and is_x86 == host.is_x86:
        return replace(host, features=_LEVELS[host.cpu].features) if is_x86 else host
    known = _X86 if is_x86 else _ARM
    if cpu not in known:
        hint = "give --target too" if cpu in _X86 or cpu in _ARM else nearest(cpu, known)
        raise InvalidArgumentError(f"--cpu {cpu!r} is no known CPU for {known['generic'].triple}", hint=hint)
    return known[cpu]


def baseline(machine: Target) -> Target:
    """Gives the instruction set that every CPU of the machine's kind can run."""
    return SSE2 if machine.is_x86 else NEON


def emit_check(machine: Target, fail: Callable[[str], None]) -> None:
    """Emits code that goes to `fail` unless the CPU that runs it can run code for `machine`."""
    if not machine.is_x86:
        return
    advice = f"which the model needs: it was exported for {machine.cpu}; export it again with an older --cpu"
    for added in reversed(_ADDED.values()):
        for (leaf, register), bits in added.items():
            if needed := {name: bit for name, bit in bits.items() if machine.has(name)}:
                # A leaf past the last one gives the bits of another.
                present = k.select(k.cpuid(leaf & _EXTENDED)[_EAX] >= leaf, k.cpuid(leaf)[register], k.constant(0, U32))
                for name, bit in needed.items():
                    with k.when((present & 1 << bit).eq(0)):
                        fail(f"this CPU lacks the {name} instructions, {advice}")
    if wanted := _XCR0_BITS.get(machine.vector_bytes):
        unsupported = f"the operating system does not support this CPU's wide registers, {advice}"
        with k.when((k.cpuid(1)[_ECX] & _OSXSAVE).eq(0)):
            fail(unsupported)
        with k.when((k.saved_registers() & wanted).ne(wanted)):
            fail(unsupported)
