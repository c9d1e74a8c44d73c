import io
import sys

import numpy as np
import pytest
from PIL import Image
from support.differential import Row, assert_same, integers, reference, rejected, table

from tensorkiln import errors
from tensorkiln.dtypes import F32, U8, U16
from tensorkiln.ops.imaging.codecs import extract_jpeg_shape
from tensorkiln.ops.imaging.png_encoding import encode_png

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
    Row("EncodeJpegVariableQuality", PIXELS, 30),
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


def test_a_missing_library_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "simplejpeg", None)
    with pytest.raises(errors.UnavailableError, match=r"tensorkiln\[image\]"):
        extract_jpeg_shape(JPEG, output_type=np.int32)
