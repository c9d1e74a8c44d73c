import numpy as np
from support.differential import Row, floats, integers, rejected, table, tensorflow
from support.graph_comparison import Graph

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


SPOILED = np.where(floats(2, 5, 4, 3, seed=1) > 1.8, np.float32(np.nan), floats(2, 5, 4, 3))

test_audio = table(
    Row("AudioSummaryV2", "tag", floats(4, 9), 8000.4),
    Row("AudioSummaryV2", "tag", floats(2, 9, 2), 100.0, max_outputs=1),
    rejected("AudioSummaryV2", "tag", floats(2, 9), 0.0),
)


def test_images():
    def build(*batches):
        return [tensorflow().raw_ops.ImageSummary(tag="tag", tensor=x, max_images=n + 1) for n, x in enumerate(batches)]

    graph = Graph(build, abs(floats(4, 2, 3, 1)), SPOILED, integers(1, 2, 2, 4, dtype=np.uint8))
    assert [x.item() for x in graph.found(engine="auto")] == [x.item() for x in graph.expected()]
    graph = Graph(build, floats(1, 2, 2, 2))
    graph.assert_refused("cannot show images", engine="auto")


def test_a_tensor_summary_is_named_after_its_node():
    graph = Graph(lambda x: tensorflow().raw_ops.TensorSummary(tensor=x, name="shown"), floats(2, 3))
    assert graph.found(engine="auto")[0].item() == graph.expected()[0].item()
