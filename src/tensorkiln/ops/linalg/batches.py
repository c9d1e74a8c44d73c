"""Checks the operands of an op on matrices, and flattens their batch axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import F32, F64
from tensorkiln.hlo import Value
from tensorkiln.hlo.linalg.stacks import COLUMNS, ROWS
from tensorkiln.ops.operands import widen
from tensorkiln.ops.preconditions import require, require_min_rank

TYPES = dtypes.COMPLEX | {F32, F64}


def on_stacks(function: Callable[..., Value | Sequence[Value]], *operands: Value) -> list[Value]:
    """Runs `function` with the operands' common batch axes flattened into one, and f16 widened."""
    for x in operands:
        require_min_rank("each input", x, 2)
    batch, shapes = operands[0].shape[:-2], [list(x.shape) for x in operands]
    require(all(x.shape[:-2] == batch for x in operands), f"the inputs must have one batch shape, but are {shapes}")
    returned = function(*(hlo.reshape(widen(x), (math.prod(batch), *x.shape[-2:])) for x in operands))
    results = [returned] if isinstance(returned, Value) else returned
    restored = [hlo.reshape(x, batch + x.shape[1:]) for x in results]
    return [x if x.dtype in dtypes.INTEGERS else hlo.convert(x, operands[0].dtype) for x in restored]


def require_square(a: Value) -> None:
    require(a.shape[ROWS] == a.shape[COLUMNS], f"the matrix must be square, but is {a.shape[1]} by {a.shape[2]}")


def require_same_rows(a: Value, rhs: Value) -> None:
    require(a.shape[ROWS] == rhs.shape[ROWS], f"the matrix has {a.shape[ROWS]} rows, but rhs has {rhs.shape[ROWS]}")
