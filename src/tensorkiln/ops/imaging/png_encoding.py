"""Images to PNG, with libpng's choices, so that the bytes are TensorFlow's. Pillow cannot write 16-bit colour."""

from __future__ import annotations

import struct
import zlib

import numpy as np

from tensorkiln.dtypes import I8, I16, U8, U16, U32, U64, Array
from tensorkiln.hlo import Value
from tensorkiln.ops.host_arrays import vector
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.registry import HostKernels
from tensorkiln.ops.shape_rules import ResultShape

host_op = HostKernels(__name__)

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_COLOR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # by number of channels
_BAND_BYTES = 2**16
_CHUNK_BYTES = 8192
_ZLIB_LOOKAHEAD = 262
_ZLIB_MAX_MEMORY = 9


def chunk(kind: bytes, body: bytes | bytearray) -> bytes:
    return b"".join([struct.pack(">I", len(body)), kind, body, struct.pack(">I", zlib.crc32(body, zlib.crc32(kind)))])


def _filtered(padded: Array, pixel_bytes: int, filters: list[int]) -> Array:
    """Returns each row's best filter and its residuals. `padded` starts with the row above and a pixel of zeros."""
    x, left = padded[1:, pixel_bytes:], padded[1:, :-pixel_bytes]
    up, corner = padded[:-1, pixel_bytes:], padded[:-1, :-pixel_bytes]
    rise, run = np.subtract(up, corner, dtype=I16), np.subtract(left, corner, dtype=I16)
    to_left, to_up, to_corner = abs(rise), abs(run), abs(rise + run)
    # Products choose many times faster than `np.where` does.
    paeth = corner + (up - corner) * (to_up <= to_corner)
    paeth += (left - paeth) * (to_left <= np.minimum(to_up, to_corner))
    guesses = [0, left, up, (left & up) + ((left ^ up) >> 1), paeth]
    residues = np.stack([x - guesses[number] for number in filters]).view(I8)
    total = U32 if x.shape[1] < 2**24 else U64
    best = abs(residues).view(U8).sum(axis=2, dtype=total).argmin(axis=0)
    return np.column_stack([np.array(filters, I8)[best], residues[best, np.arange(len(x))]])


def _compressed(rows: Array, pixel_bytes: int, level: int) -> bytes:
    height, row_bytes = rows.shape
    has_left, has_up = row_bytes > pixel_bytes, height > 1
    filters = np.flatnonzero([True, has_left, has_up, has_left and has_up, has_left and has_up]).tolist()
    size = height * (row_bytes + 1)
    window = min((size + _ZLIB_LOOKAHEAD - 1).bit_length(), zlib.MAX_WBITS)
    strategy = zlib.Z_FILTERED if len(filters) > 1 else zlib.Z_DEFAULT_STRATEGY
    stream = zlib.compressobj(level, zlib.DEFLATED, window, _ZLIB_MAX_MEMORY, strategy)
    padded, step = np.pad(rows, [(1, 0), (pixel_bytes, 0)]), max(_BAND_BYTES // row_bytes, 1)
    bands = (_filtered(padded[top : top + step + 1], pixel_bytes, filters) for top in range(0, height, step))
    data = b"".join([*(stream.compress(band.tobytes()) for band in bands), stream.flush()])
    # The header names the smallest window that holds the data, and is a multiple of 31.
    declared = min(max((size - 1).bit_length(), 8), window)
    header = (declared - 8) << 12 | zlib.DEFLATED << 8 | data[1] & 0xE0
    return struct.pack(">H", header + 31 - header % 31) + data[2:]


@host_op(
    "EncodePng", inputs=["image: T"], outputs=["contents: string"], attrs={"compression": -1, "T": U8}, T={U8, U16}
)
def encode_png(images: Array, *, compression: int) -> Array:
    has_pixels = images.ndim >= 3 and images.size
    require(has_pixels, f"image has shape {list(images.shape)}, but needs pixels and 3 dimensions")
    height, width, channels = images.shape[-3:]
    require(channels in _COLOR_TYPES, f"image has {channels} channels, but must have 1 to 4")
    require(-1 <= compression <= 9, f"compression is {compression}, but must be from -1 to 9")
    header = struct.pack(">IIBB3x", width, height, 8 * images.itemsize, _COLOR_TYPES[channels])
    samples = images.astype(images.dtype.newbyteorder(">"), order="C").reshape(-1, height, width * channels).view(U8)

    def encode(rows: Array) -> bytes:
        body = _compressed(rows, channels * images.itemsize, compression)
        chunks = (chunk(b"IDAT", body[start : start + _CHUNK_BYTES]) for start in range(0, len(body), _CHUNK_BYTES))
        return b"".join([SIGNATURE, chunk(b"IHDR", header), *chunks, chunk(b"IEND", b"")])

    return vector(map(encode, samples)).reshape(images.shape[:-3])


@host_op.shapes("EncodePng")
def batch_shape(images: Value) -> ResultShape:
    return images.shape[:-3]
