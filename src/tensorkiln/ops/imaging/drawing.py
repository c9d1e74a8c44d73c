"""Outlines of boxes, drawn on images."""

from __future__ import annotations

from itertools import cycle

import numpy as np

from tensorkiln.dtypes import F16, F32, Array
from tensorkiln.ops.preconditions import require, require_rank, require_shape
from tensorkiln.ops.registry import HostKernels, Signature
from tensorkiln.ops.shape_rules import like_first

host_op = HostKernels(__name__)

_PALETTE = np.array(
    [
        (1, 1, 0, 1),  # yellow
        (0, 0, 1, 1),  # blue
        (1, 0, 0, 1),  # red
        (0, 1, 0, 1),  # lime
        (0.5, 0, 0.5, 1),  # purple
        (0.5, 0.5, 0, 1),  # olive
        (0.5, 0, 0, 1),  # maroon
        (0, 0, 0.5, 1),  # navy
        (0, 1, 1, 1),  # aqua
        (1, 0, 1, 1),  # fuchsia
    ],
    F32,
)
_DRAW = Signature(outputs=["output: T"], attrs={"T": F32}, T={F16, F32})


def _outline(image: Array, box: Array, color: Array) -> None:
    height, width, _ = image.shape
    top, left, bottom, right = map(int, np.nan_to_num(box * np.array([height - 1, width - 1] * 2, F32)))
    if top > bottom or left > right or top >= height or left >= width or min(bottom, right) < 0:
        return
    rows, columns = slice(max(top, 0), min(bottom + 1, height)), slice(max(left, 0), min(right + 1, width))
    image[[row for row in (top, bottom) if 0 <= row < height], columns] = color
    image[rows, [column for column in (left, right) if 0 <= column < width]] = color


@host_op("DrawBoundingBoxesV2", _DRAW, inputs=["images: T", "boxes: float32", "colors: float32"])
def draw_in_colors(images: Array, boxes: Array, colors: Array) -> Array:
    require_rank("images", images, 4)
    require_rank("boxes", boxes, 3)
    require_shape("boxes", boxes, (len(images), boxes.shape[1], 4))
    require_rank("colors", colors, 2)
    channels = images.shape[3]
    require(channels in (1, 3, 4), f"the images have {channels} channels, but must have 1, 3 or 4")
    require(colors.shape[1] >= channels, f"the colors have {colors.shape[1]} channels, but need {channels}")
    canvas = images.copy()
    for image, its_boxes in zip(canvas, boxes) if boxes.size else ():
        for box, color in zip(its_boxes, cycle(colors if colors.size else _PALETTE)):
            _outline(image, box, color[:channels] if channels > 1 or colors is not _PALETTE else np.ones(1))
    return canvas


@host_op("DrawBoundingBoxes", _DRAW, inputs=["images: T", "boxes: float32"])
def draw(images: Array, boxes: Array) -> Array:
    return draw_in_colors(images, boxes, _PALETTE)


host_op.shapes("DrawBoundingBoxes", "DrawBoundingBoxesV2")(like_first)
