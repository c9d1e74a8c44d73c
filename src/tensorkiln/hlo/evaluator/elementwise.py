"""The elementwise primitives. Each function's own meaning is in `hlo.elementwise`."""

from __future__ import annotations

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array
from tensorkiln.hlo.evaluator.interpreter import rule
from tensorkiln.hlo.ir import Apply, Compare, Convert, Direction
from tensorkiln.hlo.primitives import Bitcast, Select

COMPARISONS: dict[Direction, np.ufunc] = {
    Direction.EQ: np.equal,
    Direction.NE: np.not_equal,
    Direction.LT: np.less,
    Direction.LE: np.less_equal,
    Direction.GT: np.greater,
    Direction.GE: np.greater_equal,
}


def widen(x: Array) -> Array:
    return x.astype(dtypes.F32) if x.dtype in dtypes.NARROW_FLOATS else x


@rule(Apply)
def apply(it: Apply, *operands: Array) -> Array:
    return it.function.evaluate(*map(widen, operands))


@rule(Compare)
def compare(it: Compare, left: Array, right: Array) -> Array:
    return np.asarray(COMPARISONS[it.direction](widen(left), widen(right)))


@rule(Select)
def select(it: Select, condition: Array, then: Array, otherwise: Array) -> Array:
    return np.where(condition, then, otherwise)


@rule(Bitcast)
def bitcast(it: Bitcast, x: Array) -> Array:
    return x.view(it.to)


@rule(Convert)
def convert(it: Convert, x: Array) -> Array:
    to = it.to
    if to == dtypes.BOOL:
        return np.asarray(widen(x) != 0)
    x = widen(x.real if x.dtype in dtypes.COMPLEX and to not in dtypes.COMPLEX else x)
    if to in dtypes.NARROW_FLOATS:
        return x.astype(dtypes.F32).astype(to)  # through f32, as Eigen does
    if x.dtype in dtypes.FLOATS and to in dtypes.INTEGERS:
        limits = np.iinfo(to)
        too_high = x >= float(limits.max + 1)
        inside = np.where(too_high | np.isnan(x), 0, np.maximum(x, float(limits.min))).astype(to)
        return np.where(too_high, to.type(limits.max), inside)
    return x.astype(to)
