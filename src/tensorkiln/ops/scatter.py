"""Ops that write or accumulate at indices."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import ALL, BOOL, I32, INDICES, NUMBERS, PLAIN, REALS, Array, DType
from tensorkiln.hlo import Operand, Shape, Value
from tensorkiln.ops.gather import BAD_INDICES_POLICY, INDEX_TYPES, coordinates
from tensorkiln.ops.operands import (
    check_indices,
    highest_finite,
    int_scalar,
    keep_larger,
    keep_smaller,
    lowest_finite,
    shape_from,
    valid_shape,
)
from tensorkiln.ops.preconditions import require, require_min_rank, require_rank, require_shape
from tensorkiln.ops.registry import host_op, op

# Takes the old element and the update. None overwrites.
Combiner = Callable[[Value, Value], Value] | None


def scatter_rows(x: Value, indices: Value, updates: Value, combiner: Combiner = None) -> Value:
    """Updates `x[indices]`, as ScatterAdd and its kin do. A scalar update applies to every element."""
    require_min_rank("the tensor", x, 1)
    shape = indices.shape + x.shape[1:]
    if updates.rank:
        require_shape("updates", updates, shape)
    check_indices(indices, x.shape[0])
    return hlo.scatter(x, [indices], hlo.broadcast_to(updates, shape), combiner)


def scatter_nd(
    x: Value, indices: Value, updates: Value, combiner: Combiner = None, bad_indices_policy: str = ""
) -> Value:
    """Updates the slices of `x` that indices [..., depth] name. A vector of indices has depth 1."""
    require_min_rank("the tensor", x, 1)
    require_min_rank("indices", indices, 1)
    if not indices.size and not updates.size:
        return x
    require(x.size and indices.size, f"cannot update shape {list(x.shape)} at indices of shape {list(indices.shape)}")
    indices = indices if indices.rank > 1 else hlo.expand_dims(indices, 1)
    require_shape("updates", updates, indices.shape[:-1] + x.shape[indices.shape[-1] :])
    return hlo.scatter(x, coordinates(indices, x.shape, bad_indices_policy), updates, combiner)


def _accumulate(old: Value, update: Value) -> Value:
    return old | update if old.dtype == BOOL else old + update


_UPDATES = ["indices: Tindices", "updates: T"]
_SCATTER_ND = {"outputs": ["output: T"], "attrs": BAD_INDICES_POLICY, "Tindices": INDEX_TYPES}


@op("ScatterNd", inputs=[*_UPDATES, "shape: Tindices"], constants=["shape"], **_SCATTER_ND)
def scatter_into_zeros(indices: Value, updates: Value, shape: Array, *, bad_indices_policy: str) -> Value:
    zeros = hlo.zeros(shape_from("shape", shape), updates.dtype)
    return scatter_nd(zeros, indices, updates, _accumulate, bad_indices_policy)


def _tensor_scatter(name: str, combiner: Combiner, types: Collection[DType], target: str = "tensor") -> None:
    @op(name, inputs=[f"{target}: T", *_UPDATES], T=types, **_SCATTER_ND)
    def lower(x: Value, indices: Value, updates: Value, *, bad_indices_policy: str) -> Value:
        return scatter_nd(x, indices, updates, combiner, bad_indices_policy)


_tensor_scatter("TensorScatterUpdate", None, ALL)
_tensor_scatter("TensorScatterAdd", _accumulate, PLAIN)
_tensor_scatter("TensorScatterSub", hlo.subtract, NUMBERS)
_tensor_scatter("TensorScatterMax", keep_larger, REALS)
_tensor_scatter("TensorScatterMin", keep_smaller, REALS)
_tensor_scatter("ScatterNdNonAliasingAdd", _accumulate, PLAIN, "input")


def _inplace(name: str, combiner: Combiner) -> None:
    @op(name, inputs=["x: T", "i: int32", "v: T"], outputs=["y: T"])
    def lower(x: Value, rows: Value, updates: Value) -> Value:
        require_min_rank("x", x, 1)
        require_rank("i", rows, 1)
        count = x.shape[0]
        return hlo.scatter(x, [hlo.remainder(hlo.remainder(rows, count) + count, count)], updates, combiner)


_inplace("InplaceUpdate", None)
_inplace("InplaceAdd", _accumulate)
_inplace("InplaceSub", hlo.subtract)


def _segment_reduction(
    kind: str, combiner: Combiner, identity: Callable[[DType], Operand], types: Collection[DType]
) -> None:
    signature = {
        "inputs": ["data: T", "segment_ids: Tindices", "num_segments: Tnumsegments"],
        "outputs": ["output: T"],
        "attrs": {"Tnumsegments": I32},
        "constants": ["num_segments"],
        "T": types,
        "Tindices": INDEX_TYPES,
    }

    @op(f"Segment{kind}V2", **signature)
    def dropping(data: Value, ids: Value, num_segments: Array) -> Value:
        fits = data.shape[: ids.rank] == ids.shape
        require(fits, f"the shape of data, {list(data.shape)}, must start with that of segment_ids, {list(ids.shape)}")
        shape = valid_shape("the result's shape", [int_scalar("num_segments", num_segments), *data.shape[ids.rank :]])
        return hlo.scatter(hlo.full(shape, identity(data.dtype), data.dtype), [ids], data, combiner)

    @op(f"UnsortedSegment{kind}", **signature)
    def checking(data: Value, ids: Value, num_segments: Array) -> Value:
        result = dropping(data, ids, num_segments)
        if data.size:  # negative ids are dropped
            largest, count = hlo.convert(hlo.reduce_max(ids), dtypes.I64), result.shape[0]
            hlo.check(largest < count, "segment id ", largest, f" is out of range [0, {count})")
        return result


_segment_reduction("Sum", hlo.add, lambda dtype: 0, NUMBERS)
_segment_reduction("Prod", hlo.multiply, lambda dtype: 1, NUMBERS)
_segment_reduction("Max", hlo.maximum, lowest_finite, REALS)
_segment_reduction("Min", hlo.minimum, highest_finite, REALS)


def _stitching(indices: list[Array], data: Sequence[Value | Array]) -> tuple[Array, Shape]:
    """Where each row of all the data goes, and the shape of the result."""
    require(data, "needs at least one tensor")
    row = data[0].shape[indices[0].ndim :]
    for positions, piece in zip(indices, data):
        require_shape("data", piece, positions.shape + row)
    targets = np.concatenate([positions.ravel() for positions in indices])
    require(targets.min(initial=0) >= 0, f"index {targets.min(initial=0)} is negative")
    return targets, (int(targets.max(initial=-1)) + 1, *row)


_STITCH = {"inputs": ["indices: N * int32", "data: N * T"], "outputs": ["merged: T"], "constants": ["indices"]}


@op("DynamicStitch", **_STITCH)
@op("ParallelDynamicStitch", **_STITCH)
def dynamic_stitch(indices: list[Array], data: list[Value]) -> Value:
    targets, shape = _stitching(indices, data)
    rows = hlo.concatenate([hlo.reshape(piece, (at.size, *shape[1:])) for at, piece in zip(indices, data)], 0)
    return hlo.scatter(hlo.zeros(shape, rows.dtype), [hlo.constant(targets)], rows)


@host_op("DynamicStitch")
@host_op("ParallelDynamicStitch")
def dynamic_stitch_on_host(indices: list[Array], data: list[Array]) -> Array:
    merged = dtypes.zeros(_stitching(indices, data)[1], data[0].dtype)
    for positions, piece in zip(indices, data):
        merged[positions.ravel()] = piece.reshape((positions.size, *merged.shape[1:]))
    return merged


@op("InvertPermutation", inputs=["x: T"], outputs=["y: T"], attrs={"T": I32}, T=INDICES)
def invert_permutation(x: Value) -> Value:
    require_rank("x", x, 1)
    inverse = hlo.scatter(hlo.full_like(x, -1), [x], hlo.iota(x.dtype, x.shape))
    hlo.check(hlo.reduce_all(inverse >= 0), f"x must hold each number in [0, {x.size}) once")
    return inverse


@op(
    "SparseToDense",
    inputs=["sparse_indices: Tindices", "output_shape: Tindices", "sparse_values: T", "default_value: T"],
    outputs=["dense: T"],
    attrs={"validate_indices": True},
    constants=["output_shape"],
    Tindices=INDICES,
)
def sparse_to_dense(
    indices: Value, output_shape: Array, values: Value, default: Value, *, validate_indices: bool
) -> Value:
    require_rank("sparse_indices", indices, 0, 1, 2)
    require_rank("default_value", default, 0)
    count, depth = (*indices.shape, 1, 1)[:2]
    require_shape("output_shape", output_shape, [depth])
    if values.rank:
        require_shape("sparse_values", values, [count])
    shape = shape_from("output_shape", output_shape)
    position = hlo.zeros([count], dtypes.I64)
    for column, size in zip(coordinates(hlo.reshape(indices, [count, depth]), shape), shape):
        position = position * size + hlo.convert(column, dtypes.I64)
    if validate_indices and count > 1:
        increasing = hlo.slice_axis(position, 0, 0, count - 1) < hlo.slice_axis(position, 0, 1, count)
        hlo.check(hlo.reduce_all(increasing), "an index is repeated or out of order")
    flat = hlo.scatter(hlo.broadcast_to(default, [math.prod(shape)]), [position], hlo.broadcast_to(values, [count]))
    return hlo.reshape(flat, shape)


def _bincount(numbers: Value, size: Array, weights: Value, rows: Shape, binary: bool) -> Value:
    """Counts, for the whole of `numbers` or for each of its `rows`. Numbers from `size` up are dropped."""
    require_rank("size", size, 0)
    bins = hlo.zeros(valid_shape("size", [*rows, size.item()]), weights.dtype)
    if weights.size:
        require_shape("weights", weights, numbers.shape)
    hlo.check(hlo.reduce_all(numbers >= 0), "the input must not be negative")
    updates = weights if weights.size and not binary else hlo.full(numbers.shape, 1, weights.dtype)
    indices = [hlo.iota(I32, numbers.shape), numbers] if rows else [numbers]
    return hlo.scatter(bins, indices, updates, None if binary else hlo.add)


@op("Bincount", inputs=["arr: int32", "size: int32", "weights: T"], outputs=["bins: T"], constants=["size"], T=NUMBERS)
def bincount(numbers: Value, size: Array, weights: Value) -> Value:
    return _bincount(hlo.reshape(numbers, [numbers.size]), size, hlo.reshape(weights, [weights.size]), (), binary=False)


@op(
    "DenseBincount",
    inputs=["input: Tidx", "size: Tidx", "weights: T"],
    outputs=["output: T"],
    attrs={"binary_output": False},
    constants=["size"],
    T=NUMBERS,
    Tidx=INDICES,
)
def dense_bincount(numbers: Value, size: Array, weights: Value, *, binary_output: bool) -> Value:
    require_rank("the input", numbers, 0, 1, 2)
    return _bincount(numbers, size, weights, numbers.shape[:-1], binary_output)


@op(
    "HistogramFixedWidth",
    inputs=["values: T", "value_range: T", "nbins: int32"],
    outputs=["out: dtype"],
    attrs={"dtype": I32},
    constants=["nbins"],
    T=REALS,
    dtype=INDICES,
)
def histogram_fixed_width(values: Value, value_range: Value, nbins: Array, *, dtype: DType) -> Value:
    require_shape("value_range", value_range, [2])
    count = int_scalar("nbins", nbins)
    require(count > 0, f"nbins must be positive, but is {count}")
    values, bounds = hlo.convert(values, dtypes.F64), hlo.convert(value_range, dtypes.F64)
    low, high = hlo.index_axis(bounds, 0, 0), hlo.index_axis(bounds, 0, 1)
    hlo.check(low < high, "value_range must be increasing, but goes from ", low, " to ", high)
    hlo.check(~hlo.reduce_any(hlo.is_nan(values)), "the values must not be NaN")
    bins = hlo.convert(hlo.clamp((values - low) / (high / count - low / count), 0, count - 1), I32)
    return hlo.scatter(hlo.zeros([count], dtype), [bins], hlo.full(bins.shape, 1, dtype), hlo.add)
