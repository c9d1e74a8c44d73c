"""Reductions over sorted segments, of which the last id gives the number."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import FLOATS, I32, I64, INDICES, NUMBERS, REALS, Array, DType
from tensorkiln.hlo import Dim, Value
from tensorkiln.hlo.ir import View
from tensorkiln.hlo.primitives import Gather
from tensorkiln.hlo.routines.segments import Combination, ReduceSegments
from tensorkiln.hlo.sizes import natural
from tensorkiln.ops.array.masks import true_positions
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.element_checks import check_below, check_values
from tensorkiln.ops.operands import valid_shape, widen
from tensorkiln.ops.preconditions import require_min_rank, require_rank, require_shape
from tensorkiln.ops.registry import Lowerings, Signature

op = Lowerings(__name__, cpu_only=True)

# What a segment's sum is divided by, given its size.
Divisor = Callable[[Value], Value]


def _unchanged(sizes: Value) -> Value:
    return sizes


def _per_row(values: Value, rows: Value) -> Value:
    return hlo.broadcast(values, rows.shape, [0])


def reduce_segments(
    combination: Combination, rows: Value, ids: Value, count: Dim, picks: Value | None = None
) -> tuple[Value, Value]:
    """Reduces `rows`, or those at `picks`, by sorted ids. Returns the widened totals, and each segment's size."""
    if rows.dtype in dtypes.COMPLEX:
        parts = hlo.stack([hlo.real(rows), hlo.imag(rows)], rows.rank)
        totals, sizes = reduce_segments(Combination.SUM, parts, ids, count, picks)
        if combination is Combination.SUM:
            return hlo.make_complex(*hlo.unstack(totals, rows.rank)), sizes
        factors = rows if picks is None else hlo.gather(rows, [picks])
        return hlo.scatter(hlo.full(totals.shape[:-1], 1, rows.dtype), [ids], factors, hlo.multiply), sizes
    if isinstance(rows, Gather) and rows.axis == 0 and len(rows.operands) == 2:
        table, index = rows.operands
        # A look-up of embeddings gathers first, and those rows need never be written.
        if index.rank == 1 and index.dtype in dtypes.SIGNED and not isinstance(table, View):
            rows, picks = table, index if picks is None else hlo.gather(index, [picks])
    matrix = hlo.reshape(rows, (rows.shape[0], math.prod(rows.shape[1:])))
    totals, sizes = ReduceSegments((matrix, ids, *([] if picks is None else [picks])), combination, count).unpack()
    return hlo.reshape(totals, (count, *rows.shape[1:])), sizes


def _previous(x: Value, first: int) -> Value:
    return hlo.pad(x, first, [1], [-1])


def _segment_count(ids: Value, given: Array | None, context: LoweringContext) -> Dim:
    """Checks the ids, and returns the number of segments."""
    check_values(ids >= 0, "segment_ids", ids, "but segment ids must be >= 0")
    check_values(ids >= _previous(ids, 0), "segment_ids", ids, "so the segment ids are not increasing")
    if given is not None:
        count = _count("num_segments", given)
        check_below("segment_ids", ids, count)
        return count
    last = hlo.reduce_max(hlo.slice_axis(ids, 0, natural(ids.size - 1), ids.size))
    end = hlo.clamp(hlo.convert(last, I64), -1, dtypes.highest(I64) - 1) + 1
    return context.late_size(end, ids.size, key=("segments", ids))


def _count(name: str, given: Array) -> Dim:
    require_rank(name, given, 0)
    return valid_shape(name, [given.item()])[0]


def _divided(rows: Value, sizes: Value, divisor: Divisor | None) -> Value:
    if divisor is None:
        return rows
    divisors = _per_row(divisor(hlo.convert(hlo.maximum(sizes, 1), dtypes.real_part(rows.dtype))), rows)
    if rows.dtype in dtypes.COMPLEX:
        return hlo.make_complex(hlo.real(rows) / divisors, hlo.imag(rows) / divisors)
    return rows / divisors


def _register_segment(
    name: str, combination: Combination, types: Collection[DType], divisor: Divisor | None = None
) -> None:
    @op(name, inputs=["data: T", "segment_ids: Tindices"], outputs=["output: T"], T=types, Tindices=INDICES)
    def segment(data: Value, segment_ids: Value, *, context: LoweringContext) -> Value:
        require_min_rank("data", data, 1)
        require_shape("segment_ids", segment_ids, data.shape[:1])
        totals, sizes = reduce_segments(combination, data, segment_ids, _segment_count(segment_ids, None, context))
        if combination in (Combination.MAXIMUM, Combination.MINIMUM):
            totals = hlo.select(_per_row(sizes > 0, totals), totals, 0)
        return hlo.convert(_divided(totals, sizes, divisor), data.dtype)


_register_segment("SegmentSum", Combination.SUM, NUMBERS)
_register_segment("SegmentMean", Combination.SUM, NUMBERS, _unchanged)
_register_segment("SegmentProd", Combination.PRODUCT, NUMBERS)
_register_segment("SegmentMax", Combination.MAXIMUM, REALS)
_register_segment("SegmentMin", Combination.MINIMUM, REALS)


_SELECTION = ["indices: Tidx", "segment_ids: Tsegmentids"]
_INDEX_TYPES = Signature(attrs={"Tidx": I32, "Tsegmentids": I32})


def _check_selection(indices: Value, segment_ids: Value, rows: Dim) -> None:
    require_rank("indices", indices, 1)
    require_shape("segment_ids", segment_ids, indices.shape)
    check_below("indices", indices, rows)


def _register_sparse_segment(name: str, types: Collection[DType], divisor: Divisor | None) -> None:
    shared = Signature(
        _INDEX_TYPES, inputs=["data: T", *_SELECTION], outputs=["output: T"], attrs={"sparse_gradient": False}, T=types
    )

    @op(name, shared)
    @op(
        f"{name}WithNumSegments",
        shared,
        inputs=["num_segments: Tnumsegments"],
        attrs={"Tnumsegments": I32},
        constants=["num_segments"],
        sizes=["num_segments"],
    )
    def forward(
        data: Value, indices: Value, segment_ids: Value, num_segments: Array | None = None, *, context: LoweringContext
    ) -> Value:
        require_min_rank("data", data, 1)
        _check_selection(indices, segment_ids, data.shape[0])
        count = _segment_count(segment_ids, num_segments, context)
        totals, sizes = reduce_segments(Combination.SUM, data, segment_ids, count, indices)
        return hlo.convert(_divided(totals, sizes, divisor), data.dtype)


def _register_sparse_segment_gradients(name: str, divisor: Divisor | None) -> None:
    def signature(rows: str) -> Signature:
        inputs = ["grad: T", *_SELECTION, f"{rows}: int32"]
        return Signature(_INDEX_TYPES, inputs=inputs, outputs=["output: T"], constants=[rows], sizes=[rows], T=FLOATS)

    def shares(grad: Value, indices: Value, segment_ids: Value, rows: Dim) -> Value:
        """Returns what each segment hands to each of its rows."""
        require_min_rank("grad", grad, 1)
        _check_selection(indices, segment_ids, rows)
        check_below("segment_ids", segment_ids, grad.shape[0])
        sizes = hlo.scatter(hlo.zeros(grad.shape[:1], I64), [segment_ids], hlo.full(indices.shape, 1, I64), hlo.add)
        return _divided(widen(grad), sizes, divisor)

    @op(f"{name}Grad", signature("output_dim0"))
    def dense_gradient(grad: Value, indices: Value, segment_ids: Value, given: Array) -> Value:
        rows = _count("output_dim0", given)
        updates = hlo.gather(shares(grad, indices, segment_ids, rows), [segment_ids])
        totals = hlo.scatter(hlo.zeros((rows, *grad.shape[1:]), updates.dtype), [indices], updates, hlo.add)
        return hlo.convert(totals, grad.dtype)

    @op(f"{name}GradV2", signature("dense_output_dim0"), outputs=["sorted_unique_indices: Tidx"])
    def sparse_gradient(
        grad: Value, indices: Value, segment_ids: Value, given: Array, *, context: LoweringContext
    ) -> tuple[Value, Value]:
        table = shares(grad, indices, segment_ids, _count("dense_output_dim0", given))
        indices, picks = hlo.sort([indices, segment_ids], lambda left, right, *_: left < right)
        is_first = indices > _previous(indices, -1)
        used = hlo.gather(indices, [true_positions(is_first, context)])
        places = hlo.scan(hlo.convert(is_first, I64), 0, hlo.add) - 1
        return hlo.convert(reduce_segments(Combination.SUM, table, places, used.size, picks)[0], grad.dtype), used


for _kind, _types, _divisor in (("Sum", REALS, None), ("Mean", FLOATS, _unchanged), ("SqrtN", FLOATS, hlo.sqrt)):
    _register_sparse_segment(f"SparseSegment{_kind}", _types, _divisor)
    _register_sparse_segment_gradients(f"SparseSegment{_kind}", _divisor)
