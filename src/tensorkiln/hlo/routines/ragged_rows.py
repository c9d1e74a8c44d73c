"""What the routines share that take or give rows of uneven length."""

from __future__ import annotations

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import I64, Array
from tensorkiln.hlo.ir import Value, need
from tensorkiln.hlo.sizes import Dim, agree, in_order


def need_splits(splits: Value, rows: Dim | None = None) -> None:
    """Row splits say where each row starts, and where the last one stops."""
    valid = splits.dtype == I64 and splits.rank == 1 and in_order(1, splits.size)
    need(valid and (rows is None or agree(splits.size, rows + 1)), "{} cannot be the row splits", splits.type)


def bounded(splits: Array, total: int) -> list[int]:
    return list(map(int, splits.clip(0, total)))


def fitted(values: Array, count: Dim) -> Array:
    """Cuts or pads a vector, in case `count` is not the number that was counted."""
    missing = int(count) - len(values)
    return np.concatenate([values, dtypes.zeros((missing,), values.dtype)]) if missing > 0 else values[: int(count)]
