"""Counts of values, and histograms."""

from __future__ import annotations

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import I32, I64, INDICES, NUMBERS, REALS, Array, DType
from tensorkiln.hlo import Shape, Value
from tensorkiln.hlo.sizes import identical
from tensorkiln.ops.element_checks import check_values
from tensorkiln.ops.operands import check_unless_empty, flat_positions, size_scalar, unless_empty, valid_shape
from tensorkiln.ops.preconditions import require, require_rank, require_shape
from tensorkiln.ops.registry import Lowerings

op = Lowerings(__name__)


def _weights(given: Value, ones: Value) -> Value:
    """Returns a weight for each number. Weights with no elements stand for `ones`."""
    if identical(given.shape, ones.shape):
        return given
    if identical(given.size, 0):
        return ones
    fits = hlo.constant(False)
    if given.rank == ones.rank:
        fits = hlo.reduce_all(hlo.equal(hlo.constant(given.shape, I64), hlo.constant(ones.shape, I64)))
    check_unless_empty(
        given.size, fits, f"weights must have shape {list(ones.shape)}, but has shape {list(given.shape)}"
    )
    return unless_empty(given.size, hlo.gather(hlo.reshape(given, [given.size]), [flat_positions(ones.shape)]), ones)


def _bincount(numbers: Value, size: Array, weights: Value, rows: Shape, binary: bool) -> Value:
    """Counts each number, in the whole of `numbers` or in each of its `rows`. Numbers from `size` up are dropped."""
    require_rank("size", size, 0)
    bins = hlo.zeros(valid_shape("size", [*rows, size.item()]), weights.dtype)
    ones = hlo.full(numbers.shape, 1, weights.dtype)
    weights = _weights(weights, ones)
    check_values(numbers >= 0, "input", numbers, "but must not be negative")
    indices = [hlo.iota(I32, numbers.shape), numbers] if rows else [numbers]
    return hlo.scatter(bins, indices, ones if binary else weights, None if binary else hlo.add)


@op(
    "Bincount",
    inputs=["arr: int32", "size: int32", "weights: T"],
    outputs=["bins: T"],
    constants=["size"],
    sizes=["size"],
    T=NUMBERS,
)
def bincount(numbers: Value, size: Array, weights: Value) -> Value:
    return _bincount(hlo.reshape(numbers, [numbers.size]), size, hlo.reshape(weights, [weights.size]), (), binary=False)


@op(
    "DenseBincount",
    inputs=["input: Tidx", "size: Tidx", "weights: T"],
    outputs=["output: T"],
    attrs={"binary_output": False},
    constants=["size"],
    sizes=["size"],
    T=NUMBERS,
    Tidx=INDICES,
)
def dense_bincount(numbers: Value, size: Array, weights: Value, *, binary_output: bool) -> Value:
    require_rank("the input", numbers, 0, 1, 2)
    return _bincount(numbers, size, weights, numbers.shape[:-1], binary_output)


@op(
    "HistogramFixedWidth",
    inputs=["values: T", "value_range: T", "nbins: int32"],
    outputs=["out: dtype"],
    attrs={"dtype": I32},
    constants=["nbins"],
    sizes=["nbins"],
    T=REALS,
    dtype=INDICES,
)
def histogram_fixed_width(values: Value, value_range: Value, nbins: Array, *, dtype: DType) -> Value:
    require_shape("value_range", value_range, [2])
    count = size_scalar("nbins", nbins)
    require(count > 0, f"nbins must be positive, but is {count}")
    values = hlo.convert(values, dtypes.F64)
    low, high = hlo.unstack(hlo.convert(value_range, dtypes.F64))
    hlo.check(low < high, "value_range must be increasing, but goes from ", low, " to ", high)
    hlo.check(~hlo.reduce_any(hlo.is_nan(values)), "the values must not be NaN")
    bins = hlo.convert(hlo.clamp((values - low) / (high / count - low / count), 0, count - 1), I32)
    return hlo.scatter(hlo.zeros([count], dtype), [bins], hlo.full(bins.shape, 1, dtype), hlo.add)
