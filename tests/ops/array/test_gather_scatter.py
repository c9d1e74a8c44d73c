import numpy as np
import pytest
from support.differential import Row, evaluated, floats, integers, rejected, table, values

from tensorkiln import errors
from tensorkiln.dtypes import BOOL, C64, F32, F64, I16, I32, I64, STRING


def positions(*shape, limit, dtype=I32):
    return integers(*shape, low=0, high=limit, dtype=dtype)


test_gather = table(
    *(
        Row("GatherV2", floats(3, 4, 5), positions(*shape, limit=3), axis)
        for shape in ((), (0,), (2, 6))
        for axis in (0, 1, -1)
    ),
    *(
        Row("GatherV2", floats(2, 3, 4, 5), positions(*shape, limit=3), axis, batch_dims=batch)
        for shape, axis, batch in (((2,), 1, 1), ((2, 7), 2, 1), ((2, 3, 2), 3, 2), ((2, 3, 6), 2, -1))
    ),
    *(Row("GatherV2", values(4, 2, dtype=STRING), positions(3, limit=4, dtype=dtype), 0) for dtype in (I16, I64)),
    Row("Gather", floats(3, 2), [2, 0]),
    Row("GatherV2", floats(3, 0), [7], 0),
    *(rejected("GatherV2", floats(3, 2), indices, 0) for indices in (3, [0, -1], np.array([2**32], I64))),
    rejected("GatherV2", floats(0, 2), [0], 0),
    rejected("GatherV2", floats(3), [0], 1),
    rejected("GatherV2", floats(3, 2), [[0], [0]], 1, batch_dims=1),
    *(
        Row("GatherNd", floats(3, 4, 5), positions(*shape, limit=3))
        for shape in ((2,), (6, 1), (2, 2, 3), (2, 0), (0, 2))
    ),
    Row("GatherNd", floats(3, 2), [[0, 1], [3, 0], [1, -1]], bad_indices_policy="IGNORE"),
    *(rejected("GatherNd", floats(3, 2), indices) for indices in ([[0, 2]], [[-1]], [[0, 0, 0]], 0)),
    rejected("GatherNd", floats(0, 2), [[0]]),
    *(Row("UnravelIndex", indices, [3, 4, 5]) for indices in (17, [0, 59, 22])),
    *(rejected("UnravelIndex", [index], [3, 4, 5]) for index in (60, -1)),
    rejected("UnravelIndex", [0], [3, 0]),
    *(
        Row(op, np.sort(integers(2, length, dtype=dtype)), integers(2, 9, dtype=dtype, low=-11, high=12), out_type=I64)
        for op in ("LowerBound", "UpperBound")
        for length, dtype in ((0, F32), (1, I32), (8, F32), (13, I64))
    ),
    *(Row(op, [[0.0, 1.0, np.inf]], [[np.nan, np.inf, -np.inf]]) for op in ("LowerBound", "UpperBound")),
    rejected("LowerBound", floats(2, 1), floats(3, 1)),
    *(
        Row("Bucketize", integers(3, 7, dtype=dtype), boundaries=[-3.0, 0.0, 0.0, 2.5, 8.0])
        for dtype in (I32, I64, F32, F64)
    ),
    Row("Bucketize", [np.nan, np.inf, 0.1], boundaries=[0.1]),
    Row("Bucketize", [1.0], boundaries=[]),
    rejected("Bucketize", [1.0], boundaries=[2.0, 1.0]),
)


def test_a_bad_index_is_named():
    with pytest.raises(errors.InvalidArgumentError, match=r"'tested' \(GatherV2\): index -4 is not in \[0, 3\)"):
        evaluated(Row("GatherV2", floats(3), [1, -4, 2], 0))


test_scatter = table(
    *(
        Row("ScatterNd", positions(7, 1, limit=3), values(7, 2, dtype=dtype), [3, 2])
        for dtype in (F32, I64, BOOL, C64, STRING)
    ),
    Row("ScatterNd", [[[0], [5]], [[1], [0]]], values(2, 2, 3, dtype=STRING), [2, 3], bad_indices_policy="IGNORE"),
    Row("ScatterNd", positions(2, 3, 2, limit=3), floats(2, 3), [3, 4]),
    Row("ScatterNd", positions(0, 1, limit=1), floats(0), [0]),
    Row("ScatterNd", [[0], [5], [-1]], floats(3), [2], bad_indices_policy="IGNORE"),
    *(rejected("ScatterNd", indices, floats(1), [2]) for indices in ([[2]], [[-1]], [[0], [1]], [[0, 0]])),
    *(
        Row(
            f"TensorScatter{kind}",
            values(3, 4, 2, dtype=dtype),
            positions(9, depth, limit=2),
            values(9, *(4, 2)[depth - 1 :], dtype=dtype),
        )
        for kind in ("Update", "Add", "Sub", "Max", "Min")
        for depth, dtype in ((1, F32), (3, I32))
    ),
    *(Row(f"TensorScatter{kind}", [np.nan, 1.0], [[0], [1]], [1.0, np.nan]) for kind in ("Max", "Min")),
    Row("TensorScatterUpdate", ["a", "b"], [[1]], ["c"]),
    rejected("TensorScatterAdd", floats(3, 2), positions(1, 0, limit=1), floats(1, 3, 2)),
    rejected("TensorScatterAdd", floats(3), [[3]], floats(1)),
    Row("ScatterNdNonAliasingAdd", floats(3), [[1], [1]], floats(2)),
    *(Row(op, floats(3, 2), [2, -3], floats(2, 2)) for op in ("InplaceUpdate", "InplaceAdd", "InplaceSub")),
    *(Row("InvertPermutation", order) for order in ([], [3, 0, 2, 1])),
    *(rejected("InvertPermutation", order) for order in ([0, 0], [0, 2], [-1, 0])),
    Row("SparseToDense", [[0, 1], [2, 0]], [3, 2], ["a", "b"], "-"),
    Row("SparseToDense", [1, 3], [4], 1.0, 0.5),
    Row("SparseToDense", 1, [3], 1, 0),
    Row("SparseToDense", positions(0, 2, limit=1), [2, 2], floats(0), 1.0),
    Row("SparseToDense", [3, 1, 1], [4], [1, 2, 3], 0, validate_indices=False),
    *(rejected("SparseToDense", indices, [4], 1, 0) for indices in ([3, 1], [1, 1], [4], [[0, 0]])),
)
