import numpy as np
from support.differential import Row, extremes, floats, integers, rejected, table, values

from tensorkiln.dtypes import BF16, BOOL, C64, F16, F32, F64, I8, I16, I32, I64, U8

ARITHMETIC = ["Sum", "Prod", "Mean", "EuclideanNorm"]
NUMERIC = [*ARITHMETIC, "Max", "Min"]
AWKWARD = np.array(
    [[1, np.nan, 3], [np.nan, 2, 1], [np.nan] * 3, [-np.inf] * 3, [np.inf] * 3, [np.nan, -np.inf, np.inf]], F32
)

test_reductions = table(
    *(
        Row(op, floats(2, 3, 4), axes, keep_dims=keep)
        for op in NUMERIC
        for axes, keep in (([], False), (1, False), ([-1, 0], True), ([0, 1, 2], False), ([[0], [2]], False))
    ),
    *(Row(op, values(3, 4, dtype=dtype), [1]) for op in NUMERIC for dtype in (F16, BF16, F64, I32, I64, U8)),
    *(Row(op, floats(3, 4, dtype=C64), [0]) for op in ARITHMETIC),
    *(Row(op, values(2, 0, dtype=dtype), [axis]) for op in NUMERIC for dtype in (F32, I32) for axis in (0, 1)),
    Row("Mean", floats(2, 0, dtype=C64), 1),
    *(Row(op, AWKWARD, [1]) for op in NUMERIC),
    *(Row(op, values(*shape, dtype=BOOL), [-1]) for op in ("All", "Any") for shape in ((9, 2), (2, 0))),
    *(Row("Mean", np.full(5, np.iinfo(dtype).max, dtype), [0]) for dtype in (I8, U8, I32)),
    Row("Sum", np.ones(3000, BF16), [0]),
    Row("Sum", 2.0, []),
    *(rejected("Sum", floats(2, 3), axes) for axes in ([2], [-3], [0, -2])),
    rejected("Sum", 2.0, [0]),
)

test_arg_reductions = table(
    *(
        Row(op, x, axis)
        for op in ("ArgMax", "ArgMin")
        for x, axis in (
            (floats(3, 4, 5), 1),
            (integers(4, 50, low=0, high=3), -1),
            (integers(50, 4, dtype=F16, low=0, high=3), 0),
            (values(5, 3, dtype=BOOL), 1),
            (extremes(I64), 0),
            (floats(0, 3), 1),
            (AWKWARD, 1),
        )
    ),
    *(Row("ArgMax", floats(3, 4), 1, output_type=dtype) for dtype in (I16, I32)),
    rejected("ArgMax", floats(3, 0), 1),
    rejected("ArgMin", floats(3), 1),
)

test_cumulative = table(
    *(
        Row(op, floats(3, 5), axis, exclusive=exclusive, reverse=reverse)
        for op in ("Cumsum", "Cumprod", "CumulativeLogsumexp")
        for axis, exclusive, reverse in ((0, False, False), (-1, True, False), (1, False, True), (0, True, True))
    ),
    *(Row(op, values(7, dtype=dtype), 0) for op in ("Cumsum", "Cumprod") for dtype in (F16, I8, I64, C64)),
    *(Row("Cumsum", floats(*shape), 0, exclusive=True) for shape in ((0, 2), (1, 2))),
    Row("CumulativeLogsumexp", [-np.inf, -np.inf, 0.0, 100.0, np.inf, np.inf], 0),
    Row("Cumsum", np.ones(300, BF16), 0, tolerance=0),
    rejected("Cumsum", floats(3), 1),
    rejected("Cumsum", floats(3), [0]),
)
