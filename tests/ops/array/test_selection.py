import numpy as np
from support.differential import Row, floats, rejected, table, values

from tensorkiln.dtypes import BF16, BOOL, C64, F32, I8, I32, I64, STRING

ODD = [0.0, np.nan, -0.0, 1.0, np.nan, 1.0]

test_selection = table(
    *(Row("Where", values(3, 4, 2, dtype=dtype)) for dtype in (BOOL, F32, BF16, I8, C64)),
    *(Row("Where", x) for x in (floats(2, 0), ODD)),
    *(Row("Where", floats(*shape) > limit) for shape, limit in (((9000,), 0), ((3, 4100), 1.9), ((128,), -2))),
    rejected("Where", True),
    *(Row("ListDiff", values(20, dtype=dtype), values(9, dtype=dtype)) for dtype in (I32, STRING)),
    Row("ListDiff", ODD, [np.nan, 0.0], out_idx=I64),
    rejected("ListDiff", floats(2, 2), floats(2)),
    Row("DynamicPartition", values(2, 3, 2, dtype=STRING), [[0, 3, 0], [1, 0, 3]], num_partitions=4),
    Row("DynamicPartition", floats(3), 1, num_partitions=2),
    Row("DynamicPartition", floats(0, 2), [], num_partitions=2),
    rejected("DynamicPartition", floats(2), [0, 2], num_partitions=2),
    rejected("DynamicPartition", floats(2), [0], num_partitions=2),
)
