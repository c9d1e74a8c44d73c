"""Convolves and pools along one to three axes. Channels come last."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import numpy as np

from tensorkiln.errors import InvalidArgumentError
from tensorkiln.frontends.keras.emit import arrays
from tensorkiln.frontends.keras.emit.shapes import known
from tensorkiln.frontends.keras.emit.tensors import Size, Tensor, constant, indices, op

DataFormat: TypeAlias = Literal["channels_last", "channels_first"] | None
PerAxis: TypeAlias = int | list[int]


def per_axis(value: int | Sequence[int], rank: int) -> list[int]:
    listed = [value] * rank if isinstance(value, int) else list(value)
    if len(listed) != rank or min(listed) < 1:
        raise InvalidArgumentError(f"{value} must be a positive number for each of {rank} axes")
    return listed


def channels_last(x: Tensor, data_format: DataFormat, compute: Callable[[Tensor], Tensor], axis: int = 1) -> Tensor:
    """Applies `compute`, which needs the channels last, to a tensor that may have them at `axis`."""
    if data_format != "channels_first":
        return compute(x)
    return arrays.move_axis(compute(arrays.move_axis(x, axis, -1)), -1, axis)


def _steps(value: int | Sequence[int], rank: int) -> list[int]:
    """Makes an op's attribute. TensorFlow's ops have at least two axes, so a lone one is the second."""
    return [1, *[1] * (rank == 1), *per_axis(value, rank), 1]


def convolve(
    x: Tensor, kernel: Tensor, strides: PerAxis, padding: str, dilation: PerAxis, *, is_depthwise: bool = False
) -> Tensor:
    rank = kernel.rank - 2
    if x.rank > kernel.rank:  # All the leading axes are the batch.
        shape = arrays.sizes(x)
        rows = arrays.reshape(x, [arrays.count(shape[: -rank - 1]), *shape[-rank - 1 :]])
        result = convolve(rows, kernel, strides, padding, dilation, is_depthwise=is_depthwise)
        return arrays.reshape(result, [*shape[: -rank - 1], *arrays.sizes(result)[1:]])
    if padding == "causal":
        reach = per_axis(dilation, 1)[0] * (known(kernel.shape[:1], "the size of a kernel")[0] - 1)
        x, padding = arrays.pad_axis(x, 1, reach, 0), "valid"
    if rank == 1:
        x, kernel = arrays.expand_dims(x, 1), arrays.expand_dims(kernel, 0)
    kind = "DepthwiseConv2dNative" if is_depthwise else "Conv3D" if rank == 3 else "Conv2D"
    steps = _steps(strides, rank)
    if is_depthwise and rank == 1:
        steps[1] = steps[2]  # The op takes only equal strides.
    result = op(kind, x, kernel, strides=steps, padding=padding.upper(), dilations=_steps(dilation, rank))
    return arrays.squeeze(result, 1) if rank == 1 else result


def convolve_transposed(
    x: Tensor, kernel: Tensor, strides: PerAxis, padding: str, dilation: PerAxis, output_padding: PerAxis | None
) -> Tensor:
    rank = kernel.rank - 2
    extras = output_padding if isinstance(output_padding, list) else [output_padding] * rank
    batch, *lengths, _ = arrays.sizes(x)
    window = known(kernel.shape[:rank], "the size of a kernel")
    shape: list[Size] = [batch, *[1] * (rank == 1)]
    for length, width, stride, rate, extra in zip(
        lengths, window, per_axis(strides, rank), per_axis(dilation, rank), extras, strict=True
    ):
        reach = (width - 1) * rate + 1
        if extra is None:
            last = max(reach, stride) if padding == "valid" else stride
        else:
            last = (reach if padding == "valid" else reach % 2) + extra
        shape.append(length * stride if last == stride else length * stride + (last - stride))
    target = indices([*shape, arrays.size(kernel, -2)])
    if rank == 1:
        x, kernel = arrays.expand_dims(x, 1), arrays.expand_dims(kernel, 0)
    kind = "Conv3DBackpropInputV2" if rank == 3 else "Conv2DBackpropInput"
    steps, rates = _steps(strides, rank), _steps(dilation, rank)
    result = op(kind, target, kernel, x, strides=steps, padding=padding.upper(), dilations=rates)
    return arrays.squeeze(result, 1) if rank == 1 else result


def pool(kind: str, x: Tensor, window: PerAxis, strides: PerAxis | None, padding: str) -> Tensor:
    """Pools with "MaxPool" or "AvgPool"."""
    rank = x.rank - 2
    result = op(
        kind + "3D" * (rank == 3),
        arrays.expand_dims(x, 1) if rank == 1 else x,
        ksize=_steps(window, rank),
        strides=_steps(strides or window, rank),
        padding=padding.upper(),
    )
    return arrays.squeeze(result, 1) if rank == 1 else result


def pool_adaptively(kind: str, x: Tensor, counts: PerAxis) -> Tensor:
    """Pools to a given size with "Max" or "Mean". Window i covers the i-th part of an axis, rounded outwards."""
    for axis, count in enumerate(per_axis(counts, x.rank - 2), 1):
        (length,) = known(x.shape[axis : axis + 1], "the size of each pooled axis")
        arrays.require_small(count + length)
        starts, stops = np.arange(count) * length // count, -(np.arange(1, count + 1) * length // -count)
        places = starts[:, None] + np.arange((stops - starts).max())
        windows = arrays.gather(x, indices(np.minimum(places, stops[:, None] - 1)), axis)
        if kind == "Max":
            x = arrays.reduce("Max", windows, axis + 1)
        else:
            is_inside = arrays.along(constant(places < stops[:, None]), [axis, axis + 1], windows.rank)
            widths = arrays.along(constant(stops - starts, x.dtype), [axis], x.rank)
            x = arrays.reduce("Sum", arrays.where(is_inside, windows, 0), axis + 1) / widths
    return x
