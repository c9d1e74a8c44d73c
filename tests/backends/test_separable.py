"""A depthwise convolution that runs line by line with the products around it."""

from dataclasses import replace

import numpy as np
import pytest
from backend_testing import assert_compiles_right, run_natively, traced
from hlo_testing import random_arguments

from tensorkiln import hlo, target
from tensorkiln.backends.cpu.compiler import translate
from tensorkiln.flags import Flags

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
    """For each kernel that has a depthwise convolution, its kinds of product."""
    works = translate(computation, SMALL_CACHES, Flags(), timed=True).image.timed
    kinds = [[word for word in text.split() if word in ("packed", "narrow", "depthwise")] for _, text, *_ in works]
    return [" ".join(x) for x in kinds if "depthwise" in x]


WHOLE = "packed depthwise packed"
BLOCKS = {
    "residual": (block(padding=SAME, finish=lambda x, wide, filtered, y: x + y), WHOLE),
    "strided": (block("3,30,29", taps="5,5", padding=[(1, 2), (2, 2)], strides=[2, 2]), WHOLE),
    "stride past the filter": (block("1,40,41", taps="2,2", strides=[3, 1]), WHOLE),
    "dilated": (block(padding=[(3, 3), (3, 3)], dilation=[3, 3]), WHOLE),
    "cropped and padded past the filter": (block(padding=[(-2, 5), (0, 0)]), WHOLE),
    "images of one line": (block("40,1,25", padding=SAME), WHOLE),
    "after a convolution": (block(first="3,2", outputs=2), "packed depthwise narrow"),
    "the wide tensor is a result": (block(finish=lambda x, wide, filtered, y: [wide, y]), "depthwise packed"),
    "the filtered one is": (block(finish=lambda x, wide, filtered, y: [filtered, y]), "packed depthwise"),
    "the projection adds it": (block(outputs=50, finish=lambda x, wide, filtered, y: filtered + y), "packed depthwise"),
    "small": (block("1,14,14", padding=SAME), "depthwise"),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_block(name):
    computation, kinds = BLOCKS[name]
    assert joined(computation) == [kinds]
    assert_compiles_right(computation, tolerance=1e-5, target=SMALL_CACHES, threads=2)


def test_the_threads_change_nothing():
    computation, _ = BLOCKS["dilated"]
    arguments = random_arguments(computation)
    alone, shared = (run_natively(computation, arguments, target=SMALL_CACHES, threads=n) for n in (1, 7))
    np.testing.assert_array_equal(alone, shared)
