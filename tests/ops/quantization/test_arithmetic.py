"""TF1's eight-bit ops. Their types are not NumPy's, so they run in graphs."""

import pytest
from support.differential import floats, integers
from support.native import native, native_params
from support.twins import raw, tf, twins

from tensorkiln.dtypes import I32, U8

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


def concatenated():
    values, lows, highs = zip(quantized(4, 3), other(4, 9))
    return raw.QuantizedConcat(concat_dim=1, values=values, input_mins=lows, input_maxes=highs)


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
    "QuantizedConcat": concatenated,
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
