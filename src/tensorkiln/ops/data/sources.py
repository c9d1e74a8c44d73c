"""Datasets made of tensors and of ranges. None reads a file."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tensorkiln.dtypes import I64, REALS, Array, DType
from tensorkiln.ops.data.datasets import (
    HANDLE,
    INFINITE,
    SOURCE,
    Dataset,
    Element,
    as_array,
    from_items,
    kept,
    leading_size,
    row,
    row_count,
)
from tensorkiln.ops.host_arrays import scalar
from tensorkiln.ops.partial_shapes import PartialShape
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.registry import HostKernels
from tensorkiln.ops.resources import HostValue
from tensorkiln.ops.sparse.tensors import Sparse

host_op = HostKernels(__name__)


@host_op("TensorDataset", SOURCE, inputs=["components: list(Toutput_types)"])
def tensors(components: list[HostValue], *, output_shapes: list[PartialShape]) -> Dataset:
    elements = [kept(components)]
    return Dataset(from_items(elements.__iter__), 1, leading_size(output_shapes))


@host_op("ListDataset", SOURCE, inputs=["tensors: list(Tinput_types)"])
def listed(tensors: list[HostValue], *, output_types: list[DType]) -> Dataset:
    width, held = len(output_types), kept(tensors)
    require(width and len(held) % width == 0, f"{len(held)} tensors do not make elements of {width} components")
    elements = [held[start : start + width] for start in range(0, len(held), width)]
    return Dataset(from_items(elements.__iter__), len(elements))


@host_op(
    "TensorSliceDataset",
    SOURCE,
    inputs=["components: list(Toutput_types)"],
    attrs={"is_files": False, "replicate_on_split": False},
)
def slices(components: list[HostValue], *, output_shapes: list[PartialShape]) -> Dataset:
    arrays = list(map(as_array, kept(components)))
    count = row_count(arrays)
    open = from_items(lambda: ([row(x, index) for x in arrays] for index in range(count)))
    return Dataset(open, count, leading_size(output_shapes))


@host_op(
    "SparseTensorSliceDataset",
    HANDLE,
    inputs=["indices: int64", "values: Tvalues", "dense_shape: int64"],
    stateful=True,
)
def sparse_slices(*parts: Array) -> Dataset:
    indices, values, shape = (x.copy() for x in Sparse.bounded(*parts))
    require(shape.size, "the input must have at least one dimension")
    rows = indices[:, 0].copy()
    require((np.diff(rows) >= 0).all(), "the indices are out of order")

    def elements() -> Iterator[Element]:
        for index in range(shape[0]):
            entries = slice(*np.searchsorted(rows, [index, index + 1]))
            yield indices[entries, 1:], values[entries], shape[1:]

    return Dataset(from_items(elements), int(shape[0]))


@host_op(
    "RangeDataset", SOURCE, inputs=["start: int64", "stop: int64", "step: int64"], attrs={"replicate_on_split": False}
)
def numbers(start: Array, stop: Array, step: Array, *, output_types: list[DType]) -> Dataset:
    require(len(output_types) == 1 and output_types[0] in REALS, "a range must have one component, of a real type")
    first, end, stride = scalar("start", start), scalar("stop", stop), scalar("step", step)
    require(stride, "step must not be 0")
    open = from_items(lambda: ([np.array(n, I64).astype(output_types[0])] for n in range(first, end, stride)))
    # `enumerate` counts up to the largest int64, which stands for no end.
    is_endless = end == np.iinfo(I64).max and stride > 0
    return Dataset(open, INFINITE if is_endless else max(-((first - end) // stride), 0))
