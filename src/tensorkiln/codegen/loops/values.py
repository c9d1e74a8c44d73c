"""Numbers, vectors and pointers, and the operations on them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import TypeAlias, overload

import numpy as np

from tensorkiln import dtypes
from tensorkiln.codegen.loops.ir import ADDRESS, VOID, Kind, Op, Statement, pointer_to
from tensorkiln.dtypes import BOOL, I64, U8, U64, DType
from tensorkiln.hlo.sizes import Size

# A Python number or a size takes the dtype of the other operands.
Operand: TypeAlias = "Number | float | Size | np.generic"
# Gives the s64 value of an open size. `sizes.open_sizes` sets it.
size_emitter: ContextVar[Callable[[Size], Number]] = ContextVar("size_emitter")


def _operator(op: Op, reflected: bool = False) -> Callable[[Number, Operand], Number]:
    neutral = {Op.ADD: 0, Op.SUBTRACT: None if reflected else 0, Op.MULTIPLY: 1}.get(op)

    def apply(this: Number, other: Operand) -> Number:
        if type(other) is int and other == neutral and this.dtype.kind != "f":
            return this
        return _lanewise(op, other, this) if reflected else _lanewise(op, this, other)

    return apply


def _comparison(direction: str) -> Callable[[Number, Operand], Number]:
    def apply(this: Number, other: Operand) -> Number:
        operands = _unify(this, other)
        return Number(Op.COMPARE, Kind(BOOL, operands[0].lanes), operands, direction)

    return apply


class Number(Statement):
    """A scalar or a vector of bool, an integer type, f32 or f64. A scalar is repeated to match a vector.

    `/`, `//` and `%` truncate, as in C. Compare for equality with `eq` and `ne`.
    """

    __slots__ = ()
    __array_ufunc__ = None

    @property
    def dtype(self) -> DType:
        return self.kind.dtype

    @property
    def lanes(self) -> int:
        return self.kind.lanes

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth while a kernel is built; use k.when or k.select")

    def __getitem__(self, lanes: int | slice) -> Number:
        if isinstance(lanes, slice):
            return shuffle(self, self, range(self.lanes)[lanes])
        return self if self.lanes == 1 else Number(Op.EXTRACT, Kind(self.dtype), (self,), range(self.lanes)[lanes])

    def __neg__(self) -> Number:
        return _lanewise(Op.NEGATE, self) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Number:
        return self ^ -1

    __add__, __radd__ = _operator(Op.ADD), _operator(Op.ADD, True)
    __sub__, __rsub__ = _operator(Op.SUBTRACT), _operator(Op.SUBTRACT, True)
    __mul__, __rmul__ = _operator(Op.MULTIPLY), _operator(Op.MULTIPLY, True)
    __truediv__, __rtruediv__ = _operator(Op.DIVIDE), _operator(Op.DIVIDE, True)
    __floordiv__, __mod__ = _operator(Op.DIVIDE), _operator(Op.REMAINDER)
    __and__, __rand__ = _operator(Op.AND), _operator(Op.AND, True)
    __or__, __ror__ = _operator(Op.OR), _operator(Op.OR, True)
    __xor__, __rxor__ = _operator(Op.XOR), _operator(Op.XOR, True)
    __lshift__, __rlshift__ = _operator(Op.SHIFT_LEFT), _operator(Op.SHIFT_LEFT, True)
    __rshift__, __rrshift__ = _operator(Op.SHIFT_RIGHT), _operator(Op.SHIFT_RIGHT, True)
    __lt__, __le__, __gt__, __ge__ = _comparison("lt"), _comparison("le"), _comparison("gt"), _comparison("ge")
    eq, ne = _comparison("eq"), _comparison("ne")


def constant(value: float | np.generic | Sequence[float], dtype: DType = I64, lanes: int = 1) -> Number:
    """A number in every lane, or a sequence with one for each."""
    if isinstance(value, list | tuple | range):
        return Number(Op.CONSTANT, Kind(dtype, len(value)), (), tuple(value) if len(value) > 1 else value[0])
    return Number(Op.CONSTANT, Kind(dtype, lanes), (), value)


def as_number(x: Operand, dtype: DType = I64) -> Number:
    if isinstance(x, Size):
        return convert(size_emitter.get()(x), dtype)
    return x if isinstance(x, Number) else constant(x, dtype)


def lane_ids(lanes: int, dtype: DType) -> Number:
    return constant(range(lanes), dtype)


def splat(x: Number, lanes: int) -> Number:
    """`x` with that many lanes."""
    if x.lanes == lanes:
        return x
    assert x.lanes == 1, (x.kind, lanes)
    return constant(x.detail, x.dtype, lanes) if x.op is Op.CONSTANT else Number(Op.SPLAT, Kind(x.dtype, lanes), (x,))


def _unify(*operands: Operand) -> tuple[Number, ...]:
    kinds = [x.kind for x in operands if isinstance(x, Number)] or [Kind(I64)]
    dtype, lanes = kinds[0].dtype, max([kind.lanes for kind in kinds])
    assert all(kind.dtype == dtype for kind in kinds), kinds
    return tuple([splat(as_number(x, dtype), lanes) for x in operands])


def _lanewise(op: Op, *operands: Operand) -> Number:
    numbers = _unify(*operands)
    return Number(op, numbers[0].kind, numbers)


def _function(op: Op) -> Callable[..., Number]:
    return lambda *operands: _lanewise(op, *operands)


absolute = _function(Op.ABS)  # of floats
sqrt = _function(Op.SQRT)
floor = _function(Op.FLOOR)
ceil = _function(Op.CEIL)
round_even = _function(Op.ROUND)
popcount = _function(Op.POPCOUNT)
trailing_zeros = _function(Op.TRAILING_ZEROS)


def fma(a: Operand, b: Operand, c: Operand) -> Number:
    """a * b + c."""
    a, b, c = _unify(a, b, c)
    return _lanewise(Op.FMA, a, b, c) if a.dtype.kind == "f" else a * b + c


def multiply_pairs(a: Number, b: Number) -> Number:
    """Takes each s32 as two s16, and gives their dot products."""
    return _lanewise(Op.MULTIPLY_PAIRS, a, b)


def from_half(bits: Number) -> Number:
    """Widens the f16 that a u16 holds, in one instruction. Unlike `storage.decode` it may change a NaN's bits."""
    return Number(Op.FROM_HALF, Kind(dtypes.F32, bits.lanes), (bits,))


@overload
def select(condition: Number, then: Pointer, otherwise: Pointer) -> Pointer: ...
@overload
def select(condition: Number, then: Operand, otherwise: Operand) -> Number: ...
def select(condition: Number, then: Operand | Pointer, otherwise: Operand | Pointer) -> Number | Pointer:
    """Chooses between two numbers or two pointers."""
    if isinstance(then, Pointer) or isinstance(otherwise, Pointer):
        assert isinstance(then, Pointer) and isinstance(otherwise, Pointer)
        return Pointer(Op.SELECT, then.kind, (condition, then, otherwise))
    then, otherwise = _unify(then, otherwise)
    if condition.lanes > 1:
        then, otherwise = splat(then, condition.lanes), splat(otherwise, condition.lanes)
    return Number(Op.SELECT, then.kind, (condition, then, otherwise))


def minimum(a: Operand, b: Operand) -> Number:
    """The smaller one; `b` if either is NaN."""
    a, b = _unify(a, b)
    return select(a < b, a, b)


def maximum(a: Operand, b: Operand) -> Number:
    """The larger one; `b` if either is NaN."""
    a, b = _unify(a, b)
    return select(a > b, a, b)


def convert(x: Number, dtype: DType) -> Number:
    if x.dtype == dtype:
        return x
    return x.ne(0) if dtype == BOOL else Number(Op.CONVERT, Kind(dtype, x.lanes), (x,))


def bitcast(x: Number, dtype: DType) -> Number:
    """The same bits. A dtype of another size changes the number of lanes."""
    lanes = x.lanes * x.dtype.itemsize // dtype.itemsize
    return x if x.dtype == dtype else Number(Op.BITCAST, Kind(dtype, lanes), (x,))


def from_lanes(scalars: Sequence[Number]) -> Number:
    return scalars[0] if len(scalars) == 1 else Number(Op.FROM_LANES, Kind(scalars[0].dtype, len(scalars)), (*scalars,))


def shuffle(a: Number, b: Number, positions: Iterable[int]) -> Number:
    """Picks lanes from two vectors of one kind, laid end to end."""
    positions = tuple(positions)
    if positions == tuple(range(a.lanes)):
        return a
    if a.lanes == 1 or len(positions) == 1:
        return from_lanes([(a, b)[at // a.lanes][at % a.lanes] for at in positions])
    return Number(Op.SHUFFLE, Kind(a.dtype, len(positions)), (a, b), positions)


def concatenate(vectors: Sequence[Number]) -> Number:
    if len(vectors) == 1:
        return vectors[0]
    a, b = concatenate(vectors[: len(vectors) // 2]), concatenate(vectors[len(vectors) // 2 :])
    width = max(a.lanes, b.lanes)
    wide_a, wide_b = (shuffle(x, x, [min(lane, x.lanes - 1) for lane in range(width)]) for x in (a, b))
    return shuffle(wide_a, wide_b, [*range(a.lanes), *range(width, width + b.lanes)])


def transpose(rows: Sequence[Number]) -> list[Number]:
    """Transposes a square whose side is a power of two, by swapping ever smaller blocks across the diagonal."""
    size = len(rows)
    for block in (1 << bit for bit in reversed(range(size.bit_length() - 1))):
        upper = [size + lane - block if lane & block else lane for lane in range(size)]
        lower = [size + lane if lane & block else lane + block for lane in range(size)]
        rows = [shuffle(rows[i & ~block], rows[i | block], lower if i & block else upper) for i in range(size)]
    return list(rows)


def lane_bits(mask: Number) -> Number:
    """A u64 whose bit i is lane i of `mask`."""
    assert mask.lanes <= 64
    return Number(Op.LANE_BITS, Kind(U64), (mask,))


def any_lane(mask: Number) -> Number:
    if mask.lanes > 64:
        return any_lane(mask[:64]) | any_lane(mask[64:])
    return mask if mask.lanes == 1 else lane_bits(mask).ne(0)


class Pointer(Statement):
    """An address, with the dtype of what lies there. Offsets count elements. Nothing need be aligned.

    Memory holds no bool, f16 or bf16 at this level: `codegen.storage` turns their bits into numbers.
    """

    __slots__ = ()

    @property
    def dtype(self) -> DType:
        return self.kind.dtype

    def __add__(self, offset: Operand) -> Pointer:
        if type(offset) is int and offset == 0:
            return self
        return Pointer(Op.OFFSET, self.kind, (self, convert(as_number(offset), I64)))

    def cast(self, dtype: DType) -> Pointer:
        return self if dtype == self.dtype else Pointer(Op.CAST, pointer_to(dtype), (self,))

    def as_integer(self) -> Number:
        return Number(Op.CAST, Kind(I64), (self,))

    def is_null(self) -> Number:
        return self.as_integer().eq(0)

    def load(self, offset: Operand = 0, lanes: int = 1, mask: Number | None = None) -> Number:
        """Loads consecutive elements. Lanes that `mask` leaves out are not read, and hold zero."""
        assert self.dtype != ADDRESS
        return Number(Op.LOAD, Kind(self.dtype, lanes), (self + offset, *_optional(mask)))

    def address(self, offset: Operand = 0, dtype: DType = U8) -> Pointer:
        """Loads the 64-bit word at `offset` as a pointer."""
        return Pointer(Op.LOAD, pointer_to(dtype), (self.cast(ADDRESS) + offset,))

    def store(self, offset: Operand, value: Operand | Pointer, mask: Number | None = None) -> None:
        value = value if isinstance(value, Pointer) else as_number(value, self.dtype)
        assert (ADDRESS if isinstance(value, Pointer) else value.dtype) == self.dtype, (value.kind, self.kind)
        Statement(Op.STORE, VOID, (self + offset, value, *_optional(mask)))

    __getitem__, __setitem__ = load, store

    def gather(self, offsets: Number, mask: Number | None = None) -> Number:
        """An element for each lane of the signed `offsets`."""
        return Number(Op.GATHER, Kind(self.dtype, offsets.lanes), (self, offsets, *_optional(mask)))

    def prefetch(self, offset: Operand = 0, level: int = 1) -> None:
        """Asks for a cache line. The address need not be valid."""
        Statement(Op.PREFETCH, VOID, (self + offset,), level)

    def atomic(self, action: str, value: Operand | None = None) -> Number:
        """Does load, store, add or exchange. All but store give the old value."""
        operands = (self,) if value is None else (self, as_number(value, self.dtype))
        return Number(Op.ATOMIC, VOID if action == "store" else Kind(self.dtype), operands, action)


def _optional(mask: Number | None) -> tuple[Number, ...]:
    return () if mask is None else (mask,)


def copy_bytes(destination: Pointer, source: Pointer, count: Operand) -> None:
    Statement(Op.COPY_BYTES, VOID, (destination, source, as_number(count)))


def zero_bytes(destination: Pointer, count: Operand) -> None:
    Statement(Op.ZERO_BYTES, VOID, (destination, as_number(count)))


def null() -> Pointer:
    return Pointer(Op.CONSTANT, pointer_to(U8))


def stack_array(dtype: DType, length: int) -> Pointer:
    """Allocates a small, uninitialised array that lasts until the function returns. See also `thread_array`."""
    return Pointer(Op.STACK_ARRAY, pointer_to(dtype), (), max(length, 1))


def spin_hint() -> None:
    Statement(Op.SPIN_HINT, VOID)


def keep_order(*computed: Number) -> None:
    """Stops the compiler from moving loads, or the work on these vectors, past this point. It costs no instruction."""
    Statement(Op.KEEP_ORDER, VOID, computed)


def flush_denormals() -> Number:
    """Makes this thread treat denormals as zero, and returns what `restore_float_mode` needs."""
    return Number(Op.FLUSH_DENORMALS, Kind(dtypes.U64))


def restore_float_mode(mode: Number) -> None:
    Statement(Op.RESTORE_FLOAT_MODE, VOID, (mode,))
