"""Outlines of boxes, drawn on images."""

from __future__ import annotations

import numpy as np

from tensorkiln import hlo
from tensorkiln.dtypes import F16, F32, I32
from tensorkiln.hlo import Dim, Value
from tensorkiln.hlo.sizes import maximum
from tensorkiln.ops.operands import unless_empty
from tensorkiln.ops.preconditions import require, require_rank, require_shape
from tensorkiln.ops.registry import Lowerings, Signature

op = Lowerings(__name__)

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


def _outlines(boxes: Value, height: Dim, width: Dim) -> list[Value]:
    """Lists rows and columns, as [images, boxes, pixels]. Pixels that are not to be drawn lie outside the image."""
    top, left, bottom, right = (
        hlo.convert(hlo.slice_axis(boxes, 2, k, k + 1) * (size - 1), I32) for k, size in enumerate([height, width] * 2)
    )
    rows, columns = list[Value](), list[Value]()
    for size, first, last, edges, along, across in [
        (width, left, right, (top, bottom), columns, rows),
        (height, top, bottom, (left, right), rows, columns),
    ]:
        steps = hlo.iota(I32, (*boxes.shape[:2], size), 2)
        is_drawn = (first <= steps) & (steps <= last) & (edges[0] <= edges[1])
        along += [steps, steps]
        across += [hlo.select(is_drawn, edge, -1) for edge in edges]
    return [hlo.concatenate(rows, 2), hlo.concatenate(columns, 2)]


@op("DrawBoundingBoxesV2", _DRAW, inputs=["images: T", "boxes: float32", "colors: float32"])
def draw_in_colors(images: Value, boxes: Value, colors: Value) -> Value:
    require_rank("images", images, 4)
    require_rank("boxes", boxes, 3)
    require_shape("boxes", boxes, (images.shape[0], boxes.shape[1], 4))
    require_rank("colors", colors, 2)
    _, height, width, channels = images.shape
    is_known = (channels - 1) * (channels - 3) * (channels - 4) == 0  # one guard for all three
    require(is_known, f"the images have {channels} channels, but must have 1, 3 or 4")
    require(colors.shape[1] >= channels, f"the colors have {colors.shape[1]} channels, but need {channels}")

    def in_turn(table: Value) -> Value:
        numbers = hlo.remainder(hlo.iota(I32, boxes.shape[1:2]), maximum(table.shape[0], 1))
        return hlo.gather(hlo.slice_axis(table, 1, 0, channels), [numbers])

    chosen = hlo.convert(unless_empty(colors.shape[0], in_turn(colors), in_turn(hlo.constant(_PALETTE))), images.dtype)
    rows, columns = _outlines(boxes, height, width)
    paint = hlo.broadcast(chosen, (*rows.shape, channels), [1, 3])
    return hlo.scatter(images, [hlo.iota(I32, rows.shape), rows, columns], paint)


@op("DrawBoundingBoxes", _DRAW, inputs=["images: T", "boxes: float32"])
def draw(images: Value, boxes: Value) -> Value:
    require_rank("images", images, 4)
    is_grey = hlo.equal(hlo.constant(images.shape[3], I32), 1)
    return draw_in_colors(images, boxes, hlo.select(is_grey, 1, hlo.constant(_PALETTE)))
