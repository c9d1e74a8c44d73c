"""The FFT kernel, and the expansions that use it, with an open number of signals between guard pages."""

import numpy as np
import pytest
from support.backend_testing import assert_arrays_near, traced
from support.hlo_testing import random_arguments

from fuzz.checked_backend import TARGETS, CheckedBackend, Settings
from tensorkiln import dtypes, hlo
from tensorkiln.backends.cpu import CpuBackend
from tensorkiln.hlo.primitives import FftType
from tensorkiln.hlo.specialization import specialize

TOLERANCES = {"f32": 1e-6, "f64": 4e-15}
# Each radix first and later, and ends of rows that are no whole vector.
LENGTHS = [1, 2, 3, 4, 6, 7, 16, 18, 45, 77, 128, 200, 31 * 2, 4096]
# A product, Bluestein's algorithm, and a split of an even and of an odd length.
EXPANDED = [37 * 2, 211 * 2, 10000, 3**8]


def transforms(dtype, length, inner="", kinds=FftType):
    def build(x):
        real, imag = hlo.unstack(x, x.rank - 1)
        bins = [hlo.slice_axis(part, 1, 0, length // 2 + 1) for part in (real, imag)]
        parts = {FftType.RFFT: [real], FftType.IRFFT: bins}
        return [hlo.fft(parts.get(kind, [real, imag]), kind, 1, length) for kind in kinds]

    return traced(build, f"{dtype}[n0,{length},{inner},2]")


def check(computation, dtype, target="this CPU", counts=(0, 1, 3, 16, 37)):
    executable = CheckedBackend(Settings(target, arena="end")).compile(computation).bind([], [])
    for count in counts:
        fixed = specialize(computation, [count])
        arguments = random_arguments(fixed, count)
        assert_arrays_near(executable(arguments, None, (count,)), hlo.evaluate(fixed, arguments), TOLERANCES[dtype])


@pytest.mark.parametrize("length", LENGTHS + EXPANDED)
def test_rows(length):
    check(transforms("f32", length), "f32")


@pytest.mark.parametrize("length", [1, 10, 15, 512, 211])
def test_rows_in_float64(length):
    check(transforms("f64", length), "f64")


@pytest.mark.parametrize(("length", "inner"), [(1, "2"), (6, "3"), (9, "8"), (32, "3,7"), (211, "5"), (8400, "3")])
def test_columns(length, inner):
    check(transforms("f32", length, inner), "f32", counts=(0, 1, 3))


@pytest.mark.parametrize("target", TARGETS)
def test_every_width_of_vector(target):
    check(transforms("f32", 40), "f32", target)
    check(transforms("f64", 6, "19", [FftType.FFT]), "f64", target)


@pytest.mark.parametrize(("piece", "length"), [(1, 8), (6, 30), (6, 31), (20, 128)])
def test_frames_with_a_window_and_padding(piece, length):
    def build(x, window):
        grid = (x.shape[1] // 2, 5)
        frames = hlo.gather(x, [hlo.iota(dtypes.I32, grid, 0) * 2 + hlo.iota(dtypes.I32, grid, 1)], 1)
        windowed = hlo.reshape(frames, (3, grid[0], 5 * piece)) * window
        return hlo.fft([hlo.pad(windowed, 0.5, [0, 0, 0], [0, 0, length - 5 * piece])], FftType.RFFT, 2, length)

    check(traced(build, f"f32[3,n0,{piece}]", f"f32[{5 * piece}]"), "f32")


@pytest.mark.parametrize("length", [60, 422, 10000])
def test_a_result_depends_neither_on_the_other_signals_nor_on_the_threads(length):
    computation = transforms("f32", length, kinds=[FftType.RFFT, FftType.IFFT])
    (x,) = random_arguments(specialize(computation, [203]))
    x[[4, 6]] = np.nan
    alone = CpuBackend(threads=1).compile(computation).bind([], [])([x[5:6]], None, (1,))
    together = CpuBackend(threads=3).compile(computation).bind([], [])([x], None, (203,))
    assert [y.tobytes() for y in alone] == [y[5:6].tobytes() for y in together]
