"""What lowerings share: reading inputs as sizes, axes and indices, and preparing them for arithmetic."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import Array, DType
from tensorkiln.hlo import Shape, Value
from tensorkiln.hlo.sizes import are_natural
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


def valid_shape(name: str, sizes: Iterable[int]) -> Shape:
    shape = tuple(sizes)
    require(len(shape) <= MAX_RANK, f"{name} has {len(shape)} axes, but the limit is {MAX_RANK}")
    require(are_natural(shape), f"{name} must not be negative, but is {list(shape)}")
    require(math.prod(shape) < 2**63, f"{name} is {list(shape)}, which has too many elements")
    return shape


def shape_from(name: str, x: Array) -> Shape:
    """Returns the shape that a vector of sizes describes."""
    return valid_shape(name, int_vector(name, x))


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


def conjugate(x: Value) -> Value:
    return hlo.make_complex(hlo.real(x), -hlo.imag(x)) if x.dtype in dtypes.COMPLEX else x


def adjoint_of(matrices: Value) -> Value:
    return conjugate(hlo.swap_last_axes(matrices))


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


def check_indices(indices: Value, limit: int, name: str = "index") -> None:
    """Fails at run time unless every index is in [0, limit)."""
    if not indices.size:
        return
    # Read as unsigned, a negative index is larger than any other.
    bits = hlo.bitcast(indices, dtypes.unsigned(indices.dtype))
    worst = hlo.reduce_max(bits) if bits.rank else bits
    holds = worst <= min(limit - 1, dtypes.highest(indices.dtype)) if limit else hlo.constant(False)
    hlo.check(holds, f"{name} ", hlo.bitcast(worst, indices.dtype), f" is not in [0, {limit})")
