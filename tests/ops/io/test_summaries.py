import numpy as np
from support.differential import Row, floats, integers, rejected, table

from tensorkiln.ops.io.summaries import histogram_summary, scalar_summary

LOSS = scalar_summary(np.array(b"loss", object), np.array(0.5))
WEIGHTS = histogram_summary(np.array(b"weights", object), floats(9))

test_summaries = table(
    Row("ScalarSummary", ["a", "b"], [0, 7]),
    rejected("ScalarSummary", ["a", "b"], 1.0),
    *(Row("HistogramSummary", "h", x) for x in (floats(50, 2), integers(30), floats(0))),
    rejected("HistogramSummary", "h", [np.nan]),
    *(Row("TensorSummaryV2", "t", x, metadata) for x, metadata in ((floats(2), b""), ("text", b"\n\x03\n\x01p"))),
    Row("MergeSummary", [LOSS, WEIGHTS]),
    rejected("MergeSummary", [LOSS, LOSS]),
)
