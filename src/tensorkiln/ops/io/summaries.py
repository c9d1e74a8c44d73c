"""Summaries for TensorBoard. They can be fetched, but a writer drops them, since a model may not write files."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from functools import cache

import numpy as np

from tensorkiln.dtypes import ALL, F16, F32, F64, REALS, U8, Array
from tensorkiln.formats import messages, tensors
from tensorkiln.ops.attribute_kinds import Attrs
from tensorkiln.ops.context import HostContext
from tensorkiln.ops.host_arrays import attribute_bytes, elements, scalar, string
from tensorkiln.ops.imaging.png_encoding import encode_png
from tensorkiln.ops.io.parsing import parse_records
from tensorkiln.ops.preconditions import require, require_rank, require_shape
from tensorkiln.ops.registry import HostKernels
from tensorkiln.ops.resources import Resource
from tensorkiln.ops.shape_rules import a_scalar
from tensorkiln.ops.signal.wav import encode_wav

host_op = HostKernels(__name__)

_SUMMARY = ["summary: string"]


def _summary(values: Iterable[object]) -> Array:
    return string(messages.Summary(value=values).SerializeToString())


@host_op("ScalarSummary", inputs=["tags: string", "values: T"], outputs=_SUMMARY, T=REALS)
def scalar_summary(tags: Array, values: Array) -> Array:
    require_shape("values", values, tags.shape)
    return _summary({"tag": tag, "simple_value": x} for tag, x in zip(elements(tags), elements(values.astype(F32))))


@cache
def _bucket_limits() -> Array:
    """Returns the buckets' limits, each a tenth further from zero than the one before."""
    positive = np.cumprod([1e-12, *[1.1] * 1000])
    positive = np.append(positive[positive < 1e20], sys.float_info.max)
    return np.concatenate([-positive[::-1], [0], positive])


@host_op("HistogramSummary", inputs=["tag: string", "values: T"], outputs=_SUMMARY, attrs={"T": F32}, T=REALS)
def histogram_summary(tag: Array, values: Array) -> Array:
    samples, limits = values.astype(F64).ravel(), _bucket_limits()
    require(np.isfinite(samples).all(), "a histogram cannot hold NaN or infinity")
    counts = np.bincount(np.searchsorted(limits[:-1], samples, side="right"), minlength=len(limits))
    kept = (counts > 0) | np.append(counts[1:] > 0, True)  # A run of empty buckets is written as its last.
    histogram = {
        "min": samples.min(initial=limits[-1]),
        "max": samples.max(initial=limits[0]),
        "num": len(samples),
        "sum": np.append(0, samples).cumsum()[-1],  # added in order, to give TensorFlow's bytes
        "sum_squares": np.append(0, samples * samples).cumsum()[-1],
        "bucket_limit": limits[kept].tolist(),
        "bucket": counts[kept].tolist(),
    }
    return _summary([{"tag": scalar("tag", tag), "histo": histogram}])


@host_op(
    "TensorSummaryV2",
    inputs=["tag: string", "tensor: T", "serialized_summary_metadata: string"],
    outputs=_SUMMARY,
    T=ALL,
)
def tensor_summary(tag: Array, tensor: Array, metadata: Array) -> Array:
    described = {"tag": scalar("tag", tag), "metadata": scalar("serialized_summary_metadata", metadata)}
    return _summary([{"tensor": tensors.from_array(tensor), **described}])


@host_op(
    "TensorSummary",
    inputs=["tensor: T"],
    outputs=_SUMMARY,
    attrs={"description": "", "labels": [], "display_name": ""},
    T=ALL,
)
def unnamed_tensor_summary(tensor: Array, *, context: HostContext) -> Array:
    return _summary([{"node_name": attribute_bytes(context.node.name), "tensor": tensors.from_array(tensor)}])


def _numbered(tag: Array, kind: str, items: Iterable[object], limit: int) -> Array:
    require(limit > 0, f"cannot summarise at most {limit} items")
    name = scalar("tag", tag) + b"/" + kind.encode()
    return _summary({"tag": name + (b"/%d" % n if limit > 1 else b""), kind: x} for n, x in enumerate(items))


def _as_bytes(image: Array, bad_color: Array) -> Array:
    """Scales floats to fill the range of a byte. If any is negative, zero becomes gray."""
    require(bad_color.dtype == U8 and bad_color.ndim == 1, "bad_color must be a vector of uint8")
    require(len(bad_color) >= image.shape[2], f"bad_color needs {image.shape[2]} channels")
    is_finite = np.isfinite(image).all(axis=2)
    samples = image[is_finite]
    largest, is_signed = np.float32(abs(samples).max(initial=0)), (samples < 0).any()
    scale = image.dtype.type(0 if largest < 1e-6 else (127 if is_signed else 255) / largest)
    pixels = np.tile(bad_color[: image.shape[2]], (*image.shape[:2], 1))
    pixels[is_finite] = samples * scale + (128 if is_signed else 0)
    return pixels


@host_op(
    "ImageSummary",
    inputs=["tag: string", "tensor: T"],
    outputs=_SUMMARY,
    attrs={"max_images": 3, "T": F32, "bad_color": np.array([255, 0, 0, 255], U8)},
    T={U8, F16, F32, F64},
)
def image_summary(tag: Array, images: Array, *, max_images: int, bad_color: Array) -> Array:
    require_rank("tensor", images, 4)
    _, height, width, channels = images.shape
    require(height and width and channels in (1, 3, 4), f"cannot show images of shape {list(images.shape)}")
    shown = (x if x.dtype == U8 else _as_bytes(x, bad_color) for x in images[:max_images])
    sizes = {"height": height, "width": width, "colorspace": channels}
    encoded = ({**sizes, "encoded_image_string": encode_png(x, compression=-1).item()} for x in shown)
    return _numbered(tag, "image", encoded, max_images)


@host_op(
    "AudioSummaryV2",
    inputs=["tag: string", "tensor: float32", "sample_rate: float32"],
    outputs=_SUMMARY,
    attrs={"max_outputs": 3},
)
def audio_summary(tag: Array, sounds: Array, sample_rate: Array, *, max_outputs: int) -> Array:
    require_rank("tensor", sounds, 2, 3)
    rate, sounds = scalar("sample_rate", sample_rate), np.atleast_3d(sounds)
    require(0 < rate < 2**31, f"sample_rate is {rate}, but must be positive")
    _, frames, channels = sounds.shape
    about = {"sample_rate": rate, "num_channels": channels, "length_frames": frames, "content_type": b"audio/wav"}
    files = (encode_wav(x, np.array(max(round(rate), 1))).item() for x in sounds[:max_outputs])
    return _numbered(tag, "audio", ({**about, "encoded_audio_string": x} for x in files), max_outputs)


@host_op("MergeSummary", inputs=["inputs: N * string"], outputs=_SUMMARY)
def merge_summary(inputs: list[Array]) -> Array:
    values = [
        value for x in inputs for summary in parse_records(messages.Summary, x.ravel()) for value in summary.value
    ]
    tags = [value.tag for value in values if value.tag]
    require(len(set(tags)) == len(tags), "two summaries have the same tag")
    return _summary(values)


@host_op("SummaryWriter", outputs=["writer: resource"], attrs={"shared_name": "", "container": ""}, stateful=True)
def summary_writer() -> Resource:
    return Resource()


def _drop(*inputs: object) -> None:
    pass


_STEP = ["step: int64", "tag: string"]
_WRITER_OPS: dict[str, tuple[list[str], Attrs]] = {
    "CreateSummaryFileWriter": (
        ["logdir: string", "max_queue: int32", "flush_millis: int32", "filename_suffix: string"],
        {},
    ),
    "CreateSummaryDbWriter": (
        ["db_uri: string", "experiment_name: string", "run_name: string", "user_name: string"],
        {},
    ),
    "ImportEvent": (["event: string"], {}),
    "WriteGraphSummary": (["step: int64", "tensor: string"], {}),
    "WriteRawProtoSummary": (["step: int64", "tensor: string"], {}),
    "FlushSummaryWriter": ([], {}),
    "CloseSummaryWriter": ([], {}),
    "WriteSummary": (["step: int64", "tensor: T", "tag: string", "summary_metadata: string"], {}),
    "WriteScalarSummary": ([*_STEP, "value: T"], {}),
    "WriteHistogramSummary": ([*_STEP, "values: T"], {"T": F32}),
    "WriteImageSummary": ([*_STEP, "tensor: T", "bad_color: uint8"], {"T": F32, "max_images": 3}),
    "WriteAudioSummary": ([*_STEP, "tensor: float32", "sample_rate: float32"], {"max_outputs": 3}),
}
for _name, (_inputs, _attrs) in _WRITER_OPS.items():
    host_op(_name, inputs=["writer: resource", *_inputs], attrs=_attrs, stateful=True)(_drop)


host_op.shapes(
    "ScalarSummary",
    "HistogramSummary",
    "TensorSummary",
    "TensorSummaryV2",
    "ImageSummary",
    "AudioSummaryV2",
    "MergeSummary",
)(a_scalar)
