"""TF1's eight-bit ops. Their types are not NumPy's, so they run in graphs."""

import pytest
from support.differential import floats, integers
from support.native import native, native_params
from support.twins import raw, tf, twins

from tensorkiln.dtypes import I8, I32, U8

WINDOW = {"ksize": [1, 2, 3, 1], "strides": [1, 2, 1, 1], "padding": "SAME"}


def quantized(*shape, low=-1.3, high=7.5):
    return tf.bitcast(integers(*shape, dtype=U8, low=0, high=256), tf.quint8), low, high


def call(name, *operands, **attrs):
    """Gives the op its tensors first, and then their ranges."""
    arguments = [x[0] for x in operands] + [end for x in operands for end in x[1:]]
    return getattr(raw, name).__wrapped__(*arguments, **attrs)


def wide():
    return tf.bitcast(integers(200, dtype=I32, low=-(2**22), high=2**23), tf.qint32), -900.0, 900.0


def other(*shape):
    return quantized(*shape, low=-0.4, high=0.3)


def signed(*shape):
    return tf.bitcast(integers(*shape, dtype=I8, low=-128, high=128), tf.qint8), -1.3, 7.5


def batch_norm(scales):
    operands = [quantized(2, 3, 2, 4), other(4), quantized(4, low=0.1), other(4), quantized(4)]
    return raw.QuantizedBatchNormWithGlobalNormalization.__wrapped__(
        *(x for y in operands for x in y), tf.qint32, 1e-3, scales
    )


def resized(levels, **attrs):
    return raw.QuantizedResizeBilinear(images=levels, size=[7, 4], min=-1, max=1, **attrs)


def concatenated(*operands):
    values, lows, highs = zip(*operands)
    return raw.QuantizedConcat(concat_dim=len(values[0].shape) - 1, values=values, input_mins=lows, input_maxes=highs)


CASES = {
    "QuantizedConv2D": lambda: call(
        "QuantizedConv2D", quantized(2, 5, 6, 3), other(3, 2, 3, 4), strides=[1] * 4, padding="SAME"
    ),
    "QuantizedMatMul": lambda: call("QuantizedMatMul", quantized(5, 7), other(3, 7), transpose_b=True),
    "QuantizedMul": lambda: call("QuantizedMul", quantized(5, 7), other(7)),
    "QuantizedAdd": lambda: call("QuantizedAdd", quantized(5, 7), other(5, 7)),
    "QuantizedAdd: a scalar": lambda: call("QuantizedAdd", quantized(5, 7), other()),
    "QuantizedBiasAdd": lambda: call("QuantizedBiasAdd", quantized(5, 7), other(7), out_type=tf.qint32),
    "QuantizedRelu": lambda: call("QuantizedRelu", quantized(50)),
    "QuantizedRelu6": lambda: call("QuantizedRelu6", quantized(50)),
    "QuantizedMaxPool": lambda: call("QuantizedMaxPool", quantized(2, 5, 6, 3), **WINDOW),
    "QuantizedAvgPool": lambda: call("QuantizedAvgPool", quantized(2, 5, 6, 3), **WINDOW),
    "QuantizedReshape": lambda: raw.QuantizedReshape(
        tensor=quantized(4, 3)[0], shape=[-1, 2], input_min=0, input_max=1
    ),
    "QuantizedConcat": lambda: concatenated(quantized(4, 3), other(4, 9)),
    "QuantizedConcat: 32 bits": lambda: concatenated(wide(), (wide()[0], -3.0, 1.0)),
    "QuantizedRelu: 32 bits": lambda: call("QuantizedRelu", wide(), out_type=tf.qint32),
    "QuantizedRelu6: 32 bits": lambda: call("QuantizedRelu6", (wide()[0], -9e3, 9e3), out_type=tf.qint32),
    "QuantizedBiasAdd: signed": lambda: call("QuantizedBiasAdd", signed(5, 7), signed(7), out_type=tf.qint32),
    "QuantizedMaxPool: signed": lambda: call("QuantizedMaxPool", signed(2, 5, 6, 3), **WINDOW),
    "QuantizedAvgPool: signed": lambda: call("QuantizedAvgPool", signed(2, 5, 6, 3), **WINDOW),
    "QuantizedBatchNormWithGlobalNormalization": lambda: batch_norm(True),
    "QuantizedBatchNormWithGlobalNormalization: unscaled": lambda: batch_norm(False),
    "QuantizedInstanceNorm": lambda: call("QuantizedInstanceNorm", quantized(2, 4, 3, 2)),
    "QuantizedInstanceNorm: a given range": lambda: call(
        "QuantizedInstanceNorm", quantized(2, 4, 3, 2), output_range_given=True, given_y_min=-1, given_y_max=2
    ),
    "QuantizedResizeBilinear": lambda: resized(quantized(2, 5, 6, 3)[0], half_pixel_centers=True),
    "QuantizedResizeBilinear: 32 bits": lambda: resized(tf.reshape(wide()[0], [2, 5, 10, 2]), align_corners=True),
    "RequantizationRange": lambda: call("RequantizationRange", wide()),
    "Requantize": lambda: call("Requantize", (*wide(), -0.7, 2.9), out_type=tf.quint8),
    "QuantizeDownAndShrinkRange": lambda: call("QuantizeDownAndShrinkRange", wide(), out_type=tf.quint8),
}


def plain(x):
    return tf.bitcast(x, x.dtype.name.removeprefix("q"))


@pytest.mark.parametrize("case", native_params(CASES))
def test_levels_and_ranges_are_tensorflows(case):
    with twins() as both:
        both.agree(list(map(plain, CASES[case]())))


@native("QuantizeV2", "Dequantize")
def test_a_quantized_layer_as_native_code():
    with twins(native=True) as both:
        x = raw.QuantizeV2(input=floats(1, 6, 6, 3), min_range=-2, max_range=2, T=tf.quint8, mode="MIN_FIRST")
        x = call("QuantizedConv2D", x, other(3, 3, 3, 4), strides=[1] * 4, padding="SAME")
        x = call("QuantizedRelu", call("QuantizeDownAndShrinkRange", x, out_type=tf.quint8))
        both.agree(call("Dequantize", x, mode="MIN_FIRST"))
