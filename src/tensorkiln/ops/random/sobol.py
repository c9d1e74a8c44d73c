"""Sobol's low-discrepancy sequence, with the direction numbers of Joe and Kuo."""

from __future__ import annotations

import numpy as np

from tensorkiln.dtypes import F32, F64, U32, Array, DType
from tensorkiln.hlo import Value
from tensorkiln.ops.host_arrays import scalar
from tensorkiln.ops.libraries import library
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.registry import HostKernels
from tensorkiln.ops.shape_rules import ResultShape, Unknown
from tensorkiln.support import memory

host_op = HostKernels(__name__)

_MAX_DIMENSIONS = 21200
_BITS = 31


@host_op(
    "SobolSample",
    inputs=["dim: int32", "num_results: int32", "skip: int32"],
    outputs=["samples: dtype"],
    attrs={"dtype": F32},
    dtype={F32, F64},
)
def sobol_sample(dim: Array, num_results: Array, skip: Array, *, dtype: DType) -> Array:
    dimensions, count, skipped = scalar("dim", dim), scalar("num_results", num_results), scalar("skip", skip)
    require(1 <= dimensions <= _MAX_DIMENSIONS, f"dim is {dimensions}, but must be from 1 to {_MAX_DIMENSIONS}")
    require(count >= 1 and skipped >= 0, f"cannot give {count} points after skipping {skipped}")
    require(count + skipped < 2**_BITS - 1, f"num_results plus skip must be below {2**_BITS - 1}")
    memory.require(count * (dimensions * (U32.itemsize + dtype.itemsize) + 4 * U32.itemsize))
    # SciPy's own methods would step through every point that is skipped.
    directions = library("scipy.stats.qmc").Sobol(dimensions, scramble=False, bits=_BITS)._sv.astype(U32)
    numbers = np.arange(skipped + 1, skipped + count + 1, dtype=U32)
    gray_codes, points = numbers ^ numbers >> 1, np.zeros((count, dimensions), U32)
    for bit in range((skipped + count).bit_length()):
        np.bitwise_xor(points, directions[:, bit], out=points, where=(gray_codes >> bit & 1 > 0)[:, None])
    return np.multiply(points, 2.0**-_BITS, dtype=dtype)


@host_op.shapes("SobolSample")
def points_shape(*inputs: Value) -> ResultShape:
    return Unknown(), Unknown()


host_op.needs("scipy.stats.qmc", "SobolSample")
