import numpy as np
from support.differential import Row, floats, integers, ordered, rejected, table, values

from tensorkiln import dtypes
from tensorkiln.dtypes import BF16, BOOL, C64, F16, F32, F64, I8, I32, I64, STRING, U8

ODD = [0.0, np.nan, -0.0, 1.0, np.nan, 1.0]

test_selection = table(
    *(Row("Where", values(3, 4, 2, dtype=dtype)) for dtype in (BOOL, F32, BF16, I8, C64)),
    *(Row("Where", x) for x in (floats(2, 0), ODD)),
    rejected("Where", True),
    *(Row("UniqueWithCounts", values(30, dtype=dtype)) for dtype in (BOOL, F16, BF16, I64, STRING)),
    *(Row("Unique", x, out_idx=I64) for x in (ODD, floats(0))),
    rejected("Unique", floats(2, 2)),
    *(Row("UniqueWithCountsV2", integers(2, 9, 1, low=0, high=2), [axis]) for axis in (0, 1, -1)),
    Row("UniqueV2", [3, 1, 3], []),
    rejected("UniqueV2", floats(2, 2), [2]),
    *(Row("ListDiff", values(20, dtype=dtype), values(9, dtype=dtype)) for dtype in (I32, STRING)),
    Row("ListDiff", ODD, [np.nan, 0.0], out_idx=I64),
    rejected("ListDiff", floats(2, 2), floats(2)),
    Row("DynamicPartition", values(2, 3, 2, dtype=STRING), [[0, 3, 0], [1, 0, 3]], num_partitions=4),
    Row("DynamicPartition", floats(3), 1, num_partitions=2),
    Row("DynamicPartition", floats(0, 2), [], num_partitions=2),
    rejected("DynamicPartition", floats(2), [0, 2], num_partitions=2),
    rejected("DynamicPartition", floats(2), [0], num_partitions=2),
)

SEGMENTS = ["SegmentSum", "SegmentMean", "SegmentProd", "SegmentMax", "SegmentMin"]
IDS = [1, 1, 1, 3, 4, 4]
ROWS = [3, 0, 3, 1, 2, 0]
KINDS = ["Sum", "Mean", "SqrtN"]
test_segments = table(
    *(Row(op, values(6, 2, dtype=dtype), IDS) for op in SEGMENTS for dtype in (F32, F16, BF16, I32, U8)),
    *(Row(op, x, ids) for op in SEGMENTS for x, ids in ((floats(0, 2), []), (floats(6, 0), IDS), (ODD, IDS))),
    Row("SegmentMean", values(6, dtype=C64), IDS),
    *(rejected("SegmentSum", floats(3), ids) for ids in ([0, 2, 1], [-1, 0, 0], [0, 0])),
    *(Row(f"SparseSegment{kind}", floats(4, 3, dtype=t), ROWS, IDS) for kind in KINDS for t in ordered(dtypes.FLOATS)),
    *(Row(f"SparseSegment{kind}WithNumSegments", floats(4), ROWS, IDS, 7) for kind in KINDS),
    *(Row(f"SparseSegment{kind}Grad{v}", floats(5, 2), ROWS, IDS, 6) for kind in KINDS for v in ("", "V2")),
    Row("SparseSegmentSumWithNumSegments", floats(4, 2), [], [], 2),
    Row("SparseSegmentMean", floats(4, 2), [], []),
    rejected("SparseSegmentSum", floats(3), ROWS, IDS),
    rejected("SparseSegmentSumWithNumSegments", floats(4), ROWS, IDS, 4),
)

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

BOXES, SCORES = floats(300, 4, low=0, high=1.2), floats(300, low=0, high=1)
test_suppression = table(
    Row("NonMaxSuppression", BOXES, SCORES, 20),
    *(Row("NonMaxSuppressionV2", BOXES, SCORES.round(1), 300, iou) for iou in (0.0, 0.3, 1.0)),
    Row("NonMaxSuppressionV2", BOXES.round(), SCORES, 300, 0.5),
    Row("NonMaxSuppressionV3", BOXES.astype(F16), SCORES.astype(F16), 50, 0.5, 0.4),
    Row("NonMaxSuppressionV3", BOXES[:0], SCORES[:0], 5, 0.5, 0.0),
    *(Row("NonMaxSuppressionV4", BOXES, SCORES, 40, 0.2, 0.9, pad_to_max_output_size=pad) for pad in (True, False)),
    *(Row("NonMaxSuppressionV5", BOXES, SCORES, 90, 0.4, 0.3, s, pad_to_max_output_size=True) for s in (0.0, 0.5)),
    Row("NonMaxSuppressionWithOverlaps", floats(20, 20), floats(20), 9, 1.0, -1.0),
    rejected("NonMaxSuppressionV2", BOXES, SCORES, 3, 1.5),
    rejected("NonMaxSuppressionV2", BOXES, SCORES[1:], 3, 0.5),
    *(
        Row("CombinedNonMaxSuppression", floats(2, 90, q, 4), floats(2, 90, 3), most, 25, 0.3, 0.5, **attrs)
        for q in (1, 3)
        for most, attrs in ((4, {}), (4, {"pad_per_class": True}), (30, {"clip_boxes": False}))
    ),
    rejected("CombinedNonMaxSuppression", floats(2, 9, 2, 4), floats(2, 9, 3), 4, 5, 0.3, 0.5),
)

test_ctc = table(
    *(
        Row("CTCGreedyDecoder", floats(9, 3, 4), [9, 0, 5], merge_repeated=merge, blank_index=blank)
        for merge in (True, False)
        for blank in (-1, 0, -2)
    ),
    rejected("CTCGreedyDecoder", floats(2, 1, 4), [3]),
    *(
        Row(
            "CTCBeamSearchDecoder",
            floats(9, 3, 4, dtype=t),
            [9, 2, 5],
            beam_width=width,
            top_paths=2,
            merge_repeated=m,
            tolerance=1e-6,
        )
        for t, width, m in ((F32, 2, True), (F32, 5, False), (F64, 100, False))
    ),
    *(
        Row("CTCBeamSearchDecoder", floats(20, 30, n), [20] * 30, beam_width=width, top_paths=width)
        for n, width in ((3, 1), (3, 3), (4, 4), (6, 2), (6, 8))
    ),
    rejected("CTCBeamSearchDecoder", floats(2, 1, 4), [2], beam_width=1, top_paths=2),
)

LABELS = np.array([[0, 0], [0, 1], [0, 2], [1, 0], [2, 0], [2, 1]]), [1, 1, 2, 1, 0, 2]

test_ctc_loss = table(
    *(
        Row("CTCLoss", floats(6, 3, 4), *LABELS, [6, 2, 4], ctc_merge_repeated=merge, preprocess_collapse_repeated=pre)
        for merge in (True, False)
        for pre in (True, False)
    ),
    Row("CTCLoss", floats(6, 3, 4, dtype=F64), *LABELS, [3, 1, 2]),
    Row("CTCLoss", floats(6, 3, 4), *LABELS, [2, 0, 4], ignore_longer_outputs_than_inputs=True),
    rejected("CTCLoss", floats(6, 3, 4), *LABELS, [2, 0, 4]),
    rejected("CTCLoss", floats(6, 3, 4), *LABELS, [7, 0, 4]),
    Row("CTCLoss", floats(6, 3, 3), *LABELS, [6, 2, 4]),
    rejected("CTCLoss", floats(6, 3, 3), LABELS[0], [2, 1, 1, 1, 1, 1], [6, 2, 4]),
    rejected("CTCLoss", floats(6, 4, 3), *LABELS, [6, 2, 4, 4]),
    rejected("CTCLoss", floats(6, 2, 2), *LABELS, [6, 2, 4]),
)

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

OUTLINES = np.sort(floats(2, 12, 2, 2, low=-0.3, high=1.3), axis=2).reshape(2, 12, 4)

test_drawing = table(
    *(Row("DrawBoundingBoxes", floats(2, 19, 14, channels), OUTLINES) for channels in (1, 3, 4)),
    *(Row("DrawBoundingBoxesV2", floats(2, 19, 14, channels), OUTLINES, floats(3, 4)) for channels in (1, 3)),
    rejected("DrawBoundingBoxes", floats(2, 9, 9, 2), OUTLINES),
)

test_isotonic_regression = table(
    Row("IsotonicRegression", floats(2, 3, 9)),
    Row("IsotonicRegression", [[3, 3, 1, 2, 2, 0]], output_dtype=F64),
)

TRUE_CLASSES = np.array([[1, 2], [0, 4], [3, 3]])

test_candidates = table(
    Row("AllCandidateSampler", TRUE_CLASSES, num_true=2, num_sampled=5, unique=True),
    Row("ComputeAccidentalHits", TRUE_CLASSES, np.array([3, 1, 7, 1]), num_true=2),
    rejected("ComputeAccidentalHits", TRUE_CLASSES, np.array([3]), num_true=1),
)
