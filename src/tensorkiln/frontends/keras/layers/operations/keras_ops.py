"""The functions of `keras.ops`, by the names of their classes. An op's options arrive as keywords."""

from __future__ import annotations

import math
import re
from functools import partial
from itertools import pairwise
from typing import Literal

from tensorkiln import dtypes
from tensorkiln.dtypes import BOOL, F32, I32
from tensorkiln.errors import ResourceExhaustedError, UnimplementedError
from tensorkiln.frontends.keras.emit import activations, arrays, images, windows
from tensorkiln.frontends.keras.emit.activations import ACTIVATIONS
from tensorkiln.frontends.keras.emit.arrays import Axes
from tensorkiln.frontends.keras.emit.images import Interpolation
from tensorkiln.frontends.keras.emit.products import einsum, matmul, tensordot
from tensorkiln.frontends.keras.emit.tensors import Size, Tensor, binary, cast, floating, indices, op, tensor
from tensorkiln.frontends.keras.emit.windows import DataFormat, PerAxis
from tensorkiln.frontends.keras.layers.normalization import EPSILON
from tensorkiln.frontends.keras.layers.operations import common
from tensorkiln.frontends.keras.layers.operations.common import Function, optional_dtype, unary
from tensorkiln.frontends.keras.layers.values import dtype_named
from tensorkiln.limits import MAX_DEPTH

_FLOAT_FUNCTIONS = "Ceil Cos Cosh Erf Erfc Erfinv Exp Expm1 Floor Lgamma Log Log1p Reciprocal Rsqrt Sin Sinh Sqrt Tan"
_BINARY = {
    **{
        name: name
        for name in ("Equal", "Greater", "GreaterEqual", "Less", "LessEqual", "Maximum", "Minimum", "NotEqual")
    },
    "Add": "AddV2",
    "Arctan2": "Atan2",
    "Divide": "RealDiv",
    "DivideNoNan": "DivNoNan",
    "FloorDivide": "FloorDiv",
    "Fmod": "Mod",
    "Mod": "FloorMod",
    "Multiply": "Mul",
    "Power": "Pow",
    "Subtract": "Sub",
    "TrueDivide": "RealDiv",
}
_ACTIVATIONS = (
    "Celu Elu Gelu Glu HardShrink HardSigmoid HardSilu HardTanh LeakyRelu LogSigmoid LogSoftmax Mish Relu Relu6 Selu "
    "Sigmoid Silu SoftShrink Softmax Softplus Softsign SparsePlus SparseSigmoid Sparsemax Squareplus Tanh TanhShrink "
    "Threshold"
)


def _pairwise(kind: str) -> Function:
    return lambda x1, x2: binary(kind, x1, x2)


def _reduction(kind: str) -> Function:
    def function(
        x: Tensor, axis: Axes = None, keepdims: bool = False, initial: object = None, dtype: object = None
    ) -> Tensor:
        is_counted = kind in ("Sum", "Prod") and x.dtype.kind in "bi" and x.dtype.itemsize < 4
        x = floating(x) if kind == "Mean" else cast(x, optional_dtype(dtype, I32 if is_counted else x.dtype))
        result = arrays.reduce(kind, x, axis, keepdims)
        return result if initial is None else binary(f"{kind}imum", result, initial)

    return function


def _position(kind: str, x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    found = op(kind, arrays.reshape(x, [-1]) if axis is None else x, indices(axis or 0), output_type=I32)
    return arrays.with_rank(found, x.rank, axis or 0) if keepdims else found


def _cumulative(kind: str, x: Tensor, axis: int | None = None, dtype: object = None) -> Tensor:
    x = cast(x, optional_dtype(dtype, x.dtype))
    return common.cumulative(kind, arrays.reshape(x, [-1]) if axis is None else x, axis or 0)


def _split(x: Tensor, indices_or_sections: int | list[int], axis: int = 0) -> list[Tensor]:
    if isinstance(indices_or_sections, int):
        return arrays.split(x, indices_or_sections, axis)
    bounds: list[Size | None] = [None, *indices_or_sections, None]
    return [arrays.cut(x, axis, start, stop) for start, stop in pairwise(bounds)]


def _take(x: Tensor, indices: Tensor, axis: int | None = None) -> Tensor:
    x, positions = arrays.reshape(x, [-1]) if axis is None else x, cast(indices, I32)
    return arrays.gather(x, arrays.where(positions < 0, positions + arrays.size(x, axis or 0), positions), axis or 0)


def _take_along_axis(x: Tensor, indices: Tensor, axis: int | None = None) -> Tensor:
    if axis is None:
        return _take(x, indices)
    rows, positions = (arrays.swap_axes(each, axis, -1) for each in (x, cast(indices, I32)))
    positions = arrays.where(positions < 0, positions + arrays.size(rows, -1), positions)
    leading = arrays.sizes(rows[..., 0] + cast(positions[..., 0], x.dtype))
    rows, positions = (arrays.broadcast_to(each, [*leading, arrays.size(each, -1)]) for each in (rows, positions))
    return arrays.swap_axes(arrays.gather(rows, positions, x.rank - 1, x.rank - 1), axis, -1)


def _tile(x: Tensor, repeats: int | list[int]) -> Tensor:
    listed = [repeats] if isinstance(repeats, int) else repeats
    return arrays.tile(arrays.with_rank(x, len(listed), 0), [1] * (x.rank - len(listed)) + listed)


def _pad(
    x: Tensor, pad_width: int | list[int] | list[list[int]], mode: str = "constant", constant_values: object = None
) -> Tensor:
    widths = (
        [[pad_width] * 2]
        if isinstance(pad_width, int)
        else pad_width
        if isinstance(pad_width[0], list)
        else [pad_width]
    )
    return arrays.pad(x, list(widths) * (x.rank if len(widths) == 1 else 1), mode, constant_values)


def _dot(x1: Tensor, x2: Tensor) -> Tensor:
    return tensordot(x1, x2, [-1, max(-2, -x2.rank)]) if x1.rank and x2.rank else x1 * x2


def _triangle(x: Tensor, k: int, is_lower: bool) -> Tensor:
    offsets = arrays.arange(arrays.size(x, -1)) - arrays.arange(arrays.size(x, -2))[:, None]
    return arrays.where(offsets <= k if is_lower else offsets >= k, x, False)


def _diff(a: Tensor, n: int = 1, axis: int = -1) -> Tensor:
    if n > MAX_DEPTH:
        raise ResourceExhaustedError(f"the order {n} passes the limit of {MAX_DEPTH}")
    for _ in range(n):
        a = arrays.cut(a, axis, 1, None) - arrays.cut(a, axis, None, -1)
    return a


def _round(x: Tensor, decimals: int = 0) -> Tensor:
    return op("Round", x * 10.0**decimals) / 10.0**decimals if decimals else op("Round", x)


def _nan_to_num(x: Tensor, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Tensor:
    largest = float(dtypes.finfo(x.dtype).max)
    ends = arrays.where(
        x > 0, tensor(largest if posinf is None else posinf, x.dtype), -largest if neginf is None else neginf
    )
    return arrays.where(op("IsNan", x), nan, arrays.where(op("IsInf", x), ends, x))


def _normalize(x: Tensor, axis: Axes = -1, order: float = 2, epsilon: float | None = None) -> Tensor:
    return x / arrays.maximum(arrays.norm(x, order, axis, True), EPSILON if epsilon is None else epsilon)


def _norm(x: Tensor, ord: float | None = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    if ord is not None and len(arrays.axes_of(x, axis)) > 1:
        raise UnimplementedError("a matrix norm with an `ord` is not supported")
    return arrays.norm(x, ord, axis, keepdims)


def _moments(x: Tensor, axes: Axes, keepdims: bool = False, synchronized: bool = False) -> list[Tensor]:
    return [y if keepdims else arrays.squeeze(y, arrays.axes_of(x, axes)) for y in arrays.moments(x, axes)]


def _pool(
    kind: str,
    inputs: Tensor,
    pool_size: PerAxis,
    strides: PerAxis | None = None,
    padding: str = "valid",
    data_format: DataFormat = None,
) -> Tensor:
    return windows.channels_last(inputs, data_format, lambda x: windows.pool(kind, x, pool_size, strides, padding))


def _convolution(is_depthwise: bool) -> Function:
    def function(
        inputs: Tensor,
        kernel: Tensor,
        strides: PerAxis = 1,
        padding: str = "valid",
        data_format: DataFormat = None,
        dilation_rate: PerAxis = 1,
    ) -> Tensor:
        convolve = partial(
            windows.convolve,
            kernel=kernel,
            strides=strides,
            padding=padding,
            dilation=dilation_rate,
            is_depthwise=is_depthwise,
        )
        return windows.channels_last(inputs, data_format, convolve)

    return function


def _resize(
    x: Tensor,
    size: list[int],
    interpolation: Interpolation = "bilinear",
    antialias: bool = False,
    crop_to_aspect_ratio: bool = False,
    pad_to_aspect_ratio: bool = False,
    fill_mode: Literal["constant"] = "constant",
    fill_value: float = 0.0,
    data_format: DataFormat = None,
) -> Tensor:
    def resized(x: Tensor) -> Tensor:
        if crop_to_aspect_ratio:
            x = images.crop_to_proportions(x, *size)
        elif pad_to_aspect_ratio:
            x = images.pad_to_proportions(x, size[0], size[1], fill_value)
        return images.resize(x, size, interpolation, antialias)

    return windows.channels_last(x, data_format, resized, -3)


def _one_hot(x: Tensor, num_classes: int, axis: int = -1, dtype: object = None, sparse: bool = False) -> Tensor:
    return arrays.one_hot(cast(x, I32), num_classes, optional_dtype(dtype, F32), axis)


KERAS_OPS: dict[str, Function] = {
    **{name: unary(name) for name in _FLOAT_FUNCTIONS.split()},
    **{f"Arc{name}": unary(f"A{name}") for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh")},
    **{f"Is{name.lower()}": unary(f"Is{name}") for name in ("Finite", "Inf", "Nan")},
    **{name: unary(name, needs_floats=False) for name in ("Sign", "Square")},
    **{name: _pairwise(kind) for name, kind in _BINARY.items()},
    **{name: ACTIVATIONS[re.sub("(?<=.)([A-Z])", r"_\1", name).lower()] for name in _ACTIVATIONS.split()},
    **{name: _reduction(name) for name in ("All", "Any", "Max", "Mean", "Min", "Prod", "Sum")},
    **{f"Arg{name.lower()}": partial(_position, f"Arg{name}") for name in ("Max", "Min")},
    **{name: partial(_cumulative, name) for name in ("Cumsum", "Cumprod")},
    **{name: partial(common.complex_part, name) for name in ("Real", "Imag")},
    **{name: partial(common.rearranged, name) for name in ("DepthToSpace", "SpaceToDepth")},
    **dict.fromkeys(["Abs", "Absolute", "Fabs"], common.absolute),
    **dict.fromkeys(["Copy", "StopGradient"], lambda x: x),
    "Amax": _reduction("Max"),
    "Amin": _reduction("Min"),
    "Append": lambda x1, x2, axis: arrays.concat([x1, x2], axis),
    "Argsort": lambda x, axis=-1: arrays.sort(x, axis)[1],
    "AveragePool": partial(_pool, "AvgPool"),
    "BroadcastTo": arrays.broadcast_to,
    "Cast": lambda x, dtype: tensor(x, dtype_named(dtype)),
    "Clip": lambda x, x_min, x_max: arrays.clip(x, x_min, x_max),
    "Concatenate": lambda xs, axis=0: arrays.concat(xs, axis),
    "Conv": _convolution(False),
    "ConvertToTensor": lambda x, dtype=None, sparse=None, ragged=None: tensor(x, dtype and dtype_named(dtype)),
    "CountNonzero": lambda x, axis=None: arrays.reduce("Sum", cast(cast(x, BOOL), I32), axis),
    "DepthwiseConv": _convolution(True),
    "Diff": _diff,
    "Dot": _dot,
    "Einsum": lambda *operands, subscripts: einsum(subscripts, *operands),
    "Exp2": lambda x: binary("Pow", 2.0, x),
    "ExpandDims": arrays.expand_dims,
    "Flip": lambda x, axis=None: arrays.reverse(x, axis),
    "FullLike": lambda x, fill_value, dtype=None: common.like(x, fill_value, dtype),
    "GetItem": common.get_item,
    "Hstack": lambda xs: arrays.concat(xs, min(1, xs[0].rank - 1)),
    "Hypot": lambda x1, x2: op("Sqrt", binary("AddV2", x1 * x1, x2 * x2)),
    "Log10": lambda x: op("Log", floating(x)) / math.log(10),
    "Log2": lambda x: op("Log", floating(x)) / math.log(2),
    "Logaddexp": lambda x1, x2: arrays.maximum(x1, x2) + op("Softplus", -op("Abs", binary("Sub", x1, x2))),
    "LogicalAnd": lambda x1, x2: common.logical("LogicalAnd", x1, x2),
    "LogicalNot": lambda x: ~cast(x, BOOL),
    "LogicalOr": lambda x1, x2: common.logical("LogicalOr", x1, x2),
    "LogicalXor": lambda x1, x2: common.logical("NotEqual", x1, x2),
    "Logsumexp": arrays.logsumexp,
    "Matmul": lambda x1, x2: matmul(x1, x2),
    "MaxPool": partial(_pool, "MaxPool"),
    "Moments": _moments,
    "Moveaxis": arrays.move_axis,
    "NanToNum": _nan_to_num,
    "Negative": unary("Neg", needs_floats=False),
    "Norm": _norm,
    "Normalize": _normalize,
    "OneHot": _one_hot,
    "OnesLike": lambda x, dtype=None: common.like(x, 1, dtype),
    "Outer": lambda x1, x2: arrays.reshape(tensor(x1), [-1, 1]) * arrays.reshape(tensor(x2), [-1]),
    "Pad": _pad,
    "Ravel": lambda x: arrays.reshape(x, [-1]),
    "ReLU": activations.relu,
    "Repeat": lambda x, repeats, axis=None: arrays.repeat(x, int(repeats), axis),
    "Reshape": lambda x, newshape: arrays.reshape(x, newshape),
    "Resize": _resize,
    "Roll": lambda x, shift, axis=None: common.roll(x, shift, axis),
    "Round": _round,
    "Slice": lambda inputs, start_indices, shape: op("Slice", inputs, indices(start_indices), indices(shape)),
    "Sort": lambda x, axis=-1: arrays.sort(x, axis)[0],
    "Split": _split,
    "Squeeze": arrays.squeeze,
    "Stack": lambda x, axis=0: arrays.stack(x, axis),
    "Std": lambda x, axis=None, keepdims=False: op("Sqrt", arrays.variance(floating(x), axis, keepdims)),
    "Swapaxes": lambda x, axis1, axis2: arrays.swap_axes(x, axis1, axis2),
    "Take": _take,
    "TakeAlongAxis": _take_along_axis,
    "Tensordot": lambda x1, x2, axes=2: tensordot(x1, x2, axes),
    "Tile": _tile,
    "TopK": lambda x, k, sorted=True, is_stable=True: arrays.top_k(x, k),
    "Transpose": lambda x, axes=None: arrays.transpose(x, axes),
    "Tril": lambda x, k=0: _triangle(x, k, True),
    "Triu": lambda x, k=0: _triangle(x, k, False),
    "Trunc": lambda x: arrays.where(x < 0, op("Ceil", x), op("Floor", x)),
    "Unstack": arrays.unstack,
    "Var": lambda x, axis=None, keepdims=False: arrays.variance(floating(x), axis, keepdims),
    "Vstack": lambda xs: arrays.concat([arrays.with_rank(tensor(x), 2, 0) for x in xs], 0),
    "Where": lambda condition, x1, x2: arrays.where(condition, x1, x2),
    "ZerosLike": lambda x, dtype=None: common.like(x, 0, dtype),
}
