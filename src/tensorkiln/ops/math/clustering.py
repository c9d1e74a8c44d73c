"""What k-means needs: the nearest centres, and random ones to start from."""

from __future__ import annotations

import math

import numpy as np

from tensorkiln import hlo
from tensorkiln.dtypes import F32, I64, Array
from tensorkiln.hlo import Value
from tensorkiln.hlo.sizes import minimum
from tensorkiln.ops.host_arrays import scalar
from tensorkiln.ops.math.matmul import matmul
from tensorkiln.ops.preconditions import require, require_rank
from tensorkiln.ops.random.host_streams import Draws
from tensorkiln.ops.registry import HostKernels, Lowerings
from tensorkiln.ops.shape_rules import ResultShape, Unknown, a_scalar
from tensorkiln.support import deadlines

op = Lowerings(__name__)
host_op = HostKernels(__name__)


@op(
    "NearestNeighbors",
    inputs=["points: float32", "centers: float32", "k: int64"],
    outputs=["nearest_center_indices: int64", "nearest_center_distances: float32"],
    constants=["k"],
)
def nearest_centers(points: Value, centers: Value, k: Array) -> tuple[Value, Value]:
    require_rank("points", points, 2)
    require_rank("centers", centers, 2)
    require(points.shape[0] > 0, "needs at least one point")
    require(scalar("k", k) >= 0, f"k is {k}, but must not be negative")
    products = matmul(points, centers, transpose_a=False, transpose_b=True)
    halves = (hlo.reduce_sum(centers * centers, [1]) / 2 - products) + hlo.expand_dims(
        hlo.reduce_sum(points * points, [1]) / 2, 1
    )
    ranked = hlo.sort([halves, hlo.iota(I64, halves.shape, 1)], lambda left, right, *_: left < right)
    halves, indices = (hlo.slice_axis(x, 1, 0, minimum(k.item(), centers.shape[0])) for x in ranked)
    return indices, halves * 2


@host_op("KMC2ChainInitialization", inputs=["distances: float32", "seed: int64"], outputs=["index: int64"])
def end_of_chain(distances: Array, seed: Array) -> Array:
    """Runs one Markov chain of the k-MC² algorithm."""
    require_rank("distances", distances, 1)
    require(distances.size, "needs at least one distance")
    draws, chosen = Draws(scalar("seed", seed)), 0
    for candidate in range(1, len(distances)):
        if distances[candidate] > draws.single() * distances[chosen]:
            chosen = candidate
    return np.array(chosen, I64)


@host_op(
    "KmeansPlusPlusInitialization",
    inputs=["points: float32", "num_to_sample: int64", "seed: int64", "num_retries_per_sample: int64"],
    outputs=["samples: float32"],
)
def spread_centers(points: Array, num_to_sample: Array, seed: Array, num_retries: Array) -> Array:
    """Draws points in proportion to their squared distances from those that are chosen, and keeps the best try."""
    require_rank("points", points, 2)
    wanted, retries = scalar("num_to_sample", num_to_sample), scalar("num_retries_per_sample", num_retries)
    require(0 < wanted <= len(points), f"cannot choose {wanted} of {len(points)} points")
    tries = 1 + (retries if retries >= 0 else 2 + int(math.log(wanted)))
    draws, half_norms = Draws(scalar("seed", seed)), (points * points).sum(axis=1) / 2
    distances = np.full(len(points), np.inf, F32)
    chosen: list[int] = []

    def draw() -> tuple[int, Array]:
        deadlines.check()
        ends = distances.cumsum()
        is_weighted = chosen and 0 < ends[-1] < np.inf
        while True:
            index = (
                int(ends.searchsorted(draws.single() * ends[-1], "right"))
                if is_weighted
                else draws.below(len(points), 64)
            )
            if (index := min(index, len(points) - 1)) not in chosen:
                return index, np.minimum(distances, (half_norms - points @ points[index] + half_norms[index]).clip(0))

    for _ in range(wanted):
        index, distances = min((draw() for _ in range(tries)), key=lambda drawn: drawn[1].sum())
        distances[index] = 0
        chosen.append(index)
    return points[chosen]


host_op.shapes("KMC2ChainInitialization")(a_scalar)


@host_op.shapes("KmeansPlusPlusInitialization")
def centers_shape(points: Value, *others: Value) -> ResultShape:
    return Unknown(), *points.shape[1:]
