"""Summaries for TensorBoard. They can be fetched, but a writer drops them, since a model may not write files."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from functools import cache

import numpy as np

from tensorkiln.dtypes import ALL, F32, F64, REALS, Array
from tensorkiln.formats import messages, tensors
from tensorkiln.ops.attribute_kinds import Attrs
from tensorkiln.ops.host_arrays import elements, scalar, string
from tensorkiln.ops.io.parsing import parse_records
from tensorkiln.ops.preconditions import require, require_shape
from tensorkiln.ops.registry import HostKernels
from tensorkiln.ops.resources import Resource
from tensorkiln.ops.shape_rules import a_scalar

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


host_op.shapes("ScalarSummary", "HistogramSummary", "TensorSummaryV2", "MergeSummary")(a_scalar)
