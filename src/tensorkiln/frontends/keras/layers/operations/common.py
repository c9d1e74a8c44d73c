"""What TensorFlow's functions and `keras.ops` have in common."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from tensorkiln import dtypes
from tensorkiln.dtypes import BOOL, I32, DType
from tensorkiln.frontends.keras.emit import arrays
from tensorkiln.frontends.keras.emit.tensors import Tensor, binary, cast, floating, indices, op, tensor
from tensorkiln.frontends.keras.layers.values import dtype_named

Function: TypeAlias = Callable[..., object]


def unary(kind: str, *, needs_floats: bool = True) -> Function:
    def function(x: Tensor) -> Tensor:
        return op(kind, floating(x) if needs_floats else x)

    return function


def optional_dtype(name: object, otherwise: DType) -> DType:
    return otherwise if name is None else dtype_named(name)


def absolute(x: Tensor) -> Tensor:
    if x.dtype in dtypes.COMPLEX:
        return op("ComplexAbs", x, Tout=dtypes.real_part(x.dtype))
    return op("Abs", x)


def complex_part(kind: str, x: Tensor) -> Tensor:
    if x.dtype in dtypes.COMPLEX:
        return op(kind, x, Tout=dtypes.real_part(x.dtype))
    return x if kind == "Real" else op("ZerosLike", x)


def logical(kind: str, x: object, y: object) -> Tensor:
    return binary(kind, tensor(x, BOOL), tensor(y, BOOL))


def get_item(x: Tensor, key: object) -> Tensor:
    if isinstance(key, Tensor) and key.rank:
        return arrays.gather(x, key)
    return x[tuple(key) if isinstance(key, list) else key]


def like(x: Tensor, value: object, dtype: object = None) -> Tensor:
    return arrays.fill(arrays.sizes(x), value, optional_dtype(dtype, x.dtype))


def cumulative(kind: str, x: Tensor, axis: int, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return op(kind, cast(x, I32) if x.dtype == BOOL else x, indices(axis), exclusive=exclusive, reverse=reverse)


def roll(x: Tensor, shift: object, axis: object) -> Tensor:
    if axis is None:
        return arrays.reshape(roll(arrays.reshape(x, [-1]), shift, 0), arrays.sizes(x))
    return op("Roll", x, indices(shift), indices(axis))


def rearranged(kind: str, x: Tensor, block_size: int, data_format: str = "NHWC") -> Tensor:
    """Moves blocks between the channels and space, with "DepthToSpace" or "SpaceToDepth"."""
    layout = {"channels_last": "NHWC", "channels_first": "NCHW"}.get(data_format, data_format)
    return op(kind, x, block_size=block_size, data_format=layout)
