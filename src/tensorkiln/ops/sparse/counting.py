"""Counts of each value in each row, where the input or the result is sparse or ragged."""

from __future__ import annotations

import numpy as np

from tensorkiln.dtypes import F32, F64, I32, I64, INDICES, NUMBERS, Array
from tensorkiln.ops.context import HostContext
from tensorkiln.ops.host_arrays import count, require_below, require_splits, row_ids
from tensorkiln.ops.preconditions import require, require_rank, require_shape
from tensorkiln.ops.registry import HostKernels, Signature
from tensorkiln.ops.sparse.tensors import Sparse
from tensorkiln.support import memory

host_op = HostKernels(__name__)

_WEIGHTS = "weights: output_type"
_COUNT = Signature(
    outputs=["output_indices: int64", "output_values: output_type", "output_dense_shape: int64"],
    attrs={"minlength": -1, "maxlength": -1},
    T=INDICES,
    output_type={I32, I64, F32, F64},
)


def _count(rows: Array, batch: tuple[int, ...], values: Array, weights: Array, context: HostContext) -> Sparse:
    """Counts the values of each row. `batch` holds the number of rows, or nothing if the result is a vector."""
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


@host_op("DenseCountSparseOutput", _COUNT, inputs=["values: T", _WEIGHTS])
def count_dense(values: Array, weights: Array, *, context: HostContext) -> Sparse:
    require_rank("values", values, 1, 2)
    rows = np.indices(values.shape)[0] if values.ndim == 2 and values.size else np.zeros_like(values)
    return _count(rows, values.shape[:-1], values, weights, context)


@host_op("SparseCountSparseOutput", _COUNT, inputs=["indices: int64", "values: T", "dense_shape: int64", _WEIGHTS])
def count_sparse(indices: Array, values: Array, shape: Array, weights: Array, *, context: HostContext) -> Sparse:
    Sparse.bounded(indices, values, shape)
    require(shape.size, "the sparse tensor must not be a scalar")
    if shape.size == 1:
        return _count(np.zeros_like(values), (), values, weights, context)
    return _count(indices[:, 0], (shape[0],), values, weights, context)


@host_op("RaggedCountSparseOutput", _COUNT, inputs=["splits: int64", "values: T", _WEIGHTS])
def count_ragged(splits: Array, values: Array, weights: Array, *, context: HostContext) -> Sparse:
    require_rank("values", values, 1)
    require_splits("splits", splits, len(values))
    return _count(row_ids(np.diff(splits)), (len(splits) - 1,), values, weights, context)


_BINCOUNT = Signature(outputs=["output: T"], attrs={"binary_output": False}, T=NUMBERS, Tidx=INDICES)


def _count_by_row(rows: Array, height: int, values: Array, size: Array, weights: Array, binary: bool) -> Array:
    require((values >= 0).all(), "values must not be negative")
    if weights.size:
        require_shape("weights", weights, values.shape)
    counts = memory.zeros((height, count("size", size)), weights.dtype)
    kept = values.ravel() < size
    places = rows[kept], values.ravel()[kept]
    if binary:
        counts[places] = 1
    else:
        np.add.at(counts, places, weights.ravel()[kept] if weights.size else counts.dtype.type(1))
    return counts


@host_op("RaggedBincount", _BINCOUNT, inputs=["splits: int64", "values: Tidx", "size: Tidx", "weights: T"])
def ragged_bincount(splits: Array, values: Array, size: Array, weights: Array, *, binary_output: bool) -> Array:
    require_splits("splits", splits, values.size)
    return _count_by_row(row_ids(np.diff(splits)), len(splits) - 1, values, size, weights, binary_output)


@host_op(
    "SparseBincount",
    _BINCOUNT,
    inputs=["indices: int64", "values: Tidx", "dense_shape: int64", "size: Tidx", "weights: T"],
)
def sparse_bincount(
    indices: Array, values: Array, dense_shape: Array, size: Array, weights: Array, *, binary_output: bool
) -> Array:
    require(dense_shape.shape in ((1,), (2,)), "the sparse tensor must have rank 1 or 2")
    require_shape("indices", indices, [values.size, dense_shape.size])
    require_below("indices", indices, dense_shape)
    if dense_shape.size == 1:
        return _count_by_row(np.zeros(values.size, I64), 1, values, size, weights, binary_output)[0]
    return _count_by_row(indices[:, 0], dense_shape[0], values, size, weights, binary_output)
