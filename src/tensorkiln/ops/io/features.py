"""The features of tf.Example or tf.SequenceExample records, as dense, sparse and ragged tensors."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import I64, STRING, DType
from tensorkiln.hlo import Dim, Value
from tensorkiln.hlo.routines.examples import (
    LIST_TAGS,
    MAX_COUNT,
    CountValues,
    Fault,
    Feature,
    FindFeatures,
    FindSteps,
    ReadRows,
    ReadValues,
)
from tensorkiln.hlo.sizes import product
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.preconditions import require

DeclaredShape = tuple[int, ...] | None
_LIKELY_LENGTH = 4  # of a list whose length varies


class _Column(NamedTuple):
    """Where the lists of one feature lie: one for each record, or for each step."""

    records: Value
    places: Value
    number: Value
    dtype: DType
    context: LoweringContext

    @property
    def rows(self) -> Dim:
        return self.places.shape[0]

    @property
    def source(self) -> tuple[Value, Value, Value]:
        return self.records, self.places, self.number

    def counts(self) -> list[Value]:
        """Gives the splits, the number of all values, and the length of the longest list."""
        return CountValues((self.places, self.number)).unpack()

    def longest(self, count: Value) -> Dim:
        return self.context.late_size(count, _LIKELY_LENGTH)

    def _total(self, count: Value) -> Dim:
        return self.context.late_size(count, _LIKELY_LENGTH * self.rows)

    def padded(self, width: Dim, default: Value) -> Value:
        return ReadRows((*self.source, default), width)

    def values(self, splits: Value, total: Value) -> list[Value]:
        """Gives the values and their positions."""
        return ReadValues((*self.source, splits), self.dtype, self._total(total)).unpack()

    def steps(self, splits: Value, total: Value) -> tuple[_Column, Value]:
        """Gives a feature list's steps and their positions."""
        places, positions = FindSteps((*self.source, splits), self.dtype, self._total(total)).unpack()
        return self._replace(places=places, number=hlo.constant(0, I64)), positions


class Request(ABC):
    """One feature that an op asks for."""

    is_required = False

    def __init__(self, feature: Feature, shape: DeclaredShape = None) -> None:
        self.feature, self.shape = feature, shape
        valid = feature.dtype in LIST_TAGS
        require(valid, f"a feature is {dtypes.name(feature.dtype)}, but must be float32, int64 or string")

    @abstractmethod
    def read(self, column: _Column, is_batch: bool) -> Sequence[Value]:
        """Gives the op's results. Those of a lone record have no axis for the batch."""

    def complaint(self, fault: Fault) -> str:
        match fault:
            case Fault.MALFORMED_FEATURE:
                return "is malformed"
            case Fault.WRONG_KIND:
                return f"holds values of another type than {dtypes.name(self.feature.dtype)}"
            case Fault.MISSING:
                return "is required but could not be found"
        return f"must have shape {list(self.shape or ())}"


class Group(NamedTuple):
    """Requests of one kind."""

    requests: Sequence[Request]
    keys: Value
    are_required: Value


def _known(shape: DeclaredShape) -> tuple[int, ...]:
    is_known = shape is not None and min(shape, default=0) >= 0
    require(is_known, f"a dense feature has the shape {shape}, of which too little is known")
    require(math.prod(shape or ()) <= MAX_COUNT, f"a dense feature has the shape {shape}, which no record can fill")
    return shape or ()


def _sparse(indices: Value, values: Value, shape: Sequence[Dim], is_batch: bool) -> Sequence[Value]:
    first = 0 if is_batch else 1
    return hlo.slice_axis(indices, 1, first, len(shape)), values, hlo.constant(list(shape[first:]), I64)


class Dense(Request):
    def __init__(self, shape: DeclaredShape, default: Value, is_context: bool) -> None:
        self._varies = bool(shape) and shape is not None and shape[0] == -1
        self._item = _known(shape and shape[self._varies :])
        unit, self.is_required = math.prod(self._item), not self._varies and default.size == 0
        if self._varies:
            require(default.size == 1, "the default of a feature whose length varies must be one value")
            self._default = hlo.reshape(default, [])
        elif self.is_required:
            self._default = hlo.zeros([], default.dtype)
        else:
            require(default.shape == shape, f"a default has shape {list(default.shape)}, not {list(self._item)}")
            self._default = hlo.reshape(default, [unit])
        super().__init__(Feature(default.dtype, False, unit, not self._varies, not is_context), shape)

    def read(self, column: _Column, is_batch: bool) -> Sequence[Value]:
        shape: list[Dim] = [*self._item]
        if self._varies:
            shape.insert(0, column.longest(column.counts()[2] / max(self.feature.unit, 1)))
        rows = column.padded(product(shape), self._default)
        return [hlo.reshape(rows, [column.rows] * is_batch + shape)]


class Sparse(Request):
    def __init__(self, dtype: DType) -> None:
        super().__init__(Feature(dtype))

    def read(self, column: _Column, is_batch: bool) -> Sequence[Value]:
        splits, total, longest = column.counts()
        values, positions = column.values(splits, total)
        return _sparse(positions, values, [column.rows, column.longest(longest)], is_batch)


class Ragged(Request):
    def __init__(self, dtype: DType, split_dtype: DType) -> None:
        super().__init__(Feature(dtype))
        self._split_dtype = split_dtype

    def read(self, column: _Column, is_batch: bool) -> Sequence[Value]:
        splits, total, _ = column.counts()
        return column.values(splits, total)[0], hlo.convert(splits, self._split_dtype)


class DenseList(Request):
    def __init__(self, dtype: DType, shape: DeclaredShape) -> None:
        self._item = _known(shape)
        super().__init__(Feature(dtype, True, math.prod(self._item), True), shape)

    def read(self, column: _Column, is_batch: bool) -> Sequence[Value]:
        splits, total, longest = column.counts()
        steps, zero = column.steps(splits, total)[0], hlo.zeros([], column.dtype)
        shape, batch = [column.rows, column.longest(longest)], [column.rows] * is_batch
        starts, stops = (hlo.slice_axis(splits, 0, first, first + column.rows) for first in (0, 1))
        picked = hlo.broadcast(starts, shape, [0]) + hlo.iota(I64, shape, 1)
        items = hlo.gather(steps.padded(self.feature.unit, zero), [picked])
        is_step = hlo.broadcast(picked < hlo.broadcast(stops, shape, [0]), items.shape, [0, 1])
        dense = hlo.reshape(hlo.select(is_step, items, zero), [*batch, shape[1], *self._item])
        return dense, hlo.reshape(stops - starts, batch)


class SparseList(Request):
    def __init__(self, dtype: DType) -> None:
        super().__init__(Feature(dtype, True))

    def read(self, column: _Column, is_batch: bool) -> Sequence[Value]:
        splits, total, most_steps = column.counts()
        steps, step_positions = column.steps(splits, total)
        splits, total, longest = steps.counts()
        values, positions = steps.values(splits, total)
        of_steps = hlo.gather(step_positions, [hlo.index_axis(positions, 1, 0)])
        indices = hlo.concatenate([of_steps, hlo.slice_axis(positions, 1, 1, 2)], 1)
        return _sparse(indices, values, [column.rows, column.longest(most_steps), steps.longest(longest)], is_batch)


class RaggedList(Request):
    def __init__(self, dtype: DType, split_dtype: DType) -> None:
        super().__init__(Feature(dtype, True))
        self._split_dtype = split_dtype

    def read(self, column: _Column, is_batch: bool) -> Sequence[Value]:
        outer, total, _ = column.counts()
        steps = column.steps(outer, total)[0]
        inner, total, _ = steps.counts()
        return steps.values(inner, total)[0], *(hlo.convert(x, self._split_dtype) for x in (outer, inner))


def _check(requests: Sequence[Request], keys: Value, kind: str, findings: Sequence[Value]) -> None:
    fault, record, column, count = findings
    hlo.check(hlo.not_equal(fault, int(Fault.MALFORMED_RECORD)), "could not parse record ", record, f" as {kind}")
    faults = [x for x in Fault if x > Fault.MALFORMED_RECORD]
    complaints = hlo.constant(np.array([x.complaint(fault).encode() for x in requests for fault in faults], STRING))
    complaint = hlo.gather(complaints, [column * len(faults) + fault - int(faults[0])])
    message = "in record ", record, ", the feature '", hlo.gather(keys, [column]), "' ", complaint
    hlo.check(hlo.not_equal(fault, int(Fault.WRONG_COUNT)), *message, ", but the number of its values is ", count)
    hlo.check(hlo.equal(fault, int(Fault.NONE)), *message)


def read_features(
    serialized: Value, groups: Sequence[Group], context: LoweringContext, *, is_sequence: bool
) -> list[list[Sequence[Value]]]:
    """Gives the results of each request of each group, for a record or a vector of them."""
    require(serialized.rank <= 1, f"serialized has shape {list(serialized.shape)}, but must be a scalar or a vector")
    requests, records = [x for group in groups for x in group.requests], hlo.reshape(serialized, [serialized.size])
    keys, are_required = (
        hlo.concatenate([x.keys for x in groups], 0),
        hlo.concatenate([x.are_required for x in groups], 0),
    )
    found = FindFeatures((records, keys, are_required), tuple(x.feature for x in requests), is_sequence)
    places, *findings = found.unpack()
    _check(requests, keys, "a SequenceExample" if is_sequence else "an Example", findings)
    results = {
        x: x.read(_Column(records, places, hlo.constant(number, I64), x.feature.dtype, context), serialized.rank == 1)
        for number, x in enumerate(requests)
    }
    return [[results[x] for x in group.requests] for group in groups]
