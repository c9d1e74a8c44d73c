"""Resizes and crops images, whose last axes are height, width and channels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypeAlias

from tensorkiln.dtypes import F32
from tensorkiln.frontends.keras.emit import arrays
from tensorkiln.frontends.keras.emit.tensors import Size, Tensor, cast, constant, indices, op

Interpolation: TypeAlias = Literal[
    "area", "bicubic", "bilinear", "gaussian", "lanczos3", "lanczos5", "mitchellcubic", "nearest"
]

_OPS = {"area": "ResizeArea", "bicubic": "ResizeBicubic", "bilinear": "ResizeBilinear"}
_KERNELS = {"bicubic": "keyscubic", "bilinear": "triangle"}


def resize(
    x: Tensor, size: object, method: Interpolation, antialias: bool = False, half_pixel_centers: bool = True
) -> Tensor:
    """Resizes as tf.image.resize does."""
    if x.rank == 3:
        return arrays.squeeze(resize(arrays.expand_dims(x, 0), size, method, antialias, half_pixel_centers), 0)
    target = indices(size)
    if method == "nearest":
        return op("ResizeNearestNeighbor", x, target, half_pixel_centers=half_pixel_centers)
    if method == "area":
        return op(_OPS[method], x, target)
    if method in _OPS and not antialias:
        return op(_OPS[method], x, target, half_pixel_centers=half_pixel_centers)
    scale = cast(target, F32) / cast(indices(arrays.sizes(x)[1:3]), F32)
    kernel = _KERNELS.get(method, method)
    return op("ScaleAndTranslate", x, target, scale, constant([0.0, 0.0]), kernel_type=kernel, antialias=antialias)


def _height_and_width(x: Tensor) -> list[Size]:
    return [arrays.size(x, -3), arrays.size(x, -2)]


def _in_proportion(x: Tensor, height: int, width: int) -> list[Size]:
    """Returns the height that would suit the image's width, and the width that would suit its height."""
    rows, columns = _height_and_width(x)
    return [columns * height // width, rows * width // height]


def crop_center(x: Tensor, size: Sequence[Size]) -> Tensor:
    starts = [(whole - part) // 2 for whole, part in zip(_height_and_width(x), size)]
    batch = x.rank - 3
    return op("Slice", x, indices([*[0] * batch, *starts, 0]), indices([*[-1] * batch, *size, -1]))


def crop_to_proportions(x: Tensor, height: int, width: int) -> Tensor:
    pairs = zip(_height_and_width(x), _in_proportion(x, height, width))
    return crop_center(x, [arrays.clip(suited, 1, whole) for whole, suited in pairs])


def pad_to_proportions(x: Tensor, height: int, width: int, value: float) -> Tensor:
    pairs = zip(_height_and_width(x), _in_proportion(x, height, width))
    margins = [[arrays.maximum(suited - whole, 0) // 2] * 2 for whole, suited in pairs]
    return arrays.pad(x, [*[[0, 0]] * (x.rank - 3), *margins, [0, 0]], value=value)
