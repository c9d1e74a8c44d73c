"""Reductions and cumulative ops."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import BOOL, FLOATS, I32, I64, INDICES, INTEGERS, NUMBERS, REALS, Array, DType
from tensorkiln.hlo import Operand, Value
from tensorkiln.hlo.sizes import maximum
from tensorkiln.hlo.types import replaced
from tensorkiln.ops.operands import distinct_axes, highest_finite, lowest_finite, scalar_axis, widen, widened
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.registry import Lowerings, Signature

op = Lowerings(__name__)

Reduction = Callable[[Value, Sequence[int]], Value]


def _reduction(name: str, function: Reduction, types: Collection[DType] | None = None) -> None:
    element = "T" if types else "bool"

    @op(
        name,
        Signature(T=types) if types else Signature(),
        inputs=[f"input: {element}", "reduction_indices: Tidx"],
        outputs=[f"output: {element}"],
        attrs={"keep_dims": False, "Tidx": I32},
        constants=["reduction_indices"],
        Tidx=INDICES,
    )
    def lower(x: Value, indices: Array, *, keep_dims: bool) -> Value:
        axes = distinct_axes(indices.ravel().tolist(), x.rank)
        result = hlo.convert(function(widen(x), axes), x.dtype)
        if keep_dims:
            return hlo.reshape(result, [1 if axis in axes else size for axis, size in enumerate(x.shape)])
        return result


def _mean(x: Value, axes: Sequence[int]) -> Value:
    if x.dtype in INTEGERS:
        x = hlo.convert(x, I64 if x.dtype in dtypes.SIGNED else dtypes.U64)
    total, count = hlo.reduce_sum(x, axes), math.prod(x.shape[axis] for axis in axes)
    return total / (count if x.dtype in FLOATS else maximum(count, 1))


def _euclidean_norm(x: Value, axes: Sequence[int]) -> Value:
    total = hlo.reduce_sum(x * hlo.conjugate(x), axes)
    return hlo.sqrt(hlo.convert(total, dtypes.F64) if x.dtype in INTEGERS else total)


_reduction("Sum", hlo.reduce_sum, NUMBERS)
_reduction("Prod", hlo.reduce_product, NUMBERS)
_reduction("Max", hlo.reduce_max, REALS)
_reduction("Min", hlo.reduce_min, REALS)
_reduction("Mean", _mean, NUMBERS)
_reduction("EuclideanNorm", _euclidean_norm, NUMBERS)
_reduction("All", hlo.reduce_all)
_reduction("Any", hlo.reduce_any)


def _arg_reduction(name: str, beats: Callable[[Value, Operand], Value], worst: Callable[[DType], Operand]) -> None:
    def keep_better(best: Value, best_at: Value, other: Value, other_at: Value) -> list[Value]:
        # A reduction may run in any order, so a tie must name its winner: the earlier.
        wins = beats(other, best) | (hlo.equal(other, best) & (other_at < best_at))
        return [hlo.select(wins, other, best), hlo.select(wins, other_at, best_at)]

    @op(
        name,
        inputs=["input: T", "dimension: Tidx"],
        outputs=["output: output_type"],
        attrs={"Tidx": I32, "output_type": I64},
        constants=["dimension"],
        T=REALS | {BOOL},
        output_type={dtypes.I16, dtypes.U16, I32, I64},
    )
    def lower(x: Value, dimension: Array, *, output_type: DType) -> Value:
        axis = scalar_axis(dimension, x.rank)
        require(x.shape[axis], f"axis {axis} is empty in shape {list(x.shape)}")
        start = worst(x.dtype)
        if x.dtype == BOOL:
            x = hlo.convert(x, dtypes.U8)
        elif x.dtype in FLOATS:
            x = hlo.select(beats(x, start), x, start)  # NaN never wins
        positions = hlo.iota(I32 if x.shape[axis] < 2**31 else I64, x.shape, axis)
        return hlo.convert(hlo.reduce([x, positions], [start, 0], [axis], keep_better)[1], output_type)


_arg_reduction("ArgMax", lambda a, b: a > b, lowest_finite)
_arg_reduction("ArgMin", lambda a, b: a < b, highest_finite)


def _cumulative(name: str, combine: Callable[[Value, Value], Value], identity: float, types: Collection[DType]) -> None:
    @op(
        name,
        inputs=["x: T", "axis: Tidx"],
        outputs=["out: T"],
        attrs={"exclusive": False, "reverse": False, "Tidx": I32},
        constants=["axis"],
        T=types,
        Tidx=INDICES,
    )
    def lower(x: Value, given_axis: Array, *, exclusive: bool, reverse: bool) -> Value:
        axis = scalar_axis(given_axis, x.rank)
        if exclusive:
            shift, none = -1 if reverse else 1, [0] * x.rank
            x = hlo.pad(x, identity, replaced(none, axis, shift), replaced(none, axis, -shift))
        return hlo.scan(x, axis, combine, reverse)


@widened
def _log_add_exp(a: Value, b: Value) -> Value:
    low, high = hlo.minimum(a, b), hlo.maximum(a, b)
    return hlo.select(hlo.is_inf(high), high, high + hlo.log1p(hlo.exp(low - high)))


_cumulative("Cumsum", hlo.add, 0, NUMBERS)
_cumulative("Cumprod", hlo.multiply, 1, NUMBERS)
_cumulative("CumulativeLogsumexp", _log_add_exp, -math.inf, FLOATS)
