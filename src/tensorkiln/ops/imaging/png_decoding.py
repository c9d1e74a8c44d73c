"""The samples of a PNG file.

The decoder gets only the compressed pixels. So no other chunk can make it take memory, and the file is judged by the
rules of libpng, which TensorFlow uses.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator

import numpy as np

from tensorkiln.dtypes import U8, U16, Array
from tensorkiln.ops.imaging.pillow import bands, opened
from tensorkiln.ops.imaging.png_encoding import SIGNATURE, chunk
from tensorkiln.ops.libraries import library

_HEADER = struct.Struct(">IIBB3s")
_GRAY, _COLOR, _INDEXED, _GRAY_ALPHA, _COLOR_ALPHA = 0, 2, 3, 4, 6
_CHANNELS = {_GRAY: 1, _COLOR: 3, _INDEXED: 1, _GRAY_ALPHA: 2, _COLOR_ALPHA: 4}
_DEPTHS = {_GRAY: (1, 2, 4, 8, 16), _INDEXED: (1, 2, 4, 8)}  # The others have 8 or 16.
_NOT_IN_SPNG = {(_GRAY_ALPHA, 8), (_COLOR, 16)}  # as the imagecodecs for Python 3.11 offers it
_MAX_SIDE = 1_000_000
_OPTIONAL = 0x20  # a bit of a chunk's first letter


def _expect(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Yields the kind and the body of each chunk before the last. One that is optional and damaged has no body."""
    view, start, kind = memoryview(data), len(SIGNATURE), b""
    while kind != b"IEND":
        length, kind = struct.unpack_from(">I4s", data, start)
        end = start + 8 + length
        _expect(kind.isalpha(), f"a chunk has the name {kind!r}")
        is_intact = struct.unpack_from(">I", data, end)[0] == zlib.crc32(view[start + 4 : end])
        _expect(is_intact or kind[0] & _OPTIONAL, f"the {kind.decode()} chunk is damaged")
        if kind != b"IEND":
            yield kind, view[start + 8 : end] if is_intact else view[:0]
        start = end + 4


def _from_spng(file: bytes) -> Array:
    # The library's `png_decode` miscounts references when it fails, which in time aborts Python 3.11.
    codecs = library("imagecodecs")
    try:
        return np.atleast_3d(codecs.spng_decode(file))
    except codecs.SpngError as error:
        raise ValueError(error) from None


def _from_pillow(file: bytes, channels: int, depth: int) -> Array:
    image = opened(file, "PNG")
    pixels = np.empty((image.height, image.width, channels), U16 if depth == 16 else U8)
    for rows, box in bands(image.height, image.width):
        pixels[rows] = np.asarray(image.crop(box))
    if depth == 16:
        # Pillow has no 16-bit colour. It keeps each sample's high byte, or the low one if told of the other byte order.
        image = opened(file, "PNG")
        image.tile = [tile._replace(args="RGB;16L") for tile in image.tile]
        for rows, box in bands(image.height, image.width):
            pixels[rows] = pixels[rows] << 8 | np.asarray(image.crop(box))
    return pixels


class Png:
    """Reads a file's chunks, and on demand its pixels."""

    def __init__(self, data: bytes) -> None:
        chunks = _chunks(data)
        kind, header = next(chunks, (b"", memoryview(b"")))
        _expect(kind == b"IHDR", "it does not start with a header")
        self.width, self.height, self.depth, self._type, self._methods = _HEADER.unpack(header)
        is_known = self._type in _CHANNELS and self.depth in _DEPTHS.get(self._type, (8, 16))
        _expect(is_known, f"there is no colour type {self._type} of {self.depth} bits")
        _expect(max(self.width, self.height) <= _MAX_SIDE, f"it has {self.height} by {self.width} pixels")
        self._palette, self._transparency, self._compressed = b"", b"", bytearray()
        self._read(chunks)
        self.channels = _CHANNELS[self._type] if self._type != _INDEXED else 4 if self._transparency else 3

    def _read(self, chunks: Iterator[tuple[bytes, memoryview]]) -> None:
        has_begun = has_ended = False
        for kind, body in chunks:
            _expect(kind in (b"IDAT", b"PLTE") or kind[0] & _OPTIONAL, f"the {kind.decode()} chunk is out of place")
            if kind == b"IDAT":
                has_begun = True
                self._compressed += b"" if has_ended else body
            elif kind == b"PLTE" and self._type == _INDEXED:
                _expect(not (self._palette or has_begun) and len(body) in range(3, 769, 3), "the palette is not valid")
                self._palette = bytes(body[: 3 << self.depth])
            elif has_begun:
                has_ended = True
            elif kind == b"tRNS" and not self._transparency:
                lengths = {_GRAY: [2], _COLOR: [6], _INDEXED: range(len(self._palette) // 3 + 1)}
                self._transparency = bytes(body) if len(body) in lengths.get(self._type, ()) else b""
        _expect(self._palette or self._type != _INDEXED, "it has no palette")

    @property
    def working_bytes(self) -> int:
        """Bounds what `stored` takes. Pillow has a pointer for each row, and four bytes for most pixels."""
        stored = _CHANNELS[self._type] * (2 if self.depth == 16 else 1)
        return (self.height + 2) * (8 + self.width * (stored + (4 if stored > 1 else 1)))

    def stored(self) -> Array:
        """Decodes the pixels as the file has them, but with fewer than 8 bits scaled to 8."""
        # The libraries do not give indices, or wide grays, so those pass for another type of as many bits.
        stand_ins = {(_GRAY, 16): (_GRAY_ALPHA, 8), (_GRAY_ALPHA, 16): (_COLOR_ALPHA, 8)}
        kind = _GRAY if self._type == _INDEXED else self._type
        kind, depth = stand_ins.get((kind, self.depth), (kind, self.depth))
        header = _HEADER.pack(self.width, self.height, depth, kind, self._methods)
        file = b"".join([SIGNATURE, chunk(b"IHDR", header), chunk(b"IDAT", self._compressed), chunk(b"IEND", b"")])
        pixels = _from_pillow(file, _CHANNELS[kind], depth) if (kind, depth) in _NOT_IN_SPNG else _from_spng(file)
        return pixels if depth == self.depth else pixels.view(">u2")

    @property
    def is_direct(self) -> bool:
        """Tells whether the stored pixels are the colours themselves."""
        return self._type != _INDEXED

    def samples(self, stored: Array) -> Array:
        """Gives the colours of stored pixels in 8 or 16 bits, with alpha if any are transparent."""
        highest = (1 << self.depth) - 1
        scale = max(255 // highest, 1)
        if self._type == _INDEXED:
            # An index past the palette's end is black.
            colors = np.frombuffer(self._palette.ljust(768, b"\0"), U8).reshape(256, 3)
            table = np.column_stack([colors, np.frombuffer(self._transparency.ljust(256, b"\xff"), U8)])
            return table[:, : self.channels].take(stored[..., 0] // scale, axis=0)
        pixels = stored.astype(U16 if self.depth == 16 else U8, copy=False)
        if not self._transparency:
            return pixels
        key = (np.frombuffer(self._transparency, ">u2") & highest) * scale
        alpha = (pixels != key).any(axis=-1, keepdims=True) * pixels.dtype.type(highest * scale)
        return np.concatenate([pixels, alpha], axis=-1)
