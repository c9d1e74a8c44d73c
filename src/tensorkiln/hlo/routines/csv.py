"""The routine that cuts lines of CSV into typed columns."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import I64, STRING, Array
from tensorkiln.hlo.routines import Routine
from tensorkiln.hlo.routines.numerals import MAX_SHOWN_BYTES, from_bits, number_bits
from tensorkiln.hlo.types import TensorType, TupleType, Type


class Column(NamedTuple):
    field: int  # its position in a line
    is_required: bool


class Fault(IntEnum):
    """Each comes with a field's position, which for `WRONG_COUNT` is the number of fields."""

    NONE = 0
    STRAY_BYTE = auto()  # a quote or a line break
    WRONG_COUNT = auto()
    MISSING = auto()
    NOT_A_NUMBER = auto()


class _FaultError(Exception):
    """Holds a fault, a field's position and its text."""


class ParseCsv(Routine):
    """(lines, *defaults): a column for each scalar default, and the first fault with its line, field and text.

    A field that is empty or says `absent` gets the default. A faulty line gets zeros.
    """

    columns: tuple[Column, ...]  # in the order of their fields
    ignores_rest: bool  # what follows the last column's field
    delimiter: bytes
    has_quotes: bool
    absent: bytes

    def infer(self) -> Type:
        lines, *defaults = self.operands
        self.need_operands((STRING, lines.shape), *((x.dtype, ()) for x, _ in zip(defaults, self.columns)))
        columns = (TensorType(x.dtype, lines.shape) for x in defaults)
        return TupleType((*columns, *[TensorType(I64)] * 3, TensorType(STRING)))

    @property
    def field_count(self) -> int:
        return self.columns[-1].field + 1

    def evaluate(self, *operands: Array) -> Sequence[Array]:
        lines, *defaults = operands
        columns = [dtypes.zeros((lines.size,), x.dtype) for x in defaults]
        faults: list[tuple[int, int, int, bytes]] = []
        for row, line in enumerate(lines.flat):
            try:
                for column, value in zip(columns, self._values(line, defaults)):
                    column[row : row + 1] = value
            except _FaultError as error:
                fault, field, text = error.args
                faults.append((fault, row, field, text))
        *numbers, shown = faults[0] if faults else (0, 0, 0, b"")
        findings = *(np.array(x, I64) for x in numbers), np.array(shown[:MAX_SHOWN_BYTES], STRING)
        return [*(x.reshape(lines.shape) for x in columns), *findings]

    def _fields(self, line: bytes) -> Iterator[bytes]:
        """Yields each field's text, without the quotes around it."""
        stop, at, count = re.escape(self.delimiter), 0, 0
        quoted, plain = (
            (rb'"((?:[^"]|"(?!%s)")*+)"' % stop, rb'(?!")[^"\n\r%s]*')
            if self.has_quotes
            else (rb"(?!)()", rb"[^\n\r%s]*")
        )
        pattern = re.compile(rb"(?:%s|(%s))(?:%s|\Z)" % (quoted, plain % stop, stop))
        while at < len(line):
            if line[at] in b"\r\n":
                at += 1
                continue
            if not (match := pattern.match(line, at)):
                raise _FaultError(Fault.STRAY_BYTE, count, b"")
            yield match[2] if match[1] is None else match[1]
            at, count = match.end(), count + 1
        if line.endswith(self.delimiter):
            yield b""

    def _values(self, line: bytes, defaults: Sequence[Array]) -> list[Array]:
        values: list[Array] = []
        count = 0
        for raw in self._fields(line):
            if len(values) < len(self.columns) and self.columns[len(values)].field == count:
                values.append(self._value(raw, self.columns[len(values)], defaults[len(values)]))
            count += 1
            if self.ignores_rest and count == self.field_count:
                break
        if count != self.field_count:
            raise _FaultError(Fault.WRONG_COUNT, count, b"")
        return values

    def _value(self, raw: bytes, column: Column, default: Array) -> Array:
        text = raw.replace(b'""', b'"') if self.has_quotes else raw
        if text in (b"", self.absent):
            if column.is_required:
                raise _FaultError(Fault.MISSING, column.field, raw)
            return default
        if default.dtype == STRING:
            return np.array(text, STRING)
        if (bits := number_bits(text, default.dtype)) is None:
            raise _FaultError(Fault.NOT_A_NUMBER, column.field, raw)
        return from_bits([bits], default.dtype)
