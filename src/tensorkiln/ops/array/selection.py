"""Ops that pick elements out by their values, so that the size of the result depends on the data."""

from __future__ import annotations

import math
from collections.abc import Hashable

import numpy as np

from tensorkiln.dtypes import ALL, BOOL, I32, I64, INDICES, REALS, STRING, Array, DType
from tensorkiln.ops.host_arrays import ARRAY_OVERHEAD, require_below, vector
from tensorkiln.ops.operands import normalize_axis
from tensorkiln.ops.preconditions import require_rank, require_shape
from tensorkiln.ops.registry import HostKernels, Signature
from tensorkiln.support import memory

host_op = HostKernels(__name__)

_UNIQUE_TYPES = Signature(T=REALS | {BOOL, STRING}, out_idx=INDICES)
_WHOLE = Signature(_UNIQUE_TYPES, inputs=["x: T"], attrs={"out_idx": I32})
_ALONG_AXIS = Signature(_UNIQUE_TYPES, inputs=["x: T", "axis: Taxis"], attrs={"Taxis": I64, "out_idx": I32})


@host_op("Unique", _WHOLE, outputs=["y: T", "idx: out_idx"])
@host_op("UniqueV2", _ALONG_AXIS, outputs=["y: T", "idx: out_idx"])
def unique(x: Array, axis: Array | None = None, *, out_idx: DType) -> tuple[Array, Array]:
    if axis is None or axis.shape == (0,):
        require_rank("x", x, 1)
        along = 0
    else:
        require_shape("axis", axis, [1])
        along = normalize_axis(axis.item(), x.ndim)
    slices = np.moveaxis(x, along, 0)
    if x.ndim > 1:
        memory.require(len(slices) * ARRAY_OVERHEAD)  # Even an empty slice becomes a list.
    keys = x.tolist() if x.ndim == 1 else map(tuple, slices.reshape(len(slices), math.prod(slices.shape[1:])).tolist())
    numbers: dict[Hashable, int] = {}
    idx = np.array([numbers.setdefault(key, len(numbers)) for key in keys], out_idx)
    first_seen = np.flatnonzero(np.diff(np.maximum.accumulate(idx), prepend=-1))
    return x.take(first_seen, along), idx


@host_op("UniqueWithCounts", _WHOLE, outputs=["y: T", "idx: out_idx", "count: out_idx"])
@host_op("UniqueWithCountsV2", _ALONG_AXIS, outputs=["y: T", "idx: out_idx", "count: out_idx"])
def unique_with_counts(x: Array, axis: Array | None = None, *, out_idx: DType) -> tuple[Array, Array, Array]:
    y, idx = unique(x, axis, out_idx=out_idx)
    return y, idx, np.bincount(idx).astype(out_idx)


@host_op(
    "ListDiff",
    inputs=["x: T", "y: T"],
    outputs=["out: T", "idx: out_idx"],
    attrs={"out_idx": I32},
    T=REALS | {STRING},
    out_idx=INDICES,
)
def list_diff(x: Array, y: Array, *, out_idx: DType) -> tuple[Array, Array]:
    require_rank("x", x, 1)
    require_rank("y", y, 1)
    kept = np.flatnonzero(~vector(map(set(y.tolist()).__contains__, x.tolist()), BOOL))
    return x[kept], kept.astype(out_idx)


@host_op("DynamicPartition", inputs=["data: T", "partitions: int32"], outputs=["outputs: num_partitions * T"], T=ALL)
def dynamic_partition(data: Array, partitions: Array, *, num_partitions: int) -> list[Array]:
    require_shape("partitions", partitions, data.shape[: partitions.ndim])
    require_below("partitions", partitions, num_partitions)
    memory.require(num_partitions * ARRAY_OVERHEAD)
    rows, parts = data.reshape(partitions.size, *data.shape[partitions.ndim :]), partitions.ravel()
    stops = np.cumsum(np.bincount(parts, minlength=num_partitions))
    return np.split(rows[np.argsort(parts, kind="stable")], stops[:-1])
