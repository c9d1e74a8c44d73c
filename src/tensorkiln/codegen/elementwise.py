"""The elementwise primitives on values in registers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.codegen import loops as k
from tensorkiln.codegen import math, storage
from tensorkiln.dtypes import DType
from tensorkiln.errors import UnimplementedError
from tensorkiln.hlo import Computation
from tensorkiln.hlo.ir import (
    Apply,
    Broadcast,
    Compare,
    Constant,
    Convert,
    Cost,
    Direction,
    Elementwise,
    Function,
    Reshape,
)
from tensorkiln.hlo.primitives import Bitcast, Select


def _is_float(x: k.Number) -> bool:
    return x.dtype.kind == "f"


def _absolute(x: k.Number) -> k.Number:
    return k.absolute(x) if _is_float(x) else k.select(x < 0, -x, x)


def _safe_divisor(y: k.Number) -> k.Number:
    """1 in place of the divisors that would trap."""
    traps = y.eq(0) | y.eq(-1) if y.dtype in dtypes.SIGNED else y.eq(0)
    return k.select(traps, 1, y)


def _divide(x: k.Number, y: k.Number) -> k.Number:
    if _is_float(x):
        return x / y
    quotient = k.select(y.eq(0), 0, x / _safe_divisor(y))
    return k.select(y.eq(-1), -x, quotient) if x.dtype in dtypes.SIGNED else quotient


def _remainder(x: k.Number, y: k.Number) -> k.Number:
    return x % (y if _is_float(x) else _safe_divisor(y))


def _propagating_nan(extreme: Callable[[k.Number, k.Number], k.Number]) -> Callable[[k.Number, k.Number], k.Number]:
    def apply(x: k.Number, y: k.Number) -> k.Number:
        if x.op is k.Op.CONSTANT:
            x, y = y, x
        # `extreme` gives its second operand's NaN already, so against a constant it is one instruction.
        result = extreme(y, x)
        return k.select(y.ne(y), y, result) if _is_float(x) else result

    return apply


def _shift_count(count: k.Number) -> k.Number:
    return count & (8 * count.dtype.itemsize - 1)


_FUNCTIONS: dict[Function, Callable[..., k.Number]] = {
    **math.FUNCTIONS,
    hlo.absolute: _absolute,
    hlo.negate: operator.neg,
    hlo.floor: k.floor,
    hlo.ceil: k.ceil,
    hlo.round_even: k.round_even,
    hlo.sqrt: k.sqrt,
    hlo.rsqrt: lambda x: 1 / k.sqrt(x),
    hlo.logical_not: operator.invert,
    hlo.popcount: k.popcount,
    hlo.add: operator.add,
    hlo.subtract: operator.sub,
    hlo.multiply: operator.mul,
    hlo.divide: _divide,
    hlo.remainder: _remainder,
    hlo.maximum: _propagating_nan(k.maximum),
    hlo.minimum: _propagating_nan(k.minimum),
    hlo.logical_and: operator.and_,
    hlo.logical_or: operator.or_,
    hlo.logical_xor: operator.xor,
    hlo.shift_left: lambda x, count: x << _shift_count(count),
    hlo.shift_right: lambda x, count: x >> _shift_count(count),
}
_COMPARISONS: dict[Direction, Callable[[k.Number, k.Number], k.Number]] = {
    Direction.EQ: k.Number.eq,
    Direction.NE: k.Number.ne,
    Direction.LT: operator.lt,
    Direction.LE: operator.le,
    Direction.GT: operator.gt,
    Direction.GE: operator.ge,
}


def convert(x: k.Number, dtype: DType) -> k.Number:
    result = k.convert(x, storage.register_dtype(dtype))
    if _is_float(x) and dtype in dtypes.INTEGERS:
        limits = np.iinfo(dtype)
        result = k.select(x >= float(limits.max + 1), limits.max, k.select(x <= float(limits.min), limits.min, result))
        return k.select(x.ne(x), 0, result)
    return storage.rounded(result, dtype)


def apply(it: Elementwise, operands: Sequence[k.Number]) -> k.Number:
    """Computes an elementwise instruction from its operands' values."""
    match it:
        case Select():
            return k.select(*operands)
        case Compare():
            return _COMPARISONS[it.direction](*operands)
        case Convert():
            return convert(operands[0], it.dtype)
        case Bitcast():
            bits = storage.encode(operands[0], it.operands[0].dtype)
            return storage.decode(k.bitcast(bits, storage.memory_dtype(it.dtype)), it.dtype)
    assert isinstance(it, Apply)
    if it.function.cost is Cost.TRANSCENDENTAL:
        operands = [k.splat(x, max(y.lanes for y in operands)) for x in operands]
    result = _FUNCTIONS[it.function](*operands)
    is_exact = it.function.cost is Cost.SIMPLE and it.function not in (hlo.add, hlo.subtract, hlo.multiply)
    return result if is_exact else storage.rounded(result, it.dtype)


def apply_function(function: Computation, arguments: Sequence[k.Number]) -> list[k.Number]:
    """Computes the results of a reducer, combiner or comparator, lane by lane. A constant result has one lane."""
    values = dict(zip(function.parameters, arguments, strict=True))
    for it in function.instructions[len(arguments) :]:
        if isinstance(it, Elementwise):
            values[it] = apply(it, [values[operand] for operand in it.operands])
        elif isinstance(it, Constant) and it.size == 1:
            values[it] = storage.literal(it.value.item(), it.dtype)
        elif isinstance(it, Reshape | Broadcast) and it.size == 1:
            values[it] = values[it.operands[0]]
        else:
            message = f"a comparator or reducer must be arithmetic on scalars, but this one has a {it.opcode}"
            raise UnimplementedError(message, node=it.origin)
    return [values[result] for result in function.results]
