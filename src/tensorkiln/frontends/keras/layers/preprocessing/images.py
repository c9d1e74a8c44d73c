"""The layers that prepare images."""

from __future__ import annotations

import re
from typing import Literal

from tensorkiln.frontends.keras.emit import arrays, control, images, windows
from tensorkiln.frontends.keras.emit.images import Interpolation
from tensorkiln.frontends.keras.emit.tensors import Tensor, cast, constant, indices
from tensorkiln.frontends.keras.emit.windows import DataFormat
from tensorkiln.frontends.keras.layers.base import Layer, register
from tensorkiln.frontends.keras.layers.regularization import require_inference


@register()
class Rescaling(Layer):
    scale: object
    offset: object = 0.0

    def call(self, x: Tensor) -> Tensor:
        y = cast(x, self.dtype) * constant(self.scale, self.dtype) + constant(self.offset, self.dtype)
        return y.with_mask(None if self.context.is_keras2 else x.mask)


class ImageLayer(Layer):
    data_format: DataFormat = None
    irrelevant = re.compile("bounding_box_format")

    def input_rank(self) -> int:
        return 4

    def transform(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def call(self, x: Tensor) -> Tensor:
        return cast(windows.channels_last(cast(x, self.dtype), self.data_format, self.transform, -3), self.dtype)


class Sizing(ImageLayer):
    height: int
    width: int

    def fitted(self, x: Tensor) -> Tensor:
        """Crops to the wanted proportions, and resizes."""
        cropped = images.crop_to_proportions(x, self.height, self.width)
        return cast(images.resize(cropped, [self.height, self.width], "bilinear"), self.dtype)


@register()
class Resizing(Sizing):
    interpolation: Interpolation = "bilinear"
    crop_to_aspect_ratio: bool = False
    pad_to_aspect_ratio: bool = False
    fill_mode: Literal["constant"] = "constant"
    fill_value: float = 0.0
    antialias: bool = False

    def transform(self, x: Tensor) -> Tensor:
        if self.crop_to_aspect_ratio:
            x = images.crop_to_proportions(x, self.height, self.width)
        elif self.pad_to_aspect_ratio:
            x = images.pad_to_proportions(x, self.height, self.width, self.fill_value)
        return images.resize(x, [self.height, self.width], self.interpolation, self.antialias)


@register()
class CenterCrop(Sizing):
    def transform(self, x: Tensor) -> Tensor:
        def cropped(x: Tensor) -> Tensor:
            return images.crop_center(x, [self.height, self.width])

        rows, columns = x.shape[-3:-1]
        if rows is not None and columns is not None:
            return cropped(x) if rows >= self.height and columns >= self.width else self.fitted(x)
        is_large = arrays.reduce("All", indices(arrays.sizes(x)[-3:-1]) >= [self.height, self.width])
        return control.choose(is_large, x, cropped, self.fitted)


@register()
class RandomCrop(Sizing):
    may_store_more = True

    def transform(self, x: Tensor) -> Tensor:
        require_inference(self)
        return self.fitted(x) if self.context.is_keras2 else x


@register()
class AutoContrast(ImageLayer):
    value_range: list[float] | None = None

    def transform(self, x: Tensor) -> Tensor:
        start, stop = self.value_range or (0, 255)
        low, high = (arrays.reduce(kind, x, [-3, -2], True) for kind in ("Min", "Max"))
        stretched = arrays.clip((x - low) / (high - low), 0, 1) * (stop - start) + start
        return arrays.where(high > low, stretched, x)
