"""Ragged tensors as the elements of variant tensors, which is how `map_fn` and input pipelines batch them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import ALL, I64, INDICES, Array, DType
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.hlo.sizes import fixed_shape
from tensorkiln.ops.host_arrays import (
    ARRAY_OVERHEAD,
    column_ids,
    elements,
    require_splits,
    splits_of,
    variants,
)
from tensorkiln.ops.operands import shape_from
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.registry import HostKernels
from tensorkiln.support import memory
from tensorkiln.support.records import dataclass

host_op = HostKernels(__name__)


@dataclass(frozen=True, eq=False)
class Ragged:
    """A ragged tensor. It is also what an element of a variant tensor holds."""

    splits: Sequence[Array]
    values: Array

    @classmethod
    def checked(cls, splits: Sequence[Array], values: Array) -> Ragged:
        require(values.ndim or not splits, "the values must have at least one dimension")
        for level, outer in enumerate(splits):
            total = splits[level + 1].size - 1 if level + 1 < len(splits) else len(values)
            require_splits(f"nested_splits[{level}]", outer, total)
        return cls(splits, values)

    def __len__(self) -> int:
        return len(self.splits[0]) - 1 if self.splits else len(self.values)

    def take(self, rows: Array) -> Ragged:
        taken = []
        for splits in self.splits:
            lengths = splits[rows + 1] - splits[rows]
            memory.require_array([4, lengths.sum(dtype=I64)], I64)
            taken.append(splits_of(lengths, splits.dtype))
            rows = np.repeat(splits[rows], lengths) + column_ids(lengths)
        memory.require(rows.nbytes + len(rows) * self.values[:1].nbytes)
        return Ragged(taken, self.values[rows])


def _uniform_splits(shape: tuple[int, ...], dtype: DType) -> list[Array]:
    memory.require_array([2, sum(math.prod(shape[:axis]) for axis in range(1, len(shape)))], dtype)
    return [np.arange(math.prod(shape[:axis]) + 1, dtype=dtype) * shape[axis] for axis in range(1, len(shape))]


@host_op(
    "RaggedTensorToVariant",
    inputs=["rt_nested_splits: RAGGED_RANK * Tsplits", "rt_dense_values: Tvalues"],
    outputs=["encoded_ragged: variant"],
    attrs={"Tsplits": I64},
    Tvalues=ALL,
    Tsplits=INDICES,
)
def ragged_to_variant(splits: list[Array], values: Array, *, batched_input: bool) -> Array:
    ragged = Ragged.checked(splits, values)
    if not batched_input:
        return variants([ragged]).reshape(())
    require(values.ndim, "a batch must have at least one dimension")
    memory.require(len(ragged) * (len(splits) + 2) * ARRAY_OVERHEAD)
    if not splits:
        return variants(Ragged([], values[row, ...]) for row in range(len(values)))
    items = Ragged(splits[1:], values)
    return variants(items.take(np.arange(start, stop)) for start, stop in pairwise(splits[0]))


@host_op(
    "RaggedTensorFromVariant",
    inputs=["encoded_ragged: variant"],
    outputs=["output_nested_splits: output_ragged_rank * Tsplits", "output_dense_values: Tvalues"],
    attrs={"Tsplits": I64},
    Tvalues=ALL,
    Tsplits=INDICES,
)
def ragged_from_variant(
    encoded: Array, *, input_ragged_rank: int, output_ragged_rank: int, Tvalues: DType, Tsplits: DType
) -> tuple[Sequence[Array], Array]:
    require(isinstance(encoded, np.ndarray), "the input does not hold ragged tensors")
    rank = max(output_ragged_rank - encoded.ndim, 0) if input_ragged_rank == -1 else input_ragged_rank
    is_dense = output_ragged_rank == rank == 0
    require(is_dense or output_ragged_rank == encoded.ndim + rank, "output_ragged_rank does not fit the input")
    parts = elements(encoded["variant"])
    for part in parts:
        if not isinstance(part, Ragged) or (len(part.splits), part.values.dtype) != (rank, Tvalues):
            raise InvalidArgumentError(f"the input does not hold {dtypes.name(Tvalues)} tensors of ragged rank {rank}")
    if not encoded.ndim:
        return [splits.astype(Tsplits) for splits in parts[0].splits], parts[0].values
    values = [part.values[None] if is_dense else part.values for part in parts] or [dtypes.zeros((0,), Tvalues)]
    require(len({x.shape[1:] for x in values}) == 1 and all(x.ndim for x in values), "the values' inner shapes differ")
    memory.require(sum(x.nbytes for x in values) + 3 * sum(x.nbytes for part in parts for x in part.splits))
    if is_dense:
        return [], np.concatenate(values).reshape(*encoded.shape, *values[0].shape[1:])
    lengths = [list(map(len, parts))]
    lengths += ([n for part in parts for n in np.diff(part.splits[level]).tolist()] for level in range(rank))
    splits = [*_uniform_splits(encoded.shape, Tsplits), *(splits_of(level, Tsplits) for level in lengths)]
    return splits, np.concatenate(values)


@host_op(
    "RaggedTensorToVariantGradient",
    inputs=["encoded_ragged_grad: variant", "row_splits: Tsplits", "dense_values_shape: int32"],
    outputs=["dense_values_grad: Tvalues"],
    attrs={"Tsplits": I64},
    Tvalues=ALL,
    Tsplits=INDICES,
)
def ragged_to_variant_gradient(encoded: Array, splits: Array, values_shape: Array, *, Tvalues: DType) -> Array:
    require(isinstance(encoded, np.ndarray), "the input does not hold ragged tensors")
    shape = fixed_shape(shape_from("dense_values_shape", values_shape))
    require(shape, "the values must not be a scalar")
    memory.require_array(shape, Tvalues)
    rows = [dtypes.zeros((0, *shape[1:]), Tvalues).ravel()]
    for row, part in enumerate(elements(encoded["variant"])):
        if isinstance(part, Ragged):
            rows.append(part.values.ravel())
        else:  # Nothing used this row, so it has no gradient.
            bounds = splits.ravel()[row : row + 2].tolist()
            require(len(bounds) == 2 and 0 <= bounds[1] - bounds[0] <= shape[0], f"row_splits does not bound row {row}")
            rows.append(np.broadcast_to(dtypes.zeros((), Tvalues), (bounds[1] - bounds[0]) * math.prod(shape[1:])))
    fits = all(x.dtype == Tvalues for x in rows) and sum(map(len, rows)) == math.prod(shape)
    require(fits, "the gradients do not fit the values")
    return np.concatenate(rows).reshape(shape)
