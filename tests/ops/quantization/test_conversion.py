import numpy as np
import pytest
from support.differential import Row, assert_same, floats, integers, lower, rejected, table, tensorflow

from tensorkiln import errors, hlo, ops
from tensorkiln.dtypes import BF16, F32, F64, I8, I16, I32, U8, U16
from tensorkiln.graph.nodes import Node

# Eighths put many values exactly between two levels.
X = np.concatenate([floats(30, 4, low=-8, high=8), integers(30, 4, low=-64, high=64) / 8], dtype=F32)
GRADS = floats(*X.shape)
RANGES = [(-6.0, 6.0), (0.0, 63.75), (-0.125, 63.625), (0.5, 3.0), (-7.3, -1.0), (-1.1, 2.3)]
LEVELS = [{}, {"num_bits": 4, "narrow_range": True}, {"num_bits": 16}]
LOWS, HIGHS = np.array([-1.5, 0, 0, 0.3], F32), np.array([2, 0, 63.75, 5], F32)

test_fake_quant = table(
    *(Row("FakeQuantWithMinMaxArgs", X, min=low, max=high, **levels) for low, high in RANGES for levels in LEVELS),
    *(Row("FakeQuantWithMinMaxVars", X, *ends, **levels) for ends in [*RANGES, (0.0, 0.0)] for levels in LEVELS),
    *(Row("FakeQuantWithMinMaxVarsPerChannel", x, LOWS, HIGHS, **levels) for x in (X, X[0]) for levels in LEVELS),
    *(Row("FakeQuantWithMinMaxArgsGradient", GRADS, X, min=low, max=high) for low, high in RANGES),
    *(Row("FakeQuantWithMinMaxVarsGradient", GRADS, X, *ends) for ends in [*RANGES, (0.0, 0.0)]),
    Row("FakeQuantWithMinMaxVarsPerChannelGradient", GRADS, X, LOWS, HIGHS),
    Row("FakeQuantWithMinMaxArgs", [np.inf, -np.inf, np.nan]),
    rejected("FakeQuantWithMinMaxArgs", X, min=1.0, max=1.0),
    rejected("FakeQuantWithMinMaxArgs", X, num_bits=17),
    rejected("FakeQuantWithMinMaxVars", X, [0.0, 1.0], 1.0),
    rejected("FakeQuantWithMinMaxVarsPerChannel", X, LOWS[1:], HIGHS[1:]),
)

OPTIONS = [{}, {"signed_input": False}, {"narrow_range": True, "num_bits": 3}, {"round_mode": "HALF_UP", "num_bits": 4}]

test_quantize_and_dequantize = table(
    *(Row("QuantizeAndDequantizeV2", X, *ends, range_given=True, **o) for ends in RANGES for o in OPTIONS),
    *(Row("QuantizeAndDequantizeV4", X, 0.0, 0.0, axis=axis, **o) for axis in (-1, 0, 1) for o in OPTIONS),
    Row("QuantizeAndDequantizeV3", X, LOWS, HIGHS, 8, axis=1),
    Row("QuantizeAndDequantizeV2", X.astype(F64), -1.0, 1.0, range_given=True, num_bits=40),
    *(Row("QuantizeAndDequantizeV2", x, 0.0, 0.0) for x in (floats(0), floats(), np.zeros(3, F32))),
    *(Row("QuantizeAndDequantizeV3", X, -2.0, 3.0, 5, range_given=given) for given in (False, True)),
    Row("QuantizeAndDequantizeV4Grad", GRADS, X, -2.0, 3.0),
    Row("QuantizeAndDequantizeV4Grad", GRADS, X, LOWS, HIGHS, axis=1),
    rejected("QuantizeAndDequantizeV2", X, 1.0, 0.0, range_given=True),
    rejected("QuantizeAndDequantizeV2", X, 0.0, 1.0, axis=2),
    rejected("QuantizeAndDequantizeV3", X, 0.0, 1.0, 0),
)

QUANTIZED = {I8: "qint8", U8: "quint8", I16: "qint16", U16: "quint16", I32: "qint32"}
MODES = [
    *((mode, -1, False) for mode in ("MIN_COMBINED", "MIN_FIRST", "SCALED")),
    ("SCALED", -1, True),
    ("SCALED", 1, False),
    ("MIN_COMBINED", 1, False),
]


def run(op, inputs, **attrs):
    node = Node("tested", op, attrs={**ops.lookup(op).defaults, **attrs})
    return hlo.evaluate(*lower(node, [np.asarray(x) for x in inputs]))


@pytest.mark.parametrize("dtype", QUANTIZED, ids=QUANTIZED.values())
@pytest.mark.parametrize(("mode", "axis", "narrow_range"), MODES)
def test_conversions(dtype, mode, axis, narrow_range):
    tf = tensorflow()
    attrs = {"mode": mode, "axis": axis, "narrow_range": narrow_range}
    for low, high in np.array(RANGES, F32) if axis == -1 else [(LOWS, HIGHS)]:
        ends = {"min_range": low, "max_range": high}
        # The top of a 32-bit range is beyond int32 once it is a float, and TensorFlow's cast is then undefined.
        x = np.minimum(X, np.maximum(high, 0) * 0.9 - 0.1) if dtype == I32 else X
        expected = tf.raw_ops.QuantizeV2(input=x, T=tf.as_dtype(QUANTIZED[dtype]), **ends, **attrs)
        levels = tf.bitcast(expected[0], dtype).numpy()
        found = run("QuantizeV2", [x, low, high], T=dtype, **attrs)
        for ours, theirs in zip(found, [levels, expected[1].numpy(), expected[2].numpy()], strict=True):
            assert_same(ours, np.asarray(theirs))
        restored = tf.raw_ops.Dequantize(input=expected[0], **ends, **attrs).numpy()
        assert_same(run("Dequantize", [levels, low, high], T=dtype, **attrs)[0], restored)


def test_dequantize_to_bfloat16_needs_min_combined():
    inputs = [np.array([0, 255], U8), np.float32(-1), np.float32(3)]
    assert_same(run("Dequantize", inputs, T=U8, dtype=BF16)[0], np.array([-1, 3], BF16))
    with pytest.raises(errors.InvalidArgumentError, match="MIN_COMBINED"):
        run("Dequantize", inputs, T=U8, dtype=BF16, mode="SCALED")


test_retired_round_trip = table(
    Row("QuantizeAndDequantize", floats(3, 4), like=Row("QuantizeAndDequantizeV2", floats(3, 4), 0.0, 0.0))
)
