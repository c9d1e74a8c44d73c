"""Arithmetic that merges or groups the entries of sparse tensors, on the host."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from tensorkiln.dtypes import FLOATS, I64, NUMBERS, REALS, Array, DType
from tensorkiln.hlo import Value
from tensorkiln.hlo.sizes import natural
from tensorkiln.ops.host_arrays import elements, scalar
from tensorkiln.ops.operands import accumulator, normalize_axis
from tensorkiln.ops.preconditions import require, require_rank, require_shape
from tensorkiln.ops.registry import HostKernels
from tensorkiln.ops.shape_rules import (
    ResultShape,
    SparseShapes,
    Unknown,
    sparse_shapes,
)
from tensorkiln.ops.sparse.tensors import Sparse, sparse_arguments

host_op = HostKernels(__name__)


def _groups(indices: Array) -> tuple[Array, Array]:
    """Returns the distinct rows of `indices` in order, and which of them each row is."""
    distinct, ids = np.unique(indices, axis=0, return_inverse=True)
    return distinct, ids.ravel()


def _widened(values: Array) -> Array:
    return values.astype(accumulator(values.dtype), copy=False)


def _reduce_groups(combine: np.ufunc, values: Array, ids: Array) -> Array:
    """Reduces the values of each id that `_groups` has given."""
    order, wide = np.argsort(ids, kind="stable"), _widened(values)
    starts = np.flatnonzero(np.diff(ids[order], prepend=-1))
    return combine.reduceat(wide[order], starts, dtype=wide.dtype).astype(values.dtype)


def _aligned(a: Sparse, b: Sparse) -> tuple[Array, Array, Array]:
    """Merges two sparse tensors.

    Returns the places where either has an entry, the values of each there, and where both have one.
    """
    require(np.array_equal(a.shape, b.shape), f"the shapes {a.shape.tolist()} and {b.shape.tolist()} differ")
    # A merge, unlike a sort, keeps repeated and unordered entries as TensorFlow does.
    left, right = a.indices.tolist(), b.indices.tolist()
    from_a, from_b, i, j = [], [], 0, 0
    while i < len(left) and j < len(right):
        takes_a, takes_b = left[i] <= right[j], right[j] <= left[i]
        from_a.append(takes_a)
        from_b.append(takes_b)
        i, j = i + takes_a, j + takes_b
    rest = np.arange(len(left) - i + len(right) - j) < len(left) - i
    in_a, in_b = np.concatenate([np.array(from_a, bool), rest]), np.concatenate([np.array(from_b, bool), ~rest])
    indices, values = np.empty((len(in_a), a.shape.size), I64), np.zeros((2, len(in_a)), a.values.dtype)
    indices[in_a], indices[in_b], values[0, in_a], values[1, in_b] = a.indices, b.indices, a.values, b.values
    return indices, values, in_a & in_b


@host_op(
    "SparseAdd",
    inputs=[*sparse_arguments("a_"), *sparse_arguments("b_"), "thresh: Treal"],
    outputs=sparse_arguments("sum_"),
    T=NUMBERS,
)
def sparse_add(*inputs: Array) -> Sparse:
    a, b, threshold = Sparse.checked(*inputs[:3]), Sparse.checked(*inputs[3:6]), scalar("thresh", inputs[6])
    indices, (left, right), is_shared = _aligned(a, b)
    total = left + right
    return Sparse(indices, total, a.shape).take(~is_shared | (abs(total) >= threshold))


def _register_sparse_sparse(name: str, combine: np.ufunc) -> None:
    @host_op(
        name,
        inputs=[*sparse_arguments("a_"), *sparse_arguments("b_")],
        outputs=sparse_arguments("output_")[:2],
        T=REALS,
    )
    def elementwise(*inputs: Array) -> tuple[Array, Array]:
        indices, (left, right), _ = _aligned(Sparse.bounded(*inputs[:3]), Sparse.bounded(*inputs[3:]))
        return indices, combine(left, right)


_register_sparse_sparse("SparseSparseMaximum", np.maximum)
_register_sparse_sparse("SparseSparseMinimum", np.minimum)


def _register_reduction(name: str, combine: np.ufunc, types: Collection[DType]) -> None:
    inputs, attrs = [*sparse_arguments("input_"), "reduction_axes: int32"], {"keep_dims": False}

    @host_op(name, inputs=inputs, outputs=sparse_arguments("output_"), attrs=attrs, T=types)
    def to_sparse(indices: Array, values: Array, shape: Array, axes: Array, *, keep_dims: bool) -> Sparse:
        Sparse.bounded(indices, values, shape)
        kept = ~np.isin(np.arange(shape.size), [normalize_axis(axis, shape.size) for axis in elements(axes)])
        places, ids = _groups(indices * kept)
        totals = _reduce_groups(combine, values, ids)
        if keep_dims:
            return Sparse(places, totals, np.where(kept, shape, 1))
        return Sparse(places.compress(kept, axis=1), totals, shape[kept])


_register_reduction("SparseReduceSumSparse", np.add, NUMBERS)
_register_reduction("SparseReduceMaxSparse", np.maximum, REALS)


@host_op("SparseSoftmax", inputs=sparse_arguments("sp_"), outputs=["output: T"], T=FLOATS)
def sparse_softmax(indices: Array, values: Array, shape: Array) -> Array:
    logits = Sparse.checked(indices, _widened(values), shape).ordered()
    require(shape.size >= 2, f"the input has rank {shape.size}, but needs at least 2")
    _, rows = _groups(logits.indices[:, :-1])
    weights = np.exp(logits.values - _reduce_groups(np.maximum, logits.values, rows)[rows])
    return (weights / _reduce_groups(np.add, weights, rows)[rows]).astype(values.dtype)


def _values_at(places: Array, indices: Array, values: Array) -> Array:
    """Returns what the entries `indices` and `values` hold at each of `places`; zero where there is no entry."""
    require_rank("the indices", places, 2)
    require_shape("the indices", indices, [values.size, places.shape[1]])
    distinct, ids = _groups(np.concatenate([places, indices]))
    found = np.zeros(len(distinct), values.dtype)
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


@host_op.shapes("SparseAdd")
def sum_shapes(indices: Value, values: Value, shape: Value, *others: Value) -> SparseShapes:
    return sparse_shapes(shape.size, values.size)


@host_op.shapes("SparseSparseMaximum", "SparseSparseMinimum")
def union_shapes(*inputs: Value) -> tuple[ResultShape, ResultShape]:
    return sum_shapes(*inputs)[:2]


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
