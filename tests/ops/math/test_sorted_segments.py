import numpy as np
from support.differential import Row, floats, ordered, rejected, table, values

from tensorkiln import dtypes
from tensorkiln.dtypes import BF16, C64, F16, F32, I32, U8

ODD = [0.0, np.nan, -0.0, 1.0, np.nan, 1.0]

SEGMENTS = ["SegmentSum", "SegmentMean", "SegmentProd", "SegmentMax", "SegmentMin"]
IDS = [1, 1, 1, 3, 4, 4]
ROWS = [3, 0, 3, 1, 2, 0]
KINDS = ["Sum", "Mean", "SqrtN"]
test_segments = table(
    *(Row(op, values(6, 2, dtype=dtype), IDS) for op in SEGMENTS for dtype in (F32, F16, BF16, I32, U8)),
    *(Row(op, x, ids) for op in SEGMENTS for x, ids in ((floats(0, 2), []), (floats(6, 0), IDS), (ODD, IDS))),
    *(Row(op, values(6, dtype=C64), IDS) for op in SEGMENTS[:3]),
    Row("SegmentSum", floats(1000, 75), np.arange(1000) // 450 * 2, tolerance=1e-4),
    *(rejected("SegmentSum", floats(3), ids) for ids in ([0, 2, 1], [-1, 0, 0], [0, 0])),
    *(Row(f"SparseSegment{kind}", floats(4, 3, dtype=t), ROWS, IDS) for kind in KINDS for t in ordered(dtypes.FLOATS)),
    *(Row(f"SparseSegment{kind}WithNumSegments", floats(4), ROWS, IDS, 7) for kind in KINDS),
    *(Row(f"SparseSegment{kind}Grad{v}", floats(5, 2), ROWS, IDS, 6) for kind in KINDS for v in ("", "V2")),
    Row("SparseSegmentSumWithNumSegments", floats(4, 2), [], [], 2),
    Row("SparseSegmentMean", floats(4, 2), [], []),
    rejected("SparseSegmentSum", floats(3), ROWS, IDS),
    rejected("SparseSegmentSumWithNumSegments", floats(4), ROWS, IDS, 4),
)
