"""Ops that write or accumulate at indices."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import ALL, BOOL, I32, INDICES, NUMBERS, PLAIN, REALS, Array, DType
from tensorkiln.hlo import Shape, Value
from tensorkiln.hlo.sizes import is_late, minimum
from tensorkiln.ops.array.gather import BAD_INDICES_POLICY, coordinates
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.element_checks import check_values
from tensorkiln.ops.operands import INDEX_TYPES, check_indices, keep_larger, keep_smaller, shape_from
from tensorkiln.ops.preconditions import require, require_min_rank, require_rank, require_shape
from tensorkiln.ops.registry import LateLowerings, Lowerings, Signature

op = Lowerings(__name__)
late_op = LateLowerings(__name__)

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
    complaint = f"cannot update shape {list(x.shape)} at indices of shape {list(indices.shape)}"
    indices = indices if indices.rank > 1 else hlo.expand_dims(indices, 1)
    depth = int(indices.shape[-1])
    needed = indices.shape[:-1] + x.shape[depth:]
    # TensorFlow does not look at the shapes if there is nothing to do.
    if not (0 < depth <= x.rank and _may_match(updates.shape, needed)) and indices.size + updates.size == 0:
        return x
    require(depth and minimum(indices.size, 1) <= x.size, complaint)
    require_shape("updates", updates, needed)
    places = coordinates(indices, x.shape, bad_indices_policy)
    if combiner and x.dtype == dtypes.STRING:
        return _scatter_in_turn(x, places, updates, combiner)
    return hlo.scatter(x, places, updates, combiner)


def _may_match(a: Shape, b: Shape) -> bool:
    """Leaves out late sizes. Two that differ are not both 0, but a program would have to assume so."""
    return len(a) == len(b) and all(is_late(x, y) or x == y for x, y in zip(a, b))


def _scatter_in_turn(
    x: Value, places: Sequence[Value], updates: Value, combiner: Callable[[Value, Value], Value]
) -> Value:
    """Combines outside the scatter, whose kernel can only move strings."""
    count = places[0].size
    flat = [hlo.reshape(place, [count]) for place in places]
    rows = hlo.reshape(updates, [count, *x.shape[len(places) :]])

    def update(i: Value, state: Value) -> Value:
        at = [hlo.gather(place, [i]) for place in flat]
        return hlo.scatter(state, at, combiner(hlo.gather(state, at), hlo.gather(rows, [i])))

    return hlo.for_loop(count, update, [x])[0]


def _accumulate(old: Value, update: Value) -> Value:
    return old | update if old.dtype == BOOL else old + update


_UPDATES = ["indices: Tindices", "updates: T"]
_SCATTER_ND = Signature(outputs=["output: T"], attrs=BAD_INDICES_POLICY, Tindices=INDEX_TYPES)


@op("ScatterNd", _SCATTER_ND, inputs=[*_UPDATES, "shape: Tindices"], constants=["shape"], sizes=["shape"])
def scatter_into_zeros(indices: Value, updates: Value, shape: Array, *, bad_indices_policy: str) -> Value:
    zeros = hlo.zeros(shape_from("shape", shape), updates.dtype)
    return scatter_nd(zeros, indices, updates, _accumulate, bad_indices_policy)


def _tensor_scatter(name: str, combiner: Combiner, types: Collection[DType], target: str = "tensor") -> None:
    @op(name, _SCATTER_ND, inputs=[f"{target}: T", *_UPDATES], T=types)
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


def _stitched_rows(indices: Sequence[Value | Array], data: Sequence[Value]) -> list[Value]:
    """Gives each piece of the data one axis in the place of those of its indices."""
    require(data, "needs at least one tensor")
    row = data[0].shape[len(indices[0].shape) :]
    for positions, piece in zip(indices, data):
        require_shape("data", piece, (*positions.shape, *row))
    return [hlo.reshape(piece, (positions.size, *row)) for positions, piece in zip(indices, data)]


_STITCH = Signature(inputs=["indices: N * int32", "data: N * T"], outputs=["merged: T"], constants=["indices"])


@op("DynamicStitch", _STITCH)
@op("ParallelDynamicStitch", _STITCH)
def dynamic_stitch(indices: list[Array], data: list[Value]) -> Value:
    rows = _stitched_rows(indices, data)
    targets = np.concatenate([positions.ravel() for positions in indices])
    require(targets.min(initial=0) >= 0, f"index {targets.min(initial=0)} is negative")
    shape = int(targets.max(initial=-1)) + 1, *rows[0].shape[1:]
    # Gradients compute shapes with this op, and a gather keeps their sizes open. The last row for a place wins.
    places, from_end = np.unique(targets[::-1], return_index=True)
    sources = hlo.constant(len(targets) - 1 - from_end, I32)
    merged = hlo.gather(hlo.concatenate(rows, 0), [sources])
    if len(places) == shape[0]:
        return merged
    return hlo.scatter(hlo.zeros(shape, merged.dtype), [hlo.constant(places)], merged)


@late_op("DynamicStitch")
@late_op("ParallelDynamicStitch")
def dynamic_stitch_from_data(indices: list[Value], data: list[Value], *, context: LoweringContext) -> Value:
    rows, last = _stitched_rows(indices, data), hlo.constant(-1, I32)
    for number, positions in enumerate(indices):
        check_values(positions >= 0, f"indices[{number}]", positions, "which is negative")
        last = hlo.maximum(last, hlo.reduce_max(positions))
    count = context.late_size(hlo.convert(last, dtypes.I64) + 1, sum(x.size for x in indices))
    merged = hlo.zeros((count, *rows[0].shape[1:]), rows[0].dtype)
    for positions, piece in zip(indices, rows):
        merged = hlo.scatter(merged, [hlo.reshape(positions, [positions.size])], piece)
    return merged


@op("InvertPermutation", inputs=["x: T"], outputs=["y: T"], attrs={"T": I32}, T=INDICES)
def invert_permutation(x: Value) -> Value:
    require_rank("x", x, 1)
    inverse = hlo.scatter(hlo.full_like(x, -1), [x], hlo.iota(x.dtype, x.shape))
    hlo.check(hlo.reduce_all(inverse >= 0), f"x must hold each number in [0, {x.size}) once")
    return inverse
