"""Counts of each value in each row, where the input or the result is sparse or ragged."""

from __future__ import annotations

import numpy as np

from tensorkiln import hlo
from tensorkiln.dtypes import F32, F64, I32, I64, INDICES, NUMBERS, Array
from tensorkiln.hlo import Dim, Value
from tensorkiln.hlo.sizes import minimum
from tensorkiln.ops.context import HostContext, LoweringContext
from tensorkiln.ops.element_checks import check_each
from tensorkiln.ops.host_arrays import require_splits, row_ids
from tensorkiln.ops.operands import is_zero, unless_empty
from tensorkiln.ops.preconditions import require, require_rank, require_shape
from tensorkiln.ops.registry import HostKernels, Lowerings, Signature
from tensorkiln.ops.shape_rules import (
    SparseShapes,
    sparse_shapes,
)
from tensorkiln.ops.sparse.entries import Entries, all_of
from tensorkiln.ops.sparse.grouping import Groups, row_keys
from tensorkiln.ops.sparse.rows import LIKELY_WIDTH, Partition, size_from
from tensorkiln.ops.sparse.tensors import Sparse

op = Lowerings(__name__, cpu_only=True)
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
    rows, values = rows[kept], values[kept]
    groups = Groups.of(row_keys(rows, values))
    places = np.stack([x[groups.firsts] for x in (rows, values)], axis=1, dtype=I64)
    totals = groups.reduce(np.add, weights[kept])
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


def _count_by_row(
    context: LoweringContext, rows: Value, height: Dim, values: Value, size: Value, weights: Value, binary: bool
) -> Value:
    flat, count, given = hlo.reshape(hlo.convert(values, I64), [values.size]), values.size, weights.size
    check_each(flat >= 0, lambda i: ("values[", i, "] is ", hlo.gather(flat, [i]), ", but must not be negative"))
    same = [hlo.equal(hlo.constant(n, I64), m) for n, m in zip(weights.shape, values.shape)]
    fits = is_zero(given) | all_of([hlo.constant(weights.rank == values.rank), *same])
    hlo.check(fits, f"weights must be empty or have shape {list(values.shape)}, but have shape {list(weights.shape)}")
    zeros = hlo.zeros([height, size_from(context, "size", size, LIKELY_WIDTH)], weights.dtype)
    if binary:
        return hlo.scatter(zeros, [rows, flat], hlo.full([count], 1, weights.dtype))
    amounts = unless_empty(given, hlo.gather(hlo.reshape(weights, [given]), [hlo.iota(I64, [count])]), 1)
    return hlo.scatter(zeros, [rows, flat], amounts, hlo.add)


@op("RaggedBincount", _BINCOUNT, inputs=["splits: int64", "values: Tidx", "size: Tidx", "weights: T"])
def ragged_bincount(
    splits: Value, values: Value, size: Value, weights: Value, *, binary_output: bool, context: LoweringContext
) -> Value:
    rows = Partition.checked("splits", splits)
    rows.check_total("splits", values.size)
    return _count_by_row(context, rows.places(values.size)[0], rows.height, values, size, weights, binary_output)


@op(
    "SparseBincount",
    _BINCOUNT,
    inputs=["indices: int64", "values: Tidx", "dense_shape: int64", "size: Tidx", "weights: T"],
    host_memory=["dense_shape"],
)
def sparse_bincount(
    indices: Value,
    values: Value,
    shape: Value,
    size: Value,
    weights: Value,
    *,
    binary_output: bool,
    context: LoweringContext,
) -> Value:
    entries = Entries.bounded(indices, hlo.reshape(values, [values.size]), shape)
    require(len(entries.sizes) in (1, 2), "the sparse tensor must have rank 1 or 2")
    if len(entries.sizes) == 1:
        counts = _count_by_row(context, hlo.zeros([values.size], I64), 1, values, size, weights, binary_output)
        return hlo.reshape(counts, counts.shape[1:])
    height = entries.size(context, 0, entries.count)
    return _count_by_row(context, entries.columns[0], height, values, size, weights, binary_output)


@host_op.shapes("DenseCountSparseOutput")
def dense_count_shapes(values: Value, weights: Value) -> SparseShapes:
    return sparse_shapes(values.rank, values.size)


@host_op.shapes("SparseCountSparseOutput")
def sparse_count_shapes(indices: Value, values: Value, shape: Value, weights: Value) -> SparseShapes:
    return sparse_shapes(minimum(shape.size, 2), values.size)


@host_op.shapes("RaggedCountSparseOutput")
def ragged_count_shapes(splits: Value, values: Value, weights: Value) -> SparseShapes:
    return sparse_shapes(2, values.size)
