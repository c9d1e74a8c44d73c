"""Isotonic regression, by pooling adjacent violators."""

from __future__ import annotations

from tensorkiln import hlo
from tensorkiln.dtypes import F32, FLOATS, REALS, DType
from tensorkiln.hlo import Value
from tensorkiln.hlo.routines.isotonic import PoolViolators
from tensorkiln.hlo.sizes import product
from tensorkiln.ops.preconditions import require_min_rank
from tensorkiln.ops.registry import Lowerings

op = Lowerings(__name__, cpu_only=True)


@op(
    "IsotonicRegression",
    inputs=["input: T"],
    outputs=["output: output_dtype", "segments: int32"],
    attrs={"output_dtype": F32},
    T=REALS,
    output_dtype=FLOATS,
)
def isotonic_regression(x: Value, *, output_dtype: DType) -> tuple[Value, Value]:
    require_min_rank("the input", x, 1)
    rows = hlo.reshape(hlo.convert(x, output_dtype), [product(x.shape[:-1]), x.shape[-1]])
    fitted, segments = PoolViolators((rows,)).unpack()
    return hlo.reshape(fitted, x.shape), hlo.reshape(segments, x.shape)
