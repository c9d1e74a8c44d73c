"""Resizing. Positions are worked out in float32, as TensorFlow's are, since their rounding picks the pixels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import F32, FLOATS, I32, I64, REALS, Array, DType
from tensorkiln.errors import ResourceExhaustedError
from tensorkiln.hlo import Dim, Shape, Value
from tensorkiln.hlo.sizes import at_most, exact_quotient, identical
from tensorkiln.hlo.types import replaced
from tensorkiln.ops.imaging.taps import Filter, Taps, along, folded, repeated, take
from tensorkiln.ops.preconditions import require, require_rank, require_shape
from tensorkiln.ops.registry import Lowerings, Signature
from tensorkiln.ops.rounding import round_half_up
from tensorkiln.support.records import dataclass

op = Lowerings(__name__)

SPACE = (1, 2)
_MAX_SIDE = 1 << 24  # float32 counts no further
_CUBIC_STEPS = 1024
_MAX_PERIOD = 4  # beyond it, the phases no longer fuse into one kernel
_ALIGNMENT = {"align_corners": False, "half_pixel_centers": False}
_RESIZE = Signature(inputs=["images: T", "size: int32"], constants=["size"], sizes=["size"], T=REALS)
_GRADIENT = Signature(
    inputs=["grads: float32", "original_image: T"],
    outputs=["output: T"],
    attrs=_ALIGNMENT,
    shape_only=["original_image"],
)


def has_pixels(shape: Shape) -> bool:
    return all(size > 0 for size in shape[1:3])


def output_size(images: Value, size: Array) -> list[Dim]:
    """Checks that `images` can be resampled to `size`, and returns that height and width."""
    require_rank("the images", images, 4)
    require_shape("size", size, (2,))
    sides: list[Dim] = size.tolist()
    require(all(side > 0 for side in sides), f"size must be positive, but is {sides}")
    require(has_pixels(images.shape), f"the images must have pixels, but have shape {list(images.shape)}")
    if any(side > _MAX_SIDE for side in sides):
        raise ResourceExhaustedError(f"size is {sides}, but a side may be {_MAX_SIDE} pixels at most")
    return sides


@dataclass(frozen=True)
class _Axis:
    """How the output's positions along one axis lie over the input's. Each position is a row of a column."""

    index: int
    inputs: Dim
    outputs: Dim
    align_corners: bool
    half_pixel_centers: bool

    @property
    def scale(self) -> Value:
        inputs, outputs = hlo.constant(self.inputs, I64), hlo.constant(self.outputs, I64)
        ends = hlo.convert(outputs > 1, I64) if self.align_corners else 0
        return hlo.convert(inputs - ends, F32) / hlo.convert(outputs - ends, F32)

    @property
    def counts(self) -> Value:
        return hlo.iota(F32, (self.outputs, 1))

    @property
    def centers(self) -> Value:
        return (self.counts + 0.5 if self.half_pixel_centers else self.counts) * self.scale

    @property
    def sources(self) -> Value:
        return self.centers - 0.5 if self.half_pixel_centers else self.centers

    @property
    def period(self) -> int | None:
        """Finds the number of outputs for each input, if every input's lie alike. Only a power of 2 divides exactly."""
        times = exact_quotient(self.outputs, self.inputs)
        is_exact = isinstance(times, int) and times.bit_count() == 1 and (times == 1 or not self.align_corners)
        return times if isinstance(times, int) and is_exact else None


def _axes(inputs: Sequence[Dim], outputs: Sequence[Dim], align_corners: bool, half_pixel_centers: bool) -> list[_Axis]:
    require(not (align_corners and half_pixel_centers), "align_corners and half_pixel_centers cannot both be true")
    return [_Axis(*sizes, align_corners, half_pixel_centers) for sizes in zip(SPACE, inputs, outputs)]


def _resized_axes(images: Value, size: Array, align_corners: bool, half_pixel_centers: bool) -> list[_Axis]:
    outputs = output_size(images, size)
    require(images.shape[3] > 0, f"the images must have a channel, but have shape {list(images.shape)}")
    return _axes(images.shape[1:3], outputs, align_corners, half_pixel_centers)


def _vectors(*columns: Value) -> list[Value]:
    return folded(*(hlo.reshape(column, [column.size]) for column in columns))


def _nearest(axis: _Axis) -> Value:
    return hlo.convert(round_half_up(axis.centers) if axis.align_corners else axis.centers, I32)


def _nearest_filter(axis: _Axis) -> Filter:
    taps = Taps.clamped(_nearest(axis), hlo.constant(1, F32), axis.inputs)
    return Filter(axis.inputs, hlo.constant(1, I32), lambda _: taps)


def _neighbours(axis: _Axis) -> tuple[Value, Value, Value]:
    """Returns the positions on either side of each output, unclamped, and how far it lies past the first."""
    sources = axis.sources
    return hlo.convert(hlo.floor(sources), I32), hlo.convert(hlo.ceil(sources), I32), sources - hlo.floor(sources)


def bilinear_neighbours(images: Value, size: Array, align_corners: bool, half_pixel_centers: bool) -> list[list[Value]]:
    """Returns the `_neighbours` of the rows and of the columns, as vectors."""
    return [_vectors(*_neighbours(axis)) for axis in _resized_axes(images, size, align_corners, half_pixel_centers)]


def _linear_filter(axis: _Axis) -> Filter:
    lower, upper, fraction = _neighbours(axis)

    def taps(k: Value) -> Taps:
        return Taps.clamped(hlo.select(k > 0, upper, lower), hlo.select(k > 0, fraction, 1 - fraction), axis.inputs)

    return Filter(axis.inputs, hlo.constant(2, I32), taps)


def _cubic_filter(axis: _Axis) -> Filter:
    lower, _, fraction = _neighbours(axis)
    # TensorFlow looks its weights up in a table, which rounds the distance.
    fraction = hlo.round_even(fraction * _CUBIC_STEPS) / _CUBIC_STEPS

    def taps(k: Value) -> Taps:
        positions = lower + (k - 1)
        weights = keys_cubic(abs(fraction - hlo.convert(k - 1, F32)), -0.5 if axis.half_pixel_centers else -0.75)
        if axis.half_pixel_centers:
            weights = hlo.select((positions >= 0) & (positions < axis.inputs), weights, 0)
        return Taps.clamped(positions, weights, axis.inputs)

    cubic = Filter(axis.inputs, hlo.constant(4, I32), taps)
    return cubic.normalized() if axis.half_pixel_centers else cubic


def keys_cubic(distance: Value, a: float) -> Value:
    """Evaluates the cubic convolution kernel of Keys (1981), whose slope at distance 1 is `a`."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (distance - 1) * (distance - 2) * (distance - 2)
    return hlo.select(distance < 1, near, hlo.select(distance < 2, far, 0))


def _area_filter(axis: _Axis) -> Filter:
    scale = axis.scale
    starts, stops = axis.counts * scale, (axis.counts + 1) * scale
    # Aligning the corners of a single pixel gives boxes of no width, which take that pixel.
    first, end = hlo.floor(starts), hlo.maximum(hlo.ceil(stops), 1)

    def taps(k: Value) -> Taps:
        positions = first + hlo.convert(k, F32)
        overlap = hlo.minimum(positions + 1, stops) - hlo.maximum(positions, starts)
        is_within = ((positions < starts) & (positions + 1 > stops)) | hlo.equal(scale, 0)
        return Taps.clamped(positions, hlo.select(is_within, 1, overlap / scale), axis.inputs, positions < end)

    return Filter(axis.inputs, hlo.convert(hlo.reduce_max(end - first), I32), taps)


def _resample(images: Value, axes: Sequence[_Axis], filter_of: Callable[[_Axis], Filter]) -> Value:
    result = hlo.convert(images, F32)
    for axis in axes:
        result = filter_of(axis).apply(result, axis.index)
    return result


def _spread_back(grads: Value, axes: Sequence[_Axis], filter_of: Callable[[_Axis], Filter]) -> Value:
    for axis in axes:
        grads = filter_of(axis).spread_back(grads, axis.index)
    return grads


def _gradient_axes(grads: Value, original: Value, align_corners: bool, half_pixel_centers: bool) -> list[_Axis]:
    require_rank("grads", grads, 4)
    require_rank("original_image", original, 4)
    require_shape("grads", grads, (original.shape[0], *grads.shape[1:3], original.shape[3]))
    shapes = f"{list(grads.shape)} and {list(original.shape)}"
    require(
        has_pixels(grads.shape) and has_pixels(original.shape),
        f"both images must have pixels, but have shapes {shapes}",
    )
    return _axes(original.shape[1:3], grads.shape[1:3], align_corners, half_pixel_centers)


@op("ResizeNearestNeighbor", _RESIZE, outputs=["resized_images: T"], attrs=_ALIGNMENT)
def resize_nearest(images: Value, size: Array, *, align_corners: bool, half_pixel_centers: bool) -> Value:
    for axis in reversed(_resized_axes(images, size, align_corners, half_pixel_centers)):
        if period := axis.period:
            images = repeated(images, period, axis.index)
        else:
            images = take(images, _vectors(_nearest(axis))[0], axis.index)
    return images


class _Blend(NamedTuple):
    """Interpolates linearly between slices, in `dtype`."""

    dtype: DType
    is_copy: Value  # TensorFlow copies an image that keeps its size, so that an infinity does not become NaN

    def between(self, start: Value, stop: Value, fraction: Value, axis: int) -> Value:
        start, stop, fraction = (hlo.convert(x, self.dtype) for x in (start, stop, fraction))
        # Unlike a weighted sum, this keeps a flat region exactly flat.
        return hlo.select(self.is_copy, start, start + (stop - start) * along(fraction, start, axis))

    def along_axis(self, x: Value, axis: _Axis) -> Value:
        period = axis.period
        if period and 1 < period <= _MAX_PERIOD:
            return self._periodic(x, axis, period)
        lower, upper, fraction = _vectors(*_neighbours(axis))
        return self.between(take(x, lower, axis.index), take(x, upper, axis.index), fraction, axis.index)

    def _periodic(self, x: Value, axis: _Axis, period: int) -> Value:
        """Interleaves a few blends of `x` with its shifted self, each with one fraction."""
        own, phases = hlo.iota(I32, [axis.inputs]), []
        one_period = hlo.Computation([], _vectors(*_neighbours(replace(axis, inputs=1, outputs=period))))
        for lower, upper, fraction in zip(*hlo.evaluate(one_period, [])):
            start, stop = (hlo.gather(x, [own + offset], axis.index) if offset else x for offset in (lower, upper))
            phases.append(self.between(start, stop, hlo.constant(fraction), axis.index))
        return hlo.reshape(hlo.stack(phases, axis.index + 1), replaced(x.shape, axis.index, axis.outputs))

    def from_corners(self, images: Value, rows: _Axis, columns: _Axis) -> Value:
        (*lines, down), (*sides, across) = _vectors(*_neighbours(rows)), _vectors(*_neighbours(columns))
        corners = [[hlo.gather(images, [hlo.expand_dims(y, 1), x], rows.index) for x in sides] for y in lines]
        top, bottom = (self.between(left, right, across, columns.index) for left, right in corners)
        return self.between(top, bottom, down, rows.index)


def interpolate(
    images: Value, size: Array, align_corners: bool, half_pixel_centers: bool, dtype: DType | None = None
) -> Value:
    """Resizes bilinearly, in `dtype` or else the images' own type."""
    rows, columns = axes = _resized_axes(images, size, align_corners, half_pixel_centers)
    dtype = images.dtype if dtype is None else dtype
    if all(identical(axis.inputs, axis.outputs) for axis in axes):
        return hlo.convert(images, dtype)
    may_be_copy = images.dtype in FLOATS and all(axis.period in (None, 1) for axis in axes)
    changes = hlo.constant([axis.outputs - axis.inputs if may_be_copy else 1 for axis in axes], I64)
    blend = _Blend(dtype, *folded(hlo.reduce_all(hlo.equal(changes, 0))))
    # A pass over the input's rows pays only if they are no more than the output's.
    if at_most(rows.inputs, rows.outputs):
        return blend.along_axis(blend.along_axis(images, columns), rows)
    return blend.from_corners(images, rows, columns)


@op("ResizeBilinear", _RESIZE, outputs=["resized_images: float32"], attrs=_ALIGNMENT)
def resize_bilinear(images: Value, size: Array, *, align_corners: bool, half_pixel_centers: bool) -> Value:
    return interpolate(images, size, align_corners, half_pixel_centers, F32)


@op("ResizeBicubic", _RESIZE, outputs=["resized_images: float32"], attrs=_ALIGNMENT)
def resize_bicubic(images: Value, size: Array, *, align_corners: bool, half_pixel_centers: bool) -> Value:
    return _resample(images, _resized_axes(images, size, align_corners, half_pixel_centers), _cubic_filter)


@op("ResizeArea", _RESIZE, outputs=["resized_images: float32"], attrs={"align_corners": False})
def resize_area(images: Value, size: Array, *, align_corners: bool) -> Value:
    return _resample(images, _resized_axes(images, size, align_corners, False), _area_filter)


@op(
    "ResizeNearestNeighborGrad",
    inputs=["grads: T", "size: int32"],
    outputs=["output: T"],
    attrs=_ALIGNMENT,
    constants=["size"],
    sizes=["size"],
    T=REALS,
)
def resize_nearest_grad(grads: Value, size: Array, *, align_corners: bool, half_pixel_centers: bool) -> Value:
    axes = _axes(output_size(grads, size), grads.shape[1:3], align_corners, half_pixel_centers)
    return _spread_back(grads, axes, _nearest_filter)


@op("ResizeBilinearGrad", _GRADIENT, T=FLOATS)
def resize_bilinear_grad(grads: Value, original: Value, *, align_corners: bool, half_pixel_centers: bool) -> Value:
    axes = _gradient_axes(grads, original, align_corners, half_pixel_centers)
    return hlo.convert(_spread_back(grads, axes, _linear_filter), original.dtype)


@op("ResizeBicubicGrad", _GRADIENT, T={F32, dtypes.F64})
def resize_bicubic_grad(grads: Value, original: Value, *, align_corners: bool, half_pixel_centers: bool) -> Value:
    axes = _gradient_axes(grads, original, align_corners, half_pixel_centers)
    return _spread_back(hlo.convert(grads, original.dtype), axes, _cubic_filter)
