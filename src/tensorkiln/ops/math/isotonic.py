"""Isotonic regression, by pooling adjacent violators."""

from __future__ import annotations

import numpy as np

from tensorkiln.dtypes import F32, FLOATS, I32, REALS, Array, DType
from tensorkiln.hlo import Value
from tensorkiln.ops.preconditions import require_min_rank
from tensorkiln.ops.registry import HostKernels
from tensorkiln.ops.shape_rules import ResultShape

host_op = HostKernels(__name__)


def _pools(row: list[float]) -> tuple[list[float], list[int]]:
    """Finds the mean and the length of each run of the closest decreasing sequence."""
    sums: list[float] = []
    lengths: list[int] = []
    for total in row:
        length = 1
        while sums and sums[-1] / lengths[-1] < total / length:
            total, length = total + sums.pop(), length + lengths.pop()
        sums.append(total)
        lengths.append(length)
    return [total / length for total, length in zip(sums, lengths)], lengths


@host_op(
    "IsotonicRegression",
    inputs=["input: T"],
    outputs=["output: output_dtype", "segments: int32"],
    attrs={"output_dtype": F32},
    T=REALS,
    output_dtype=FLOATS,
)
def isotonic_regression(x: Array, *, output_dtype: DType) -> tuple[Array, Array]:
    require_min_rank("the input", x, 1)
    fitted, segments = np.zeros(x.shape, output_dtype), np.zeros(x.shape, I32)
    for row in np.ndindex(x.shape[:-1]) if x.size else ():
        means, lengths = _pools(x[row].tolist())
        fitted[row], segments[row] = np.repeat(means, lengths), np.repeat(range(len(lengths)), lengths)
    return fitted, segments


@host_op.shapes("IsotonicRegression")
def regression_shapes(x: Value) -> tuple[ResultShape, ResultShape]:
    return x.shape, x.shape
