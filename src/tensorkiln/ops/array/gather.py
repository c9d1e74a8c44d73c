"""Ops that read a tensor at indices, or find indices."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import F32, F64, I32, INDICES, REALS, Array, DType
from tensorkiln.hlo import Dim, Value
from tensorkiln.hlo.sizes import minimum, natural
from tensorkiln.hlo.types import replaced
from tensorkiln.ops.operands import INDEX_TYPES, check_indices, normalize_axis, size_vector
from tensorkiln.ops.preconditions import require, require_choice, require_min_rank, require_rank
from tensorkiln.ops.registry import Lowerings, Signature

op = Lowerings(__name__)

BAD_INDICES_POLICY = {"bad_indices_policy": ""}


def gather(params: Value, indices: Value, axis: int = 0, batch_dims: int = 0) -> Value:
    """Gathers as TensorFlow does, and fails at run time if an index is out of range."""
    require_min_rank("params", params, 1)
    axis = normalize_axis(axis, params.rank)
    batch = batch_dims + indices.rank if batch_dims < 0 else batch_dims
    valid = 0 <= batch <= min(axis, indices.rank)
    require(valid, f"batch_dims {batch_dims} does not suit axis {axis} and indices of shape {list(indices.shape)}")
    fits = params.shape[:batch] == indices.shape[:batch]
    require(fits, f"params {list(params.shape)} and indices {list(indices.shape)} differ in their {batch} batch axes")
    check_indices(indices, params.shape[axis], row_size=math.prod(replaced(params.shape, axis)))
    if not batch:
        return hlo.gather(params, [indices], axis)
    shape = params.shape[:axis] + indices.shape[batch:]
    indices = hlo.broadcast(indices, shape, [*range(batch), *range(axis, len(shape))])
    return hlo.gather(params, [*(hlo.iota(I32, shape, outer) for outer in range(axis)), indices])


_GATHER = Signature(outputs=["output: Tparams"], Tindices=INDEX_TYPES)
_GATHERED = ["params: Tparams", "indices: Tindices"]


@op("Gather", _GATHER, inputs=_GATHERED, attrs={"validate_indices": True})
def gather_v1(params: Value, indices: Value) -> Value:
    return gather(params, indices)


@op("GatherV2", _GATHER, inputs=[*_GATHERED, "axis: Taxis"], attrs={"batch_dims": 0}, constants=["axis"], Taxis=INDICES)
def gather_v2(params: Value, indices: Value, axis: Array, *, batch_dims: int) -> Value:
    require_rank("axis", axis, 0)
    return gather(params, indices, axis.item(), batch_dims)


def coordinates(indices: Value, shape: Sequence[Dim], bad_indices_policy: str = "") -> list[Value]:
    """Splits indices [..., depth] into a tensor for each of the first axes of `shape`, and checks their range."""
    require_choice("bad_indices_policy", bad_indices_policy, ("", "DEFAULT", "ERROR", "IGNORE"))
    fits = indices.shape[-1] <= len(shape)
    require(fits, f"indices of shape {list(indices.shape)} have too many entries for shape {list(shape)}")
    columns = hlo.unstack(indices, indices.rank - 1)
    if bad_indices_policy != "IGNORE":
        for axis, column in enumerate(columns):
            check_indices(column, shape[axis], f"for axis {axis} of shape {list(shape)}, index")
    return columns


@op("GatherNd", _GATHER, inputs=_GATHERED, attrs=BAD_INDICES_POLICY)
def gather_nd(params: Value, indices: Value, *, bad_indices_policy: str = "") -> Value:
    require_min_rank("params", params, 1)
    require_min_rank("indices", indices, 1)
    wanted = indices.shape[:-1]
    require(minimum(math.prod(wanted), 1) <= params.size, f"cannot gather from the empty shape {list(params.shape)}")
    columns = coordinates(indices, params.shape, bad_indices_policy)
    if not columns:
        return hlo.broadcast_to(params, wanted + params.shape)
    result = hlo.gather(params, columns)
    if bad_indices_policy == "IGNORE":
        for column, size in zip(columns, params.shape):
            inside = (column >= 0) & (hlo.convert(column, dtypes.I64) < size)
            inside = hlo.broadcast(inside, result.shape, range(len(wanted)))
            result = hlo.select(inside, result, hlo.zeros((), params.dtype))
    return result


@op(
    "UnravelIndex",
    inputs=["indices: Tidx", "dims: Tidx"],
    outputs=["output: Tidx"],
    attrs={"Tidx": I32},
    constants=["dims"],
    sizes=["dims"],
    Tidx=INDICES,
)
def unravel_index(indices: Value, dims: Array) -> Value:
    require_rank("indices", indices, 0, 1)
    require_rank("dims", dims, 1)
    require(indices.size, "indices must not be empty")
    sizes = size_vector("dims", dims)
    valid = all(size > 0 for size in sizes) and math.prod(sizes) <= int(dtypes.highest(indices.dtype))
    require(valid, f"dims must be positive, with a product that fits in {indices.dtype}, but is {sizes}")
    check_indices(indices, math.prod(sizes))
    column = (len(sizes), *[1] * indices.rank)
    strides = np.array([math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))], object).reshape(column)
    return hlo.remainder(indices / strides, dims.reshape(column))


def _count_leading(length: Dim, sought: Value, holds_at: Callable[[Value], Value]) -> Value:
    """Counts the leading positions at which a predicate holds, by a binary search for each element of `sought`."""

    def advanced(count: Value, step: int | Value) -> Value:
        return hlo.select(holds_at(count + (step - 1)), count + step, count)

    def halve(count: Value, left: Value) -> list[Value]:
        return [advanced(count, left - (left >> 1)), left >> 1]

    count = hlo.zeros(sought.shape, I32 if length < 2**31 else dtypes.I64)
    if not isinstance(length, int):
        return hlo.while_loop(lambda _, left: left > 0, halve, [count, hlo.constant(length, count.dtype)])[0]
    for bit in range(length.bit_length()):
        count = advanced(count, (length >> bit) - (length >> bit + 1))
    return count


def _bound(name: str, comes_before: Callable[[Value, Value], Value]) -> None:
    @op(
        name,
        inputs=["sorted_inputs: T", "values: T"],
        outputs=["output: out_type"],
        attrs={"out_type": I32},
        T=REALS,
        out_type=INDICES,
    )
    def lower(rows: Value, values: Value, *, out_type: DType) -> Value:
        require_rank("sorted_inputs", rows, 2)
        require_rank("values", values, 2)
        fits = rows.shape[0] == values.shape[0]
        require(fits, f"shapes {list(rows.shape)} and {list(values.shape)} must have the same number of rows")
        row = hlo.iota(I32, values.shape)
        count = _count_leading(rows.shape[1], values, lambda at: comes_before(hlo.gather(rows, [row, at]), values))
        return hlo.convert(count, out_type)


_bound("LowerBound", lambda entry, value: entry < value)
_bound("UpperBound", lambda entry, value: ~(value < entry))


@op("Bucketize", inputs=["input: T"], outputs=["output: int32"], T=INDICES | {F32, F64})
def bucketize(x: Value, *, boundaries: list[float]) -> Value:
    require(boundaries == sorted(boundaries), "the boundaries must be sorted")
    x = hlo.convert(x, F64 if x.dtype == F64 else F32)
    table = hlo.constant(np.array(boundaries, F32), x.dtype)
    return _count_leading(len(boundaries), x, lambda at: ~(x < hlo.gather(table, [at])))


@op(
    "BoostedTreesBucketize",
    inputs=["float_values: num_features * float32", "bucket_boundaries: num_features * float32"],
    outputs=["buckets: num_features * int32"],
)
def boosted_trees_bucketize(features: list[Value], boundaries: list[Value]) -> list[Value]:
    """Finds each value's first boundary that is not below it, or else the last. TensorFlow has dropped its kernel."""

    def buckets(x: Value, table: Value) -> Value:
        require_min_rank("float_values", x, 1)
        require_rank("bucket_boundaries", table, 1)
        require(x.size == x.shape[0], f"float_values must have one value a row, but has shape {list(x.shape)}")
        x = hlo.reshape(x, x.shape[:1])
        return hlo.convert(_count_leading(natural(table.size - 1), x, lambda at: hlo.gather(table, [at]) < x), I32)

    return list(map(buckets, features, boundaries))
