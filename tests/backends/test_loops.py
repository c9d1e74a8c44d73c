"""Fused loops, reductions and updates, against the evaluator."""

import numpy as np
import pytest
from support.backend_testing import assert_compiles_right, traced

from tensorkiln import dtypes, hlo


def softmax(x):
    e = hlo.exp(x - hlo.expand_dims(hlo.reduce_max(x, [x.rank - 1]), x.rank - 1))
    return e / hlo.expand_dims(hlo.reduce_sum(e, [x.rank - 1]), x.rank - 1)


def argmax(x, axis):
    def better(a, i, b, j):
        first = (a > b) | (hlo.equal(a, b) & (i < j))
        return hlo.select(first, a, b), hlo.select(first, i, j)

    return hlo.reduce([x, hlo.iota(dtypes.I32, x.shape, axis)], [-np.inf, 2**31 - 1], [axis], better)


def stacked_then_cut(x):
    shared = hlo.tanh(x)
    words = hlo.stack([shared + 1, shared * 2, -shared, shared], 1)
    return hlo.reshape(hlo.slice_axis(hlo.reshape(words, [4 * x.size]), 0, 0, 33 * 11), [33, 11]) + 1


CASES = {
    "scalar": (lambda x, y: x * y + 1, "f32[]", "f32[]"),
    "long": (lambda x, y: hlo.tanh(x) * y, "f32[100003]", "f32[100003]"),
    "bias": (lambda x, b: hlo.maximum(x + b, 0), "f32[70,5,37]", "f32[37]"),
    "few channels": (lambda x, b: x * b, "f32[9,13,3]", "f32[3]"),
    "outer": (lambda x, y: x - y, "f64[19,1]", "f64[21]"),
    "transpose": (lambda x: hlo.transpose(x, [2, 0, 1]), "f32[5,19,23]"),
    "big transpose": (lambda x: hlo.transpose(x, [1, 0]) + 1, "f32[131,77]"),
    "channels last": (lambda x, b: hlo.transpose(x, [0, 2, 3, 1]) + b, "f32[2,19,5,9]", "f32[19]"),
    "padded transpose": (lambda x: hlo.pad(hlo.transpose(x, [1, 0]), 0, [3, 0], [2, 0]) * 2, "f64[16,17]"),
    "heads": (lambda x: hlo.reshape(hlo.transpose(x, [1, 0, 2]), [7, 96]) * 2, "f32[3,7,32]"),
    "odd reshape": (lambda x, y: hlo.reshape(hlo.transpose(x, [1, 0]), [15, 14]) + y, "s32[10,21]", "s32[14]"),
    "strided": (lambda x: hlo.reverse(hlo.slice(x, [1, 2], [9, 70], [3, 2]), [1]), "u8[9,70]"),
    "pad": (lambda x: hlo.pad(x + 1, 7, [1, -2], [2, 5], [0, 1]), "f32[4,21]"),
    "pad pixels": (lambda x: hlo.pad(x + 1, 7, [1, -1, 0, 0], [0, 3, 0, 0]), "f32[3,29,2,2]"),
    "a row's end in pieces": (lambda x: hlo.reduce_window([x], [0], hlo.add, [3, 1], [2, 1]), "f32[9,125]"),
    "pad rows": (lambda x: hlo.pad(x, 0, [2, 1, 0], [1, 1, 0]), "f32[5,6,24]"),
    "concatenate": (lambda x, y: hlo.concatenate([x, -y, x], 1), "f32[5,13]", "f32[5,22]"),
    "concatenate inside": (lambda x, y: hlo.concatenate([x, hlo.exp(y)], 1) * 2, "f32[5,13]", "f32[5,22]"),
    "interleave": (stacked_then_cut, "f32[91]"),
    "gather rows": (lambda x, i: hlo.gather(x, [i]), "f32[7,19]", "s64[4,3]"),
    "gather points": (lambda x, i, j: hlo.gather(x, [i, j], 1), "s16[2,7,5]", "s32[37]", "u8[37]"),
    "window": (lambda x, i: hlo.dynamic_slice(x, [i, 1], [2, 20]), "f32[5,30]", "s32[]"),
    "update": (lambda x, u, i: hlo.dynamic_update_slice(x, -u, [i, i]), "f32[5,30]", "f32[2,19]", "s32[]"),
    "update from itself": (lambda x: hlo.dynamic_update_slice(y := x * 2, hlo.slice(y, [0], [50]), [7]), "f32[60]"),
    "scatter": (lambda x, i, u: hlo.scatter(x, [i], u * 2, hlo.add), "f32[8,37]", "s32[2500]", "f32[2500,37]"),
    "scatter points": (lambda x, i, j, u: hlo.scatter(x, [i, j], u), "pred[8,5]", "s32[9]", "s64[9]", "pred[9]"),
    "scan": (lambda x: [hlo.scan(x, 1, hlo.add), hlo.scan(x, 0, hlo.maximum, reverse=True)], "f32[6,41]"),
    "small temporary stored backwards": (lambda x: hlo.scan(x, 0, hlo.add, reverse=True) * 3, "f32[2,2]"),
    "softmax": (softmax, "f32[37,101]"),
    "softmax of many rows": (softmax, "f32[6,70,200]"),
    "column sums": (lambda x: hlo.reduce_sum(x * x, [0]) / 3, "f32[50,45]"),
    "scattered axes": (lambda x: hlo.reduce_min(x, [0, 2]), "s32[5,4,19]"),
    "long sum": (lambda x: hlo.reduce_sum(x), "s64[70001]"),
    "all": (lambda x: hlo.reduce_all(x > -2, [1]), "f32[9,77]"),
    "argmax": (lambda x: [*argmax(x, 1), argmax(x, 0)[1]], "f32[11,203]"),
    "pool": (
        lambda x: hlo.reduce_window([x], [-np.inf], hlo.maximum, [3, 3, 1], [2, 2, 1], [(1, 1), (0, 2), (0, 0)]),
        "f32[9,8,20]",
    ),
    "pool along lanes": (lambda x: hlo.reduce_window([x], [0], hlo.add, [3], [2], [(2, 2)], [2]), "s32[77]"),
    "division": (lambda x, y: [x / y, hlo.remainder(x, y)], "s8[67]", "s8[67]"),
    "narrow floats": (lambda x, y: [x * x + x, hlo.convert(y / 3, dtypes.F16)], "f16[41]", "bf16[41]"),
    "saturation": (lambda x: [hlo.convert(x * 1e10, d) for d in (dtypes.I32, dtypes.U8, dtypes.U64)], "f32[41]"),
    "complex": (lambda x, y: hlo.reduce_sum(x * y, [0]), "c64[4,9]", "c64[4,9]"),
    "empty": (lambda x, y: [x + 1, hlo.reduce_max(x, [0]), hlo.concatenate([x, y], 0)], "f32[0,3]", "f32[2,3]"),
    "repeated results": (lambda x: [x, y := x + 1, y, hlo.constant([1, 2], dtypes.I32)], "f32[9]"),
    "weights": (lambda x, a, b: [x * hlo.rsqrt(a * a + 1) + b, -a], "f32[3,20]", "weight f32[20]", "weight f32[20]"),
    "random bits": (lambda state: hlo.rng_bit_generator(state, "philox", dtypes.U32, [31, 7]), "u64[3]"),
}


@pytest.mark.parametrize("name", CASES)
def test_native_code_agrees_with_the_evaluator(name):
    assert_compiles_right(traced(*CASES[name]), tolerance=1e-5 if name == "scatter" else None)


def test_nan_wins_in_maximum_and_minimum():
    x, y = np.array([[np.nan, 1, 2] * 7, [1, np.nan, 1] * 7], np.float32)
    computation = traced(lambda a, b: [hlo.maximum(a, b), hlo.minimum(0, a), hlo.reduce_max(b)], "f32[21]", "f32[21]")
    assert_compiles_right(computation, [x, y])
