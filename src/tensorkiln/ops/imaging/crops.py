"""CropAndResize and its gradients."""

from __future__ import annotations

import itertools

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import F32, I32, REALS, Array, DType
from tensorkiln.errors import OutOfRangeError
from tensorkiln.hlo import Dim, Shape, Value
from tensorkiln.hlo.sizes import are_natural
from tensorkiln.ops.imaging.resize import has_pixels
from tensorkiln.ops.preconditions import require, require_choice, require_rank, require_shape
from tensorkiln.ops.registry import Lowerings
from tensorkiln.ops.rounding import round_half_away
from tensorkiln.support.records import dataclass

op = Lowerings(__name__)

_BOXES = ["boxes: float32", "box_ind: int32"]


@dataclass(frozen=True)
class _Samples:
    """Where the crops sample one axis of the image. Values broadcast to [boxes, height, width]."""

    at: Value
    last: Dim

    @property
    def outside(self) -> Value:
        return (self.at < 0) | (self.at > self.last)

    @property
    def nearest(self) -> Value:
        return hlo.convert(round_half_away(self.at), I32)

    @property
    def neighbours(self) -> list[Value]:
        return [hlo.convert(hlo.floor(self.at), I32), hlo.convert(hlo.ceil(self.at), I32)]

    @property
    def fraction(self) -> Value:
        return hlo.expand_dims(self.at - hlo.floor(self.at), 3)

    def shares(self, method: str) -> tuple[Value, Value]:
        """Returns the pixels that a sample is made of and their weights, along a fourth axis."""
        if method == "nearest":
            return hlo.expand_dims(self.nearest, 3), hlo.full_like(self.fraction, 1)
        return hlo.stack(self.neighbours, 3), hlo.concatenate([1 - self.fraction, self.fraction], 3)


def _steps(axis: int, count: Dim) -> Value:
    return hlo.iota(F32, (1, count, 1) if axis == 0 else (1, 1, count), axis + 1)


def _samples(boxes: Value, axis: int, pixels: Dim, count: Dim) -> _Samples:
    start, stop = (hlo.reshape(hlo.index_axis(boxes, 1, k), (boxes.shape[0], 1, 1)) for k in (axis, axis + 2))
    last, gaps = hlo.constant(pixels - 1, F32), hlo.constant(count - 1, F32)
    spaced = start * last + _steps(axis, count) * ((stop - start) * last / gaps)
    return _Samples(hlo.select(gaps > 0, spaced, (start + stop) * (0.5 * last)), pixels - 1)


class _Crops:
    """The sample points of all crops."""

    def __init__(self, image_shape: Shape, boxes: Value, indices: Value, size: Shape, method: str) -> None:
        require_choice("method", method, ("bilinear", "nearest"))
        valid = len(image_shape) == 4 and has_pixels(image_shape) and are_natural(image_shape)
        require(valid, f"the image must have rank 4 and pixels, but has shape {list(image_shape)}")
        require(all(side > 0 for side in size), f"the crop size must be positive, but is {list(size)}")
        require_rank("box_ind", indices, 1)
        require_shape("boxes", boxes, (indices.size, 4))
        batch = image_shape[0]
        known_images = hlo.reduce_all((indices >= 0) & (indices < batch))
        hlo.check(known_images, "box_ind has values outside [0, ", batch, ")", error=OutOfRangeError)
        self.shape = (indices.size, *size, image_shape[3])
        self.images = hlo.reshape(indices, (indices.size, 1, 1))
        self.rows, self.columns = (_samples(boxes, axis, image_shape[axis + 1], size[axis]) for axis in (0, 1))
        self.outside = hlo.expand_dims(self.rows.outside | self.columns.outside, 3)

    def pixels(self, image: Value, row: Value, column: Value) -> Value:
        return hlo.convert(hlo.gather(image, [self.images, row, column]), F32)

    def corners(self, image: Value) -> list[Value]:
        """Reads the top left, top right, bottom left and bottom right pixels of each sample."""
        return [self.pixels(image, *at) for at in itertools.product(self.rows.neighbours, self.columns.neighbours)]


def _lerp(start: Value, stop: Value, fraction: Value) -> Value:
    return start + (stop - start) * fraction


@op(
    "CropAndResize",
    inputs=["image: T", *_BOXES, "crop_size: int32"],
    outputs=["crops: float32"],
    attrs={"method": "bilinear", "extrapolation_value": 0.0},
    constants=["crop_size"],
    sizes=["crop_size"],
    T=REALS,
)
def crop_and_resize(
    image: Value, boxes: Value, indices: Value, size: Array, *, method: str, extrapolation_value: float
) -> Value:
    require_shape("crop_size", size, (2,))
    crops = _Crops(image.shape, boxes, indices, tuple(size.tolist()), method)
    hlo.check(hlo.reduce_all(hlo.is_finite(boxes)), "boxes holds a value that is not finite")
    if method == "nearest":
        values = crops.pixels(image, crops.rows.nearest, crops.columns.nearest)
    else:
        top_left, top_right, bottom_left, bottom_right = crops.corners(image)
        across = crops.columns.fraction
        top, bottom = _lerp(top_left, top_right, across), _lerp(bottom_left, bottom_right, across)
        values = _lerp(top, bottom, crops.rows.fraction)
    return hlo.select(crops.outside, extrapolation_value, values)


def _crops_of_gradient(grads: Value, image_shape: Shape, boxes: Value, indices: Value, method: str) -> _Crops:
    require_rank("grads", grads, 4)
    crops = _Crops(image_shape, boxes, indices, grads.shape[1:3], method)
    require_shape("grads", grads, crops.shape)
    return crops


@op(
    "CropAndResizeGradImage",
    inputs=["grads: float32", *_BOXES, "image_size: int32"],
    outputs=["output: T"],
    attrs={"method": "bilinear"},
    constants=["image_size"],
    sizes=["image_size"],
    T={dtypes.F16, F32, dtypes.F64},
)
def crop_and_resize_grad_image(
    grads: Value, boxes: Value, indices: Value, size: Array, *, method: str, T: DType
) -> Value:
    require_shape("image_size", size, (4,))
    crops = _crops_of_gradient(grads, tuple(size.tolist()), boxes, indices, method)
    (rows, down), (columns, across) = (samples.shares(method) for samples in (crops.rows, crops.columns))
    # A scatter drops what is out of range.
    rows = hlo.select(hlo.expand_dims(crops.rows.outside, 3), -1, rows)
    columns = hlo.select(hlo.expand_dims(crops.columns.outside, 3), -1, columns)
    grid = (*grads.shape[:3], rows.shape[3], columns.shape[3])

    def spread(x: Value, shape: Shape, axis: int) -> Value:
        return hlo.broadcast(hlo.broadcast_to(x, (*grid[:3], x.shape[3])), shape, [0, 1, 2, axis])

    shape = (*grid, grads.shape[3])
    shares = spread(grads, shape, 5) * spread(down, shape, 3) * spread(across, shape, 4)
    places = [hlo.broadcast(indices, grid, [0]), spread(rows, grid, 3), spread(columns, grid, 4)]
    return hlo.scatter(hlo.zeros(size, T), places, hlo.convert(shares, T), hlo.add)


@op(
    "CropAndResizeGradBoxes",
    inputs=["grads: float32", "image: T", *_BOXES],
    outputs=["output: float32"],
    attrs={"method": "bilinear"},
    T=REALS,
)
def crop_and_resize_grad_boxes(grads: Value, image: Value, boxes: Value, indices: Value, *, method: str) -> Value:
    require_choice("method", method, ("bilinear",))
    crops = _crops_of_gradient(grads, image.shape, boxes, indices, method)
    top_left, top_right, bottom_left, bottom_right = crops.corners(image)
    slopes = [
        _lerp(bottom_left - top_left, bottom_right - top_right, crops.columns.fraction),
        _lerp(top_right - top_left, bottom_right - bottom_left, crops.rows.fraction),
    ]
    starts, stops = [], []
    for axis, slope in enumerate(slopes):
        count = grads.shape[axis + 1]
        pull = hlo.reduce_sum(hlo.select(crops.outside, 0, grads * slope), [3]) * (image.shape[axis + 1] - 1)
        gaps = hlo.constant(count - 1, F32)
        progress = hlo.select(gaps > 0, _steps(axis, count) / gaps, 0.5)
        starts.append(hlo.reduce_sum(pull * (1 - progress), [1, 2]))
        stops.append(hlo.reduce_sum(pull * progress, [1, 2]))
    return hlo.stack(starts + stops, 1)
