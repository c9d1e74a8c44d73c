"""The `fft` primitive, and its expansion."""

import numpy as np
import pytest
from support.backend_testing import traced
from support.hlo_testing import assert_equivalent, assert_unchanged

from tensorkiln import hlo
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.hlo.parser import parse
from tensorkiln.hlo.passes.fft import FftLimits, expand_fft
from tensorkiln.hlo.primitives import Fft, FftType
from tensorkiln.hlo.printer import to_text

TEXT = """\
v0 = f32[{n0},4] parameter(0)
ROOT v1 = f32[{n0},3,2] fft(v0), axis=1, kind="rfft", length=4
"""


def transform(kind, length, dtype="f64"):
    shape = f"{dtype}[n0,{length // 2 + 1 if kind is FftType.IRFFT else length},2]"
    return traced(lambda *parts: hlo.fft(parts, kind, 1, length), *[shape] * (1 if kind is FftType.RFFT else 2))


def test_text_reads_back():
    assert to_text(parse(TEXT)) == TEXT
    assert parse(TEXT).results[0].kind is FftType.RFFT


@pytest.mark.parametrize(
    ("kind", "parts", "expected"),
    [
        (FftType.FFT, [[0, 1, 0, 0], [2, 0, 0, 0]], [[1, 2], [0, 1], [-1, 2], [0, 3]]),
        (FftType.IFFT, [[1, 0, -1, 0], [2, 1, 2, 3]], [[0, 2], [1, 0], [0, 0], [0, 0]]),
        (FftType.RFFT, [[1, 2, 3, 4]], [[10, 0], [-2, 2], [-2, 0]]),
        (FftType.IRFFT, [[10, -2, -2], [7, 2, 7]], [1, 2, 3, 4]),
    ],
)
def test_known_answers(kind, parts, expected):
    computation = traced(lambda *xs: hlo.fft(xs, kind, 0, 4), *[f"f32[{len(parts[0])}]"] * len(parts))
    assert hlo.evaluate(computation, [np.float32(x) for x in parts])[0].tolist() == expected


@pytest.mark.parametrize(
    ("kind", "types"),
    [
        (FftType.FFT, ["f32[4]"]),
        (FftType.FFT, ["f32[4]", "f64[4]"]),
        (FftType.RFFT, ["f16[4]"]),
        (FftType.RFFT, ["f32[4,n0]"]),
        (FftType.IRFFT, ["f32[4]", "f32[4]"]),
    ],
)
def test_operands_that_do_not_fit_are_refused(kind, types):
    with pytest.raises(InvalidArgumentError, match=f"cannot take an {kind} of length 4"):
        traced(lambda *parts: hlo.fft(parts, kind, 0, 4), *types)


@pytest.mark.parametrize("limits", [None, FftLimits(longest=256, largest_prime=5)])
@pytest.mark.parametrize("length", [1, 2, 7, 60, 17 * 19, 211, 2 * 223, 1000])
@pytest.mark.parametrize("kind", FftType)
def test_only_transforms_within_the_limits_remain(kind, length, limits):
    original = transform(kind, length)
    expanded = expand_fft(original, limits)
    assert all(limits and limits.allow(x.points) for x in expanded.instructions if isinstance(x, Fft))
    assert_equivalent(original, expanded, sizes=[3])


def test_a_transform_within_the_limits_stays():
    assert_unchanged(lambda computation: expand_fft(computation, FftLimits(longest=2, largest_prime=2)), TEXT)
