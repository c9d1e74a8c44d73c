"""Slices at run-time offsets, padding, and the general gather and scatter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorkiln import hlo
from tensorkiln.dtypes import BOOL, I64, INDICES, PLAIN, Array
from tensorkiln.formats import messages
from tensorkiln.graph.nodes import Callee
from tensorkiln.hlo import Dim, Shape, Value
from tensorkiln.hlo.types import replaced
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.operands import int_vector, size_vector
from tensorkiln.ops.preconditions import require, require_shape
from tensorkiln.ops.registry import Lowerings, Signature
from tensorkiln.ops.xla.dimensions import other_axes, read_numbers
from tensorkiln.ops.xla.scalar_functions import scalar_function

op = Lowerings(__name__)

_INDEXED = Signature(outputs=["output: T"], T=PLAIN, Tindices=INDICES)


@op("XlaClusterOutput", inputs=["input: T"], outputs=["outputs: T"])
def cluster_output(x: Value) -> Value:
    return x


@op("XlaOptimizationBarrier", inputs=["input: list(T)"], outputs=["output: list(T)"])
def optimization_barrier(xs: list[Value]) -> list[Value]:
    return xs


@op(
    "XlaBroadcastHelper",
    inputs=["lhs: T", "rhs: T", "broadcast_dims: Tindices"],
    outputs=["lhs_output: T", "rhs_output: T"],
    constants=["broadcast_dims"],
    Tindices=INDICES,
)
def broadcast_helper(lhs: Value, rhs: Value, broadcast_dims: Array) -> tuple[Value, Value]:
    """Gives the operand of lower rank axes of size 1, so that its own are at `broadcast_dims`."""
    small, large = (lhs, rhs) if lhs.rank < rhs.rank else (rhs, lhs)
    if not broadcast_dims.size:
        require(small.rank in (0, large.rank), "operands of different ranks need broadcast_dims")
        return lhs, rhs
    axes = int_vector("broadcast_dims", broadcast_dims, small.rank)
    other_axes("broadcast_dims", axes, large.rank)
    sizes = dict(zip(axes, small.shape))
    expanded = hlo.broadcast(small, [sizes.get(axis, 1) for axis in range(large.rank)], axes)
    return (expanded, rhs) if lhs.rank < rhs.rank else (lhs, expanded)


def _offsets(name: str, starts: Value, x: Value) -> list[Value]:
    require_shape(name, starts, [x.rank])
    return hlo.unstack(starts)


@op(
    "XlaDynamicSlice",
    _INDEXED,
    inputs=["input: T", "start_indices: Tindices", "size_indices: Tindices"],
    constants=["size_indices"],
    sizes=["size_indices"],
)
def dynamic_slice(x: Value, starts: Value, sizes: Array) -> Value:
    return hlo.dynamic_slice(x, _offsets("start_indices", starts, x), size_vector("size_indices", sizes, x.rank))


@op("XlaDynamicUpdateSlice", _INDEXED, inputs=["input: T", "update: T", "indices: Tindices"])
def dynamic_update_slice(x: Value, update: Value, starts: Value) -> Value:
    return hlo.dynamic_update_slice(x, update, _offsets("indices", starts, x))


_PADDINGS = ["padding_low", "padding_high", "padding_interior"]


@op(
    "XlaPad",
    _INDEXED,
    inputs=["input: T", "padding_value: T", *(f"{name}: Tindices" for name in _PADDINGS)],
    constants=_PADDINGS,
    sizes=_PADDINGS[:2],
)
def pad(x: Value, fill: Value, *paddings: Array) -> Value:
    return hlo.pad(x, fill, *(size_vector(name, amounts, x.rank) for name, amounts in zip(_PADDINGS, paddings)))


class _Windows(NamedTuple):
    """Windows into an operand, which are the result of a gather or the updates of a scatter."""

    window_axes: Sequence[int]  # the axes of the windows' tensor that run within one window
    dropped_axes: Sequence[int]  # the operand's axes that have size 1 in a window, and no axis in that tensor
    indexed_axes: Sequence[int]  # the operand's axis for each component of an index vector
    batch_axes: Sequence[int]  # the operand's axes that go in step with `index_batch_axes`
    index_batch_axes: Sequence[int]
    vector_axis: int

    def spanned_axes(self, rank: int) -> list[int]:
        """Returns the operand's axis for each of `window_axes`."""
        spanned = other_axes("the collapsed and batching dimensions", [*self.dropped_axes, *self.batch_axes], rank)
        fits = len(spanned) == len(self.window_axes)
        require(fits, f"a window needs {len(spanned)} dimensions, not {list(self.window_axes)}")
        return spanned

    def starts(self, indices: Value, rank: int) -> list[Value]:
        """Returns, for each axis of the operand, where every window starts."""
        axis = self.vector_axis
        require(0 <= axis <= indices.rank, f"index_vector_dim is {axis}, but must be in [0, {indices.rank}]")
        vectors = hlo.expand_dims(indices, axis) if axis == indices.rank else indices
        depth = len(self.indexed_axes)
        require(vectors.shape[axis] == depth, f"each index must have {depth} components")
        other_axes("the indexed and batching dimensions", [*self.indexed_axes, *self.batch_axes], rank)
        other_axes("the indices' batching and vector dimensions", [*self.index_batch_axes, axis], vectors.rank)
        require(len(self.batch_axes) == len(self.index_batch_axes), "the batching dimensions must come in pairs")
        shape = replaced(vectors.shape, axis)
        starts = {at: hlo.convert(hlo.index_axis(vectors, axis, i), I64) for i, at in enumerate(self.indexed_axes)}
        starts |= {at: hlo.iota(I64, shape, i - (i > axis)) for at, i in zip(self.batch_axes, self.index_batch_axes)}
        return [starts.get(at) or hlo.zeros(shape, I64) for at in range(rank)]

    def positions(self, starts: Sequence[Value], sizes: Sequence[Dim]) -> list[Value]:
        """Returns, for each axis of the operand, the position of every element of every window."""
        spans = dict(zip(self.spanned_axes(len(starts)), self.window_axes))
        outer = other_axes("the window dimensions", self.window_axes, starts[0].rank + len(spans))
        extents = dict(zip(outer, starts[0].shape)) | {axis: sizes[at] for at, axis in spans.items()}
        shape: Shape = tuple(size for _, size in sorted(extents.items()))
        corners = [hlo.broadcast(start, shape, outer) for start in starts]
        return [
            corner + hlo.iota(I64, shape, spans[at]) if at in spans else corner for at, corner in enumerate(corners)
        ]


@op(
    "XlaGather",
    _INDEXED,
    inputs=["operand: T", "start_indices: Tindices", "slice_sizes: Tindices"],
    constants=["slice_sizes"],
    sizes=["slice_sizes"],
)
def gather(x: Value, indices: Value, slice_sizes: Array, *, dimension_numbers: str) -> Value:
    n = read_numbers(messages.GatherDimensionNumbers, dimension_numbers)
    batching = n.operand_batching_dims, n.start_indices_batching_dims
    windows = _Windows(n.offset_dims, n.collapsed_slice_dims, n.start_index_map, *batching, n.index_vector_dim)
    sizes, spanned = size_vector("slice_sizes", slice_sizes, x.rank), windows.spanned_axes(x.rank)
    fits = all(0 <= size <= (x.shape[axis] if axis in spanned else 1) for axis, size in enumerate(sizes))
    require(x.rank and fits, f"slice_sizes {sizes} do not suit shape {list(x.shape)} and its collapsed dimensions")
    starts = [
        hlo.clamp(start, 0, whole - size) for start, whole, size in zip(windows.starts(indices, x.rank), x.shape, sizes)
    ]
    return hlo.gather(x, windows.positions(starts, sizes))


@op("XlaScatter", _INDEXED, inputs=["operand: T", "scatter_indices: Tindices", "updates: T"])
def scatter(
    x: Value,
    indices: Value,
    updates: Value,
    *,
    update_computation: Callee,
    dimension_numbers: str,
    context: LoweringContext,
) -> Value:
    n = read_numbers(messages.ScatterDimensionNumbers, dimension_numbers)
    axes = n.update_window_dims, n.inserted_window_dims, n.scatter_dims_to_operand_dims
    windows = _Windows(*axes, n.input_batching_dims, n.scatter_indices_batching_dims, n.index_vector_dim)
    other_axes("update_window_dims", windows.window_axes, updates.rank)
    extents = {at: updates.shape[axis] for at, axis in zip(windows.spanned_axes(x.rank), windows.window_axes)}
    fits = all(extent <= x.shape[at] for at, extent in extents.items())
    require(x.rank and fits, f"the windows of updates {list(updates.shape)} do not fit shape {list(x.shape)}")
    sizes, starts = [extents.get(at, 1) for at in range(x.rank)], windows.starts(indices, x.rank)
    # A window that is partly outside is dropped whole.
    inside = hlo.full(starts[0].shape, True, BOOL)
    for start, whole, size in zip(starts, x.shape, sizes):
        inside &= (start >= 0) & (start <= whole - size)
    starts[0] = hlo.select(inside, starts[0], x.shape[0])
    return hlo.scatter(x, windows.positions(starts, sizes), updates, scalar_function(context, update_computation))
