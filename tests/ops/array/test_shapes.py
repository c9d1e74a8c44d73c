import numpy as np
from support.differential import Row, floats, integers, rejected, table, values

from tensorkiln.dtypes import BOOL, C64, F16, F32, F64, I64, STRING, U8

test_shapes = table(
    *(
        Row(op, floats(*shape))
        for op in ("Shape", "Size", "Rank", "ZerosLike", "OnesLike")
        for shape in ((), (2, 0, 3))
    ),
    Row("Shape", ["a"], out_type=I64),
    Row("ShapeN", [floats(2), floats(3, 4)]),
    Row("ZerosLike", ["a", "b"]),
    *(Row("EnsureShape", floats(2, 3), shape=shape) for shape in (None, (2, -1))),
    *(rejected("EnsureShape", floats(2, 3), shape=shape) for shape in ((2,), (-1, 4))),
    *(Row("Reshape", floats(2, 6), shape) for shape in ([12], [-1, 3], [2, -1, 1], -1)),
    Row("Reshape", floats(1, 1), []),
    *(Row("Reshape", floats(0, 6), shape) for shape in ([-1, 2], [0, -1], [0, 3, -1], [5, 0], [0, 4, -1])),
    *(rejected("Reshape", floats(2, 6), shape) for shape in ([5], [-1, 5], [-1, -1], [-2, -6], [0, -1], [[12]])),
    *(Row("ExpandDims", floats(2, 3), axis) for axis in (0, 2, -1, -3, [1])),
    *(rejected("ExpandDims", floats(2, 3), axis) for axis in (3, -4, [0, 1])),
    *(Row("Squeeze", floats(1, 2, 1), squeeze_dims=axes) for axes in ([], [-1], [0, 0])),
    *(rejected("Squeeze", floats(1, 2, 1), squeeze_dims=axes) for axes in ([1], [3])),
    *(Row(op, floats(2, 3, 4, dtype=C64), [2, 0, 1]) for op in ("Transpose", "ConjugateTranspose")),
    Row("Transpose", floats(2, 3), [-1, 0]),
    Row("Transpose", 1.0, []),
    *(rejected("Transpose", floats(2, 3), order) for order in ([0, 0], [0], [0, 2])),
    *(Row("BroadcastTo", values(3, 1, dtype=STRING), shape) for shape in ([3, 1], [2, 3, 4], [3, 0])),
    Row("BroadcastTo", floats(3, 1), [2, 3, 4]),
    *(rejected("BroadcastTo", floats(3, 1), shape) for shape in ([3], [2, 1], [3, -1])),
    *(
        Row(op, first, second)
        for op in ("BroadcastArgs", "BroadcastGradientArgs")
        for first, second in (
            ([2, 1, 3], [4, 1]),
            ([1, 2], [1, 2]),
            ([], [1, 5]),
            ([1, 3], [3]),
            ([0, 1], [1, 1]),
            ([1], []),
        )
    ),
    rejected("BroadcastArgs", [2], [3]),
)

test_generators = table(
    *(Row("Fill", shape, value) for shape in ([], [2, 3], [0], 4) for value in (1.5, "a")),
    rejected("Fill", [-1], 1.0),
    rejected("Fill", [2], [1.0, 2.0]),
    Row("Empty", [2, 3], dtype=I64, init=True),
    *(
        Row("Range", *bounds)
        for bounds in ((0, 5, 1), (3, 18, 4), (5, -5, -3), (2, 2, 1), (-(2**31), 2**31 - 1, 2**30))
    ),
    *(
        Row("Range", *bounds, Tidx=dtype)
        for bounds in ((0, 1, 0.1), (1, -2.5, -0.7), (0, 0.3, 0.1))
        for dtype in (F16, F32, F64)
    ),
    *(rejected("Range", *bounds) for bounds in ((0, 5, 0), (5, 0, 1), (0, 5, -1), (0.0, np.inf, 1.0))),
    *(Row("LinSpace", -1.0, 0.7, count) for count in (1, 2, 9)),
    rejected("LinSpace", 0.0, 1.0, [3]),
    rejected("LinSpace", 0.0, 1.0, 0),
    *(Row("OneHot", [[0, 2, -1], [3, 1, 9]], 4, 5.0, -1.0, axis=axis) for axis in (-1, 0, 1, 2)),
    Row("OneHot", np.array([255, 1], U8), 300, "on", "off"),
    Row("OneHot", 1, 0, True, False),
    rejected("OneHot", [0], -1, 1, 0),
    rejected("OneHot", [0], 2, 1, 0, axis=2),
    Row("DataFormatDimMap", [[-4, -1], [1, 2]]),
    Row("DataFormatDimMap", [0, 1, 4], src_format="NDHWC", dst_format="NCDHW"),
    *(Row("DataFormatVecPermute", integers(*shape), dst_format="WCNH") for shape in ((4,), (2,), (4, 2), (2, 2))),
    Row("DataFormatVecPermute", integers(3), src_format="NDHWC", dst_format="NCWDH"),
    rejected("DataFormatVecPermute", integers(3)),
    rejected("DataFormatDimMap", [0], dst_format="NHWX"),
)

test_joining = table(
    *(Row("ConcatV2", [values(2, size, dtype=dtype) for size in (3, 0, 1)], -1) for dtype in (F32, STRING)),
    Row("Concat", 0, [floats(1, 2), floats(3, 2)]),
    Row("ConcatV2", [floats(1), floats(2)], [0]),
    rejected("ConcatV2", [floats(2, 2), floats(3, 3)], 0),
    rejected("ConcatV2", [floats(2), floats(2)], 1),
    rejected("ConcatV2", [1.0, 2.0], 0),
    Row("ConcatOffset", -1, [[2, 3], [2, 5], [2, 1]]),
    rejected("ConcatOffset", 0, [[2, 3], [2, 5]]),
    *(Row("Split", axis, floats(6, 0, 3), num_split=3) for axis in (0, 1, -1)),
    rejected("Split", [0], floats(4), num_split=2),
    Row("Split", 1, floats(2, 6), num_split=2),
    rejected("Split", [0], floats(4), num_split=2),
    rejected("Split", 0, floats(5), num_split=2),
    *(Row("SplitV", floats(2, 6), sizes, -1, num_split=3) for sizes in ([1, 2, 3], [0, -1, 2], [6, 0, -1])),
    *(rejected("SplitV", floats(6), sizes, 0, num_split=2) for sizes in ([1, 2], [-1, -1], [7, -1], [6])),
    *(Row("Pack", [floats(2, 3), floats(2, 3, seed=1)], axis=axis) for axis in (0, 2, -2)),
    Row("Pack", ["a"]),
    rejected("Pack", [floats(2), floats(3)]),
    *(Row("Unpack", floats(3, 3), num=3, axis=axis) for axis in (0, -1)),
    rejected("Unpack", floats(3), num=2),
)


# TensorFlow rewrites this op before it runs, so it has no kernel.
ROWS = [[[1, 2]], [[3, 4]]]
test_parallel_concat = table(Row("ParallelConcat", ROWS, shape=(2, 2), like=Row("ConcatV2", ROWS, 0)))


test_padding_and_reordering = table(
    *(Row("Pad", values(2, 3, dtype=dtype), [[1, 0], [2, 3]]) for dtype in (F32, BOOL, STRING)),
    Row("Pad", floats(0, 2), [[1, 1], [0, 0]]),
    Row("Pad", 1.0, integers(0, 2)),
    Row("PadV2", integers(3), [[1, 2]], 7),
    *(rejected("Pad", floats(3), paddings) for paddings in ([[-1, 0]], [1, 1], [[1, 1], [1, 1]])),
    *(
        Row(op, floats(*shape), [[2, 1], [0, 3], [0, 0]], mode=mode)
        for op, shape in (("MirrorPad", (3, 4, 2)), ("MirrorPadGrad", (6, 7, 2)))
        for mode in ("REFLECT", "SYMMETRIC")
    ),
    Row("MirrorPad", floats(2), [[2, 2]], mode="SYMMETRIC"),
    rejected("MirrorPad", floats(2), [[2, 0]], mode="REFLECT"),
    rejected("MirrorPadGrad", floats(4), [[2, 1]], mode="SYMMETRIC"),
    *(Row("Tile", floats(2, 1, 3), counts) for counts in ([1, 1, 1], [2, 3, 1], [1, 0, 2], [3, 1, 2])),
    Row("Tile", "a", []),
    *(rejected("Tile", floats(2), counts) for counts in ([-1], [1, 1])),
    *(Row("ReverseV2", floats(2, 3, 4), axes) for axes in ([], [-1, 0], [1])),
    *(rejected("ReverseV2", floats(2, 3), axes) for axes in ([2], [0, -2])),
    Row("Reverse", floats(2, 3), [False, True]),
    *(
        Row("ReverseSequence", floats(3, 3, 3, 2), [0, 3, 2], seq_dim=seq, batch_dim=batch)
        for seq, batch in ((1, 0), (0, 2), (2, 1))
    ),
    *(rejected("ReverseSequence", floats(2, 3), lengths, seq_dim=1) for lengths in ([1, 4], [-1, 0], [1])),
    *(
        Row("Roll", floats(3, 5), shift, axis, _literals=literals)
        for shift, axis in ((2, 1), (-7, -1), ([1, 4, 2], [0, 1, 1]), ([1, 2], [1, -1]), (5, 1))
        for literals in ([], [1])
    ),
    Row("Roll", floats(0, 2), 1, 0),
    rejected("Roll", floats(3), 1, 1),
)

test_blocks = table(
    Row("SpaceToBatchND", floats(2, 5, 4, 3), [2, 3], [[1, 0], [0, 2]]),
    Row("SpaceToBatchND", floats(2, 6), [3], [[0, 0]]),
    Row("SpaceToBatch", floats(1, 4, 2, 3), [[0, 0], [1, 1]], block_size=2),
    rejected("SpaceToBatchND", floats(1, 5), [2], [[0, 0]]),
    rejected("SpaceToBatchND", floats(1, 4), [0], [[0, 0]]),
    Row("BatchToSpaceND", floats(12, 3, 2, 2), [2, 3], [[1, 0], [0, 2]]),
    Row("BatchToSpace", floats(4, 2, 2, 1), [[0, 1], [2, 2]], block_size=2),
    rejected("BatchToSpaceND", floats(3, 2), [2], [[0, 0]]),
    rejected("BatchToSpaceND", floats(2, 2), [2], [[3, 2]]),
    Row("SpaceToDepth", floats(2, 4, 6, 3), block_size=2),
    Row("DepthToSpace", floats(2, 2, 3, 18), block_size=3),
    rejected("SpaceToDepth", floats(1, 3, 4, 1), block_size=2),
    rejected("DepthToSpace", floats(1, 1, 1, 6), block_size=2),
    *(
        Row(
            "ExtractImagePatches",
            floats(2, 7, 8, 3),
            ksizes=[1, 2, 3, 1],
            strides=[1, 2, 1, 1],
            rates=[1, 1, 2, 1],
            padding=padding,
        )
        for padding in ("SAME", "VALID")
    ),
    Row("ExtractVolumePatches", floats(1, 4, 5, 3, 2), ksizes=[1, 2, 3, 2, 1], strides=[1, 1, 2, 2, 1], padding="SAME"),
    Row("ExtractVolumePatches", floats(1, 6, 7, 5, 2), ksizes=[1, 1, 2, 2, 1], strides=[1, 3, 7, 4, 1], padding="SAME"),
)
