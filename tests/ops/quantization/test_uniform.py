"""The uniformly quantised ops. Their types are not NumPy's, so they run in graphs."""

import pytest
from support.differential import floats, integers
from support.native import native_params
from support.twins import raw, tf, tf1, twins
from tensorflow.core.util.quantization.uniform_quant_ops_attr_pb2 import UniformQuantizedConvolutionDimensionNumbersAttr

from tensorkiln.dtypes import I8, I32

CHANNELS_LAST = UniformQuantizedConvolutionDimensionNumbersAttr(
    input_feature_dimension=3,
    input_spatial_dimensions=[1, 2],
    kernel_input_feature_dimension=2,
    kernel_output_feature_dimension=3,
    kernel_spatial_dimensions=[0, 1],
    output_feature_dimension=3,
    output_spatial_dimensions=[1, 2],
).SerializeToString()


def narrow(*shape):
    return tf.bitcast(integers(*shape, dtype=I8, low=-128, high=128), tf.qint8)


def wide(*shape, seed=0):
    return tf.bitcast(integers(*shape, dtype=I32, low=-9000, high=9000, seed=seed), tf.qint32)


def scheme(prefix="", axis=-1, size=None, limit=127):
    shape, seed = [size] if size else [], len(prefix)
    parts = {
        "scales": floats(*shape, low=0.01, seed=seed),
        "zero_points": integers(*shape, seed=seed),
        "quantization_axis": axis,
        "quantization_min_val": -limit - 1,
        "quantization_max_val": limit,
    }
    return {prefix + name: x for name, x in parts.items()}


def product(kernel_axis=-1, result_axis=-1, size=None):
    return {
        **scheme("lhs_"),
        **scheme("rhs_", kernel_axis, size),
        **scheme("output_", result_axis, size, 2**31 - 1),
        "Tout": tf.qint32,
    }


CASES = {
    "UniformQuantize": lambda: raw.UniformQuantize(input=floats(4, 3, 2) * 50, Tout=tf.qint8, **scheme("", 1, 3)),
    "UniformDequantize": lambda: raw.UniformDequantize(input=narrow(4, 3), Tout=tf.float32, **scheme("", 0, 4)),
    "UniformRequantize": lambda: raw.UniformRequantize(
        input=narrow(9, 3), Tout=tf.qint8, **scheme("input_"), **scheme("output_", 1, 3)
    ),
    "UniformQuantizedClipByValue": lambda: raw.UniformQuantizedClipByValue(
        operand=wide(3, 9), min=wide(3), max=wide(3, seed=1), **scheme("", 0, 3)
    ),
    "UniformQuantizedAdd": lambda: raw.UniformQuantizedAdd(
        lhs=wide(5, 3), rhs=wide(3), **scheme("lhs_", 1, 3), **scheme("rhs_", 0, 3), **scheme("output_", 1, 3, 9000)
    ),
    "UniformQuantizedDot": lambda: raw.UniformQuantizedDot(lhs=narrow(5, 7), rhs=narrow(7, 3), **product(1, 1, 3)),
    "UniformQuantizedDotHybrid": lambda: raw.UniformQuantizedDotHybrid(
        lhs=floats(5, 7) * (floats(5, 1) > 0), rhs=narrow(7, 3), Tout=tf.float32, **scheme("rhs_", 1, 3)
    ),
    "UniformQuantizedConvolution": lambda: raw.UniformQuantizedConvolution(
        lhs=narrow(2, 4, 7),
        rhs=narrow(6, 2, 3),
        padding="SAME",
        window_strides=[2],
        lhs_dilation=[3],
        feature_group_count=2,
        **product(),
    ),
    "UniformQuantizedConvolution: channels last": lambda: raw.UniformQuantizedConvolution(
        lhs=narrow(2, 5, 6, 3),
        rhs=narrow(2, 3, 3, 4),
        padding="EXPLICIT",
        explicit_padding=[1, 0, 2, 3],
        rhs_dilation=[2, 1],
        dimension_numbers=CHANNELS_LAST,
        **product(3, 3, 4),
    ),
    "UniformQuantizedConvolutionHybrid": lambda: raw.UniformQuantizedConvolutionHybrid(
        lhs=floats(4, 2, 5, 4),
        rhs=narrow(6, 2, 2, 3),
        padding="VALID",
        batch_group_count=2,
        Tout=tf.float32,
        **scheme("rhs_", 0, 6),
    ),
}


@pytest.mark.parametrize("case", native_params(CASES))
def test_levels_are_tensorflows(case):
    with twins() as both:
        result = CASES[case]()
        both.agree(tf.bitcast(result, result.dtype.name.removeprefix("q")))


@pytest.mark.parametrize("scales", [[1.0, 0.0, 2.0], [1.0, 2.0]])
def test_scales_must_be_positive_and_fit_the_axis(scales):
    with twins() as both:
        fed = tf1.placeholder(tf.float32)
        levels = raw.UniformDequantize(
            input=narrow(3, 2), Tout=tf.float32, name="bad", **scheme("", 0, 3) | {"scales": fed}
        )
        both.both_fail(levels, {fed: scales}, at="bad")
