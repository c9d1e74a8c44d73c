"""Ops that take the last dimension of a tensor as a set of values, on the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tensorkiln.dtypes import I64, INTEGERS, STRING, Array
from tensorkiln.hlo import Value
from tensorkiln.ops.host_arrays import column_ids
from tensorkiln.ops.preconditions import require, require_choice, require_min_rank
from tensorkiln.ops.registry import HostKernels, Signature
from tensorkiln.ops.shape_rules import (
    SparseShapes,
    sparse_shapes,
)
from tensorkiln.ops.sparse.grouping import Groups, index_keys, is_increasing, row_keys
from tensorkiln.ops.sparse.tensors import Sparse, sparse_arguments
from tensorkiln.support import memory

host_op = HostKernels(__name__)

# Which values each keeps, by whether the first set and the second have them.
_OPERATIONS: dict[str, Callable[[Array, Array], Array]] = {
    "a-b": lambda a, b: ~b,
    "b-a": lambda a, b: ~a,
    "intersection": np.logical_and,
    "union": np.logical_or,
}
_OPERATION = Signature(outputs=sparse_arguments("result_"), attrs={"validate_indices": True}, T=INTEGERS | {STRING})


class _Members(NamedTuple):
    """Values, each with its index in all dimensions but the last."""

    shape: tuple[int, ...]
    places: Array
    values: Array

    @classmethod
    def of_dense(cls, dense: Array) -> _Members:
        require_min_rank("a dense set", dense, 2)
        memory.require(dense.size * dense.ndim * I64.itemsize)
        places = (
            np.indices(dense.shape)[:-1].reshape(dense.ndim - 1, -1).T
            if dense.size
            else np.zeros((0, dense.ndim - 1), I64)
        )
        return cls(dense.shape[:-1], places, dense.ravel())

    @classmethod
    def of_sparse(cls, parts: Sequence[Array], must_be_ordered: bool) -> _Members:
        indices, values, shape = Sparse.bounded(*parts)
        require(shape.size >= 2, f"a sparse input has rank {shape.size}, but needs at least 2")
        require(not must_be_ordered or is_increasing(index_keys(indices)), "the indices are out of order or repeated")
        return cls(tuple(shape[:-1].tolist()), indices[:, :-1], values)

    def joined(self, other: _Members) -> _Members:
        return _Members(
            self.shape, np.concatenate([self.places, other.places]), np.concatenate([self.values, other.values])
        )

    @property
    def ranks(self) -> Array:
        """Gives integers that compare as the values do."""
        if np.can_cast(self.values.dtype, I64):
            return self.values.astype(I64)
        return np.unique(self.values, return_inverse=True)[1]

    def distinct(self) -> Groups:
        return Groups.of(row_keys(*self.places.T, self.ranks))


def _combine(a: _Members, b: _Members, operation: str) -> Sparse:
    require_choice("set_operation", operation, _OPERATIONS)
    require(a.shape == b.shape, f"the sets are laid out as {list(a.shape)} and {list(b.shape)}")
    both = a.joined(b)
    groups = both.distinct()
    firsts, lasts = groups.firsts, groups.order[groups.starts + groups.lengths - 1]
    kept = firsts[_OPERATIONS[operation](firsts < len(a.values), lasts >= len(a.values))]
    places = both.places.take(kept, 0)
    lengths = Groups.of(index_keys(places)).lengths
    shape = np.array([*a.shape, lengths.max(initial=0)])
    return Sparse(np.column_stack([places, column_ids(lengths)]), both.values[kept], shape)


@host_op("DenseToDenseSetOperation", _OPERATION, inputs=["set1: T", "set2: T"])
def dense_to_dense(a: Array, b: Array, *, set_operation: str) -> Sparse:
    return _combine(_Members.of_dense(a), _Members.of_dense(b), set_operation)


@host_op("DenseToSparseSetOperation", _OPERATION, inputs=["set1: T", *sparse_arguments("set2_")])
def dense_to_sparse(a: Array, *b: Array, set_operation: str, validate_indices: bool) -> Sparse:
    return _combine(_Members.of_dense(a), _Members.of_sparse(b, validate_indices), set_operation)


@host_op("SparseToSparseSetOperation", _OPERATION, inputs=[*sparse_arguments("set1_"), *sparse_arguments("set2_")])
def sparse_to_sparse(*parts: Array, set_operation: str, validate_indices: bool) -> Sparse:
    a, b = _Members.of_sparse(parts[:3], validate_indices), _Members.of_sparse(parts[3:], validate_indices)
    return _combine(a, b, set_operation)


@host_op.shapes("DenseToDenseSetOperation", "DenseToSparseSetOperation")
def shapes_by_dense(a: Value, *b: Value) -> SparseShapes:
    return sparse_shapes(a.rank, a.size)


@host_op.shapes("SparseToSparseSetOperation")
def shapes_by_sparse(indices: Value, values: Value, shape: Value, *b: Value) -> SparseShapes:
    return sparse_shapes(shape.size, values.size)
