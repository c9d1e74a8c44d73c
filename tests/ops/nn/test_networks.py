"""Convolution, pooling and normalisation."""

import numpy as np
import pytest
from support.differential import Row, assert_same, evaluated, floats, integers, reference, rejected, table, values

from tensorkiln.dtypes import BF16, F16, F32, F64, I8, I32

FAMILIES = {
    "Conv2D": ("Conv2DBackpropInput", "Conv2DBackpropFilter"),
    "Conv3D": ("Conv3DBackpropInputV2", "Conv3DBackpropFilterV2"),
    "DepthwiseConv2dNative": ("DepthwiseConv2dNativeBackpropInput", "DepthwiseConv2dNativeBackpropFilter"),
}
EXPLICIT = {"padding": "EXPLICIT", "explicit_paddings": [0, 0, 1, 0, 2, 1, 0, 0]}
SAME, VALID = {"padding": "SAME"}, {"padding": "VALID"}
UNIT = {"strides": [1, 1, 1, 1], **VALID}


def gradient_for(row):
    (result, *_) = evaluated(row)
    return floats(*result.shape, dtype=result.dtype, seed=2)


def convolutions(op, image, kernel, strides, **attrs):
    """The rows of a convolution and of its two gradients."""
    x, weights, attrs = floats(*image), floats(*kernel), {"strides": [1, *strides, 1], "tolerance": 1e-4, **attrs}
    forward = Row(op, x, weights, **attrs)
    dy = gradient_for(forward)
    return (
        forward,
        Row(FAMILIES[op][0], list(image), weights, dy, **attrs),
        Row(FAMILIES[op][1], x, list(kernel), dy, **attrs),
    )


test_convolution = table(
    *(
        row
        for padding in (SAME, VALID, EXPLICIT)
        for op, strides in (("Conv2D", (1, 1)), ("Conv2D", (2, 3)), ("DepthwiseConv2dNative", (2, 2)))
        for row in convolutions(op, (2, 7, 8, 3), (3, 2, 3, 2), strides, **padding)
    ),
    *convolutions("Conv2D", (1, 5, 5, 2), (1, 1, 2, 3), (3, 3), **SAME),
    *convolutions("Conv2D", (1, 2, 2, 1), (5, 5, 1, 1), (1, 1), **SAME),
    *convolutions("Conv2D", (0, 4, 4, 2), (2, 2, 2, 3), (1, 1), **VALID),
    *convolutions("Conv2D", (1, 2, 4, 2), (3, 2, 2, 3), (1, 1), **VALID)[:2],
    *(
        row
        for padding in (SAME, VALID)
        for image, kernel, strides in (
            ((2, 4, 5, 6, 2), (2, 3, 2, 2, 3), (1, 2, 3)),
            ((1, 6, 14, 9, 2), (1, 2, 2, 2, 3), (3, 7, 4)),  # The windows leave 2 and 5 over, and overshoot by 1.
        )
        for row in convolutions("Conv3D", image, kernel, strides, **padding)
    ),
    *(
        Row("Conv2D", floats(1, 9, 9, 2), floats(3, 2, 2, 3), strides=[1, 2, 1, 1], dilations=[1, 2, 3, 1], **padding)
        for padding in (SAME, VALID)
    ),
    Row("Conv2D", floats(2, 4, 4, 6), floats(2, 2, 2, 9), **UNIT),
    *(
        Row("Conv2D", values(1, 4, 4, 2, dtype=dtype), values(2, 2, 2, 3, dtype=dtype), **UNIT)
        for dtype in (BF16, F64, I32)
    ),
    Row("Conv2DBackpropInput", [4, 4], floats(2, 2, 2, 3), floats(2, 3, 3, 3), **UNIT),
    Row("Conv", floats(2, 3, 4, 4, 2), floats(2, 2, 2, 3), batch_dims=2, **UNIT),
    Row("Conv", floats(1, 3, 4, 4, 2), floats(2, 2, 2, 2, 3), strides=[1, 1, 2, 1, 1], **SAME),
    Row("Conv", floats(1, 3, 6, 5, 2), floats(1, 1, 1, 2, 3), strides=[1, 3, 3, 5, 1], **SAME),
    rejected("Conv2D", floats(1, 4, 4, 3), floats(2, 2, 2, 3), **UNIT),
    rejected("Conv2D", floats(1, 2, 2, 1), floats(4, 4, 1, 1), **UNIT),
    rejected("Conv2D", floats(4, 4, 1), floats(2, 2, 1, 1), **UNIT),
    rejected("Conv2D", floats(2, 4, 4, 1), floats(2, 2, 1, 1), strides=[2, 1, 1, 1], **VALID),
    rejected("Conv2D", floats(2, 4, 4, 1), floats(2, 2, 1, 1), strides=[1, 0, 1, 1], **VALID),
    rejected("DepthwiseConv2dNative", floats(1, 4, 4, 4), floats(2, 2, 2, 1), **UNIT),
    rejected("Conv2DBackpropInput", [1, 4, 4, 1], floats(2, 2, 1, 1), floats(1, 2, 2, 1), **UNIT),
)


@pytest.mark.parametrize(
    ("op", "kernel", "attrs"),
    [
        ("Conv2D", (3, 2, 2, 6), SAME),
        ("Conv2D", (3, 2, 4, 3), {**EXPLICIT, "dilations": [1, 2, 3, 1]}),
        ("DepthwiseConv2dNative", (3, 2, 4, 2), {**SAME, "dilations": [1, 3, 2, 1]}),
    ],
)
def test_gradients_that_tensorflow_lacks_are_adjoints_of_the_convolution(op, kernel, attrs):
    rows = convolutions(op, (2, 8, 9, 4), kernel, (2, 3), **attrs)
    (y,), (dx,), (dw,) = map(evaluated, rows)
    (x, weights), dy = rows[0].inputs, rows[1].inputs[2]
    np.testing.assert_allclose([np.vdot(x, dx), np.vdot(weights, dw)], np.vdot(y, dy), rtol=1e-4)


def pools(op, image, ksize, strides, x=None, **attrs):
    """The rows of a pooling op and of its gradients."""
    x, attrs = floats(*image) if x is None else x, {"ksize": [1, *ksize, 1], "strides": [1, *strides, 1], **attrs}
    forward = Row(op, x, **attrs)
    yield forward
    if op.startswith("Avg"):
        yield Row(f"{op}Grad", list(image), gradient_for(forward), **attrs)
        return
    (y,) = evaluated(forward)
    yield Row(f"{op}Grad", x, y, gradient_for(forward), **attrs)
    if "explicit_paddings" not in attrs:
        yield Row(f"{op}GradGrad", x, y, floats(*image, seed=3), **attrs)


HALVING = {"ksize": [1, 2, 2, 1], "strides": [1, 2, 2, 1], **SAME}
AWKWARD = np.array([[np.nan, 1, 2, np.nan, -np.inf, -np.inf, np.nan, np.nan]] * 2, F32).reshape(1, 2, 8, 1)

test_pooling = table(
    *(
        row
        for kind in ("Max", "Avg")
        for padding in (SAME, VALID)
        for op, image, ksize, strides in (
            ("Pool", (2, 7, 6, 3), (3, 2), (2, 1)),
            ("Pool", (1, 5, 7, 2), (2, 2), (2, 2)),
            ("Pool", (1, 7, 8, 1), (1, 2), (3, 3)),
            ("Pool", (0, 4, 4, 1), (2, 2), (2, 2)),
            ("Pool3D", (2, 4, 5, 3, 2), (2, 3, 2), (1, 2, 2)),
            ("Pool", (1, 6, 14, 2), (1, 2), (3, 7)),
            ("Pool3D", (1, 6, 14, 9, 2), (1, 2, 2), (3, 7, 4)),
        )
        for row in pools(kind + op, image, ksize, strides, **padding)
    ),
    *pools("MaxPool", (1, 5, 5, 2), (3, 3), (2, 2), **EXPLICIT),
    *(
        row
        for strides in ((1, 1), (2, 2))
        for row in pools("MaxPool", (1, 4, 4, 2), (2, 2), strides, np.ones((1, 4, 4, 2), F32), **SAME)
    ),
    *pools("MaxPool3D", (1, 3, 3, 3, 1), (2, 2, 2), (1, 1, 1), np.ones((1, 3, 3, 3, 1), F32), **SAME),
    *(Row("MaxPool", values(1, 3, 3, 2, dtype=dtype), **HALVING) for dtype in (F16, I8)),
    *(Row("AvgPool", values(1, 3, 3, 2, dtype=dtype), **HALVING) for dtype in (F16, BF16)),
    *(Row(op, AWKWARD, **HALVING) for op in ("MaxPool", "AvgPool", "MaxPoolWithArgmax")),
    Row("MaxPoolGradGrad", floats(1, 2, 2, 1), floats(1, 1, 1, 1), floats(1, 2, 2, 1), **HALVING),
    rejected("MaxPool", floats(1, 3, 3, 1), **{**HALVING, **EXPLICIT}),
    rejected("MaxPool", floats(1, 2, 2, 4), ksize=[1, 1, 1, 2], **UNIT),
    Row("MaxPool3D", AWKWARD[None, :, :, 4:], ksize=[1, 1, 2, 2, 1], strides=[1, 1, 2, 2, 1], **SAME),
    Row("MaxPool", np.repeat(AWKWARD, 32, 3), **HALVING),
    Row("MaxPool", floats(1, 2, 2, 6), ksize=[1, 1, 1, 3], strides=[1, 1, 1, 3], **VALID),
    Row("MaxPoolV2", floats(1, 5, 5, 2), [1, 2, 3, 1], [1, 2, 1, 1], **SAME),
    Row(
        "MaxPoolGradV2", floats(1, 4, 4, 1), floats(1, 2, 2, 1), floats(1, 2, 2, 1), [1, 2, 2, 1], [1, 2, 2, 1], **SAME
    ),
    *(Row("MaxPoolWithArgmax", integers(2, 5, 5, 2), include_batch_in_index=flag, **HALVING) for flag in (False, True)),
    Row(
        "MaxPoolGradWithArgmax", floats(2, 2, 2, 1), floats(2, 1, 1, 1), np.array([3, 1]).reshape(2, 1, 1, 1), **HALVING
    ),
    rejected("MaxPool", floats(2, 4, 4, 1), ksize=[2, 1, 1, 1], **UNIT),
    rejected("MaxPool", floats(1, 2, 2, 1), ksize=[1, 4, 4, 1], **UNIT),
    rejected("AvgPool", floats(1, 2, 2, 1), ksize=[1, 0, 1, 1], **UNIT),
    rejected("MaxPoolGrad", floats(1, 4, 4, 1), floats(1, 2, 2, 1), floats(1, 3, 3, 1), **HALVING),
    *(
        Row("Dilation2D", floats(2, 6, 7, 3), floats(2, 3, 3), strides=[1, 2, 1, 1], rates=[1, 1, 2, 1], **padding)
        for padding in (SAME, VALID)
    ),
)


def fractional_pools(kind, x, ratio, **attrs):
    forward = Row(
        f"Fractional{kind}Pool", x, pooling_ratio=[1.0, *ratio, 1.0], deterministic=True, seed=3, seed2=7, **attrs
    )
    y, *edges = evaluated(forward)
    original = [x, y] if kind == "Max" else [list(x.shape)]
    dy = values(*y.shape, dtype=y.dtype)
    return forward, Row(f"Fractional{kind}PoolGrad", *original, dy, *edges, overlapping=attrs["overlapping"])


test_fractional_pooling = table(
    *(
        row
        for kind in ("Max", "Avg")
        for x, ratio, pseudo_random, overlapping in (
            (floats(2, 23, 17, 2), (1.5, 2.25), False, False),
            (floats(1, 23, 17, 2), (2.25, 1.75), True, True),
            (integers(1, 12, 9, 1), (2.0, 1.5), False, True),
            (integers(1, 12, 9, 1), (3.0, 1.25), True, False),
            (floats(1, 3, 5, 1), (3.0, 1.0), False, False),
        )
        for row in fractional_pools(kind, x, ratio, pseudo_random=pseudo_random, overlapping=overlapping)
    ),
    rejected("FractionalMaxPool", floats(1, 2, 2, 1), pooling_ratio=[1.0, 3.0, 1.0, 1.0]),
)


def channels_first(items, width=1):
    return [*items[:width], *items[-width:], *items[width:-width]]


@pytest.mark.parametrize(
    "row",
    [
        *convolutions("Conv2D", (2, 7, 8, 3), (3, 2, 3, 2), (2, 3), **EXPLICIT),
        *pools("MaxPool", (1, 5, 6, 2), (3, 3), (2, 1), **EXPLICIT),
        *pools("AvgPool", (1, 5, 6, 2), (3, 2), (2, 1), **SAME),
        Row("SpaceToDepth", floats(1, 4, 6, 3), block_size=2),
        Row("DepthToSpace", floats(1, 2, 3, 8), block_size=2),
    ],
    ids=lambda row: row.op,
)
def test_channels_first_is_channels_last_transposed(row):
    """TensorFlow's CPU kernels take only channels last."""
    filter_port = 1 if row.op.startswith("Conv") else None
    inputs = [
        x if port == filter_port else channels_first(x) if isinstance(x, list) else np.moveaxis(x, 3, 1)
        for port, x in enumerate(row.inputs)
    ]
    attrs = {name: channels_first(x, len(x) // 4) if isinstance(x, list) else x for name, x in row.attrs.items()}
    (found,), (expected,) = evaluated(Row(row.op, *inputs, **attrs, data_format="NCHW")), reference(row)
    assert_same(found, expected if row.op.endswith("Filter") else np.moveaxis(expected, 3, 1), 1e-4)


def statistics(count):
    return floats(count), floats(count, seed=1), floats(count, seed=2), floats(count, low=0.5, seed=3)


test_normalization = table(
    *(
        Row("BiasAdd", values(*shape, dtype=dtype), values(3, dtype=dtype))
        for shape, dtype in (((2, 3), I32), ((2, 0, 3), F32))
    ),
    *(Row("BiasAdd", floats(*shape), floats(3), data_format="NCHW") for shape in ((2, 3), (2, 3, 4), (1, 3, 2, 2, 2))),
    Row("BiasAddV1", floats(2, 3), floats(3)),
    rejected("BiasAdd", floats(2, 3), floats(1)),
    rejected("BiasAdd", floats(3), floats(3)),
    *(
        Row("BiasAddGrad", floats(*shape), data_format=layout)
        for shape in ((2, 3, 4), (0, 3))
        for layout in ("NHWC", "NCHW")
    ),
    *(
        Row(
            op,
            floats(*shape, dtype=dtype),
            *statistics(3),
            data_format=layout,
            compare=range(5 if attrs.get("is_training", True) and shape[0] else 3),
            **attrs,
        )
        for op, shape, dtype, layout in (
            ("FusedBatchNorm", (2, 4, 5, 3), F32, "NHWC"),
            ("FusedBatchNormV2", (2, 3, 4, 5), F16, "NCHW"),
            ("FusedBatchNormV3", (2, 2, 2, 2, 3), F32, "NDHWC"),
            ("FusedBatchNormV3", (1, 1, 1, 3), BF16, "NHWC"),
            ("FusedBatchNormV3", (0, 2, 2, 3), F32, "NHWC"),
        )
        for attrs in ({"is_training": False}, {}, {"exponential_avg_factor": 0.25, "epsilon": 0.1})
    ),
    Row("FusedBatchNormV3", floats(2, 2, 2, 3), *statistics(3)[:2], floats(0), floats(0)),
    Row("FusedBatchNormV3", floats(2, 2, 2, 3), *statistics(3), is_training=False, compare=[0, 5]),
    rejected("FusedBatchNormV3", floats(2, 2, 2, 3), *statistics(2)),
    rejected("FusedBatchNormV3", floats(2, 3), *statistics(3)),
    *(
        Row(
            op,
            floats(*shape),
            floats(*shape, seed=1),
            *statistics(3)[1:],
            *extra,
            data_format=layout,
            is_training=training,
        )
        for op, shape, layout, extra in (
            ("FusedBatchNormGrad", (2, 4, 5, 3), "NHWC", []),
            ("FusedBatchNormGradV2", (0, 4, 5, 3), "NHWC", []),
            ("FusedBatchNormGradV3", (2, 2, 2, 2, 3), "NDHWC", [0.0]),
        )
        for training in (False, True)
    ),
    *(
        Row("LRN", floats(2, 2, 2, 9), depth_radius=radius, alpha=0.3, beta=beta)
        for radius, beta in ((0, 1.0), (2, 0.75), (20, 0.5))
    ),
    Row("LRN", floats(1, 2, 2, 4, dtype=F16)),
    Row("LRNGrad", *(floats(2, 2, 2, 7, seed=seed) for seed in range(3)), depth_radius=2, bias=2.0, beta=0.75),
    rejected("LRN", floats(2, 3)),
)


def other_versions():
    x, gradient = floats(2, 4, 4, 3), floats(2, 4, 4, 3, seed=1)
    mean, variance, offset, scale = (floats(3, low=0.5, seed=seed) for seed in range(4))
    (largest,) = evaluated(Row("MaxPool", x, **HALVING))
    yield Row("MaxPoolGradGradV2", x, largest, gradient, HALVING["ksize"], HALVING["strides"], **SAME)
    yield Row("FusedBatchNormGradV2", gradient, x, scale, mean, variance, compare=[0, 1, 2], is_training=False)
    fused = Row("FusedBatchNorm", x, scale, offset, mean, variance, epsilon=0.01, is_training=False)
    attrs = {"variance_epsilon": 0.01, "scale_after_normalization": True}
    yield Row("BatchNormWithGlobalNormalization", x, mean, variance, offset, scale, **attrs, like=fused)


test_other_versions = table(*other_versions())
