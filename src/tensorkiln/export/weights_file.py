"""NAME.weights, as Python writes it and as the object reads it. docs/export.md specifies the format.

The object has a copy of the header that it expects, so it takes no size or offset from the file.
"""

from __future__ import annotations

import hashlib
import itertools
import operator
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import reduce

import numpy as np

from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import I32, U8, U32, U64, Array
from tensorkiln.export import libc

MAGIC, VERSION = b"TKWEIGHT", 1
_HEADER = struct.Struct("<8sIIQ8x32s")  # the magic, the version, the data's CRC-32 and size, and the identity
_ALIGNMENT = 64

_CHUNK_BYTES = 256 << 10  # checked while it is still in the cache
_CRC_STRIDE = 16


class WeightsFile:
    def __init__(self, arrays: Sequence[Array], program: str) -> None:
        """`program` is any text that tells one program from another."""
        self._arrays = [array.reshape(-1).view(U8) for array in arrays]
        sizes = (array.size + -array.size % _ALIGNMENT for array in self._arrays)
        *self.offsets, self.data_bytes = itertools.accumulate(sizes, initial=0)
        crc, identity = 0, hashlib.sha256(ascii((program, self.offsets)).encode())
        for piece in self._data():
            crc = zlib.crc32(piece, crc)
            identity.update(piece)
        self._crc, self.identity = crc, identity.digest()

    def _header(self) -> bytes:
        return _HEADER.pack(MAGIC, VERSION, self._crc, self.data_bytes, self.identity)

    def _data(self) -> Iterator[bytes | memoryview]:
        for array in self._arrays:
            yield from (array.data, bytes(-array.size % _ALIGNMENT))

    def pieces(self) -> list[bytes | memoryview]:
        """Gives the file's bytes."""
        return [self._header(), *self._data()]

    def emit_reader(self, file: k.Pointer, data: k.Pointer, refuse: Callable[..., None]) -> None:
        """Emits code that fills `data` from a C stream, or goes to `refuse` with a template and its values."""

        def refuse_if_failed() -> None:
            with k.when(k.call("ferror", file, returns=I32).ne(0)):
                refuse("cannot be read: %m")

        def differs(count: int) -> k.Number:
            return k.call("memcmp", header, k.static_bytes(self._header()), count, returns=I32).ne(0)

        header = k.stack_array(U8, _HEADER.size)
        k.zero_bytes(header, _HEADER.size)
        count = libc.read(file, header, _HEADER.size)
        refuse_if_failed()
        with k.when(differs(len(MAGIC))):
            refuse("is not a tensorkiln weights file, or is damaged")
        with k.when(count < _HEADER.size):
            refuse("is damaged: it is truncated")
        version = (header + len(MAGIC)).cast(U32)[0]
        with k.when(version.ne(VERSION)):
            refuse(f"has the format version %u, but this object reads version {VERSION}", version)
        with k.when(differs(_HEADER.size)):
            refuse("does not match this object: it comes from another export, or its header is damaged")

        crc = k.Variable(~k.constant(0, U32))
        for start in k.loop(0, self.data_bytes, _CHUNK_BYTES):
            size = k.minimum(self.data_bytes - start, _CHUNK_BYTES)
            with k.when(libc.read(file, data + start, size) < size):
                refuse_if_failed()
                refuse("is damaged: it is truncated")
            _extend_crc(crc, data + start, size)
        with k.when(libc.read(file, header, 1) > 0):
            refuse("is damaged: it is too long")
        with k.when((~crc.value).ne(self._crc)):
            refuse("is damaged: its checksum is wrong")


def _crc_tables() -> Array:
    """Tabulates what each byte, at each place in a stride, adds to the CRC's register."""
    rests = [bytes(_CRC_STRIDE - 1 - place) for place in range(_CRC_STRIDE)]
    nothing = zlib.crc32(bytes(_CRC_STRIDE))
    return np.array(
        [[zlib.crc32(bytes([x, *rest]).rjust(_CRC_STRIDE, b"\0")) ^ nothing for x in range(256)] for rest in rests], U32
    )


def _extend_crc(crc: k.NumberVariable, data: k.Pointer, size: k.Number) -> None:
    tables = k.static_bytes(_crc_tables().tobytes()).cast(U32)
    for start in k.loop(0, size, _CRC_STRIDE):
        words = [(data + start).cast(U64)[i] for i in range(_CRC_STRIDE // 8)]
        words[0] ^= k.convert(crc.value, U64)
        # The bytes that wait for the last stride come last.
        places = reversed(range(_CRC_STRIDE))
        crc.value = reduce(operator.xor, (tables[(words[i // 8] >> i % 8 * 8 & 255) + 256 * i] for i in places))
