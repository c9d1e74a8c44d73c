"""The layers that make spectrograms."""

from __future__ import annotations

import math
import re
from typing import Literal

import numpy as np

from tensorkiln.dtypes import C64, F32, Array
from tensorkiln.frontends.keras.emit import arrays, windows
from tensorkiln.frontends.keras.emit.products import matmul
from tensorkiln.frontends.keras.emit.tensors import Tensor, binary, cast, constant, indices, op
from tensorkiln.frontends.keras.emit.windows import DataFormat
from tensorkiln.frontends.keras.layers.base import Layer, register
from tensorkiln.frontends.keras.layers.normalization import EPSILON


def _mel(hertz: Array) -> Array:
    return 1127 * np.log1p(hertz / 700)


@register()
class MelSpectrogram(Layer):
    fft_length: int = 2048
    sequence_stride: int = 512
    sequence_length: int | None = None
    window: Literal["hann", "hamming"] | list[float] | None = "hann"
    sampling_rate: float = 16000
    num_mel_bins: int = 128
    min_freq: float = 20.0
    max_freq: float | None = None
    power_to_db: bool = True
    top_db: float = 80.0
    mag_exp: float = 2.0
    min_power: float = 1e-10
    ref_power: float = 1.0

    def _window(self) -> Array:
        if self.window is None:
            return np.ones(self.fft_length)
        length = min(self.sequence_length or self.fft_length, self.fft_length)
        values = np.array(self.window)
        if isinstance(self.window, str):  # TensorFlow makes only a window of even length periodic.
            mean = 0.5 if self.window == "hann" else 0.54
            values = mean - (1 - mean) * np.cos(2 * np.pi * np.arange(length) / max(length - length % 2, 1))
        spare = self.fft_length - length
        return np.pad(values, (spare // 2, spare - spare // 2))

    def _filters(self) -> Array:
        """Returns a triangle for each band, from the centre of the one below to that of the one above."""
        bins = _mel(np.linspace(0, self.sampling_rate / 2, self.fft_length // 2 + 1))[:, None]
        low, high = _mel(np.array([self.min_freq, self.max_freq or self.sampling_rate // 2]))
        edges = np.linspace(low, high, self.num_mel_bins + 2)
        rising, falling = (bins - edges[:-2]) / np.diff(edges)[:-1], (edges[2:] - bins) / np.diff(edges)[1:]
        return np.asarray(np.maximum(0, np.minimum(rising, falling)))

    def call(self, x: Tensor) -> Tensor:
        arrays.require_small(self.fft_length * (abs(self.num_mel_bins) + 2))
        x = arrays.pad_axis(cast(x, F32), -1, self.fft_length // 2, self.fft_length // 2, "reflect")
        starts = arrays.arange(0, arrays.size(x, -1) - (self.fft_length - 1), self.sequence_stride)
        frames = arrays.gather(x, starts[:, None] + arrays.arange(self.fft_length), x.rank - 1)
        shape = (*frames.shape[:-1], self.fft_length // 2 + 1)
        spectra = op(
            "RFFT", frames * constant(self._window(), F32), indices([self.fft_length]), Tcomplex=C64, gives=[shape]
        )
        y = matmul(binary("Pow", op("ComplexAbs", spectra), self.mag_exp), constant(self._filters(), F32))
        if self.power_to_db:
            reference = 10 * math.log10(max(abs(self.ref_power), self.min_power))
            y = op("Log", arrays.maximum(y, self.min_power)) * (10 / math.log(10)) - reference
            y = arrays.maximum(y, arrays.reduce("Max", y) - self.top_db)
        return cast(arrays.swap_axes(y, -1, -2), self.dtype)


@register()
class STFTSpectrogram(Layer):
    mode: Literal["log", "magnitude", "psd", "real", "imag", "angle", "stft"] = "log"
    frame_length: int = 256
    frame_step: int | None = None
    fft_length: int | None = None
    padding: Literal["valid", "same"] = "valid"
    expand_dims: bool = False
    data_format: DataFormat = None
    irrelevant = re.compile("window|periodic|scaling")  # They are in the kernels.

    def call(self, x: Tensor) -> Tensor:
        is_first = self.data_format == "channels_first"
        batch, channels, length = arrays.sizes(x := x if is_first else arrays.swap_axes(x, 1, 2))
        y = self._spectra(arrays.reshape(x, [batch * channels, length, 1]))
        y = arrays.reshape(y, [batch, channels, *arrays.sizes(y)[1:]])
        if self.expand_dims:
            return y if is_first else arrays.move_axis(y, 1, -1)
        y = arrays.reshape(arrays.swap_axes(y, 1, 2), [batch, arrays.size(y, 2), channels * arrays.size(y, 3)])
        return arrays.swap_axes(y, 1, 2) if is_first else y

    def _spectra(self, signals: Tensor) -> Tensor:
        def part(name: str) -> Tensor:
            bins = (self.fft_length or 1 << (self.frame_length - 1).bit_length()) // 2 + 1
            kernel = self.weight(f"{name}_kernel", [self.frame_length, 1, bins])
            return windows.convolve(signals, kernel, self.frame_step or self.frame_length // 2, self.padding, 1)

        if self.mode in ("real", "imag"):
            return part(self.mode)
        real, imaginary = part("real"), part("imag")
        power = op("Square", real) + op("Square", imaginary)
        match self.mode:
            case "angle":
                return binary("Atan2", imaginary, real)
            case "stft":
                return arrays.concat([real, imaginary], -1)
            case "psd":
                return power + arrays.pad_axis(power[..., 1:-1], -1, 1, 1)
        magnitude = op("Sqrt", arrays.maximum(power, EPSILON))
        return magnitude if self.mode == "magnitude" else op("Log", magnitude)
