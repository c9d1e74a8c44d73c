import time

import numpy as np
from support.differential import Row, extremes, floats, integers, rejected, table, tensorflow
from support.graph_comparison import Graph

from tensorkiln.dtypes import F16, F32, F64

test_debugger_ops = table(
    *(Row(name, floats(3), tensor_name="x:0") for name in ("Copy", "CopyHost", "DebugIdentity", "DebugIdentityV3")),
    Row("DebugIdentityV2", floats(3)),
    Row("DebugNanCount", extremes(F32), tensor_name="x:0"),
    *(
        Row("DebugNumericSummaryV2", x, tensor_debug_mode=mode, tensor_id=7, output_dtype=F64)
        for mode in (2, 3, 4, 5, 8)
        for x in (extremes(F16), integers(2, 1, 1, 3, 1, 1, 2), np.array(True))
    ),
    rejected("DebugNumericSummaryV2", floats(2), tensor_debug_mode=2, tensor_id=2**25),
    rejected("DebugNumericSummaryV2", floats(2), tensor_debug_mode=1),
)


def test_a_timestamp_is_read_in_each_call():
    start = time.time()
    first, second = Graph(tensorflow().timestamp).found(steps=2, engine="auto")
    assert start <= first < second <= time.time()
