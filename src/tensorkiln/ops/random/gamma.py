"""The gamma distribution, by Marsaglia and Tsang's method."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorkiln import hlo
from tensorkiln.dtypes import BOOL, F64, FLOATS, I32, I64, INDICES, Array, DType
from tensorkiln.hlo import Shape, Value, rng
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.operands import shape_from
from tensorkiln.ops.random import SEEDS, streams
from tensorkiln.ops.random.samplers import BLOCKS_PER_ELEMENT, normal_lanes, uniform_lanes
from tensorkiln.ops.registry import Lowerings, Signature

op = Lowerings(__name__)


class _Spare(NamedTuple):
    """A block gives two numbers. The second is used first, and the first is kept for the next draw."""

    value: Value
    is_there: Value


def _draw(
    stream: rng.Stream,
    lanes: Callable[[Sequence[Value], DType], list[Value]],
    offsets: Value,
    spare: _Spare,
    wanted: Value,
) -> tuple[Value, Value, _Spare]:
    """Draws the next number of each element that wants one, and the offsets and spares after that."""
    first, second = lanes(stream.blocks(offsets), F64)
    refill = wanted & ~spare.is_there
    left = _Spare(hlo.select(refill, first, spare.value), spare.is_there ^ wanted)
    return hlo.select(refill, second, spare.value), offsets + hlo.convert(refill, offsets.dtype), left


def _gamma(stream: rng.Stream, alpha: Value) -> Value:
    """Draws one sample for each element of the vector `alpha`, each from its own stretch of the stream."""
    starts = rng.block_offsets(alpha.size, BLOCKS_PER_ELEMENT)
    # A shape below 1 is raised by 1, and its sample scaled down afterwards.
    d = hlo.select(alpha < 1, alpha + 2 / 3, alpha - 1 / 3)
    c = 1 / 3 / hlo.sqrt(d)

    def attempt(pending: Value, samples: Value, offsets: Value, *spares: Value) -> list[Value]:
        x, offsets, normal = _draw(stream, normal_lanes, offsets, _Spare(*spares[:2]), pending)
        root = 1 + c * x
        tested = pending & ~(root <= 0)
        u, offsets, uniform = _draw(stream, uniform_lanes, offsets, _Spare(*spares[2:]), tested)
        v = root * root * root
        # Put so that NaN is accepted, which ends the loop for an invalid shape.
        accepted = tested & ~(hlo.log(u) >= 0.5 * x * x + d * (1 - v + hlo.log(v)))
        return [pending & ~accepted, hlo.select(accepted, d * v, samples), offsets, *normal, *uniform]

    nothing = _Spare(hlo.zeros(alpha.shape, F64), hlo.zeros(alpha.shape, BOOL))
    start = [hlo.not_equal(alpha, 1), nothing.value, starts, *nothing, *nothing]
    _, samples, offsets, *spares = hlo.while_loop(lambda pending, *_: hlo.reduce_any(pending), attempt, start)
    u, _, _ = _draw(stream, uniform_lanes, offsets, _Spare(*spares[2:]), alpha <= 1)
    scaled = hlo.select(alpha < 1, samples * hlo.power(u, 1 / alpha), samples)
    return hlo.select(hlo.equal(alpha, 1), -hlo.log1p(-u), scaled)


@op(
    "RandomGamma",
    inputs=["shape: S", "alpha: T"],
    outputs=["output: T"],
    attrs=SEEDS,
    constants=["shape"],
    sizes=["shape"],
    stateful=True,
    S=INDICES,
    T=FLOATS,
)
def random_gamma(shape: Array, alpha: Value, *, context: LoweringContext) -> Value:
    sizes = shape_from("shape", shape)
    return _samples(streams.reserve(context, math.prod(sizes) * alpha.size * BLOCKS_PER_ELEMENT), sizes, alpha)


def _samples(stream: rng.Stream, sizes: Shape, alpha: Value) -> Value:
    samples = streams.for_each_parameter(lambda each: _gamma(stream, each), sizes, hlo.convert(alpha, F64))
    return hlo.convert(samples, alpha.dtype)


_STATELESS = Signature(outputs=["output: dtype"], dtype=FLOATS)


@op(
    "StatelessRandomGammaV2",
    _STATELESS,
    inputs=["shape: T", "seed: Tseed", "alpha: dtype"],
    attrs={"Tseed": I64},
    constants=["shape"],
    sizes=["shape"],
)
def seeded_gamma(shape: Array, seed: Value, alpha: Value) -> Value:
    return _samples(streams.seeded_stream(seed), streams.sample_shape(shape, alpha), alpha)


@op(
    "StatelessRandomGammaV3",
    _STATELESS,
    inputs=["shape: shape_dtype", "key: uint64", "counter: uint64", "alg: int32", "alpha: dtype"],
    attrs={"shape_dtype": I32},
    constants=["shape", "alg"],
    sizes=["shape"],
)
def keyed_gamma(shape: Array, key: Value, counter: Value, algorithm: Array, alpha: Value) -> Value:
    return _samples(streams.keyed_philox(key, counter, algorithm), streams.sample_shape(shape, alpha), alpha)
