"""Slices at run-time offsets, padding, and the general gather and scatter."""

from __future__ import annotations

from tensorkiln import hlo
from tensorkiln.dtypes import INDICES, PLAIN, Array
from tensorkiln.formats import messages
from tensorkiln.graph.nodes import Callee
from tensorkiln.hlo import Value
from tensorkiln.hlo.general import indexing
from tensorkiln.hlo.general.axes import other_axes
from tensorkiln.hlo.general.indexing import Windows
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.operands import int_vector, size_vector
from tensorkiln.ops.preconditions import require, require_shape
from tensorkiln.ops.registry import Lowerings, Signature
from tensorkiln.ops.xla.dimensions import read_numbers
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
    windows = Windows(n.offset_dims, n.collapsed_slice_dims, n.start_index_map, *batching, n.index_vector_dim)
    return indexing.gather(x, indices, windows, size_vector("slice_sizes", slice_sizes, x.rank))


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
    windows = Windows(*axes, n.input_batching_dims, n.scatter_indices_batching_dims, n.index_vector_dim)
    return indexing.scatter([x], indices, [updates], windows, scalar_function(context, update_computation))[0]
