"""The elementwise functions: each one's name, operands, meaning in NumPy and cost.

`codegen` says how each is computed in registers.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import COMPLEX, FLOATS, INEXACT, INTEGERS, NUMBERS, REALS, Array
from tensorkiln.hlo.ir import Cost, Function

_BITS = INTEGERS | {dtypes.BOOL}
_COMPLEX_OF = {dtypes.F32: dtypes.C64, dtypes.F64: dtypes.C128}


def _divide(x: Array, y: Array) -> Array:
    # NumPy's integer division by zero gives 0.
    return np.asarray((x - np.fmod(x, y)) // y if x.dtype in INTEGERS else x / y)


def _logistic(x: Array) -> Array:
    if x.dtype in COMPLEX:
        return np.asarray(1 / (1 + np.exp(-x)))
    small = np.exp(-np.abs(x))
    return np.asarray(np.where(x < 0, small, 1) / (1 + small))


def _power(x: Array, y: Array) -> Array:
    return np.asarray(np.exp(y * np.log(x.astype(dtypes.C128))) if x.dtype in COMPLEX else np.power(x, y), x.dtype)


def _from_math(function: Callable[[float], float]) -> Callable[[Array], Array]:
    return lambda x: np.fromiter(map(function, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)


def _complex(real: Array, imag: Array) -> Array:
    return np.stack(np.broadcast_arrays(real, imag), -1).view(_COMPLEX_OF[real.dtype])[..., 0]


def _shift(apply: np.ufunc) -> Callable[[Array, Array], Array]:
    """The count is taken modulo the width."""
    return lambda x, count: apply(x, count & (8 * x.itemsize - 1))


absolute = Function("abs", 1, NUMBERS, np.abs, result=dtypes.real_part)
negate = Function("negate", 1, NUMBERS, np.negative)
floor = Function("floor", 1, FLOATS, np.floor)
ceil = Function("ceil", 1, FLOATS, np.ceil)
round_even = Function("round", 1, FLOATS, np.rint)
add = Function("add", 2, NUMBERS | {dtypes.STRING}, np.add)
subtract = Function("subtract", 2, NUMBERS, np.subtract)
multiply = Function("multiply", 2, NUMBERS, np.multiply)
# NaN wins. Which of two zeros of opposite sign is returned is not defined.
maximum = Function("maximum", 2, REALS, np.maximum)
minimum = Function("minimum", 2, REALS, np.minimum)

# Integers truncate. For them x / 0 and x % 0 are 0, and the lowest value over -1 wraps.
divide = Function("divide", 2, NUMBERS, _divide, Cost.DIVISION)
remainder = Function("remainder", 2, REALS, np.fmod, Cost.DIVISION)  # with the dividend's sign
sqrt = Function("sqrt", 1, INEXACT, np.sqrt, Cost.DIVISION)
rsqrt = Function("rsqrt", 1, INEXACT, lambda x: 1 / np.sqrt(x), Cost.DIVISION)

exp = Function("exp", 1, INEXACT, np.exp, Cost.TRANSCENDENTAL)
expm1 = Function("expm1", 1, INEXACT, np.expm1, Cost.TRANSCENDENTAL)
log = Function("log", 1, INEXACT, np.log, Cost.TRANSCENDENTAL)
log1p = Function("log1p", 1, INEXACT, np.log1p, Cost.TRANSCENDENTAL)
logistic = Function("logistic", 1, INEXACT, _logistic, Cost.TRANSCENDENTAL)
tanh = Function("tanh", 1, INEXACT, np.tanh, Cost.TRANSCENDENTAL)
erf = Function("erf", 1, FLOATS, _from_math(math.erf), Cost.TRANSCENDENTAL)
erfc = Function("erfc", 1, FLOATS, _from_math(math.erfc), Cost.TRANSCENDENTAL)
sin = Function("sin", 1, INEXACT, np.sin, Cost.TRANSCENDENTAL)
cos = Function("cos", 1, INEXACT, np.cos, Cost.TRANSCENDENTAL)
tan = Function("tan", 1, INEXACT, np.tan, Cost.TRANSCENDENTAL)
power = Function("power", 2, INEXACT, _power, Cost.TRANSCENDENTAL)
atan2 = Function("atan2", 2, FLOATS, np.arctan2, Cost.TRANSCENDENTAL)

logical_not = Function("not", 1, _BITS, np.invert)
logical_and = Function("and", 2, _BITS, np.bitwise_and)
logical_or = Function("or", 2, _BITS, np.bitwise_or)
logical_xor = Function("xor", 2, _BITS, np.bitwise_xor)
popcount = Function("popcount", 1, INTEGERS, lambda x: np.bitwise_count(x.view(dtypes.unsigned(x.dtype))))
shift_left = Function("shift-left", 2, INTEGERS, _shift(np.left_shift))
# It is arithmetic for signed types, and logical for unsigned ones.
shift_right = Function("shift-right", 2, INTEGERS, _shift(np.right_shift))

real = Function("real", 1, COMPLEX, np.real, result=dtypes.real_part)
imag = Function("imag", 1, COMPLEX, np.imag, result=dtypes.real_part)
make_complex = Function("complex", 2, frozenset(_COMPLEX_OF), _complex, result=_COMPLEX_OF.__getitem__)
