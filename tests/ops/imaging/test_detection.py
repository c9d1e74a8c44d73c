import numpy as np
from support.differential import Row, _node_and_inputs, assert_same, floats, lower, reference, rejected, table
from support.export_testing import run_exported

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


def spoiled(x, *values):
    """Puts each of the values in a twentieth of the places."""
    x, generator = x.copy(), np.random.default_rng(0)
    for value in values:
        x[generator.random(x.shape) < 0.05] = value
    return x


ODD = np.nan, np.inf, -np.inf, 0.0, -0.0
ODD_BOXES, ODD_SCORES = spoiled(BOXES, *ODD), spoiled((SCORES - 0.3).round(1), *ODD)
test_ties_and_special_values = table(
    *(
        Row("NonMaxSuppressionV5", boxes, ODD_SCORES, 200, 0.3, least, sigma)
        for boxes in (BOXES, ODD_BOXES)
        for least in (-np.inf, 0.1)
        for sigma in (0.0, 0.5)
    ),
    Row("NonMaxSuppressionV5", *(np.asarray(x, F16) for x in (BOXES, SCORES)), 99, *map(F16.type, (0.4, 0.1, 0.5))),
    Row("NonMaxSuppressionV2", ODD_BOXES, ODD_SCORES, 300, 0.5),
    Row("NonMaxSuppressionV3", BOXES, SCORES, 0, 0.5, 0.0),
    Row("NonMaxSuppressionV3", BOXES, SCORES, 9, 0.5, np.nan),
    Row("NonMaxSuppressionV4", BOXES[:3], SCORES[:3], 9, 0.5, 0.0, pad_to_max_output_size=True),
    Row("NonMaxSuppressionV3", floats(1100, 4), floats(1100).round(1), 80, 0.2, 0.0),
    *(
        Row("NonMaxSuppressionWithOverlaps", spoiled(floats(70, 70), *ODD), floats(70), 30, most, -3.0)
        for most in (1.9, -0.5)
    ),
    Row("CombinedNonMaxSuppression", spoiled(floats(2, 90, 1, 4), *ODD), floats(2, 90, 3), 20, 50, 0.3, 0.0),
    # Most classes fill up long before the image does.
    Row(
        "CombinedNonMaxSuppression",
        floats(2, 90, 1, 4),
        floats(2, 90, 5) + np.float32([0, 3, 3, 6, 9]),
        2,
        25,
        0.3,
        0.0,
    ),
    Row("CombinedNonMaxSuppression", floats(2, 0, 1, 4), floats(2, 0, 3), 2, 5, 0.3, 0.0),
    rejected("NonMaxSuppressionV2", BOXES, SCORES, -1, 0.5),
    rejected("NonMaxSuppressionV2", BOXES, SCORES, 3, np.nan),
    rejected("NonMaxSuppressionV5", BOXES, SCORES, 3, 0.5, 0.0, -1.0),
    *(
        rejected("CombinedNonMaxSuppression", floats(2, 9, 1, 4), floats(2, 9, 3), *sizes, 0.3, 0.5)
        for sizes in ((0, 5), (5, 0))
    ),
)


def test_padded_detections_export():
    row = Row("CombinedNonMaxSuppression", floats(2, 90, 1, 4), floats(2, 90, 3), 4, 9, 0.3, 0.5)
    for found, expected in zip(run_exported(*lower(*_node_and_inputs(row))), reference(row), strict=True):
        assert_same(found, expected)
