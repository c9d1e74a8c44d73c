"""Builds each primitive that has no effects. Axes are never negative here."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import SupportsIndex

from tensorkiln import dtypes
from tensorkiln.dtypes import DType
from tensorkiln.hlo import ir, primitives, structure
from tensorkiln.hlo.ir import Computation, Direction, Operand, Value, broadcast_shapes, broadcast_to, constant, unify
from tensorkiln.hlo.primitives import Padding, Window
from tensorkiln.hlo.sizes import Dim, as_dim, fixed_shape, identical, is_recording
from tensorkiln.hlo.tracing import Traceable, scalar_function
from tensorkiln.hlo.types import Axes, ListType, Shape, TensorType

Ints = Iterable[SupportsIndex]
ScalarFunction = Traceable | Computation


def _dims(values: Ints) -> Shape:
    return tuple(map(as_dim, values))


def _or_all(values: Ints | None, default: int, count: int) -> Axes:
    return (default,) * count if values is None else _axes(values)


def _axes(values: Ints) -> Axes:
    return tuple(map(int, values))


def _pairs(padding: Iterable[Ints] | None, count: int) -> Padding:
    return ((0, 0),) * count if padding is None else tuple((low, high) for low, high in map(_dims, padding))


def as_value(x: Operand, dtype: DType) -> Value:
    """Gives `x` itself, or a constant of `dtype` if it is no value yet."""
    return x if isinstance(x, Value) else constant(x, dtype)


def equal(left: Operand, right: Operand) -> Value:
    return ir.Compare(unify(left, right), Direction.EQ)


def not_equal(left: Operand, right: Operand) -> Value:
    return ir.Compare(unify(left, right), Direction.NE)


def _one_shape(values: Sequence[Value]) -> tuple[Value, ...]:
    shape = broadcast_shapes(*(x.shape for x in values))
    return tuple(broadcast_to(x, shape) for x in values)


def select(condition: Value, then: Operand, otherwise: Operand) -> Value:
    return primitives.Select(_one_shape([condition, *unify(then, otherwise)]))


def convert(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else ir.Convert((x,), dtype)


def bitcast(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else primitives.Bitcast((x,), dtype)


def iota(dtype: DType, shape: Ints, axis: int = 0) -> Value:
    return primitives.Iota((), TensorType(dtype, _dims(shape)), int(axis))


def broadcast(x: Value, shape: Ints, axes: Ints) -> Value:
    """Repeats `x` over `shape`; its own axes become `axes`."""
    sizes, kept = _dims(shape), _axes(axes)
    return x if identical(sizes, x.shape) and len(kept) == x.rank else ir.Broadcast((x,), sizes, kept)


def reshape(x: Value, shape: Ints) -> Value:
    sizes = _dims(shape)
    return x if identical(sizes, x.shape) else ir.Reshape((x,), sizes)


def transpose(x: Value, permutation: Ints) -> Value:
    order = _axes(permutation)
    return x if order == tuple(range(x.rank)) else primitives.Transpose((x,), order)


def slice(x: Value, starts: Ints, stops: Ints, steps: Ints | None = None) -> Value:
    result = primitives.Slice((x,), _dims(starts), _dims(stops), _or_all(steps, 1, x.rank))
    return x if identical(result.shape, x.shape) else result


def concatenate(pieces: Sequence[Value], axis: int) -> Value:
    result = primitives.Concatenate(tuple(pieces), int(axis))
    return pieces[0] if len(pieces) == 1 else result


def pad(x: Value, fill: Operand, low: Ints, high: Ints, interior: Ints | None = None) -> Value:
    it = primitives.Pad((x, as_value(fill, x.dtype)), _dims(low), _dims(high), _or_all(interior, 0, x.rank))
    return x if identical(it.low + it.high + it.interior, (0,) * 3 * x.rank) else it


def reverse(x: Value, axes: Ints) -> Value:
    ordered = tuple(sorted(_axes(axes)))
    return primitives.Reverse((x,), ordered) if ordered else x


def dynamic_slice(x: Value, starts: Sequence[Operand], sizes: Ints) -> Value:
    return primitives.DynamicSlice((x, *(as_value(at, dtypes.I32) for at in starts)), _dims(sizes))


def dynamic_update_slice(x: Value, update: Value, starts: Sequence[Operand]) -> Value:
    return primitives.DynamicUpdateSlice((x, update, *(as_value(at, dtypes.I32) for at in starts)))


def gather(x: Value, indices: Sequence[Value], axis: int = 0) -> Value:
    """Gives NumPy's `x[:, ..., i, j, ...]`, with the first index at `axis`."""
    return primitives.Gather((x, *_one_shape(indices)), int(axis))


def scatter(x: Value, indices: Sequence[Value], updates: Value, combiner: ScalarFunction | None = None) -> Value:
    """Copies `x` with `x[i, j] = combiner(x[i, j], update)` for each index in turn. The default overwrites."""
    combine = scalar_function(combiner or (lambda old, new: new), [x.dtype] * 2)
    return primitives.Scatter((x, updates, *_one_shape(indices)), combine)


def dot(left: Value, right: Value) -> Value:
    return primitives.Dot((left, right))


def convolution(
    x: Value,
    kernel: Value,
    strides: Ints | None = None,
    padding: Iterable[Ints] | None = None,
    dilation: Ints | None = None,
    input_dilation: Ints | None = None,
    groups: Dim = 1,
) -> Value:
    """Correlates x [batch, *space, in] with kernel [*window, in / groups, out]. Negative padding crops."""
    count = x.rank - 2
    steps, gaps, spread = (_or_all(values, 1, count) for values in (strides, dilation, input_dilation))
    return primitives.Convolution((x, kernel), steps, _pairs(padding, count), gaps, spread, int(groups))


def _reduced(
    xs: Sequence[Value], identities: Sequence[Operand], reducer: ScalarFunction
) -> tuple[tuple[Value, ...], Computation]:
    operands = (*xs, *(as_value(identity, x.dtype) for x, identity in zip(xs, identities, strict=True)))
    return operands, scalar_function(reducer, [x.dtype for x in xs] * 2)


def reduce(xs: Sequence[Value], identities: Sequence[Operand], axes: Ints, reducer: ScalarFunction) -> list[Value]:
    """Reduces in any order. Each identity may be folded in any number of times."""
    return primitives.Reduce(*_reduced(xs, identities, reducer), tuple(sorted(_axes(axes)))).unpack()


def reduce_window(
    xs: Sequence[Value],
    identities: Sequence[Operand],
    reducer: ScalarFunction,
    window: Ints,
    strides: Ints | None = None,
    padding: Iterable[Ints] | None = None,
    dilation: Ints | None = None,
) -> list[Value]:
    """Reduces each window in row-major order, starting from the identities. Padding holds the identities."""
    rank = xs[0].rank
    sliding = Window(_dims(window), _or_all(strides, 1, rank), _pairs(padding, rank), _or_all(dilation, 1, rank))
    return primitives.ReduceWindow(*_reduced(xs, identities, reducer), sliding).unpack()


def scan(x: Value, axis: int, reducer: ScalarFunction, reverse: bool = False) -> Value:
    return primitives.Scan((x,), scalar_function(reducer, [x.dtype] * 2), int(axis), bool(reverse))


def sort(xs: Sequence[Value], comparator: ScalarFunction) -> list[Value]:
    """`comparator(left0, right0, left1, right1, ...)` says whether the left elements come first."""
    if is_recording() and xs[0].shape and xs[0].shape[-1] > primitives.MAX_SORTED_LENGTH:
        fixed_shape(xs[0].shape[-1:])
    return primitives.Sort(tuple(xs), scalar_function(comparator, [x.dtype for x in xs for _ in "lr"])).unpack()


def top_k(x: Value, k: SupportsIndex) -> list[Value]:
    """Gives the k largest of each row in descending order, and their s32 positions."""
    return primitives.TopK((x,), as_dim(k)).unpack()


def fft(parts: Sequence[Value], kind: primitives.FftType, axis: int, length: SupportsIndex) -> Value:
    """Transforms real and imaginary parts along `axis`. A complex result has them in a further last axis."""
    return primitives.Fft(tuple(parts), kind, int(axis), int(length))


def rng_bit_generator(state: Value, algorithm: str, dtype: DType, shape: Ints) -> list[Value]:
    """Gives the next state and the bits. The state is the key, then the counter, as in XLA."""
    # Where ThreeFry puts its bits depends on which sizes are even.
    sizes = _dims(shape) if algorithm == "philox" else fixed_shape(_dims(shape))
    return primitives.RngBitGenerator((state,), algorithm, TensorType(dtype, sizes)).unpack()


def call(body: Computation, *arguments: Value) -> list[Value]:
    return structure.Call(arguments, body).unpack()


def list_new(element: TensorType, length: Operand) -> Value:
    return structure.ListNew((as_value(length, dtypes.I32),), ListType(element))


def list_from_tensor(x: Value) -> Value:
    return structure.ListFromTensor((x,))


def list_to_tensor(items: Value, length: SupportsIndex) -> Value:
    return structure.ListToTensor((items,), as_dim(length))


def list_length(items: Value) -> Value:
    return structure.ListLength((items,))


def list_get(items: Value, index: Operand) -> Value:
    return structure.ListGet((items, as_value(index, dtypes.I32)))


def list_set(items: Value, index: Operand, value: Value) -> Value:
    return structure.ListSet((items, as_value(index, dtypes.I32), value))


def list_resize(items: Value, length: Operand) -> Value:
    return structure.ListResize((items, as_value(length, dtypes.I32)))
