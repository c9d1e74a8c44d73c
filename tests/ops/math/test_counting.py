import numpy as np
from support.differential import Row, floats, rejected, table

from tensorkiln.dtypes import I64

ROWS = [3, 0, 3, 1, 2, 0]

test_counts = table(
    *(
        Row("RaggedBincount", [0, 3, 3, 6], ROWS, 3, weights, binary_output=binary)
        for weights, binary in ((floats(6), False), (np.empty(0, I64), False), (floats(0), True))
    ),
    rejected("RaggedBincount", [0, 2], [1, -1], 3, floats(0)),
    rejected("RaggedBincount", [0, 1], [1, 1], 3, floats(0)),
    Row("SparseBincount", [[0, 0], [0, 1], [2, 0]], [1, 1, 0], [3, 2], 2, floats(3)),
    Row("SparseBincount", [[0], [2]], [1, 5], [3], 2, floats(0)),
)
