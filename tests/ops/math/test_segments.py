import numpy as np
from support.differential import Row, floats, integers, rejected, table, values

from tensorkiln.dtypes import BF16, F16, F32, F64, I32, STRING

KINDS = ["Sum", "Prod", "Max", "Min"]


def positions(*shape, limit, dtype=I32):
    return integers(*shape, low=0, high=limit, dtype=dtype)


test_segments = table(
    *(
        Row(f"UnsortedSegment{kind}", values(*shape, dtype=dtype), ids, 4)
        for kind in KINDS
        for shape, dtype, ids in (
            ((5, 2), F32, [0, 2, -1, 2, 0]),
            ((2, 2, 3), I32, [[3, 3], [0, 3]]),
            ((3,), F16, 1),
            ((0, 2), F64, []),
        )
    ),
    *(
        Row(f"UnsortedSegment{kind}", [np.nan, 1.0, 1.0, np.nan, np.inf, -np.inf], [0, 0, 1, 1, 2, 3], 4)
        for kind in KINDS
    ),
    rejected("UnsortedSegmentSum", floats(2), [0, 2], 2),
    rejected("UnsortedSegmentSum", floats(2), [0], 2),
    rejected("UnsortedSegmentSum", floats(2), [0, 0], -1),
    *(
        Row(
            op, [2, [0, 1], [[3, 1]]], [values(2, dtype=dtype), values(2, 2, dtype=dtype), values(1, 2, 2, dtype=dtype)]
        )
        for op, dtype in (("DynamicStitch", F32), ("DynamicStitch", STRING))
    ),
    Row("ParallelDynamicStitch", [[1], [], [0]], [floats(1, 2), floats(0, 2), floats(1, 2, seed=1)]),
    Row("DynamicStitch", [[]], [floats(0, 2)]),
    Row("DynamicStitch", [[2]], [["a"]]),
    rejected("DynamicStitch", [[-1]], [floats(1)]),
    rejected("DynamicStitch", [[0], [1]], [floats(1, 2), floats(1, 3)]),
    *(Row("Bincount", positions(3, 4, limit=7), 5, weights) for weights in (floats(0), integers(3, 4))),
    Row("UnsortedSegmentSum", np.ones(300, BF16), [0] * 300, 1, tolerance=0),
    Row("Bincount", [[1, 2]], 3, floats(2)),
    Row("Bincount", [], 0, floats(0)),
    rejected("Bincount", [-1], 2, floats(0)),
    *(
        Row("DenseBincount", positions(*shape, limit=7), 5, weights, binary_output=binary)
        for shape in ((9,), (3, 6))
        for weights, binary in ((floats(0), False), (integers(0), True), (floats(*shape), False))
    ),
    rejected("DenseBincount", [[-1]], 2, floats(0)),
    Row("HistogramFixedWidth", floats(40, low=-3, high=3), [-2.0, 2.0], 5),
    rejected("HistogramFixedWidth", floats(4), [1.0, 1.0], 5),
)


# TensorFlow has only XLA kernels for these. They equal the unsorted ops, and drop ids past the end.
test_sorted_segments = table(
    *(
        Row(
            f"Segment{kind}V2",
            floats(5, 2),
            [0, 0, 2, 2, 3],
            3,
            like=Row(f"UnsortedSegment{kind}", floats(5, 2), [0, 0, 2, 2, -1], 3),
        )
        for kind in KINDS
    )
)
