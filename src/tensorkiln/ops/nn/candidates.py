"""What sampled softmax and noise-contrastive losses need besides a random sampler."""

from __future__ import annotations

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import F32, I32, I64, Array
from tensorkiln.hlo import Value
from tensorkiln.ops.preconditions import require, require_rank, require_shape
from tensorkiln.ops.random import SEEDS
from tensorkiln.ops.registry import HostKernels
from tensorkiln.ops.shape_rules import ResultShape, Unknown
from tensorkiln.support import memory

host_op = HostKernels(__name__)


def _require_true_classes(true_classes: Array, num_true: int) -> None:
    require_rank("true_classes", true_classes, 2)
    require_shape("true_classes", true_classes, (len(true_classes), num_true))


@host_op(
    "AllCandidateSampler",
    inputs=["true_classes: int64"],
    outputs=["sampled_candidates: int64", "true_expected_count: float32", "sampled_expected_count: float32"],
    attrs=SEEDS,
    stateful=True,
)
def all_candidates(true_classes: Array, *, num_true: int, num_sampled: int) -> tuple[Array, Array, Array]:
    _require_true_classes(true_classes, num_true)
    require(num_sampled > 0, f"num_sampled must be positive, but is {num_sampled}")
    memory.require(num_sampled * (I64.itemsize + F32.itemsize))
    return np.arange(num_sampled, dtype=I64), np.ones(true_classes.shape, F32), np.ones(num_sampled, F32)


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
def candidate_shapes(true_classes: Value, *, num_sampled: int) -> tuple[ResultShape, ...]:
    return [max(num_sampled, 0)], true_classes.shape, [max(num_sampled, 0)]


@host_op.shapes("ComputeAccidentalHits")
def hit_shapes(true_classes: Value, sampled: Value) -> list[ResultShape]:
    return [[Unknown(true_classes.size)]] * 3
