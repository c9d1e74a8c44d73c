"""Evaluates the integer arithmetic that a graph does on shapes, when some sizes are open.

A tensor that holds open sizes is an array of objects.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType
from tensorkiln.hlo.evaluator.interpreter import RULES
from tensorkiln.hlo.ir import Instruction, Value
from tensorkiln.hlo.opcodes import VIEWS, Opcode
from tensorkiln.hlo.sizes import Extent, is_fixed
from tensorkiln.hlo.types import TensorType

_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def _sorted(a: Extent, b: Extent) -> tuple[Extent, Extent]:
    # An open size is nearly always at least the bound that it is held against, and may equal it.
    a, b = (b, a) if is_fixed(a) else (a, b)
    return (b, a) if a >= b else (a, b)


def _truncated_quotient(a: Extent, b: Extent) -> Extent:
    if not b:
        return 0
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_ELEMENTWISE: dict[Opcode, Callable[..., Any]] = {
    Opcode.CONVERT: lambda a: a,
    Opcode.NEGATE: lambda a: -a,
    Opcode.ABS: abs,
    Opcode.ADD: lambda a, b: a + b,
    Opcode.SUBTRACT: lambda a, b: a - b,
    Opcode.MULTIPLY: lambda a, b: a * b,
    Opcode.DIVIDE: _truncated_quotient,
    Opcode.REMAINDER: lambda a, b: a - _truncated_quotient(a, b) * b if b else 0,
    Opcode.MINIMUM: lambda a, b: _sorted(a, b)[0],
    Opcode.MAXIMUM: lambda a, b: _sorted(a, b)[1],
    Opcode.SELECT: lambda condition, a, b: a if condition else b,
}
_REDUCERS = (Opcode.ADD, Opcode.MULTIPLY, Opcode.MINIMUM, Opcode.MAXIMUM)


def holds_sizes(value: Value, contents: Any) -> bool:
    return isinstance(value.type, TensorType) and value.dtype != dtypes.STRING and contents.dtype == object


def fixed(value: Value, contents: Any) -> Any:
    """`contents`, with every open size fixed at its present value."""
    return contents.astype(value.dtype) if holds_sizes(value, contents) else contents


def evaluate_open(it: Instruction, operands: Sequence[Array]) -> Array | None:
    """The value of an instruction whose operands hold open sizes, or None if that is no polynomial in them."""
    if it.opcode is Opcode.COMPARE:
        return np.asarray(_COMPARISONS[it.direction](*operands), bool)
    if not isinstance(it.type, TensorType) or it.dtype not in dtypes.INTEGERS:
        return None
    if it.opcode in _ELEMENTWISE:
        result = np.frompyfunc(_ELEMENTWISE[it.opcode], len(operands), 1)(*(x.astype(object) for x in operands))
    elif it.opcode in VIEWS or it.opcode in (Opcode.CONCATENATE, Opcode.SIZES):
        result = it.value if it.opcode is Opcode.SIZES else RULES[it.opcode](it, *operands)
    elif it.opcode in (Opcode.GATHER, Opcode.DYNAMIC_SLICE):
        result = RULES[it.opcode](it, operands[0], *map(fixed, it.operands[1:], operands[1:]))
    elif it.opcode is Opcode.REDUCE and (reducer := plain_reducer(it)) in _REDUCERS:
        combine = np.frompyfunc(_ELEMENTWISE[reducer], 2, 1, identity=operands[1].item())
        result = combine.reduce(operands[0].astype(object), it.axes)
    else:
        return None
    return _unless_overflowed(np.asarray(result, object), it.dtype)


def plain_reducer(it: Instruction) -> Opcode | None:
    """The one operation that a reduction applies, if it is as simple as that."""
    result = it.reducer.results[0]
    return result.opcode if set(result.operands) == set(it.reducer.parameters) else None


def _unless_overflowed(result: Array, dtype: DType) -> Array | None:
    if not all(dtypes.lowest(dtype) <= size <= dtypes.highest(dtype) for size in result.flat):
        return None
    return result.astype(dtype) if is_fixed(*result.flat) else result
