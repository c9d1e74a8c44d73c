"""Arithmetic that groups the entries of sparse tensors, on the host."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from tensorkiln.dtypes import FLOATS, NUMBERS, REALS, Array, DType
from tensorkiln.hlo import Value
from tensorkiln.hlo.sizes import natural
from tensorkiln.ops.host_arrays import elements
from tensorkiln.ops.operands import accumulator, normalize_axis
from tensorkiln.ops.preconditions import require, require_rank, require_shape
from tensorkiln.ops.registry import HostKernels
from tensorkiln.ops.shape_rules import (
    ResultShape,
    SparseShapes,
    Unknown,
    sparse_shapes,
)
from tensorkiln.ops.sparse.grouping import Groups, index_keys
from tensorkiln.ops.sparse.tensors import Sparse, sparse_arguments

host_op = HostKernels(__name__)


def _widened(values: Array) -> Array:
    return values.astype(accumulator(values.dtype), copy=False)


def _register_reduction(name: str, combine: np.ufunc, types: Collection[DType]) -> None:
    inputs, attrs = [*sparse_arguments("input_"), "reduction_axes: int32"], {"keep_dims": False}

    @host_op(name, inputs=inputs, outputs=sparse_arguments("output_"), attrs=attrs, T=types)
    def to_sparse(indices: Array, values: Array, shape: Array, axes: Array, *, keep_dims: bool) -> Sparse:
        Sparse.bounded(indices, values, shape)
        kept = ~np.isin(np.arange(shape.size), [normalize_axis(axis, shape.size) for axis in elements(axes)])
        groups = Groups.of(index_keys(indices[:, kept]))
        places, totals = (
            indices.take(groups.firsts, 0) * kept,
            groups.reduce(combine, _widened(values)).astype(values.dtype),
        )
        if keep_dims:
            return Sparse(places, totals, np.where(kept, shape, 1))
        return Sparse(places.compress(kept, axis=1), totals, shape[kept])


_register_reduction("SparseReduceSumSparse", np.add, NUMBERS)
_register_reduction("SparseReduceMaxSparse", np.maximum, REALS)


@host_op("SparseSoftmax", inputs=sparse_arguments("sp_"), outputs=["output: T"], T=FLOATS)
def sparse_softmax(indices: Array, values: Array, shape: Array) -> Array:
    logits = Sparse.checked(indices, _widened(values), shape).ordered()
    require(shape.size >= 2, f"the input has rank {shape.size}, but needs at least 2")
    rows = Groups.of(index_keys(logits.indices[:, :-1]))
    weights = np.exp(logits.values - rows.reduce(np.maximum, logits.values).repeat(rows.lengths))
    return (weights / rows.reduce(np.add, weights).repeat(rows.lengths)).astype(values.dtype)


def _values_at(places: Array, indices: Array, values: Array) -> Array:
    """Returns what the entries `indices` and `values` hold at each of `places`; zero where there is no entry."""
    require_rank("the indices", places, 2)
    require_shape("the indices", indices, [values.size, places.shape[1]])
    ids = Groups.of(index_keys(np.concatenate([places, indices]))).ids
    found = np.zeros(len(ids), values.dtype)
    found[ids[len(places) :]] = values.ravel()
    return found[ids[: len(places)]]


@host_op(
    "SparseAddGrad",
    inputs=["backprop_val_grad: T", "a_indices: int64", "b_indices: int64", "sum_indices: int64"],
    outputs=["a_val_grad: T", "b_val_grad: T"],
    T=NUMBERS,
)
def sparse_add_grad(grad: Array, a_indices: Array, b_indices: Array, sum_indices: Array) -> tuple[Array, Array]:
    return _values_at(a_indices, sum_indices, grad), _values_at(b_indices, sum_indices, grad)


@host_op(
    "SparseSliceGrad",
    inputs=["backprop_val_grad: T", "input_indices: int64", "input_start: int64", "output_indices: int64"],
    outputs=["val_grad: T"],
    T=NUMBERS,
)
def sparse_slice_grad(grad: Array, input_indices: Array, start: Array, output_indices: Array) -> Array:
    require_shape("input_start", start, input_indices.shape[1:])
    return _values_at(input_indices - start, output_indices, grad)


@host_op.shapes("SparseReduceSumSparse", "SparseReduceMaxSparse")
def reduced_shapes(indices: Value, values: Value, shape: Value, axes: Value, *, keep_dims: bool) -> SparseShapes:
    # An axis may be listed twice.
    is_plain = isinstance(axes.size, int) and axes.size <= 1
    return sparse_shapes(
        shape.size if keep_dims else natural(shape.size - axes.size) if is_plain else Unknown(1), values.size
    )


@host_op.shapes("SparseSoftmax")
def softmax_shape(indices: Value, values: Value, shape: Value) -> ResultShape:
    return values.shape


@host_op.shapes("SparseAddGrad")
def add_grad_shapes(grad: Value, a: Value, b: Value, total: Value) -> tuple[ResultShape, ResultShape]:
    return a.shape[:1], b.shape[:1]


@host_op.shapes("SparseSliceGrad")
def slice_grad_shape(grad: Value, indices: Value, *others: Value) -> ResultShape:
    return indices.shape[:1]
