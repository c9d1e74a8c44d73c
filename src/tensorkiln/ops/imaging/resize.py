"""Resizing. Positions are worked out in float32, as TensorFlow's are, since their rounding picks the pixels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import F32, FLOATS, REALS, Array
from tensorkiln.errors import ResourceExhaustedError
from tensorkiln.hlo import Value
from tensorkiln.ops.imaging.taps import Taps, along, take
from tensorkiln.ops.preconditions import require, require_rank, require_shape
from tensorkiln.ops.registry import Lowerings, Signature

op = Lowerings(__name__)

SPACE = (1, 2)
_MAX_SIDE = 1 << 24  # float32 counts no further
_CUBIC_STEPS = 1024
_ALIGNMENT = {"align_corners": False, "half_pixel_centers": False}
_RESIZE = Signature(inputs=["images: T", "size: int32"], constants=["size"], T=REALS)
_GRADIENT = Signature(
    inputs=["grads: float32", "original_image: T"],
    outputs=["output: T"],
    attrs=_ALIGNMENT,
    shape_only=["original_image"],
)


def output_size(images: Value, size: Array) -> list[int]:
    """Checks that `images` can be resampled to `size`, and returns that height and width."""
    require_rank("the images", images, 4)
    require_shape("size", size, (2,))
    require(size.min() > 0, f"size must be positive, but is {size.tolist()}")
    require(min(images.shape[1:3]) > 0, f"the images must have pixels, but have shape {list(images.shape)}")
    if size.max() > _MAX_SIDE:
        raise ResourceExhaustedError(f"size is {size.tolist()}, but a side may be {_MAX_SIDE} pixels at most")
    return size.tolist()


@dataclass(frozen=True)
class _Axis:
    """How the output's positions along one axis lie over the input's."""

    index: int
    inputs: int
    outputs: int
    align_corners: bool
    half_pixel_centers: bool

    @property
    def scale(self) -> np.float32:
        ends = int(self.align_corners and self.outputs > 1)
        return np.float32(self.inputs - ends) / np.float32(max(self.outputs - ends, 1))

    @property
    def centers(self) -> Array:
        return (np.arange(self.outputs, dtype=F32) + 0.5 * self.half_pixel_centers) * self.scale

    @property
    def sources(self) -> Array:
        return self.centers - 0.5 * self.half_pixel_centers


def _axes(inputs: Sequence[int], outputs: Sequence[int], align_corners: bool, half_pixel_centers: bool) -> list[_Axis]:
    require(not (align_corners and half_pixel_centers), "align_corners and half_pixel_centers cannot both be true")
    return [_Axis(*sizes, align_corners, half_pixel_centers) for sizes in zip(SPACE, inputs, outputs)]


def _resized_axes(images: Value, size: Array, align_corners: bool, half_pixel_centers: bool) -> list[_Axis]:
    outputs = output_size(images, size)
    require(images.shape[3] > 0, f"the images must have a channel, but have shape {list(images.shape)}")
    return _axes(images.shape[1:3], outputs, align_corners, half_pixel_centers)


def _nearest(axis: _Axis) -> Array:
    centers = axis.centers.astype(np.float64) + 0.5 * axis.align_corners
    return np.minimum(centers.astype(np.int32), axis.inputs - 1)


def _nearest_taps(axis: _Axis) -> Taps:
    return Taps.clamped(_nearest(axis)[:, None], np.ones((axis.outputs, 1), F32), axis.inputs)


def _linear_taps(axis: _Axis) -> Taps:
    lower, upper = np.floor(axis.sources), np.ceil(axis.sources)
    fraction = axis.sources - lower
    return Taps.clamped(np.stack([lower, upper], 1), np.stack([1 - fraction, fraction], 1), axis.inputs)


def _cubic_taps(axis: _Axis) -> Taps:
    lower = np.floor(axis.sources)[:, None]
    offsets = np.arange(-1, 3)
    # TensorFlow looks its weights up in a table, which rounds the distance.
    distance = np.abs(np.rint((axis.sources[:, None] - lower) * _CUBIC_STEPS) / _CUBIC_STEPS - offsets)
    weights = keys_cubic(distance, -0.5 if axis.half_pixel_centers else -0.75)
    positions = lower + offsets
    if axis.half_pixel_centers:
        weights *= (positions >= 0) & (positions < axis.inputs)
        weights /= weights.sum(1, keepdims=True)
    return Taps.clamped(positions, weights, axis.inputs)


def keys_cubic(distance: Array, a: float) -> Array:
    """Evaluates the cubic convolution kernel of Keys (1981), whose slope at distance 1 is `a`."""
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return np.select([distance < 1, distance < 2], [near, far])


def _area_taps(axis: _Axis) -> Taps:
    if not axis.scale:
        return _nearest_taps(axis)
    edges = np.arange(axis.outputs + 1, dtype=F32)[:, None] * axis.scale
    starts, stops = edges[:-1], edges[1:]
    positions = np.floor(starts) + np.arange((np.ceil(stops) - np.floor(starts)).max(), dtype=F32)
    overlap = np.minimum(positions + 1, stops) - np.maximum(positions, starts)
    overlap = np.where((positions < starts) & (positions + 1 > stops), axis.scale, overlap)
    return Taps.clamped(positions, overlap / axis.scale, axis.inputs, positions < np.ceil(stops))


def _resample(images: Value, axes: Sequence[_Axis], taps: Callable[[_Axis], Taps]) -> Value:
    result = hlo.convert(images, F32)
    for axis in axes:
        result = taps(axis).apply(result, axis.index)
    return result


def _spread_back(grads: Value, axes: Sequence[_Axis], taps: Callable[[_Axis], Taps]) -> Value:
    for axis in axes:
        grads = taps(axis).transposed(axis.inputs).apply(grads, axis.index)
    return grads


def _gradient_axes(grads: Value, original: Value, align_corners: bool, half_pixel_centers: bool) -> list[_Axis]:
    require_rank("grads", grads, 4)
    require_rank("original_image", original, 4)
    require_shape("grads", grads, (original.shape[0], *grads.shape[1:3], original.shape[3]))
    shapes = f"{list(grads.shape)} and {list(original.shape)}"
    require(min(grads.shape[1:3] + original.shape[1:3]) > 0, f"both images must have pixels, but have shapes {shapes}")
    return _axes(original.shape[1:3], grads.shape[1:3], align_corners, half_pixel_centers)


@op("ResizeNearestNeighbor", _RESIZE, outputs=["resized_images: T"], attrs=_ALIGNMENT)
def resize_nearest(images: Value, size: Array, *, align_corners: bool, half_pixel_centers: bool) -> Value:
    for axis in reversed(_resized_axes(images, size, align_corners, half_pixel_centers)):
        images = take(images, _nearest(axis), axis.index)
    return images


def interpolate(images: Value, size: Array, align_corners: bool, half_pixel_centers: bool) -> Value:
    """Resizes bilinearly, in the images' own type."""
    axes = _resized_axes(images, size, align_corners, half_pixel_centers)
    if all(axis.inputs == axis.outputs for axis in axes):
        return images
    for axis in reversed(axes):
        taps = _linear_taps(axis)
        lower, upper = (take(images, positions, axis.index) for positions in taps.positions.T)
        # Unlike a weighted sum, this keeps a flat region exactly flat.
        images = lower + (upper - lower) * along(taps.weights[:, 1], lower, axis.index)
    return images


@op("ResizeBilinear", _RESIZE, outputs=["resized_images: float32"], attrs=_ALIGNMENT)
def resize_bilinear(images: Value, size: Array, *, align_corners: bool, half_pixel_centers: bool) -> Value:
    return interpolate(hlo.convert(images, F32), size, align_corners, half_pixel_centers)


@op("ResizeBicubic", _RESIZE, outputs=["resized_images: float32"], attrs=_ALIGNMENT)
def resize_bicubic(images: Value, size: Array, *, align_corners: bool, half_pixel_centers: bool) -> Value:
    return _resample(images, _resized_axes(images, size, align_corners, half_pixel_centers), _cubic_taps)


@op("ResizeArea", _RESIZE, outputs=["resized_images: float32"], attrs={"align_corners": False})
def resize_area(images: Value, size: Array, *, align_corners: bool) -> Value:
    return _resample(images, _resized_axes(images, size, align_corners, False), _area_taps)


@op(
    "ResizeNearestNeighborGrad",
    inputs=["grads: T", "size: int32"],
    outputs=["output: T"],
    attrs=_ALIGNMENT,
    constants=["size"],
    T=REALS,
)
def resize_nearest_grad(grads: Value, size: Array, *, align_corners: bool, half_pixel_centers: bool) -> Value:
    axes = _axes(output_size(grads, size), grads.shape[1:3], align_corners, half_pixel_centers)
    return _spread_back(grads, axes, _nearest_taps)


@op("ResizeBilinearGrad", _GRADIENT, T=FLOATS)
def resize_bilinear_grad(grads: Value, original: Value, *, align_corners: bool, half_pixel_centers: bool) -> Value:
    axes = _gradient_axes(grads, original, align_corners, half_pixel_centers)
    return hlo.convert(_spread_back(grads, axes, _linear_taps), original.dtype)


@op("ResizeBicubicGrad", _GRADIENT, T={F32, dtypes.F64})
def resize_bicubic_grad(grads: Value, original: Value, *, align_corners: bool, half_pixel_centers: bool) -> Value:
    axes = _gradient_axes(grads, original, align_corners, half_pixel_centers)
    return _spread_back(hlo.convert(grads, original.dtype), axes, _cubic_taps)
