"""Projective warps, which Keras's random rotation, zoom and translation layers use."""

from __future__ import annotations

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import F32, I32, Array
from tensorkiln.hlo import Dim, Value
from tensorkiln.hlo.sizes import identical, maximum
from tensorkiln.ops.preconditions import require, require_choice, require_rank, require_shape
from tensorkiln.ops.registry import Lowerings, Signature
from tensorkiln.ops.rounding import round_half_away

op = Lowerings(__name__)

_INPUTS = ["images: dtype", "transforms: float32", "output_shape: int32"]
_SIGNATURE = Signature(
    outputs=["transformed_images: dtype"],
    attrs={"fill_mode": "CONSTANT"},
    constants=["output_shape"],
    sizes=["output_shape"],
    dtype=dtypes.FLOATS | dtypes.INDICES | {dtypes.U8},
)


def _reflect(at: Value, size: Dim) -> Value:
    folded = at - 2 * size * hlo.select(at < 0, hlo.ceil(at / (2 * size)), hlo.floor(at / (2 * size)))
    before = hlo.select(folded < -size, folded + 2 * size, -folded - 1)
    return hlo.select(at < 0, before, hlo.select(folded >= size, 2 * size - folded - 1, folded))


def _wrap(at: Value, size: Dim) -> Value:
    # TensorFlow counts the turns in steps of size - 1, but takes off size for each.
    turns = hlo.floor(abs(at) / maximum(size - 1, 1))
    return hlo.select(at < 0, at + size * (turns + 1), hlo.select(at > size - 1, at - size * turns, at))


_FOLDS = {"REFLECT": _reflect, "WRAP": _wrap, "NEAREST": lambda at, size: at}


@op("ImageProjectiveTransformV3", _SIGNATURE, inputs=[*_INPUTS, "fill_value: float32"])
def projective_transform(
    images: Value, transforms: Value, size: Array, fill_value: Value, *, interpolation: str, fill_mode: str
) -> Value:
    require_choice("interpolation", interpolation, ("NEAREST", "BILINEAR"))
    require_choice("fill_mode", fill_mode, ("CONSTANT", *_FOLDS))
    require_rank("images", images, 4)
    require_shape("output_shape", size, (2,))
    require_shape("fill_value", fill_value, ())
    require(all(side > 0 for side in size.tolist()), f"output_shape must be positive, but is {size.tolist()}")
    batch, height, width, _ = images.shape
    require_rank("transforms", transforms, 2)
    count, entries = transforms.shape
    # One condition, which one transform meets as well as one for each image.
    valid = entries == 8 and (count - 1) * (count - batch) == 0
    require(valid, f"transforms must have shape [1, 8] or [{batch}, 8], but has shape {list(transforms.shape)}")
    if not identical(count, 1) and not identical(count, batch):
        transforms = hlo.gather(transforms, [hlo.iota(I32, [batch])])
    fill = hlo.convert(fill_value, images.dtype)
    grid = (batch, *size.tolist())
    image, row, column = hlo.iota(I32, grid), hlo.iota(F32, grid, 1), hlo.iota(F32, grid, 2)
    matrix = [hlo.reshape(entry, (entry.size, 1, 1)) for entry in hlo.unstack(transforms, 1)]

    def affine(across: Value, down: Value, offset: hlo.Operand) -> Value:
        return across * column + down * row + offset

    def read(y: Value, x: Value) -> Value:
        inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        pixels = hlo.gather(images, [image, hlo.convert(y, I32), hlo.convert(x, I32)])
        return hlo.select(hlo.expand_dims(inside, 3), pixels, fill)

    def blend(at: Value, lower: Value, upper: Value) -> Value:
        at = hlo.expand_dims(at, 3)
        weights = hlo.floor(at) + 1 - at, at - hlo.floor(at)
        return weights[0] * hlo.convert(lower, F32) + weights[1] * hlo.convert(upper, F32)

    depth = affine(matrix[6], matrix[7], 1)
    x, y = affine(*matrix[:3]) / depth, affine(*matrix[3:6]) / depth
    if fold := _FOLDS.get(fill_mode):
        x, y = hlo.clamp(fold(x, width), 0, width - 1), hlo.clamp(fold(y, height), 0, height - 1)
    if interpolation == "NEAREST":
        result = read(round_half_away(y), round_half_away(x))
    else:
        left, top = hlo.floor(x), hlo.floor(y)
        result = blend(y, *(blend(x, read(line, left), read(line, left + 1)) for line in (top, top + 1)))
    return hlo.select(hlo.expand_dims(hlo.equal(depth, 0), 3), fill, hlo.convert(result, images.dtype))


@op("ImageProjectiveTransformV2", _SIGNATURE, inputs=_INPUTS)
def projective_transform_v2(
    images: Value, transforms: Value, size: Array, *, interpolation: str, fill_mode: str
) -> Value:
    zero = hlo.constant(np.float32(0))
    return projective_transform(images, transforms, size, zero, interpolation=interpolation, fill_mode=fill_mode)
