import numpy as np
from support.differential import Row, floats, integers, rejected, table

COUNTED, NO_WEIGHTS = integers(3, 5, low=0, high=6), np.zeros(0, np.int64)
PLACES, ROW_SPLITS = np.array([[0, 1], [0, 2], [2, 0]]), np.array([0, 2, 2, 5])

test_sparse_counts = table(
    *(
        Row("DenseCountSparseOutput", values, NO_WEIGHTS, binary_output=binary, **limits)
        for values, binary in ((COUNTED, False), (COUNTED[0], True))
        for limits in ({}, {"minlength": 9}, {"maxlength": 3}, {"maxlength": 0})
    ),
    Row("DenseCountSparseOutput", COUNTED, floats(3, 5), binary_output=False),
    Row("SparseCountSparseOutput", PLACES, [4, 4, 1], [3, 3], floats(3), binary_output=False),
    Row("SparseCountSparseOutput", PLACES[:, 1:], [4, 4, 1], [3], NO_WEIGHTS, binary_output=False),
    Row("RaggedCountSparseOutput", ROW_SPLITS, COUNTED[0], floats(5), binary_output=False),
    rejected("DenseCountSparseOutput", [-1], NO_WEIGHTS, binary_output=False),
    rejected("DenseCountSparseOutput", COUNTED, floats(5), binary_output=False),
)
