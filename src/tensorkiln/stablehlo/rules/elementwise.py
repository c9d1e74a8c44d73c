"""Elementwise ops, with XLA's answers where StableHLO leaves them open."""

from __future__ import annotations

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import BOOL, COMPLEX, FLOATS, INTEGERS
from tensorkiln.hlo import Value
from tensorkiln.hlo.general import bits
from tensorkiln.hlo.general.scalar_functions import for_each_element
from tensorkiln.hlo.ir import Compare, Direction, Function, need
from tensorkiln.hlo.tracing import scalar_function
from tensorkiln.stablehlo.lowering import Site
from tensorkiln.stablehlo.registry import composite, custom_call, rule

_SAME = {
    "abs": hlo.absolute,
    "and": hlo.logical_and,
    "atan2": hlo.atan2,
    "ceil": hlo.ceil,
    "complex": hlo.make_complex,
    "cosine": hlo.cos,
    "exponential": hlo.exp,
    "exponential_minus_one": hlo.expm1,
    "floor": hlo.floor,
    "log": hlo.log,
    "log_plus_one": hlo.log1p,
    "logistic": hlo.logistic,
    "negate": hlo.negate,
    "not": hlo.logical_not,
    "or": hlo.logical_or,
    "popcnt": hlo.popcount,
    "round_nearest_even": hlo.round_even,
    "rsqrt": hlo.rsqrt,
    "sine": hlo.sin,
    "sqrt": hlo.sqrt,
    "subtract": hlo.subtract,
    "tan": hlo.tan,
    "tanh": hlo.tanh,
    "xor": hlo.logical_xor,
}
for _name, _function in _SAME.items():
    rule(_name)(_function)
for _function in (hlo.erf, hlo.erfc, hlo.tan):
    custom_call(f"mhlo.{_function.name}")(composite(f"chlo.{_function.name}")(_function))


def _need_kind(x: Value, allowed: frozenset[dtypes.DType]) -> None:
    need(x.dtype in allowed, "it is not defined for {}", x.type)


def _logical_for_booleans(function: Function, logical: Function) -> None:
    rule(function.name)(lambda x, y: logical(x, y) if x.dtype == BOOL else function(x, y))


_logical_for_booleans(hlo.add, hlo.logical_or)
_logical_for_booleans(hlo.multiply, hlo.logical_and)


def _is_less(x: Value, y: Value) -> Value:
    """Orders complex numbers by their real parts, and then by their imaginary ones."""
    return hlo.select(hlo.equal(hlo.real(x), hlo.real(y)), hlo.imag(x) < hlo.imag(y), hlo.real(x) < hlo.real(y))


@rule("maximum")
def maximum(x: Value, y: Value) -> Value:
    if x.dtype in COMPLEX:
        return hlo.select(_is_less(x, y), y, x)
    return x | y if x.dtype == BOOL else hlo.maximum(x, y)


@rule("minimum")
def minimum(x: Value, y: Value) -> Value:
    if x.dtype in COMPLEX:
        return hlo.select(_is_less(y, x), y, x)
    return x & y if x.dtype == BOOL else hlo.minimum(x, y)


@rule("clamp")
def clamp(low: Value, x: Value, high: Value) -> Value:
    return minimum(maximum(x, low), high)


def _may_be_zero(divisor: Value, site: Site) -> bool:
    size = site.known_size(divisor)
    return divisor.dtype in INTEGERS and (size is None or size == 0)


@rule("divide")
def divide(x: Value, y: Value, *, site: Site) -> Value:
    quotient = x / y
    return hlo.select(hlo.equal(y, 0), ~hlo.full_like(y, 0), quotient) if _may_be_zero(y, site) else quotient


@rule("remainder")
def remainder(x: Value, y: Value, *, site: Site) -> Value:
    rest = hlo.remainder(x, y)
    return hlo.select(hlo.equal(y, 0), x, rest) if _may_be_zero(y, site) else rest


def _with_sign_of(x: Value, magnitude: Value) -> Value:
    """Leaves zeros and NaN as they are."""
    return hlo.select(x > 0, magnitude, hlo.select(x < 0, -magnitude, x))


@rule("sign")
def sign(x: Value) -> Value:
    _need_kind(x, dtypes.INEXACT | dtypes.SIGNED)
    if x.dtype in COMPLEX:
        length = abs(x)
        return hlo.select(hlo.equal(length, 0), 0, hlo.make_complex(hlo.real(x) / length, hlo.imag(x) / length))
    return hlo.clamp(x, -1, 1) if x.dtype in INTEGERS else _with_sign_of(x, hlo.full_like(x, 1))


@rule("round_nearest_afz")
def round_away_from_zero(x: Value) -> Value:
    whole = hlo.floor(abs(x))
    return _with_sign_of(x, hlo.select(abs(x) - whole >= 0.5, whole + 1, whole))


@rule("cbrt")
def cube_root(x: Value) -> Value:
    _need_kind(x, FLOATS)
    size = abs(hlo.convert(x, dtypes.F32) if x.dtype in dtypes.NARROW_FLOATS else x)
    root = hlo.power(size, 1 / 3)
    # A third is not exact, which one of Newton's steps makes up for.
    root = hlo.select(hlo.is_finite(size), root - (root - size / (root * root)) / 3, size)
    return _with_sign_of(x, hlo.convert(root, x.dtype))


@rule("is_finite")
def is_finite(x: Value) -> Value:
    _need_kind(x, FLOATS)
    return hlo.is_finite(x)


rule("real")(lambda x: hlo.real(x) if x.dtype in COMPLEX else x)
rule("imag")(lambda x: hlo.imag(x) if x.dtype in COMPLEX else hlo.full_like(x, 0))


def _unsigned(x: Value) -> Value:
    _need_kind(x, INTEGERS)
    return hlo.bitcast(x, dtypes.unsigned(x.dtype))


@rule("count_leading_zeros")
def count_leading_zeros(x: Value) -> Value:
    smeared = _unsigned(x)
    for step in range((8 * x.dtype.itemsize).bit_length() - 1):
        smeared |= smeared >> (1 << step)
    return hlo.bitcast(hlo.popcount(~smeared), x.dtype)


@rule("shift_left")
def shift_left(x: Value, count: Value) -> Value:
    return hlo.select(_unsigned(count) < 8 * x.dtype.itemsize, x << count, 0)


@rule("shift_right_logical")
def shift_right_logical(x: Value, count: Value) -> Value:
    count = _unsigned(count)
    return hlo.bitcast(hlo.select(count < 8 * x.dtype.itemsize, _unsigned(x) >> count, 0), x.dtype)


@rule("shift_right_arithmetic")
def shift_right_arithmetic(x: Value, count: Value) -> Value:
    _need_kind(x, INTEGERS)
    need(count.dtype == x.dtype, "cannot shift {} by {}", x.type, count.type)
    signed, count = dtypes.signed(x.dtype), hlo.minimum(_unsigned(count), 8 * x.dtype.itemsize - 1)
    return hlo.bitcast(hlo.bitcast(x, signed) >> hlo.bitcast(count, signed), x.dtype)


@rule("compare")
def compare(x: Value, y: Value, *, comparison_direction: str, compare_type: str) -> Value:
    need(comparison_direction in Direction.__members__, "there is no comparison {!r}", comparison_direction)
    if compare_type == "TOTALORDER":
        x, y = bits.ordinals(x), bits.ordinals(y)
    return Compare(hlo.unify(x, y), Direction[comparison_direction])


@rule("convert")
def convert(x: Value, *, site: Site) -> Value:
    dtype = site.result_type().dtype
    return hlo.convert(hlo.real(x) if x.dtype in COMPLEX and dtype not in COMPLEX else x, dtype)


@rule("bitcast_convert")
def bitcast_convert(x: Value, *, site: Site) -> Value:
    return bits.reinterpret(x, site.result_type().dtype)


@rule("reduce_precision")
def reduce_precision(x: Value, *, exponent_bits: int, mantissa_bits: int) -> Value:
    return bits.reduce_precision(x, exponent_bits, mantissa_bits)


@rule("map")
def map_(first: Value, *others: Value, site: Site) -> list[Value]:
    xs = hlo.unify(first, *others)
    return for_each_element(scalar_function(site.on_scalars(), [x.dtype for x in xs]), xs)
