"""The binomial distribution: a sum of geometric waits for small means, and Hörmann's rejection for large ones."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tensorkiln import hlo
from tensorkiln.dtypes import F16, F32, F64, I32, I64, INDICES, U64, Array, DType
from tensorkiln.hlo import Shape, Value, rng
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.random import streams
from tensorkiln.ops.random.samplers import BLOCKS_PER_ELEMENT, uniform_lanes
from tensorkiln.ops.registry import Lowerings, Signature
from tensorkiln.ops.symbolic import VariableHandle

op = Lowerings(__name__)

_MIN_FOR_REJECTION = 10
_BLOCKS_FOR_WAITS = 42
_BLOCKS_SET_ASIDE = 50  # for each sample of a generator
# What Stirling's formula leaves out of log(k!), where its series is not yet good.
_SMALL_TAILS = np.array(
    [math.lgamma(k + 1) - (k + 0.5) * math.log(k + 1) + k + 1 - math.log(math.tau) / 2 for k in range(10)]
)


def _stirling_tail(k: Value) -> Value:
    squared = (k + 1) * (k + 1)
    series = (1 / 12 - (1 / 360 - 1 / 1260 / squared) / squared) / (k + 1)
    return hlo.select(k <= 9, hlo.gather(hlo.constant(_SMALL_TAILS), [hlo.convert(k, I32)]), series)


def _proposal(n: Value, p: Value, u: Value, v: Value) -> tuple[Value, Value]:
    """Returns the count that two uniform numbers propose, and whether it is accepted."""
    deviation = hlo.sqrt(n * p * (1 - p))
    b = 1.15 + 2.53 * deviation
    a = -0.0873 + 0.0248 * b + 0.01 * p
    margin, odds, mode = 0.5 - abs(u - 0.5), p / (1 - p), hlo.floor((n + 1) * p)
    k = hlo.floor((2 * a / margin + b) * (u - 0.5) + (n * p + 0.5))
    is_squeezed = (margin >= 0.07) & (v <= 0.92 - 4.2 / b)
    hat = hlo.log(v * ((2.83 + 5.1 / b) * deviation) / (a / (margin * margin) + b))
    density = (
        (mode + 0.5) * hlo.log((mode + 1) / (odds * (n - mode + 1)))
        + (n + 1) * hlo.log((n - mode + 1) / (n - k + 1))
        + (k + 0.5) * hlo.log(odds * (n - k + 1) / (k + 1))
        + (_stirling_tail(mode) + _stirling_tail(n - mode) - _stirling_tail(k) - _stirling_tail(n - k))
    )
    return k, is_squeezed | ((k >= 0) & (k <= n) & (hat <= density))


def _by_waits(stream: rng.Stream, n: Value, p: Value, pending: Value) -> Value:
    """Counts how many waits for a success fit into the trials."""
    starts, log_miss = hlo.iota(U64, n.shape) * _BLOCKS_FOR_WAITS, hlo.log1p(-p)

    def attempt(block: Value, pending: Value, counts: Value, waited: Value) -> list[Value]:
        for uniform in reversed(uniform_lanes(stream.blocks(starts + block), F64)):
            waited = waited + hlo.ceil(hlo.log(uniform) / log_miss)
            pending = pending & ~(waited > n)
            counts = hlo.select(pending, counts + 1, counts)
        return [block + 1, pending, counts, waited]

    return _while_pending(attempt, pending, hlo.full_like(n, 0), hlo.full_like(n, 0))


def _by_rejection(stream: rng.Stream, n: Value, p: Value, pending: Value) -> Value:
    starts = hlo.iota(U64, n.shape) * BLOCKS_PER_ELEMENT

    def attempt(block: Value, pending: Value, counts: Value) -> list[Value]:
        v, u = uniform_lanes(stream.blocks(starts + block), F64)
        proposed, is_accepted = _proposal(n, p, u, v)
        return [block + 1, pending & ~is_accepted, hlo.select(pending, proposed, counts)]

    return _while_pending(attempt, pending, hlo.full_like(n, 0))


def _while_pending(attempt: Callable[..., list[Value]], pending: Value, counts: Value, *rest: Value) -> Value:
    start = [hlo.constant(0, U64), pending, counts, *rest]
    return hlo.while_loop(lambda _, pending, *rest: hlo.reduce_any(pending), attempt, start)[2]


def _samples(stream: rng.Stream, sizes: Shape, trials: Value, chance: Value, dtype: DType) -> Value:
    """Draws each sample from its own stretch of the stream. A way of drawing that no parameter needs is skipped."""
    is_mirrored = chance > 0.5
    rarer = hlo.select(is_mirrored, 1 - chance, chance)
    n, p = hlo.convert(trials, F64), hlo.convert(rarer, F64)
    is_certain, is_small = (n <= 0) | (p <= 0), trials * rarer < _MIN_FOR_REJECTION
    is_drawn = ~is_certain & hlo.is_finite(n * p)

    def result(counts: Value) -> Value:
        return hlo.convert(hlo.select(is_mirrored & (n > 0), n - counts, counts), dtype)

    def draw_where(is_chosen: Value, way: Callable[..., Value], others: Value) -> Value:
        def drawn() -> Value:
            rest = [streams.repeated_parameters(sizes, x) for x in (p, is_chosen)]
            counts = streams.for_each_parameter(lambda x: way(stream, x, *rest), sizes, n)
            return hlo.select(is_chosen, result(counts), others)

        return hlo.cond(hlo.reduce_any(is_chosen), drawn, lambda: others)[0]

    samples = hlo.broadcast_to(result(hlo.select(is_certain, 0, n * p)), sizes + n.shape)
    return draw_where(is_drawn & ~is_small, _by_rejection, draw_where(is_drawn & is_small, _by_waits, samples))


_PARAMETERS = Signature(
    outputs=["output: dtype"],
    attrs={"T": F64, "dtype": I64},
    constants=["shape"],
    sizes=["shape"],
    S=INDICES,
    T={F16, F32, F64},
    dtype={F16, F32, F64, I32, I64},
)


@op(
    "StatelessRandomBinomial",
    _PARAMETERS,
    inputs=["shape: S", "seed: Tseed", "counts: T", "probs: T"],
    attrs={"Tseed": I64},
)
def seeded_binomial(shape: Array, seed: Value, counts: Value, probs: Value, *, dtype: DType) -> Value:
    counts, probs = hlo.unify(counts, probs)
    return _samples(streams.seeded_stream(seed), streams.sample_shape(shape, counts), counts, probs, dtype)


@op(
    "StatefulRandomBinomial",
    _PARAMETERS,
    inputs=["resource: resource", "algorithm: int64", "shape: S", "counts: T", "probs: T"],
    constants=["algorithm"],
    stateful=True,
)
def binomial(
    variable: VariableHandle, algorithm: Array, shape: Array, counts: Value, probs: Value, *, dtype: DType
) -> Value:
    require(streams.algorithm_name(algorithm) == "philox", "this op needs the algorithm Philox")
    counts, probs = hlo.unify(counts, probs)
    sizes = streams.sample_shape(shape, counts)
    with streams.variable_sampler(variable, algorithm) as sampler:
        start = sampler.stream
        sampler.stream = start.skip(counts.size * (math.prod(sizes) + 3) * _BLOCKS_SET_ASIDE * BLOCKS_PER_ELEMENT)
    return _samples(start, sizes, counts, probs, dtype)
