"""The elementwise primitives on values in registers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorkiln import dtypes
from tensorkiln.codegen import loops as k
from tensorkiln.codegen import math, storage
from tensorkiln.dtypes import BOOL, DType
from tensorkiln.errors import UnimplementedError
from tensorkiln.hlo import Computation, Instruction, Opcode
from tensorkiln.hlo.opcodes import ELEMENTWISE, TRANSCENDENTAL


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


_FUNCTIONS: dict[Opcode, Callable[..., k.Number]] = {
    Opcode.ABS: _absolute,
    Opcode.NEGATE: operator.neg,
    Opcode.FLOOR: k.floor,
    Opcode.CEIL: k.ceil,
    Opcode.ROUND: k.round_even,
    Opcode.SQRT: k.sqrt,
    Opcode.RSQRT: lambda x: 1 / k.sqrt(x),
    Opcode.NOT: operator.invert,
    Opcode.POPCOUNT: k.popcount,
    Opcode.ADD: operator.add,
    Opcode.SUBTRACT: operator.sub,
    Opcode.MULTIPLY: operator.mul,
    Opcode.DIVIDE: _divide,
    Opcode.REMAINDER: _remainder,
    Opcode.MAXIMUM: _propagating_nan(k.maximum),
    Opcode.MINIMUM: _propagating_nan(k.minimum),
    Opcode.AND: operator.and_,
    Opcode.OR: operator.or_,
    Opcode.XOR: operator.xor,
    Opcode.SHIFT_LEFT: lambda x, count: x << _shift_count(count),
    Opcode.SHIFT_RIGHT: lambda x, count: x >> _shift_count(count),
}
_ROUNDING = TRANSCENDENTAL | {Opcode.SQRT, Opcode.RSQRT, Opcode.ADD, Opcode.SUBTRACT, Opcode.MULTIPLY, Opcode.DIVIDE}
_COMPARISONS: dict[str, Callable[..., Any]] = {"eq": k.Number.eq, "ne": k.Number.ne}


def convert(x: k.Number, dtype: DType) -> k.Number:
    result = k.convert(x, storage.register_dtype(dtype))
    if _is_float(x) and dtype in dtypes.INTEGERS:
        limits = np.iinfo(dtype)
        result = k.select(x >= float(limits.max + 1), limits.max, k.select(x <= float(limits.min), limits.min, result))
        return k.select(x.ne(x), 0, result)
    return storage.rounded(result, dtype)


def apply(instruction: Instruction, operands: Sequence[k.Number]) -> k.Number:
    """The value of an elementwise instruction, given its operands' values."""
    opcode, dtype = instruction.opcode, instruction.dtype
    match opcode:
        case Opcode.SELECT:
            return k.select(*operands)
        case Opcode.COMPARE:
            return (_COMPARISONS.get(instruction.direction) or getattr(operator, instruction.direction))(*operands)
        case Opcode.CONVERT:
            return convert(operands[0], dtype)
        case Opcode.BITCAST:
            bits = storage.encode(operands[0], instruction.operands[0].dtype)
            return storage.decode(k.bitcast(bits, storage.memory_dtype(dtype)), dtype)
    if opcode in TRANSCENDENTAL:
        lanes = max(x.lanes for x in operands)
        result = getattr(math, opcode.name.lower())(*(k.splat(x, lanes) for x in operands))
    else:
        result = _FUNCTIONS[opcode](*operands)
    return storage.rounded(result, dtype) if opcode in _ROUNDING and dtype != BOOL else result


def apply_function(function: Computation, arguments: Sequence[k.Number]) -> list[k.Number]:
    """The results of a reducer, combiner or comparator, lane by lane. A constant result has one lane."""
    values = dict(zip(function.parameters, arguments, strict=True))
    for instruction in function.instructions[len(arguments) :]:
        if instruction.opcode in ELEMENTWISE:
            values[instruction] = apply(instruction, [values[operand] for operand in instruction.operands])
        elif instruction.opcode is Opcode.CONSTANT and instruction.size == 1:
            values[instruction] = storage.literal(instruction.value.item(), instruction.dtype)
        elif instruction.opcode in (Opcode.RESHAPE, Opcode.BROADCAST) and instruction.size == 1:
            values[instruction] = values[instruction.operands[0]]
        else:
            message = f"a comparator or reducer must be arithmetic on scalars, but this one has a {instruction.opcode}"
            raise UnimplementedError(message, node=instruction.origin)
    return [values[result] for result in function.results]
