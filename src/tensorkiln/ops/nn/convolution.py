"""Convolutions and their gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorkiln import hlo
from tensorkiln.dtypes import FLOATS, I32, Array
from tensorkiln.hlo import Dim, Shape, Value
from tensorkiln.hlo.sizes import identical
from tensorkiln.ops.attribute_kinds import Attrs
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.nn.windows import ImageLayout, Window
from tensorkiln.ops.operands import shape_from
from tensorkiln.ops.preconditions import require, require_rank, require_shape
from tensorkiln.ops.registry import Lowerings
from tensorkiln.support.records import dataclass

op = Lowerings(__name__)

_TYPES = FLOATS | {I32}


@dataclass(frozen=True)
class Convolution:
    """One convolution's geometry. Its methods take and give images in the op's data format."""

    layout: ImageLayout
    window: Window
    batch: Dim
    depth: Dim  # input channels in each group
    groups: int
    features: Dim

    @classmethod
    def of(cls, image: Shape, kernel: Shape, layout: ImageLayout, attrs: Attrs) -> Convolution:
        batch, *space, channels = layout.reorder("the input's shape", image)
        require(len(kernel) == layout.rank, f"the filter must have rank {layout.rank}, but has shape {list(kernel)}")
        *taps, depth, features = kernel
        groups = 1 if channels == depth else int(channels) // max(int(depth), 1)
        fits = depth and groups and channels == groups * depth and features % groups == 0
        require(fits, f"a filter of shape {list(kernel)} does not suit an input with {channels} channels")
        window = Window.over(
            tuple(space),
            tuple(taps),
            layout.spatial("strides", attrs.get("strides", ())),
            layout.padding(attrs.get("padding", ""), attrs.get("explicit_paddings", ())),
            layout.spatial("dilations", attrs.get("dilations") or [1] * layout.rank),
        )
        return cls(layout, window, batch, depth, groups, features)

    def forward(self, x: Value, kernel: Value) -> Value:
        x, window = self.layout.to_channels_last("the input", x), self.window
        x = window.centred(x, 1) if x.rank == 5 else x
        result = hlo.convolution(x, kernel, window.strides, window.padding, window.dilation, groups=self.groups)
        return self.layout.restore(result)

    def _output_gradient(self, gradient: Value) -> Value:
        gradient = self.layout.to_channels_last("out_backprop", gradient)
        require_shape("out_backprop, with channels last,", gradient, (self.batch, *self.window.output, self.features))
        return gradient

    def input_gradient(self, kernel: Value, gradient: Value) -> Value:
        window, count = self.window, len(self.window.sizes)
        per_group = self.features // self.groups
        kernel = hlo.reshape(hlo.reverse(kernel, range(count)), (*window.sizes, self.depth, self.groups, per_group))
        kernel = hlo.transpose(kernel, [*range(count), count + 2, count + 1, count])
        result = hlo.convolution(
            self._output_gradient(gradient),
            hlo.reshape(kernel, (*window.sizes, per_group, self.groups * self.depth)),
            padding=window.transposed_padding(),
            dilation=window.dilation,
            input_dilation=window.strides,
            groups=self.groups,
        )
        return self.layout.restore(result)

    def filter_gradient(self, x: Value, gradient: Value) -> Value:
        """Convolves the input with the output's gradient, with the batch and the channels trading places."""
        window, count = self.window, len(self.window.sizes)
        x, gradient = self.layout.to_channels_last("the input", x), self._output_gradient(gradient)
        if identical(gradient.size, 0):
            return hlo.zeros((*window.sizes, self.depth, self.features), x.dtype)
        if self.groups == 1 and identical(window.sizes, (1,) * count) and identical(window.padding, ((0, 0),) * count):
            x = hlo.slice(x, [0] * x.rank, x.shape, (1, *window.strides, 1))
            pixels = self.batch * math.prod(window.output)
            inputs, outputs = hlo.reshape(x, (pixels, self.depth)), hlo.reshape(gradient, (pixels, self.features))
            return hlo.reshape(hlo.dot(hlo.swap_last_axes(inputs), outputs), (*window.sizes, self.depth, self.features))
        x = hlo.reshape(x, (self.batch, *window.input, self.groups, self.depth))
        x = hlo.transpose(x, [count + 2, *range(1, count + 2), 0])
        result = hlo.convolution(
            hlo.reshape(x, (self.depth, *window.input, self.groups * self.batch)),
            hlo.move_axis(gradient, 0, count),
            strides=window.dilation,
            padding=window.used_padding(),
            dilation=window.strides,
            groups=self.groups,
        )
        return hlo.move_axis(result, 0, count)


def _depthwise_as_grouped(image: Shape, kernel: Shape, layout: ImageLayout) -> Shape:
    channels = layout.reorder("the input's shape", image)[-1]
    fits = len(kernel) == 4 and kernel[2] == channels
    require(fits, f"the filter must have shape [height, width, {channels}, multiplier], but has {list(kernel)}")
    return (*kernel[:2], 1, channels * kernel[3])


def _register_convolution(names: Sequence[str], rank: int, attrs: Attrs, *, depthwise: bool = False) -> None:
    """Registers a convolution, the gradient of its input and that of its filter."""

    def geometry(image: Shape, kernel: Shape, context: LoweringContext) -> tuple[Convolution, Shape]:
        layout = ImageLayout(context.node.attrs["data_format"], rank)
        kernel = _depthwise_as_grouped(image, kernel, layout) if depthwise else kernel
        return Convolution.of(image, kernel, layout, context.node.attrs), kernel

    @op(names[0], inputs=["input: T", "filter: T"], outputs=["output: T"], attrs=attrs, T=_TYPES)
    def forward(x: Value, kernel: Value, *, context: LoweringContext) -> Value:
        convolution, grouped = geometry(x.shape, kernel.shape, context)
        return convolution.forward(x, hlo.reshape(kernel, grouped))

    @op(
        names[1],
        inputs=[f"input_sizes: {'Tshape' if rank == 5 else 'int32'}", "filter: T", "out_backprop: T"],
        outputs=["output: T"],
        attrs={**attrs, "Tshape": I32} if rank == 5 else attrs,
        constants=["input_sizes"],
        sizes=["input_sizes"],
        T=_TYPES,
    )
    def input_gradient(sizes: Array, kernel: Value, gradient: Value, *, context: LoweringContext) -> Value:
        image = shape_from("input_sizes", sizes)
        if len(image) == 2 and kernel.rank == gradient.rank == 4:  # just the height and the width
            is_last = ImageLayout(context.node.attrs["data_format"], rank).channel_axis == 3
            image = (gradient.shape[0], *((*image, kernel.shape[2]) if is_last else (kernel.shape[2], *image)))
        convolution, grouped = geometry(image, kernel.shape, context)
        return convolution.input_gradient(hlo.reshape(kernel, grouped), gradient)

    @op(
        names[2],
        inputs=["input: T", "filter_sizes: int32", "out_backprop: T"],
        outputs=["output: T"],
        attrs=attrs,
        constants=["filter_sizes"],
        sizes=["filter_sizes"],
        T=FLOATS,
    )
    def filter_gradient(x: Value, sizes: Array, gradient: Value, *, context: LoweringContext) -> Value:
        kernel = shape_from("filter_sizes", sizes)
        convolution, _ = geometry(x.shape, kernel, context)
        return hlo.reshape(convolution.filter_gradient(x, gradient), kernel)


_PLANAR = {"explicit_paddings": [], "data_format": "NHWC", "dilations": [1, 1, 1, 1]}
_register_convolution(
    ["Conv2D", "Conv2DBackpropInput", "Conv2DBackpropFilter"], 4, {**_PLANAR, "use_cudnn_on_gpu": True}
)
_register_convolution(
    ["DepthwiseConv2dNative", "DepthwiseConv2dNativeBackpropInput", "DepthwiseConv2dNativeBackpropFilter"],
    4,
    _PLANAR,
    depthwise=True,
)
_register_convolution(
    ["Conv3D", "Conv3DBackpropInputV2", "Conv3DBackpropFilterV2"], 5, {"data_format": "NDHWC", "dilations": [1] * 5}
)


@op(
    "Conv",
    inputs=["input: T", "filter: T"],
    outputs=["output: T"],
    attrs={"explicit_paddings": [], "data_format": "CHANNELS_LAST", "dilations": [], "batch_dims": 1, "groups": 1},
    T=_TYPES,
)
def conv(x: Value, kernel: Value, *, data_format: str, batch_dims: int, context: LoweringContext) -> Value:
    require_rank("the filter", kernel, 3, 4, 5)
    require(batch_dims >= 0, f"batch_dims must not be negative, but is {batch_dims}")
    require_rank("the input", x, batch_dims + kernel.rank - 1)
    batch = x.shape[:batch_dims]
    x = hlo.reshape(x, (math.prod(batch), *x.shape[batch_dims:]))
    result = Convolution.of(x.shape, kernel.shape, ImageLayout(data_format, x.rank), context.node.attrs).forward(
        x, kernel
    )
    return hlo.reshape(result, batch + result.shape[1:])
