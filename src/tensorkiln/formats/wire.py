"""Keeps the contents of large tensors away from protobuf, which would copy each of them three more times.

Large fields are walked here, and go from the file straight into arrays. The parser gets what is left: the same message
with a `content_key` for each large `tensor_content`.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from io import BufferedReader
from typing import TYPE_CHECKING

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import DataLossError
from tensorkiln.formats import messages
from tensorkiln.formats.messages import Message, MessageClass
from tensorkiln.formats.tensors import NUMBER_OF_DTYPE, Contents, shape_fields
from tensorkiln.support.buffers import aligned_empty
from tensorkiln.support.encoding import MAX_VARINT_BYTES, read_varint, varints

if TYPE_CHECKING:
    from google.protobuf.descriptor import Descriptor

LARGE_BYTES = 128 << 10
_MAX_DEPTH = 12  # deeper than any constant lies; the parser refuses what nests without end

_VARINT, _DELIMITED = 0, 2
_MAX_HEADER_BYTES = 2 * MAX_VARINT_BYTES
_FIXED_SIZES = {1: 8, 5: 4}
_CONTENT_FIELD = 4  # of a TensorProto


def read_message(kind: MessageClass, file: BufferedReader) -> tuple[Message, Contents]:
    size = file.seek(0, 2)
    file.seek(0)
    contents: dict[int, Array] = {}
    return messages.parse(kind, _without_contents(file, size, kind.DESCRIPTOR, contents, 0)), contents


def read_contents(file: BufferedReader, sizes: Mapping[int, int]) -> Contents:
    """Reads the large tensors again, given their sizes by key."""
    contents = {}
    for start, size in sizes.items():
        file.seek(start)
        contents[start] = _read_bytes(file, size)
    return contents


@lru_cache(maxsize=1024)
def content_header(dtype: DType, shape: tuple[int, ...], length: int) -> bytes:
    """Gives all of a TensorProto but the `length` bytes of its content."""
    proto = messages.TensorProto(dtype=NUMBER_OF_DTYPE[dtype], tensor_shape=shape_fields(shape))
    return proto.SerializeToString() + (varints(_CONTENT_FIELD << 3 | _DELIMITED, length) if length else b"")


def split_content(tensor: bytes) -> tuple[bytes, memoryview | None]:
    """Splits off a large TensorProto's content if that is its last field, as it is when TensorFlow writes it."""
    position = 0
    with suppress(DataLossError):  # The parser says what is wrong.
        for _ in range(_CONTENT_FIELD if len(tensor) >= LARGE_BYTES else 0):
            tag, start, length = _field_header(tensor, position)
            if tag == _CONTENT_FIELD << 3 | _DELIMITED and start < start + length == len(tensor):
                return tensor[:position], memoryview(tensor)[start:]
            position = start + length
    return tensor, None


def _without_contents(
    file: BufferedReader, size: int, kind: Descriptor, contents: dict[int, Array], depth: int
) -> bytes:
    """Reads a message of `size` bytes, and moves its large tensors to `contents`."""
    if size < LARGE_BYTES or depth > _MAX_DEPTH:
        return file.read(size)
    kept, tensor_fields = [], messages.TensorProto.DESCRIPTOR.fields_by_name
    position = file.tell()
    end = position + size
    while position < end:
        window = file.read(min(LARGE_BYTES, end - position))
        if small := _size_of_whole_fields(window):
            kept.append(window[:small])
            position = file.seek(position + small)
            continue
        tag, header_size, length = _field_header(window, 0)
        start, position = file.seek(position + header_size), position + header_size + length
        if position > end:
            raise DataLossError(f"a field at byte {start} ends after its {kind.name} does")
        field = kind.fields_by_number.get(tag >> 3)
        if field is None:
            file.seek(position)
        elif field is tensor_fields["tensor_content"]:
            contents[start] = _read_bytes(file, length)
            kept.append(varints(tensor_fields["content_key"].number << 3 | _VARINT, start))
        elif field.message_type:
            inner = _without_contents(file, length, field.message_type, contents, depth + 1)
            kept += [varints(tag, len(inner)), inner]
        else:
            kept += [window[:header_size], file.read(length)]
    return b"".join(kept)


def _size_of_whole_fields(window: bytes) -> int:
    position = 0
    # Where a full window ends, it may cut a header short.
    last = len(window) - (_MAX_HEADER_BYTES if len(window) == LARGE_BYTES else 0)
    while position < last:
        _, start, length = _field_header(window, position)
        if start + length > len(window):
            break
        position = start + length
    return position


def _field_header(data: bytes, position: int) -> tuple[int, int, int]:
    """Reads a field's header. Returns its tag, where the header ends, and the size of what follows."""
    tag, position = read_varint(data, position)
    if tag & 7 in _FIXED_SIZES:
        return tag, position, _FIXED_SIZES[tag & 7]
    if tag < 8 or tag & 7 not in (_VARINT, _DELIMITED):
        raise DataLossError("the bytes are not a protobuf message")
    number, position = read_varint(data, position)
    return tag, position, number if tag & 7 == _DELIMITED else 0


def _read_bytes(file: BufferedReader, size: int) -> Array:
    """Reads the next `size` bytes into an aligned array."""
    data = aligned_empty((size,), dtypes.U8)
    if file.readinto(data.data) != size:
        raise DataLossError("the file is cut short")
    return data
