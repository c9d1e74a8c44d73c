"""Ops that move the entries of sparse tensors about."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorkiln import hlo
from tensorkiln.dtypes import ALL, F64, I64, INDICES, NUMBERS, Array
from tensorkiln.hlo import Dim, Value
from tensorkiln.hlo.routines.selection import FindTrue
from tensorkiln.hlo.sizes import at_most, exact_quotient, identical, natural
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.element_checks import check_below, check_each, listed
from tensorkiln.ops.operands import normalize_axis, shape_from, widened
from tensorkiln.ops.preconditions import require, require_rank, require_shape
from tensorkiln.ops.registry import Lowerings, Signature
from tensorkiln.ops.sparse.entries import Entries, all_of, flat_positions_of, joined, scalars
from tensorkiln.ops.sparse.rows import Partition, count_rows, size_from
from tensorkiln.ops.sparse.tensors import sparse_arguments

op = Lowerings(__name__, cpu_only=True)
portable_op = Lowerings(__name__)


@portable_op(
    "SparseToDense",
    inputs=["sparse_indices: Tindices", "output_shape: Tindices", "sparse_values: T", "default_value: T"],
    outputs=["dense: T"],
    attrs={"validate_indices": True},
    constants=["output_shape"],
    sizes=["output_shape"],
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
    shape, values = shape_from("output_shape", output_shape), hlo.broadcast_to(values, [count])
    entries = Entries.bounded(hlo.reshape(indices, [count, len(shape)]), values, hlo.constant(list(shape), I64))
    position = flat_positions_of(entries.columns, entries.sizes, count)
    if validate_indices and not at_most(count, 1):
        pairs = natural(count - 1)
        increasing = hlo.slice_axis(position, 0, 0, pairs) < hlo.slice_axis(position, 0, count - pairs, count)
        check_each(increasing, lambda i: (*entries.shown(i + 1), ", which is repeated or out of order"))
    return hlo.reshape(hlo.scatter(hlo.broadcast_to(default, [math.prod(shape)]), [position], values), shape)


@op(
    "SparseReorder",
    inputs=sparse_arguments("input_"),
    outputs=sparse_arguments("output_")[:2],
    host_memory=["input_shape"],
    T=ALL,
)
def sparse_reorder(indices: Value, values: Value, shape: Value) -> tuple[Value, Value]:
    return Entries.checked(indices, values, shape).ordered().parts()[:2]


def _product(sizes: Sequence[Value]) -> Value:
    return math.prod(sizes[1:], start=sizes[0]) if sizes else hlo.constant(1, I64)


def _fits(sizes: Sequence[Value]) -> Value:
    """Tells whether this is a shape whose elements can be counted."""
    count = math.prod((hlo.convert(size, F64) for size in sizes), start=hlo.constant(1, F64))
    return all_of([*(size >= 0 for size in sizes), count <= 2.0**63, _product(sizes) >= 0])


def _resolved(old: list[Dim], new: list[Dim]) -> list[Dim] | None:
    """Puts a size in the place of -1, if one formula serves all calls."""
    given = [size for size in new if not identical(size, -1)]
    if len(new) > len(given) + 1 or not all(at_most(0, size) for size in [*old, *given]):
        return None
    if len(given) == len(new):
        return new
    missing = None if identical(math.prod(given), 0) else exact_quotient(math.prod(old), math.prod(given))
    return None if missing is None else [missing if identical(size, -1) else size for size in new]


@op(
    "SparseReshape",
    inputs=["input_indices: int64", "input_shape: int64", "new_shape: int64"],
    outputs=["output_indices: int64", "output_shape: int64"],
    host_memory=["input_shape", "new_shape"],
)
def sparse_reshape(indices: Value, shape: Value, new_shape: Value, *, context: LoweringContext) -> tuple[Value, Value]:
    require_rank("input_indices", indices, 2)
    require_shape("input_shape", shape, indices.shape[1:])
    count, old, wanted = indices.shape[0], scalars("input_shape", shape), scalars("new_shape", new_shape)
    is_missing = [hlo.equal(size, -1) for size in wanted]
    total, given = _product(old), _product([hlo.select(x, 1, size) for x, size in zip(is_missing, wanted)])
    new = [hlo.select(x, total / given, size) for x, size in zip(is_missing, wanted)]
    missing = sum((hlo.convert(x, I64) for x in is_missing), hlo.constant(0, I64))
    holds = _fits(old) & _fits(new) & hlo.equal(_product(new), total) & (missing <= hlo.minimum(given, 1))
    hlo.check(holds, "cannot reshape a sparse tensor of shape ", *listed(old), " to ", *listed(wanted))

    before, after = (context.known(x, may_be_open=True) for x in (shape, new_shape))
    if before is not None and after is not None and (sizes := _resolved(before.tolist(), after.tolist())) is not None:
        if identical(tuple(sizes), tuple(before.tolist())):
            return indices, shape
        new = [hlo.constant(size, I64) for size in sizes]
    is_same = all_of(list(map(hlo.equal, old, new))) if len(old) == len(new) else hlo.constant(False)
    has_room = is_same | (total > 0) | hlo.equal(hlo.constant(count, I64), 0)
    hlo.check(has_room, "a sparse tensor of shape ", *listed(old), " cannot have entries")

    columns = hlo.unstack(hlo.reshape(indices, [count, len(old)]), 1)
    moved = [flat_positions_of(columns, old, count)][: len(new)]
    for size in new[:0:-1]:
        outer = moved[0] / size
        moved[:1] = outer, moved[0] - outer * size
    if len(old) == len(new):  # Indices out of range stay as they are.
        moved = [hlo.select(is_same, *choices) for choices in zip(columns, moved)]
    return joined(moved, [count]), joined(new)


@op(
    "SparseConcat",
    inputs=["indices: N * int64", "values: N * T", "shapes: N * int64"],
    outputs=sparse_arguments("output_"),
    host_memory=["shapes"],
    T=ALL,
)
def sparse_concat(
    indices: list[Value], values: list[Value], shapes: list[Value], *, concat_dim: int
) -> tuple[Value, ...]:
    require(shapes, "needs at least one input")
    parts = list(map(Entries.checked, indices, values, shapes))
    first, offset, moved = parts[0].sizes, hlo.constant(0, I64), []
    axis = normalize_axis(concat_dim, len(first))
    for part in parts:
        require(len(part.sizes) == len(first), f"the inputs have ranks {len(first)} and {len(part.sizes)}")
        fits = all_of([hlo.equal(a, b) for at, (a, b) in enumerate(zip(first, part.sizes)) if at != axis])
        hlo.check(fits, "shapes ", *listed(first), " and ", *listed(part.sizes), f" differ beyond axis {axis}")
        moved.append(part.indices + hlo.select(hlo.equal(hlo.iota(I64, [len(first)]), axis), offset, 0))
        offset += part.sizes[axis]
    sizes = [offset if at == axis else size for at, size in enumerate(first)]
    return Entries(hlo.concatenate(moved, 0), hlo.concatenate(values, 0), sizes).ordered().parts()


@op(
    "SparseSlice",
    inputs=[*sparse_arguments(""), "start: int64", "size: int64"],
    outputs=sparse_arguments("output_"),
    host_memory=["shape", "start", "size"],
    T=ALL,
)
def sparse_slice(
    indices: Value, values: Value, shape: Value, start: Value, size: Value, *, context: LoweringContext
) -> tuple[Value, ...]:
    require_shape("start", start, shape.shape)
    require_shape("size", size, shape.shape)
    entries, starts, sizes = Entries.checked(indices, values, shape), scalars("start", start), scalars("size", size)
    hlo.check(all_of([x >= 0 for x in sizes]), "size is ", *listed(sizes), ", but must not be negative")
    inside = all_of([(x >= low) & (x - low < most) for x, low, most in zip(entries.columns, starts, sizes)])
    inside = hlo.broadcast_to(inside, [entries.count])
    count = context.late_size(hlo.reduce_sum(hlo.convert(inside, I64)), entries.count)
    found = entries.take(hlo.reshape(FindTrue((inside,), count), [count]))
    sizes = [hlo.maximum(hlo.minimum(most, old - low), 0) for most, old, low in zip(sizes, entries.sizes, starts)]
    return found.indices - joined(starts), found.values, joined(sizes)


def _fill_empty_rows(
    context: LoweringContext, rows: Value, values: Value, height: Dim, default: Value
) -> tuple[Value, Value, Value, Value]:
    """Gives each empty row one entry. Returns the rows, the values, which rows were empty and where each entry went."""
    require_rank("default_value", default, 0)
    check_below("the row of indices", rows, height)
    lengths, columns = count_rows(rows, height)
    filled = Partition.of_lengths(hlo.maximum(lengths, 1))
    count, places = filled.count(context, rows.size), hlo.gather(filled.splits, [rows]) + columns
    values = hlo.scatter(hlo.broadcast_to(default, [count]), [places], values)
    return filled.places(count)[0], values, hlo.equal(lengths, 0), places


_FILLED = ["output_values: T", "empty_row_indicator: bool", "reverse_index_map: int64"]


@op(
    "SparseFillEmptyRows",
    inputs=["indices: int64", "values: T", "dense_shape: int64", "default_value: T"],
    outputs=["output_indices: int64", *_FILLED],
    host_memory=["dense_shape"],
    T=ALL,
)
def sparse_fill_empty_rows(
    indices: Value, values: Value, shape: Value, default: Value, *, context: LoweringContext
) -> tuple[Value, ...]:
    entries = Entries.checked(indices, values, shape)
    require(entries.sizes, "dense_shape must not be empty")
    height, rank = entries.size(context, 0, entries.count), len(entries.sizes)
    rows, values, is_empty, places = _fill_empty_rows(context, entries.columns[0], values, height, default)
    others = hlo.scatter(hlo.zeros([rows.size, rank - 1], I64), [places], hlo.slice_axis(entries.indices, 1, 1, rank))
    return hlo.concatenate([hlo.expand_dims(rows, 1), others], 1), values, is_empty, places


@op(
    "RaggedFillEmptyRows",
    inputs=["value_rowids: int64", "values: T", "nrows: int64", "default_value: T"],
    outputs=["output_value_rowids: int64", *_FILLED],
    T=ALL,
)
def ragged_fill_empty_rows(
    rows: Value, values: Value, nrows: Value, default: Value, *, context: LoweringContext
) -> tuple[Value, ...]:
    require_rank("values", values, 1)
    require_shape("value_rowids", rows, values.shape)
    return _fill_empty_rows(context, rows, values, size_from(context, "nrows", nrows, rows.size), default)


_FILL_GRADIENT = Signature(
    inputs=["reverse_index_map: int64", "grad_values: T"], outputs=["d_values: T", "d_default_value: T"], T=NUMBERS
)


@op("SparseFillEmptyRowsGrad", _FILL_GRADIENT)
@op("RaggedFillEmptyRowsGrad", _FILL_GRADIENT)
def fill_empty_rows_grad(places: Value, grad: Value) -> tuple[Value, Value]:
    require_rank("reverse_index_map", places, 1)
    require_rank("grad_values", grad, 1)
    check_below("reverse_index_map", places, grad.size)
    of_defaults = hlo.scatter(grad, [places], hlo.zeros(places.shape, grad.dtype))
    return hlo.gather(grad, [places]), widened(hlo.reduce_sum)(of_defaults)
