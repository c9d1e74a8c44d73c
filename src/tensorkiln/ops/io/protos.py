"""The fields of any protocol buffer as tensors, and back. A submessage is a string."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError

from tensorkiln import dtypes
from tensorkiln.dtypes import BOOL, F32, F64, I32, I64, STRING, U32, U64, Array, DType
from tensorkiln.errors import DataLossError, InvalidArgumentError
from tensorkiln.formats import messages
from tensorkiln.hlo import Value
from tensorkiln.ops.context import HostContext
from tensorkiln.ops.host_arrays import ARRAY_OVERHEAD, attribute_bytes, elements, vector
from tensorkiln.ops.preconditions import require, require_choice, require_min_rank, require_shape
from tensorkiln.ops.registry import HostKernels
from tensorkiln.ops.shape_rules import ResultShape, Unknown
from tensorkiln.support import memory
from tensorkiln.support.encoding import read_varint, varints

host_op = HostKernels(__name__)

_VARINT, _EIGHT_BYTES, _COUNTED, _GROUP, _GROUP_END, _FOUR_BYTES = range(6)
_WIDTHS = {_EIGHT_BYTES: 8, _FOUR_BYTES: 4}
_LOCAL, _INLINE = "local://", "bytes://"
# Of the types that are linked into TensorFlow, those that our schema has whole.
_LOCAL_TYPES = (
    *("Example", "SequenceExample", "Features", "Feature", "FeatureLists", "FeatureList"),
    *("BytesList", "FloatList", "Int64List"),
)
# For each type of field: its wire type, its own dtype, and any wider dtype that may hold it.
_KINDS: dict[int, tuple[int, list[DType]]] = {
    getattr(FieldDescriptor, f"TYPE_{name}"): (wire_type, types)
    for names, wire_type, types in [
        ("DOUBLE", _EIGHT_BYTES, [F64]),
        ("FLOAT", _FOUR_BYTES, [F32, F64]),
        ("INT64 SINT64", _VARINT, [I64]),
        ("UINT64", _VARINT, [U64]),
        ("INT32 SINT32", _VARINT, [I32, I64]),
        ("UINT32", _VARINT, [U32, U64]),
        ("ENUM", _VARINT, [I32]),
        ("BOOL", _VARINT, [BOOL]),
        ("FIXED64", _EIGHT_BYTES, [U64]),
        ("SFIXED64", _EIGHT_BYTES, [I64]),
        ("FIXED32", _FOUR_BYTES, [U32, U64]),
        ("SFIXED32", _FOUR_BYTES, [I32, I64]),
        ("STRING BYTES MESSAGE", _COUNTED, [STRING]),
        ("GROUP", _GROUP, [STRING]),
    ]
    for name in names.split()
}


def _payload(data: bytes, start: int, wire_type: int) -> tuple[bytes, int]:
    """Reads a value that is not a group. Returns its bytes and the position after it."""
    if wire_type == _VARINT:
        stop = read_varint(data, start)[1]
    elif wire_type == _COUNTED:
        length, start = read_varint(data, start)
        stop = start + length
    else:
        stop = start + _WIDTHS.get(wire_type, len(data) + 1)
    if stop > len(data):
        raise DataLossError("the bytes are not a valid protocol buffer")
    return data[start:stop], stop


def _wire_fields(data: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Yields the number, wire type and bytes of each value."""
    position = depth = group_start = 0
    while position < len(data) or depth:
        tag, after = read_varint(data, position)
        number, wire_type = divmod(tag, 8)
        if wire_type == _GROUP:
            group_start, depth = group_start if depth else after, depth + 1
        elif wire_type == _GROUP_END and depth:
            if not (depth := depth - 1):
                yield number, _GROUP, data[group_start:position]
        else:
            payload, after = _payload(data, after, wire_type)
            if not depth:
                yield number, wire_type, payload
        position = after


class _Field(NamedTuple):
    descriptor: messages.Message
    wire_type: int
    stored: DType

    @property
    def _is_zigzag(self) -> bool:
        return self.descriptor.type in (FieldDescriptor.TYPE_SINT32, FieldDescriptor.TYPE_SINT64)

    @property
    def is_repeated(self) -> bool:
        return isinstance(self.descriptor.default_value, list)

    @property
    def default(self) -> object:
        value = self.descriptor.default_value
        if self.is_repeated and self.descriptor.enum_type:
            return self.descriptor.enum_type.values[0].number
        return value.encode() if isinstance(value, str) else value or (b"" if self.stored == STRING else 0)

    def items(self, wire_type: int, payload: bytes) -> Iterator[bytes]:
        """Splits a packed run of numbers. A value of the wrong wire type is passed over."""
        if wire_type == self.wire_type:
            yield payload
        elif wire_type == _COUNTED and self.stored != STRING and self.is_repeated:
            position = 0
            while position < len(payload):
                item, position = _payload(payload, position, self.wire_type)
                yield item

    def decoded(self, items: list[bytes]) -> Array:
        if self.stored == STRING:
            return vector(items)
        if self.wire_type != _VARINT:
            return np.frombuffer(b"".join(items), self.stored)
        numbers = vector((read_varint(item, 0)[0] % 2**64 for item in items), U64)
        return (numbers >> 1 ^ -(numbers & 1) if self._is_zigzag else numbers).astype(self.stored)

    def encoded(self, values: Array) -> bytes:
        number, values = self.descriptor.number, values.astype(self.stored)
        if self.wire_type == _VARINT:
            items = [varints((x << 1 ^ x >> 63 if self._is_zigzag else x) % 2**64) for x in values.tolist()]
        elif self.stored != STRING:
            items = [x.tobytes() for x in values]
        elif self.wire_type == _GROUP:
            items = [x + varints(number << 3 | _GROUP_END) for x in values]
        else:
            items = [varints(len(x)) + x for x in values]
        if items and self.descriptor.is_packed:
            return varints(number << 3 | _COUNTED, sum(map(len, items))) + b"".join(items)
        return b"".join(varints(number << 3 | self.wire_type) + item for item in items)


@lru_cache(maxsize=16)
def _pool_of(serialized: bytes) -> descriptor_pool.DescriptorPool:
    pool = descriptor_pool.DescriptorPool()
    try:
        for file in descriptor_pb2.FileDescriptorSet.FromString(serialized).file:
            pool.AddSerializedFile(file.SerializeToString())
    except (DecodeError, TypeError, KeyError) as error:
        raise InvalidArgumentError(f"descriptor_source is not a valid set of files: {str(error)[:200]!r}") from None
    return pool


def _descriptor(name: str, source: str, context: HostContext) -> messages.Message:
    if source in ("", _LOCAL):
        if name not in (f"tensorflow.{known}" for known in _LOCAL_TYPES):
            hint = f"give the op a descriptor_source that starts with {_INLINE!r}"
            raise InvalidArgumentError(f"the message type {name!r} is not built in", hint=hint)
        return messages.Example.DESCRIPTOR.file.message_types_by_name[name.removeprefix("tensorflow.")]
    given = attribute_bytes(source)
    pool = _pool_of(given[len(_INLINE) :] if source.startswith(_INLINE) else context.assets.read(given))
    try:
        return pool.FindMessageTypeByName(name)
    except (KeyError, UnicodeError):
        raise InvalidArgumentError(f"descriptor_source has no message type {name!r}") from None


def _fields(descriptor: messages.Message, names: list[str], types: list[DType]) -> list[_Field]:
    require(len(names) == len(types), f"there are {len(names)} field names, but {len(types)} tensors")
    known = {x.full_name: x for x in descriptor.file.pool.FindAllExtensions(descriptor)} | dict(
        descriptor.fields_by_name
    )
    fields = []
    for name, dtype in zip(names, types):
        require(name in known, f"{descriptor.name} has no field {name!r}")
        wire_type, allowed = _KINDS[known[name].type]
        require(dtype in allowed, f"the field {name!r} is {dtypes.name(allowed[0])}, not {dtypes.name(dtype)}")
        fields.append(_Field(known[name], wire_type, allowed[0]))
    return fields


def _rewritten(data: bytes, descriptor: messages.Message, *, is_text: bool) -> bytes:
    message = message_factory.GetMessageClass(descriptor)()
    try:
        text_format.Parse(data, message) if is_text else message.ParseFromString(data)
    except (DecodeError, text_format.ParseError, ValueError, RecursionError) as error:
        raise DataLossError(f"the input is not a valid {descriptor.name}: {str(error)[:200]!r}") from None
    return message.SerializePartialToString()


@host_op(
    "DecodeProtoV2",
    inputs=["bytes: string"],
    outputs=["sizes: int32", "values: list(output_types)"],
    attrs={"descriptor_source": _LOCAL, "message_format": "binary", "sanitize": False},
)
def decode_proto(
    serialized: Array,
    *,
    message_type: str,
    field_names: list[str],
    output_types: list[DType],
    descriptor_source: str,
    message_format: str,
    sanitize: bool,
    context: HostContext,
) -> tuple[Array, list[Array]]:
    require_choice("message_format", message_format, ["binary", "text"])
    descriptor, is_text = _descriptor(message_type, descriptor_source, context), message_format == "text"
    fields = _fields(descriptor, field_names, output_types)
    by_number = {field.descriptor.number: field for field in fields}
    memory.require(serialized.size * len(fields) * ARRAY_OVERHEAD)
    found: dict[int, list[list[bytes]]] = {number: [[] for _ in range(serialized.size)] for number in by_number}
    for row, data in enumerate(elements(serialized)):
        for number, wire_type, payload in _wire_fields(
            _rewritten(data, descriptor, is_text=is_text) if is_text or sanitize else data
        ):
            if field := by_number.get(number):
                found[number][row] += field.items(wire_type, payload)
    sizes, tensors = np.zeros((serialized.size, len(fields)), I32), []
    for column, (field, dtype) in enumerate(zip(fields, output_types)):
        rows = [items if field.is_repeated else items[-1:] for items in found[field.descriptor.number]]
        sizes[:, column] = list(map(len, rows))
        width = sizes[:, column].max(initial=1)
        tensor = memory.zeros((len(rows), width), dtype)
        tensor[...] = vector([field.default], field.stored)
        tensor[np.arange(width) < sizes[:, column, None]] = field.decoded([x for items in rows for x in items])
        tensors.append(tensor.reshape(*serialized.shape, width))
    return sizes.reshape(*serialized.shape, len(fields)), tensors


@host_op(
    "EncodeProto",
    inputs=["sizes: int32", "values: list(Tinput_types)"],
    outputs=["bytes: string"],
    attrs={"descriptor_source": _LOCAL},
)
def encode_proto(
    sizes: Array,
    values: list[Array],
    *,
    message_type: str,
    field_names: list[str],
    descriptor_source: str,
    context: HostContext,
) -> Array:
    fields = _fields(_descriptor(message_type, descriptor_source, context), field_names, [x.dtype for x in values])
    require_shape("sizes", sizes, (*(batch := sizes.shape[:-1]), len(fields)))
    for column, x in enumerate(values):
        require_min_rank("each of values", x, 2)
        require_shape("each of values", x, (*batch, x.shape[-1]))
        require((sizes[..., column] <= x.shape[-1]).all(), f"a size passes the {x.shape[-1]} values of its field")
    memory.require_strings(math.prod(batch), 0)
    order = sorted(range(len(fields)), key=lambda column: fields[column].descriptor.number)
    encoded = (
        b"".join(fields[n].encoded(values[n][row][: max(sizes[row][n], 0)]) for n in order) for row in np.ndindex(batch)
    )
    return vector(encoded).reshape(batch)


@host_op.shapes("DecodeProtoV2")
def field_shapes(serialized: Value, *, output_types: list[DType]) -> tuple[ResultShape, list[ResultShape]]:
    return (*serialized.shape, len(output_types)), [(*serialized.shape, Unknown(1)) for _ in output_types]


@host_op.shapes("EncodeProto")
def batch_shape(sizes: Value, values: list[Value]) -> ResultShape:
    return sizes.shape[:-1]
