"""Spectrograms and mel cepstra. TensorFlow computes both in float64, and quiet bands show the difference."""

from __future__ import annotations

import math

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import F32, F64, I32, Array
from tensorkiln.errors import ResourceExhaustedError
from tensorkiln.hlo import Value
from tensorkiln.hlo.primitives import FftType
from tensorkiln.hlo.sizes import identical, natural, power_of_two
from tensorkiln.ops.preconditions import require, require_rank, require_shape
from tensorkiln.ops.registry import Lowerings

op = Lowerings(__name__)

_QUIETEST_BAND = 1e-12
_MAX_BANDS = 1 << 12
_LONG_WINDOW = 1 << 16


@op("AudioSpectrogram", inputs=["input: float32"], outputs=["spectrogram: float32"], attrs={"magnitude_squared": False})
def audio_spectrogram(audio: Value, *, window_size: int, stride: int, magnitude_squared: bool) -> Value:
    require_rank("the input", audio, 2)
    require(window_size > 1 and stride > 0, f"window_size must exceed 1 and stride 0, not {window_size} and {stride}")
    samples, channels = audio.shape
    frames, length = natural((samples - window_size) // stride + 1), power_of_two(window_size)
    # The tables of a very long window are made only once there is a frame for them.
    if identical(frames * channels, 0) or (window_size > _LONG_WINDOW and not frames * channels):
        return hlo.zeros((channels, frames, length // 2 + 1), F32)
    grid = (frames, window_size)
    positions = hlo.iota(I32, grid, 0) * min(stride, dtypes.highest(I32)) + hlo.iota(I32, grid, 1)
    framed = hlo.gather(hlo.transpose(audio, (1, 0)), [positions], 1)
    windowed = hlo.convert(framed, F64) * np.hanning(window_size + 1)[:-1]
    padded = hlo.pad(windowed, 0, [0, 0, 0], [0, 0, length - window_size])
    real, imag = hlo.unstack(hlo.fft([padded], FftType.RFFT, 2, length), 3)
    power = hlo.convert(real * real + imag * imag, F32)
    return power if magnitude_squared else hlo.sqrt(power)


def _mel(hertz: Array | float) -> Array:
    return 1127 * np.log1p(np.asarray(hertz) / 700)


def _triangles(hertz: Array, low: float, high: float, bands: int) -> Array:
    """Returns the share of each frequency in each band."""
    position = (_mel(hertz) - _mel(low)) / (_mel(high) - _mel(low)) * (bands + 1)
    return np.maximum(1 - np.abs(position[:, None] - np.arange(1, bands + 1)), 0)


@op(
    "Mfcc",
    inputs=["spectrogram: float32", "sample_rate: int32"],
    outputs=["output: float32"],
    attrs={
        "upper_frequency_limit": 4000.0,
        "lower_frequency_limit": 20.0,
        "filterbank_channel_count": 40,
        "dct_coefficient_count": 13,
    },
    constants=["sample_rate"],
)
def mfcc(
    spectrogram: Value,
    sample_rate: Array,
    *,
    upper_frequency_limit: float,
    lower_frequency_limit: float,
    filterbank_channel_count: int,
    dct_coefficient_count: int,
) -> Value:
    low, high = lower_frequency_limit, upper_frequency_limit
    bands, kept = filterbank_channel_count, dct_coefficient_count
    require_rank("spectrogram", spectrogram, 3)
    require_shape("sample_rate", sample_rate, ())
    channels, frames, bins = spectrogram.shape
    require(bins > 1 and sample_rate > 0, f"needs 2 or more bins and a positive rate, not {bins} and {sample_rate}")
    require(0 <= low < high < math.inf, f"the frequency limits must rise from 0 or more, but are {low} and {high}")
    require(0 < kept <= bands, f"dct_coefficient_count is {kept}, but must be from 1 to the {bands} channels")
    if bands > _MAX_BANDS:
        raise ResourceExhaustedError(f"filterbank_channel_count is {bands}, but may be {_MAX_BANDS} at most")
    spacing = 0.5 * int(sample_rate) / (int(bins) - 1)
    stop = int(high / spacing) + 1
    if stop > bins:  # TensorFlow only logs that the spectrogram ends below the upper limit
        return hlo.zeros((channels, frames, kept), F32)
    start = min(int(1.5 + low / spacing), stop)
    power = hlo.slice_axis(hlo.reshape(spectrogram, (channels * frames, bins)), 1, start, stop)
    filters = hlo.constant(_triangles(np.arange(start, stop) * spacing, low, high, bands))
    loudness = hlo.log(hlo.maximum(hlo.dot(hlo.sqrt(hlo.convert(power, F64)), filters), _QUIETEST_BAND))
    cosines = math.sqrt(2 / bands) * np.cos(np.pi / bands * np.outer(np.arange(bands) + 0.5, np.arange(kept)))
    return hlo.reshape(hlo.convert(hlo.dot(loudness, hlo.constant(cosines)), F32), (channels, frames, kept))
