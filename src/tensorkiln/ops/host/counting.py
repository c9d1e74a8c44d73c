"""Counts of each value in each row, as a sparse tensor."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorkiln.dtypes import F32, F64, I32, I64, INDICES, Array
from tensorkiln.ops.context import HostContext
from tensorkiln.ops.host.arrays import require_splits, row_ids
from tensorkiln.ops.host.sparse import Sparse
from tensorkiln.ops.preconditions import require, require_rank, require_shape
from tensorkiln.ops.registry import host_op

_WEIGHTS = "weights: output_type"
_COUNT: dict[str, Any] = {
    "outputs": ["output_indices: int64", "output_values: output_type", "output_dense_shape: int64"],
    "attrs": {"minlength": -1, "maxlength": -1},
    "T": INDICES,
    "output_type": {I32, I64, F32, F64},
}


def _count(rows: Array, batch: tuple[int, ...], values: Array, weights: Array, context: HostContext) -> Sparse:
    """`batch` holds the number of rows, or nothing if the result is a vector."""
    attrs = context.node.attrs
    require((values >= 0).all(), "values must not be negative")
    if weights.size:
        require_shape("weights", weights, values.shape)
    else:
        weights = np.ones(values.shape, weights.dtype)
    width = attrs["maxlength"]
    if width < 0:
        width = max(int(values.max(initial=0)) + 1, attrs["minlength"])
    kept = values < width
    places, slots = np.unique(np.stack([rows[kept], values[kept]], axis=1).astype(I64), axis=0, return_inverse=True)
    totals = np.zeros(len(places), weights.dtype)
    np.add.at(totals, slots.ravel(), weights[kept])
    if attrs.get("binary_output"):
        totals[:] = 1
    return Sparse(places if batch else places[:, 1:].copy(), totals, np.array([*batch, width], I64))


@host_op("DenseCountSparseOutput", inputs=["values: T", _WEIGHTS], **_COUNT)
def count_dense(values: Array, weights: Array, *, context: HostContext) -> Sparse:
    require_rank("values", values, 1, 2)
    rows = np.indices(values.shape)[0] if values.ndim == 2 else np.zeros_like(values)
    return _count(rows, values.shape[:-1], values, weights, context)


@host_op("SparseCountSparseOutput", inputs=["indices: int64", "values: T", "dense_shape: int64", _WEIGHTS], **_COUNT)
def count_sparse(indices: Array, values: Array, shape: Array, weights: Array, *, context: HostContext) -> Sparse:
    Sparse.bounded(indices, values, shape)
    require(shape.size, "the sparse tensor must not be a scalar")
    if shape.size == 1:
        return _count(np.zeros_like(values), (), values, weights, context)
    return _count(indices[:, 0], (shape[0],), values, weights, context)


@host_op("RaggedCountSparseOutput", inputs=["splits: int64", "values: T", _WEIGHTS], **_COUNT)
def count_ragged(splits: Array, values: Array, weights: Array, *, context: HostContext) -> Sparse:
    require_rank("values", values, 1)
    require_splits("splits", splits, len(values))
    return _count(row_ids(np.diff(splits)), (len(splits) - 1,), values, weights, context)
