"""Ops that find the largest or smallest elements of each row."""

from __future__ import annotations

import math

import numpy as np

from tensorkiln import hlo
from tensorkiln.dtypes import FLOATS, I16, I32, INDICES, REALS, Array, DType
from tensorkiln.hlo import Dim, Value
from tensorkiln.ops.operands import normalize_axis, size_scalar
from tensorkiln.ops.preconditions import require, require_min_rank, require_rank
from tensorkiln.ops.registry import Lowerings

op = Lowerings(__name__)


def _largest(x: Value, k: Dim) -> list[Value]:
    require_min_rank("input", x, 1)
    require(0 <= k <= x.shape[-1], f"k is {k}, but must be from 0 to the size of the last dimension, {x.shape[-1]}")
    return hlo.top_k(x, k)


def _smallest(x: Value, k: Dim) -> list[Value]:
    mirror = hlo.negate if x.dtype in FLOATS else Value.__invert__
    values, positions = _largest(mirror(x), k)
    return [mirror(values), positions]


@op(
    "TopKV2",
    inputs=["input: T", "k: Tk"],
    outputs=["values: T", "indices: index_type"],
    attrs={"sorted": True, "Tk": I32, "index_type": I32},
    constants=["k"],
    sizes=["k"],
    T=REALS,
    Tk=INDICES | {I16},
    index_type=INDICES | {I16},
)
def top_k_v2(x: Value, k: Array, *, index_type: DType) -> tuple[Value, Value]:
    require_rank("k", k, 0)
    values, positions = _largest(x, size_scalar("k", k))
    require(x.shape[-1] <= np.iinfo(index_type).max, f"{index_type} cannot index {x.shape[-1]} columns")
    return values, hlo.convert(positions, index_type)


@op("TopK", inputs=["input: T"], outputs=["values: T", "indices: int32"], attrs={"sorted": True}, T=REALS)
def top_k(x: Value, *, k: int) -> list[Value]:
    return _largest(x, k)


@op(
    "NthElement",
    inputs=["input: T", "n: int32"],
    outputs=["values: T"],
    attrs={"reverse": False},
    constants=["n"],
    sizes=["n"],
    T=REALS,
)
def nth_element(x: Value, n: Array, *, reverse: bool) -> Value:
    require_rank("n", n, 0)
    require_min_rank("input", x, 1)
    place, size = size_scalar("n", n), x.shape[-1]
    require(0 <= place < size, f"n is {place}, but must be below the size of the last dimension, {size}")
    values, _ = (_largest if reverse else _smallest)(x, place + 1)
    return hlo.index_axis(values, x.rank - 1, place)


def _candidate_count(size: int, whole_size: int, tile: int, k: int, recall: float) -> int:
    """Counts the elements that ApproxTopK keeps without aggregation: TPU tiles, halved while the recall allows."""
    if size <= tile or k == 1:
        return min(size, tile)
    require(0 < recall <= 1, f"recall_target is {recall}, but must be above 0 and at most 1")
    require(size <= whole_size, f"reduction_input_size_override is {whole_size}, less than the input's {size}")
    windows = size if recall == 1 else min(max(int((1 - k) / math.log(recall)), tile), size)
    halvings = (whole_size // windows).bit_length() - 1
    if recall == 1 or not halvings:
        return size
    return math.ceil(size / (tile << min(halvings, (size // tile - 1).bit_length()))) * tile


@op(
    "ApproxTopK",
    inputs=["input: T"],
    outputs=["values: T", "indices: int32"],
    attrs={
        "reduction_dimension": -1,
        "recall_target": 0.95,
        "is_max_k": True,
        "reduction_input_size_override": -1,
        "aggregate_to_topk": True,
    },
    T=FLOATS,
)
def approx_top_k(
    x: Value,
    *,
    k: int,
    reduction_dimension: int,
    recall_target: float,
    is_max_k: bool,
    reduction_input_size_override: int,
    aggregate_to_topk: bool,
) -> list[Value]:
    """Finds the exact top k, as XLA does on a CPU."""
    axis = normalize_axis(reduction_dimension, x.rank, "reduction_dimension")
    if not aggregate_to_topk:
        size = int(x.shape[axis])
        whole_size = size if reduction_input_size_override < 0 else reduction_input_size_override
        k = _candidate_count(size, whole_size, 1024 if x.rank == 1 else 128, k, recall_target)
    results = (_largest if is_max_k else _smallest)(hlo.move_axis(x, axis, x.rank - 1), k)
    return [hlo.move_axis(result, x.rank - 1, axis) for result in results]
