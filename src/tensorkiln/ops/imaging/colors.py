"""Colour spaces, hue, saturation and contrast."""

from __future__ import annotations

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import F32, FLOATS
from tensorkiln.hlo import Value
from tensorkiln.ops.preconditions import require, require_min_rank, require_shape
from tensorkiln.ops.registry import Lowerings, Signature

op = Lowerings(__name__)

_SIGNATURE = Signature(outputs=["output: T"], attrs={"T": F32})


def _channels(images: Value) -> list[Value]:
    require(images.shape[-1:] == (3,), f"the images must have 3 channels, but have shape {list(images.shape)}")
    return hlo.unstack(images, images.rank - 1)


def _hue_value_chroma(images: Value) -> tuple[Value, Value, Value]:
    red, green, blue = _channels(images)
    value = hlo.maximum(hlo.maximum(red, green), blue)
    chroma = value - hlo.minimum(hlo.minimum(red, green), blue)
    sixth = 1 / chroma * (1 / 6)
    not_red = hlo.select(hlo.equal(green, value), sixth * (blue - red) + 2 / 6, sixth * (red - green) + 4 / 6)
    hue = hlo.select(chroma > 0, hlo.select(hlo.equal(red, value), sixth * (green - blue), not_red), 0)
    return hlo.select(hue < 0, hue + 1, hue), value, chroma


def _saturation(value: Value, chroma: Value) -> Value:
    return hlo.select(value > 0, chroma / value, 0)


def _pure_color(hue: Value) -> list[Value]:
    sector = hue * 6
    return [hlo.clamp(ramp, 0, 1) for ramp in (abs(sector - 3) - 1, 2 - abs(sector - 2), 2 - abs(sector - 4))]


def _rgb(hue: Value, saturation: Value, value: Value) -> Value:
    return hlo.stack([(1 - saturation + saturation * pure) * value for pure in _pure_color(hue)], hue.rank)


@op("RGBToHSV", _SIGNATURE, inputs=["images: T"], T=FLOATS)
def rgb_to_hsv(images: Value) -> Value:
    hue, value, chroma = _hue_value_chroma(images)
    return hlo.stack([hue, _saturation(value, chroma), value], hue.rank)


@op("HSVToRGB", _SIGNATURE, inputs=["images: T"], T=FLOATS)
def hsv_to_rgb(images: Value) -> Value:
    return _rgb(*_channels(images))


def _in_float32(images: Value, name: str, amount: Value) -> Value:
    require_min_rank("the images", images, 3)
    require_shape(name, amount, ())
    return hlo.convert(images, F32)


@op("AdjustHue", _SIGNATURE, inputs=["images: T", "delta: float32"], T={dtypes.F16, F32})
def adjust_hue(images: Value, delta: Value) -> Value:
    hue, value, chroma = _hue_value_chroma(_in_float32(images, "delta", delta))
    turned = hue + delta
    channels = [value - chroma * (1 - pure) for pure in _pure_color(turned - hlo.floor(turned))]
    return hlo.convert(hlo.stack(channels, hue.rank), images.dtype)


@op("AdjustSaturation", _SIGNATURE, inputs=["images: T", "scale: float32"], T={dtypes.F16, F32})
def adjust_saturation(images: Value, scale: Value) -> Value:
    hue, value, chroma = _hue_value_chroma(_in_float32(images, "scale", scale))
    return hlo.convert(_rgb(hue, hlo.clamp(_saturation(value, chroma) * scale, 0, 1), value), images.dtype)


def _with_contrast(images: Value, factor: Value) -> Value:
    pixels = _in_float32(images, "contrast_factor", factor)
    *batch, height, width, channels = images.shape
    # Adding whole rows first fills the vectors, which a few channels would not.
    total = hlo.reduce_sum(hlo.reduce_sum(pixels, [len(batch)]), [len(batch)])
    mean = hlo.reshape(total / (height * width), (*batch, 1, 1, channels))
    return (pixels - mean) * factor + mean


@op("AdjustContrastv2", _SIGNATURE, inputs=["images: T", "contrast_factor: float32"], T={dtypes.F16, F32})
def adjust_contrast_v2(images: Value, factor: Value) -> Value:
    return hlo.convert(_with_contrast(images, factor), images.dtype)


@op(
    "AdjustContrast",
    inputs=["images: T", "contrast_factor: float32", "min_value: float32", "max_value: float32"],
    outputs=["output: float32"],
    T=dtypes.SIGNED | {dtypes.U8, F32, dtypes.F64},
)
def adjust_contrast(images: Value, factor: Value, low: Value, high: Value) -> Value:
    require_shape("min_value", low, ())
    require_shape("max_value", high, ())
    return hlo.maximum(hlo.minimum(_with_contrast(images, factor), high), low)
