"""Shape inference: one rule for each opcode, from operand types and attributes to the result type.

A rule raises InvalidArgumentError, because a misfit here nearly always comes from the user's graph.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.hlo.opcodes import Opcode
from tensorkiln.hlo.rule_tables import registrar
from tensorkiln.hlo.sizes import are_natural
from tensorkiln.hlo.types import TOKEN, ListType, RefType, Shape, TensorType, TupleType, Type

if TYPE_CHECKING:
    from tensorkiln.hlo.ir import Computation

Rule = Callable[..., Type]
Padding = Sequence[tuple[int, int]]
RULES: dict[Opcode, Rule] = {}

_PREDICATE = TensorType(dtypes.BOOL)
_LENGTH = TensorType(dtypes.I32)
rule = registrar(RULES)


def _need(holds: object, message: str, *values: object) -> None:
    if not holds:
        shown = (f"[{', '.join(map(str, v))}]" if isinstance(v, tuple | list) else v for v in values)
        raise InvalidArgumentError(message.format(*shown))


def _one_or_tuple(types: Sequence[Type]) -> Type:
    return types[0] if len(types) == 1 else TupleType(tuple(types))


def _need_axes(axes: Sequence[int], rank: int) -> None:
    valid = list(axes) == sorted(set(axes)) and all(0 <= axis < rank for axis in axes)
    _need(valid, "axes {} must be distinct, increasing and below the rank {}", axes, rank)


def _need_signature(what: str, computation: Computation, takes: Sequence[Type], gives: Sequence[Type]) -> None:
    found = [parameter.type for parameter in computation.parameters]
    _need(found == list(takes), "the {} must take {}, but takes {}", what, takes, found)
    found = [result.type for result in computation.results]
    _need(found == list(gives), "the {} must return {}, but returns {}", what, gives, found)


def _need_indices(indices: Sequence[TensorType], shape: Shape) -> None:
    valid = all(index.dtype in dtypes.INTEGERS and index.shape == shape for index in indices)
    _need(valid, "indices must be integers of shape {}, not {}", shape, indices)


@rule(Opcode.PARAMETER)
def parameter(*, type: Type, weight: bool = False) -> Type:
    return type


@rule(Opcode.CONSTANT)
def constant(*, value: Array) -> Type:
    return TensorType(value.dtype, value.shape)


@rule(Opcode.SIZES)
def open_sizes(*, value: Array) -> Type:
    return TensorType(dtypes.I64, value.shape)


@rule(Opcode.IOTA)
def iota(*, type: TensorType, axis: int) -> Type:
    _need_axes([axis], len(type.shape))
    _need(type.dtype in dtypes.REALS and are_natural(type.shape), "cannot count in {}", type)
    return type


def _uniform(allowed: frozenset[DType], arity: int, *opcodes: Opcode) -> None:
    def register(opcode: Opcode) -> None:
        @rule(opcode)
        def infer(*operands: TensorType) -> Type:
            first = operands[0]
            valid = len(operands) == arity and operands[-1] == first
            _need(valid, "{} needs {} operands of one type, not {}", opcode, arity, operands)
            _need(first.dtype in allowed, "{} is not defined for {}", opcode, first)
            return first

    for opcode in opcodes:
        register(opcode)


_BITS = dtypes.INTEGERS | {dtypes.BOOL}
_uniform(dtypes.NUMBERS, 1, Opcode.NEGATE)
_uniform(dtypes.FLOATS, 1, Opcode.FLOOR, Opcode.CEIL, Opcode.ROUND, Opcode.ERF, Opcode.ERFC)
_uniform(dtypes.INEXACT, 1, Opcode.SQRT, Opcode.RSQRT, Opcode.EXP, Opcode.EXPM1, Opcode.LOG, Opcode.LOG1P)
_uniform(dtypes.INEXACT, 1, Opcode.LOGISTIC, Opcode.TANH, Opcode.SIN, Opcode.COS, Opcode.TAN)
_uniform(_BITS, 1, Opcode.NOT)
_uniform(dtypes.INTEGERS, 1, Opcode.POPCOUNT)
_uniform(dtypes.NUMBERS | {dtypes.STRING}, 2, Opcode.ADD)
_uniform(dtypes.NUMBERS, 2, Opcode.SUBTRACT, Opcode.MULTIPLY, Opcode.DIVIDE)
_uniform(dtypes.REALS, 2, Opcode.REMAINDER, Opcode.MAXIMUM, Opcode.MINIMUM)
_uniform(dtypes.INEXACT, 2, Opcode.POWER)
_uniform(dtypes.FLOATS, 2, Opcode.ATAN2)
_uniform(_BITS, 2, Opcode.AND, Opcode.OR, Opcode.XOR)
_uniform(dtypes.INTEGERS, 2, Opcode.SHIFT_LEFT, Opcode.SHIFT_RIGHT)


@rule(Opcode.ABS)
def absolute(x: TensorType) -> Type:
    _need(x.dtype in dtypes.NUMBERS, "abs is not defined for {}", x)
    return TensorType(dtypes.real_part(x.dtype), x.shape)


@rule(Opcode.REAL, Opcode.IMAG)
def complex_part(x: TensorType) -> Type:
    _need(x.dtype in dtypes.COMPLEX, "{} is not complex", x)
    return TensorType(dtypes.real_part(x.dtype), x.shape)


@rule(Opcode.COMPLEX)
def complex_from_parts(real: TensorType, imag: TensorType) -> Type:
    _need(real == imag and real.dtype in (dtypes.F32, dtypes.F64), "{} and {} make no complex number", real, imag)
    return TensorType(dtypes.C64 if real.dtype == dtypes.F32 else dtypes.C128, real.shape)


@rule(Opcode.CONVERT)
def convert(x: TensorType, *, to: DType) -> Type:
    _need(x.dtype in dtypes.PLAIN and to in dtypes.PLAIN, "cannot convert {} to {}", x, dtypes.name(to))
    return TensorType(to, x.shape)


@rule(Opcode.BITCAST)
def bitcast(x: TensorType, *, to: DType) -> Type:
    valid = x.dtype in dtypes.REALS and to in dtypes.REALS and x.dtype.itemsize == to.itemsize
    _need(valid, "cannot reinterpret {} as {}", x, dtypes.name(to))
    return TensorType(to, x.shape)


@rule(Opcode.COMPARE)
def compare(left: TensorType, right: TensorType, *, direction: str) -> Type:
    _need(left == right, "cannot compare {} with {}", left, right)
    ordered = direction in ("lt", "le", "gt", "ge") and left.dtype not in dtypes.COMPLEX
    _need(ordered or direction in ("eq", "ne"), "cannot compare {} by {}", left, direction)
    return TensorType(dtypes.BOOL, left.shape)


@rule(Opcode.SELECT)
def select(condition: TensorType, then: TensorType, otherwise: TensorType) -> Type:
    valid = then == otherwise and condition == TensorType(dtypes.BOOL, then.shape)
    _need(valid, "cannot select between {} and {} by {}", then, otherwise, condition)
    return then


@rule(Opcode.BROADCAST)
def broadcast(x: TensorType, *, sizes: Shape, axes: Shape) -> Type:
    _need_axes(axes, len(sizes))
    valid = tuple(sizes[axis] for axis in axes) == x.shape and are_natural(sizes)
    _need(valid, "cannot broadcast shape {} to {}", x.shape, sizes)
    return TensorType(x.dtype, sizes)


@rule(Opcode.RESHAPE)
def reshape(x: TensorType, *, sizes: Shape) -> Type:
    valid = math.prod(sizes) == x.size and are_natural(sizes)
    _need(valid, "cannot reshape {} values of shape {} to {}", x.size, x.shape, sizes)
    return TensorType(x.dtype, sizes)


@rule(Opcode.TRANSPOSE)
def transpose(x: TensorType, *, permutation: Shape) -> Type:
    _need(sorted(permutation) == list(range(len(x.shape))), "{} does not permute the axes of {}", permutation, x)
    return TensorType(x.dtype, tuple(x.shape[axis] for axis in permutation))


@rule(Opcode.SLICE)
def slice_(x: TensorType, *, starts: Shape, stops: Shape, steps: Shape) -> Type:
    valid = len(starts) == len(stops) == len(steps) == len(x.shape) and all(
        0 <= start <= stop <= size and step > 0 for start, stop, step, size in zip(starts, stops, steps, x.shape)
    )
    _need(valid, "cannot slice shape {} from {} to {} in steps of {}", x.shape, starts, stops, steps)
    return TensorType(x.dtype, tuple(-((start - stop) // step) for start, stop, step in zip(starts, stops, steps)))


@rule(Opcode.CONCATENATE)
def concatenate(*pieces: TensorType, axis: int) -> Type:
    first = pieces[0]
    _need_axes([axis], len(first.shape))
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for piece in pieces:
        fits = len(piece.shape) == len(first.shape) and (piece.shape[:axis], piece.shape[axis + 1 :]) == (before, after)
        _need(fits and piece.dtype == first.dtype, "cannot join {} and {} along axis {}", first, piece, axis)
    return TensorType(first.dtype, (*before, sum(piece.shape[axis] for piece in pieces), *after))


@rule(Opcode.PAD)
def pad(x: TensorType, fill: TensorType, *, low: Shape, high: Shape, interior: Shape) -> Type:
    _need(fill == TensorType(x.dtype), "cannot pad {} with {}", x, fill)
    shape = tuple(a + n + max(n - 1, 0) * gap + b for n, a, b, gap in zip(x.shape, low, high, interior))
    valid = len(low) == len(high) == len(interior) == len(x.shape) and are_natural(shape + interior)
    _need(valid, "cannot pad shape {} by {} before, {} after and {} between", x.shape, low, high, interior)
    return TensorType(x.dtype, shape)


@rule(Opcode.REVERSE)
def reverse(x: TensorType, *, axes: Shape) -> Type:
    _need_axes(axes, len(x.shape))
    return x


def _need_window(x: TensorType, sizes: Shape, starts: Sequence[TensorType]) -> None:
    _need_indices(starts, ())
    valid = len(starts) == len(sizes) == len(x.shape) and all(0 <= a <= b for a, b in zip(sizes, x.shape))
    _need(valid, "a window of shape {} with {} offsets does not fit shape {}", sizes, len(starts), x.shape)


@rule(Opcode.DYNAMIC_SLICE)
def dynamic_slice(x: TensorType, *starts: TensorType, sizes: Shape) -> Type:
    _need_window(x, sizes, starts)
    return TensorType(x.dtype, sizes)


@rule(Opcode.DYNAMIC_UPDATE_SLICE)
def dynamic_update_slice(x: TensorType, update: TensorType, *starts: TensorType) -> Type:
    _need(x.dtype == update.dtype, "cannot update {} with {}", x, update)
    _need_window(x, update.shape, starts)
    return x


@rule(Opcode.GATHER)
def gather(x: TensorType, *indices: TensorType, axis: int) -> Type:
    end = axis + len(indices)
    _need(0 <= axis < end <= len(x.shape), "cannot index {} axes of {} from axis {}", len(indices), x, axis)
    _need_indices(indices, indices[0].shape)
    return TensorType(x.dtype, x.shape[:axis] + indices[0].shape + x.shape[end:])


@rule(Opcode.SCATTER)
def scatter(x: TensorType, updates: TensorType, *indices: TensorType, combiner: Computation) -> Type:
    needed = gather(x, *indices, axis=0)
    _need(updates == needed, "the updates must be {} to match the indices, not {}", needed, updates)
    _need_signature("combiner", combiner, [TensorType(x.dtype)] * 2, [TensorType(x.dtype)])
    return x


@rule(Opcode.DOT)
def dot(left: TensorType, right: TensorType) -> Type:
    a, b = left.shape, right.shape
    fits = len(a) == len(b) >= 2 and a[:-2] == b[:-2] and a[-1] == b[-2]
    _need(fits and left.dtype == right.dtype and left.dtype in dtypes.NUMBERS, "cannot multiply {} by {}", left, right)
    return TensorType(left.dtype, a[:-1] + b[-1:])


def _window_positions(shape: Shape, window: Shape, strides: Shape, padding: Padding, dilation: Shape) -> Shape:
    valid = len(shape) == len(window) == len(strides) == len(padding) == len(dilation)
    valid = valid and min(window + strides + dilation, default=1) > 0
    _need(valid, "a window {} with strides {} and dilation {} does not suit shape {}", window, strides, dilation, shape)
    return tuple(
        max((size + low + high - (taps - 1) * gap - 1) // stride + 1, 0)
        for size, taps, stride, (low, high), gap in zip(shape, window, strides, padding, dilation)
    )


@rule(Opcode.CONVOLUTION)
def convolution(
    x: TensorType,
    kernel: TensorType,
    *,
    strides: Shape,
    padding: Padding,
    dilation: Shape,
    input_dilation: Shape,
    groups: int,
) -> Type:
    fits = len(x.shape) == len(kernel.shape) == len(input_dilation) + 2 > 2 and min(*input_dilation, groups) > 0
    fits = fits and x.shape[-1] == kernel.shape[-2] * groups and kernel.shape[-1] % groups == 0
    valid = fits and x.dtype == kernel.dtype and x.dtype in dtypes.REALS
    _need(valid, "cannot convolve {} with the filter {} in {} groups", x, kernel, groups)
    spread = tuple(max((size - 1) * gap + 1, 0) for size, gap in zip(x.shape[1:-1], input_dilation))
    positions = _window_positions(spread, kernel.shape[:-2], strides, padding, dilation)
    return TensorType(x.dtype, (x.shape[0], *positions, kernel.shape[-1]))


def _need_one_shape(xs: Sequence[TensorType]) -> None:
    _need(all(x.shape == xs[0].shape for x in xs), "the operands must have one shape, but are {}", xs)


def _reduced(operands: Sequence[TensorType], reducer: Computation, shape: Shape) -> Type:
    xs, identities = operands[: len(operands) // 2], list(operands[len(operands) // 2 :])
    _need_one_shape(xs)
    scalars = [TensorType(x.dtype) for x in xs]
    _need(identities == scalars, "the initial values must be {}, not {}", scalars, identities)
    _need_signature("reducer", reducer, scalars * 2, scalars)
    return _one_or_tuple([TensorType(x.dtype, shape) for x in xs])


@rule(Opcode.REDUCE)
def reduce(*operands: TensorType, axes: Shape, reducer: Computation) -> Type:
    shape = operands[0].shape
    _need_axes(axes, len(shape))
    return _reduced(operands, reducer, tuple(size for axis, size in enumerate(shape) if axis not in axes))


@rule(Opcode.REDUCE_WINDOW)
def reduce_window(
    *operands: TensorType, window: Shape, strides: Shape, padding: Padding, dilation: Shape, reducer: Computation
) -> Type:
    return _reduced(operands, reducer, _window_positions(operands[0].shape, window, strides, padding, dilation))


@rule(Opcode.SCAN)
def scan(x: TensorType, *, axis: int, reverse: bool, reducer: Computation) -> Type:
    _need_axes([axis], len(x.shape))
    return _reduced([x, TensorType(x.dtype)], reducer, x.shape)


@rule(Opcode.SORT)
def sort(*xs: TensorType, comparator: Computation) -> Type:
    _need_one_shape(xs)
    _need(xs[0].shape, "cannot sort a scalar")
    _need_signature("comparator", comparator, [TensorType(x.dtype) for x in xs for _ in "lr"], [_PREDICATE])
    return _one_or_tuple(xs)


@rule(Opcode.TOP_K)
def top_k(x: TensorType, *, k: int) -> Type:
    _need(x.shape and 0 <= k <= x.shape[-1] and x.dtype in dtypes.REALS, "cannot take the top {} of {}", k, x)
    shape = (*x.shape[:-1], k)
    return TupleType((TensorType(x.dtype, shape), TensorType(dtypes.I32, shape)))


@rule(Opcode.RNG_BIT_GENERATOR)
def rng_bit_generator(state: TensorType, *, algorithm: str, type: TensorType) -> Type:
    _need(algorithm in ("default", "philox", "threefry"), "unknown RNG algorithm {!r}", algorithm)
    valid = state.dtype == dtypes.U64 and state.shape in ((2,), (3,))
    _need(valid, "the RNG state must be u64[2] or u64[3], not {}", state)
    _need(type.dtype in dtypes.UNSIGNED and are_natural(type.shape), "cannot generate bits as {}", type)
    return TupleType((state, type))


@rule(Opcode.GET)
def get(results: Type, *, index: int) -> Type:
    assert isinstance(results, TupleType)
    return results.elements[index]


@rule(Opcode.CALL, Opcode.FUSION)
def call(*operands: Type, body: Computation, kind: str = "") -> Type:
    results = [result.type for result in body.results]
    _need_signature("body", body, operands, results)
    _need(body.token is None, "a called computation must have no effects")
    return _one_or_tuple(results)


@rule(Opcode.MAP)
def map_(*operands: TensorType, body: Computation, mapped: Sequence[bool], rows: int, height: int) -> Type:
    pairs = zip(body.parameters, mapped, strict=True)
    needed = [(x.dtype, x.size // height * rows if is_mapped else x.size) for x, is_mapped in pairs]
    valid = [(x.dtype, x.size) for x in operands] == needed and height <= rows
    _need(valid, "{} do not make {} rows for a body that takes {}", operands, rows, height)
    return _one_or_tuple([TensorType(x.dtype, (x.size // height * rows,)) for x in body.results])


@rule(Opcode.WHILE)
def while_(token: Type, *operands: Type, condition: Computation, body: Computation) -> Type:
    state = operands[: len(body.results)]
    _need(not any(isinstance(type, RefType) for type in state), "a ref cannot be loop state")
    _need_signature("loop condition", condition, operands, [_PREDICATE])
    _need_signature("loop body", body, operands, state)
    return TupleType((TOKEN, *state))


@rule(Opcode.CONDITIONAL)
def conditional(token: Type, index: Type, *operands: Type, branches: Sequence[Computation]) -> Type:
    _need(index == _LENGTH, "the branch index must be {}, not {}", _LENGTH, index)
    results = [result.type for result in branches[0].results]
    _need(not any(isinstance(type, RefType) for type in results), "a branch cannot return a ref")
    for branch in branches:
        _need_signature("branch", branch, operands, results)
    return TupleType((TOKEN, *results))


@rule(Opcode.TOKEN)
def token() -> Type:
    return TOKEN


@rule(Opcode.CHECK)
def check(token: Type, holds: Type, *shown: TensorType, error: str, message: Sequence[str]) -> Type:
    _need(holds == _PREDICATE, "a check needs a boolean scalar, not {}", holds)
    _need(len(message) == len(shown) + 1 and not any(x.shape for x in shown), "a check shows only scalars")
    return TOKEN


@rule(Opcode.NEW_REF)
def new_ref(token: Type, value: TensorType | ListType) -> Type:
    return TupleType((TOKEN, RefType(value)))


@rule(Opcode.LOAD)
def load(token: Type, ref: RefType) -> Type:
    return ref.content


@rule(Opcode.STORE)
def store(token: Type, ref: RefType, value: Type) -> Type:
    _need(ref.content == value, "cannot store {} in {}", value, ref)
    return TOKEN


def _need_length(length: Type) -> None:
    _need(length == _LENGTH, "a list's length or index must be {}, not {}", _LENGTH, length)


@rule(Opcode.LIST_NEW)
def list_new(length: Type, *, element: TensorType) -> Type:
    _need_length(length)
    return ListType(element)


@rule(Opcode.LIST_FROM_TENSOR)
def list_from_tensor(x: TensorType) -> Type:
    _need(x.shape, "cannot make a list of a scalar")
    return ListType(TensorType(x.dtype, x.shape[1:]))


@rule(Opcode.LIST_TO_TENSOR)
def list_to_tensor(items: ListType, *, length: int) -> Type:
    return TensorType(items.element.dtype, (length, *items.element.shape))


@rule(Opcode.LIST_LENGTH)
def list_length(items: ListType) -> Type:
    return _LENGTH


@rule(Opcode.LIST_GET)
def list_get(items: ListType, index: Type) -> Type:
    _need_length(index)
    return items.element


@rule(Opcode.LIST_SET)
def list_set(items: ListType, index: Type, value: Type) -> Type:
    _need_length(index)
    _need(value == items.element, "cannot put {} in {}", value, items)
    return items


@rule(Opcode.LIST_RESIZE)
def list_resize(items: ListType, length: Type) -> Type:
    _need_length(length)
    return items


def infer(opcode: Opcode, operands: Sequence[Type], attrs: dict[str, Any]) -> Type:
    return RULES[opcode](*operands, **attrs)
