"""Converts Arrow's columns to and from NumPy's arrays."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from ray.data.extensions import ArrowTensorArray, ArrowVariableShapedTensorArray

from tensorkiln import dtypes
from tensorkiln.dtypes import Array
from tensorkiln.errors import InvalidArgumentError

# One array whose first axis is the rows, or an array for each row if their shapes differ.
Rows = Array | list[Array]

_LISTS = pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray


def read_column(table: pa.Table, name: str) -> Rows:
    try:
        return _joined([_read(chunk) for chunk in table[name].chunks if len(chunk)])
    except ValueError as error:
        raise InvalidArgumentError(f"cannot make a tensor of the column {name!r}: {error}") from None


def _read(array: pa.Array) -> Rows:
    if array.null_count:
        raise ValueError("it has missing values")
    if isinstance(array, _LISTS):
        items, lengths = _read(array.flatten()), pc.list_value_length(array).to_numpy()
        if isinstance(items, np.ndarray) and np.all(lengths == lengths[:1]):
            return items.reshape(len(array), lengths.max(initial=0), *items.shape[1:])
        return [np.asarray(items[end - length : end]) for end, length in zip(lengths.cumsum(), lengths)]
    if isinstance(array, pa.FixedShapeTensorArray):
        return array.to_numpy_ndarray()
    values = array.to_numpy(zero_copy_only=False)
    is_ragged = values.dtype == object and len(values) and isinstance(values[0], np.ndarray | list)
    return list(map(np.asarray, values)) if is_ragged else values


def _joined(parts: Sequence[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    if all(isinstance(part, np.ndarray) for part in parts) and len({np.shape(part)[1:] for part in parts}) == 1:
        return np.concatenate(parts)
    return [row for part in parts for row in part]


def write_column(parts: Sequence[Array], positions: Array) -> pa.Array:
    """Makes the column whose row i is row `positions[i]` of all the parts together."""
    first = parts[0]
    joined = _joined([part.astype(dtypes.F32) if part.dtype == dtypes.BF16 else part for part in parts])
    rows = [joined[position] for position in positions] if isinstance(joined, list) else joined[positions]
    if first.dtype == dtypes.STRING:
        # Ray's tensors hold only text of a fixed width, so these become lists of bytes.
        kind = pa.binary()
        for _ in first.shape[1:]:
            kind = pa.list_(kind)
        return pa.array([row.tolist() for row in rows] if first.ndim > 1 else rows, kind)
    if isinstance(rows, list):
        return ArrowVariableShapedTensorArray.from_numpy(rows)
    return pa.array(rows) if rows.ndim == 1 else ArrowTensorArray.from_numpy(rows)
