"""Converts the tensors of gRPC requests and responses."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import InvalidArgumentError, OpError
from tensorkiln.formats import tensors
from tensorkiln.formats.messages import Message, TensorProto
from tensorkiln.frontends.specs import TensorSpec
from tensorkiln.serving.calls import BRIEF_BYTES, Context, Tensors
from tensorkiln.serving.limits import MAX_RANK
from tensorkiln.serving.signatures import type_name
from tensorkiln.serving.status import too_large

# The dtypes whose packed values are just their bytes.
_VERBATIM = {dtypes.F32, dtypes.F64, dtypes.C64, dtypes.C128, dtypes.BOOL}


def decode_inputs(
    protos: Mapping[str, Message], specs: Mapping[str, TensorSpec], limit: int, context: Context
) -> Tensors:
    """Decodes tensors of at most `limit` bytes in all. A few bytes can declare any shape, so that is checked first."""
    inputs, total = {}, 0
    for key in protos:
        proto = protos[key]
        dtype, shape = _dtype(key, proto, specs[key].dtype), _shape(key, proto.tensor_shape)
        # An empty tensor counts too, since a model may reduce it or loop over it.
        total += math.prod(filter(None, shape)) * dtype.itemsize
        if total > limit:
            raise too_large(f"the input {key!r} of shape {list(shape)}", limit)
        if total > 8 * BRIEF_BYTES:
            context.require_thread()
        try:
            inputs[key] = _values(proto, dtype, shape)
        except OpError as error:
            raise InvalidArgumentError(f"tensor parsing error: {key}: {error}") from None
        if dtype == dtypes.STRING and (repeats := inputs[key].size - len(strings := proto.string_val)) > 0 and strings:
            total += repeats * len(strings[-1])
            if total > limit:
                raise too_large(f"the input {key!r}, whose last string is repeated,", limit)
    return inputs


def _dtype(key: str, proto: Message, declared: DType | None) -> DType:
    try:
        dtype = tensors.to_element_dtype(proto.dtype)
    except OpError as error:
        raise InvalidArgumentError(f"tensor parsing error: {key}: {error}") from None
    if declared is not None and dtype != declared:
        raise InvalidArgumentError(
            f"Expects the input {key} to be {type_name(declared)} but {type_name(dtype)} is provided"
        )
    return dtype


def _shape(key: str, proto: Message) -> tensors.Shape:
    if len(dims := proto.dim) > MAX_RANK:
        raise InvalidArgumentError(f"tensor parsing error: {key}: its rank passes the limit of {MAX_RANK}")
    shape = tuple([dim.size for dim in dims])
    if proto.unknown_rank or min(shape, default=0) < 0:
        raise InvalidArgumentError(f"tensor parsing error: {key}: its shape is not fully known")
    return shape


def _values(proto: Message, dtype: DType, shape: tensors.Shape) -> Array:
    if content := proto.tensor_content:
        if dtype == dtypes.STRING and len(content) < math.prod(shape):
            raise InvalidArgumentError("its content is cut short")
        return tensors.from_content(np.frombuffer(content, np.uint8), dtype, shape)
    values = tensors.listed_values(proto, dtype)
    return values.reshape(shape) if len(values) == math.prod(shape) else tensors.repeat_last(values, shape)


def encode_tensor(x: Array, proto: Message, as_content: bool) -> None:
    """Fills a PackedTensor."""
    dtype = x.dtype
    proto.dtype, proto.tensor_shape = tensors.NUMBER_OF_DTYPE[dtype], _serialized_shape(x.shape)
    if dtype == dtypes.STRING:
        proto.string_val.extend(x.flat)
    elif as_content:
        proto.tensor_content = x.tobytes()
    elif dtype in _VERBATIM:
        setattr(proto, tensors.VALUE_FIELDS[dtype][0], x.tobytes())
    else:
        numbers = x.view(np.uint16) if dtype in dtypes.NARROW_FLOATS else x
        getattr(proto, tensors.VALUE_FIELDS[dtype][0]).extend(numbers.ravel().tolist())


@lru_cache(1024)
def _serialized_shape(shape: tensors.Shape) -> bytes:
    return bytes(TensorProto(tensor_shape=tensors.shape_fields(shape)).tensor_shape.SerializeToString())
