import numpy as np
import pytest
from support.differential import Row, assert_same, evaluated, floats, reference, rejected, table

from tensorkiln.dtypes import F32

CONV = {"strides": [1, 2, 1, 1], "padding": "SAME", "num_host_args": 0}
IMAGE, FILTER, BIAS = floats(2, 5, 6, 3), floats(3, 2, 3, 4), floats(4)
STATISTICS = [floats(4, low=0.5, seed=seed) for seed in range(4)]

test_fused_products = table(
    *(
        Row("_FusedMatMul", floats(5, 3), floats(4, 3), [BIAS], transpose_b=True, fused_ops=["BiasAdd", *last])
        for last in ([], ["Relu"], ["Relu6"], ["Elu"], ["LeakyRelu"])
    ),
    rejected("_FusedMatMul", floats(5, 3), floats(3, 4), [BIAS, BIAS], fused_ops=["BiasAdd"]),
    Row("_FusedConv2D", IMAGE, FILTER, [BIAS], TArgs=[F32], fused_ops=["BiasAdd", "Relu"], **CONV),
    Row("_FusedConv2D", IMAGE, FILTER, STATISTICS, TArgs=[F32] * 4, fused_ops=["FusedBatchNorm", "Elu"], **CONV),
)


@pytest.mark.parametrize(
    ("fusion", "expected"), [("GeluExact", [-0.158655, 1.954500]), ("GeluApproximate", [-0.158808, 1.954598])]
)
def test_gelu(fusion, expected):
    (found,) = evaluated(Row("_FusedMatMul", [[1.0]], [[-2.0, 1.0]], [[1.0, 1.0]], fused_ops=["BiasAdd", fusion]))
    assert found[0] == pytest.approx(expected, abs=1e-6)


def test_depthwise_is_the_sum_of_its_parts():
    kernel, bias, window = floats(2, 2, 3, 2), floats(6), {"strides": [1] * 4, "padding": "VALID"}
    (found,) = evaluated(Row("_FusedDepthwiseConv2dNative", IMAGE, kernel, [bias], fused_ops=["BiasAdd"], **window))
    assert_same(found, reference(Row("DepthwiseConv2dNative", IMAGE, kernel, **window))[0] + bias)


DEPTHWISE = {"strides": [1] * 4, "padding": "VALID"}
test_depthwise = table(
    Row(
        "_FusedDepthwiseConv2dNative",
        IMAGE,
        floats(2, 2, 3, 2),
        [np.zeros(6, F32)],
        fused_ops=["BiasAdd"],
        **DEPTHWISE,
        like=Row("DepthwiseConv2dNative", IMAGE, floats(2, 2, 3, 2), **DEPTHWISE),
    )
)
