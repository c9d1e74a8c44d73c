"""Random crops that cover enough of an object. The arithmetic is float32's, since its rounding picks the pixels."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tensorkiln.dtypes import F32, I64, INDICES, INTEGERS, Array
from tensorkiln.hlo import Value
from tensorkiln.ops.attribute_kinds import Attrs
from tensorkiln.ops.context import HostContext
from tensorkiln.ops.host_arrays import scalar
from tensorkiln.ops.preconditions import require, require_rank, require_shape
from tensorkiln.ops.random import SEEDS
from tensorkiln.ops.random.host_streams import Draws, node_stream
from tensorkiln.ops.registry import HostKernels, Signature
from tensorkiln.ops.shape_rules import ResultShape

host_op = HostKernels(__name__)

_MAX_SIDE = 2**31 - 2


class _Crop(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    def covers(self, objects: Array, share: float) -> bool:
        """Tells whether it holds that share of any of the boxes, which are in pixels."""
        areas = (objects[:, 2:] - objects[:, :2]).prod(1).astype(F32)
        starts = np.maximum(objects[:, :2], [self.top, self.left])
        stops = np.minimum(objects[:, 2:], [self.top + self.height, self.left + self.width])
        inside = (stops - starts).clip(0).prod(1).astype(F32)
        return bool((inside[areas >= 1] / areas[areas >= 1] >= share).any())


def _whole(x: np.float32 | float) -> int:
    return round(min(float(x), 2.0**62))


def _propose(rows: int, columns: int, areas: Array, ratio: np.float32, draws: Draws) -> _Crop | None:
    """Draws a crop of that aspect ratio, whose share of the image lies between the two `areas`."""
    if not (rows and columns and areas[0] <= areas[1]):
        return None
    least, most = areas * np.float32(columns) * np.float32(rows)

    def width_of(height: int) -> int:
        return _whole(np.float32(height) * ratio)

    def area_of(height: int) -> np.float32:
        return np.float32(height * width_of(height))

    tallest = _whole(np.sqrt(most / ratio))
    if width_of(tallest) > columns:
        tallest = int((columns + 0.5 - float(np.float32(1e-7))) / float(ratio))
        tallest -= width_of(tallest) > columns
    tallest = min(tallest, rows)
    height = min(_whole(np.sqrt(least / ratio)), tallest)
    if height < tallest:
        height += draws.below(tallest - height + 1)
    height += bool(area_of(height) < least)
    height -= bool(area_of(height) > most)
    width = width_of(height)
    if not (least <= area_of(height) <= most and 0 < width <= columns and 0 < height <= rows):
        return None
    top, left = (draws.below(room) if room else 0 for room in (rows - height, columns - width))
    return _Crop(top, left, height, width)


def _range(attrs: Attrs, name: str, limit: float) -> Array:
    ends = np.array(attrs[name], F32)
    is_valid = len(ends) == 2 and ((ends > 0) & (ends <= limit)).all()
    require(is_valid, f"{name} is {attrs[name]}, but must be two numbers in (0, {limit:g}]")
    return ends


def _sample(image_size: Array, boxes: Array, covered: float, draws: Draws, attrs: Attrs) -> list[Array]:
    areas, ratios = _range(attrs, "area_range", 1), _range(attrs, "aspect_ratio_range", float(np.finfo(F32).max))
    require(attrs["max_attempts"] > 0, f"max_attempts is {attrs['max_attempts']}, but must be positive")
    require(covered >= 0, f"min_object_covered is {covered}, but must not be negative")
    require_shape("image_size", image_size, (3,))
    rows, columns, _ = image_size.tolist()
    require(0 <= rows <= _MAX_SIDE and 0 <= columns <= _MAX_SIDE, f"an image cannot be {rows} by {columns}")
    require_rank("bounding_boxes", boxes, 3)
    require_shape("bounding_boxes", boxes, (*boxes.shape[:2], 4))
    require(((boxes >= 0) & (boxes <= 1)).all(), "the bounding boxes' coordinates must be in [0, 1]")
    require(boxes.size or attrs["use_image_if_no_bounding_boxes"], "needs a box, or use_image_if_no_bounding_boxes")
    scale, crop = np.array([rows, columns] * 2, F32), _Crop(0, 0, rows, columns)
    objects = (boxes.reshape(-1, 4) * scale).astype(I64) if boxes.size else np.array([crop])
    with np.errstate(all="ignore"):
        for _ in range(attrs["max_attempts"]):
            ratio = max(draws.single() * (ratios[1] - ratios[0]) + ratios[0], ratios.min())
            if (proposed := _propose(rows, columns, areas, ratio, draws)) and proposed.covers(objects, covered):
                crop = proposed
                break
        corners = np.array([[[crop.top, crop.left, crop.top + crop.height, crop.left + crop.width]]], F32) / scale
    return [*np.array([[crop.top, crop.left, 0], [crop.height, crop.width, -1]]).astype(image_size.dtype), corners]


_SAMPLES = Signature(
    inputs=["image_size: T", "bounding_boxes: float32"],
    outputs=["begin: T", "size: T", "bboxes: float32"],
    attrs={
        "aspect_ratio_range": [0.75, 1.33],
        "area_range": [0.05, 1.0],
        "max_attempts": 100,
        "use_image_if_no_bounding_boxes": False,
    },
    T=INTEGERS,
)
_COVERED = "min_object_covered: float32"


@host_op("SampleDistortedBoundingBoxV2", _SAMPLES, inputs=[_COVERED], attrs=SEEDS, stateful=True)
def sample_crop(
    image_size: Array, boxes: Array, covered: Array, *, max_attempts: int, context: HostContext
) -> list[Array]:
    draws = Draws.reserved(node_stream(context), max(max_attempts, 0))
    return _sample(image_size, boxes, scalar("min_object_covered", covered), draws, context.node.attrs)


@host_op("SampleDistortedBoundingBox", _SAMPLES, attrs={**SEEDS, "min_object_covered": 0.1}, stateful=True)
def sample_crop_v1(
    image_size: Array, boxes: Array, *, min_object_covered: float, max_attempts: int, context: HostContext
) -> list[Array]:
    return sample_crop(image_size, boxes, np.array(min_object_covered, F32), max_attempts=max_attempts, context=context)


@host_op("StatelessSampleDistortedBoundingBox", _SAMPLES, inputs=[_COVERED, "seed: Tseed"], Tseed=INDICES)
def seeded_crop(image_size: Array, boxes: Array, covered: Array, seed: Array, *, context: HostContext) -> list[Array]:
    return _sample(image_size, boxes, scalar("min_object_covered", covered), Draws.seeded(seed), context.node.attrs)


@host_op.shapes("SampleDistortedBoundingBox", "SampleDistortedBoundingBoxV2", "StatelessSampleDistortedBoundingBox")
def crop_shapes(*inputs: Value) -> list[ResultShape]:
    return [(3,), (3,), (1, 1, 4)]
