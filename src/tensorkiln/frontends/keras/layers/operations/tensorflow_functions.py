"""TensorFlow's functions, by the names that TFOpLambda records. Each has the parameters' names of the original."""

from __future__ import annotations

import re
import typing
from functools import partial, reduce
from typing import Literal

from tensorkiln import dtypes
from tensorkiln.dtypes import BOOL, F32, I32, I64
from tensorkiln.errors import UnimplementedError
from tensorkiln.frontends.keras.emit import activations, arrays, images, windows
from tensorkiln.frontends.keras.emit.activations import ACTIVATIONS
from tensorkiln.frontends.keras.emit.arrays import Axes
from tensorkiln.frontends.keras.emit.images import Interpolation
from tensorkiln.frontends.keras.emit.products import matmul, tensordot
from tensorkiln.frontends.keras.emit.tensors import Tensor, binary, cast, indices, op, promoted, tensor
from tensorkiln.frontends.keras.layers.operations import common
from tensorkiln.frontends.keras.layers.operations.common import Function, optional_dtype, unary
from tensorkiln.frontends.keras.layers.values import dtype_named

_UNARY = (
    "Acos Acosh Asin Asinh Atan Atanh Ceil Conj Cos Cosh Erf Erfc Exp Expm1 Floor IsFinite IsInf IsNan Lgamma Log "
    "Log1p LogicalNot Reciprocal Round Rsqrt Sign Sin Sinh Sqrt Square Tan"
)
_BINARY = {
    **{
        name.lower(): name for name in ("Equal", "FloorDiv", "FloorMod", "Greater", "Less", "Maximum", "Minimum", "Pow")
    },
    **dict.fromkeys(["divide", "realdiv", "truediv"], "RealDiv"),
    "add": "AddV2",
    "atan2": "Atan2",
    "divide_no_nan": "DivNoNan",
    "eq": "Equal",
    "floor_div": "FloorDiv",
    "greater_equal": "GreaterEqual",
    "less_equal": "LessEqual",
    "logical_and": "LogicalAnd",
    "logical_or": "LogicalOr",
    "logical_xor": "NotEqual",
    "mod": "FloorMod",
    "multiply": "Mul",
    "multiply_no_nan": "MulNoNan",
    "ne": "NotEqual",
    "not_equal": "NotEqual",
    "squared_difference": "SquaredDifference",
    "subtract": "Sub",
}
_ACTIVATIONS = "elu gelu log_sigmoid relu relu6 selu sigmoid silu softplus softsign swish tanh"
# Where these of TensorFlow 1 have a namesake in TensorFlow 2, it takes the same arguments or a part of them.
_FROM_VERSION_1 = re.compile(
    r"floor_div|norm|transpose|nn\.(depthwise_conv2d|depth_to_space|space_to_depth|leaky_relu|conv2d|max_pool|avg_pool)|shape|size|squeeze|gather|gather_nd|expand_dims|pad|(math\.)?reduce_\w+"
)


def _pairwise(kind: str) -> Function:
    """Makes a function of two operands. The second is `y`, `other` or `x`, depending on the function."""
    return lambda first, /, *rest, **named: binary(kind, first, *rest, *named.values())


def _reduction(compute: Function) -> Function:
    def function(x: Tensor, axis: Axes = None, keepdims: bool | None = False) -> object:
        return compute(x, axis, bool(keepdims))

    return function


def _position(kind: str, x: Tensor, axis: int | None = None, output_type: object = None) -> Tensor:
    return op(kind, x, indices(axis or 0), output_type=optional_dtype(output_type, I64))


def _matmul(
    a: Tensor,
    b: Tensor,
    transpose_a: bool = False,
    transpose_b: bool = False,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
) -> Tensor:
    def side(x: Tensor, is_transposed: bool, is_adjoint: bool) -> Tensor:
        x = op("Conj", x) if is_adjoint and x.dtype in dtypes.COMPLEX else x
        return arrays.swap_axes(x, -1, -2) if is_transposed or is_adjoint else x

    a, b = promoted([a, b])
    return matmul(side(a, transpose_a, adjoint_a), side(b, transpose_b, adjoint_b))


def _transpose(a: Tensor, perm: list[int] | None = None, conjugate: bool = False) -> Tensor:
    return arrays.transpose(op("Conj", a) if conjugate and a.dtype in dtypes.COMPLEX else a, perm)


def _gather(
    params: Tensor, indices: Tensor, validate_indices: object = None, axis: int | None = None, batch_dims: int = 0
) -> Tensor:
    return arrays.gather(params, indices, batch_dims if axis is None else axis, batch_dims)


def _one_hot(
    x: Tensor,
    depth: object,
    on_value: object = None,
    off_value: object = None,
    axis: int | None = None,
    dtype: object = None,
) -> Tensor:
    given = [tensor(value).dtype for value in (on_value, off_value) if value is not None]
    on, off = 1 if on_value is None else on_value, 0 if off_value is None else off_value
    return arrays.one_hot(
        x, depth, optional_dtype(dtype, given[0] if given else F32), -1 if axis is None else axis, on, off
    )


def _resize(
    x: Tensor,
    size: object,
    method: Interpolation = "bilinear",
    preserve_aspect_ratio: Literal[False] = False,
    antialias: bool = False,
) -> Tensor:
    return images.resize(x, size, method, antialias)


def _spatial(value: int | list[int] | None, rank: int) -> int | list[int]:
    """Takes the spatial part of a value that may have one number for all axes, or one for every axis."""
    if isinstance(value, list):
        return value[0] if len(value) == 1 else value[1:-1] if len(value) == rank else value
    return value or 1


def _convolution(is_depthwise: bool) -> Function:
    def function(
        x: Tensor,
        filters: Tensor | None = None,
        strides: int | list[int] | None = None,
        padding: Literal["valid", "same"] = "valid",
        data_format: Literal["nwc", "nhwc", "ndhwc"] | None = None,
        dilations: int | list[int] | None = None,
        **renamed: object,
    ) -> Tensor:
        if renamed.keys() - {"filter", "stride", "rate", "use_cudnn_on_gpu"}:
            raise UnimplementedError(f"the arguments {sorted(renamed)} are not supported")
        kernel = tensor(renamed.get("filter") or filters, x.dtype)
        steps = typing.cast(int | list[int] | None, renamed.get("stride", strides))
        dilations = typing.cast(int | list[int] | None, renamed.get("rate", dilations))
        return windows.convolve(
            x, kernel, _spatial(steps, x.rank), padding, _spatial(dilations, x.rank), is_depthwise=is_depthwise
        )

    return function


def _pooling(kind: str) -> Function:
    def function(
        x: Tensor,
        ksize: int | list[int],
        strides: int | list[int] | None,
        padding: Literal["valid", "same"],
        data_format: Literal["nwc", "nhwc", "ndhwc"] | None = None,
    ) -> Tensor:
        return windows.pool(kind, x, _spatial(ksize, x.rank), _spatial(strides, x.rank), padding)

    return function


def _random(kind: str, shape: object, scale: object, offset: object, dtype: object, seed: None) -> Tensor:
    if seed is not None:
        raise UnimplementedError("a seed is not supported, since its stream depends on the program that set it")
    return op(kind, indices(shape), dtype=optional_dtype(dtype, F32)) * scale + offset


def _softmax(compute: Function) -> Function:
    return lambda logits, axis=None: compute(logits, -1 if axis is None else axis)


_FUNCTIONS: dict[str, Function] = {
    **{re.sub("(?<=.)([A-Z])", r"_\1", name).lower(): unary(name, needs_floats=False) for name in _UNARY.split()},
    **{name: _pairwise(kind) for name, kind in _BINARY.items()},
    **{name: ACTIVATIONS[name] for name in _ACTIVATIONS.split()},
    **{
        f"reduce_{x.lower()}": _reduction(partial(arrays.reduce, x))
        for x in ("All", "Any", "Max", "Mean", "Min", "Prod", "Sum")
    },
    **{name.lower(): partial(_position, name) for name in ("ArgMax", "ArgMin")},
    **{name.lower(): partial(common.complex_part, name) for name in ("Real", "Imag")},
    **{f"conv{rank}d": _convolution(False) for rank in (1, 2, 3)},
    **{
        f"{kind.lower()}_pool{rank}": _pooling(f"{kind}Pool")
        for kind in ("Avg", "Max")
        for rank in ("", "1d", "2d", "3d")
    },
    **dict.fromkeys(["identity", "stop_gradient"], lambda x: x),
    "abs": common.absolute,
    "add_n": lambda inputs: reduce(partial(binary, "AddV2"), inputs),
    "argsort": lambda x, axis=-1, direction="", stable=False: arrays.sort(x, axis, direction == "DESCENDING")[1],
    "bias_add": lambda value, bias, data_format=None: (
        value
        + arrays.along(
            tensor(bias, value.dtype), [1 if str(data_format).startswith("NC") else value.rank - 1], value.rank
        )
    ),
    "broadcast_to": arrays.broadcast_to,
    "cast": lambda x, dtype: tensor(x, dtype_named(dtype)),
    "clip_by_value": lambda t, clip_value_min, clip_value_max: arrays.clip(t, clip_value_min, clip_value_max),
    "concat": arrays.concat,
    "convert_to_tensor": lambda value, dtype=None, dtype_hint=None: tensor(value, dtype and dtype_named(dtype)),
    "convolution": _convolution(False),
    "count_nonzero": lambda x, axis=None, keepdims=None, dtype=None: arrays.reduce(
        "Sum", cast(cast(x, BOOL), optional_dtype(dtype, I64)), axis, keepdims
    ),
    "cumprod": lambda x, axis=0, **options: common.cumulative("Cumprod", x, axis, **options),
    "cumsum": lambda x, axis=0, **options: common.cumulative("Cumsum", x, axis, **options),
    "depth_to_space": partial(common.rearranged, "DepthToSpace"),
    "depthwise_conv2d": _convolution(True),
    "ensure_shape": lambda x, shape: arrays.known_as(
        op("EnsureShape", x, shape=tuple(-1 if n is None else n for n in shape), gives=[x.shape]), tuple(shape)
    ),
    "expand_dims": arrays.expand_dims,
    "fill": lambda dims, value: arrays.fill(dims, value, None),
    "gather": _gather,
    "gather_nd": lambda params, indices: op("GatherNd", tensor(params), tensor(indices)),
    "getitem": lambda x, slice_spec, var=None: common.get_item(tensor(x), slice_spec),
    "image.extract_patches": lambda x, sizes, strides, rates, padding: op(
        "ExtractImagePatches", x, ksizes=sizes, strides=strides, rates=rates, padding=padding
    ),
    "image.flip_left_right": lambda image: arrays.reverse(image, -2),
    "image.flip_up_down": lambda image: arrays.reverse(image, -3),
    "image.grayscale_to_rgb": lambda x: arrays.tile(x, [1] * (x.rank - 1) + [3]),
    "image.resize": _resize,
    "l2_normalize": lambda x, axis=None, epsilon=1e-12: arrays.l2_normalize(x, axis, epsilon),
    "leaky_relu": lambda features, alpha=0.2: activations.leaky_relu(features, alpha),
    "log_softmax": _softmax(activations.log_softmax),
    "matmul": _matmul,
    "matrix_transpose": lambda a: arrays.swap_axes(a, -1, -2),
    "negative": unary("Neg", needs_floats=False),
    "norm": lambda x, ord="euclidean", axis=None, keepdims=None: arrays.norm(
        x, ord, axis if axis is None else int(axis), keepdims
    ),
    "one_hot": _one_hot,
    "ones": lambda shape, dtype=None: arrays.fill(shape, 1, optional_dtype(dtype, F32)),
    "ones_like": lambda x, dtype=None: common.like(x, 1, dtype),
    "pad": lambda x, paddings, mode="constant", constant_values=0: arrays.pad(x, paddings, mode, constant_values),
    "random.normal": lambda shape, mean=0, stddev=1, dtype=None, seed=None: _random(
        "RandomStandardNormal", shape, stddev, mean, dtype, seed
    ),
    "range": lambda start, limit=None, delta=1, dtype=None: tensor(
        arrays.arange(start, limit, delta), dtype and dtype_named(dtype)
    ),
    "reduce_logsumexp": _reduction(arrays.logsumexp),
    "reduce_std": _reduction(lambda *arguments: op("Sqrt", arrays.variance(*arguments))),
    "reduce_variance": _reduction(arrays.variance),
    "repeat": lambda x, repeats, axis=None: arrays.repeat(
        tensor(x), arrays.reshape(indices(repeats), []) if isinstance(repeats, list) else repeats, axis
    ),
    "reshape": lambda x, shape: arrays.reshape(tensor(x), shape),
    "reverse": arrays.reverse,
    "roll": common.roll,
    "shape": lambda x, out_type=None: op("Shape", x, out_type=optional_dtype(out_type, I32)),
    "size": lambda x, out_type=None: tensor(arrays.count(arrays.sizes(x)), optional_dtype(out_type, I32)),
    "slice": lambda x, begin, size: op("Slice", x, indices(begin), indices(size)),
    "softmax": _softmax(activations.softmax),
    "sort": lambda x, axis=-1, direction="": arrays.sort(x, axis, direction == "DESCENDING")[0],
    "space_to_depth": partial(common.rearranged, "SpaceToDepth"),
    "split": lambda value, num_or_size_splits, axis=0, num=None: arrays.split(value, num_or_size_splits, axis),
    "squeeze": arrays.squeeze,
    "stack": arrays.stack,
    "tensordot": lambda a, b, axes: tensordot(a, b, axes),
    "tile": lambda x, multiples: arrays.tile(tensor(x), multiples),
    "top_k": lambda x, k=1, sorted=True: arrays.top_k(x, k),
    "transpose": _transpose,
    "unstack": arrays.unstack,
    "where": lambda condition, x, y: arrays.where(condition, x, y),
    "zeros": lambda shape, dtype=None: arrays.fill(shape, 0, optional_dtype(dtype, F32)),
    "zeros_like": lambda x, dtype=None: common.like(x, 0, dtype),
}


def find_function(name: str) -> Function | None:
    older = name.removeprefix("compat.v1.")
    if older != name and not _FROM_VERSION_1.fullmatch(older):
        return None
    return _FUNCTIONS.get(re.sub(r"^(__operators__|dtypes|linalg|math|nn)\.", "", older))
