"""Reads and writes LevelDB's sorted table, which holds a V1 checkpoint and a V2 checkpoint's index."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator, Mapping

from tensorkiln.errors import DataLossError
from tensorkiln.support.encoding import checksum, read_varints, varints

MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_FOOTER_SIZE = 48
_TRAILER = struct.Struct("<BI")  # a block's compression and checksum
_PLAIN, _SNAPPY = 0, 1
_MAX_SNAPPY_RATIO = 32  # three bytes stand for at most 64
_MAX_KEY_BYTES = 1 << 16


def read_table(data: bytes) -> dict[bytes, bytes]:
    if len(data) < _FOOTER_SIZE or not data.endswith(MAGIC):
        raise DataLossError("it does not end as a checkpoint's table does")
    (_, _, offset, size), _ = read_varints(data[-_FOOTER_SIZE:], 4)
    table: dict[bytes, bytes] = {}
    end = 0
    for _, handle in _entries(_block(data, offset, size)):
        (offset, size), _ = read_varints(handle, 2)
        if offset < end:
            raise DataLossError("its blocks overlap")
        table.update(_entries(_block(data, offset, size)))
        end = offset + size
    return table


def _block(data: bytes, offset: int, size: int) -> bytes:
    if offset + size + _TRAILER.size > len(data):
        raise DataLossError("a block lies beyond its end")
    block = data[offset : offset + size]
    compression, expected = _TRAILER.unpack_from(data, offset + size)
    if checksum(block, bytes([compression])) != expected:
        raise DataLossError(f"the block at byte {offset} does not match its checksum")
    if compression not in (_PLAIN, _SNAPPY):
        raise DataLossError(f"the block at byte {offset} has an unknown compression")
    return _decompress(block) if compression == _SNAPPY else block


def _decompress(block: bytes) -> bytes:
    import cramjam

    (size,), _ = read_varints(block, 1)
    if size > _MAX_SNAPPY_RATIO * len(block):
        raise DataLossError(f"a compressed block of {len(block)} bytes cannot hold {size}")
    try:
        return bytes(cramjam.snappy.decompress_raw(block))
    except cramjam.DecompressionError as error:
        raise DataLossError(f"a block does not decompress: {error}") from None


def _entries(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    # A block ends with the offsets of the keys that share nothing with the one before, and their count.
    end = len(block) - 4 * (int.from_bytes(block[-4:], "little") + 1)
    if end < 0:
        raise DataLossError("a block is too short")
    key, position = b"", 0
    while position < end:
        (shared, unshared, size), start = read_varints(block, 3, position)
        position = start + unshared + size
        if shared > len(key) or shared + unshared > _MAX_KEY_BYTES or position > end:
            raise DataLossError("an entry does not fit in its block")
        key = key[:shared] + block[start : start + unshared]
        yield key, block[start + unshared : position]


def write_table(table: Mapping[bytes, bytes]) -> bytes:
    data = bytearray()

    def add_block(entries: Iterable[tuple[bytes, bytes]]) -> bytes:
        block, offsets = bytearray(), []
        for key, value in entries:
            offsets.append(len(block))
            block += varints(0, len(key), len(value)) + key + value
        offsets = offsets or [0]
        block += struct.pack(f"<{len(offsets) + 1}I", *offsets, len(offsets))
        handle = varints(len(data), len(block))
        data.extend(block + _TRAILER.pack(_PLAIN, checksum(bytes(block), bytes([_PLAIN]))))
        return handle

    entries = add_block(sorted(table.items()))
    footer = add_block([]) + add_block([(max(table), entries)])
    return bytes(data) + footer.ljust(_FOOTER_SIZE - len(MAGIC), b"\0") + MAGIC
