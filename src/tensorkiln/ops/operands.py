"""What lowerings share: reading inputs as sizes, axes and indices, and preparing them for arithmetic."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import Array, DType
from tensorkiln.hlo import Dim, Operand, Shape, Value
from tensorkiln.hlo.sizes import are_natural, as_dim, at_most, identical, minimum
from tensorkiln.limits import MAX_RANK
from tensorkiln.ops.preconditions import require, require_one_element, require_rank, require_shape

INDEX_TYPES = dtypes.INDICES | {dtypes.I16}  # what gathers and scatters take


def int_scalar(name: str, x: Array) -> int:
    require_one_element(name, x)
    return int(x.item())


def int_vector(name: str, x: Array, length: int | None = None) -> list[int]:
    require_rank(name, x, 1)
    if length is not None:
        require_shape(name, x, [length])
    return x.tolist()


def size_scalar(name: str, x: Array) -> Dim:
    """As `int_scalar`, for an input that may hold an open size."""
    require_one_element(name, x)
    return as_dim(x.item())


def size_vector(name: str, x: Array, length: int | None = None) -> list[Dim]:
    """As `int_vector`, for an input that may hold open sizes."""
    return [*int_vector(name, x, length)]


def valid_shape(name: str, sizes: Iterable[Dim]) -> Shape:
    shape = tuple(sizes)
    require(len(shape) <= MAX_RANK, f"{name} has {len(shape)} axes, but the limit is {MAX_RANK}")
    require(are_natural(shape), f"{name} must not be negative, but is {list(shape)}")
    require(math.prod(shape) < 2**63, f"{name} is {list(shape)}, which has too many elements")
    return shape


def shape_from(name: str, x: Array) -> Shape:
    """Returns the shape that a vector of sizes describes."""
    return valid_shape(name, size_vector(name, x))


def normalize_axis(axis: int, rank: int, name: str = "axis") -> int:
    require(-rank <= axis < rank, f"{name} is {axis}, but must be in [{-rank}, {rank})")
    return axis % rank


def scalar_axis(axis: Array, rank: int, name: str = "axis") -> int:
    require_rank(name, axis, 0)
    return normalize_axis(axis.item(), rank, name)


def distinct_axes(axes: Iterable[int], rank: int) -> list[int]:
    normalized = [normalize_axis(axis, rank) for axis in axes]
    require(len(set(normalized)) == len(normalized), f"the axes {normalized} name one axis twice")
    return normalized


def accumulator(dtype: DType) -> DType:
    """Returns the type in which the steps of one op are computed, so that f16 and bf16 round only once."""
    return dtypes.F32 if dtype in dtypes.NARROW_FLOATS else dtype


def widen(x: Value) -> Value:
    return hlo.convert(x, accumulator(x.dtype))


def widened(function: Callable[..., Value]) -> Callable[..., Value]:
    """Wraps `function` to compute in the accumulator's type, and round to that of its first operand."""

    @functools.wraps(function)
    def apply(*operands: Value) -> Value:
        return hlo.convert(function(*map(widen, operands)), operands[0].dtype)

    return apply


def keep_larger(best: Value, other: Value) -> Value:
    """Picks the larger as C++'s `std::max` does: unlike `hlo.maximum`, it ignores an `other` that is NaN."""
    return hlo.select(best < other, other, best)


def keep_smaller(best: Value, other: Value) -> Value:
    return hlo.select(other < best, other, best)


def lowest_finite(dtype: DType) -> int | float:
    return float(dtypes.finfo(dtype).min) if dtype in dtypes.FLOATS else dtypes.lowest(dtype)


def highest_finite(dtype: DType) -> int | float:
    return float(dtypes.finfo(dtype).max) if dtype in dtypes.FLOATS else dtypes.highest(dtype)


def flat_positions(shape: Shape) -> Value:
    """Returns each element's place in row-major order."""
    size = math.prod(shape)
    return hlo.reshape(hlo.iota(dtypes.I32 if size < 2**31 else dtypes.I64, [size]), shape)


def add_at(positions: Value, updates: Value, shape: Shape) -> Value:
    """Adds the updates at flat positions to zeros of `shape`."""
    return hlo.reshape(hlo.scatter(hlo.zeros([math.prod(shape)], updates.dtype), [positions], updates, hlo.add), shape)


def is_zero(size: Dim) -> Value:
    """Tells at run time whether a size is 0."""
    return hlo.constant(size == 0) if isinstance(size, int) else hlo.equal(hlo.constant(size), 0)


def unless_empty(size: Dim, value: Value, otherwise: Operand) -> Value:
    """Gives `value`, or `otherwise` in the calls where `size` is 0."""
    return value if at_most(1, size) else hlo.select(is_zero(size), otherwise, value)


def check_unless_empty(size: Dim, holds: Value, *message: str | Value) -> None:
    """Makes a check that TensorFlow skips where it has no elements to compute."""
    if not identical(size, 0):
        hlo.check(unless_empty(size, holds, True), *message)


def check_indices(indices: Value, limit: Dim, name: str = "index", row_size: Dim = 1) -> None:
    """Fails at run time unless every index is in [0, limit), or the rows that they pick are empty."""
    # Read as unsigned, a negative index is larger than any other.
    bits = hlo.bitcast(indices, dtypes.unsigned(indices.dtype))
    worst = hlo.reduce_max(bits) if bits.rank else bits
    end = limit if indices.dtype.itemsize == 8 else minimum(limit, int(dtypes.highest(indices.dtype)) + 1)
    holds = hlo.convert(worst, dtypes.U64) < end
    # Without indices the worst is 0, which passes unless the limit is 0 too.
    count = indices.size if identical(indices.size, 0) or not at_most(1, limit) else 1
    message = f"{name} ", hlo.bitcast(worst, indices.dtype), f" is not in [0, {limit})"
    check_unless_empty(count * row_size, holds, *message)
