"""Images to and from JPEG, PNG, GIF and BMP. As in TensorFlow, the bytes decide the format, not the op's name."""

from __future__ import annotations

import io
import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from tensorkiln.dtypes import F32, I32, INDICES, U8, U16, U32, Array, DType
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.hlo import Value
from tensorkiln.hlo.sizes import ceil_divide
from tensorkiln.ops.attribute_kinds import Attrs
from tensorkiln.ops.context import HostContext
from tensorkiln.ops.host_arrays import attribute_bytes, scalar, string
from tensorkiln.ops.imaging.pillow import band_bytes, bands, opened
from tensorkiln.ops.imaging.png_decoding import Png
from tensorkiln.ops.imaging.png_encoding import SIGNATURE
from tensorkiln.ops.libraries import library
from tensorkiln.ops.preconditions import require, require_choice, require_shape
from tensorkiln.ops.registry import HostKernels
from tensorkiln.ops.shape_rules import LikelyRank, ResultShape, Unknown, a_scalar
from tensorkiln.support import memory

host_op = HostKernels(__name__)

_JPEG, _PNG, _GIF, _BMP = b"\xff\xd8\xff", SIGNATURE, b"GIF8", b"BM"
_MAX_SAMPLES = 2**29  # TensorFlow's limit on the size of a decoded image
_LIKELY_SIDE = 256
_MAX_JPEG_SIDE = 65500
_JPEG_SCAN = 0xFFDA
# Sequential frames, tables, the restart interval, comments and applications' data
_JPEG_PLAIN_SEGMENTS = {0xFFC0, 0xFFC1, 0xFFC4, 0xFFDB, 0xFFDD, 0xFFFE, *range(0xFFE0, 0xFFF0)}
_GIF_FRAME, _GIF_EXTENSION, _GIF_END = b",!;"
_JFIF_DENSITY_OFFSET, _JFIF_END = 13, 20
_XMP_MARKER, _XMP_NAMESPACE = b"\xff\xe1", b"http://ns.adobe.com/xap/1.0/\0"
_PNG_GRAY_WEIGHTS = np.array([9797, 19234, 3737], U32)  # libpng's, in units of 2**-15
_CONTENTS = ["contents: string"]
_JPEG_ATTRS = {
    "channels": 0,
    "ratio": 1,
    "fancy_upscaling": True,
    "try_recover_truncated": False,
    "acceptable_fraction": 1.0,
    "dct_method": "",
}


@contextmanager
def _reading(kind: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, LookupError, SyntaxError, EOFError, struct.error) as error:
        raise InvalidArgumentError(f"the contents are not a valid {kind} image: {error}") from None


def _require_room(shape: Sequence[int], dtype: DType, working: int) -> None:
    """Asks for the memory of an image of `shape`, and for the `working` bytes that its decoder holds meanwhile."""
    require(0 < math.prod(shape) < _MAX_SAMPLES, f"an image of shape {list(shape)} is empty or too large")
    memory.require(math.prod(shape) * dtype.itemsize + working)


def _widened(pixels: Array, dtype: DType) -> Array:
    if dtype == U8:
        return pixels
    return np.multiply(pixels, 256, dtype=U16) if dtype == U16 else pixels * np.float32(1 / 255)


def _before_widening(shape: Sequence[int], dtype: DType) -> int:
    """Returns the bytes of the 8-bit image from which one of another dtype is made."""
    return 0 if dtype == U8 else math.prod(shape)


def _with_channels(pixels: Array, channels: int, opaque: int = 255) -> Array:
    """Makes colour of gray, and adds or drops alpha."""
    has_alpha = pixels.shape[-1] % 2 == 0
    color = pixels[..., : -1 if has_alpha else None]
    if channels >= 3 and color.shape[-1] == 1:
        color = color.repeat(3, axis=-1)
    if channels % 2:
        return np.ascontiguousarray(color)
    alpha = pixels[..., -1:] if has_alpha else np.full_like(pixels[..., :1], opaque)
    return np.concatenate([color, alpha], axis=-1)


def _jpeg_header(data: bytes) -> tuple[int, int, int]:
    """Returns the height, the width and the number of components."""
    with _reading("JPEG"):
        height, width, space, _ = library("simplejpeg").decode_jpeg_header(data, strict=False)
    return height, width, {"Gray": 1, "CMYK": 4, "YCCK": 4}.get(space, 3)


def _has_one_scan(data: bytes, components: int) -> bool:
    """Tells whether the file is sure to be sequential, with all the components in its first scan."""
    place = 2
    while place + 5 <= len(data):
        marker, length, count = struct.unpack_from(">HHB", data, place)
        if marker not in _JPEG_PLAIN_SEGMENTS or length < 2:
            return bool(marker == _JPEG_SCAN and count == components)
        place += 2 + length
    return False


def _from_inks(cmyk: Array, *, are_inverted: bool) -> Array:
    colors = np.empty((*cmyk.shape[:2], 3), U8)
    for rows, _ in bands(*cmyk.shape[:2]):
        inks = (cmyk[rows] if are_inverted else ~cmyk[rows]).astype(U16)
        colors[rows] = inks[..., :3] * inks[..., 3:] // 255
    return colors


def _decode_jpeg(data: bytes, attrs: Attrs) -> Array:
    height, width, components = _jpeg_header(data)
    channels, ratio, method = attrs["channels"] or min(components, 3), attrs["ratio"], attrs["dct_method"]
    require(channels in (1, 3), f"channels is {channels}, but a JPEG image has 1 or 3")
    require(channels == 3 or components < 4, "cannot decode a CMYK image to one channel")
    require(ratio in (1, 2, 4, 8), f"ratio is {ratio}, but must be 1, 2, 4 or 8")
    require(method in ("", "INTEGER_FAST", "INTEGER_ACCURATE"), f"the dct_method {method!r} is unknown")
    require(height * width * components < _MAX_SAMPLES, f"an image of {height} by {width} pixels is too large")
    shape = ceil_divide(height, ratio), ceil_divide(width, ratio), channels
    # A file of several scans is first read whole, as 16-bit coefficients at its full size.
    coefficients = 0 if _has_one_scan(data, components) else 2 * height * width * components
    working = coefficients + _before_widening(shape, attrs["dtype"])
    inks = 4 * shape[0] * shape[1] + band_bytes(*shape[:2]) if components == 4 else 0
    _require_room(shape, attrs["dtype"], working + inks)
    scaling = {"min_height": shape[0], "min_width": shape[1]} if ratio > 1 else {}
    with _reading("JPEG"):
        pixels = library("simplejpeg").decode_jpeg(
            data,
            colorspace="GRAY" if channels == 1 else "CMYK" if components == 4 else "RGB",
            fastdct=method != "INTEGER_ACCURATE",
            fastupsample=not attrs["fancy_upscaling"],
            strict=not (attrs["try_recover_truncated"] or b"\xff\xd9" in data[-1024:]),  # Only a cut is fatal.
            **scaling,
        )
    return _from_inks(pixels, are_inverted=b"Adobe" in data) if pixels.shape[-1] == 4 else pixels


def _png_pixels(samples: Array, depth: int, channels: int, dtype: DType) -> Array:
    if channels < 3 <= samples.shape[-1]:
        gray = (samples[..., :3] @ _PNG_GRAY_WEIGHTS + (2**14 if samples.dtype == U16 else 0)) >> 15
        samples = np.concatenate([gray[..., None].astype(samples.dtype), samples[..., 3:]], axis=-1)
    # The alpha that TensorFlow adds is the highest value at the file's depth, even if that is below 8 bits.
    pixels = _with_channels(samples, channels, opaque=2**depth - 1)
    if dtype == U8:
        return pixels if pixels.dtype == U8 else (pixels >> 8).astype(U8)
    wide = pixels if pixels.dtype == U16 else pixels.astype(U16) * 257
    return wide if dtype == U16 else wide * np.float32(1 / 65535)


def _decode_png(data: bytes, channels: int, dtype: DType) -> Array:
    with _reading("PNG"):
        png = Png(data)
        shape = png.height, png.width, channels or png.channels
        needs_no_change = png.is_direct and png.depth <= 8 and (shape[2], dtype) == (png.channels, U8)
        _require_room(shape, dtype, png.working_bytes + band_bytes(png.height, png.width))
        stored = png.stored()
    if needs_no_change:
        return np.ascontiguousarray(stored)
    pixels = np.empty(shape, dtype)
    for rows, _ in bands(png.height, png.width):
        pixels[rows] = _png_pixels(png.samples(stored[rows]), png.depth, shape[2], dtype)
    return pixels


def _gif_extent(data: bytes) -> tuple[int, int, int]:
    """Finds the number of frames, and the height and width that hold them all, without allocating as Pillow does."""

    def palette_bytes(flags: int) -> int:
        return 6 << (flags & 7) if flags & 0x80 else 0

    width, height, flags = struct.unpack_from("<6xHHB", data)
    frames, place = 0, 13 + palette_bytes(flags)
    while place < len(data) and (kind := data[place]) != _GIF_END:
        place += 1
        if kind == _GIF_FRAME:
            left, top, columns, rows, flags = struct.unpack_from("<4HB", data, place)
            frames, height, width = frames + 1, max(height, top + rows), max(width, left + columns)
            place += 9 + palette_bytes(flags)
        if kind in (_GIF_FRAME, _GIF_EXTENSION):
            place += 1
            while place < len(data) and data[place]:
                place += data[place] + 1
            place += 1
    return frames, height, width


def _decode_gif(data: bytes, dtype: DType) -> Array:
    with _reading("GIF"):
        count, height, width = _gif_extent(data)
        shape = count, height, width, 3
        # To lay one frame over another, Pillow holds up to five copies in colour.
        canvases = height * width * (20 if count > 1 else 2) + band_bytes(height, width)
        _require_room(shape, dtype, max(canvases, _before_widening(shape, dtype)))
        image = opened(data, "GIF")
        frames = np.empty((count, image.height, image.width, 3), U8)
        for number in range(count):
            image.seek(number)
            require(image.size == frames.shape[2:0:-1], f"frame {number} of the GIF image reaches past its edge")
            for rows, box in bands(image.height, image.width):
                colors, below = np.asarray(image.crop(box).convert("RGBA")), frames[number - 1, rows] if number else 0
                frames[number, rows] = np.where(colors[..., 3:], colors[..., :3], below)
    return frames


def _decode_bmp(data: bytes, channels: int, dtype: DType) -> Array:
    """Decodes the stored bytes as they are, with no palette or compression, as TensorFlow does."""
    with _reading("BMP"):
        start, width, height, bits = struct.unpack_from("<10xi4xii2xh", data)
        stored = bits // 8
        require(stored in (1, 3, 4), f"a BMP image must have 8, 24 or 32 bits a pixel, not {bits}")
        require(channels != 1 or stored == 1, "cannot decode a colour BMP image to one channel")
        _require_room((abs(height), width, channels or stored), dtype, abs(height) * width * (stored + 4))
        row_bytes = (width * stored + 3) // 4 * 4
        rows = np.ndarray((abs(height), width, stored), U8, data, start, (row_bytes, stored, 1))
    pixels = rows[:: -1 if height > 0 else 1, :, [2, 1, 0, 3][:stored] if stored > 1 else [0]]
    return _with_channels(pixels, channels or stored)


def _decode(contents: Array, context: HostContext, formats: tuple[bytes, ...]) -> Array:
    """Decodes the image, or all the frames of a GIF."""
    data, attrs = scalar("contents", contents), {**_JPEG_ATTRS, "dtype": U8, **context.node.attrs}
    channels, dtype = attrs["channels"], attrs["dtype"]
    require(channels in (0, 1, 3, 4), f"channels is {channels}, but must be 0, 1, 3 or 4")
    require(data.startswith(formats), f"contents that start with {data[:8]!r} are not an image that this op decodes")
    if data.startswith(_PNG):
        return _decode_png(data, channels, dtype)
    if data.startswith(_JPEG):
        pixels = _decode_jpeg(data, attrs)
    elif data.startswith(_GIF):
        require(channels in (0, 3), f"channels is {channels}, but a GIF image has 3")
        pixels = _decode_gif(data, dtype)
    else:
        pixels = _decode_bmp(data, channels, dtype)
    return _widened(pixels, dtype)


@host_op(
    "DecodeImage",
    inputs=_CONTENTS,
    outputs=["image: dtype"],
    attrs={"channels": 0, "dtype": U8, "expand_animations": True},
    dtype={U8, U16, F32},
)
def decode_image(contents: Array, *, expand_animations: bool, context: HostContext) -> Array:
    image = _decode(contents, context, (_JPEG, _PNG, _GIF, _BMP))
    return image if expand_animations or image.ndim == 3 else image[0]


@host_op("DecodeJpeg", inputs=_CONTENTS, outputs=["image: uint8"], attrs=_JPEG_ATTRS)
@host_op("DecodePng", inputs=_CONTENTS, outputs=["image: dtype"], attrs={"channels": 0, "dtype": U8}, dtype={U8, U16})
def decode_still(contents: Array, *, context: HostContext) -> Array:
    image = _decode(contents, context, (_JPEG, _PNG, _GIF))
    require(image.ndim == 3 or len(image) == 1, f"the image has {len(image)} frames, but must have one")
    return image.reshape(image.shape[-3:])


@host_op("DecodeGif", inputs=_CONTENTS, outputs=["image: uint8"])
def decode_gif(contents: Array, *, context: HostContext) -> Array:
    image = _decode(contents, context, (_JPEG, _PNG, _GIF))
    return image if image.ndim == 4 else image[None]


@host_op("DecodeBmp", inputs=_CONTENTS, outputs=["image: uint8"], attrs={"channels": 0})
def decode_bmp(contents: Array, *, context: HostContext) -> Array:
    return _decode(contents, context, (_BMP,))


@host_op("DecodeAndCropJpeg", inputs=[*_CONTENTS, "crop_window: int32"], outputs=["image: uint8"], attrs=_JPEG_ATTRS)
def decode_and_crop_jpeg(contents: Array, crop_window: Array, *, context: HostContext) -> Array:
    require_shape("crop_window", crop_window, [4])
    image, (top, left, height, width) = _decode(contents, context, (_JPEG,)), crop_window.tolist()
    fits = 0 <= top < top + height <= image.shape[0] and 0 <= left < left + width <= image.shape[1]
    require(fits, f"crop_window {crop_window.tolist()} does not lie within an image of shape {list(image.shape)}")
    memory.require(image.nbytes + height * width * image.shape[2])
    return image[top : top + height, left : left + width].copy()


@host_op(
    "ExtractJpegShape",
    inputs=_CONTENTS,
    outputs=["image_shape: output_type"],
    attrs={"output_type": I32},
    output_type=INDICES,
)
def extract_jpeg_shape(contents: Array, *, output_type: DType) -> Array:
    return np.array(_jpeg_header(scalar("contents", contents)), output_type)


def _encode_jpeg(
    image: Array, quality: int, *, progressive: bool = False, optimize: bool = False, halves_chroma: bool = True
) -> bytes:
    require(image.shape[2:] in ((1,), (3,)), f"image has shape {list(image.shape)}, but needs 1 or 3 channels")
    require(0 < min(image.shape) <= max(image.shape) <= _MAX_JPEG_SIDE, f"JPEG cannot hold shape {list(image.shape)}")
    require(0 <= quality <= 100, f"quality is {quality}, but must be from 0 to 100")
    pixels = np.ascontiguousarray(image[..., 0] if image.shape[2] == 1 else image)
    is_halved = halves_chroma and pixels.ndim == 3
    if not progressive:
        subsampling = "420" if is_halved else "444"
        return bytes(library("imagecodecs").jpeg_encode(pixels, quality, subsampling=subsampling, optimize=optimize))
    # Only Pillow writes a progressive file. It first copies the pixels into a layout of its own.
    buffer, picture = io.BytesIO(), library("PIL.Image").fromarray(pixels)
    picture.save(buffer, "JPEG", quality=quality, subsampling="4:2:0" if is_halved else "4:4:4", progressive=True)
    return buffer.getvalue()


def _with_metadata(
    jpeg: bytes, unit: str = "in", x_density: int = 300, y_density: int = 300, xmp: bytes = b""
) -> Array:
    density = struct.pack(">BHH", 1 if unit == "in" else 2, x_density & 0xFFFF, y_density & 0xFFFF)
    length = 2 + len(_XMP_NAMESPACE) + len(xmp)
    require(length < 2**16, f"xmp_metadata has {len(xmp)} bytes, which JPEG cannot hold")
    note = _XMP_MARKER + struct.pack(">H", length) + _XMP_NAMESPACE + xmp if xmp else b""
    header = jpeg[:_JFIF_DENSITY_OFFSET] + density + jpeg[_JFIF_DENSITY_OFFSET + len(density) : _JFIF_END]
    return string(header + note + jpeg[_JFIF_END:])


@host_op(
    "EncodeJpeg",
    inputs=["image: uint8"],
    outputs=_CONTENTS,
    attrs={
        "format": "",
        "quality": 95,
        "progressive": False,
        "optimize_size": False,
        "chroma_downsampling": True,
        "density_unit": "in",
        "x_density": 300,
        "y_density": 300,
        "xmp_metadata": "",
    },
)
def encode_jpeg(
    image: Array,
    *,
    format: str,
    quality: int,
    progressive: bool,
    optimize_size: bool,
    chroma_downsampling: bool,
    density_unit: str,
    x_density: int,
    y_density: int,
    xmp_metadata: str,
) -> Array:
    require_choice("format", format, ("", "grayscale", "rgb"))
    require_choice("density_unit", density_unit, ("in", "cm"))
    require(not format or image.shape[2:] == (3 if format == "rgb" else 1,), f"the image is not {format}")
    data = _encode_jpeg(
        image, quality, progressive=progressive, optimize=optimize_size, halves_chroma=chroma_downsampling
    )
    return _with_metadata(data, density_unit, x_density, y_density, attribute_bytes(xmp_metadata))


@host_op("EncodeJpegVariableQuality", inputs=["images: uint8", "quality: int32"], outputs=_CONTENTS)
def encode_jpeg_variable_quality(image: Array, quality: Array) -> Array:
    return _with_metadata(_encode_jpeg(image, scalar("quality", quality)))


host_op.needs("simplejpeg", "DecodeImage", "DecodeJpeg", "DecodeAndCropJpeg", "ExtractJpegShape")
host_op.needs("imagecodecs", "DecodeImage", "DecodePng", "EncodeJpeg", "EncodeJpegVariableQuality")
host_op.needs("PIL.Image", "DecodeImage", "DecodePng", "DecodeGif", "EncodeJpeg")


def _image_shape(channels: int) -> ResultShape:
    return Unknown(_LIKELY_SIDE), Unknown(_LIKELY_SIDE), channels if channels in (1, 3, 4) else Unknown(3)


@host_op.shapes("DecodeJpeg", "DecodePng", "DecodeBmp", "DecodeAndCropJpeg")
def still_shape(*inputs: Value, channels: int) -> ResultShape:
    return _image_shape(channels)


@host_op.shapes("DecodeImage")
def image_shape(contents: Value, *, channels: int, expand_animations: bool) -> ResultShape:
    return LikelyRank(_image_shape(channels)) if expand_animations else _image_shape(channels)


@host_op.shapes("DecodeGif")
def animation_shape(contents: Value) -> ResultShape:
    # A JPEG or PNG image keeps its own channels.
    return Unknown(1), *_image_shape(0)


@host_op.shapes("ExtractJpegShape")
def header_shape(contents: Value) -> ResultShape:
    return (3,)


host_op.shapes("EncodeJpeg", "EncodeJpegVariableQuality")(a_scalar)
