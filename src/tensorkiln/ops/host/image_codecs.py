"""Images to and from JPEG, PNG, GIF and BMP. As in TensorFlow, the bytes decide the format, not the op's name."""

from __future__ import annotations

import io
import math
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tensorkiln import memory
from tensorkiln.dtypes import F32, I32, INDICES, U8, U16, U32, Array, DType
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.hlo.sizes import ceil_divide
from tensorkiln.ops.context import HostContext
from tensorkiln.ops.host.arrays import raw, scalar, string, vector
from tensorkiln.ops.host.libraries import library
from tensorkiln.ops.preconditions import require, require_choice, require_shape
from tensorkiln.ops.registry import host_op

_JPEG, _PNG, _GIF, _BMP = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n", b"GIF8", b"BM"
_MAX_SAMPLES = 2**29  # TensorFlow's limit on the size of a decoded image
_MAX_JPEG_SIDE = 65500
_JFIF_DENSITY_OFFSET = 13
_PNG_DEPTH_OFFSET = 24
_PNG_COLOR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # by number of channels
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


def _require_small(*shape: int) -> None:
    require(0 < math.prod(shape) < _MAX_SAMPLES, f"an image of shape {list(shape)} is empty or too large")
    memory.require(math.prod(shape))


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
    """The height, the width and the number of components."""
    with _reading("JPEG"):
        height, width, space, _ = library("simplejpeg").decode_jpeg_header(data, strict=False)
    return height, width, {"Gray": 1, "CMYK": 4, "YCCK": 4}.get(space, 3)


def _decode_jpeg(data: bytes, attrs: dict[str, Any]) -> Array:
    height, width, components = _jpeg_header(data)
    channels, ratio, method = attrs["channels"] or min(components, 3), attrs["ratio"], attrs["dct_method"]
    require(channels in (1, 3), f"channels is {channels}, but a JPEG image has 1 or 3")
    require(channels == 3 or components < 4, "cannot decode a CMYK image to one channel")
    require(ratio in (1, 2, 4, 8), f"ratio is {ratio}, but must be 1, 2, 4 or 8")
    require(method in ("", "INTEGER_FAST", "INTEGER_ACCURATE"), f"the dct_method {method!r} is unknown")
    _require_small(height, width, components)
    scaling = {"min_height": ceil_divide(height, ratio), "min_width": ceil_divide(width, ratio)} if ratio > 1 else {}
    with _reading("JPEG"):
        pixels = library("simplejpeg").decode_jpeg(
            data,
            colorspace="GRAY" if channels == 1 else "CMYK" if components == 4 else "RGB",
            fastdct=method != "INTEGER_ACCURATE",
            fastupsample=not attrs["fancy_upscaling"],
            strict=not (attrs["try_recover_truncated"] or b"\xff\xd9" in data[-1024:]),  # Only a cut is fatal.
            **scaling,
        )
    if pixels.shape[-1] == 4:
        inks = (pixels if b"Adobe" in data else ~pixels).astype(U16)  # Adobe's files store inks inverted.
        return (inks[..., :3] * inks[..., 3:] // 255).astype(U8)
    return pixels


def _open(data: bytes, kind: str) -> Any:
    pillow = library("PIL.Image")
    try:
        return pillow.open(io.BytesIO(data), formats=[kind])
    except pillow.DecompressionBombError as error:
        raise InvalidArgumentError(str(error)) from None


def _unpacked_as(data: bytes, layout: str) -> Array:
    image = _open(data, "PNG")
    image.tile = [tile._replace(args=layout) for tile in image.tile]
    return np.asarray(image)


def _png_samples(data: bytes) -> tuple[Array, int]:
    """The pixels at their own depth, with alpha if any are transparent, and the natural number of channels."""
    image = _open(data, "PNG")
    _require_small(image.height, image.width, len(image.getbands()))
    layout, key = image.tile[0].args if image.tile else None, image.info.get("transparency")
    # Pillow has no 16-bit colour. It keeps each sample's high byte, or the low one if told of the other byte order.
    if layout in ("RGB;16B", "RGBA;16B"):
        pixels = np.asarray(image).astype(U16) << 8 | _unpacked_as(data, layout.replace("16B", "16L"))
    elif layout == "LA;16B":
        pixels = _unpacked_as(data, "RGBA").view(">u2").astype(U16)
    elif image.mode == "P":
        pixels, key = np.array(image.convert("RGB" if key is None else "RGBA")), None
    else:
        pixels = np.atleast_3d(np.array(image.convert("L") if image.mode == "1" else image))
    if key is None:
        return pixels, pixels.shape[-1]
    alpha = (pixels != key).any(axis=-1, keepdims=True) * pixels.dtype.type(np.iinfo(pixels.dtype).max)
    return np.concatenate([pixels, alpha], axis=-1), pixels.shape[-1]


def _decode_png(data: bytes, channels: int, dtype: DType) -> Array:
    with _reading("PNG"):
        pixels, natural = _png_samples(data)
    channels = channels or natural
    if channels < 3 <= pixels.shape[-1]:
        gray = (pixels[..., :3] @ _PNG_GRAY_WEIGHTS + (2**14 if pixels.dtype == U16 else 0)) >> 15
        pixels = np.concatenate([gray[..., None].astype(pixels.dtype), pixels[..., 3:]], axis=-1)
    # The alpha that TensorFlow adds is the highest value at the file's depth, even if that is below 8 bits.
    pixels = _with_channels(pixels, channels, opaque=2 ** data[_PNG_DEPTH_OFFSET] - 1)
    if dtype == U8:
        return pixels if pixels.dtype == U8 else (pixels >> 8).astype(U8)
    wide = pixels if pixels.dtype == U16 else pixels.astype(U16) * 257
    return wide if dtype == U16 else wide * np.float32(1 / 65535)


def _decode_gif(data: bytes) -> Array:
    with _reading("GIF"):
        image = _open(data, "GIF")
        _require_small(image.n_frames, image.height, image.width, 3)
        frames = np.empty((image.n_frames, image.height, image.width, 3), U8)
        for number in range(len(frames)):
            image.seek(number)
            colors = np.asarray(image.convert("RGBA"))
            frames[number] = np.where(colors[..., 3:], colors[..., :3], frames[number - 1] if number else 0)
    return frames


def _decode_bmp(data: bytes, channels: int) -> Array:
    """TensorFlow reads the stored bytes as they are, with no palette or compression."""
    with _reading("BMP"):
        start, width, height, bits = struct.unpack_from("<10xi4xii2xh", data)
        stored = bits // 8
        require(stored in (1, 3, 4), f"a BMP image must have 8, 24 or 32 bits a pixel, not {bits}")
        require(channels != 1 or stored == 1, "cannot decode a colour BMP image to one channel")
        _require_small(abs(height), width, stored)
        row_bytes = (width * stored + 3) // 4 * 4
        rows = np.ndarray((abs(height), width, stored), U8, data, start, (row_bytes, stored, 1))
    pixels = rows[:: -1 if height > 0 else 1, :, [2, 1, 0, 3][:stored] if stored > 1 else [0]]
    return _with_channels(pixels, channels or stored)


def _decode(contents: Array, context: HostContext, formats: tuple[bytes, ...]) -> Array:
    """The image, or all the frames of a GIF."""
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
        pixels = _decode_gif(data)
    else:
        pixels = _decode_bmp(data, channels)
    return pixels if dtype == U8 else pixels.astype(U16) << 8 if dtype == U16 else pixels * np.float32(1 / 255)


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


def _png_chunk(kind: bytes, body: bytes) -> bytes:
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


@host_op("EncodePng", inputs=["image: T"], outputs=_CONTENTS, attrs={"compression": -1, "T": U8}, T={U8, U16})
def encode_png(images: Array, *, compression: int) -> Array:
    """Pillow cannot write 16-bit colour, and a PNG file without filters is little more than zlib's output."""
    has_pixels = images.ndim >= 3 and images.size
    require(has_pixels, f"image has shape {list(images.shape)}, but needs pixels and 3 dimensions")
    height, width, channels = images.shape[-3:]
    require(channels in _PNG_COLOR_TYPES, f"image has {channels} channels, but must have 1 to 4")
    require(-1 <= compression <= 9, f"compression is {compression}, but must be from -1 to 9")
    header = struct.pack(">IIBB3x", width, height, 8 * images.itemsize, _PNG_COLOR_TYPES[channels])
    samples = images.astype(images.dtype.newbyteorder(">")).reshape(-1, height, width * channels).view(U8)

    def encode(rows: Array) -> bytes:
        body = zlib.compress(np.pad(rows, [(0, 0), (1, 0)]).tobytes(), compression)
        return _PNG + _png_chunk(b"IHDR", header) + _png_chunk(b"IDAT", body) + _png_chunk(b"IEND", b"")

    return vector(map(encode, samples)).reshape(images.shape[:-3])


def _encode_jpeg(image: Array, quality: int, **options: Any) -> bytes:
    require(image.shape[2:] in ((1,), (3,)), f"image has shape {list(image.shape)}, but needs 1 or 3 channels")
    require(0 < min(image.shape) <= max(image.shape) <= _MAX_JPEG_SIDE, f"JPEG cannot hold shape {list(image.shape)}")
    require(0 <= quality <= 100, f"quality is {quality}, but must be from 0 to 100")
    buffer, is_gray = io.BytesIO(), image.shape[2] == 1
    picture = library("PIL.Image").fromarray(image[..., 0] if is_gray else image)
    picture.save(buffer, "JPEG", quality=quality, **options)
    return buffer.getvalue()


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
    options = {"progressive": progressive, "optimize": optimize_size, "xmp": raw(xmp_metadata)}
    data = _encode_jpeg(image, quality, subsampling=-1 if chroma_downsampling else "4:4:4", **options)
    # Pillow can only write a density in inches.
    density = struct.pack(">BHH", 1 if density_unit == "in" else 2, x_density & 0xFFFF, y_density & 0xFFFF)
    return string(data[:_JFIF_DENSITY_OFFSET] + density + data[_JFIF_DENSITY_OFFSET + len(density) :])


@host_op("EncodeJpegVariableQuality", inputs=["images: uint8", "quality: int32"], outputs=_CONTENTS)
def encode_jpeg_variable_quality(image: Array, quality: Array) -> Array:
    return string(_encode_jpeg(image, scalar("quality", quality), dpi=(300, 300)))
