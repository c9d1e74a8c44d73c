"""Ragged tensors: flat values, cut into rows by one vector of splits for each ragged dimension."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import ALL, F32, F64, I32, I64, INDICES, Array, DType
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.hlo.sizes import fixed_shape
from tensorkiln.ops.host_arrays import (
    ARRAY_OVERHEAD,
    column_ids,
    count,
    elements,
    require_below,
    require_splits,
    row_ids,
    scalar,
    splits_of,
    variants,
)
from tensorkiln.ops.operands import shape_from
from tensorkiln.ops.preconditions import require, require_rank, require_shape
from tensorkiln.ops.registry import HostKernels
from tensorkiln.ops.sparse.tensors import fill_empty_rows
from tensorkiln.support import memory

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
    "RaggedGather",
    inputs=["params_nested_splits: PARAMS_RAGGED_RANK * Tsplits", "params_dense_values: Tvalues", "indices: Tindices"],
    outputs=["output_nested_splits: OUTPUT_RAGGED_RANK * Tsplits", "output_dense_values: Tvalues"],
    attrs={"Tsplits": I64},
    Tvalues=ALL,
    Tindices=INDICES,
    Tsplits=INDICES,
)
def ragged_gather(
    splits: list[Array], values: Array, indices: Array, *, OUTPUT_RAGGED_RANK: int, Tsplits: DType
) -> tuple[list[Array], Array]:
    require(splits, "params must have a ragged dimension")
    rank = len(splits) + indices.ndim - 1
    require(rank == OUTPUT_RAGGED_RANK, f"OUTPUT_RAGGED_RANK is {OUTPUT_RAGGED_RANK}, but must be {rank}")
    params = Ragged.checked(splits, values)
    require_below("indices", indices, len(params))
    taken = params.take(indices.ravel())
    return [*_uniform_splits(indices.shape, Tsplits), *taken.splits[0 if indices.ndim else 1 :]], taken.values


@host_op(
    "RaggedRange",
    inputs=["starts: T", "limits: T", "deltas: T"],
    outputs=["rt_nested_splits: Tsplits", "rt_dense_values: T"],
    attrs={"T": I32, "Tsplits": I64},
    T=INDICES | {F32, F64},
    Tsplits=INDICES,
)
def ragged_range(starts: Array, limits: Array, deltas: Array, *, Tsplits: DType) -> tuple[Array, Array]:
    shapes = {x.shape for x in (starts, limits, deltas) if x.ndim} or {(1,)}
    shape = shapes.pop()
    require(not shapes and len(shape) == 1, "starts, limits and deltas must be scalars or vectors of one length")
    starts, limits, deltas = (np.broadcast_to(x, shape) for x in (starts, limits, deltas))
    require(deltas.all(), "deltas must not be zero")
    if starts.dtype in INDICES:
        steps = -((starts.astype(object) - limits) // deltas)  # as Python integers, which cannot overflow
    else:
        steps = np.ceil((limits - starts) / deltas)
    steps = np.maximum(steps, 0)
    require(steps.sum() <= dtypes.highest(Tsplits), f"the ranges have more values than {Tsplits} can count")
    lengths = steps.astype(I64)
    memory.require(int(lengths.sum()) * (3 * I64.itemsize + 2 * starts.itemsize))
    rows = row_ids(lengths)
    return splits_of(lengths, Tsplits), starts[rows] + column_ids(lengths).astype(starts.dtype) * deltas[rows]


@host_op(
    "RaggedTensorToSparse",
    inputs=["rt_nested_splits: RAGGED_RANK * Tsplits", "rt_dense_values: T"],
    outputs=["sparse_indices: int64", "sparse_values: T", "sparse_dense_shape: int64"],
    attrs={"Tsplits": I64},
    T=ALL,
    Tsplits=INDICES,
)
def ragged_to_sparse(splits: list[Array], values: Array) -> tuple[Array, Array, Array]:
    require(splits, "the input must have a ragged dimension")
    shape = [len(Ragged.checked(splits, values))]
    memory.require_array((max(len(values), values.size), 2 * (len(splits) + values.ndim) + 3), I64)
    indices = np.arange(shape[0]).reshape(-1, 1)
    for lengths in map(np.diff, [*splits, *_uniform_splits(values.shape, I64)]):
        indices = np.column_stack([indices[row_ids(lengths)], column_ids(lengths)])
    shape += [*(np.diff(outer).max(initial=0) for outer in splits), *values.shape[1:]]
    return indices, values.ravel(), np.array(shape, I64)


def _row_ids_by_level(partitions: list[Array], kinds: list[str]) -> tuple[int, list[Array]]:
    """Returns the number of outermost rows, and for each ragged dimension the row that each of its items is in."""
    require(partitions and len(kinds) == len(partitions), "row_partition_types must describe each row partition")
    height = partitions[0].size - 1
    if kinds[0] == "FIRST_DIM_SIZE":
        height, partitions, kinds = scalar("the first row partition", partitions[0]), partitions[1:], kinds[1:]
    else:
        require(kinds[0] == "ROW_SPLITS", f"the first row partition is {kinds[0]}, but must give the number of rows")
    require(partitions and height >= 0, "the input must have a ragged dimension")
    levels, rows = [], height
    for partition, kind in zip(partitions, kinds):
        if kind == "ROW_SPLITS":
            require_shape("row_splits", partition, [rows + 1])
            require_splits("row_splits", partition, partition[-1])
            memory.require_array([len(partitions) + 4, partition[-1]], I64)
            levels.append(row_ids(np.diff(partition)))
        else:
            require(kind == "VALUE_ROWIDS", f"the row partition type {kind!r} is not ROW_SPLITS or VALUE_ROWIDS")
            require_rank("value_rowids", partition, 1)
            require_below("value_rowids", partition, rows)
            require((np.diff(partition) >= 0).all(), "value_rowids must not decrease")
            levels.append(partition)
        rows = len(levels[-1])
    return height, levels


@host_op(
    "RaggedTensorToTensor",
    inputs=[
        "shape: Tshape",
        "values: T",
        "default_value: T",
        "row_partition_tensors: num_row_partition_tensors * Tindex",
    ],
    outputs=["result: T"],
    T=ALL,
    Tindex=INDICES,
    Tshape=INDICES,
)
def ragged_to_tensor(
    shape: Array, values: Array, default: Array, partitions: list[Array], *, row_partition_types: list[str]
) -> Array:
    height, levels = _row_ids_by_level(partitions, row_partition_types)
    require(values.shape[:1] == levels[-1].shape, f"the rows hold {len(levels[-1])} values, not {list(values.shape)}")
    places: list[Array] = []
    natural = [height]
    for rows in levels:
        places = [*([place[rows] for place in places] or [rows]), np.arange(len(rows)) - np.searchsorted(rows, rows)]
        natural.append(int(places[-1].max(initial=-1)) + 1)
    natural += values.shape[1:]
    wanted = [-1] * len(natural) if shape.shape == () and shape == -1 else elements(shape)
    require(len(wanted) == len(natural) and min(wanted) >= -1, f"the shape {wanted} does not fit rank {len(natural)}")
    sizes = [found if size == -1 else size for size, found in zip(wanted, natural)]
    require(sizes[len(places) :] == natural[len(places) :], f"the shape {wanted} does not end as the values' does")
    memory.require_array(sizes, values.dtype)
    inner = values.shape[1:]
    fits = default.ndim <= len(inner) and all(n in (1, m) for n, m in zip(default.shape[::-1], inner[::-1]))
    require(fits, f"cannot broadcast default_value of shape {list(default.shape)} to {list(inner)}")
    dense = np.broadcast_to(default, sizes).copy()
    inside = np.logical_and.reduce([place < size for place, size in zip(places, sizes)])
    dense[tuple(place[inside] for place in places)] = values[inside]
    return dense


@host_op(
    "RaggedFillEmptyRows",
    inputs=["value_rowids: int64", "values: T", "nrows: int64", "default_value: T"],
    outputs=["output_value_rowids: int64", "output_values: T", "empty_row_indicator: bool", "reverse_index_map: int64"],
    T=ALL,
)
def ragged_fill_empty_rows(rows: Array, values: Array, nrows: Array, default: Array) -> tuple[Array, ...]:
    require_shape("value_rowids", rows, [values.size])
    require_shape("values", values, [values.size])
    indices, *rest = fill_empty_rows(rows.reshape(-1, 1), values, count("nrows", nrows), default)
    return indices.ravel(), *rest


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
