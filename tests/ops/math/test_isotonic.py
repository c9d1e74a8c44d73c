import numpy as np
from support.differential import Row, floats, integers, table

from tensorkiln.dtypes import BF16, F16, F32, F64, I8, I64

test_isotonic_regression = table(
    *(Row("IsotonicRegression", floats(2, 3, 90, dtype=t), output_dtype=t, tolerance=0) for t in (F16, BF16, F32, F64)),
    Row("IsotonicRegression", [[3, 3, 1, 2, 2, 0]], output_dtype=F64),
    # Whether means tie depends on how the sums round.
    Row("IsotonicRegression", (integers(40, 50, low=0, high=4) / 10).astype(F32), tolerance=0),
    Row("IsotonicRegression", integers(3, 7, dtype=I8)),
    Row("IsotonicRegression", integers(3, 7, dtype=I64), output_dtype=F64),
    Row("IsotonicRegression", np.arange(600, dtype=F32).reshape(2, 300)),
    Row("IsotonicRegression", [[1, np.nan, 2, 3, 0], [-np.inf, np.inf, 1, 2, -np.inf]]),
    *(Row("IsotonicRegression", floats(*shape)) for shape in [(5,), (4, 1), (0, 3), (3, 0)]),
)
