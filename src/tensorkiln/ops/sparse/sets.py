"""Ops that take the last dimension of a tensor as a set or a sequence of values."""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tensorkiln.dtypes import ALL, F32, I32, I64, INTEGERS, STRING, Array, DType
from tensorkiln.hlo import Value
from tensorkiln.hlo.sizes import is_late
from tensorkiln.limits import MAX_RANK
from tensorkiln.ops.host_arrays import ARRAY_OVERHEAD, Scalar, column_ids, flatten_rows
from tensorkiln.ops.preconditions import require, require_choice, require_min_rank
from tensorkiln.ops.registry import HostKernels, Signature
from tensorkiln.ops.shape_rules import (
    ResultShape,
    SparseShapes,
    Unknown,
    sparse_shapes,
)
from tensorkiln.ops.sparse.tensors import Sparse, sparse_arguments
from tensorkiln.ops.symbolic import NotCompilableError
from tensorkiln.support import memory

host_op = HostKernels(__name__)

_OPERATIONS: dict[str, Callable[[set[Scalar], set[Scalar]], set[Scalar]]] = {
    "a-b": operator.sub,
    "b-a": lambda a, b: b - a,
    "intersection": operator.and_,
    "union": operator.or_,
}
_VALIDATED = Signature(attrs={"validate_indices": True}, T=INTEGERS | {STRING})
_OPERATION = Signature(_VALIDATED, outputs=sparse_arguments("result_"))


class _Groups(NamedTuple):
    """The values at each index of all dimensions but the last."""

    shape: tuple[int, ...]
    values: dict[tuple[int, ...], list[Scalar]]

    @classmethod
    def of_dense(cls, dense: Array) -> _Groups:
        require_min_rank("a dense set", dense, 2)
        shape = dense.shape[:-1]
        memory.require(math.prod(shape) * 2 * ARRAY_OVERHEAD)  # Even an empty set is a tuple and a list.
        return cls(shape, dict(zip(np.ndindex(shape), dense.reshape(math.prod(shape), dense.shape[-1]).tolist())))

    @classmethod
    def of_sparse(cls, parts: Sequence[Array], must_be_ordered: bool = False) -> _Groups:
        indices, values, shape = Sparse.bounded(*parts)
        require(shape.size >= 2, f"a sparse input has rank {shape.size}, but needs at least 2")
        places, groups = indices.tolist(), defaultdict(list)
        if must_be_ordered:
            require(all(map(operator.lt, places, places[1:])), "the indices are out of order or repeated")
        for place, value in zip(places, values.tolist()):
            groups[tuple(place[:-1])].append(value)
        return cls(tuple(shape[:-1].tolist()), groups)


def _combine(a: _Groups, b: _Groups, operation: str, dtype: DType) -> Sparse:
    require_choice("set_operation", operation, _OPERATIONS)
    require(a.shape == b.shape, f"the sets are laid out as {list(a.shape)} and {list(b.shape)}")
    places = sorted(a.values.keys() | b.values.keys())
    rows = [sorted(_OPERATIONS[operation](set(a.values.get(p, ())), set(b.values.get(p, ())))) for p in places]
    values, lengths = flatten_rows(rows, dtype)
    groups = np.array(places, I64).reshape(-1, len(a.shape)).repeat(lengths, axis=0)
    return Sparse(np.column_stack([groups, column_ids(lengths)]), values, np.array([*a.shape, lengths.max(initial=0)]))


@host_op("DenseToDenseSetOperation", _OPERATION, inputs=["set1: T", "set2: T"])
def dense_to_dense(a: Array, b: Array, *, set_operation: str) -> Sparse:
    return _combine(_Groups.of_dense(a), _Groups.of_dense(b), set_operation, a.dtype)


@host_op("DenseToSparseSetOperation", _OPERATION, inputs=["set1: T", *sparse_arguments("set2_")])
def dense_to_sparse(a: Array, *b: Array, set_operation: str, validate_indices: bool) -> Sparse:
    return _combine(_Groups.of_dense(a), _Groups.of_sparse(b, validate_indices), set_operation, a.dtype)


@host_op("SparseToSparseSetOperation", _OPERATION, inputs=[*sparse_arguments("set1_"), *sparse_arguments("set2_")])
def sparse_to_sparse(*parts: Array, set_operation: str, validate_indices: bool, T: DType) -> Sparse:
    a, b = _Groups.of_sparse(parts[:3], validate_indices), _Groups.of_sparse(parts[3:], validate_indices)
    return _combine(a, b, set_operation, T)


@host_op("SetSize", _VALIDATED, inputs=sparse_arguments("set_"), outputs=["size: int32"])
def set_size(*parts: Array, validate_indices: bool) -> Array:
    groups = _Groups.of_sparse(parts, validate_indices)
    sizes = memory.zeros(groups.shape, I32)
    for place, members in groups.values.items():
        sizes[place] = len(set(members))
    return sizes


def _levenshtein(a: list[Scalar], b: list[Scalar]) -> int:
    costs = list(range(len(b) + 1))
    for row, x in enumerate(a, 1):
        above, costs = costs, [row]
        for column, y in enumerate(b):
            costs.append(min(above[column] + (x != y), above[column + 1] + 1, costs[-1] + 1))
    return costs[-1]


@host_op(
    "EditDistance",
    inputs=[*sparse_arguments("hypothesis_"), *sparse_arguments("truth_")],
    outputs=["output: float32"],
    attrs={"normalize": True},
    T=ALL,
)
def edit_distance(*parts: Array, normalize: bool) -> Array:
    guesses, truths = _Groups.of_sparse(parts[:3]), _Groups.of_sparse(parts[3:])
    require(len(guesses.shape) == len(truths.shape), "the hypothesis and the truth must have one rank")
    distances = memory.zeros(np.maximum(guesses.shape, truths.shape), F32)
    for place in guesses.values.keys() | truths.values.keys():
        truth = truths.values.get(place, [])
        distance = _levenshtein(guesses.values.get(place, []), truth)
        distances[place] = distance if not normalize else distance / len(truth) if truth else np.inf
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
