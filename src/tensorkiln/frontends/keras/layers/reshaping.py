"""The layers that reshape, pad, crop and repeat."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.errors import InvalidArgumentError
from tensorkiln.frontends.keras.emit import arrays, images, windows
from tensorkiln.frontends.keras.emit.images import Interpolation
from tensorkiln.frontends.keras.emit.shapes import product
from tensorkiln.frontends.keras.emit.tensors import Size, Tensor, cast
from tensorkiln.frontends.keras.emit.windows import DataFormat, PerAxis
from tensorkiln.frontends.keras.layers.base import Layer, for_each_rank, register

Margins = int | list[int | list[int]]


@register()
class Flatten(Layer):
    data_format: DataFormat = None

    def call(self, x: Tensor) -> Tensor:
        if self.data_format == "channels_first" and x.rank > 2:
            x = arrays.move_axis(x, 1, -1)
        count = product(x.shape[1:])
        return arrays.reshape(x, [arrays.size(x, 0), -1 if count is None else count])


@register()
class Reshape(Layer):
    target_shape: list[int]

    def call(self, x: Tensor) -> Tensor:
        count, rest = product(x.shape[1:]), product(size for size in self.target_shape if size >= 0)
        free = count // rest if count is not None and rest else -1
        return arrays.reshape(x, [arrays.size(x, 0), *(free if size < 0 else size for size in self.target_shape)])


@register()
class Permute(Layer):
    dims: list[int]

    def input_rank(self) -> int:
        return len(self.dims) + 1

    def call(self, x: Tensor) -> Tensor:
        return arrays.transpose(x, [0, *self.dims])


@register()
class RepeatVector(Layer):
    n: int

    def input_rank(self) -> int:
        return 2

    def call(self, x: Tensor) -> Tensor:
        return arrays.tile(arrays.expand_dims(x, 1), [1, self.n, 1])


class Bordering(Layer):
    data_format: DataFormat = None

    def margins(self, given: Margins) -> list[list[int]]:
        """Returns the widths before and after each axis of the input."""
        listed: Sequence[int | list[int]] = [given] * self.rank if isinstance(given, int) else given
        if self.rank == 1 and len(listed) == 2:
            listed = [[x for x in listed if isinstance(x, int)]]
        pairs = [[x, x] if isinstance(x, int) else x for x in listed]
        if len(pairs) != self.rank or any(len(pair) != 2 or min(pair) < 0 for pair in pairs):
            raise InvalidArgumentError(f"{given} must give two widths for each of {self.rank} axes")
        return [[0, 0], [0, 0], *pairs] if self.data_format == "channels_first" else [[0, 0], *pairs, [0, 0]]


@register(*for_each_rank("ZeroPadding{}D"))
class ZeroPadding(Bordering):
    padding: Margins = 1

    def call(self, x: Tensor) -> Tensor:
        return arrays.pad(x, self.margins(self.padding))


@register(*for_each_rank("Cropping{}D"))
class Cropping(Bordering):
    cropping: Margins

    def call(self, x: Tensor) -> Tensor:
        return x[tuple(slice(before or None, -after or None) for before, after in self.margins(self.cropping))]


@register(*for_each_rank("UpSampling{}D"))
class UpSampling(Layer):
    size: PerAxis = 2
    data_format: DataFormat = None
    interpolation: Interpolation = "nearest"

    def call(self, x: Tensor) -> Tensor:
        return windows.channels_last(x, self.data_format, self._enlarge)

    def _enlarge(self, x: Tensor) -> Tensor:
        factors = windows.per_axis(self.size, self.rank)
        if self.rank == 2:
            size: list[Size] = [arrays.size(x, axis) * factor for axis, factor in enumerate(factors, 1)]
            # Keras 2.3 and earlier used TensorFlow 1's interpolation, which aligns the pixels' corners.
            is_centered = self.interpolation == "nearest" or not self.context.is_multi_backend
            return cast(images.resize(x, size, self.interpolation, half_pixel_centers=is_centered), x.dtype)
        for axis, factor in enumerate(factors, 1):
            x = arrays.repeat(x, factor, axis)
        return x
