"""Ops that take the last dimension of a tensor as a set or a sequence of values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tensorkiln.dtypes import ALL, F32, I32, I64, INTEGERS, STRING, Array
from tensorkiln.hlo import Value
from tensorkiln.hlo.sizes import is_late
from tensorkiln.limits import MAX_RANK
from tensorkiln.ops.host_arrays import column_ids
from tensorkiln.ops.preconditions import require, require_choice, require_min_rank
from tensorkiln.ops.registry import HostKernels, Signature
from tensorkiln.ops.shape_rules import (
    ResultShape,
    SparseShapes,
    Unknown,
    sparse_shapes,
)
from tensorkiln.ops.sparse.grouping import Groups, index_keys, is_increasing, row_keys
from tensorkiln.ops.sparse.tensors import Sparse, sparse_arguments
from tensorkiln.ops.symbolic import NotCompilableError
from tensorkiln.support import memory

host_op = HostKernels(__name__)

# Which values each keeps, by whether the first set and the second have them.
_OPERATIONS: dict[str, Callable[[Array, Array], Array]] = {
    "a-b": lambda a, b: ~b,
    "b-a": lambda a, b: ~a,
    "intersection": np.logical_and,
    "union": np.logical_or,
}
_VALIDATED = Signature(attrs={"validate_indices": True}, T=INTEGERS | {STRING})
_OPERATION = Signature(_VALIDATED, outputs=sparse_arguments("result_"))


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
    def of_sparse(cls, parts: Sequence[Array], must_be_ordered: bool = False) -> _Members:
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


@host_op("SetSize", _VALIDATED, inputs=sparse_arguments("set_"), outputs=["size: int32"])
def set_size(*parts: Array, validate_indices: bool) -> Array:
    members = _Members.of_sparse(parts, validate_indices)
    sizes, places = memory.zeros(members.shape, I32), members.places.take(members.distinct().firsts, 0)
    sets = Groups.of(index_keys(places))
    sizes[*places[sets.firsts].T] = sets.lengths
    return sizes


def _levenshtein(tokens: Array, starts: Array, lengths: Array, other_lengths: Array) -> Array:
    """Finds the distances of all pairs at once. At each start lies a sequence of `tokens`, and then the other.

    One row of each pair's table is a run of `costs`, less the column's number, which makes insertions free. Each run
    lies below the one before it, so that one running minimum serves them all.
    """
    order = np.argsort(-lengths)
    starts, lengths, widths = starts[order], lengths[order], other_lengths[order] + 1
    ends, longest = np.cumsum(widths), int(lengths.max(initial=0))
    bases = np.arange(len(order)) * -(longest + int(widths.max(initial=0)) + 1)
    costs, others = bases.repeat(widths), tokens[(starts + lengths - 1).repeat(widths) + column_ids(widths)]
    for row, count in enumerate(np.searchsorted(-lengths, -np.arange(longest))):
        above = costs[: ends[count - 1]]
        diagonal = above[:-1] - (tokens[starts[:count] + row].repeat(widths[:count]) == others[: len(above)])[1:]
        above += 1
        np.minimum(above[1:], diagonal, out=above[1:])
        np.minimum.accumulate(above, out=above)
    distances = np.empty_like(order)
    distances[order] = costs[ends - 1] - bases + widths - 1
    return distances


@host_op(
    "EditDistance",
    inputs=[*sparse_arguments("hypothesis_"), *sparse_arguments("truth_")],
    outputs=["output: float32"],
    attrs={"normalize": True},
    T=ALL,
)
def edit_distance(*parts: Array, normalize: bool) -> Array:
    guesses, truths = _Members.of_sparse(parts[:3]), _Members.of_sparse(parts[3:])
    require(len(guesses.shape) == len(truths.shape), "the hypothesis and the truth must have one rank")
    distances = memory.zeros(np.maximum(guesses.shape, truths.shape), F32)
    both = guesses.joined(truths)
    pairs = Groups.of(index_keys(both.places))
    guessed = pairs.reduce(np.add, (np.arange(len(both.values)) < len(guesses.values)).astype(I64))
    true = pairs.lengths - guessed
    found = _levenshtein(both.values[pairs.order], pairs.starts, guessed, true)
    with np.errstate(divide="ignore"):
        distances[*both.places[pairs.firsts].T] = found / true if normalize else found
    return distances


@host_op.shapes("DenseToDenseSetOperation", "DenseToSparseSetOperation")
def shapes_by_dense(a: Value, *b: Value) -> SparseShapes:
    return sparse_shapes(a.rank, a.size)


@host_op.shapes("SparseToSparseSetOperation")
def shapes_by_sparse(indices: Value, values: Value, shape: Value, *b: Value) -> SparseShapes:
    return sparse_shapes(shape.size, values.size)


@host_op.shapes("SetSize", "EditDistance")
def groups_shape(indices: Value, values: Value, shape: Value, *others: Value) -> ResultShape:
    if is_late(shape.size) or shape.size > MAX_RANK:
        raise NotCompilableError("cannot tell the rank of its result")
    return [Unknown() for _ in range(int(shape.size) - 1)]
