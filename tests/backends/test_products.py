"""Matrix products and convolutions, against the evaluator."""

from dataclasses import replace

import numpy as np
import pytest
from support.backend_testing import assert_compiles_right, traced
from support.hlo_testing import random_arguments

from tensorkiln import hlo
from tensorkiln.backends.cpu.kernels import winograd
from tensorkiln.hlo.passes.simplify import simplify
from tensorkiln.support import target


def swapped(x):
    return hlo.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def heads(x):
    return hlo.transpose(hlo.reshape(x, [x.shape[0], 3, 16]), [1, 0, 2])


DOTS = {
    "tails": (hlo.dot, "f32[29,35]", "weight f32[35,53]"),
    "one row": (hlo.dot, "f32[1,130]", "weight f32[130,150]"),
    "one column": (hlo.dot, "f32[33,50]", "f32[50,1]"),
    "few columns": (hlo.dot, "f32[2,33,50]", "f32[2,50,3]"),
    "outer": (hlo.dot, "f32[13,1]", "f32[1,21]"),
    "unpacked": (hlo.dot, "f64[7,19]", "f64[19,29]"),
    "packed at run time": (hlo.dot, "f32[70,130]", "f32[130,99]"),
    "complex weights": (lambda x, w, scale: hlo.dot(x, w * scale), "c64[5,9]", "weight c64[9,20]", "weight c64[]"),
    "blocks": (hlo.dot, "f32[700,300]", "weight f32[300,301]"),
    "deep": (lambda a, b, c: hlo.tanh(hlo.dot(a, b) / 99 + c), "f32[260,5003]", "weight f32[5003,71]", "f32[71]"),
    "deep and unpacked": (hlo.dot, "f64[2,15,6001]", "f64[2,6001,35]"),
    "transposed by a vector": (lambda a, b: hlo.dot(swapped(a), b), "f32[2,400,25]", "f32[2,400,1]"),
    "transposed": (lambda a, b: hlo.dot(swapped(a), swapped(b)), "f32[19,25]", "f32[23,19]"),
    "attention": (
        lambda q, k: hlo.dot(hlo.dot(heads(q), swapped(heads(k))) * 0.5, heads(k)),
        "f32[11,48]",
        "f32[13,48]",
    ),
    "bias": (lambda a, b, c: hlo.maximum(hlo.dot(a, b) + c, 0), "f32[20,9]", "weight f32[9,24]", "f32[24]"),
    "residual": (lambda a, b: (y := a * 2) + hlo.tanh(hlo.dot(y, b)), "f32[15,40]", "weight f32[40,40]"),
    "shared right side": (lambda a, b: hlo.dot(a, hlo.broadcast_to(b, [3, 5, 7])), "f32[3,4,5]", "f32[5,7]"),
    "layers": (lambda x, a, b: hlo.dot(abs(hlo.dot(x, a)), b) + x, "f32[131,24]", "weight f32[24,70]", "f32[70,24]"),
    "integers": (hlo.dot, "s8[9,10]", "s8[10,11]"),
    "no depth": (hlo.dot, "f32[3,0]", "f32[0,4]"),
}


@pytest.mark.parametrize("name", DOTS)
def test_dot(name):
    assert_compiles_right(traced(*DOTS[name]), tolerance=1e-5)


SAME = [(1, 1), (1, 1)]
CONVOLUTIONS = {
    "padded": ("2,9,8,17", "3,3,17,21", {"padding": SAME}),
    "few channels": ("1,15,14,3", "5,5,3,8", {"padding": [(2, 1), (2, 2)], "strides": [2, 2]}),
    "pointwise": ("1,7,7,20", "1,1,20,33", {}),
    "pointwise with strides": ("2,7,8,20", "1,1,20,33", {"strides": [2, 3]}),
    "dilated": ("1,11,12,16", "3,2,16,5", {"padding": [(2, 2), (-1, 3)], "dilation": [2, 3]}),
    "transposed": ("1,5,6,16", "4,4,16,9", {"padding": [(2, 2), (2, 1)], "input_dilation": [2, 2]}),
    "transposed with gaps": ("2,5,4", "2,4,3", {"padding": [(1, 2)], "input_dilation": [3], "strides": [2]}),
    "groups": ("1,6,7,36", "3,3,18,22", {"padding": SAME, "groups": 2}),
    "one output": ("1,20,21,18", "3,3,18,1", {"padding": SAME}),
    "few outputs": ("2,9,11,5", "3,3,5,3", {"padding": SAME}),
    "volume": ("1,4,5,6,16", "2,3,3,16,7", {"padding": [(0, 1), *SAME]}),
    "depthwise": ("2,9,40,19", "3,3,1,19", {"padding": SAME, "groups": 19}),
    "depthwise with strides": (
        "1,12,31,16",
        "5,5,1,16",
        {"padding": [(1, 2), (2, 2)], "strides": [2, 2], "groups": 16},
    ),
    "depthwise dilated": ("1,9,9,8", "3,3,1,8", {"padding": [(12, 12)] * 2, "dilation": [12, 12], "groups": 8}),
    "depthwise multiplier": ("2,17,5", "3,1,15", {"padding": [(1, 1)], "groups": 5}),
    "winograd": ("2,9,30,67", "3,3,67,61", {"padding": [(0, 2), (-1, 1)]}),
    "winograd along rows": ("3,2,131,67", "1,7,67,125", {"padding": [(1, 0), (2, 4)], "strides": [2, 3]}),
    "winograd down columns": ("1,61,9,40", "5,1,40,93", {"padding": [(-1, 2), (0, 0)]}),
    "winograd with small tiles": ("1,7,7,256", "3,3,256,256", {"padding": SAME}),
    "deep": ("1,9,9,700", "3,3,700,70", {"padding": SAME, "strides": [2, 2]}),
    "large": ("1,29,26,64", "3,3,64,72", {"padding": SAME}),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution_with_bias_and_activation(name):
    x, kernel, options = CONVOLUTIONS[name]
    types = f"f32[{x}]", f"weight f32[{kernel}]", f"f32[{kernel.split(',')[-1]}]"
    computation = traced(lambda x, w, b: hlo.maximum(hlo.convolution(x, w, **options) + b, -3), *types)
    assert_compiles_right(computation, tolerance=1e-5)


def test_winograd_keeps_an_infinity_where_a_direct_convolution_has_it():
    computation = traced(lambda x, w: hlo.convolution(x, w, padding=SAME), "f32[1,24,24,64]", "weight f32[3,3,64,64]")
    assert winograd.tile_size(computation.results[0], target.host())
    x, w = random_arguments(computation)
    x[0, 5, 6, 7], x[0, 17, 2, 0] = np.inf, np.nan
    assert_compiles_right(computation, [x, w], tolerance=1e-5)


def test_space_moved_into_the_batch_becomes_a_dilation():
    def atrous(x, w):
        blocks = hlo.reshape(hlo.pad(x, 0, [0, 2, 3, 0], [0, 3, 4, 0]), [2, 6, 2, 5, 3, 4])
        y = hlo.convolution(hlo.reshape(hlo.transpose(blocks, [2, 4, 0, 1, 3, 5]), [12, 6, 5, 4]), w)
        y = hlo.reshape(hlo.transpose(hlo.reshape(y, [2, 3, 2, 4, 3, 5]), [2, 3, 0, 4, 1, 5]), [2, 8, 9, 5])
        return hlo.slice(y, [0] * 4, [2, 7, 8, 5])

    computation = traced(atrous, "f32[2,7,8,4]", "f32[3,3,4,5]")
    (root,) = simplify(computation).results
    assert (root.operands, root.dilation) == (computation.parameters, (2, 3))
    assert_compiles_right(computation, tolerance=1e-5)


SHARED_WITH_THE_EPILOGUE = {
    "zeros": lambda x, w: hlo.maximum(hlo.dot(hlo.zeros(x.shape, x.dtype), w) + x, 0),
    "a fill": lambda x, w: hlo.dot(hlo.full(x.shape, 2, x.dtype), w) * 2,
    "a fill on the right": lambda x, w: hlo.dot(x, hlo.full(w.shape, 3, x.dtype)) + 3,
    "an iota": lambda x, w: hlo.dot(i := hlo.iota(x.dtype, x.shape, 1), w) + i,
    "an uneven view": lambda x, w: hlo.dot(v := hlo.reshape(swapped(hlo.reshape(x, [9, 4, 10])), x.shape), w) + v,
    "an image": lambda x, w: (
        hlo.convolution(v := hlo.reverse(hlo.reshape(x, [1, 18, 20]), [1]), hlo.stack([w] * 3), padding=SAME[:1]) + v
    ),
}


@pytest.mark.parametrize("name", SHARED_WITH_THE_EPILOGUE)
def test_an_operand_may_also_serve_the_epilogue(name):
    assert_compiles_right(traced(SHARED_WITH_THE_EPILOGUE[name], "f32[18,20]", "weight f32[20,20]"), tolerance=1e-5)


@pytest.mark.parametrize("shape", [(2, 1, 5), (2, 5, 1), (2, 1, 1)])
@pytest.mark.parametrize("groups", [1, 20], ids=["dense", "depthwise"])
def test_a_padded_image_may_be_one_pixel_high_or_wide(shape, groups):
    def convolve(x, kernel):
        return hlo.convolution(x, kernel, (1, 1), ((1, 1), (1, 1)), groups=groups)

    types = "f32[{},{},{},20]".format(*shape), f"weight f32[3,3,{20 // groups},20]"
    assert_compiles_right(traced(convolve, *types), tolerance=1e-5)


def test_an_outer_product_may_have_a_large_right_side():
    machine = replace(target.host(), l2_bytes=512 << 10)
    assert_compiles_right(traced(hlo.dot, "f32[17,1]", "weight f32[1,40000]"), target=machine)
