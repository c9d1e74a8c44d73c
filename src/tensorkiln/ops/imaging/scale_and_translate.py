"""ScaleAndTranslate, which is behind the antialiased and Lanczos methods of tf.image.resize."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from tensorkiln import hlo
from tensorkiln.dtypes import F32, REALS, Array
from tensorkiln.hlo import Value
from tensorkiln.ops.imaging.resize import SPACE, keys_cubic, output_size
from tensorkiln.ops.imaging.taps import Taps
from tensorkiln.ops.preconditions import require, require_choice, require_rank, require_shape
from tensorkiln.ops.registry import Lowerings

op = Lowerings(__name__)

_ATTRS = {"kernel_type": "lanczos3", "antialias": True}
_MIN_TOTAL_WEIGHT = 1000 * np.finfo(F32).tiny


class _Kernel(NamedTuple):
    radius: float
    weight: Callable[[Array], Array]  # of a distance


def _lanczos(radius: int, distance: Array) -> Array:
    return np.select([distance <= 1e-3, distance <= radius], [1, np.sinc(distance) * np.sinc(distance / radius)])


def _mitchell(distance: Array) -> Array:
    near, far = np.polyval([21, -36, 0, 16], distance), np.polyval([-7, 36, -60, 32], distance)
    return np.select([distance < 1, distance < 2], [near, far]) / 18


_KERNELS = {
    **{f"lanczos{radius}": _Kernel(radius, partial(_lanczos, radius)) for radius in (1, 3, 5)},
    "gaussian": _Kernel(1.5, lambda distance: np.exp(-2 * distance**2) * (distance < 1.5)),
    "box": _Kernel(1, lambda distance: np.heaviside(0.5 - distance, 0.5)),
    "triangle": _Kernel(1, lambda distance: np.maximum(1 - distance, 0)),
    "keyscubic": _Kernel(2, partial(keys_cubic, a=-0.5)),
    "mitchellcubic": _Kernel(2, _mitchell),
}


def _taps(kernel: _Kernel, inputs: int, outputs: int, scale: np.float32, shift: np.float32, antialias: bool) -> Taps:
    step = 1 / scale
    widening = max(step, np.float32(1)) if antialias else np.float32(1)
    reach = kernel.radius * widening
    centers = (np.arange(outputs, dtype=F32)[:, None] + 0.5) * step - step * shift
    inside = (centers >= 0) & (centers <= inputs)
    first = np.where(inside, np.clip(np.ceil(centers - reach - 0.5), 0, inputs - 1), 0)
    last = np.clip(np.floor(centers + reach - 0.5), 0, inputs - 1)
    positions = first + np.arange(min(2 * np.ceil(reach) + 1, inputs), dtype=F32)
    distance = np.abs((positions + 0.5 - centers) * (1 / widening))
    weights = np.where(inside & (positions <= last), kernel.weight(distance), 0)
    total = weights.sum(1, keepdims=True)
    weights = np.where(np.abs(total) >= _MIN_TOTAL_WEIGHT, weights / total, 0)
    return Taps.clamped(positions, weights, inputs, positions < inputs)


def _both_taps(
    images: Value, size: list[int], scale: Array, translation: Array, kernel_type: str, antialias: bool
) -> list[Taps]:
    require_choice("kernel_type", kernel_type.lower(), _KERNELS)
    require_shape("scale", scale, (2,))
    require_shape("translation", translation, (2,))
    require((scale > 0).all(), f"scale must be positive, but is {scale.tolist()}")
    kernel, axes = _KERNELS[kernel_type.lower()], zip(images.shape[1:3], size, scale, translation)
    with np.errstate(all="ignore"):
        return [_taps(kernel, inputs, outputs, factor, shift, antialias) for inputs, outputs, factor, shift in axes]


@op(
    "ScaleAndTranslate",
    inputs=["images: T", "size: int32", "scale: float32", "translation: float32"],
    outputs=["resized_images: float32"],
    attrs=_ATTRS,
    constants=["size", "scale", "translation"],
    T=REALS,
)
def scale_and_translate(
    images: Value, size: Array, scale: Array, translation: Array, *, kernel_type: str, antialias: bool
) -> Value:
    result = hlo.convert(images, F32)
    both = _both_taps(images, output_size(images, size), scale, translation, kernel_type, antialias)
    for axis, taps in zip(SPACE, both):
        result = taps.apply(result, axis)
    return result


@op(
    "ScaleAndTranslateGrad",
    inputs=["grads: T", "original_image: T", "scale: float32", "translation: float32"],
    outputs=["output: T"],
    attrs=_ATTRS,
    constants=["scale", "translation"],
    shape_only=["original_image"],
    T={F32},
)
def scale_and_translate_grad(
    grads: Value, original: Value, scale: Array, translation: Array, *, kernel_type: str, antialias: bool
) -> Value:
    require_rank("grads", grads, 4)
    size = output_size(original, np.array(grads.shape[1:3]))
    for axis, taps in zip(SPACE, _both_taps(original, size, scale, translation, kernel_type, antialias)):
        grads = taps.transposed(original.shape[axis]).apply(grads, axis)
    return grads
