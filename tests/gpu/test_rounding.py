"""Deep sums and inexact division on a GPU, against the exact answer."""

import numpy as np
import pytest
from support.backend_testing import run_natively, traced
from support.gpu_testing import opencl

from tensorkiln import hlo
from tensorkiln.backends.gpu import GpuBackend, dialects
from tensorkiln.backends.gpu.kernels import matmul
from tensorkiln.backends.gpu.opencl import OpenclDriver

pytestmark = pytest.mark.usefixtures("opencl_device")

TENTH = float(np.float32(0.1))


def gram(x):
    return hlo.dot(hlo.swap_last_axes(x), x)


# Each has the sum that operands full of 0.1 give. One running sum would be 9e-6 to 1e-2 away from it.
DEEP = {
    "thin product": (2**20 * TENTH**2, gram, "f32[1048576,4]"),
    "many thin products": (1000 * TENTH**2, hlo.dot, "f32[1,1000]", "f32[1000,33000]"),
    "tiles": (3001 * TENTH**2, hlo.dot, "f32[600,3001]", "f32[3001,600]"),
    "split tiles": (300_001 * TENTH**2, gram, "f32[300001,24]"),
    "convolution": (9 * 400 * TENTH**2, hlo.convolution, "f32[1,72,72,400]", "f32[3,3,400,80]"),
    "filter gradient": (200**2 * TENTH**2, hlo.convolution, "f32[8,202,202,1]", "f32[200,200,1,8]"),
    "depthwise": (
        31**2 * TENTH**2,
        lambda x, w: hlo.convolution(x, w, groups=16),
        *("f32[1,122,122,16]", "f32[31,31,1,16]"),
    ),
    "column sums": (1000 * TENTH, lambda x: hlo.reduce_sum(x, [0]), "f32[1000,33000]"),
    "whole sum": (3_000_001 * TENTH, hlo.reduce_sum, "f32[3000001]"),
    "scan": (np.arange(1, 300_001) * TENTH, lambda x: hlo.scan(x, 0, hlo.add, False), "f32[300000]"),
}


def of_tenths(function, *types):
    computation = traced(function, *types)
    arguments = [np.broadcast_to(np.float32(0.1), x.shape) for x in computation.parameters]
    return run_natively(computation, arguments, backend=opencl())[0]


@pytest.mark.parametrize("name", DEEP)
def test_a_deep_sum_is_accurate(name):
    exact, *case = DEEP[name]
    np.testing.assert_allclose(of_tenths(*case), exact, rtol=3e-6)


def test_tiles_split_a_great_depth_even_if_they_fill_the_device(monkeypatch):
    monkeypatch.setattr(matmul, "ENOUGH_THREADS", 64)
    np.testing.assert_allclose(of_tenths(gram, "f32[1000003,8]"), 1_000_003 * TENTH**2, rtol=3e-6)


def test_a_product_counts_past_the_last_whole_float():
    computation = traced(lambda one: gram(hlo.broadcast_to(one, [20_000_000, 4])), "f32[4]")
    (product,) = run_natively(computation, [np.ones(4, np.float32)], backend=opencl())
    np.testing.assert_array_equal(product, np.full((4, 4), 20_000_000))


def test_an_inexact_division_is_corrected():
    driver = OpenclDriver(0)
    sloppy = dialects.OPENCL.prelude.replace("rough = a / b", "rough = a / b * 0.9999998f")
    assert sloppy != dialects.OPENCL.prelude
    driver.dialect = dialects.OPENCL._replace(prelude=f"#define INEXACT_DIVISION\n{sloppy}")
    values = np.array([*range(-60, 61), -0.0, 0.1, 1e20, np.inf, -np.inf, np.nan], np.float32)
    a, b = (x.ravel() for x in np.meshgrid(values, values))
    computation = traced(hlo.divide, *[f"f32[{a.size}]"] * 2)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(run_natively(computation, [a, b], backend=GpuBackend(driver))[0], a / b)
