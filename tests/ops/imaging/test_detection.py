from support.differential import Row, floats, rejected, table

from tensorkiln.dtypes import F16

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
