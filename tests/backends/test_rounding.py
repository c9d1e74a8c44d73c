"""An output's error stays in proportion to the terms that make it, however many or uneven they are."""

import itertools

import numpy as np
import pytest
from support.backend_testing import run_natively, traced

from tensorkiln import hlo
from tensorkiln.backends.cpu.kernels import winograd

EPSILON = np.finfo(np.float32).eps
SAME = [(1, 1), (1, 1)]


def natively(computation, arguments):
    return run_natively(computation, arguments)[0]


def evaluated(computation, arguments):
    return hlo.evaluate(computation, arguments)[0]


def transposed(x):
    return hlo.swap_last_axes(x)


# Every element of each result is a sum of so many terms.
DEEP_SUMS = {
    "packed": (lambda x: hlo.dot(transposed(x), x), ["f32[1048576,4]"], 1048576),
    "direct": (hlo.dot, ["f32[3,300001]", "f32[300001,20]"], 300001),
    "in layers": (hlo.dot, ["f32[20,100003]", "weight f32[100003,40]"], 100003),
    "of middling depth": (hlo.dot, ["f32[3,9001]", "weight f32[9001,16]"], 9001),
    "narrow": (hlo.dot, ["f32[2,2000003]", "f32[2000003,2]"], 2000003),
    "one column": (lambda a, b: hlo.dot(transposed(a), b), ["f32[200001,17]", "f32[200001,1]"], 200001),
    "short runs": (hlo.convolution, ["f32[1,4001,8,3]", "f32[4000,7,3,16]"], 84000),
    "long runs": (hlo.convolution, ["f32[1,4,2,20011]", "f32[3,2,20011,16]"], 120066),
    "narrow runs": (hlo.convolution, ["f32[1,9001,2,37]", "f32[9000,2,37,1]"], 666000),
    "depthwise": (lambda x, w: hlo.convolution(x, w, groups=2), ["f32[1,301,90,2]", "f32[300,90,1,2]"], 27000),
    "depthwise and long": (lambda x, w: hlo.convolution(x, w, groups=2), ["f32[1,20001,2]", "f32[20000,1,2]"], 20000),
    "columns": (lambda x: hlo.reduce_sum(x * x, [1]), ["f32[16,60001,4]"], 60001),
    "axes apart": (lambda x: hlo.reduce_sum(x * x, [0, 2]), ["f32[160001,2,5]"], 800005),
    "long rows apart": (lambda x: hlo.reduce_sum(x * x, [0, 2]), ["f32[3,2,900001]"], 2700003),
}


@pytest.mark.parametrize("run", [natively, evaluated])
@pytest.mark.parametrize("name", DEEP_SUMS)
def test_a_deep_sum_does_not_drift(name, run):
    function, types, terms = DEEP_SUMS[name]
    computation, tenth = traced(function, *types), np.float32(0.1)
    result = run(computation, [np.full(x.shape, tenth) for x in computation.parameters])
    np.testing.assert_allclose(result, terms * float(tenth) ** 2, rtol=64 * EPSILON)


def test_a_column_of_like_terms_keeps_its_last_digits():
    x = np.tile(np.random.default_rng(0).uniform(1, 2, 256).astype(np.float32), (512, 1))
    total = natively(traced(lambda x: hlo.reduce_sum(x, [0]), "f32[512,256]"), [x])
    np.testing.assert_allclose(total, 512 * x[0], rtol=20 * EPSILON)  # n like terms drift by up to n / 4


def test_ones_add_up_past_the_last_whole_float():
    computation = traced(lambda x: hlo.dot(transposed(x), x), "f32[20000000,2]")
    assert (natively(computation, [np.ones((20_000_000, 2), np.float32)]) == 20_000_000).all()


def convolve(x, w):
    return hlo.convolution(x, w, padding=SAME)


def exactly(x, w, function=convolve):
    types = [hlo.TensorType(np.dtype(float), y.shape) for y in (x, w)]
    return evaluated(hlo.trace(function, *types), [x.astype(float), w.astype(float)])


MARKS = {
    "a pixel": np.s_[0, 5, 4],
    "one channel": np.s_[0, 3, 6, 1],
    "a corner": np.s_[0, -1, -1],
    "all but a corner": np.s_[0, 2:, :],
    "a stripe": np.s_[0, :, 3, 0],
    "scattered pixels": np.s_[0, ::4, 1::5],
}
FILTERS = {
    "dense": lambda w: w,
    "diagonal": lambda w: w * np.eye(*w.shape[2:], dtype=w.dtype),
    "one tap": lambda w: w * (np.arange(9) == 0).reshape(3, 3, 1, 1),
}


@pytest.mark.parametrize(("side", "inputs", "outputs", "tile"), [(29, 64, 65, 4), (11, 40, 32, 2)])
def test_an_outlier_does_not_disturb_the_outputs_that_it_is_no_term_of(side, inputs, outputs, tile, monkeypatch):
    monkeypatch.setattr(winograd, "tile_size", lambda *_: tile)
    computation = traced(convolve, f"f32[1,{side},{side},{inputs}]", f"weight f32[3,3,{inputs},{outputs}]")
    random = np.random.default_rng(0)
    clean, dense = (random.standard_normal(x.shape, np.float32) for x in computation.parameters)
    for kind, masked in FILTERS.items():
        w = masked(dense)
        for place, index in MARKS.items():
            for mark in (-9999, 1e6, 1e20):
                x = clean.copy()
                x[index] = mark
                error = abs(natively(computation, [x, w]) - exactly(x, w))
                # A factor may be small by chance, and Winograd's error follows its usual size, which is 1.
                assert (error <= 200 * EPSILON * exactly(abs(x) + 1, w != 0)).all(), (kind, place, mark)


@pytest.mark.parametrize(("taps", "strides", "tile"), [((1, 7), (1, 3), 4), ((4, 1), (1, 2), 4), ((1, 3), (1, 1), 2)])
def test_an_outlier_does_not_disturb_its_neighbours_along_a_line(taps, strides, tile, monkeypatch):
    def along(x, w):
        return hlo.convolution(x, w, strides, SAME)

    monkeypatch.setattr(winograd, "tile_size", lambda *_: tile)
    computation = traced(along, "f32[1,14,40,35]", f"weight f32[{taps[0]},{taps[1]},35,27]")
    random = np.random.default_rng(0)
    clean, dense = (random.standard_normal(x.shape, np.float32) for x in computation.parameters)
    # An outlier in the first input channel then reaches only one output channel.
    narrow = dense.copy()
    narrow[:, :, 0, 1:] = 0
    for w, index, mark in itertools.product([dense, narrow], MARKS.values(), (-9999, 1e6, 1e20)):
        x = clean.copy()
        x[index] = mark
        error = abs(natively(computation, [x, w]) - exactly(x, w, along))
        assert (error <= 200 * EPSILON * exactly(abs(x) + 1, w != 0, along)).all(), (index, mark)
    clean[0, 5, 6, 7], clean[0, 9, 20, 0] = np.inf, np.nan
    found, expected = (run(computation, [clean, dense]) for run in (natively, evaluated))
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_a_filter_that_only_picks_channels_is_exact(monkeypatch):
    monkeypatch.setattr(winograd, "tile_size", lambda *_: 4)
    x, w = np.random.default_rng(0).normal(1e4, 1, (1, 12, 12, 32)).astype("f"), np.zeros((3, 3, 32, 32), "f")
    w[1, 1] = np.eye(32)
    np.testing.assert_array_equal(natively(traced(convolve, "f32[1,12,12,32]", "weight f32[3,3,32,32]"), [x, w]), x)


@pytest.mark.parametrize(
    ("x", "weight", "mean", "scale"),
    [(1e4, 1, 1e4, 30), (1e-30, 1e25, 0, 1e20), (1e30, 1e-25, 0, 1e-20), (2, 1, 1, np.inf)],
)
def test_a_shift_and_a_scale_after_a_product_round_as_written(x, weight, mean, scale):
    computation = traced(
        lambda x, w, m, s: (hlo.dot(x, w) - m) * s, "f32[9,20]", "weight f32[20,20]", *["weight f32[20]"] * 2
    )
    near = 1 + np.random.default_rng(0).standard_normal((11, 20), np.float32) / 10_000
    x, w, mean, scale = near[2:] * x, np.eye(20, dtype=np.float32) * weight, near[0] * mean, near[1] * scale
    np.testing.assert_array_equal(natively(computation, [x, w, mean, scale]), (x * w[0, 0] - mean) * scale)
