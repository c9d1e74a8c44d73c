"""One function for each primitive without effects. Axes are never negative here."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tensorkiln import dtypes
from tensorkiln.dtypes import DType
from tensorkiln.hlo.ir import Computation, Instruction, Operand, Value, broadcast_shapes, broadcast_to, constant, unify
from tensorkiln.hlo.opcodes import Opcode
from tensorkiln.hlo.sizes import as_extent, identical
from tensorkiln.hlo.tracing import Traceable, scalar_function
from tensorkiln.hlo.types import Shape, TensorType

Ints = Iterable[Any]
Padding = Iterable[Sequence[int]]
ScalarFunction = Traceable | Computation


def _ints(values: Ints) -> Shape:
    return tuple(map(as_extent, values))


def _or_all(values: Ints | None, default: int, count: int) -> Shape:
    return (default,) * count if values is None else _ints(values)


def _pairs(padding: Padding | None, count: int) -> tuple[Shape, ...]:
    return ((0, 0),) * count if padding is None else tuple(map(_ints, padding))


def as_value(x: Operand, dtype: DType) -> Value:
    """`x` itself, or a constant of `dtype` if it is no value yet."""
    return x if isinstance(x, Instruction) else constant(x, dtype)


def _elementwise(opcode: Opcode, **attrs: str) -> Callable[..., Value]:
    return lambda *operands: Instruction(opcode, unify(*operands), **attrs)


negate = _elementwise(Opcode.NEGATE)
absolute = _elementwise(Opcode.ABS)
floor = _elementwise(Opcode.FLOOR)
ceil = _elementwise(Opcode.CEIL)
round_even = _elementwise(Opcode.ROUND)
sqrt = _elementwise(Opcode.SQRT)
rsqrt = _elementwise(Opcode.RSQRT)
exp = _elementwise(Opcode.EXP)
expm1 = _elementwise(Opcode.EXPM1)
log = _elementwise(Opcode.LOG)
log1p = _elementwise(Opcode.LOG1P)
logistic = _elementwise(Opcode.LOGISTIC)
tanh = _elementwise(Opcode.TANH)
erf = _elementwise(Opcode.ERF)
erfc = _elementwise(Opcode.ERFC)
sin = _elementwise(Opcode.SIN)
cos = _elementwise(Opcode.COS)
tan = _elementwise(Opcode.TAN)
popcount = _elementwise(Opcode.POPCOUNT)
real = _elementwise(Opcode.REAL)
imag = _elementwise(Opcode.IMAG)
add = _elementwise(Opcode.ADD)
subtract = _elementwise(Opcode.SUBTRACT)
multiply = _elementwise(Opcode.MULTIPLY)
divide = _elementwise(Opcode.DIVIDE)
remainder = _elementwise(Opcode.REMAINDER)
power = _elementwise(Opcode.POWER)
atan2 = _elementwise(Opcode.ATAN2)
maximum = _elementwise(Opcode.MAXIMUM)
minimum = _elementwise(Opcode.MINIMUM)
logical_and = _elementwise(Opcode.AND)
logical_or = _elementwise(Opcode.OR)
make_complex = _elementwise(Opcode.COMPLEX)
equal = _elementwise(Opcode.COMPARE, direction="eq")
not_equal = _elementwise(Opcode.COMPARE, direction="ne")


def select(condition: Value, then: Operand, otherwise: Operand) -> Value:
    operands = [condition, *unify(then, otherwise)]
    shape = broadcast_shapes(condition.shape, operands[1].shape)
    return Instruction(Opcode.SELECT, [broadcast_to(x, shape) for x in operands])


def convert(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else Instruction(Opcode.CONVERT, [x], to=dtype)


def bitcast(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else Instruction(Opcode.BITCAST, [x], to=dtype)


def iota(dtype: DType, shape: Ints, axis: int = 0) -> Value:
    return Instruction(Opcode.IOTA, type=TensorType(dtype, _ints(shape)), axis=int(axis))


def broadcast(x: Value, shape: Ints, axes: Ints) -> Value:
    """Repeats `x` over `shape`; its own axes become `axes`."""
    sizes, axes = _ints(shape), _ints(axes)
    if identical(sizes, x.shape) and len(axes) == x.rank:
        return x
    return Instruction(Opcode.BROADCAST, [x], sizes=sizes, axes=axes)


def reshape(x: Value, shape: Ints) -> Value:
    sizes = _ints(shape)
    return x if identical(sizes, x.shape) else Instruction(Opcode.RESHAPE, [x], sizes=sizes)


def transpose(x: Value, permutation: Ints) -> Value:
    permutation = _ints(permutation)
    return x if permutation == tuple(range(x.rank)) else Instruction(Opcode.TRANSPOSE, [x], permutation=permutation)


def slice(x: Value, starts: Ints, stops: Ints, steps: Ints | None = None) -> Value:
    result = Instruction(Opcode.SLICE, [x], starts=_ints(starts), stops=_ints(stops), steps=_or_all(steps, 1, x.rank))
    return x if identical(result.shape, x.shape) else result


def concatenate(pieces: Sequence[Value], axis: int) -> Value:
    result = Instruction(Opcode.CONCATENATE, pieces, axis=int(axis))
    return pieces[0] if len(pieces) == 1 else result


def pad(x: Value, fill: Operand, low: Ints, high: Ints, interior: Ints | None = None) -> Value:
    low, high, interior = _ints(low), _ints(high), _or_all(interior, 0, x.rank)
    result = Instruction(Opcode.PAD, [x, as_value(fill, x.dtype)], low=low, high=high, interior=interior)
    return x if identical(low + high + interior, (0,) * 3 * x.rank) else result


def reverse(x: Value, axes: Ints) -> Value:
    axes = tuple(sorted(_ints(axes)))
    return Instruction(Opcode.REVERSE, [x], axes=axes) if axes else x


def dynamic_slice(x: Value, starts: Sequence[Operand], sizes: Ints) -> Value:
    return Instruction(Opcode.DYNAMIC_SLICE, [x, *(as_value(at, dtypes.I32) for at in starts)], sizes=_ints(sizes))


def dynamic_update_slice(x: Value, update: Value, starts: Sequence[Operand]) -> Value:
    return Instruction(Opcode.DYNAMIC_UPDATE_SLICE, [x, update, *(as_value(at, dtypes.I32) for at in starts)])


def _one_shape(indices: Sequence[Value]) -> list[Value]:
    shape = broadcast_shapes(*(index.shape for index in indices))
    return [broadcast_to(index, shape) for index in indices]


def gather(x: Value, indices: Sequence[Value], axis: int = 0) -> Value:
    """NumPy's `x[:, ..., i, j, ...]`, with the first index at `axis`. An empty axis gives zeros."""
    return Instruction(Opcode.GATHER, [x, *_one_shape(indices)], axis=int(axis))


def scatter(x: Value, indices: Sequence[Value], updates: Value, combiner: ScalarFunction | None = None) -> Value:
    """A copy of `x` with `x[i, j] = combiner(x[i, j], update)` for each index in turn. The default overwrites."""
    combiner = scalar_function(combiner or (lambda old, new: new), [x.dtype] * 2)
    return Instruction(Opcode.SCATTER, [x, updates, *_one_shape(indices)], combiner=combiner)


def dot(left: Value, right: Value) -> Value:
    return Instruction(Opcode.DOT, [left, right])


def convolution(
    x: Value,
    kernel: Value,
    strides: Ints | None = None,
    padding: Padding | None = None,
    dilation: Ints | None = None,
    input_dilation: Ints | None = None,
    groups: int = 1,
) -> Value:
    """Correlates x [batch, *space, in] with kernel [*window, in / groups, out]. Negative padding crops."""
    count = x.rank - 2
    return Instruction(
        Opcode.CONVOLUTION,
        [x, kernel],
        strides=_or_all(strides, 1, count),
        padding=_pairs(padding, count),
        dilation=_or_all(dilation, 1, count),
        input_dilation=_or_all(input_dilation, 1, count),
        groups=int(groups),
    )


def _reduction(
    opcode: Opcode, xs: Sequence[Value], identities: Sequence[Operand], reducer: ScalarFunction, **attrs: Any
) -> list[Value]:
    operands = [*xs, *(as_value(identity, x.dtype) for x, identity in zip(xs, identities, strict=True))]
    return Instruction(opcode, operands, reducer=scalar_function(reducer, [x.dtype for x in xs] * 2), **attrs).unpack()


def reduce(xs: Sequence[Value], identities: Sequence[Operand], axes: Ints, reducer: ScalarFunction) -> list[Value]:
    """Reduces in any order. Each identity may be folded in any number of times."""
    return _reduction(Opcode.REDUCE, xs, identities, reducer, axes=tuple(sorted(_ints(axes))))


def reduce_window(
    xs: Sequence[Value],
    identities: Sequence[Operand],
    reducer: ScalarFunction,
    window: Ints,
    strides: Ints | None = None,
    padding: Padding | None = None,
    dilation: Ints | None = None,
) -> list[Value]:
    """Reduces each window in row-major order, starting from the identities. Padding holds the identities."""
    rank = xs[0].rank
    attrs = {"strides": _or_all(strides, 1, rank), "dilation": _or_all(dilation, 1, rank)}
    return _reduction(
        Opcode.REDUCE_WINDOW, xs, identities, reducer, window=_ints(window), padding=_pairs(padding, rank), **attrs
    )


def scan(x: Value, axis: int, reducer: ScalarFunction, reverse: bool = False) -> Value:
    reducer = scalar_function(reducer, [x.dtype] * 2)
    return Instruction(Opcode.SCAN, [x], axis=int(axis), reverse=bool(reverse), reducer=reducer)


def sort(xs: Sequence[Value], comparator: ScalarFunction) -> list[Value]:
    """`comparator(left0, right0, left1, right1, ...)` says whether the left elements come first."""
    comparator = scalar_function(comparator, [x.dtype for x in xs for _ in "lr"])
    return Instruction(Opcode.SORT, xs, comparator=comparator).unpack()


def top_k(x: Value, k: int) -> list[Value]:
    """The k largest of each row in descending order, and their s32 positions."""
    return Instruction(Opcode.TOP_K, [x], k=int(k)).unpack()


def rng_bit_generator(state: Value, algorithm: str, dtype: DType, shape: Ints) -> list[Value]:
    """The next state and the bits. The state is the key, then the counter, as in XLA."""
    type = TensorType(dtype, _ints(shape))
    return Instruction(Opcode.RNG_BIT_GENERATOR, [state], algorithm=algorithm, type=type).unpack()


def call(body: Computation, *arguments: Value) -> list[Value]:
    return Instruction(Opcode.CALL, arguments, body=body).unpack()


def list_new(element: TensorType, length: Operand) -> Value:
    return Instruction(Opcode.LIST_NEW, [as_value(length, dtypes.I32)], element=element)


def list_from_tensor(x: Value) -> Value:
    return Instruction(Opcode.LIST_FROM_TENSOR, [x])


def list_to_tensor(items: Value, length: int) -> Value:
    return Instruction(Opcode.LIST_TO_TENSOR, [items], length=as_extent(length))


def list_length(items: Value) -> Value:
    return Instruction(Opcode.LIST_LENGTH, [items])


def list_get(items: Value, index: Operand) -> Value:
    return Instruction(Opcode.LIST_GET, [items, as_value(index, dtypes.I32)])


def list_set(items: Value, index: Operand, value: Value) -> Value:
    return Instruction(Opcode.LIST_SET, [items, as_value(index, dtypes.I32), value])


def list_resize(items: Value, length: Operand) -> Value:
    return Instruction(Opcode.LIST_RESIZE, [items, as_value(length, dtypes.I32)])
