"""The routines that read tf.Example and tf.SequenceExample records from their wire bytes.

`FindFeatures` goes through the records once, checks them, and gives a table of places with a column for each feature.
The others then each work on one column, whose number is an operand, so that features of one kind share their code.

An Example is read as TensorFlow's own parser reads it, which is not quite as protobuf does. Unknown fields may stand
only at the top and after a list, only the first packed run of a list counts, and a message that claims to be longer
than its parent ends with that. A SequenceExample is malformed with a second run, such a length, a value before its key,
or anything after a step's list.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import BOOL, F32, I32, I64, STRING, U64, Array, DType
from tensorkiln.hlo.routines import Routine
from tensorkiln.hlo.sizes import Dim
from tensorkiln.hlo.types import TensorType, TupleType, Type

MAX_COUNT = 2**31 - 1  # of a record's bytes, and so of its values
MAX_VARINT_BYTES = 10

FIRST_FIELD, SECOND_FIELD = 0x0A, 0x12  # the tags of such fields that have a length
LIST_TAGS = {STRING: 0x0A, F32: 0x12, I64: 0x1A}
LONE_VALUE_TAGS = {STRING: 0x0A, F32: 0x0D, I64: 0x08}


class WireType(IntEnum):
    VARINT = 0
    FIXED64 = 1
    DELIMITED = 2
    FIXED32 = 5


class Feature(NamedTuple):
    """What the records should hold under one key."""

    dtype: DType
    is_list: bool = False  # a feature list, to each step of which `unit` applies
    unit: int = 1  # The number of values is a multiple of this,
    is_one_unit: bool = False  # or just this.
    needs_kind: bool = False  # An entry that has no kind of list counts for nothing.


class Place(IntEnum):
    """The last axis of a table of places."""

    RECORD = 0
    START = auto()  # of the list's body in that record
    STOP = auto()
    COUNT = auto()  # of values, or of a feature list's steps


class Fault(IntEnum):
    NONE = 0
    MALFORMED_RECORD = auto()
    MALFORMED_FEATURE = auto()
    WRONG_KIND = auto()
    MISSING = auto()
    WRONG_COUNT = auto()


class _FaultError(Exception):
    """Holds a fault, and perhaps a count."""


class _Wire:
    """A cursor over a part of a record."""

    def __init__(self, record: bytes, at: int, stop: int, is_strict: bool, fault: Fault) -> None:
        self.record, self.at, self.stop, self.is_strict, self.fault = record, at, stop, is_strict, fault

    def __bool__(self) -> bool:
        return self.at < self.stop

    def need(self, holds: object) -> None:
        if not holds:
            raise _FaultError(self.fault, 0)

    def peek(self) -> int | None:
        return self.record[self.at] if self else None

    def accept(self, tag: int) -> bool:
        found = self.peek() == tag
        self.at += found
        return found

    def take(self, count: int) -> bytes:
        self.need(count <= self.stop - self.at)
        self.at += count
        return self.record[self.at - count : self.at]

    def varint(self, bits: int = 32) -> int:
        value = 0
        for position in range(MAX_VARINT_BYTES):
            (byte,) = self.take(1)
            value |= (byte & 0x7F) << 7 * position
            if byte < 0x80:
                break
        self.need(byte < 0x80)
        return value % (1 << bits)

    def part(self, length: int, must_fit: bool = False) -> _Wire:
        self.need(length <= self.stop - self.at or not (must_fit or self.is_strict))
        start, self.at = self.at, min(self.at + length, self.stop)
        return _Wire(self.record, start, self.at, self.is_strict, self.fault)

    def message(self) -> _Wire:
        return self.part(self.varint())

    def skip_field(self) -> None:
        wire_type = self.varint() & 7
        if wire_type == WireType.VARINT:
            self.varint()
        elif wire_type == WireType.DELIMITED:
            length = self.varint()
            self.part(length if length <= MAX_COUNT or self.is_strict else 0)
        else:
            self.need(wire_type in (WireType.FIXED32, WireType.FIXED64))
            self.take(4 if wire_type == WireType.FIXED32 else 8)


def _values(body: _Wire, dtype: DType) -> Array:
    items: list[bytes | int] = []
    if dtype != STRING and body.accept(FIRST_FIELD):
        length = body.varint()
        run = body.part(length)
        body.need(not body.is_strict or body.peek() not in (FIRST_FIELD, LONE_VALUE_TAGS[dtype]))
        if dtype == F32:
            body.need(not body.is_strict or length % 4 == 0)
            return np.frombuffer(run.take(length & -4), F32)
        while run:
            items.append(run.varint(64))
    else:
        while body:
            body.need(body.accept(LONE_VALUE_TAGS[dtype]))
            if dtype == I64:
                items.append(body.varint(64))
            else:
                items.append(body.take(4 if dtype == F32 else body.varint()))
    spelt: dict[DType, DType] = {STRING: STRING, I64: U64, F32: np.dtype("V4")}
    return np.array(items, spelt[dtype]).view(dtype)


def _list_place(wire: _Wire, dtype: DType, is_step: bool = False) -> tuple[int, int, int]:
    """Gives the start, the stop and the count of the list in a Feature message."""
    if not wire:
        return 0, 0, 0
    if not wire.accept(LIST_TAGS[dtype]):
        raise _FaultError(Fault.WRONG_KIND if wire.peek() in LIST_TAGS.values() else wire.fault, 0)
    body = wire.message()
    place = body.at, body.stop, len(_values(body, dtype))
    wire.need(not (is_step and (wire or body)))
    return place


def _steps(wire: _Wire) -> Iterator[_Wire]:
    while wire:
        wire.need(wire.accept(FIRST_FIELD))
        yield wire.message()


def _entries(wire: _Wire) -> Iterator[tuple[bytes, _Wire]]:
    for entry in _steps(wire):
        key, value = b"", entry.part(0)
        for usual in FIRST_FIELD, SECOND_FIELD:
            entry.need(not wire.is_strict or entry.peek() == usual)
            tag = entry.varint()
            entry.need(tag in (FIRST_FIELD, SECOND_FIELD))
            if tag == FIRST_FIELD:
                key = entry.take(entry.varint())
            else:
                value = entry.part(entry.varint(), must_fit=True)
        entry.need(not entry)
        yield key, value


class FindFeatures(Routine):
    """(records[n], keys, which are required): s32 places[n, features, 4], and the first fault.

    That comes as its kind, its record, its feature and a count.
    Of entries with one key the last counts. A missing feature, and each feature of a faulty record, has no values.
    """

    features: tuple[Feature, ...]
    is_sequence: bool = False

    def infer(self) -> Type:
        records, count = self.operands[0], len(self.features)
        self.need_operands((STRING, (records.size,)), (STRING, (count,)), (BOOL, (count,)))
        places = TensorType(I32, (records.size, count, len(Place)))
        return TupleType((places, *[TensorType(I64, ())] * 4))

    def evaluate(self, *operands: Array) -> Sequence[Array]:
        places, faults = np.zeros((operands[0].size, len(self.features), len(Place)), I32), []
        keys = [(x.is_list, key) for x, key in zip(self.features, operands[1])]
        for row, record in enumerate(operands[0].flat):
            column = 0
            try:
                found = self._find(record, set(keys))
                for column, feature in enumerate(self.features):
                    entries = [x for x in found.get(keys[column], ()) if x or not feature.needs_kind]
                    if not entries and operands[2][column]:
                        raise _FaultError(Fault.MISSING, 0)
                    places[row, column] = row, *(self._place(record, entries[-1], feature) if entries else (0, 0, 0))
            except _FaultError as error:
                places[row] = 0
                faults.append((error.args[0], row, column, error.args[1]))
        return [places, *(np.array(x, I64) for x in (faults or [(0, 0, 0, 0)])[0])]

    def _find(self, record: bytes, keys: set[tuple[bool, bytes]]) -> dict[tuple[bool, bytes], list[range]]:
        wire = _Wire(record, 0, len(record), self.is_sequence, Fault.MALFORMED_RECORD)
        wire.need(len(record) <= MAX_COUNT)
        found: dict[tuple[bool, bytes], list[range]] = {}
        while wire:
            is_list = self.is_sequence and wire.accept(SECOND_FIELD)
            if not is_list and not wire.accept(FIRST_FIELD):
                wire.skip_field()
                continue
            for key, value in _entries(wire.message()):
                if (is_list, key) in keys:
                    wire.need(self.is_sequence or value.peek() in (None, *LIST_TAGS.values()))
                    found.setdefault((is_list, key), []).append(range(value.at, value.stop))
        return found

    def _place(self, record: bytes, last: range, feature: Feature) -> tuple[int, int, int]:
        unit = feature.unit
        wire, steps = _Wire(record, last.start, last.stop, self.is_sequence, Fault.MALFORMED_FEATURE), 0
        for step in _steps(wire) if feature.is_list else [wire]:
            start, stop, count = _list_place(step, feature.dtype, feature.is_list)
            if count != unit and (feature.is_one_unit or not unit or count % unit):
                raise _FaultError(Fault.WRONG_COUNT, count)
            steps += 1
        if feature.is_list:
            return (last.start, last.stop, steps) if steps else (0, 0, 0)
        return start, stop, count


class CountValues(Routine):
    """(places, column): the splits of the column's counts, their sum, and as an s32 the largest."""

    def infer(self) -> Type:
        return TupleType((TensorType(I64, (self.operands[0].shape[0] + 1,)), TensorType(I64), TensorType(I32)))

    def evaluate(self, *operands: Array) -> Sequence[Array]:
        places, column = operands
        counts = places[:, column, Place.COUNT]
        splits = np.cumsum([0, *counts], dtype=I64)
        return splits, np.array(splits[-1]), np.array(counts.max(initial=0), I32)


def _bodies(records: Array, places: Array, column: Array) -> Iterator[_Wire]:
    for record, start, stop, _ in places[:, column].tolist():
        yield _Wire(records[record], start, stop, False, Fault.MALFORMED_FEATURE)


def _positions(splits: Array, length: int) -> Array:
    rows = np.repeat(np.arange(len(splits) - 1), np.diff(splits))
    return _resized(np.stack([rows, np.arange(len(rows)) - splits[rows]], 1), length)


def _resized(items: Array, length: int) -> Array:
    return np.concatenate([items, dtypes.zeros((max(length - len(items), 0), *items.shape[1:]), items.dtype)])[:length]


class ReadRows(Routine):
    """(records, places, column, default): a row of values for each place, with the default's where they end.

    The default is a row or a scalar. Here and below, the places are those that were found in these records.
    """

    width: Dim

    def infer(self) -> Type:
        _, places, _, default = self.operands
        return TensorType(default.dtype, (places.shape[0], self.width))

    def evaluate(self, *operands: Array) -> Array:
        records, places, column, default = operands
        rows = np.empty((len(places), int(self.width)), self.dtype)
        rows[...] = default
        for row, body in zip(rows, _bodies(records, places, column)):
            values = _values(body, self.dtype)[: len(row)]
            row[: len(values)] = values
        return rows


class ReadValues(Routine):
    """(records, places, column, splits): the values of all places, and for each its row and its position in that."""

    value_dtype: DType
    length: Dim

    def infer(self) -> Type:
        return TupleType((TensorType(self.value_dtype, (self.length,)), TensorType(I64, (self.length, 2))))

    def evaluate(self, *operands: Array) -> Sequence[Array]:
        *source, splits = operands
        rows = [np.empty(0, self.value_dtype), *(_values(body, self.value_dtype) for body in _bodies(*source))]
        return _resized(np.concatenate(rows), int(self.length)), _positions(splits, int(self.length))


class FindSteps(Routine):
    """(records, places, column, splits): one column of places for a feature list's steps, and their positions."""

    value_dtype: DType
    length: Dim

    def infer(self) -> Type:
        return TupleType((TensorType(I32, (self.length, 1, len(Place))), TensorType(I64, (self.length, 2))))

    def evaluate(self, *operands: Array) -> Sequence[Array]:
        records, places, column, splits = operands
        lists = zip(places[:, column, Place.RECORD], _bodies(records, places, column))
        steps = [(record, *_list_place(step, self.value_dtype)) for record, body in lists for step in _steps(body)]
        table = np.array(steps, I32).reshape(-1, 1, len(Place))
        return _resized(table, int(self.length)), _positions(splits, int(self.length))
