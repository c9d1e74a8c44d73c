"""Reductions over sorted segments, of which the last id gives the number."""

from __future__ import annotations

from collections.abc import Callable, Collection

import numpy as np

from tensorkiln.dtypes import FLOATS, I32, INDICES, INTEGERS, NUMBERS, REALS, Array, DType
from tensorkiln.ops.host_arrays import count, require_below
from tensorkiln.ops.operands import accumulator
from tensorkiln.ops.preconditions import require, require_min_rank, require_rank, require_shape
from tensorkiln.ops.registry import HostKernels
from tensorkiln.support import memory

host_op = HostKernels(__name__)

# What a segment's sum is divided by, given its size.
Divisor = Callable[[Array], Array]


def widen_array(values: Array) -> Array:
    """Converts `values` to the type in which to accumulate them."""
    return values.astype(accumulator(values.dtype), copy=False)


def divide(dividend: Array, divisor: Array) -> Array:
    """Divides as C does."""
    if dividend.dtype in INTEGERS:
        return (dividend - np.fmod(dividend, divisor)) // divisor
    return dividend / divisor


def _per_row(values: Array, rows: Array) -> Array:
    return values.astype(rows.dtype).reshape(-1, *[1] * (rows.ndim - 1))


def reduce_segments(
    combine: np.ufunc, rows: Array, ids: Array, segments: int | None = None, divisor: Divisor | None = None
) -> Array:
    require_min_rank("data", rows, 1)
    require_shape("segment_ids", ids, rows.shape[:1])
    require((ids[1:] >= ids[:-1]).all(), "segment_ids must not decrease")
    if segments is None:
        segments = int(ids.max(initial=-1)) + 1
    require_below("segment_ids", ids, segments)
    memory.require_array((segments, *rows.shape[1:]), rows.dtype)
    result = np.full((segments, *rows.shape[1:]), combine.identity or 0, rows.dtype)
    starts, wide = np.flatnonzero(np.diff(ids, prepend=-1)), widen_array(rows)
    totals = combine.reduceat(wide, starts, dtype=wide.dtype)
    if divisor:
        totals = divide(totals, _per_row(divisor(np.diff(starts, append=len(ids))), totals))
    result[ids[starts]] = totals
    return result


def _register_segment(name: str, combine: np.ufunc, types: Collection[DType], divisor: Divisor | None = None) -> None:
    @host_op(name, inputs=["data: T", "segment_ids: Tindices"], outputs=["output: T"], T=types, Tindices=INDICES)
    def segment(data: Array, segment_ids: Array) -> Array:
        return reduce_segments(combine, data, segment_ids, divisor=divisor)


_register_segment("SegmentSum", np.add, NUMBERS)
_register_segment("SegmentMean", np.add, NUMBERS, np.positive)
_register_segment("SegmentProd", np.multiply, NUMBERS)
_register_segment("SegmentMax", np.maximum, REALS)
_register_segment("SegmentMin", np.minimum, REALS)


_SELECTION = ["indices: Tidx", "segment_ids: Tsegmentids"]
_INDEX_TYPES = {"Tidx": I32, "Tsegmentids": I32}


def _register_sparse_segment(name: str, types: Collection[DType], divisor: Divisor | None) -> None:
    attrs = {**_INDEX_TYPES, "sparse_gradient": False}

    @host_op(name, inputs=["data: T", *_SELECTION], outputs=["output: T"], attrs=attrs, T=types)
    @host_op(
        f"{name}WithNumSegments",
        inputs=["data: T", *_SELECTION, "num_segments: Tnumsegments"],
        outputs=["output: T"],
        attrs={**attrs, "Tnumsegments": I32},
        T=types,
    )
    def forward(data: Array, indices: Array, segment_ids: Array, num_segments: Array | None = None) -> Array:
        require_min_rank("data", data, 1)
        require_rank("indices", indices, 1)
        require_below("indices", indices, len(data))
        memory.require_array((len(indices), *data.shape[1:]), data.dtype)
        segments = None if num_segments is None else count("num_segments", num_segments)
        return reduce_segments(np.add, data.take(indices, axis=0), segment_ids, segments, divisor)


def _register_sparse_segment_gradients(name: str, divisor: Divisor | None) -> None:
    @host_op(
        f"{name}GradV2",
        inputs=["grad: T", *_SELECTION, "dense_output_dim0: int32"],
        outputs=["output: T", "sorted_unique_indices: Tidx"],
        attrs=_INDEX_TYPES,
        T=FLOATS,
    )
    def sparse_gradient(grad: Array, indices: Array, segment_ids: Array, rows: Array) -> tuple[Array, Array]:
        require_min_rank("grad", grad, 1)
        require_shape("indices", indices, [indices.size])
        require_shape("segment_ids", segment_ids, [indices.size])
        require_below("indices", indices, count("output_dim0", rows))
        require_below("segment_ids", segment_ids, len(grad))
        memory.require_array((3, len(indices), *grad.shape[1:]), accumulator(grad.dtype))
        shares = widen_array(grad)[segment_ids]
        if divisor:
            _, segments, sizes = np.unique(segment_ids, return_inverse=True, return_counts=True)
            shares /= _per_row(divisor(sizes[segments]), shares)
        used, places = np.unique(indices, return_inverse=True)
        order = np.argsort(places, kind="stable")
        return reduce_segments(np.add, shares[order], places[order]).astype(grad.dtype), used

    @host_op(
        f"{name}Grad",
        inputs=["grad: T", *_SELECTION, "output_dim0: int32"],
        outputs=["output: T"],
        attrs=_INDEX_TYPES,
        T=FLOATS,
    )
    def dense_gradient(grad: Array, indices: Array, segment_ids: Array, rows: Array) -> Array:
        values, used = sparse_gradient(grad, indices, segment_ids, rows)
        return reduce_segments(np.add, values, used, rows.item())


for _kind, _types, _divisor in (("Sum", REALS, None), ("Mean", FLOATS, np.positive), ("SqrtN", FLOATS, np.sqrt)):
    _register_sparse_segment(f"SparseSegment{_kind}", _types, _divisor)
    _register_sparse_segment_gradients(f"SparseSegment{_kind}", _divisor)
