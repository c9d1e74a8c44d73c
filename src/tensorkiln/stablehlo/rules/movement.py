"""Ops that make tensors or move their elements. A `dynamic_` op takes as operands what another has as attributes."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import dtypes, flags, hlo
from tensorkiln.dtypes import Array
from tensorkiln.hlo import Dim, Shape, Value
from tensorkiln.hlo.general.axes import inverse, other_axes
from tensorkiln.hlo.ir import Apply, checked_shape, need
from tensorkiln.hlo.sizes import fixed_shape
from tensorkiln.stablehlo.lowering import Site
from tensorkiln.stablehlo.registry import Ints, custom_call, rule


@rule("constant")
def constant(*, value: Array, site: Site) -> Value:
    if value.size and not any(value.strides):
        return hlo.full(value.shape, value.flat[0], value.dtype)
    return site.host.embed(value, id(value))  # The module keeps the array, and with it its identity.


def _iota(shape: Shape, axis: int, site: Site) -> Value:
    dtype = site.result_type().dtype
    return hlo.convert(hlo.iota(dtypes.real_part(dtype), shape, axis), dtype)


@rule("iota")
def iota(*, iota_dimension: int, site: Site) -> Value:
    return _iota(site.result_shape(), iota_dimension, site)


@rule("dynamic_iota")
def dynamic_iota(shape: Value, *, iota_dimension: int, site: Site) -> Value:
    return _iota(site.sizes(shape), iota_dimension, site)


@rule("reshape")
def reshape(x: Value, *, site: Site) -> Value:
    return hlo.reshape(x, site.result_shape())


@rule("dynamic_reshape")
def dynamic_reshape(x: Value, shape: Value, *, site: Site) -> Value:
    return hlo.reshape(x, site.sizes(shape))


def _broadcast(x: Value, shape: Shape, axes: Ints) -> Value:
    other_axes("broadcast_dimensions", axes, len(shape))
    need(len(axes) == x.rank, "broadcast_dimensions {} do not suit {}", axes, x.type)
    shape, ordered = checked_shape(shape), sorted(axes)
    stretched = hlo.broadcast_to(hlo.transpose(x, inverse(axes)), [shape[axis] for axis in ordered])
    return hlo.broadcast(stretched, shape, ordered)


@rule("broadcast")
def broadcast(x: Value, *, broadcast_sizes: Ints) -> Value:
    return hlo.broadcast_to(x, broadcast_sizes + x.shape)


@rule("broadcast_in_dim")
def broadcast_in_dim(x: Value, *, broadcast_dimensions: Ints, site: Site) -> Value:
    return _broadcast(x, site.result_shape(), broadcast_dimensions)


@rule("dynamic_broadcast_in_dim")
def dynamic_broadcast_in_dim(x: Value, shape: Value, *, broadcast_dimensions: Ints, site: Site) -> Value:
    return _broadcast(x, site.sizes(shape), broadcast_dimensions)


@rule("transpose")
def transpose(x: Value, *, permutation: Ints) -> Value:
    return hlo.transpose(x, permutation)


@rule("reverse")
def reverse(x: Value, *, dimensions: Ints) -> Value:
    return hlo.reverse(x, dimensions)


@rule("concatenate")
def concatenate(first: Value, *others: Value, dimension: int) -> Value:
    return hlo.concatenate([first, *others], dimension)


@rule("pad")
def pad(x: Value, fill: Value, *, edge_padding_low: Ints, edge_padding_high: Ints, interior_padding: Ints) -> Value:
    return hlo.pad(x, fill, edge_padding_low, edge_padding_high, interior_padding)


@rule("dynamic_pad")
def dynamic_pad(x: Value, fill: Value, low: Value, high: Value, interior: Value, *, site: Site) -> Value:
    return hlo.pad(x, fill, site.sizes(low), site.sizes(high), site.sizes(interior))


@rule("slice")
def slice_(x: Value, *, start_indices: Ints, limit_indices: Ints, strides: Ints) -> Value:
    return hlo.slice(x, start_indices, limit_indices, strides)


@rule("dynamic_slice")
def dynamic_slice(x: Value, *starts: Value, slice_sizes: Ints) -> Value:
    return hlo.dynamic_slice(x, starts, slice_sizes)


@rule("real_dynamic_slice")
def real_dynamic_slice(x: Value, starts: Value, stops: Value, strides: Value, *, site: Site) -> Value:
    need(starts.shape == (x.rank,), "the starts are {}, which does not suit {}", starts.type, x.type)
    steps = fixed_shape(site.sizes(strides))
    # The starts may come from data, as long as the stops are a fixed way beyond them.
    if isinstance(stops, Apply) and stops.function is hlo.add and starts in stops.operands and set(steps) <= {1}:
        sizes = site.sizes(stops.operands[stops.operands[0] is starts])
        return hlo.dynamic_slice(x, hlo.unstack(starts), sizes)
    return hlo.slice(x, site.sizes(starts), site.sizes(stops), steps)


@rule("dynamic_update_slice")
def dynamic_update_slice(x: Value, update: Value, *starts: Value) -> Value:
    return hlo.dynamic_update_slice(x, update, starts)


def edge_pairs(padding: Sequence[Dim]) -> tuple[tuple[Dim, Dim], ...]:
    """Pairs up the entries of a padding of shape [axes, 2]."""
    return tuple(zip(padding[::2], padding[1::2]))


def _random_bits(state: Value, algorithm: str, shape: Shape, site: Site) -> list[Value]:
    dtype = site.result_type(1).dtype
    need(dtype in dtypes.REALS, "cannot generate bits as {}", dtypes.name(dtype))
    # Chosen here, since only Philox leaves sizes open.
    name = flags.current().rng_algorithm if algorithm == "DEFAULT" else algorithm.replace("_", "").lower()
    state, bits = hlo.rng_bit_generator(state, name, dtypes.unsigned(dtype), shape)
    return [state, hlo.bitcast(bits, dtype)]


@rule("rng_bit_generator")
def rng_bit_generator(state: Value, *, rng_algorithm: str, site: Site) -> list[Value]:
    return _random_bits(state, rng_algorithm, site.result_shape(1), site)


@custom_call("stablehlo.dynamic_rng_bit_generator")
def dynamic_rng_bit_generator(state: Value, shape: Value, *, rng_algorithm: str, site: Site) -> list[Value]:
    return _random_bits(state, rng_algorithm, site.sizes(shape), site)
