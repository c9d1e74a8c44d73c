"""Static data, and what only a program that stands alone needs: text, and the CPU's own word."""

from __future__ import annotations

from tensorkiln.codegen.loops.ir import VOID, Kind, Op, Statement, pointer_to
from tensorkiln.codegen.loops.values import Number, Operand, Pointer, as_number, constant
from tensorkiln.dtypes import I64, U8, U32


def static_bytes(contents: bytes) -> Pointer:
    """Read-only memory, aligned to 8."""
    return Pointer(Op.STATIC_BYTES, pointer_to(U8), (), contents)


def text(string: str) -> Pointer:
    """A C string."""
    return static_bytes(string.replace("\0", r"\x00").encode(errors="backslashreplace") + b"\0")


def global_words(name: str, length: int) -> Pointer:
    """Memory that starts as zeros, and that a module's functions share by its name."""
    return Pointer(Op.GLOBAL_WORDS, pointer_to(I64), (), (name, length))


def format_text(buffer: Pointer, size: Operand, template: str, *values: Number | Pointer) -> None:
    """C's snprintf. The values are pointers, f64, or integers of at least 32 bits."""
    Statement(Op.FORMAT_TEXT, VOID, (buffer, as_number(size), text(template), *values))


def cpuid(leaf: int) -> Number:
    """x86's EAX, EBX, ECX and EDX for the first subleaf of `leaf`."""
    return Number(Op.CPUID, Kind(U32, 4), (constant(leaf, U32),))


def saved_registers() -> Number:
    """x86's XCR0, which has a bit for each set of registers that the system supports. It needs OSXSAVE."""
    return Number(Op.SAVED_REGISTERS, Kind(U32))
