"""The small encodings that TensorFlow's files share: variable-length integers and masked checksums."""

from __future__ import annotations

import google_crc32c

from tensorkiln.dtypes import Array
from tensorkiln.errors import DataLossError

MAX_VARINT_BYTES = 10


def read_varint(data: bytes | memoryview, position: int) -> tuple[int, int]:
    """Reads the number at `position`. Returns it and the position after it."""
    if position < len(data) and (value := data[position]) < 0x80:
        return value, position + 1
    value = 0
    for index, byte in enumerate(data[position : position + MAX_VARINT_BYTES]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise DataLossError("the data ends in the middle of a number")


def read_varints(data: bytes | memoryview, count: int, position: int = 0) -> tuple[list[int], int]:
    values = []
    for _ in range(count):
        value, position = read_varint(data, position)
        values.append(value)
    return values, position


def varints(*values: int) -> bytes:
    encoded = bytearray()
    for value in values:
        while value >= 0x80:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)


def checksum(*parts: bytes | Array) -> int:
    """Computes the CRC-32C of `parts`, masked as it is in a file."""
    crc = 0
    for part in parts:
        crc = google_crc32c.extend(crc, part)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
