"""Converts TensorFlow's dtypes, shapes and TensorProtos to and from NumPy's."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import ml_dtypes
import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import InvalidArgumentError, ResourceExhaustedError, UnimplementedError
from tensorkiln.formats import messages
from tensorkiln.formats.messages import Message
from tensorkiln.limits import MAX_RANK, MAX_REPEATED_BYTES, MAX_TENSOR_BYTES
from tensorkiln.support.buffers import aligned_copy, aligned_empty
from tensorkiln.support.encoding import read_varints
from tensorkiln.support.records import dataclass

Shape = tuple[int, ...]
Contents = Mapping[int, Array]  # large tensors' bytes, by their `content_key`

# A larger constant of one repeated value is a view of that value, and takes no memory.
_LARGEST_FILLED_BYTES = 1 << 12

_MAX_UNSET_VARIANTS = 1 << 12
_MAX_VARIANT_DEPTH = 16

_REF = 100  # what a reference type adds to its element type's number
NUMBER_OF_DTYPE = {
    dtypes.F32: 1,
    dtypes.F64: 2,
    dtypes.I32: 3,
    dtypes.U8: 4,
    dtypes.I16: 5,
    dtypes.I8: 6,
    dtypes.STRING: 7,
    dtypes.C64: 8,
    dtypes.I64: 9,
    dtypes.BOOL: 10,
    dtypes.BF16: 14,
    dtypes.U16: 17,
    dtypes.C128: 18,
    dtypes.F16: 19,
    dtypes.RESOURCE: 20,
    dtypes.VARIANT: 21,
    dtypes.U32: 22,
    dtypes.U64: 23,
    np.dtype(ml_dtypes.float8_e5m2): 24,
    np.dtype(ml_dtypes.float8_e4m3fn): 25,
    np.dtype(ml_dtypes.int4): 29,
    np.dtype(ml_dtypes.uint4): 30,
}
_QUANTIZED = {11: dtypes.I8, 12: dtypes.U8, 13: dtypes.I32, 15: dtypes.I16, 16: dtypes.U16}
_DTYPES = {number: dtype for dtype, number in NUMBER_OF_DTYPE.items()} | _QUANTIZED

# The field that lists a dtype's values, and the dtype of that field's items.
VALUE_FIELDS = {
    dtypes.F32: ("float_val", dtypes.F32),
    dtypes.F64: ("double_val", dtypes.F64),
    dtypes.C64: ("scomplex_val", dtypes.F32),
    dtypes.C128: ("dcomplex_val", dtypes.F64),
    dtypes.I64: ("int64_val", dtypes.I64),
    dtypes.U32: ("uint32_val", dtypes.U32),
    dtypes.U64: ("uint64_val", dtypes.U64),
    dtypes.BOOL: ("bool_val", dtypes.BOOL),
    dtypes.STRING: ("string_val", dtypes.STRING),
    **dict.fromkeys(dtypes.NARROW_FLOATS, ("half_val", dtypes.I32)),
    **dict.fromkeys([dtypes.I8, dtypes.U8, dtypes.I16, dtypes.U16, dtypes.I32], ("int_val", dtypes.I32)),
}


def to_dtype(number: int) -> DType:
    """Converts a dtype's number. A reference type gives its element type, and a quantized type its integer type."""
    dtype = _DTYPES.get(number - _REF if number > _REF else number)
    if dtype is None:
        raise UnimplementedError(f"TensorFlow's dtype number {number} is not supported")
    return dtype


def quantized_number(number: int) -> int | None:
    """Gives a dtype's number if the dtype is quantized, which `to_dtype` does not tell."""
    return number if number in _QUANTIZED else None


def to_element_dtype(number: int) -> DType:
    """Converts the dtype's number of a stored tensor, which cannot be a resource or a variant."""
    if (dtype := to_dtype(number)) not in dtypes.ALL:
        raise UnimplementedError(f"stored values of dtype {dtypes.name(dtype)} are not supported")
    return dtype


def to_shape(proto: Message) -> Shape | None:
    """Converts a TensorShapeProto. -1 is an unknown size, and None an unknown rank."""
    return None if proto.unknown_rank else tuple([max(dim.size, -1) for dim in proto.dim])


def to_known_shape(proto: Message) -> Shape:
    return known_shape(to_shape(proto))


def known_shape(shape: Shape | None) -> Shape:
    if shape is None or -1 in shape:
        raise InvalidArgumentError(f"a stored tensor needs a fully known shape, but has {shape}")
    if len(shape) > MAX_RANK or math.prod(filter(None, shape)) >= 1 << 58:
        raise ResourceExhaustedError(f"a tensor of shape {shape} is too large")
    return shape


def to_array(proto: Message, contents: Contents | None = None) -> Array:
    """Converts a TensorProto to a read-only array."""
    dtype, shape = to_element_dtype(proto.dtype), to_known_shape(proto.tensor_shape)
    if contents and proto.content_key in contents:
        array = from_content(contents[proto.content_key], dtype, shape)
    elif content := proto.tensor_content:
        array = aligned_copy(from_content(np.frombuffer(content, np.uint8), dtype, shape))
    else:
        array = repeat_last(listed_values(proto, dtype), shape)
    array.flags.writeable = False
    return array


@dataclass(frozen=True)
class StoredVariant:
    """An element of a tensor of variants, as a file holds it. Its `type_name` says what the rest means."""

    type_name: bytes
    metadata: bytes
    tensors: tuple[Array, ...]


def to_constant(proto: Message, contents: Contents | None = None, depth: int = 0) -> Array:
    """Converts a TensorProto that may hold variants. One that it leaves unset is None."""
    if proto.dtype != NUMBER_OF_DTYPE[dtypes.VARIANT]:
        return to_array(proto, contents)
    if depth == _MAX_VARIANT_DEPTH:
        raise ResourceExhaustedError(f"variants may be nested at most {_MAX_VARIANT_DEPTH} deep")
    shape, stored = to_known_shape(proto.tensor_shape), proto.variant_val
    content = (contents or {}).get(proto.content_key, np.frombuffer(proto.tensor_content, np.uint8))
    if len(content):
        stored = [
            messages.parse(messages.VariantTensorDataProto, x) for x in from_content(content, dtypes.STRING, shape).flat
        ]
    if math.prod(shape) > len(stored) + _MAX_UNSET_VARIANTS:
        raise ResourceExhaustedError(f"a constant of shape {shape} has too many variants that are not set")
    items = np.empty(math.prod(shape), dtypes.VARIANT)
    for index, x in enumerate(stored[: len(items)]):
        held = tuple(to_constant(tensor, contents, depth + 1) for tensor in x.tensors)
        items["variant"][index] = StoredVariant(x.type_name, x.metadata, held)
    items.flags.writeable = False
    return items.reshape(shape)


def listed_values(proto: Message, dtype: DType) -> Array:
    """Reads the values in a TensorProto's field for `dtype`, as a vector."""
    field, listed = VALUE_FIELDS[dtype]
    items = getattr(proto, field)
    # Where protobuf has `__array__`, numbers are copied at once.
    values = np.fromiter(items[:], listed, len(items)) if dtype == dtypes.STRING else np.array(items, listed)
    if dtype in dtypes.COMPLEX:
        return values[: len(values) // 2 * 2].view(dtype)
    return values.astype(np.uint16).view(dtype) if dtype in dtypes.NARROW_FLOATS else values.astype(dtype, copy=False)


def as_listed(array: Array) -> Message:
    """Makes the TensorProto from which `listed_values` reads the array's elements."""
    field, listed = VALUE_FIELDS[array.dtype]
    values = np.ascontiguousarray(array).reshape(-1)
    if array.dtype in dtypes.COMPLEX | dtypes.NARROW_FLOATS:
        values = values.view(listed if array.dtype in dtypes.COMPLEX else np.uint16)
    return messages.TensorProto(**{field: values.tolist()})


def repeat_last(values: Array, shape: Shape) -> Array:
    """Fills `shape` with the values, and the rest with the last of them, as a TensorProto means it."""
    count = math.prod(shape)
    limit = MAX_TENSOR_BYTES if len(values) <= 1 else MAX_REPEATED_BYTES
    if count > len(values) and count * values.itemsize > limit:
        raise ResourceExhaustedError(f"a constant of shape {shape} passes the limit of {limit >> 30} GiB")
    if len(values) <= 1 and count * values.itemsize > _LARGEST_FILLED_BYTES:
        return np.broadcast_to(repeat_last(values, ()), shape)
    array = aligned_empty((count,), values.dtype)
    array[: len(values)] = values[:count]
    if count > len(values):
        array[len(values) :] = values[-1:] if len(values) else dtypes.zeros((1,), values.dtype)
    return array.reshape(shape)


def from_content(content: Array, dtype: DType, shape: Shape) -> Array:
    count = math.prod(shape)
    if dtype == dtypes.STRING:
        lengths, start = read_varints(content.data, count)
        return split_strings(content.data[start:], lengths).reshape(shape)
    if len(content) != count * dtype.itemsize:
        raise InvalidArgumentError(
            f"a {dtypes.name(dtype)} tensor of shape {shape} needs {count * dtype.itemsize} bytes, not {len(content)}"
        )
    return (content != 0 if dtype == dtypes.BOOL else content.view(dtype)).reshape(shape)


def from_array(array: Array) -> Message:
    """Makes a TensorProto as SerializeTensor writes it."""
    proto = messages.TensorProto(dtype=NUMBER_OF_DTYPE[array.dtype], tensor_shape=shape_fields(array.shape))
    if array.dtype == dtypes.STRING:
        proto.string_val.extend(array.flat)
    else:
        proto.tensor_content = array.tobytes()
    return proto


def shape_fields(shape: Shape) -> dict[str, list[dict[str, int]]]:
    return {"dim": [{"size": size} for size in shape]}


def split_strings(data: memoryview, lengths: Sequence[int]) -> Array:
    if sum(lengths) != len(data):
        raise InvalidArgumentError(f"strings of {sum(lengths)} bytes in all are stored in {len(data)}")
    strings, start = np.empty(len(lengths), object), 0
    for index, length in enumerate(lengths):
        strings[index] = bytes(data[start : start + length])
        start += length
    return strings
