"""The statements of the loop-level IR: typed SSA values, mutable locals and structured control flow."""

from __future__ import annotations

from collections.abc import Hashable
from contextvars import ContextVar
from dataclasses import field
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorkiln.dtypes import DType
from tensorkiln.support.records import dataclass

# The dtype of an address that is itself stored in memory. Loading one gives a Pointer to bytes.
ADDRESS: DType = np.dtype([("address", np.uint64)])


class Kind(NamedTuple):
    """The type of a value: a scalar, a vector of any number of lanes, or a pointer."""

    dtype: DType
    lanes: int = 1
    is_pointer: bool = False


def pointer_to(dtype: DType) -> Kind:
    return Kind(dtype, is_pointer=True)


class Op(Enum):
    PARAMETER = auto()
    CONSTANT = auto()  # detail: a number, or a tuple with one for each lane
    FUNCTION_ADDRESS = auto()  # detail: its name

    # Integers wrap, and are signed or not by their dtype. Dividing by zero or shifting too far is undefined.
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    REMAINDER = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    SHIFT_LEFT = auto()
    SHIFT_RIGHT = auto()
    NEGATE = auto()
    COMPARE = auto()  # detail: eq, ne, lt, le, gt or ge; only ne holds for NaN
    SELECT = auto()
    CONVERT = auto()  # a float out of an integer type's range gives some value of that type
    BITCAST = auto()
    FMA = auto()  # rounded once where the target can, else twice
    MULTIPLY_PAIRS = auto()  # only on x86, for a whole vector
    FROM_HALF = auto()  # only where `Target.widens_halves`
    ABS = auto()
    SQRT = auto()
    FLOOR = auto()
    CEIL = auto()
    ROUND = auto()
    POPCOUNT = auto()
    TRAILING_ZEROS = auto()

    SPLAT = auto()
    SHUFFLE = auto()  # detail: for each lane, a position in the two operands laid end to end
    EXTRACT = auto()  # detail: the lane
    FROM_LANES = auto()
    LANE_BITS = auto()

    STACK_ARRAY = auto()  # detail: its length
    OFFSET = auto()
    CAST = auto()
    LOAD = auto()  # (pointer, [mask])
    STORE = auto()  # (pointer, value, [mask])
    GATHER = auto()  # (pointer, indices, [mask])
    PREFETCH = auto()  # detail: the cache level
    COPY_BYTES = auto()  # (destination, source, count), which do not overlap
    ZERO_BYTES = auto()
    ATOMIC = auto()  # (pointer, [value]); detail: load, store, add or exchange; sequentially consistent

    LOCAL = auto()
    READ = auto()
    WRITE = auto()
    FOR = auto()  # (start, stop); detail: the step; its value is the counter
    IF = auto()
    FOREVER = auto()
    LEAVE_IF = auto()  # leaves the innermost FOR or FOREVER
    ESCAPABLE = auto()
    ESCAPE = auto()  # detail: the ESCAPABLE block to leave
    CALL = auto()  # detail: the function's name, or None if its address is the first operand
    RETURN = auto()

    SPIN_HINT = auto()
    KEEP_ORDER = auto()
    FLUSH_DENORMALS = auto()  # gives the mode that was in force
    RESTORE_FLOAT_MODE = auto()

    STATIC_BYTES = auto()  # detail: the bytes
    GLOBAL_WORDS = auto()  # detail: the name and the length
    FORMAT_TEXT = auto()  # the operands of C's snprintf
    CPUID = auto()  # (leaf); x86 only
    SAVED_REGISTERS = auto()  # x86 only

    # Only on a GPU.
    PLACE_IN_GRID = auto()  # detail: thread or group
    GROUP_ARRAY = auto()  # detail: its length
    BARRIER = auto()

    __hash__ = object.__hash__


# What `Op` says of each operation.
Detail: TypeAlias = Any
# The kind of a statement that gives no value.
VOID = Kind(np.dtype(np.void), 0)


class Statement:
    """One operation, and the value that it gives."""

    __slots__ = ("blocks", "detail", "kind", "op", "operands")

    def __init__(self, op: Op, kind: Kind, operands: tuple[Statement, ...] = (), detail: Detail = None) -> None:
        self.op, self.kind, self.operands, self.detail = op, kind, operands, detail
        self.blocks: tuple[Block, ...] = ()
        if op not in (Op.PARAMETER, Op.CONSTANT, Op.FUNCTION_ADDRESS):
            current_block.get().append(self)


class Block(list[Statement]):
    def __init__(self) -> None:
        self.results: dict[Hashable, object] = {}  # of the functions marked `once_per_block`


current_block: ContextVar[Block] = ContextVar("block")


@dataclass
class Function:
    name: str
    parameters: list[Detail]  # a Number or a Pointer each
    returns: Kind
    body: Block = field(default_factory=Block)
    is_cold: bool = False  # it had better be quick to compile than quick to run
