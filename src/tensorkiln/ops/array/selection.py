"""Ops that pick elements out by their values, so that the size of the result depends on the data."""

from __future__ import annotations

import numpy as np

from tensorkiln.dtypes import ALL, BOOL, I32, INDICES, REALS, STRING, Array, DType
from tensorkiln.ops.host_arrays import ARRAY_OVERHEAD, require_below, vector
from tensorkiln.ops.preconditions import require_rank, require_shape
from tensorkiln.ops.registry import HostKernels
from tensorkiln.support import memory

host_op = HostKernels(__name__)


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
