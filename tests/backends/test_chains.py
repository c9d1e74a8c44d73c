"""Kernels that take turns on a few rows at a time. Small caches make small tensors do so."""

import re
from dataclasses import replace

import numpy as np
import pytest
from support.backend_testing import assert_compiles_right, run_natively, traced
from support.hlo_testing import random_arguments

from tensorkiln import hlo
from tensorkiln.backends.cpu.compiler import translate
from tensorkiln.flags import Flags
from tensorkiln.support import target

SMALL_CACHES = replace(target.host(), l2_bytes=96 << 10)
SAME = [(1, 1), (1, 1)]


def block(image="2,31,23", first="1,1", taps="3,3", outputs=20, finish=lambda x, wide, filtered, y: y, **geometry):
    def function(x, expanding, filter, projecting, bias):
        wide = hlo.maximum(hlo.convolution(x, expanding) + bias, -1)
        filtered = hlo.tanh(hlo.convolution(wide, filter, groups=50, **geometry) / 9)
        return finish(x, wide, filtered, hlo.convolution(filtered, projecting))

    weights = (f"weight f32[{shape}]" for shape in (f"{first},20,50", f"{taps},1,50", f"1,1,50,{outputs}", "50"))
    return traced(function, f"f32[{image},20]", *weights)


def joined(computation):
    """The kinds of product in each kernel."""
    works = translate(computation, SMALL_CACHES, Flags(), timed=True).image().timed
    kinds = (re.findall(r"tiled|narrow|depthwise|winograd-\w+", text) for text in (work.description for work in works))
    return [" ".join(x) for x in kinds if x]


WHOLE = "tiled depthwise tiled"
BLOCKS = {
    "residual": (block(padding=SAME, finish=lambda x, wide, filtered, y: x + y), WHOLE),
    "strided": (block("3,30,29", taps="5,5", padding=[(1, 2), (2, 2)], strides=[2, 2]), WHOLE),
    "stride past the filter": (block("1,40,41", taps="2,2", strides=[3, 1]), WHOLE),
    "dilated": (block(padding=[(3, 3), (3, 3)], dilation=[3, 3]), WHOLE),
    "cropped and padded past the filter": (block(padding=[(-2, 5), (0, 0)]), WHOLE),
    "images of one line": (block("40,1,25", padding=SAME), WHOLE),
    "after a convolution": (block(first="3,2", outputs=2), "tiled depthwise narrow"),
    "the wide tensor is a result": (block(finish=lambda x, wide, filtered, y: [wide, y]), "depthwise tiled"),
    "the filtered one is": (block(finish=lambda x, wide, filtered, y: [filtered, y]), "tiled depthwise"),
    "the projection adds it": (block(outputs=50, finish=lambda x, wide, filtered, y: filtered + y), "tiled depthwise"),
    "small": (block("1,14,14", padding=SAME), "depthwise"),
}


def softmax(x):
    def spread(y):
        return hlo.broadcast(y, x.shape, range(x.rank - 1))

    raised = hlo.exp(x - spread(hlo.reduce_max(x, [x.rank - 1])))
    return raised / spread(hlo.reduce_sum(raised, [x.rank - 1]))


def attention(queries, finish=lambda weights, y: y):
    def function(q, k, v, mask):
        scores = hlo.dot(hlo.transpose(q, [1, 0, 2]), hlo.transpose(k, [1, 2, 0]))
        weights = softmax(hlo.select(hlo.broadcast(mask, scores.shape, [1, 2]), scores / 9, -1e9))
        return finish(weights, hlo.dot(weights, v))

    return traced(function, f"f32[{queries},3,20]", "f32[151,3,20]", "f32[3,151,17]", f"pred[{queries},151]")


def winograd(image):
    def function(x, w):
        return hlo.maximum(hlo.convolution(x, w, padding=SAME), 0) + x

    return traced(function, f"f32[{image},67]", "weight f32[3,3,67,67]")


def dense_layers(x, first, second):
    return x + hlo.dot(hlo.tanh(hlo.dot(x, first) / 9), second)


CHAINS = {
    **BLOCKS,
    "attention": (attention(101), "tiled tiled"),
    "attention whose weights are a result": (attention(101, lambda weights, y: [weights, y]), "tiled"),
    "dense layers": (traced(dense_layers, "f32[1009,40]", "weight f32[40,150]", "weight f32[150,40]"), "tiled tiled"),
    "winograd": (winograd("5,21,27"), "winograd-input tiled winograd-output"),
}


@pytest.mark.parametrize("name", CHAINS)
def test_chain(name):
    computation, kinds = CHAINS[name]
    assert kinds in joined(computation)
    assert_compiles_right(computation, tolerance=1e-5, target=SMALL_CACHES, threads=2)


@pytest.mark.parametrize("name", ["dilated", "attention", "winograd"])
def test_the_threads_change_nothing(name):
    computation, _ = CHAINS[name]
    arguments = random_arguments(computation)
    alone, shared = (run_natively(computation, arguments, target=SMALL_CACHES, threads=n) for n in (1, 7))
    np.testing.assert_array_equal(alone, shared)
