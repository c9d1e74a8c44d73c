import numpy as np
from support.differential import Row, floats, integers, rejected, table, values

from tensorkiln.dtypes import BF16, BOOL, F16, I64, STRING

ODD = [0.0, np.nan, -0.0, 1.0, np.nan, 1.0]
TEXTS = [b"\0" * (n % 19) + b"a" * (n % 2) for n in range(80)]

test_unique = table(
    *(Row("UniqueWithCounts", values(30, dtype=dtype)) for dtype in (BOOL, F16, BF16, I64, STRING)),
    *(Row("Unique", x, out_idx=I64) for x in (ODD, floats(0), TEXTS)),
    rejected("Unique", floats(2, 2)),
    *(Row("UniqueWithCountsV2", integers(2, 9, 1, low=0, high=2), [axis]) for axis in (0, 1, -1)),
    Row("UniqueV2", [3, 1, 3], []),
    Row("UniqueV2", [[np.nan, 1.0], [0.0, 1.0], [np.nan, 1.0], [-0.0, 1.0]], [0]),
    Row("UniqueV2", [["a", "bc"], ["ab", "c"], ["a", "bc"]], [0]),
    Row("UniqueV2", floats(3, 0), [0]),
    rejected("UniqueV2", floats(2, 2), [2]),
)
