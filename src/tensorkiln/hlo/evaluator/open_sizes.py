"""Evaluates the integer arithmetic that a graph does on shapes, when some sizes are open.

A tensor that holds open sizes is an array of objects.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType
from tensorkiln.hlo import elementwise, sizes
from tensorkiln.hlo.evaluator.elementwise import COMPARISONS
from tensorkiln.hlo.evaluator.interpreter import RULES, Datum
from tensorkiln.hlo.ir import Apply, Compare, Convert, Direction, Function, Instruction, Sizes, Value, View
from tensorkiln.hlo.primitives import Concatenate, DynamicSlice, Gather, Reduce, Select
from tensorkiln.hlo.sizes import Dim, at_most, is_fixed
from tensorkiln.hlo.types import TensorType


def _of_naturals(apply: Callable[[Dim, Dim], Dim]) -> Callable[[Dim, Dim], Dim | None]:
    """Truncating is rounding down only for these."""
    return lambda a, b: apply(a, b) if sizes.at_most(0, a) and sizes.at_most(1, b) else None


def _compared(direction: Direction, a: Dim, b: Dim) -> bool | None:
    """Gives the outcome, if that is the same for all sizes."""
    signs = [
        sign
        for sign, is_excluded in ((-1, at_most(b, a)), (0, at_most(a + 1, b) or at_most(b + 1, a)), (1, at_most(a, b)))
        if not is_excluded
    ]
    outcomes = {bool(COMPARISONS[direction](sign, 0)) for sign in signs}
    return outcomes.pop() if len(outcomes) == 1 else None


_FUNCTIONS: dict[Function, Callable[..., Dim | None]] = {
    elementwise.negate: operator.neg,
    elementwise.absolute: lambda a: sizes.maximum(a, -a),
    elementwise.add: operator.add,
    elementwise.subtract: operator.sub,
    elementwise.multiply: operator.mul,
    elementwise.divide: _of_naturals(operator.floordiv),
    elementwise.remainder: _of_naturals(operator.mod),
    elementwise.minimum: sizes.minimum,
    elementwise.maximum: sizes.maximum,
}


def holds_sizes(value: Value, contents: Datum) -> bool:
    return isinstance(value.type, TensorType) and value.dtype != dtypes.STRING and contents.dtype == object


def fixed(value: Value, contents: Datum) -> Datum:
    """Gives `contents`, with every open size fixed at its present value."""
    return contents.astype(value.dtype) if holds_sizes(value, contents) else contents


def evaluate_open(it: Instruction, operands: Sequence[Array]) -> Array | None:
    """Evaluates an instruction whose operands hold open sizes, or gives None if the result is no polynomial in them."""
    if not isinstance(it.type, TensorType) or (it.dtype not in dtypes.INTEGERS and not isinstance(it, Compare)):
        return None
    match it:
        case Sizes():
            result = np.array(it.values, object).reshape(it.shape)
        case Compare():
            result = np.frompyfunc(partial(_compared, it.direction), 2, 1)(*(x.astype(object) for x in operands))
        case Convert():
            (result,) = operands
        case Apply() if it.function in _FUNCTIONS:
            result = np.frompyfunc(_FUNCTIONS[it.function], len(operands), 1)(*(x.astype(object) for x in operands))
        case View() | Concatenate() | Select():
            result = RULES[type(it)](it, *operands)
        case Gather() | DynamicSlice() if all(x.dtype != object for x in operands[1:]):
            result = RULES[type(it)](it, *operands)
        case Reduce() if isinstance(root := it.reducer.results[0], Apply) and root.function in _FUNCTIONS:
            if set(root.operands) != set(it.reducer.parameters):
                return None
            combine = np.frompyfunc(_FUNCTIONS[root.function], 2, 1, identity=operands[1].item())
            result = combine.reduce(operands[0].astype(object), it.axes)
        case _:
            return None
    return as_integers(np.asarray(result, object), it.dtype)


def as_integers(result: Array, dtype: DType) -> Array | None:
    """Makes it a condition that open sizes fit `dtype`. Gives None if one does not, or is None itself."""
    if any(size is None for size in result.flat):
        return None
    if dtype != dtypes.BOOL and not all(dtypes.lowest(dtype) <= size <= dtypes.highest(dtype) for size in result.flat):
        return None
    return result.astype(dtype) if is_fixed(*result.flat) else result
