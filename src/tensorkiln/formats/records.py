"""Reads TFRecord files."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from pathlib import Path

from tensorkiln.errors import DataLossError
from tensorkiln.support import files
from tensorkiln.support.encoding import checksum

_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")


def read_records(path: Path) -> Iterator[bytes]:
    """Yields the records of an uncompressed file, and verifies their checksums."""
    with files.opened(path) as file, files.decoding(path):
        size = path.stat().st_size
        while header := file.read(_HEADER.size):
            length, expected = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
            if expected != checksum(header[:8]) or file.tell() + length + _FOOTER.size > size:
                raise DataLossError("a record's length is wrong, or the file is cut short")
            record = file.read(length)
            if file.read(_FOOTER.size) != _FOOTER.pack(checksum(record)):
                raise DataLossError("a record's checksum is wrong")
            yield record
