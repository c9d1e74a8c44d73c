import numpy as np
import pytest
from support.differential import Row, extremes, floats, integers, ordered, rejected, table, tensorflow
from support.graph_comparison import Graph, in_xla
from support.native import native

from tensorkiln.dtypes import F32, I16, I32, I64, REALS, U8

tf = tensorflow()

test_selection = table(
    *(Row("TopKV2", integers(3, 20, dtype=dtype), 6) for dtype in ordered(REALS)),
    *(Row("TopKV2", integers(2, 9), np.int64(k), index_type=I16) for k in (0, 1, 9)),
    Row("TopKV2", floats(0, 4), 2, index_type=I64),
    Row("TopKV2", [1.0, -np.inf, np.inf, 0.0], 3),
    rejected("TopKV2", floats(3), 4),
    rejected("TopKV2", floats(3), -1),
    rejected("TopKV2", floats(3), [1]),
    rejected("TopKV2", 1.0, 0),
    *(Row("NthElement", integers(2, 3, 9, dtype=t), 2, reverse=r) for t in (F32, I64, U8) for r in (False, True)),
    Row("NthElement", extremes(I32), 0),
    rejected("NthElement", floats(3), 3),
    rejected("NthElement", floats(3), -1),
)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ([9, 4], {"k": 3, "reduction_dimension": 0, "is_max_k": False}),
        ([2, 100], {"k": 3, "aggregate_to_topk": False}),
        ([2, 700], {"k": 1, "aggregate_to_topk": False}),
        ([1, 2100], {"k": 20, "aggregate_to_topk": False}),
        ([4500], {"k": 5, "aggregate_to_topk": False, "reduction_input_size_override": 9000}),
    ],
)
@native("ApproxTopK")
def test_approx_top_k(shape, options):
    x = np.random.default_rng(0).permutation(np.prod(shape)).reshape(shape).astype(F32)
    Graph(in_xla(lambda x: tf.raw_ops.ApproxTopK(input=x, **options)), x).assert_matches()


test_retired_version = table(Row("TopK", floats(3, 9), k=4, like=Row("TopKV2", floats(3, 9), 4)))
