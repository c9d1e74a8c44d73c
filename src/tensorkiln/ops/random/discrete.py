"""Categorical samples and shuffles."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import F64, FLOATS, I32, I64, INDICES, U32, Array, DType
from tensorkiln.hlo import Dim, TensorType, Value
from tensorkiln.hlo.rng import Stream
from tensorkiln.hlo.routines.shuffling import Shuffle
from tensorkiln.hlo.sizes import at_most, minimum, round_up
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.preconditions import require, require_rank
from tensorkiln.ops.random import SEEDS, streams
from tensorkiln.ops.random.samplers import BLOCKS_PER_ELEMENT, Philox
from tensorkiln.ops.registry import Lowerings, Signature

op = Lowerings(__name__)


def _while_halving(size: Dim, step: Callable[[Value, Value], Value], start: Value) -> Value:
    """Runs `step` on the s32 scalars size, size // 2, ... down to 1, and on the state."""
    state = [hlo.constant(size, I32), start]
    return hlo.while_loop(lambda left, _: left > 0, lambda left, x: [left >> 1, step(left, x)], state)[1]


def _sample_count(logits: Value, num_samples: Array) -> Dim:
    require_rank("logits", logits, 2)
    require_rank("num_samples", num_samples, 0)
    count: Dim = num_samples.item()
    require(count >= 0, f"num_samples is {count}, but must not be negative")
    require(logits.shape[1] > 0, "logits must have at least one class")
    return count


def _categorical(stream: Stream, logits: Value, count: Dim) -> Value:
    """Samples by searching each row's running total. The stream is the one that TensorFlow has on one thread."""
    rows, classes = logits.shape
    logits = hlo.convert(logits, F64)
    logits = hlo.select(hlo.is_finite(logits), logits, -np.inf)
    peaks = hlo.maximum(hlo.reduce_max(logits, [1]), dtypes.finfo(F64).min)
    totals = hlo.scan(hlo.exp(logits - hlo.expand_dims(peaks, 1)), 1, hlo.add)
    targets = Philox(stream).uniform(TensorType(F64, (rows, count))) * hlo.gather(
        totals, [hlo.constant([classes - 1], I32)], 1
    )

    def narrow(left: Value, passed: Value) -> Value:
        further = passed + (left - (left >> 1))
        total = hlo.gather(totals, [hlo.iota(I32, passed.shape), further - 1])
        return hlo.select((further <= classes) & (total <= targets), further, passed)

    return _while_halving(classes, narrow, hlo.zeros(targets.shape, I32))


_CATEGORICAL = Signature(
    outputs=["output: output_dtype"], constants=["num_samples"], sizes=["num_samples"], T=FLOATS, output_dtype=INDICES
)


@op(
    "Multinomial",
    _CATEGORICAL,
    inputs=["logits: T", "num_samples: int32"],
    attrs={**SEEDS, "output_dtype": I64},
    stateful=True,
)
def multinomial(logits: Value, num_samples: Array, *, output_dtype: DType, context: LoweringContext) -> Value:
    count = _sample_count(logits, num_samples)
    words_per_row = 2 * round_up(count, 4)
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


def random_permutation(stream: Stream, size: Dim) -> Value:
    return Shuffle((Philox(stream).bits(TensorType(U32, (size,))),))


def _shuffle(stream: Stream, x: Value) -> Value:
    return x if at_most(x.size, 1) else hlo.gather(x, [random_permutation(stream, x.shape[0])])


@op("RandomShuffle", inputs=["value: T"], outputs=["output: T"], attrs=SEEDS, stateful=True, T=dtypes.ALL)
def shuffle(x: Value, *, context: LoweringContext) -> Value:
    # Each row but the last takes a quarter of a block, unless the rows are empty.
    blocks = minimum((x.shape[0] + 2) // 4, x.size) if x.rank else 0
    return _shuffle(streams.reserve(context, blocks), x)


@op(
    "StatelessShuffle",
    inputs=["value: T", "key: uint64", "counter: uint64", "alg: int32"],
    outputs=["output: T"],
    constants=["alg"],
    T=dtypes.ALL,
)
def stateless_shuffle(x: Value, key: Value, counter: Value, algorithm: Array) -> Value:
    return _shuffle(streams.keyed_philox(key, counter, algorithm), x)
