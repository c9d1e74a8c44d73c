import io
import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import Image
from support.differential import Row, assert_same, integers, reference, rejected, table

from tensorkiln import errors
from tensorkiln.dtypes import F32, U8, U16
from tensorkiln.ops.imaging.codecs import _has_one_scan, extract_jpeg_shape
from tensorkiln.ops.imaging.png_encoding import SIGNATURE, chunk, encode_png

PICTURE = Image.fromarray(integers(5, 7, 4, dtype=U8, low=0, high=256)).resize((35, 21), Image.Resampling.BICUBIC)


def saved(mode, kind, **options):
    buffer = io.BytesIO()
    (PICTURE if "A" in mode else PICTURE.convert("RGB")).convert(mode).save(buffer, kind, **options)
    return np.array(buffer.getvalue(), object)


JPEG, PNG, BMP = saved("RGB", "JPEG"), saved("RGB", "PNG"), saved("RGB", "BMP")
GIF = saved("P", "GIF")
MOVIE = saved("RGB", "GIF", save_all=True, append_images=[PICTURE.convert("RGB").rotate(n) for n in (5, 90)])
JPEGS = [JPEG, saved("L", "JPEG"), saved("RGB", "JPEG", subsampling=0, progressive=True)]

test_jpeg = table(
    *(Row("DecodeJpeg", data, channels=channels) for data in JPEGS for channels in (0, 1, 3)),
    *(Row("DecodeJpeg", saved("CMYK", "JPEG"), channels=channels) for channels in (0, 3)),
    rejected("DecodeJpeg", saved("CMYK", "JPEG"), channels=1),
    *(Row("DecodeJpeg", JPEG, ratio=ratio) for ratio in (2, 4, 8)),
    Row("DecodeJpeg", JPEG, dct_method="INTEGER_ACCURATE"),
    Row("DecodeJpeg", JPEG, fancy_upscaling=False),
    Row("DecodeAndCropJpeg", JPEG, [3, 5, 9, 20]),
    rejected("DecodeAndCropJpeg", JPEG, [3, 5, 19, 20]),
    *(Row("ExtractJpegShape", data) for data in JPEGS),
    *(rejected("DecodeJpeg", JPEG.item()[:size]) for size in (0, 2, 30, 700)),
    rejected("DecodeJpeg", JPEG, channels=4),
)

PIXELS = np.array(PICTURE)[..., :3]
LARGE = np.array(PICTURE.resize((200, 150), Image.Resampling.BICUBIC))
test_encoding_png = table(
    *(Row("EncodePng", LARGE[..., :channels]) for channels in (1, 2, 3, 4)),
    *(Row("EncodePng", LARGE[:h, :w, :3]) for h, w in ((1, 1), (1, 90), (90, 1), (4, 21), (9, 9), (40, 30), (64, 85))),
    *(Row("EncodePng", PIXELS, compression=level) for level in (0, 1, 9)),
    Row("EncodePng", PIXELS.astype(U16) * 199),
)

test_encoding_jpeg = table(
    *(Row("EncodeJpeg", image) for image in (PIXELS, PIXELS[..., :1])),
    Row("EncodeJpeg", PIXELS, quality=40, progressive=True, chroma_downsampling=False, xmp_metadata="note"),
    Row("EncodeJpeg", PIXELS, optimize_size=True, density_unit="cm", x_density=7),
    *(
        Row("EncodeJpeg", image, progressive=progressive, chroma_downsampling=halves, xmp_metadata="note")
        for image in (PIXELS, PIXELS[..., :1], PIXELS[:1, :1], PIXELS[:3, :4])
        for progressive in (False, True)
        for halves in (False, True)
    ),
    *(Row("EncodeJpegVariableQuality", PIXELS, quality) for quality in (0, 30, 100)),
    rejected("EncodeJpeg", PIXELS, format="grayscale"),
    rejected("EncodeJpeg", PIXELS[:0]),
)

PNGS = [
    *(saved(mode, "PNG") for mode in ("1", "L", "LA", "P", "RGB", "RGBA")),
    saved("P", "PNG", transparency=52),
    saved("L", "PNG", transparency=128),
    *(encode_png(integers(4, 5, n, dtype=U16, low=0, high=2**16), compression=-1) for n in (1, 2, 3, 4)),
]
test_png = table(
    *(Row("DecodePng", data, channels=n, dtype=dtype) for data in PNGS for n in (0, 1, 3, 4) for dtype in (U8, U16)),
    *(rejected("DecodePng", PNG.item()[:size]) for size in (12, 200)),
)


def header(kind, depth, width=8, height=3, interlaced=False):
    return b"IHDR", struct.pack(">IIBB2x?", width, height, depth, kind, interlaced)


def pixels(*row_bytes):
    """Few values, so that some pixels match a transparent colour."""
    return b"IDAT", zlib.compress(b"".join(b"\0" + integers(n, dtype=U8, low=0, high=2).tobytes() for n in row_bytes))


def png(*chunks):
    return np.array(SIGNATURE + b"".join(chunk(*x) for x in [*chunks, (b"IEND", b"")]), object)


def damaged(file, kind):
    data = bytearray(file.item())
    data[data.index(kind) + 4] ^= 1
    return np.array(bytes(data), object)


PALETTE, NOTE, BYTES = (b"PLTE", bytes(range(10, 19))), (b"tEXt", b"a\0b"), pixels(8, 8, 8)
KEY = b"tRNS", b"\0\1"
CHUNKED = [
    *(png(header(0, depth), KEY, pixels(*[depth] * 3)) for depth in (1, 2, 4, 8, 16)),
    *(png(header(2, depth), (b"tRNS", b"\0\1" * 3), pixels(*[3 * depth] * 3)) for depth in (8, 16)),
    *(png(header(3, depth), PALETTE, (b"tRNS", b"\7"), pixels(*[depth] * 3)) for depth in (1, 2, 4, 8)),
    png(header(3, 8), (b"PLTE", b"abc"), BYTES),  # indices past the palette's end
    png(header(3, 8), PALETTE, (b"tRNS", b"long"), BYTES),
    png(header(0, 8), BYTES, KEY),
    png(header(0, 8), NOTE, (b"IDAT", BYTES[1][:5]), (b"IDAT", b""), (b"IDAT", BYTES[1][5:]), NOTE),
    damaged(png(header(0, 8), KEY, BYTES), b"tRNS"),
    *(png(header(kind, 8, 2, 2, interlaced=True), pixels(n, n, 2 * n)) for kind, n in [(2, 3), (4, 2)]),
]
BAD_PNGS = [
    *(damaged(png(header(3, 8), PALETTE, BYTES), kind) for kind in (b"PLTE", b"IDAT")),
    png(header(0, 8), BYTES).item()[:-12],
    png(),
    png(header(0, 8)),
    png(BYTES, header(0, 8)),
    png(header(0, 8), pixels(8, 8)),
    png(header(0, 8), (b"IDAT", b"not compressed")),
    png(header(0, 8), (b"IDAT", zlib.compress(b"\5" * 27))),
    png(header(0, 8), (b"NEWS", b""), BYTES),
    png(header(0, 8), (b"1234", b""), BYTES),
    png(header(3, 8), BYTES),
    png(header(3, 8), (b"PLTE", b"four"), BYTES),
    *(png(header(kind, depth), BYTES) for kind, depth in [(1, 8), (0, 3), (2, 4), (3, 16)]),
    *(png(header(0, 8, width, height), BYTES) for width, height in [(0, 3), (2**31, 1), (10**6, 10**6)]),
]
test_png_chunks = table(
    *(Row("DecodePng", data, channels=n, dtype=dtype) for data in CHUNKED for n, dtype in [(0, U8), (4, U16)]),
    *(rejected("DecodePng", np.array(data, object)) for data in BAD_PNGS),
)

test_any_image = table(
    *(Row("DecodeImage", data, dtype=dtype) for data in (JPEG, PNG, BMP, GIF) for dtype in (U8, U16, F32)),
    Row("DecodeImage", MOVIE, expand_animations=False),
    *(Row("DecodeGif", data) for data in (MOVIE, PNG, JPEG)),
    *(Row(op, data) for op in ("DecodeJpeg", "DecodePng") for data in (JPEG, PNG, GIF)),
    rejected("DecodePng", MOVIE),
    rejected("DecodePng", BMP),
    *(Row("DecodeBmp", saved(mode, "BMP"), channels=n) for mode in ("L", "RGB", "RGBA") for n in (0, 3, 4)),
    rejected("DecodeBmp", BMP.item()[:-9]),
    rejected("DecodeImage", "not an image"),
)


@pytest.mark.parametrize("dtype", [U8, U16])
def test_tensorflow_reads_our_png(dtype):
    images = integers(2, 4, 5, 3, dtype=dtype, low=0, high=np.iinfo(dtype).max)
    for image, data in zip(images, encode_png(images, compression=9)):
        assert_same(*reference(Row("DecodePng", np.array(data, object), dtype=dtype)), image)


def test_only_a_plain_jpeg_is_taken_to_need_no_coefficients():
    data = JPEG.item()
    assert _has_one_scan(data, 3) and _has_one_scan(JPEGS[1].item(), 1)
    others = [JPEGS[2].item(), data[:30], data[:2] + b"\xff" + data[2:], data.replace(b"\xda\0\x0c\3", b"\xda\0\x0c\1")]
    assert not any(_has_one_scan(other, 3) for other in others)


def test_a_missing_library_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "simplejpeg", None)
    with pytest.raises(errors.UnavailableError, match=r"tensorkiln\[image\]"):
        extract_jpeg_shape(JPEG, output_type=np.int32)
