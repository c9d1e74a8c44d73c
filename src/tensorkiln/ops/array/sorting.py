"""Sorting and selection."""

from __future__ import annotations

import math

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import FLOATS, I16, I32, INDICES, REALS, Array, DType
from tensorkiln.graph.nodes import Callee
from tensorkiln.hlo import Value
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.operands import normalize_axis
from tensorkiln.ops.preconditions import require, require_min_rank, require_one_shape, require_rank
from tensorkiln.ops.registry import op
from tensorkiln.ops.xla.scalar_functions import scalar_function


def _largest(x: Value, k: int) -> list[Value]:
    require_min_rank("input", x, 1)
    require(0 <= k <= x.shape[-1], f"k is {k}, but must be from 0 to the size of the last dimension, {x.shape[-1]}")
    return hlo.top_k(x, k)


def _smallest(x: Value, k: int) -> list[Value]:
    mirror = hlo.negate if x.dtype in FLOATS else Value.__invert__
    values, positions = _largest(mirror(x), k)
    return [mirror(values), positions]


@op(
    "TopKV2",
    inputs=["input: T", "k: Tk"],
    outputs=["values: T", "indices: index_type"],
    attrs={"sorted": True, "Tk": I32, "index_type": I32},
    constants=["k"],
    T=REALS,
    Tk=INDICES | {I16},
    index_type=INDICES | {I16},
)
def top_k_v2(x: Value, k: Array, *, index_type: DType) -> tuple[Value, Value]:
    require_rank("k", k, 0)
    values, positions = _largest(x, int(k))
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
    T=REALS,
)
def nth_element(x: Value, n: Array, *, reverse: bool) -> Value:
    require_rank("n", n, 0)
    require_min_rank("input", x, 1)
    require(0 <= n < x.shape[-1], f"n is {n}, but must be below the size of the last dimension, {x.shape[-1]}")
    values, _ = (_largest if reverse else _smallest)(x, int(n) + 1)
    return hlo.index_axis(values, x.rank - 1, int(n))


def _candidate_count(size: int, whole_size: int, tile: int, k: int, recall: float) -> int:
    """How many elements ApproxTopK keeps without aggregation: whole TPU tiles, halved while the recall allows."""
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
    """Exact, as in XLA on a CPU."""
    axis = normalize_axis(reduction_dimension, x.rank, "reduction_dimension")
    if not aggregate_to_topk:
        size = x.shape[axis]
        whole_size = size if reduction_input_size_override < 0 else reduction_input_size_override
        k = _candidate_count(size, whole_size, 1024 if x.rank == 1 else 128, k, recall_target)
    results = (_largest if is_max_k else _smallest)(hlo.move_axis(x, axis, x.rank - 1), k)
    return [hlo.move_axis(result, x.rank - 1, axis) for result in results]


_VARIADIC = {"outputs": ["outputs: list(T)"], "attrs": {"is_stable": False}, "T": dtypes.PLAIN}


@op("XlaVariadicSort", inputs=["inputs: list(T)", "dimension: int32"], constants=["dimension"], **_VARIADIC)
def variadic_sort(
    inputs: list[Value], dimension: Array, *, comparator: Callee, context: LoweringContext
) -> list[Value]:
    require_rank("dimension", dimension, 0)
    return sort_along(inputs, dimension=int(dimension), comparator=comparator, context=context)


@op("XlaVariadicSortLegacy", inputs=["inputs: list(T)"], **_VARIADIC)
def sort_along(inputs: list[Value], *, dimension: int, comparator: Callee, context: LoweringContext) -> list[Value]:
    """What the importer makes of an older XlaVariadicSort, whose dimension is an attribute."""
    require_one_shape(inputs)
    axis, last = normalize_axis(dimension, inputs[0].rank, "dimension"), inputs[0].rank - 1
    rows = [hlo.move_axis(x, axis, last) for x in inputs]
    return [hlo.move_axis(x, last, axis) for x in hlo.sort(rows, scalar_function(context, comparator))]


def _flip_negatives(bits: Value) -> Value:
    """Turns sign and magnitude into two's complement, or back."""
    return hlo.select(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _sort_by_key(keys: Value, *payloads: Value) -> list[Value]:
    """Ascending, and for floats in IEEE's total order: -NaN, -inf, ..., -0, +0, ..., inf, NaN."""
    require_one_shape([keys, *payloads])
    require_min_rank("the keys", keys, 1)
    if keys.dtype not in FLOATS:
        return hlo.sort([keys, *payloads], lambda left, right, *_: left < right)
    ordinals, *others = _sort_by_key(_flip_negatives(hlo.bitcast(keys, dtypes.signed(keys.dtype))), *payloads)
    return [hlo.bitcast(_flip_negatives(ordinals), keys.dtype), *others]


@op("XlaSort", inputs=["input: T"], outputs=["output: T"], T=REALS | {dtypes.BOOL})
def xla_sort(x: Value) -> Value:
    return _sort_by_key(x)[0]


@op(
    "XlaKeyValueSort",
    inputs=["keys: K", "values: V"],
    outputs=["sorted_keys: K", "sorted_values: V"],
    K=REALS,
    V=dtypes.PLAIN,
)
def key_value_sort(keys: Value, values: Value) -> list[Value]:
    return _sort_by_key(keys, values)
