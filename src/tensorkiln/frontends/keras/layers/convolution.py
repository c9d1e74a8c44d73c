"""Convolutions, and the locally connected layers, whose kernels differ from place to place."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial, reduce
from typing import Literal

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.frontends.keras.emit import arrays, windows
from tensorkiln.frontends.keras.emit.products import einsum, matmul
from tensorkiln.frontends.keras.emit.shapes import Shape, known, product, window_count
from tensorkiln.frontends.keras.emit.tensors import Tensor, cast, constant, indices
from tensorkiln.frontends.keras.emit.windows import DataFormat, PerAxis, per_axis
from tensorkiln.frontends.keras.layers.activation import Activated
from tensorkiln.frontends.keras.layers.base import Conversion, for_each_rank, register


class Windowed(Activated):
    kernel_size: PerAxis
    strides: PerAxis = 1
    padding: Literal["valid", "same", "causal"] = "valid"
    data_format: DataFormat = None
    dilation_rate: PerAxis = 1

    @property
    def window(self) -> list[int]:
        return per_axis(self.kernel_size, self.rank)

    def conversion(self, name: str, stored: Mapping[str, Shape]) -> Conversion | None:
        """Mirrors Theano's kernels, since it convolves where TensorFlow correlates."""
        if self.context.backend != "theano" or not name.endswith("kernel"):
            return None
        return Conversion(self.weights[name].value.shape, partial(np.flip, axis=tuple(range(self.rank))))


@register(*for_each_rank("Conv{}D"))
class Convolution(Windowed):
    filters: int
    groups: int = 1

    def convolve(self, x: Tensor) -> Tensor:
        channels = x.shape[-1] and x.shape[-1] // self.groups
        kernel = self.weight("kernel", [*self.window, channels, self.filters])
        return windows.convolve(x, kernel, self.strides, self.padding, self.dilation_rate)

    def call(self, x: Tensor) -> Tensor:
        if self.groups != 1 and type(self) is not Convolution:
            raise InvalidArgumentError("it cannot have groups")
        x, axis = cast(x, self.dtype), -self.rank - 1
        return self.activate(windows.channels_last(x, self.data_format, lambda x: self.biased(self.convolve(x)), axis))


@register(*for_each_rank("Conv{}DTranspose"))
class Transposed(Convolution):
    padding: Literal["valid", "same"] = "valid"
    output_padding: PerAxis | None = None

    def convolve(self, x: Tensor) -> Tensor:
        kernel = self.weight("kernel", [*self.window, self.filters, x.shape[-1]])
        return windows.convolve_transposed(
            x, kernel, self.strides, self.padding, self.dilation_rate, self.output_padding
        )


@register("DepthwiseConv1D", "DepthwiseConv2D")
class Depthwise(Convolution):
    filters: int = 0
    depth_multiplier: int = 1

    def convolve(self, x: Tensor) -> Tensor:
        kernel = self.weight("depthwise_kernel", [*self.window, x.shape[-1], self.depth_multiplier])
        return windows.convolve(x, kernel, self.strides, self.padding, self.dilation_rate, is_depthwise=True)


@register("SeparableConv1D", "SeparableConv2D")
class Separable(Depthwise):
    def convolve(self, x: Tensor) -> Tensor:
        x = super().convolve(x)
        kernel = self.weight("pointwise_kernel", [*[1] * self.rank, x.shape[-1], self.filters])
        return windows.convolve(x, kernel, 1, "valid", 1)


@register("LocallyConnected1D", "LocallyConnected2D")
class LocallyConnected(Activated):
    filters: int
    kernel_size: PerAxis
    strides: PerAxis = 1
    padding: Literal["valid", "same"] = "valid"
    data_format: DataFormat = None
    implementation: int = 1

    def _connections(self, lengths: list[int]) -> tuple[list[int], Array]:
        """Returns the output's sizes, and which of the input's places each of its places sees."""
        counts, seen = [], []
        for length, width, stride in zip(
            lengths, per_axis(self.kernel_size, self.rank), per_axis(self.strides, self.rank)
        ):
            counts.append(count := window_count(length, width, stride, self.padding == "same") or 0)
            arrays.require_small(math.prod(counts) * math.prod(lengths) // 8)
            offsets = np.arange(length) - np.arange(count)[:, None] * stride + width // 2 * (self.padding == "same")
            seen.append((offsets >= 0) & (offsets < width))
        return counts, reduce(np.kron, seen)

    def call(self, x: Tensor) -> Tensor:
        is_first = self.data_format == "channels_first"
        whole = known(x.shape[1:], "the input's shape")
        channels, lengths = (whole[0], whole[1:]) if is_first else (whole[-1], whole[:-1])
        counts, connections = self._connections(lengths)
        shape = [self.filters, *counts] if is_first else [*counts, self.filters]
        if self.implementation == 1:
            y = self._by_patches(x, channels, connections)
            y = arrays.swap_axes(y, 1, 2) if is_first else y
        else:
            y = matmul(arrays.reshape(x, [-1, math.prod(whole)]), self._matrix(whole, shape, channels, connections))
        y = arrays.reshape(y, [arrays.size(x, 0), *shape])
        if self.use_bias:
            y += arrays.reshape(self.weight("bias", [*counts, self.filters]), shape)
        return self.activate(y)

    def _by_patches(self, x: Tensor, channels: int, connections: Array) -> Tensor:
        places = indices(np.nonzero(connections)[1].reshape(len(connections), -1))
        if self.data_format == "channels_first":
            patches = arrays.swap_axes(
                arrays.gather(arrays.reshape(x, [-1, channels, connections.shape[1]]), places, 2), 1, 2
            )
        else:
            patches = arrays.gather(arrays.reshape(x, [-1, connections.shape[1], channels]), places, 1)
        patches = arrays.reshape(patches, [-1, len(connections), depth := product(patches.shape[2:])])
        return einsum("bpd,pdf->bpf", patches, self.weight("kernel", [len(connections), depth, self.filters]))

    def _matrix(self, whole: list[int], shape: list[int], channels: int, connections: Array) -> Tensor:
        """Returns the kernel as that of a dense layer. Implementation 2 stores all of it, and 3 what is connected."""
        arrays.require_small(connections.size * channels * self.filters)
        mixing = np.ones((self.filters, channels), bool)
        is_connected = (
            np.kron(mixing, connections) if self.data_format == "channels_first" else np.kron(connections, mixing)
        )
        if self.implementation == 2:
            kernel = arrays.reshape(self.weight("kernel", whole + shape), is_connected.shape[::-1])
        else:
            places = np.maximum(np.cumsum(is_connected).reshape(is_connected.shape) - 1, 0)
            kernel = arrays.gather(self.weight("kernel", [int(is_connected.sum())]), indices(places.T.copy()))
        return arrays.where(constant(is_connected.T.copy()), kernel, 0)
