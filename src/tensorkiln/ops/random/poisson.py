"""The Poisson distribution: Knuth's product of uniforms for small rates, and Hörmann's rejection for large ones."""

from __future__ import annotations

import math

from tensorkiln import hlo
from tensorkiln.dtypes import F16, F32, F64, I32, I64, INDICES, Array, DType
from tensorkiln.hlo import Shape, Value, rng
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.operands import shape_from
from tensorkiln.ops.random import SEEDS, streams
from tensorkiln.ops.random.samplers import BLOCKS_PER_ELEMENT, uniform_lanes
from tensorkiln.ops.registry import Lowerings
from tensorkiln.ops.special.gamma import positive_lgamma

op = Lowerings(__name__)

_TYPES = {F16, F32, F64, I32, I64}
_MIN_FOR_REJECTION = 10


def _proposal(rate: Value, u: Value, v: Value) -> tuple[Value, Value]:
    """Returns the count that two uniform numbers propose, and whether it is accepted."""
    b = 0.931 + 2.53 * hlo.sqrt(rate)
    a = -0.059 + 0.02483 * b
    margin = 0.5 - abs(u - 0.5)
    count = hlo.floor((2 * a / margin + b) * (u - 0.5) + rate + 0.43)
    is_squeezed = (margin >= 0.07) & (v <= 0.9277 - 3.6224 / (b - 2))
    is_outside = (count < 0) | ((margin < 0.013) & (v > margin))
    hat = hlo.log(v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (margin * margin) + b))
    density = -rate + count * hlo.log(rate) - positive_lgamma(count + 1)
    return count, is_squeezed | (~is_outside & (hat <= density))


def _poisson(stream: rng.Stream, rate: Value) -> Value:
    """Draws one sample for each element of the vector `rate`, each from its own stretch of the stream."""
    starts, is_small = rng.block_offsets(rate.size, BLOCKS_PER_ELEMENT), rate < _MIN_FOR_REJECTION

    def attempt(block: Value, pending: Value, counts: Value, product: Value) -> list[Value]:
        v, u = uniform_lanes(stream.blocks(starts + block), F64)
        for factor in (u, v):
            product = product * factor
            pending = pending & ~(is_small & (product <= hlo.exp(-rate)))
            counts = hlo.select(pending & is_small, counts + 1, counts)
        proposed, is_accepted = _proposal(rate, u, v)
        is_taken = pending & ~is_small & is_accepted
        return [block + 1, pending & ~is_taken, hlo.select(is_taken, proposed, counts), product]

    is_finite = hlo.is_finite(rate)
    start = [hlo.constant(0, starts.dtype), is_finite, hlo.select(is_finite, 0, rate), hlo.full_like(rate, 1)]
    return hlo.while_loop(lambda _, pending, *rest: hlo.reduce_any(pending), attempt, start)[2]


def _samples(stream: rng.Stream, sizes: Shape, rate: Value, dtype: DType) -> Value:
    counts = streams.for_each_parameter(lambda rates: _poisson(stream, rates), sizes, hlo.convert(rate, F64))
    return hlo.convert(counts, dtype)


@op(
    "RandomPoisson",
    inputs=["shape: S", "rate: dtype"],
    outputs=["output: dtype"],
    attrs=SEEDS,
    constants=["shape"],
    sizes=["shape"],
    stateful=True,
    S=INDICES,
    dtype={F16, F32, F64},
)
@op(
    "RandomPoissonV2",
    inputs=["shape: S", "rate: R"],
    outputs=["output: dtype"],
    attrs={**SEEDS, "R": F64, "dtype": I64},
    constants=["shape"],
    sizes=["shape"],
    stateful=True,
    S=INDICES,
    R=_TYPES,
    dtype=_TYPES,
)
def poisson(shape: Array, rate: Value, *, dtype: DType, context: LoweringContext) -> Value:
    sizes = shape_from("shape", shape)
    return _samples(streams.reserve(context, math.prod(sizes) * rate.size * BLOCKS_PER_ELEMENT), sizes, rate, dtype)


@op(
    "StatelessRandomPoisson",
    inputs=["shape: T", "seed: Tseed", "lam: Rtype"],
    outputs=["output: dtype"],
    attrs={"Tseed": I64},
    constants=["shape"],
    sizes=["shape"],
    Rtype=_TYPES,
    dtype=_TYPES,
)
def seeded_poisson(shape: Array, seed: Value, rate: Value, *, dtype: DType) -> Value:
    return _samples(streams.seeded_stream(seed), streams.sample_shape(shape, rate), rate, dtype)
