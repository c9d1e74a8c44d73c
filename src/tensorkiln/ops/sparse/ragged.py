"""Ragged tensors: flat values, cut into rows by one vector of splits for each ragged dimension."""

from __future__ import annotations

import math

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import ALL, F32, F64, I32, I64, INDICES, U64, Array, DType
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.hlo import Dim, Value
from tensorkiln.limits import MAX_LATE_SIZE
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.element_checks import Message, check_below, check_each
from tensorkiln.ops.operands import size_vector, valid_shape
from tensorkiln.ops.preconditions import require, require_min_rank, require_rank
from tensorkiln.ops.registry import Lowerings
from tensorkiln.ops.sparse.entries import joined
from tensorkiln.ops.sparse.rows import LIKELY_WIDTH, Partition, count_rows, nested_partitions, size_from

op = Lowerings(__name__, cpu_only=True)


@op(
    "RaggedGather",
    inputs=["params_nested_splits: PARAMS_RAGGED_RANK * Tsplits", "params_dense_values: Tvalues", "indices: Tindices"],
    outputs=["output_nested_splits: OUTPUT_RAGGED_RANK * Tsplits", "output_dense_values: Tvalues"],
    attrs={"Tsplits": I64},
    Tvalues=ALL,
    Tindices=INDICES,
    Tsplits=INDICES,
)
def ragged_gather(
    splits: list[Value],
    values: Value,
    indices: Value,
    *,
    OUTPUT_RAGGED_RANK: int,
    Tsplits: DType,
    context: LoweringContext,
) -> tuple[list[Value], Value]:
    levels, rank, shape = nested_partitions(splits, values), len(splits) + indices.rank - 1, indices.shape
    require(rank == OUTPUT_RAGGED_RANK, f"OUTPUT_RAGGED_RANK is {OUTPUT_RAGGED_RANK}, but must be {rank}")
    picks = hlo.reshape(hlo.convert(indices, I64), [indices.size])
    check_below("indices", picks, levels[0].height)
    found = [hlo.iota(I64, [math.prod(shape[:axis]) + 1]) * shape[axis] for axis in range(1, len(shape))]
    for level in levels:
        starts, ends = level.bounds(picks)
        taken = Partition.of_lengths(ends - starts)
        count = taken.count(context, picks.size * LIKELY_WIDTH)
        picks = hlo.gather(starts - taken.starts, [taken.places(count)[0]]) + hlo.iota(I64, [count])
        found.append(taken.splits)
    return [hlo.convert(x, Tsplits) for x in found[0 if shape else 1 :]], hlo.gather(values, [picks])


def _range_lengths(starts: Value, limits: Value, deltas: Value) -> Value:
    """Counts the values of each range. It stops just past the limit of a size, so that the sum cannot wrap."""
    if starts.dtype in INDICES:
        # Unsigned, the distance between any two integers fits.
        low, high, step = (hlo.convert(x, I64) for x in (starts, limits, deltas))
        low, high = hlo.select(step > 0, low, high), hlo.select(step > 0, high, low)
        steps = (hlo.bitcast(high - low, U64) - 1) / hlo.bitcast(abs(step), U64) + 1
        return hlo.convert(hlo.minimum(hlo.select(low < high, steps, 0), MAX_LATE_SIZE + 1), I64)
    steps = hlo.ceil((limits - starts) / deltas)
    check_each(steps < math.inf, lambda row: ("the range of row ", row, " has no end"))
    return hlo.convert(hlo.select(steps > 0, hlo.minimum(steps, MAX_LATE_SIZE + 1), 0), I64)


@op(
    "RaggedRange",
    inputs=["starts: T", "limits: T", "deltas: T"],
    outputs=["rt_nested_splits: Tsplits", "rt_dense_values: T"],
    attrs={"T": I32, "Tsplits": I64},
    T=INDICES | {F32, F64},
    Tsplits=INDICES,
)
def ragged_range(
    starts: Value, limits: Value, deltas: Value, *, Tsplits: DType, context: LoweringContext
) -> tuple[Value, Value]:
    shape, *others = [x.shape for x in (starts, limits, deltas) if x.rank] or [(1,)]
    fits = len(shape) == 1 and all(other == shape for other in others)
    require(fits, "starts, limits and deltas must be scalars or vectors of one length")
    bounds = [hlo.reshape(x, shape) if x.rank else hlo.broadcast_to(x, shape) for x in (starts, limits, deltas)]
    check_each(hlo.not_equal(bounds[2], 0), lambda row: ("the delta of row ", row, " must not be zero"))
    ranges = Partition.of_lengths(_range_lengths(*bounds))
    hlo.check(ranges.total <= dtypes.highest(Tsplits), f"the ranges have more values than {Tsplits} can count")
    rows, columns = ranges.places(ranges.count(context, shape[0] * LIKELY_WIDTH))
    first, step = (hlo.gather(x, [rows]) if x.rank else x for x in (starts, deltas))
    return hlo.convert(ranges.splits, Tsplits), first + hlo.convert(columns, starts.dtype) * step


@op(
    "RaggedTensorToSparse",
    inputs=["rt_nested_splits: RAGGED_RANK * Tsplits", "rt_dense_values: T"],
    outputs=["sparse_indices: int64", "sparse_values: T", "sparse_dense_shape: int64"],
    attrs={"Tsplits": I64},
    T=ALL,
    Tsplits=INDICES,
)
def ragged_to_sparse(splits: list[Value], values: Value, *, context: LoweringContext) -> tuple[Value, Value, Value]:
    levels = nested_partitions(splits, values)
    rows, columns = levels[-1].places(values.shape[0])
    indices = [rows, columns]
    for outer, inner in zip(levels[-2::-1], levels[::-1]):
        indices[:1] = (hlo.gather(x, indices[:1]) for x in outer.places(inner.height))
    indices = [hlo.broadcast(x, values.shape, [0]) for x in indices]
    indices += (hlo.iota(I64, values.shape, axis) for axis in range(1, values.rank))
    shape = [levels[0].height, *(level.width(context) for level in levels), *values.shape[1:]]
    flat = hlo.reshape(joined(indices, values.shape), [values.size, len(shape)])
    return flat, hlo.reshape(values, [values.size]), hlo.constant(shape, I64)


def _of_row_ids(rows: Value, height: Dim) -> Partition:
    require_rank("value_rowids", rows, 1)
    check_below("value_rowids", rows, height)
    before = hlo.slice_axis(hlo.pad(rows, 0, [1], [0]), 0, 0, rows.size)

    def complaint(i: Value) -> Message:
        found, last = hlo.gather(rows, [i]), hlo.gather(rows, [i - 1])
        return "value_rowids must not decrease, but value_rowids[", i, "] is ", found, " after ", last

    check_each(before <= rows, complaint)
    return Partition.of_lengths(count_rows(rows, height)[0])


def _levels(context: LoweringContext, tensors: list[Value], kinds: list[str], count: Dim) -> list[Partition]:
    """Gives the rows of each ragged dimension, of which the last holds `count` values."""
    require(tensors and len(kinds) == len(tensors), "row_partition_types must describe each row partition")
    # The number of rows of the next level, as a scalar.
    total: Value | None = None
    if kinds[0] == "FIRST_DIM_SIZE":
        require_rank("the first row partition", tensors[0], 0)
        total, tensors, kinds = hlo.convert(tensors[0], I64), tensors[1:], kinds[1:]
    require(tensors, "the input must have a ragged dimension")
    levels = []
    for tensor, kind in zip(tensors, kinds):
        if kind == "ROW_SPLITS":
            levels.append(level := Partition.checked("row_splits", tensor))
            if total is not None:
                hlo.check(hlo.equal(total, level.height), f"row_splits has {level.height} rows, but needs ", total)
            total = level.total
        else:
            require(kind == "VALUE_ROWIDS", f"the row partition type {kind!r} is not ROW_SPLITS or VALUE_ROWIDS")
            if total is None:
                raise InvalidArgumentError(f"the first row partition is {kind}, but must give the number of rows")
            levels.append(_of_row_ids(tensor, size_from(context, "the number of rows", total, tensor.size)))
            total = hlo.constant(tensor.size, I64)
    hlo.check(hlo.equal(levels[-1].total, count), "the rows hold ", levels[-1].total, f" values, but there are {count}")
    return levels


@op(
    "RaggedTensorToTensor",
    inputs=[
        "shape: Tshape",
        "values: T",
        "default_value: T",
        "row_partition_tensors: num_row_partition_tensors * Tindex",
    ],
    outputs=["result: T"],
    constants=["shape"],
    sizes=["shape"],
    T=ALL,
    Tindex=INDICES,
    Tshape=INDICES,
)
def ragged_to_tensor(
    shape: Array,
    values: Value,
    default: Value,
    partitions: list[Value],
    *,
    row_partition_types: list[str],
    context: LoweringContext,
) -> Value:
    require_min_rank("values", values, 1)
    levels, inner = _levels(context, partitions, row_partition_types, values.shape[0]), values.shape[1:]
    rank = 1 + len(levels) + len(inner)
    wanted: list[Dim] = [-1] * rank if not shape.ndim and shape.item() == -1 else size_vector("shape", shape, rank)
    fits = all(size == -1 or size == found for size, found in zip(wanted[1 + len(levels) :], inner))
    require(fits, f"the shape {wanted} does not end as that of the values, {list(values.shape)}")
    require(default.rank <= len(inner), f"cannot broadcast default_value {list(default.shape)} to {list(inner)}")
    sizes = [levels[0].height if wanted[0] == -1 else wanted[0]]
    sizes += (level.width(context) if size == -1 else size for size, level in zip(wanted[1:], levels))
    result = valid_shape("shape", [*sizes, *inner])

    # The item at each place of the result. Where there is none, it is one past the last row of the next level.
    items, past = hlo.iota(I64, sizes[:1]), dtypes.highest(I64) - 1
    for axis, level in enumerate(levels, 1):
        starts, ends = (hlo.broadcast(x, sizes[: axis + 1], range(axis)) for x in level.bounds(items))
        items = starts + hlo.iota(I64, sizes[: axis + 1], axis)
        is_present = items < ends
        items = items if level is levels[-1] else hlo.select(is_present, items, past)
    padding = hlo.broadcast_to(hlo.broadcast_to(default, inner), result)
    return hlo.select(hlo.broadcast(is_present, result, range(len(sizes))), hlo.gather(values, [items]), padding)
