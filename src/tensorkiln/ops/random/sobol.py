"""Sobol's low-discrepancy sequence, with the direction numbers of Joe and Kuo."""

from __future__ import annotations

from tensorkiln import hlo
from tensorkiln.dtypes import F32, F64, I32, I64, Array, DType
from tensorkiln.hlo import Value
from tensorkiln.ops.libraries import library
from tensorkiln.ops.operands import int_scalar, size_scalar
from tensorkiln.ops.preconditions import require, require_rank
from tensorkiln.ops.registry import Lowerings

op = Lowerings(__name__)

_MAX_DIMENSIONS = 21200
_BITS, _LOW_BITS = 31, 6


def _points(numbers: Value, directions: Array) -> Value:
    """Takes the exclusive or of the directions that the bits of each number's Gray code pick."""
    shape = (numbers.size, *directions.shape)
    codes = hlo.broadcast(numbers ^ (numbers >> 1), shape, [0])
    picked = ((codes >> hlo.iota(I32, shape, 1)) & 1) * hlo.constant(directions)
    return hlo.reduce([picked], [0], [1], lambda x, y: x ^ y)[0]


@op(
    "SobolSample",
    inputs=["dim: int32", "num_results: int32", "skip: int32"],
    outputs=["samples: dtype"],
    attrs={"dtype": F32},
    constants=["dim", "num_results"],
    sizes=["num_results"],
    dtype={F32, F64},
)
def sobol_sample(dim: Array, num_results: Array, skip: Value, *, dtype: DType) -> Value:
    for name, x in ("dim", dim), ("num_results", num_results), ("skip", skip):
        require_rank(name, x, 0)
    dimensions, count = int_scalar("dim", dim), size_scalar("num_results", num_results)
    require(1 <= dimensions <= _MAX_DIMENSIONS, f"dim is {dimensions}, but must be from 1 to {_MAX_DIMENSIONS}")
    require(count >= 1, f"num_results is {count}, but must be positive")
    hlo.check(skip >= 0, "skip is ", skip, ", but must not be negative")
    hlo.check(hlo.convert(skip, I64) + count < 2**_BITS - 1, f"num_results plus skip must be below {2**_BITS - 1}")
    # SciPy's own methods would step through every point that is skipped.
    directions = library("scipy.stats.qmc").Sobol(dimensions, scramble=False, bits=_BITS)._sv.T.astype(I32, order="C")

    # A number's point is the exclusive or of those of its high and its low bits, so two short tables hold them all.
    block, first = 1 << _LOW_BITS, skip + 1
    lows = _points(hlo.iota(I32, [block]), directions[:_LOW_BITS])
    highs = _points((hlo.iota(I32, [count // block + 2]) + (first >> _LOW_BITS)) << _LOW_BITS, directions)
    places = hlo.iota(I32, [count]) + (first & (block - 1))
    points = hlo.gather(highs, [places >> _LOW_BITS]) ^ hlo.gather(lows, [places & (block - 1)])
    return hlo.convert(points, dtype) * 2.0**-_BITS


op.needs("scipy.stats.qmc", "SobolSample")
