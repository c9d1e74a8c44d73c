"""Ops that move blocks of an image between its space, its batch and its channels."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tensorkiln import hlo
from tensorkiln.dtypes import I32, INDICES, NUMBERS, Array
from tensorkiln.hlo import Dim, Value
from tensorkiln.ops.array.arrangement import read_paddings
from tensorkiln.ops.nn.windows import ImageLayout, Window
from tensorkiln.ops.operands import int_vector, valid_shape
from tensorkiln.ops.preconditions import require, require_min_rank, require_rank
from tensorkiln.ops.registry import Lowerings

op = Lowerings(__name__)


def _block_sizes(block_shape: Array, x: Value) -> list[int]:
    block = int_vector("block_shape", block_shape)
    require(min(block, default=1) > 0, f"block_shape must be positive, but is {block}")
    require_min_rank("the input", x, 1 + len(block))
    return block


def _pad_space(x: Value, low: Sequence[Dim], high: Sequence[Dim]) -> Value:
    rest = [0] * (x.rank - 1 - len(low))
    return hlo.pad(x, hlo.zeros((), x.dtype), [0, *low, *rest], [0, *high, *rest])


def _interleaved(first: Sequence[Dim], second: Sequence[Dim]) -> list[Dim]:
    return [item for pair in zip(first, second) for item in pair]


@op(
    "SpaceToBatchND",
    inputs=["input: T", "block_shape: Tblock_shape", "paddings: Tpaddings"],
    outputs=["output: T"],
    attrs={"Tblock_shape": I32, "Tpaddings": I32},
    constants=["block_shape", "paddings"],
    sizes=["paddings"],
)
def space_to_batch_nd(x: Value, block_shape: Array, paddings: Array) -> Value:
    block = _block_sizes(block_shape, x)
    count = len(block)
    x = _pad_space(x, *read_paddings("paddings", paddings, count))
    batch, space, rest = x.shape[0], x.shape[1 : 1 + count], x.shape[1 + count :]
    fits = not any(size % step for size, step in zip(space, block))
    require(fits, f"the padded size {list(space)} is not divisible by the block {block}")
    coarse = [size // step for size, step in zip(space, block)]
    x = hlo.reshape(x, [batch, *_interleaved(coarse, block), *rest])
    end = 1 + 2 * count
    x = hlo.transpose(x, [*range(2, end, 2), 0, *range(1, end, 2), *range(end, x.rank)])
    return hlo.reshape(x, valid_shape("the result's shape", [batch * math.prod(block), *coarse, *rest]))


@op(
    "BatchToSpaceND",
    inputs=["input: T", "block_shape: Tblock_shape", "crops: Tcrops"],
    outputs=["output: T"],
    attrs={"Tblock_shape": I32, "Tcrops": I32},
    constants=["block_shape", "crops"],
    sizes=["crops"],
)
def batch_to_space_nd(x: Value, block_shape: Array, crops: Array) -> Value:
    block = _block_sizes(block_shape, x)
    count = len(block)
    batch, left_over = divmod(x.shape[0], math.prod(block))
    require(not left_over, f"the batch size {x.shape[0]} is not divisible by the size of the block {block}")
    coarse, rest = x.shape[1 : 1 + count], x.shape[1 + count :]
    x = hlo.reshape(x, [*block, batch, *coarse, *rest])
    end = 1 + 2 * count
    x = hlo.transpose(x, [count, *_interleaved(range(count + 1, end), range(count)), *range(end, x.rank)])
    x = hlo.reshape(x, [batch, *(size * step for size, step in zip(coarse, block)), *rest])
    low, high = read_paddings("crops", crops, count)
    return _pad_space(x, [-amount for amount in low], [-amount for amount in high])


def _square_block(x: Value, block_size: int) -> Array:
    require_rank("the input", x, 4)
    require(block_size > 1, f"block_size must be 2 or more, but is {block_size}")
    return np.array([block_size] * 2)


@op(
    "SpaceToBatch",
    inputs=["input: T", "paddings: Tpaddings"],
    outputs=["output: T"],
    attrs={"Tpaddings": I32},
    constants=["paddings"],
    sizes=["paddings"],
    Tpaddings=INDICES,
)
def space_to_batch(x: Value, paddings: Array, *, block_size: int) -> Value:
    return space_to_batch_nd(x, _square_block(x, block_size), paddings)


@op(
    "BatchToSpace",
    inputs=["input: T", "crops: Tidx"],
    outputs=["output: T"],
    attrs={"Tidx": I32},
    constants=["crops"],
    sizes=["crops"],
    Tidx=INDICES,
)
def batch_to_space(x: Value, crops: Array, *, block_size: int) -> Value:
    return batch_to_space_nd(x, _square_block(x, block_size), crops)


@op("SpaceToDepth", inputs=["input: T"], outputs=["output: T"], attrs={"data_format": "NHWC"})
def space_to_depth(x: Value, *, block_size: int, data_format: str) -> Value:
    layout, (step, _) = ImageLayout(data_format, 4), _square_block(x, block_size).tolist()
    x = layout.to_channels_last("the input", x)
    batch, height, width, depth = x.shape
    require(height % step + width % step == 0, f"the size {height} by {width} is not divisible by {step}")
    x = hlo.transpose(hlo.reshape(x, [batch, height // step, step, width // step, step * depth]), [0, 1, 3, 2, 4])
    return layout.restore(hlo.reshape(x, [*x.shape[:3], step * step * depth]))


@op("DepthToSpace", inputs=["input: T"], outputs=["output: T"], attrs={"data_format": "NHWC"})
def depth_to_space(x: Value, *, block_size: int, data_format: str) -> Value:
    layout, (step, _) = ImageLayout(data_format, 4), _square_block(x, block_size).tolist()
    x = layout.to_channels_last("the input", x)
    batch, height, width, depth = x.shape
    require(depth % step**2 == 0, f"the depth {depth} is not divisible by {step**2}")
    x = hlo.transpose(hlo.reshape(x, [batch, height, width, step, depth // step]), [0, 1, 3, 2, 4])
    return layout.restore(hlo.reshape(x, [batch, height * step, width * step, depth // step**2]))


def _patches(x: Value, rank: int, ksizes: list[int], strides: list[int], rates: list[int], padding: str) -> Value:
    require_rank("the input", x, rank)
    layout = ImageLayout("NHWC", rank)
    sizes, steps = layout.spatial("ksizes", ksizes), layout.spatial("strides", strides)
    window = Window.over(x.shape[1:-1], sizes, steps, layout.padding(padding), layout.spatial("rates", rates))
    patches = window.taps(window.centred(x, 1) if rank == 5 else x, 0)
    return hlo.reshape(patches, [x.shape[0], *window.output, math.prod(sizes) * x.shape[-1]])


@op("ExtractImagePatches", inputs=["images: T"], outputs=["patches: T"], T=NUMBERS)
def extract_image_patches(
    images: Value, *, ksizes: list[int], strides: list[int], rates: list[int], padding: str
) -> Value:
    return _patches(images, 4, ksizes, strides, rates, padding)


@op("ExtractVolumePatches", inputs=["input: T"], outputs=["patches: T"], T=NUMBERS)
def extract_volume_patches(volumes: Value, *, ksizes: list[int], strides: list[int], padding: str) -> Value:
    return _patches(volumes, 5, ksizes, strides, [1] * 5, padding)
