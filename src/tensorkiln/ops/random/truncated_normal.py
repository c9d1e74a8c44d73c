"""Normal distributions truncated to any interval, by Robert's rejection methods (1995).

One stream serves the batches in turn, each from a new block, as in TensorFlow on one thread.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorkiln import hlo
from tensorkiln.dtypes import F64, FLOATS, I32, I64, INDICES, U64, Array
from tensorkiln.errors import InternalError
from tensorkiln.hlo import Dim, TensorType, Value
from tensorkiln.hlo.rng import Stream, leading
from tensorkiln.hlo.sizes import ceil_divide, identical, minimum, product
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.operands import is_zero, shape_from
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.random import SEEDS, streams
from tensorkiln.ops.random.samplers import Philox
from tensorkiln.ops.registry import Lowerings

op = Lowerings(__name__)

_MAX_REJECTIONS = 1000
_MAX_BLOCKS_AT_ONCE = 1024
_SHARED_BATCH_SIZE = 100  # where all samples have the same parameters
_WIDE = 1.3  # an interval that holds the mean and reaches this many deviations gets plain normal proposals


def _propose(stream: Stream, type: TensorType, low: Value, high: Value) -> tuple[Value, Value]:
    """Draws a standardised candidate for each number in some blocks of the stream, and whether it is accepted."""
    normals, uniforms = Philox(stream).normal(type), Philox(stream).uniform(type)
    root = hlo.sqrt(low * low + 4)

    def from_normal() -> tuple[Value, Value]:
        return normals, (normals >= low) & (normals <= high)

    def pairs(axis: int) -> tuple[Value, Value]:
        """Returns the earlier number of each pair along `axis`, and the places of the later, which test them."""
        shift = np.eye(2, dtype=int)[axis]
        return hlo.pad(uniforms, 0, shift, -shift), hlo.equal(hlo.iota(I32, type.shape, axis) & 1, 1)

    def from_uniform() -> tuple[Value, Value]:
        earlier, is_test = pairs(0)
        z = earlier * (high - low) + low
        return z, is_test & (uniforms <= hlo.exp((hlo.select(low < 0, 0, low * low) - z * z) / 2))

    def from_exponential() -> tuple[Value, Value]:
        earlier, is_test = pairs(1)
        rate = (low + root) / 2
        z = low - hlo.log(earlier) / rate
        gap = hlo.select(low < rate, rate - z, low - rate)
        return z, is_test & (uniforms <= hlo.exp(-gap * gap / 2)) & (z < high)

    is_wide = ((low < -_WIDE) & (high >= 0)) | ((high > _WIDE) & (low <= 0))
    is_narrow = high - low < 2 * hlo.exp(0.5 + low * (low - root) / 4) / (low + root)
    candidates, accepted = (
        hlo.select(is_wide, wide, hlo.select(is_narrow, narrow, tail))
        for wide, narrow, tail in zip(from_normal(), from_uniform(), from_exponential())
    )
    return hlo.reshape(candidates, [type.size]), hlo.reshape(accepted, [type.size])


def _sample(stream: Stream, count: Dim, parameters: Sequence[Value]) -> Value:
    """Draws `count` samples for each batch, as rows.

    The parameters are vectors of means, deviations and the two bounds.
    """
    means, deviations, lows, highs = parameters
    samples = hlo.zeros([means.size, count], means.dtype)
    if identical(samples.size, 0):
        return samples
    valid = (deviations > 0) & (lows < highs) & (hlo.is_finite(lows) | hlo.is_finite(highs))
    problem = "needs deviations above 0, and minvals below maxvals with one of them finite"
    hlo.check(hlo.reduce_all(valid) | is_zero(count), problem)
    # An interval below the mean is mirrored.
    mirrored = hlo.equal(lows, -np.inf) | (highs < means)
    deviations = hlo.select(mirrored, -deviations, deviations)
    lows, highs = ((hlo.select(mirrored, a, b) - means) / deviations for a, b in ((highs, lows), (lows, highs)))
    width = 2 if means.dtype == F64 else 4
    chunk = TensorType(means.dtype, (4 + 4 * minimum(count // width, _MAX_BLOCKS_AT_ONCE // 4 - 1), width))

    def advance(batch: Value, filled: Value, rejections: Value, offset: Value, samples: Value) -> list[Value]:
        candidates, accepted = _propose(stream.skip(offset), chunk, *(hlo.gather(x, [batch]) for x in (lows, highs)))
        totals = filled + hlo.scan(hlo.convert(accepted, I32), 0, hlo.add)
        samples = hlo.scatter(samples, [batch, hlo.select(accepted, totals - 1, -1)], candidates)
        total = hlo.index_axis(totals, 0, chunk.size - 1)
        rejections = hlo.select(total > filled, 0, rejections + chunk.size // 2)
        hlo.check(rejections <= _MAX_REJECTIONS, "the rejection sampler accepts nothing", error=InternalError)
        used = hlo.minimum(hlo.reduce_sum(hlo.convert(totals < count, I32)) / width + 1, chunk.shape[0])
        is_full = total >= count
        next_batch = batch + hlo.convert(is_full, I32)
        return [next_batch, hlo.select(is_full, 0, total), rejections, offset + hlo.convert(used, U64), samples]

    start = [*[hlo.constant(0, I32)] * 3, hlo.constant(0, U64), samples]
    standardised = hlo.while_loop(lambda batch, *_: (batch < means.size) & ~is_zero(count), advance, start)[-1]
    return standardised * hlo.expand_dims(deviations, 1) + hlo.expand_dims(means, 1)


@op(
    "ParameterizedTruncatedNormal",
    inputs=["shape: T", "means: dtype", "stdevs: dtype", "minvals: dtype", "maxvals: dtype"],
    outputs=["output: dtype"],
    attrs=SEEDS,
    constants=["shape"],
    sizes=["shape"],
    stateful=True,
    dtype=FLOATS,
    T=INDICES,
)
def parameterized(shape: Array, *parameters: Value, context: LoweringContext) -> Value:
    sizes = shape_from("shape", shape)
    require(sizes, "shape must not be empty")
    means, deviations, lows, highs = parameters
    size, batches, count = product(sizes), sizes[0], product(sizes[1:])
    if not lows.rank and not highs.rank and means.size * deviations.size == 1:
        batches, count = ceil_divide(size, _SHARED_BATCH_SIZE), _SHARED_BATCH_SIZE
    stream = streams.reserve(context, batches * 2 * _MAX_REJECTIONS * (count + 3) // 4)
    samples = _sample(stream, count, [hlo.broadcast_to(x, [batches]) for x in parameters])
    return leading(samples, sizes)


@op(
    "StatelessParameterizedTruncatedNormal",
    inputs=["shape: S", "seed: Tseed", "means: dtype", "stddevs: dtype", "minvals: dtype", "maxvals: dtype"],
    outputs=["output: dtype"],
    attrs={"Tseed": I64},
    constants=["shape"],
    sizes=["shape"],
    dtype=FLOATS,
    S=INDICES,
    Tseed=INDICES,
)
def stateless_parameterized(shape: Array, seed: Value, *parameters: Value) -> Value:
    sizes, batches = shape_from("shape", shape), hlo.broadcast_shapes(*(x.shape for x in parameters))
    split = max(len(sizes) - len(batches), 0)
    require(sizes[split:] == batches, f"shape is {list(sizes)}, but must end with the parameters' {list(batches)}")
    vectors = [hlo.reshape(x, [x.size]) for x in hlo.unify(*parameters)]
    samples = _sample(streams.seeded_stream(seed), product(sizes[:split]), vectors)
    return hlo.reshape(hlo.transpose(samples, [1, 0]), sizes)
