"""Categorical samples and shuffles."""

from __future__ import annotations

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import F64, FLOATS, I32, I64, INDICES, U32, Array, DType
from tensorkiln.hlo import TensorType, Value
from tensorkiln.hlo.rng import Stream
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.preconditions import require, require_rank
from tensorkiln.ops.random import SEEDS, streams
from tensorkiln.ops.random.samplers import BLOCKS_PER_ELEMENT, Philox
from tensorkiln.ops.registry import Lowerings, Signature

op = Lowerings(__name__)


def _sample_count(logits: Value, num_samples: Array) -> int:
    require_rank("logits", logits, 2)
    require_rank("num_samples", num_samples, 0)
    require(num_samples >= 0, f"num_samples is {num_samples}, but must not be negative")
    require(logits.shape[1], "logits must have at least one class")
    return int(num_samples)


def _categorical(stream: Stream, logits: Value, count: int) -> Value:
    """Samples by searching each row's running total. The stream is the one that TensorFlow has on one thread."""
    rows, classes = logits.shape
    logits = hlo.convert(logits, F64)
    logits = hlo.select(hlo.is_finite(logits), logits, -np.inf)
    peaks = hlo.maximum(hlo.reduce_max(logits, [1]), dtypes.finfo(F64).min)
    totals = hlo.scan(hlo.exp(logits - hlo.expand_dims(peaks, 1)), 1, hlo.add)
    targets = Philox(stream).uniform(TensorType(F64, (rows, count))) * hlo.slice_axis(totals, 1, classes - 1, classes)

    def narrow(step: Value, passed: Value) -> Value:
        further = passed + ((1 << classes.bit_length() - 1) >> step)
        total = hlo.gather(totals, [hlo.iota(I32, passed.shape), further - 1])
        return hlo.select((further <= classes) & (total <= targets), further, passed)

    return hlo.for_loop(classes.bit_length(), narrow, [hlo.zeros(targets.shape, I32)])[0]


_CATEGORICAL = Signature(outputs=["output: output_dtype"], constants=["num_samples"], T=FLOATS, output_dtype=INDICES)


@op(
    "Multinomial",
    _CATEGORICAL,
    inputs=["logits: T", "num_samples: int32"],
    attrs={**SEEDS, "output_dtype": I64},
    stateful=True,
)
def multinomial(logits: Value, num_samples: Array, *, output_dtype: DType, context: LoweringContext) -> Value:
    count = _sample_count(logits, num_samples)
    words_per_row = 2 * (count + -count % 4)
    stream = streams.reserve(context, logits.shape[0] * words_per_row * BLOCKS_PER_ELEMENT)
    return hlo.convert(_categorical(stream, logits, count), output_dtype)


@op(
    "StatelessMultinomial",
    _CATEGORICAL,
    inputs=["logits: T", "num_samples: int32", "seed: Tseed"],
    attrs={"Tseed": I64, "output_dtype": I64},
    Tseed=INDICES,
)
def stateless_multinomial(logits: Value, num_samples: Array, seed: Value, *, output_dtype: DType) -> Value:
    count = _sample_count(logits, num_samples)
    return hlo.convert(_categorical(streams.seeded_stream(seed), logits, count), output_dtype)


def random_permutation(stream: Stream, size: int) -> Value:
    """Draws a Fisher-Yates permutation, whose step i swaps place i with a target at or after it.

    All steps are taken at once.
    """
    steps = hlo.iota(I32, [size])
    draws = Philox(stream).bits(TensorType(U32, (size,)))
    targets = steps + hlo.convert(hlo.remainder(draws, hlo.convert(size - steps, U32)), I32)

    # Step i finds in its own place what the last earlier step to aim there had found in its place, and so on back.
    sources = hlo.scatter(steps, [hlo.select(targets > steps, targets, -1)], steps)
    (found,) = hlo.for_loop(size.bit_length(), lambda _, sources: hlo.gather(sources, [sources]), [sources])

    # It takes what the previous step with the same target left there, or else the target's own row.
    targets, steps = hlo.sort([targets, steps], lambda left, right, *_: left < right)
    previous_targets, previous_steps = (hlo.pad(x, -1, [1], [-1]) for x in (targets, steps))
    taken = hlo.select(hlo.equal(previous_targets, targets), hlo.gather(found, [previous_steps]), targets)
    return hlo.scatter(taken, [steps], taken)


def _swap_count(x: Value) -> int:
    return x.shape[0] - 1 if x.size > 1 else 0


def _shuffle(stream: Stream, x: Value) -> Value:
    return hlo.gather(x, [random_permutation(stream, x.shape[0])]) if _swap_count(x) else x


@op("RandomShuffle", inputs=["value: T"], outputs=["output: T"], attrs=SEEDS, stateful=True, T=dtypes.ALL)
def shuffle(x: Value, *, context: LoweringContext) -> Value:
    return _shuffle(streams.reserve(context, (_swap_count(x) + 3) // 4), x)


@op(
    "StatelessShuffle",
    inputs=["value: T", "key: uint64", "counter: uint64", "alg: int32"],
    outputs=["output: T"],
    constants=["alg"],
    T=dtypes.ALL,
)
def stateless_shuffle(x: Value, key: Value, counter: Value, algorithm: Array) -> Value:
    return _shuffle(streams.keyed_philox(key, counter, algorithm), x)
