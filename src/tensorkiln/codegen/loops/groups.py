"""What a GPU's kernel has: threads that come in groups, each with fast memory of its own."""

from __future__ import annotations

from tensorkiln.codegen.loops.ir import VOID, Kind, Op, Statement, pointer_to
from tensorkiln.codegen.loops.values import Number, Pointer
from tensorkiln.dtypes import U32, DType


def thread_number() -> Number:
    """Within its group."""
    return Number(Op.PLACE_IN_GRID, Kind(U32), (), "thread")


def group_number() -> Number:
    return Number(Op.PLACE_IN_GRID, Kind(U32), (), "group")


def group_array(dtype: DType, length: int) -> Pointer:
    """Uninitialised memory that the threads of one group share."""
    return Pointer(Op.GROUP_ARRAY, pointer_to(dtype), (), max(length, 1))


def barrier() -> None:
    """Waits for the group, whose writes to any memory are then visible to it. All its threads must come here."""
    Statement(Op.BARRIER, VOID)
