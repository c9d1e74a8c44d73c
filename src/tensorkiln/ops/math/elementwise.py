"""Elementwise arithmetic, comparisons and logic."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import ALL, COMPLEX, FLOATS, INEXACT, INTEGERS, NUMBERS, REALS, SIGNED, DType
from tensorkiln.errors import FailedPreconditionError, InvalidArgumentError
from tensorkiln.hlo import Value
from tensorkiln.hlo.sizes import identical
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.operands import check_unless_empty, keep_larger, keep_smaller, widened
from tensorkiln.ops.preconditions import require_min_rank, require_one_shape, require_shape
from tensorkiln.ops.registry import Lowerings, Signature

op = Lowerings(__name__)

Lowering = Callable[..., Value]

# Each multiplication rounds, so longer chains would be less accurate than `power`.
MAX_MULTIPLIED_EXPONENT = 4


def unary(types: Collection[DType], result: str = "T") -> Signature:
    return Signature(inputs=["x: T"], outputs=[f"y: {result}"], T=types)


def binary(types: Collection[DType], result: str = "T") -> Signature:
    return Signature(inputs=["x: T", "y: T"], outputs=[f"z: {result}"], broadcasts=True, T=types)


op("Abs", unary(FLOATS | SIGNED))(hlo.absolute)
op("Neg", unary(INEXACT | SIGNED))(hlo.negate)
op("Floor", unary(FLOATS))(hlo.floor)
op("Ceil", unary(FLOATS))(hlo.ceil)
op("Rint", unary(FLOATS))(hlo.round_even)
op("Sqrt", unary(INEXACT))(hlo.sqrt)
op("Rsqrt", unary(INEXACT))(hlo.rsqrt)
op("Exp", unary(INEXACT))(hlo.exp)
op("Expm1", unary(INEXACT))(hlo.expm1)
op("Log", unary(INEXACT))(hlo.log)
op("Log1p", unary(INEXACT))(hlo.log1p)
op("Sigmoid", unary(INEXACT))(hlo.logistic)
op("Erf", unary(FLOATS))(hlo.erf)
op("Erfc", unary(FLOATS))(hlo.erfc)
op("Square", unary(NUMBERS))(lambda x: x * x)
op("Invert", unary(INTEGERS))(lambda x: ~x)
op("PopulationCount", unary(INTEGERS, "uint8"))(lambda x: hlo.convert(hlo.popcount(x), dtypes.U8))
op("IsNan", unary(FLOATS, "bool"))(hlo.is_nan)
op("IsInf", unary(FLOATS, "bool"))(hlo.is_inf)
op("IsFinite", unary(FLOATS, "bool"))(hlo.is_finite)

op("Add", binary(NUMBERS | {dtypes.STRING}))(hlo.add)
op("AddV2", binary(NUMBERS))(hlo.add)
op("Sub", binary(NUMBERS))(hlo.subtract)
op("Mul", binary(NUMBERS))(hlo.multiply)
op("Maximum", binary(REALS))(hlo.maximum)
op("Minimum", binary(REALS))(hlo.minimum)
op("BitwiseAnd", binary(INTEGERS))(hlo.logical_and)
op("BitwiseOr", binary(INTEGERS))(hlo.logical_or)
op("BitwiseXor", binary(INTEGERS))(lambda x, y: x ^ y)
op("Less", binary(REALS, "bool"))(lambda x, y: x < y)
op("LessEqual", binary(REALS, "bool"))(lambda x, y: x <= y)
op("Greater", binary(REALS, "bool"))(lambda x, y: x > y)
op("GreaterEqual", binary(REALS, "bool"))(lambda x, y: x >= y)

op("LogicalNot", inputs=["x: bool"], outputs=["y: bool"])(lambda x: ~x)
op("LogicalAnd", inputs=["x: bool", "y: bool"], outputs=["z: bool"], broadcasts=True)(hlo.logical_and)
op("LogicalOr", inputs=["x: bool", "y: bool"], outputs=["z: bool"], broadcasts=True)(hlo.logical_or)


@op("Inv", unary(INEXACT))
@op("Reciprocal", unary(INEXACT))
def reciprocal(x: Value) -> Value:
    return 1 / x


@op("Round", unary(REALS))
def round_(x: Value) -> Value:
    return x if x.dtype in INTEGERS else hlo.round_even(x)


@op("Sign", unary(INEXACT | SIGNED))
def sign(x: Value) -> Value:
    if x.dtype in COMPLEX:
        length = abs(x)
        return hlo.select(hlo.equal(length, 0), 0, hlo.make_complex(hlo.real(x) / length, hlo.imag(x) / length))
    return hlo.select(x > 0, 1, hlo.select(x < 0, -1, x))


def _check_divisor(x: Value, y: Value) -> None:
    if y.dtype in INTEGERS:
        check_unless_empty(x.size, hlo.reduce_all(hlo.not_equal(y, 0)), "Integer division by zero")


@op("Div", binary(NUMBERS))
@op("RealDiv", binary(NUMBERS))
def divide(x: Value, y: Value) -> Value:
    _check_divisor(x, y)
    return x / y


@op("Mod", binary(REALS))
@op("TruncateMod", binary(REALS))
def truncate_mod(x: Value, y: Value) -> Value:
    _check_divisor(x, y)
    return hlo.remainder(x, y)


@op("TruncateDiv", binary(REALS))
def truncate_div(x: Value, y: Value) -> Value:
    quotient = divide(x, y)
    return quotient if x.dtype in INTEGERS else hlo.select(quotient < 0, hlo.ceil(quotient), hlo.floor(quotient))


def _was_rounded_up(remainder: Value, divisor: Value) -> Value:
    return hlo.not_equal(remainder, 0) & ((remainder < 0) ^ (divisor < 0))


@op("FloorDiv", binary(REALS))
def floor_div(x: Value, y: Value) -> Value:
    quotient = divide(x, y)
    if x.dtype in FLOATS:
        return hlo.floor(quotient)
    return hlo.select(_was_rounded_up(x - quotient * y, y), quotient - 1, quotient)


@op("FloorMod", binary(REALS))
def floor_mod(x: Value, y: Value) -> Value:
    remainder = truncate_mod(x, y)
    return hlo.select(_was_rounded_up(remainder, y), remainder + y, remainder)


def _zero_where_zero(test: Value, result: Value) -> Value:
    return hlo.select(hlo.equal(test, 0), 0, result)


@op("DivNoNan", binary(INEXACT))
def div_no_nan(x: Value, y: Value) -> Value:
    quotient = _zero_where_zero(y, x / y)
    # TensorFlow also gives zero where the numerator of x * conj(y) / |y|^2 underflows.
    return _zero_where_zero(x * hlo.conjugate(y), quotient) if x.dtype in COMPLEX else quotient


op("MulNoNan", binary(INEXACT))(lambda x, y: _zero_where_zero(y, x * y))
op("Xdivy", binary(INEXACT))(lambda x, y: _zero_where_zero(x, x / y))
op("Xlogy", binary(INEXACT))(lambda x, y: _zero_where_zero(x, x * hlo.log(y)))
op("Xlog1py", binary(INEXACT))(lambda x, y: _zero_where_zero(x, x * hlo.log1p(y)))


@op("SquaredDifference", binary(NUMBERS))
def squared_difference(x: Value, y: Value) -> Value:
    difference = x - y
    return hlo.conjugate(difference) * difference


def _repeated_product(x: Value, count: int) -> Value:
    if count < 2:
        return x if count else hlo.full_like(x, 1)
    half = _repeated_product(x, count // 2)
    return half * half * x if count % 2 else half * half


def fixed_power(x: Value, exponent: float) -> Value:
    """Computes `x ** exponent` for real floats, by cheaper means where they give the same answers."""
    if exponent in range(MAX_MULTIPLIED_EXPONENT + 1):
        return widened(lambda base: _repeated_product(base, int(exponent)))(x)
    if exponent == -1:
        return 1 / x
    if abs(exponent) == 0.5:
        # Unlike a square root, a power of -0 or of -infinity is that of its magnitude.
        base = hlo.select(hlo.equal(x, -math.inf) | hlo.equal(x, 0), abs(x), x)
        return hlo.sqrt(base) if exponent > 0 else hlo.rsqrt(base)
    return hlo.power(x, exponent)


def _integer_power(x: Value, y: Value) -> Value:
    check_unless_empty(x.size, hlo.reduce_all(y >= 0), "Integers to negative integer powers are not allowed")

    def take_bit(result: Value, base: Value, exponent: Value) -> list[Value]:
        return [hlo.select(hlo.equal(exponent & 1, 1), result * base, result), base * base, exponent >> 1]

    ones = hlo.full(hlo.broadcast_shapes(x.shape, y.shape), 1, x.dtype)
    return hlo.while_loop(lambda _, __, exponent: hlo.reduce_any(exponent > 0), take_bit, [ones, x, y])[0]


@op("Pow", binary(INEXACT | SIGNED))
def power(x: Value, y: Value, *, context: LoweringContext) -> Value:
    shape = hlo.broadcast_shapes(x.shape, y.shape)
    exponent = context.known(y) if identical(y.size, 1) else None
    if exponent is not None and x.dtype in FLOATS:
        return hlo.broadcast_to(fixed_power(x, float(exponent.item())), shape)
    if x.dtype in INEXACT:
        return hlo.power(x, y)
    if exponent is not None and exponent.item() >= 0:
        return hlo.broadcast_to(_repeated_product(x, exponent.item()), shape)
    return _integer_power(x, y)


def _shift_count(count: Value) -> Value:
    return hlo.clamp(count, 0, 8 * count.dtype.itemsize - 1)


op("LeftShift", binary(INTEGERS))(lambda x, y: x << _shift_count(y))
op("RightShift", binary(INTEGERS))(lambda x, y: x >> _shift_count(y))


def _equality(name: str, compare: Lowering, if_incompatible: bool) -> None:
    @op(name, binary(ALL, "bool"), attrs={"incompatible_shape_error": True})
    def lower(x: Value, y: Value, *, incompatible_shape_error: bool) -> Value:
        try:
            hlo.broadcast_shapes(x.shape, y.shape)
        except InvalidArgumentError:
            if incompatible_shape_error:
                raise
            return hlo.constant(if_incompatible)
        return compare(x, y)


_equality("Equal", hlo.equal, if_incompatible=False)
_equality("NotEqual", hlo.not_equal, if_incompatible=True)


@op("ApproximateEqual", inputs=["x: T", "y: T"], outputs=["z: bool"], attrs={"tolerance": 1e-5}, T=FLOATS)
def approximate_equal(x: Value, y: Value, *, tolerance: float) -> Value:
    require_shape("y", y, x.shape)
    return abs(x - y) <= tolerance


op("SelectV2", inputs=["condition: bool", "t: T", "e: T"], outputs=["output: T"], broadcasts=True, T=ALL)(hlo.select)


@op("Select", inputs=["condition: bool", "t: T", "e: T"], outputs=["output: T"], T=ALL)
def select(condition: Value, then: Value, otherwise: Value) -> Value:
    require_shape("e", otherwise, then.shape)
    if condition.rank:
        require_shape("condition", condition, then.shape[:1] if condition.rank == 1 else then.shape)
    return hlo.select(hlo.broadcast(condition, then.shape, range(condition.rank)), then, otherwise)


@op("AccumulateNV2", inputs=["inputs: N * T"], outputs=["sum: T"], T=NUMBERS)
@op("AddN", inputs=["inputs: N * T"], outputs=["sum: T"], T=NUMBERS | {dtypes.VARIANT})
def add_n(terms: list[Value]) -> Value:
    require_one_shape(terms)
    return functools.reduce(hlo.add, terms)


@op("ClipByValue", inputs=["t: T", "clip_value_min: T", "clip_value_max: T"], outputs=["output: T"], T=NUMBERS)
def clip_by_value(x: Value, low: Value, high: Value) -> Value:
    for name, bound in (("clip_value_min", low), ("clip_value_max", high)):
        if bound.rank:
            require_shape(name, bound, x.shape)
    if x.dtype in COMPLEX:
        return hlo.make_complex(*(clip_by_value(part(x), part(low), part(high)) for part in (hlo.real, hlo.imag)))
    return keep_larger(keep_smaller(x, high), low)


@op("NextAfter", inputs=["x1: T", "x2: T"], outputs=["output: T"], attrs={"T": dtypes.F32}, T={dtypes.F32, dtypes.F64})
def next_after(start: Value, goal: Value) -> Value:
    # On the bits throughout, since float instructions would flush the denormals next to zero.
    integer = dtypes.signed(start.dtype)
    sign_bit, magnitude = dtypes.lowest(integer), dtypes.highest(integer)

    def place(x: Value) -> Value:
        bits = hlo.bitcast(x, integer)
        return hlo.select(bits < 0, -(bits & magnitude), bits)

    here, there, bits = place(start), place(goal), hlo.bitcast(start, integer)
    moved = hlo.select((here < there) ^ (here < 0), bits + 1, bits - 1)
    moved = hlo.select(hlo.equal(here, 0), (there & sign_bit) | 1, moved)
    result = hlo.select(hlo.equal(here, there), goal, hlo.bitcast(moved, start.dtype))
    return hlo.select(hlo.is_nan(start) | hlo.is_nan(goal), math.nan, result)


@op("Cross", inputs=["a: T", "b: T"], outputs=["product: T"], T=REALS)
def cross(a: Value, b: Value) -> Value:
    require_shape("b", b, a.shape)
    require_min_rank("a", a, 1)
    if a.shape[-1] != 3:
        raise FailedPreconditionError(f"the last axis must have size 3, but the shape is {list(a.shape)}")
    last = a.rank - 1
    u, v = (hlo.split(x, last, [1, 1, 1]) for x in (a, b))
    return hlo.concatenate([u[i] * v[j] - u[j] * v[i] for i, j in ((1, 2), (2, 0), (0, 1))], last)


@op("CheckNumerics", inputs=["tensor: T"], outputs=["output: T"], stateful=True, T=FLOATS)
@op("CheckNumericsV2", inputs=["tensor: T"], outputs=["output: T"], stateful=True, T=FLOATS)
def check_numerics(x: Value, *, message: str) -> Value:
    largest = hlo.reduce_max(abs(x))
    hlo.check(~hlo.is_nan(largest), f"{message} : Tensor had NaN values")
    hlo.check(largest < math.inf, f"{message} : Tensor had Inf values")
    return x


def _gradient(name: str, formula: Lowering) -> None:
    """Registers an op that takes a function's result and the gradient of that result."""

    @op(name, inputs=["y: T", "dy: T"], outputs=["z: T"], T=INEXACT)
    def lower(y: Value, dy: Value) -> Value:
        return widened(formula)(y, hlo.reshape(dy, y.shape))


_gradient("TanhGrad", lambda y, dy: dy * (1 - y * y))
_gradient("SigmoidGrad", lambda y, dy: dy * y * (1 - y))
_gradient("SqrtGrad", lambda y, dy: _zero_where_zero(dy, 0.5 * dy / hlo.conjugate(y)))
_gradient("RsqrtGrad", lambda y, dy: _zero_where_zero(dy, -0.5 * dy * hlo.conjugate(y) * hlo.conjugate(y * y)))
for _name in ("ReciprocalGrad", "InvGrad"):
    _gradient(_name, lambda y, dy: _zero_where_zero(dy, -dy * hlo.conjugate(y * y)))
