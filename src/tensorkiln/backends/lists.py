"""How a list lies in memory, and the arithmetic that every backend's list operations do on it."""

from __future__ import annotations

from enum import IntEnum, auto

from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import I32, I64, U64
from tensorkiln.hlo.sizes import Dim, maximum

MAX_BYTES = 1 << 60  # more than any machine has, and far from wrapping


class ListHeader(IntEnum):
    """The 64-bit fields of a list. All zeros is an empty one."""

    DATA = 0  # on a GPU an offset in the heap; on the CPU an address from realloc, to be rounded up to `ALIGNMENT`
    LENGTH = auto()
    CAPACITY = auto()  # in bytes


HEADER_BYTES = 8 * len(ListHeader)


def read_index(operand: k.Pointer) -> k.Number:
    return k.convert(operand.cast(I32)[0], I64)


def read_length(operand: k.Pointer) -> k.Number:
    """Reads the length that an operation asks for. A negative one counts as 0."""
    return k.maximum(read_index(operand), 0)


def has_index(header: k.Pointer, index: k.Number) -> k.Number:
    return k.convert(index, U64) < k.convert(header[ListHeader.LENGTH], U64)


def bytes_needed(length: k.Number, element_bytes: Dim) -> k.Number:
    """Multiplies the two, or gives more than any memory holds where that would wrap."""
    return k.select(length > MAX_BYTES // maximum(element_bytes, 1), MAX_BYTES, length * element_bytes)
