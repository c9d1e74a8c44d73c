"""Reads lines of CSV. A table of the columns drives the code, whose size does not depend on their number."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import IntEnum, auto
from functools import partial

import numpy as np

from tensorkiln.backends.cpu.kernels import numerals, services, text
from tensorkiln.backends.cpu.kernels.kernel import Kernel, Phase
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.backends.cpu.kernels.routines.faults import FaultLog
from tensorkiln.backends.cpu.kernels.scanning import each_string
from tensorkiln.backends.cpu.kernels.text import Text
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound
from tensorkiln.dtypes import I64, U32, U64
from tensorkiln.hlo.routines.csv import Fault, ParseCsv
from tensorkiln.hlo.routines.numerals import MAX_SHOWN_BYTES
from tensorkiln.hlo.sizes import hint
from tensorkiln.support.target import Target

_CYCLES_PER_FIELD = 90
_QUOTE = ord('"')


class _Rule(IntEnum):
    """The columns of the table, which ends with a row for a field that never comes."""

    FIELD = 0
    IS_REQUIRED = auto()
    KIND = auto()  # NumPy's letter
    IS_WIDE = auto()


def _rule(it: ParseCsv, column: k.Number) -> k.Pointer:
    rows = [
        (*x, ord(default.dtype.kind), default.dtype.itemsize == 8) for x, default in zip(it.columns, it.operands[1:])
    ]
    return k.static_bytes(np.array([*rows, (-1, 0, 0, 0)], I64).tobytes()).cast(I64) + column * len(_Rule)


def _is_break(byte: k.Number) -> k.Number:
    return byte.eq(ord("\n")) | byte.eq(ord("\r"))


def _end_of_plain(it: ParseCsv, line: Text, start: k.Number, fail: Callable[[], object]) -> k.Number:
    at = k.Variable(start)
    with k.forever():
        k.leave_if(at.value >= line.length)
        byte = line.data[at.value]
        k.leave_if(byte.eq(it.delimiter[0]))
        with k.when(_is_break(byte) | byte.eq(_QUOTE) & it.has_quotes, likely=False):
            fail()
        at.value = at.value + 1
    return at.value


def _closing_quote(it: ParseCsv, line: Text, start: k.Number, fail: Callable[[], object]) -> tuple[k.Number, k.Number]:
    """Also counts the doubled quotes before it."""
    at, doubled = k.Variable(start), k.Variable(0)
    with k.forever():
        with k.when(at.value >= line.length, likely=False):
            fail()
        with k.when(line.data[at.value].eq(_QUOTE), likely=False):
            k.leave_if((at.value + 1).eq(line.length))
            following = line.data[at.value + 1]
            k.leave_if(following.eq(it.delimiter[0]))
            with k.when(following.ne(_QUOTE), likely=False):
                fail()
            at.value, doubled.value = at.value + 1, doubled.value + 1
        at.value = at.value + 1
    return at.value, doubled.value


def _string(field: Text, doubled: k.Number, heap: text.Heap) -> k.Number:
    length = field.length - doubled
    out = heap.reserve(length)
    with k.when(doubled.eq(0), likely=True):
        k.copy_bytes(out, field.data, length)
    with k.otherwise():
        at = k.Variable(0)
        for i in k.loop(length):
            out[i] = byte = field.data[at.value]
            at.value = at.value + 1 + k.convert(byte.eq(_QUOTE), I64)
    return heap.finish(length)


def _is_absent(it: ParseCsv, field: Text) -> k.Number:
    found = k.Variable(field.length.eq(0))
    if it.absent:
        absent = text.literal(it.absent.replace(b'"', b'""') if it.has_quotes else it.absent)
        with k.when(field.length.eq(absent.length)):
            found.value = text.compare(field, absent).eq(0)
    return found.value


def _value_bits(
    it: ParseCsv, column: k.Number, field: Text, doubled: k.Number, heap: text.Heap, fail: Callable[[Fault], object]
) -> k.Number:
    rule, bits = _rule(it, column), k.Variable(k.constant(0, U64))
    is_wide, kinds = rule[_Rule.IS_WIDE].ne(0), {x.dtype.kind for x in it.operands[1:]}
    with k.when(_is_absent(it, field), likely=False):
        with k.when(rule[_Rule.IS_REQUIRED].ne(0), likely=False):
            fail(Fault.MISSING)
        default = services.buffer(1 + column)
        with k.when(is_wide):
            bits.value = default.cast(U64)[0]
        with k.otherwise():
            bits.value = k.convert(default.cast(U32)[0], U64)
    with k.otherwise():
        for kind in sorted(kinds):
            with k.when(rule[_Rule.KIND].eq(ord(kind))):
                if kind == "f":
                    bits.value = numerals.float_bits(field, is_wide, partial(fail, Fault.NOT_A_NUMBER))
                elif kind == "i":
                    highest = k.select(is_wide, k.constant(2**63 - 1, U64), 2**31 - 1)
                    bits.value = numerals.integer_bits(field, highest, True, partial(fail, Fault.NOT_A_NUMBER))
                else:
                    bits.value = _string(field, doubled, heap)
    return bits.value


def _store(it: ParseCsv, column: k.Number, row: k.Number, bits: k.Number) -> None:
    out = services.buffer(len(it.operands) + column)
    with k.when(_rule(it, column)[_Rule.IS_WIDE].ne(0)):
        out.cast(U64)[row] = bits
    with k.otherwise():
        out.cast(U32)[row] = k.convert(bits, U32)


def _read_line(it: ParseCsv, row: k.Number, line: Text, heap: text.Heap) -> list[k.Number]:
    """Gives the line's fault, with the field's position, and the start and stop of its text."""
    fault, count, column, at, start, stop = (k.Variable(0) for _ in range(6))
    with k.escapable() as give_up:

        def fail(kind: Fault) -> None:
            fault.value = kind
            if kind in (Fault.STRAY_BYTE, Fault.WRONG_COUNT):
                stop.value = start.value
            give_up()

        owes_field = k.Variable(line.length > 0)  # the empty one that follows a final delimiter
        with k.when(owes_field.value):
            owes_field.value = line.data[line.length - 1].eq(it.delimiter[0])
        with k.forever():
            with k.forever():
                k.leave_if(at.value >= line.length)
                k.leave_if(~_is_break(line.data[at.value]))
                at.value = at.value + 1
            doubled = k.Variable(0)
            with k.when(at.value >= line.length, likely=False):
                k.leave_if(~owes_field.value)
                start.value, stop.value, owes_field.value = 0, 0, False
            with k.otherwise():
                with k.when(line.data[at.value].eq(_QUOTE) & it.has_quotes):
                    start.value = at.value + 1
                    stop.value, doubled.value = _closing_quote(it, line, start.value, partial(fail, Fault.STRAY_BYTE))
                    at.value = stop.value + 2
                with k.otherwise():
                    start.value, stop.value = (
                        at.value,
                        _end_of_plain(it, line, at.value, partial(fail, Fault.STRAY_BYTE)),
                    )
                    at.value = stop.value + 1
            with k.when(count.value.eq(_rule(it, column.value)[_Rule.FIELD])):
                field = line.part(start.value, stop.value)
                _store(it, column.value, row, _value_bits(it, column.value, field, doubled.value, heap, fail))
                column.value = column.value + 1
            count.value = count.value + 1
            if it.ignores_rest:
                k.leave_if(count.value.eq(it.field_count))
        with k.when(count.value.ne(it.field_count), likely=False):
            fail(Fault.WRONG_COUNT)
    with k.when(fault.value.ne(0), likely=False):
        for number in k.loop(len(it.columns)):
            _store(it, number, row, k.constant(0, U64))
    return [fault.value, count.value, start.value, stop.value]


@kernel(ParseCsv)
def parse_csv(it: ParseCsv, target: Target) -> Kernel:
    rows = it.operands[0].size
    log = FaultLog(rows, 4)

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        heap = text.Heap()
        for row, line in each_string(buffers[0], begin, end):
            log.note(buffers, row, *_read_line(it, row, line, heap))

    def report(buffers: Sequence[k.Pointer], row: k.Number, words: Sequence[k.Number]) -> None:
        fault, field, start, stop = words
        for result, value in zip(buffers[-5:], (fault, row, field, k.constant(0, U64))):
            result[0] = value
        with k.when(fault.ne(0)):
            shown = text.read(buffers[0], row).part(start, k.minimum(stop, start + MAX_SHOWN_BYTES))
            buffers[-2][0] = text.Heap().join(shown)

    cycles = _CYCLES_PER_FIELD * it.field_count * hint(rows)
    return Kernel([Phase(rows, cycles, emit, rows), log.phase(report)], log.scratch_bytes)
