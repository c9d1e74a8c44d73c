"""The primitives on tensors, each with its attributes and its shape rule. `ir` has the most basic ones."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from enum import StrEnum
from typing import NamedTuple, TypeAlias

from tensorkiln import dtypes
from tensorkiln.dtypes import DType
from tensorkiln.hlo.ir import Computation, Elementwise, Instruction, Value, View, checked_shape, need, need_axes
from tensorkiln.hlo.sizes import Dim, agree, ceil_divide, in_order, is_fixed, natural
from tensorkiln.hlo.types import Axes, Shape, TensorType, TupleType, Type, replaced, shapes_agree, types_agree

Padding: TypeAlias = tuple[tuple[Dim, Dim], ...]  # before and after each axis; a negative edge crops

PREDICATE = TensorType(dtypes.BOOL)
# A float sum's error grows with the terms that one total takes in a row, so a longer sum is taken in blocks.
SUM_BLOCK = 384
# The fast sorts count in s32, so a longer row must have a fixed length.
MAX_SORTED_LENGTH = (1 << 31) - 1


def one_or_tuple(types: Sequence[Type]) -> Type:
    return types[0] if len(types) == 1 else TupleType(tuple(types))


def need_signature(what: str, computation: Computation, takes: Sequence[Type], gives: Sequence[Type]) -> None:
    for verb, values, needed in (("take", computation.parameters, takes), ("return", computation.results, gives)):
        found = [x.type for x in values]
        valid = len(found) == len(needed) and all(map(types_agree, found, needed))
        need(valid, "the {} must {} {}, but {}s {}", what, verb, needed, verb, found)


def _need_indices(indices: Sequence[Value], shape: Shape) -> None:
    valid = all(index.dtype in dtypes.INTEGERS and shapes_agree(index.shape, shape) for index in indices)
    need(valid, "indices must be integers of shape {}, not {}", shape, [x.type for x in indices])


def _need_one_shape(xs: Sequence[Value]) -> None:
    valid = all(shapes_agree(x.shape, xs[0].shape) for x in xs)
    need(valid, "the operands must have one shape, but are {}", [x.type for x in xs])


class Iota(Instruction):
    declared: TensorType
    axis: int

    def infer(self) -> Type:
        need_axes([self.axis], len(self.declared.shape))
        need(self.declared.dtype in dtypes.REALS, "cannot count in {}", self.declared)
        return TensorType(self.declared.dtype, checked_shape(self.declared.shape))


class Bitcast(Elementwise):
    to: DType

    def infer(self) -> Type:
        (x,), to = self.operands, self.to
        valid = x.dtype in dtypes.REALS and to in dtypes.REALS and x.dtype.itemsize == to.itemsize
        need(valid, "cannot reinterpret {} as {}", x.type, dtypes.name(to))
        return TensorType(to, x.shape)


class Select(Elementwise):
    """(condition, then, otherwise)"""

    def infer(self) -> Type:
        condition, then, otherwise = (x.tensor for x in self.operands)
        valid = types_agree(then, otherwise) and types_agree(condition, TensorType(dtypes.BOOL, then.shape))
        need(valid, "cannot select between {} and {} by {}", then, otherwise, condition)
        return then


class Transpose(View):
    permutation: Axes

    def infer(self) -> Type:
        (x,) = self.operands
        valid = sorted(self.permutation) == list(range(x.rank))
        need(valid, "{} does not permute the axes of {}", self.permutation, x.type)
        return TensorType(x.dtype, tuple(x.shape[axis] for axis in self.permutation))


class Slice(View):
    """Along an axis whose stop is not above its start, it is empty."""

    starts: Shape
    stops: Shape
    steps: Axes

    def infer(self) -> Type:
        (x,), bounds = self.operands, list(zip(self.starts, self.stops, self.steps))
        valid = len(self.starts) == len(self.stops) == len(self.steps) == x.rank and all(
            in_order(0, start)
            and in_order(stop, size)
            and step > 0
            and not (isinstance(stop - start, int) and stop < start)
            for (start, stop, step), size in zip(bounds, x.shape)
        )
        need(valid, "cannot slice shape {} from {} to {} in steps of {}", x.shape, self.starts, self.stops, self.steps)
        return TensorType(x.dtype, tuple(natural(ceil_divide(stop - start, step)) for start, stop, step in bounds))


class Reverse(View):
    axes: Axes

    def infer(self) -> Type:
        need_axes(self.axes, self.operands[0].rank)
        return self.operands[0].type


class Concatenate(Instruction):
    axis: int

    def infer(self) -> Type:
        first, axis = self.operands[0], self.axis
        need_axes([axis], first.rank)
        for piece in self.operands:
            fits = piece.rank == first.rank and shapes_agree(replaced(piece.shape, axis), replaced(first.shape, axis))
            need(
                fits and piece.dtype == first.dtype, "cannot join {} and {} along axis {}", first.type, piece.type, axis
            )
        return TensorType(first.dtype, replaced(first.shape, axis, sum(piece.shape[axis] for piece in self.operands)))


def spread(size: Dim, gap: Dim) -> Dim:
    """Measures an axis that has `gap` elements put between each two of its own."""
    return size + natural(size - 1) * gap


class Pad(Instruction):
    """(x, fill). A negative edge crops."""

    low: Shape
    high: Shape
    interior: Axes

    def infer(self) -> Type:
        x, fill = self.operands
        need(fill.type == TensorType(x.dtype), "cannot pad {} with {}", x.type, fill.type)
        edges = self.low, self.high, self.interior
        shape = tuple(a + spread(n, gap) + b for n, a, b, gap in zip(x.shape, *edges))
        valid = {*map(len, edges)} == {x.rank} and all(in_order(0, size) for size in shape + self.interior)
        need(valid, "cannot pad shape {} by {} before, {} after and {} between", x.shape, *edges)
        return TensorType(x.dtype, tuple(map(natural, shape)))


def _need_window(x: Value, sizes: Shape, starts: Sequence[Value]) -> None:
    _need_indices(starts, ())
    valid = len(starts) == len(sizes) == x.rank and all(map(in_order, sizes, x.shape))
    need(valid, "a window of shape {} with {} offsets does not fit shape {}", sizes, len(starts), x.shape)


class DynamicSlice(Instruction):
    """(x, *starts). The starts are clamped."""

    sizes: Shape

    def infer(self) -> Type:
        x, *starts = self.operands
        _need_window(x, self.sizes, starts)
        return TensorType(x.dtype, checked_shape(self.sizes))


class Update(Instruction):
    """Gives its first operand with a part changed, which a kernel does in place."""


class DynamicUpdateSlice(Update):
    """(x, update, *starts). The starts are clamped."""

    def infer(self) -> Type:
        x, update, *starts = self.operands
        need(x.dtype == update.dtype, "cannot update {} with {}", x.type, update.type)
        _need_window(x, update.shape, starts)
        return x.type


def _gathered(x: Value, indices: Sequence[Value], axis: int) -> TensorType:
    end = axis + len(indices)
    need(0 <= axis < end <= x.rank, "cannot index {} axes of {} from axis {}", len(indices), x.type, axis)
    _need_indices(indices, indices[0].shape)
    return TensorType(x.dtype, x.shape[:axis] + indices[0].shape + x.shape[end:])


class Gather(Instruction):
    """(x, *indices). The indices are clamped, and an empty axis gives zeros."""

    axis: int  # the first of the indexed axes

    def infer(self) -> Type:
        return _gathered(self.operands[0], self.operands[1:], self.axis)


class Scatter(Update):
    """(x, updates, *indices). It goes in the order of the indices, and drops what is out of range."""

    combiner: Computation

    @property
    def computations(self) -> Sequence[Computation]:
        return (self.combiner,)

    def with_computations(self, computations: Sequence[Computation], operands: Iterable[Value]) -> Instruction:
        return replace(self, operands=tuple(operands), combiner=computations[0])

    def infer(self) -> Type:
        x, updates, *indices = self.operands
        needed, scalar = _gathered(x, indices, 0), TensorType(x.dtype)
        valid = types_agree(updates.type, needed)
        need(valid, "the updates must be {} to match the indices, not {}", needed, updates.type)
        need_signature("combiner", self.combiner, [scalar] * 2, [scalar])
        return x.type


class Dot(Instruction):
    """[..., m, k] times [..., k, n]."""

    def infer(self) -> Type:
        left, right = self.operands
        a, b = left.shape, right.shape
        fits = len(a) == len(b) >= 2 and shapes_agree(a[:-2], b[:-2]) and agree(a[-1], b[-2])
        valid = fits and left.dtype == right.dtype and left.dtype in dtypes.NUMBERS
        need(valid, "cannot multiply {} by {}", left.type, right.type)
        return TensorType(left.dtype, a[:-1] + b[-1:])


class Window(NamedTuple):
    """How a window slides along some axes."""

    sizes: Shape
    strides: Axes
    padding: Padding
    dilation: Axes

    def positions(self, shape: Shape) -> Shape:
        """Counts the places that it takes along each axis."""
        valid = {*map(len, self)} == {len(shape)} and min(self.strides + self.dilation, default=1) > 0
        valid = valid and all(not isinstance(size, int) or size > 0 for size in self.sizes)
        message = "a window {} with strides {} and dilation {} does not suit shape {}"
        need(valid, message, self.sizes, self.strides, self.dilation, shape)
        return tuple(
            natural((size + low + high - (taps - 1) * gap - 1) // stride + 1)
            for size, taps, stride, (low, high), gap in zip(shape, *self)
        )


class Convolution(Instruction):
    """Correlates x [batch, *space, in] with a filter [*window, in / groups, out]."""

    strides: Axes
    padding: Padding
    dilation: Axes
    input_dilation: Axes
    groups: int

    @property
    def window(self) -> Window:
        return Window(self.operands[1].shape[:-2], self.strides, self.padding, self.dilation)

    def infer(self) -> Type:
        (x, kernel), groups = self.operands, self.groups
        fits = x.rank == kernel.rank == len(self.input_dilation) + 2 > 2 and min(*self.input_dilation, groups) > 0
        fits = fits and agree(x.shape[-1], kernel.shape[-2] * groups) and agree(kernel.shape[-1] % groups, 0)
        valid = fits and x.dtype == kernel.dtype and x.dtype in dtypes.REALS
        need(valid, "cannot convolve {} with the filter {} in {} groups", x.type, kernel.type, groups)
        space = tuple(spread(size, gap - 1) for size, gap in zip(x.shape[1:-1], self.input_dilation))
        return TensorType(x.dtype, (x.shape[0], *self.window.positions(space), kernel.shape[-1]))


class Combining(Instruction):
    """Combines elements with a function that takes the accumulators, and then the elements."""

    reducer: Computation

    @property
    def computations(self) -> Sequence[Computation]:
        return (self.reducer,)

    def with_computations(self, computations: Sequence[Computation], operands: Iterable[Value]) -> Instruction:
        return replace(self, operands=tuple(operands), reducer=computations[0])


class Reduction(Combining):
    """(*inputs, *identities)"""

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.operands[: len(self.operands) // 2]

    @property
    def identities(self) -> tuple[Value, ...]:
        return self.operands[len(self.operands) // 2 :]

    @property
    def result_shape(self) -> Shape:
        raise NotImplementedError

    def infer(self) -> Type:
        _need_one_shape(self.inputs)
        scalars, identities = [TensorType(x.dtype) for x in self.inputs], [x.type for x in self.identities]
        need(identities == scalars, "the initial values must be {}, not {}", scalars, identities)
        need_signature("reducer", self.reducer, scalars * 2, scalars)
        return one_or_tuple([TensorType(x.dtype, self.result_shape) for x in self.inputs])


class Reduce(Reduction):
    """The reducer must be associative and commutative."""

    axes: Axes

    @property
    def result_shape(self) -> Shape:
        need_axes(self.axes, self.operands[0].rank)
        return tuple(size for axis, size in enumerate(self.operands[0].shape) if axis not in self.axes)


class ReduceWindow(Reduction):
    window: Window

    @property
    def result_shape(self) -> Shape:
        return self.window.positions(self.operands[0].shape)


class Scan(Combining):
    """Each result includes its own element."""

    axis: int
    reverse: bool

    def infer(self) -> Type:
        (x,) = self.operands
        need_axes([self.axis], x.rank)
        need_signature("reducer", self.reducer, [TensorType(x.dtype)] * 2, [TensorType(x.dtype)])
        return x.type


class Sort(Instruction):
    """Sorts along the last axis, and is always stable."""

    comparator: Computation

    @property
    def computations(self) -> Sequence[Computation]:
        return (self.comparator,)

    def with_computations(self, computations: Sequence[Computation], operands: Iterable[Value]) -> Instruction:
        return replace(self, operands=tuple(operands), comparator=computations[0])

    def infer(self) -> Type:
        xs = self.operands
        _need_one_shape(xs)
        need(xs[0].shape, "cannot sort a scalar")
        need_signature("comparator", self.comparator, [TensorType(x.dtype) for x in xs for _ in "lr"], [PREDICATE])
        return one_or_tuple([x.type for x in xs])


class TopK(Instruction):
    """Works along the last axis. The lower index comes first among ties, and NaN is above all else."""

    k: Dim

    def infer(self) -> Type:
        (x,), k = self.operands, self.k
        valid = x.shape and in_order(0, k) and in_order(k, x.shape[-1]) and x.dtype in dtypes.REALS
        need(valid, "cannot take the top {} of {}", k, x.type)
        shape = (*x.shape[:-1], natural(k))
        return TupleType((TensorType(x.dtype, shape), TensorType(dtypes.I32, shape)))


class FftType(StrEnum):
    FFT = "fft"
    IFFT = "ifft"
    RFFT = "rfft"
    IRFFT = "irfft"


class Fft(Instruction):
    """(real, imag), or (real) for RFFT. It is NumPy's transform of that name along one axis.

    A complex result has its two parts in a further last axis. Only the axes before `axis` may be open.
    """

    kind: FftType
    axis: int
    length: int  # of the signal

    @property
    def is_paired(self) -> bool:
        """Whether the signal is real, and can be taken as a complex one of half the length."""
        return self.kind in (FftType.RFFT, FftType.IRFFT) and self.length % 2 == 0

    @property
    def points(self) -> int:
        """The length of the complex transform that does the work."""
        return self.length // 2 if self.is_paired else self.length

    def infer(self) -> Type:
        x, kind, axis, bins = self.operands[0], self.kind, self.axis, self.length // 2 + 1
        _need_one_shape(self.operands)
        need_axes([axis], x.rank)
        parts, given = [y.dtype for y in self.operands], bins if kind is FftType.IRFFT else self.length
        valid = parts == [x.dtype] * (1 if kind is FftType.RFFT else 2) and x.dtype in (dtypes.F32, dtypes.F64)
        valid = valid and self.length > 0 and is_fixed(*x.shape[axis:]) and x.shape[axis] == given
        types = [y.type for y in self.operands]
        need(valid, "cannot take an {} of length {} along axis {} of {}", kind, self.length, axis, types)
        shape = replaced(x.shape, axis, bins if kind is FftType.RFFT else self.length)
        return TensorType(x.dtype, shape if kind is FftType.IRFFT else (*shape, 2))


class RngBitGenerator(Instruction):
    """(state) -> (state, bits)"""

    algorithm: str
    bits: TensorType

    def infer(self) -> Type:
        (state,) = self.operands
        need(self.algorithm in ("default", "philox", "threefry"), "unknown RNG algorithm {!r}", self.algorithm)
        valid = state.dtype == dtypes.U64 and state.shape in ((2,), (3,))
        need(valid, "the RNG state must be u64[2] or u64[3], not {}", state.type)
        need(self.bits.dtype in dtypes.UNSIGNED, "cannot generate bits as {}", self.bits)
        return TupleType((state.type, TensorType(self.bits.dtype, checked_shape(self.bits.shape))))
