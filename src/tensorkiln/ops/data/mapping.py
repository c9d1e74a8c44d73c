"""Datasets that call a function on each element. The parallel forms run in turn, which is one of their orders."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tensorkiln.dtypes import BOOL, Array, DType
from tensorkiln.errors import InvalidArgumentError, OutOfRangeError
from tensorkiln.graph.nodes import Callee
from tensorkiln.ops.data.datasets import (
    CAPTURES,
    TRANSFORM,
    UNKNOWN,
    Dataset,
    Element,
    Pull,
    as_dataset,
    call,
    kept,
    leading_size,
)
from tensorkiln.ops.host_arrays import scalar
from tensorkiln.ops.partial_shapes import PartialShape
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.registry import HostKernels, Signature
from tensorkiln.ops.resources import HostValue
from tensorkiln.support.target import usable_cpus

host_op = HostKernels(__name__)

AUTOTUNE = -1

_CALLING = Signature(TRANSFORM, CAPTURES)
_MAP = Signature(_CALLING, attrs={"use_inter_op_parallelism": True, "preserve_cardinality": False})
_INTERLEAVE = Signature(_CALLING, inputs=["cycle_length: int64", "block_length: int64"])
_IN_PARALLEL = Signature(inputs=["num_parallel_calls: int64"], attrs={"deterministic": "default"})
_BUFFERS = Signature(inputs=["buffer_output_elements: int64", "prefetch_input_elements: int64"])


def _result(function: Callee, arguments: Element, preserves_cardinality: bool) -> Element | None:
    """Calls a function, which in old graphs may end the dataset by raising OutOfRangeError."""
    try:
        return call(function, *arguments)
    except OutOfRangeError as error:
        if preserves_cardinality:
            raise InvalidArgumentError(f"the function {function.name!r} raised OutOfRangeError: {error}") from None
        return None


@host_op("MapDataset", _MAP, attrs={"force_synchronous": False})
@host_op("ParallelMapDataset", _MAP, inputs=["num_parallel_calls: int32"], attrs={"sloppy": False})
@host_op("ParallelMapDatasetV2", _MAP, _IN_PARALLEL, attrs={"use_unbounded_threadpool": False})
def mapped(
    source: HostValue,
    captures: list[HostValue],
    *parallel_calls: Array,
    f: Callee,
    preserve_cardinality: bool,
    output_shapes: list[PartialShape],
) -> Dataset:
    dataset, captures = as_dataset(source), kept(captures)
    for calls in parallel_calls:
        require(scalar("num_parallel_calls", calls) > 0 or calls == AUTOTUNE, "num_parallel_calls must be positive")

    def open() -> Pull:
        pull = dataset.start()
        return lambda: None if (x := pull()) is None else _result(f, [*x, *captures], preserve_cardinality)

    return Dataset(open, dataset.cardinality if preserve_cardinality else UNKNOWN, leading_size(output_shapes))


def _holds(predicate: Callee, element: Element, captures: Element) -> bool:
    match call(predicate, *element, *captures):
        case [np.ndarray() as answer] if answer.dtype == BOOL and answer.size == 1:
            return bool(answer.item())
    raise InvalidArgumentError(f"the predicate {predicate.name!r} must return one bool")


@host_op("FilterDataset", _CALLING)
@host_op("ParallelFilterDataset", _CALLING, _IN_PARALLEL)
def filtered(source: HostValue, captures: list[HostValue], *parallel_calls: Array, predicate: Callee) -> Dataset:
    dataset, captures = as_dataset(source), kept(captures)

    def open() -> Pull:
        elements = iter(dataset)
        return lambda: next((x for x in elements if _holds(predicate, x, captures)), None)

    return replace(dataset, open=open, cardinality=UNKNOWN)


@host_op("TakeWhileDataset", _CALLING)
def taken_while(source: HostValue, captures: list[HostValue], *, predicate: Callee) -> Dataset:
    dataset, captures = as_dataset(source), kept(captures)

    def open() -> Pull:
        pull = dataset.start()
        elements = iter(lambda: x if (x := pull()) is not None and _holds(predicate, x, captures) else None, None)
        return lambda: next(elements, None)

    return replace(dataset, open=open, cardinality=UNKNOWN)


@host_op(
    "ScanDataset",
    TRANSFORM,
    Signature(inputs=["initial_state: list(Tstate)"]),
    CAPTURES,
    attrs={"preserve_cardinality": False, "use_default_device": True},
)
def scanned(
    source: HostValue,
    initial: list[HostValue],
    captures: list[HostValue],
    *,
    f: Callee,
    preserve_cardinality: bool,
    output_types: list[DType],
    output_shapes: list[PartialShape],
) -> Dataset:
    dataset, initial, captures = as_dataset(source), kept(initial), kept(captures)
    needed = len(initial) + len(output_types)

    def open() -> Pull:
        pull, state = dataset.start(), list(initial)

        def step() -> Element | None:
            if (x := pull()) is None or (results := _result(f, [*state, *x, *captures], preserve_cardinality)) is None:
                return None
            require(len(results) == needed, f"{f.name!r} returns {len(results)} values, but must return {needed}")
            state[:] = results[: len(state)]
            return results[len(state) :]

        return step

    return Dataset(open, dataset.cardinality if preserve_cardinality else UNKNOWN, leading_size(output_shapes))


class _Cycle:
    """Takes a block of elements in turn from each of some datasets, which a function makes of the input's elements."""

    def __init__(self, inputs: Dataset, function: Callee, captures: Element, length: int, block: int) -> None:
        self._inputs, self._function, self._captures = iter(inputs), function, captures
        self._length, self._block, self._at, self._taken = length, block, 0, 0
        self._open: dict[int, Pull] = {}

    def __call__(self) -> Element | None:
        while True:
            if self._at not in self._open and not self._refill():
                if not self._open:
                    return None
                self._at, self._taken = min(self._open, key=lambda at: (at - self._at) % self._length), 0
            element = self._open[self._at]()
            self._taken += 1
            if element is None:
                del self._open[self._at]
            if element is None or self._taken == self._block:
                self._at, self._taken = (self._at + 1) % self._length, 0
            if element is not None:
                return element

    def _refill(self) -> bool:
        if (element := next(self._inputs, None)) is None:
            return False
        results = call(self._function, *element, *self._captures)
        require(len(results) == 1, f"the function {self._function.name!r} must return one dataset")
        self._open[self._at] = as_dataset(results[0]).start()
        return True


@host_op("FlatMapDataset", _CALLING)
def flat_mapped(source: HostValue, captures: list[HostValue], *, f: Callee) -> Dataset:
    dataset, captures = as_dataset(source), kept(captures)
    return Dataset(lambda: _Cycle(dataset, f, captures, 1, 1))


@host_op("InterleaveDataset", _INTERLEAVE)
@host_op("ParallelInterleaveDatasetV2", _INTERLEAVE, inputs=["num_parallel_calls: int64"], attrs={"sloppy": False})
@host_op("ParallelInterleaveDatasetV3", _INTERLEAVE, _IN_PARALLEL)
@host_op("ParallelInterleaveDatasetV4", _INTERLEAVE, _BUFFERS, _IN_PARALLEL)
def interleaved(
    source: HostValue, captures: list[HostValue], cycle_length: Array, block_length: Array, *tuning: Array, f: Callee
) -> Dataset:
    dataset, captures = as_dataset(source), kept(captures)
    length, block = scalar("cycle_length", cycle_length), scalar("block_length", block_length)
    if length == AUTOTUNE:
        calls = scalar("num_parallel_calls", tuning[-1]) if tuning else AUTOTUNE
        length = usable_cpus() if calls == AUTOTUNE else min(calls, usable_cpus())
    require(length > 0 and block > 0, f"cycle_length and block_length must be positive, but are {length} and {block}")
    return Dataset(lambda: _Cycle(dataset, f, captures, length, block))
