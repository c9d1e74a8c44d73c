from support.differential import Row, floats, table

from tensorkiln.dtypes import F64

test_isotonic_regression = table(
    Row("IsotonicRegression", floats(2, 3, 9)),
    Row("IsotonicRegression", [[3, 3, 1, 2, 2, 0]], output_dtype=F64),
)
