"""Datasets that gather elements into batches and windows, or take batches apart."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.graph.nodes import Callee
from tensorkiln.ops.data.datasets import (
    CAPTURES,
    INFINITE,
    TRANSFORM,
    UNKNOWN,
    Dataset,
    Element,
    Holding,
    Pull,
    as_array,
    as_dataset,
    from_items,
    row,
    row_count,
)
from tensorkiln.ops.data.mapping import mapped
from tensorkiln.ops.host_arrays import scalar
from tensorkiln.ops.preconditions import require, require_rank
from tensorkiln.ops.registry import HostKernels, Signature
from tensorkiln.ops.resources import HostValue
from tensorkiln.support import memory

host_op = HostKernels(__name__)

_BATCH = Signature(TRANSFORM, inputs=["batch_size: int64"])
_PADDED = Signature(_BATCH, inputs=["padded_shapes: N * int64", "padding_values: list(Toutput_types)"])
_DROPPING = Signature(inputs=["drop_remainder: bool"], attrs={"parallel_copy": False})

# Joins what each element has as one component.
_Joiner = Callable[[int, Sequence[Array]], Array]


def _positive(name: str, x: Array) -> int:
    value: int = scalar(name, x)
    require(value > 0, f"{name} is {value}, but must be positive")
    return value


def _stacked(component: int, parts: Sequence[Array]) -> Array:
    for index, x in enumerate(parts):
        if (x.shape, x.dtype) != (parts[0].shape, parts[0].dtype):
            shapes = f"{list(parts[0].shape)} in the first element, but {list(x.shape)} in element {index}"
            raise InvalidArgumentError(f"cannot batch component {component}, whose shape is {shapes}")
    memory.require(len(parts) * parts[0].nbytes)
    return np.stack(parts)


def _batches(dataset: Dataset, batch_size: Array, drop_remainder: Sequence[Array], join: _Joiner) -> Dataset:
    size = _positive("batch_size", batch_size)
    drops = any(scalar("drop_remainder", x) for x in drop_remainder)

    def open() -> Pull:
        elements = iter(dataset)

        def batch() -> Element | None:
            held = Holding()
            rows = [held.add(element) for _, element in zip(range(size), elements)]
            if len(rows) < (size if drops else 1):
                return None
            return [join(index, list(map(as_array, parts))) for index, parts in enumerate(zip(*rows))]

        return batch

    count = dataset.cardinality
    return Dataset(open, count if count < 0 else (count + (0 if drops else size - 1)) // size, size if drops else None)


@host_op("BatchDataset", _BATCH)
@host_op("BatchDatasetV2", _BATCH, _DROPPING)
@host_op(
    "ParallelBatchDataset",
    _BATCH,
    Signature(inputs=["num_parallel_calls: int64"]),
    _DROPPING,
    attrs={"deterministic": "default"},
)
def batched(source: HostValue, batch_size: Array, *options: Array) -> Dataset:
    return _batches(as_dataset(source), batch_size, options[-1:], _stacked)


@host_op(
    "MapAndBatchDataset",
    TRANSFORM,
    CAPTURES,
    inputs=["batch_size: int64", "num_parallel_calls: int64", "drop_remainder: bool"],
    attrs={"preserve_cardinality": False},
)
def mapped_and_batched(
    source: HostValue,
    captures: list[HostValue],
    batch_size: Array,
    calls: Array,
    drop_remainder: Array,
    *,
    f: Callee,
    preserve_cardinality: bool,
) -> Dataset:
    results = mapped(source, captures, calls, f=f, preserve_cardinality=preserve_cardinality, output_shapes=[])
    return batched(results, batch_size, drop_remainder)


def _padded(shapes: Sequence[list[int]], fillers: Sequence[Array], component: int, parts: Sequence[Array]) -> Array:
    require(component < len(shapes), f"component {component} has no padded shape")
    wanted, filler = shapes[component], fillers[component]
    for x in parts:
        fits = x.ndim == len(wanted) and all(limit < 0 or size <= limit for size, limit in zip(x.shape, wanted))
        require(fits, f"cannot pad component {component} from {list(x.shape)} to {wanted}")
        require(x.dtype == filler.dtype, f"component {component} and its padding value differ in type")
    largest = map(max, zip(*(x.shape for x in parts)))
    shape = [len(parts), *(size if limit < 0 else limit for size, limit in zip(largest, wanted))]
    memory.require_array(shape, filler.dtype)
    batch = np.full(shape, filler)
    for index, x in enumerate(parts):
        batch[index, ...][tuple(map(slice, x.shape)) or ...] = x
    return batch


@host_op("PaddedBatchDataset", _PADDED)
@host_op("PaddedBatchDatasetV2", _PADDED, _DROPPING)
def padded_batches(
    source: HostValue, batch_size: Array, shapes: list[Array], fillers: list[Array], *drop_remainder: Array
) -> Dataset:
    require(len(shapes) == len(fillers), f"there are {len(shapes)} padded shapes, but {len(fillers)} padding values")
    for shape, filler in zip(shapes, fillers):
        require_rank("each padded shape", shape, 1)
        require_rank("each padding value", filler, 0)
    join = partial(_padded, [x.tolist() for x in shapes], [as_array(x).copy() for x in fillers])
    return _batches(as_dataset(source), batch_size, drop_remainder, join)


@host_op("UnbatchDataset", TRANSFORM)
def unbatched(source: HostValue) -> Dataset:
    dataset = as_dataset(source)

    def open() -> Pull:
        pull = dataset.start()
        rows: Iterator[Element] = iter(())

        def next_row() -> Element | None:
            nonlocal rows
            while (element := next(rows, None)) is None and (batch := pull()) is not None:
                rows = _rows(list(map(as_array, batch)))
            return element

        return next_row

    count, size = dataset.cardinality, dataset.batch_size
    return Dataset(open, count if count < 0 else count * size if size else UNKNOWN)


def _rows(batch: Sequence[Array]) -> Iterator[Element]:
    return ([row(x, index) for x in batch] for index in range(row_count(batch)))


@host_op("WindowDataset", TRANSFORM, inputs=["size: int64", "shift: int64", "stride: int64", "drop_remainder: bool"])
def windows(source: HostValue, size: Array, shift: Array, stride: Array, drop_remainder: Array) -> Dataset:
    dataset, drops = as_dataset(source), scalar("drop_remainder", drop_remainder)
    step, gap = _positive("shift", shift), _positive("stride", stride)
    span = (_positive("size", size) - 1) * gap + 1

    def open() -> Pull:
        elements, held, ahead = iter(dataset), Holding(), deque[Element]()

        def window() -> Element | None:
            while len(ahead) < max(span, step) and (element := next(elements, None)) is not None:
                ahead.append(held.add(element))
            if len(ahead) < (span if drops else 1):
                return None
            columns = [[[x] for x in column] for column in zip(*list(ahead)[:span:gap])]
            for _ in range(min(step, len(ahead))):
                held.remove(ahead.popleft())
            return [Dataset(from_items(column.__iter__), len(column)) for column in columns]

        return window

    count = dataset.cardinality
    return Dataset(
        open, count if count in (INFINITE, UNKNOWN) else max((count - (span if drops else 1)) // step + 1, 0)
    )
