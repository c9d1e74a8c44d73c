"""The candidate samplers of sampled softmax and noise-contrastive losses."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import F32, F64, I32, I64, Array
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.hlo import Value
from tensorkiln.ops.context import HostContext
from tensorkiln.ops.host_arrays import attribute_bytes, require_below
from tensorkiln.ops.preconditions import require, require_rank, require_shape
from tensorkiln.ops.random import SEEDS
from tensorkiln.ops.random.host_streams import Draws, node_stream
from tensorkiln.ops.registry import HostKernels, Signature
from tensorkiln.ops.resources import Store, Variable
from tensorkiln.ops.shape_rules import ResultShape, Unknown
from tensorkiln.support import memory

host_op = HostKernels(__name__)


def _require_true_classes(true_classes: Array, num_true: int) -> None:
    require_rank("true_classes", true_classes, 2)
    require_shape("true_classes", true_classes, (len(true_classes), num_true))


_SAMPLER = Signature(
    inputs=["true_classes: int64"],
    outputs=["sampled_candidates: int64", "true_expected_count: float32", "sampled_expected_count: float32"],
    attrs=SEEDS,
    stateful=True,
)
_BLOCKS_PER_CANDIDATE = 512
_BYTES_PER_CANDIDATE = 160  # in Python's list and dictionary
_MAX_LEARNED_RANGE = 1 << 30

Candidates = tuple[Array, Array, Array]


@host_op("AllCandidateSampler", _SAMPLER)
def all_candidates(true_classes: Array, *, num_true: int, num_sampled: int) -> Candidates:
    _require_true_classes(true_classes, num_true)
    require(num_sampled > 0, f"num_sampled must be positive, but is {num_sampled}")
    memory.require(num_sampled * (I64.itemsize + F32.itemsize))
    return np.arange(num_sampled, dtype=I64), np.ones(true_classes.shape, F32), np.ones(num_sampled, F32)


class _Distribution(NamedTuple):
    draw: Callable[[Draws], int]
    probabilities: Callable[[Array], Array]
    possible: int  # how many classes can be drawn


def _require_sizes(true_classes: Array, num_true: int, num_sampled: int, range_max: int) -> None:
    _require_true_classes(true_classes, num_true)
    require(
        min(num_sampled, range_max) > 0,
        f"num_sampled and range_max are {num_sampled} and {range_max}, but must be positive",
    )
    require_below("true_classes", true_classes, range_max)
    memory.require(num_sampled * _BYTES_PER_CANDIDATE)


def _sample(distribution: _Distribution, stream: Variable, true_classes: Array, count: int, unique: bool) -> Candidates:
    require(
        not unique or count <= distribution.possible,
        f"cannot draw {count} different classes from {distribution.possible}",
    )
    draws = Draws.reserved(stream, count * _BLOCKS_PER_CANDIDATE)
    picked: dict[int, int] = {}
    tries = 0
    while len(picked) < count:
        candidate = distribution.draw(draws)
        picked[candidate if unique else tries] = candidate
        tries += 1

    def expected_counts(classes: Array) -> Array:
        p = distribution.probabilities(classes).astype(F32)
        with np.errstate(divide="ignore"):
            return p * count if tries == count else -np.expm1(tries * np.log1p(-p))

    sampled = np.fromiter(picked.values(), I64)
    return sampled, expected_counts(true_classes), expected_counts(sampled)


@host_op("UniformCandidateSampler", _SAMPLER)
def uniform_candidates(
    true_classes: Array, *, num_true: int, num_sampled: int, unique: bool, range_max: int, context: HostContext
) -> Candidates:
    _require_sizes(true_classes, num_true, num_sampled, range_max)
    uniform = _Distribution(
        lambda draws: draws.below(range_max, 64), lambda x: np.full(x.shape, 1 / range_max), range_max
    )
    return _sample(uniform, node_stream(context), true_classes, num_sampled, unique)


@host_op("LogUniformCandidateSampler", _SAMPLER)
def log_uniform_candidates(
    true_classes: Array, *, num_true: int, num_sampled: int, unique: bool, range_max: int, context: HostContext
) -> Candidates:
    _require_sizes(true_classes, num_true, num_sampled, range_max)
    log_range = math.log1p(range_max)
    zipfian = _Distribution(
        lambda draws: (int(math.exp(draws.double() * log_range)) - 1) % range_max,
        lambda x: np.log((x + 2.0) / (x + 1.0)) / log_range,
        range_max,
    )
    return _sample(zipfian, node_stream(context), true_classes, num_sampled, unique)


class _Counts(Store):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.seen = np.zeros(classes, I64)

    def contents(self) -> list[object]:
        return [self.seen] if self.seen.any() else []


@host_op("LearnedUnigramCandidateSampler", _SAMPLER)
@host_op("ThreadUnsafeUnigramCandidateSampler", _SAMPLER)
def learned_candidates(
    true_classes: Array, *, num_true: int, num_sampled: int, unique: bool, range_max: int, context: HostContext
) -> Candidates:
    """Weighs each class by one more than the number of times that it has been a true one."""
    _require_sizes(true_classes, num_true, num_sampled, range_max)
    require(range_max <= _MAX_LEARNED_RANGE, f"range_max is {range_max}, but may be {_MAX_LEARNED_RANGE} at most")
    memory.require_array([4, range_max], I64)
    key = "counts", context.node.name, id(context.node.attrs)
    counts = context.resources.get(key, lambda: _Counts(range_max))
    with counts.lock:
        weights = counts.seen + 1
        ends = weights.cumsum()
        total = int(ends[-1])
        learned = _Distribution(
            lambda draws: int(ends.searchsorted(draws.below(total), "right")),
            lambda x: weights[x].astype(F32) / np.float32(total),
            range_max,
        )
        candidates = _sample(learned, node_stream(context), true_classes, num_sampled, unique)
        np.add.at(counts.seen, true_classes.ravel()[: 2**31 - 1 - total], 1)
    return candidates


def _alias_table(weights: Array) -> tuple[Array, list[int]]:
    """Builds Walker's table: for each class, the chance that it is kept, and the class that is taken otherwise."""
    shares = ((weights * len(weights)).astype(F64) / weights.cumsum(dtype=F64)[-1]).tolist()
    aliases = list(range(len(shares)))
    small, large = [i for i in aliases if shares[i] < 1], [i for i in aliases if shares[i] >= 1]
    while small and large:
        light, heavy = small.pop(), large.pop()
        aliases[light] = heavy
        shares[heavy] -= 1 - shares[light]
        (small if shares[heavy] < 1 else large).append(heavy)
    return np.array(shares, F32), aliases


def _fixed_distribution(weights: Array) -> _Distribution:
    with np.errstate(all="ignore"):
        total = weights.cumsum()[-1]
        require((weights >= 0).all() and 0 < total < np.inf, "the weights must be finite, not negative, and not all 0")
        kept, aliases = _alias_table(weights)

    def draw(draws: Draws) -> int:
        chance, index = draws.single(), draws.below(len(kept))
        return index if chance < kept[index] else aliases[index]

    return _Distribution(draw, lambda x: weights[x] / total, int(np.count_nonzero(weights)))


def _counts_in(vocabulary: bytes) -> list[float]:
    try:
        return [float(line.rpartition(b",")[2]) for line in vocabulary.splitlines() if line]
    except ValueError as error:
        raise InvalidArgumentError(f"each line of vocab_file must end with a number: {error!s:.100}") from None


@host_op(
    "FixedUnigramCandidateSampler",
    _SAMPLER,
    attrs={"vocab_file": "", "distortion": 1.0, "num_reserved_ids": 0, "num_shards": 1, "shard": 0, "unigrams": []},
)
def fixed_candidates(
    true_classes: Array,
    *,
    num_true: int,
    num_sampled: int,
    unique: bool,
    range_max: int,
    vocab_file: str,
    distortion: float,
    num_reserved_ids: int,
    num_shards: int,
    shard: int,
    unigrams: list[float],
    context: HostContext,
) -> Candidates:
    def create() -> _Distribution:
        require(bool(vocab_file) != bool(unigrams), "needs either vocab_file or unigrams, but not both")
        require(0 <= shard < num_shards, f"shard is {shard}, but must be in [0, {num_shards})")
        counts = np.array(unigrams or _counts_in(context.assets.read(attribute_bytes(vocab_file))), F32)
        reserved = len(range(shard, num_reserved_ids, num_shards))
        # TensorFlow numbers the words on from the reserved ids of this shard alone.
        own = counts[(shard - reserved) % num_shards :: num_shards]
        require(
            reserved + len(own) == range_max, f"range_max is {range_max}, but there are {reserved + len(own)} weights"
        )
        memory.require(range_max * _BYTES_PER_CANDIDATE)
        return _fixed_distribution(np.pad(own ** np.float32(distortion), (reserved, 0)))

    _require_sizes(true_classes, num_true, num_sampled, range_max)
    distribution = context.resources.get(("unigrams", context.node.name, id(context.node.attrs)), create)
    return _sample(distribution, node_stream(context), true_classes, num_sampled, unique)


@host_op(
    "ComputeAccidentalHits",
    inputs=["true_classes: int64", "sampled_candidates: int64"],
    outputs=["indices: int32", "ids: int64", "weights: float32"],
    attrs=SEEDS,
)
def accidental_hits(true_classes: Array, sampled: Array, *, num_true: int) -> tuple[Array, Array, Array]:
    _require_true_classes(true_classes, num_true)
    require_rank("sampled_candidates", sampled, 1)
    places = {candidate: place for place, candidate in enumerate(sampled.tolist())}
    rows, columns = np.nonzero(np.isin(true_classes, sampled))
    ids = np.array([places[hit] for hit in true_classes[rows, columns].tolist()], I64)
    return rows.astype(I32), ids, np.full(len(ids), dtypes.finfo(F32).min, F32)


@host_op.shapes("AllCandidateSampler", is_repeatable=True)
@host_op.shapes(
    "UniformCandidateSampler",
    "LogUniformCandidateSampler",
    "LearnedUnigramCandidateSampler",
    "ThreadUnsafeUnigramCandidateSampler",
    "FixedUnigramCandidateSampler",
)
def candidate_shapes(true_classes: Value, *, num_sampled: int) -> tuple[ResultShape, ...]:
    return [max(num_sampled, 0)], true_classes.shape, [max(num_sampled, 0)]


@host_op.shapes("ComputeAccidentalHits")
def hit_shapes(true_classes: Value, sampled: Value) -> list[ResultShape]:
    return [[Unknown(true_classes.size)]] * 3
