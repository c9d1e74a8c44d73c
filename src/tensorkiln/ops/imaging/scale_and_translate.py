"""ScaleAndTranslate, which is behind the antialiased and Lanczos methods of tf.image.resize."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tensorkiln import hlo
from tensorkiln.dtypes import F32, I32, REALS, Array
from tensorkiln.hlo import Dim, Value
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.imaging.resize import SPACE, keys_cubic, output_size
from tensorkiln.ops.imaging.taps import Filter, Taps
from tensorkiln.ops.preconditions import require_choice, require_rank, require_shape
from tensorkiln.ops.registry import Lowerings
from tensorkiln.ops.special.numerics import polynomial

op = Lowerings(__name__)

_ATTRS = {"kernel_type": "lanczos3", "antialias": True}
_MIN_TOTAL_WEIGHT = 1000 * float(np.finfo(F32).tiny)


class _Kernel(NamedTuple):
    radius: float
    weight: Callable[[Value], Value]  # of a distance


def _lanczos(radius: int, distance: Value) -> Value:
    angle = math.pi * distance
    lobes = radius * hlo.sin(angle) * hlo.sin(angle / radius) / (angle * angle)
    return hlo.select(distance <= 1e-3, 1, hlo.select(distance <= radius, lobes, 0))


def _mitchell(distance: Value) -> Value:
    near, far = polynomial(distance, [16, 0, -36, 21]), polynomial(distance, [32, -60, 36, -7])
    return hlo.select(distance < 1, near, hlo.select(distance < 2, far, 0)) / 18


_KERNELS = {
    **{f"lanczos{radius}": _Kernel(radius, partial(_lanczos, radius)) for radius in (1, 3, 5)},
    "gaussian": _Kernel(1.5, lambda distance: hlo.select(distance < 1.5, hlo.exp(-2 * distance * distance), 0)),
    "box": _Kernel(1, lambda distance: hlo.select(hlo.equal(distance, 0.5), 0.5, hlo.convert(distance < 0.5, F32))),
    "triangle": _Kernel(1, lambda distance: hlo.maximum(1 - distance, 0)),
    "keyscubic": _Kernel(2, partial(keys_cubic, a=-0.5)),
    "mitchellcubic": _Kernel(2, _mitchell),
}


def _filter(kernel: _Kernel, inputs: Dim, outputs: Dim, scale: Value, shift: Value, antialias: bool) -> Filter:
    step = 1 / scale
    widening = hlo.maximum(step, 1) if antialias else hlo.constant(1, F32)
    reach = kernel.radius * widening
    centers = (hlo.iota(F32, (outputs, 1)) + 0.5) * step - step * shift
    inside = (centers >= 0) & (centers <= inputs)
    first = hlo.select(inside, hlo.clamp(hlo.ceil(centers - reach - 0.5), 0, inputs - 1), 0)
    last = hlo.clamp(hlo.floor(centers + reach - 0.5), 0, inputs - 1)

    def taps(k: Value) -> Taps:
        positions = first + hlo.convert(k, F32)
        distance = abs((positions + 0.5 - centers) * (1 / widening))
        weights = hlo.select(inside & (positions <= last), kernel.weight(distance), 0)
        return Taps.clamped(positions, weights, inputs, positions < inputs)

    count = hlo.convert(2 * hlo.ceil(reach) + 1, I32)
    # Taps past the last input are unused, so leaving them in costs only time.
    count = hlo.minimum(count, inputs) if antialias or isinstance(inputs, int) else count
    return Filter(inputs, count, taps).normalized(_MIN_TOTAL_WEIGHT)


def _filters(
    images: Value, size: Sequence[Dim], scale: Value, translation: Value, context: LoweringContext
) -> list[Filter]:
    kernel_type, antialias = context.node.attrs["kernel_type"].lower(), context.node.attrs["antialias"]
    require_choice("kernel_type", kernel_type, _KERNELS)
    require_shape("scale", scale, (2,))
    require_shape("translation", translation, (2,))
    scales, shifts = (
        hlo.unstack(x if (known := context.known(x)) is None else hlo.constant(known)) for x in (scale, translation)
    )
    hlo.check((scales[0] > 0) & (scales[1] > 0), "scale must be positive, but is [", scales[0], ", ", scales[1], "]")
    axes = zip(images.shape[1:3], size, scales, shifts)
    return [_filter(_KERNELS[kernel_type], *axis, antialias) for axis in axes]


@op(
    "ScaleAndTranslate",
    inputs=["images: T", "size: int32", "scale: float32", "translation: float32"],
    outputs=["resized_images: float32"],
    attrs=_ATTRS,
    constants=["size"],
    sizes=["size"],
    T=REALS,
)
def scale_and_translate(
    images: Value, size: Array, scale: Value, translation: Value, *, context: LoweringContext
) -> Value:
    result = hlo.convert(images, F32)
    for axis, resampling in zip(SPACE, _filters(images, output_size(images, size), scale, translation, context)):
        result = resampling.apply(result, axis)
    return result


@op(
    "ScaleAndTranslateGrad",
    inputs=["grads: T", "original_image: T", "scale: float32", "translation: float32"],
    outputs=["output: T"],
    attrs=_ATTRS,
    shape_only=["original_image"],
    T={F32},
)
def scale_and_translate_grad(
    grads: Value, original: Value, scale: Value, translation: Value, *, context: LoweringContext
) -> Value:
    require_rank("grads", grads, 4)
    size = output_size(original, np.array(grads.shape[1:3]))
    for axis, resampling in zip(SPACE, _filters(original, size, scale, translation, context)):
        grads = resampling.spread_back(grads, axis)
    return grads
