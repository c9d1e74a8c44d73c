"""The elementwise primitives."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array
from tensorkiln.hlo.evaluator.interpreter import rule
from tensorkiln.hlo.ir import Instruction
from tensorkiln.hlo.opcodes import Opcode


def widen(x: Array) -> Array:
    return x.astype(dtypes.F32) if x.dtype in dtypes.NARROW_FLOATS else x


def _divide(x: Array, y: Array) -> Array:
    if x.dtype not in dtypes.INTEGERS:
        return x / y
    return (x - np.fmod(x, y)) // y  # NumPy's integer division by zero gives 0


def _logistic(x: Array) -> Array:
    if x.dtype in dtypes.COMPLEX:
        return 1 / (1 + np.exp(-x))
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _power(x: Array, y: Array) -> Array:
    if x.dtype in dtypes.COMPLEX:
        return np.exp(y * np.log(x.astype(dtypes.C128))).astype(x.dtype)
    return np.power(x, y)


def _from_math(function: Callable[[float], float]) -> Callable[[Array], Array]:
    return lambda x: np.fromiter(map(function, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)


def _complex(real: Array, imag: Array) -> Array:
    return np.stack(np.broadcast_arrays(real, imag), -1).view(np.result_type(real, np.complex64))[..., 0]


def _count(x: Array, count: Array) -> Array:
    return count & (8 * x.itemsize - 1)


FUNCTIONS: dict[Opcode, Callable[..., Any]] = {
    Opcode.ABS: np.abs,
    Opcode.NEGATE: np.negative,
    Opcode.FLOOR: np.floor,
    Opcode.CEIL: np.ceil,
    Opcode.ROUND: np.rint,
    Opcode.SQRT: np.sqrt,
    Opcode.RSQRT: lambda x: 1 / np.sqrt(x),
    Opcode.EXP: np.exp,
    Opcode.EXPM1: np.expm1,
    Opcode.LOG: np.log,
    Opcode.LOG1P: np.log1p,
    Opcode.LOGISTIC: _logistic,
    Opcode.TANH: np.tanh,
    Opcode.ERF: _from_math(math.erf),
    Opcode.ERFC: _from_math(math.erfc),
    Opcode.SIN: np.sin,
    Opcode.COS: np.cos,
    Opcode.TAN: np.tan,
    Opcode.NOT: np.invert,
    Opcode.POPCOUNT: lambda x: np.bitwise_count(x.view(dtypes.unsigned(x.dtype))),
    Opcode.REAL: np.real,
    Opcode.IMAG: np.imag,
    Opcode.ADD: np.add,
    Opcode.SUBTRACT: np.subtract,
    Opcode.MULTIPLY: np.multiply,
    Opcode.DIVIDE: _divide,
    Opcode.REMAINDER: np.fmod,
    Opcode.POWER: _power,
    Opcode.ATAN2: np.arctan2,
    Opcode.MAXIMUM: np.maximum,
    Opcode.MINIMUM: np.minimum,
    Opcode.AND: np.bitwise_and,
    Opcode.OR: np.bitwise_or,
    Opcode.XOR: np.bitwise_xor,
    Opcode.SHIFT_LEFT: lambda x, count: x << _count(x, count),
    Opcode.SHIFT_RIGHT: lambda x, count: x >> _count(x, count),
    Opcode.COMPLEX: _complex,
}


@rule(*FUNCTIONS)
def apply_function(instruction: Instruction, *operands: Array) -> Any:
    return FUNCTIONS[instruction.opcode](*map(widen, operands))


@rule(Opcode.COMPARE)
def compare(instruction: Instruction, left: Array, right: Array) -> Any:
    return getattr(operator, instruction.direction)(widen(left), widen(right))


@rule(Opcode.SELECT)
def select(instruction: Instruction, condition: Array, then: Array, otherwise: Array) -> Array:
    return np.where(condition, then, otherwise)


@rule(Opcode.BITCAST)
def bitcast(instruction: Instruction, x: Array) -> Array:
    return x.view(instruction.to)


@rule(Opcode.CONVERT)
def convert(instruction: Instruction, x: Array) -> Any:
    to = instruction.to
    if to == dtypes.BOOL:
        return widen(x) != 0
    x = widen(x.real if x.dtype in dtypes.COMPLEX and to not in dtypes.COMPLEX else x)
    if to in dtypes.NARROW_FLOATS:
        return x.astype(dtypes.F32).astype(to)  # through f32, as Eigen does
    if x.dtype in dtypes.FLOATS and to in dtypes.INTEGERS:
        limits = np.iinfo(to)
        too_high = x >= float(limits.max + 1)
        inside = np.where(too_high | np.isnan(x), 0, np.maximum(x, float(limits.min))).astype(to)
        return np.where(too_high, to.type(limits.max), inside)
    return x.astype(to)
