"""The fusions that TensorFlow's optimize_for_inference leaves in a frozen graph. They are lowered as their parts."""

from __future__ import annotations

from tensorkiln.dtypes import FLOATS, Array
from tensorkiln.hlo import Value
from tensorkiln.ops.array.arrangement import mirror_pad
from tensorkiln.ops.imaging.resize import interpolate
from tensorkiln.ops.nn.convolution import Convolution
from tensorkiln.ops.nn.windows import ImageLayout
from tensorkiln.ops.registry import Lowerings

op = Lowerings(__name__)


@op(
    "FusedPadConv2D",
    inputs=["input: T", "paddings: int32", "filter: T"],
    outputs=["output: T"],
    constants=["paddings"],
    sizes=["paddings"],
    T=FLOATS,
)
def pad_and_convolve(x: Value, paddings: Array, kernel: Value, *, mode: str, strides: list[int], padding: str) -> Value:
    padded = mirror_pad(x, paddings, mode=mode)
    attrs = {"strides": strides, "padding": padding}
    convolution = Convolution.of(padded.shape, kernel.shape, ImageLayout("NHWC", 4), attrs)
    return convolution.forward(padded, kernel)


@op(
    "FusedResizeAndPadConv2D",
    inputs=["input: T", "size: int32", "paddings: int32", "filter: T"],
    outputs=["output: T"],
    attrs={"resize_align_corners": False},
    constants=["size", "paddings"],
    sizes=["paddings"],
    T=FLOATS,
)
def resize_pad_and_convolve(
    x: Value,
    size: Array,
    paddings: Array,
    kernel: Value,
    *,
    resize_align_corners: bool,
    mode: str,
    strides: list[int],
    padding: str,
) -> Value:
    resized = interpolate(x, size, resize_align_corners, half_pixel_centers=False)
    return pad_and_convolve(resized, paddings, kernel, mode=mode, strides=strides, padding=padding)
