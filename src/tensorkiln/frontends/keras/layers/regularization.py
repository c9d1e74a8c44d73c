"""The layers that act only in training: dropout, noise and the augmentation of images."""

from __future__ import annotations

import re

from tensorkiln.errors import UnimplementedError
from tensorkiln.frontends.keras.emit import arrays
from tensorkiln.frontends.keras.emit.tensors import Size, Tensor, cast, indices, op
from tensorkiln.frontends.keras.emit.windows import DataFormat
from tensorkiln.frontends.keras.layers.base import Layer, for_each_rank, register

_AUGMENTATIONS = (
    "Brightness ColorDegeneration ColorJitter Contrast ElasticTransform Erasing Flip GaussianBlur Grayscale Height Hue "
    "Invert Perspective Posterization Rotation Saturation Sharpness Shear Translation Width Zoom"
)


def require_inference(layer: Layer) -> None:
    if layer.context.is_training:
        raise UnimplementedError("the model calls it with training=True, which is not supported for this layer")


@register("Dropout", *for_each_rank("SpatialDropout{}D"))
class Dropout(Layer):
    rate: float = 0.0
    noise_shape: list[int | None] | None = None
    data_format: DataFormat = None
    keeps_mask = True
    may_store_more = True

    def call(self, x: Tensor) -> Tensor:
        if not (self.context.is_training and self.rate):
            return x
        shape: list[Size] = [given or size for given, size in zip(self.noise_shape or [None] * x.rank, arrays.sizes(x))]
        if self.spec.kind != "Dropout":
            kept = (0, 1 if self.data_format == "channels_first" else x.rank - 1)
            shape = [size if axis in kept else 1 for axis, size in enumerate(arrays.sizes(x))]
        is_kept = op("RandomUniform", indices(shape), dtype=x.dtype) >= self.rate
        return arrays.where(is_kept, x / (1 - self.rate), 0)


@register()
class ActivityRegularization(Layer):
    keeps_mask = True
    irrelevant = re.compile("l1|l2")

    def call(self, x: Tensor) -> Tensor:
        return x


@register("AlphaDropout", "GaussianDropout", "GaussianNoise")
class Noise(Layer):
    keeps_mask = True
    may_store_more = True
    irrelevant = re.compile("rate|noise_shape|stddev")

    def call(self, x: Tensor) -> Tensor:
        require_inference(self)
        return x


@register(*(f"Random{name}" for name in _AUGMENTATIONS.split()))
@register("AugMix", "CutMix", "Equalization", "MixUp", "Mosaic", "RandAugment", "Solarization")
class Augmentation(Layer):
    may_store_more = True
    irrelevant = re.compile(".*")

    def call(self, x: Tensor) -> Tensor:
        require_inference(self)
        return cast(x, self.dtype)
