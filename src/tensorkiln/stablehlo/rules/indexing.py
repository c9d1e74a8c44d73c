"""Gathers and scatters."""

from __future__ import annotations

from tensorkiln import hlo
from tensorkiln.hlo import Value
from tensorkiln.hlo.general import indexing
from tensorkiln.hlo.general.indexing import Windows
from tensorkiln.hlo.ir import need
from tensorkiln.stablehlo.lowering import Site
from tensorkiln.stablehlo.registry import Ints, rule


@rule("gather", "dynamic_gather")
def gather(
    x: Value,
    indices: Value,
    *given_sizes: Value,
    offset_dims: Ints,
    collapsed_slice_dims: Ints,
    start_index_map: Ints,
    index_vector_dim: int,
    operand_batching_dims: Ints = (),
    start_indices_batching_dims: Ints = (),
    slice_sizes: Ints = (),
    site: Site,
) -> Value:
    batching = operand_batching_dims, start_indices_batching_dims
    windows = Windows(offset_dims, collapsed_slice_dims, start_index_map, *batching, index_vector_dim)
    return indexing.gather(x, indices, windows, site.sizes(given_sizes[0]) if given_sizes else slice_sizes)


@rule("torch_index_select")
def torch_index_select(x: Value, indices: Value, *, dim: int, batch_dims: int) -> Value:
    axis, batch = dim + x.rank * (dim < 0), batch_dims + indices.rank * (batch_dims < 0)
    need(0 <= batch <= min(axis, indices.rank) and axis < x.rank, "dim {} does not suit batch_dims {}", dim, batch_dims)
    grid_end = axis + indices.rank - batch
    window_axes = [*range(batch, axis), *range(grid_end, grid_end + x.rank - axis - 1)]
    windows = Windows(window_axes, [axis], [axis], range(batch), range(batch), indices.rank)
    sizes = [1 if at < batch or at == axis else size for at, size in enumerate(x.shape)]
    return indexing.gather(x, indices, windows, sizes)


@rule("scatter")
def scatter(
    *operands: Value,
    update_window_dims: Ints,
    inserted_window_dims: Ints,
    scatter_dims_to_operand_dims: Ints,
    index_vector_dim: int,
    input_batching_dims: Ints = (),
    scatter_indices_batching_dims: Ints = (),
    site: Site,
) -> list[Value]:
    count = len(operands) // 2
    need(count and len(operands) % 2, "it needs inputs, indices, and updates for each input")
    types = site.argument_dtypes(count)
    xs, updates = (list(map(hlo.convert, group, types)) for group in (operands[:count], operands[-count:]))
    axes = update_window_dims, inserted_window_dims, scatter_dims_to_operand_dims
    windows = Windows(*axes, input_batching_dims, scatter_indices_batching_dims, index_vector_dim)
    return indexing.scatter(xs, operands[count], updates, windows, site.on_scalars())
