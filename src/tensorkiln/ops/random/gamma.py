"""The gamma distribution, by Marsaglia and Tsang's method."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorkiln import hlo
from tensorkiln.dtypes import BOOL, F64, FLOATS, INDICES, Array, DType
from tensorkiln.hlo import Value, rng
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.operands import shape_from
from tensorkiln.ops.random import streams
from tensorkiln.ops.random.samplers import BLOCKS_PER_ELEMENT, normal_lanes, uniform_lanes
from tensorkiln.ops.registry import op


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
    """The next number of each element that wants one, and the offsets and spares after that."""
    first, second = lanes(stream.blocks(offsets), F64)
    refill = wanted & ~spare.is_there
    left = _Spare(hlo.select(refill, first, spare.value), spare.is_there ^ wanted)
    return hlo.select(refill, second, spare.value), offsets + hlo.convert(refill, offsets.dtype), left


def _gamma(stream: rng.Stream, alpha: Value) -> Value:
    """One sample for each element of the vector `alpha`, each from its own stretch of the stream."""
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
    attrs=streams.SEEDS,
    constants=["shape"],
    stateful=True,
    S=INDICES,
    T=FLOATS,
)
def random_gamma(shape: Array, alpha: Value, *, context: LoweringContext) -> Value:
    sizes = shape_from("shape", shape)
    by_alpha = hlo.broadcast(hlo.reshape(alpha, [alpha.size]), [alpha.size, math.prod(sizes)], [0])
    stream = streams.reserve(context, by_alpha.size * BLOCKS_PER_ELEMENT)
    samples = hlo.reshape(_gamma(stream, hlo.convert(hlo.reshape(by_alpha, [by_alpha.size]), F64)), by_alpha.shape)
    return hlo.reshape(hlo.transpose(hlo.convert(samples, alpha.dtype), [1, 0]), sizes + alpha.shape)
