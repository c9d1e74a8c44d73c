"""Reads Examples. Tables drive the code, whose size does not depend on the features."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum, auto

import numpy as np

from tensorkiln.backends.cpu.kernels import text
from tensorkiln.backends.cpu.kernels.kernel import Kernel, Phase
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.backends.cpu.kernels.routines.faults import FaultLog
from tensorkiln.backends.cpu.kernels.scanning import each_string
from tensorkiln.backends.cpu.kernels.wire import Wire
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound
from tensorkiln.dtypes import F32, I32, I64, STRING, U32, U64, DType
from tensorkiln.hlo.routines import Routine
from tensorkiln.hlo.routines.examples import (
    FIRST_FIELD,
    LIST_TAGS,
    LONE_VALUE_TAGS,
    MAX_COUNT,
    MAX_VARINT_BYTES,
    SECOND_FIELD,
    CountValues,
    Fault,
    FindFeatures,
    FindSteps,
    Place,
    ReadRows,
    ReadValues,
)
from tensorkiln.hlo.sizes import hint, power_of_two
from tensorkiln.support.target import Target

_CYCLES_PER_ENTRY, _CYCLES_PER_ROW = 100, 15
_CYCLES_PER_VALUE = {STRING: 25, I64: 10, F32: 1}
_MULTIPLIER = 0x9E3779B97F4A7C15

_Fail = Callable[[k.Operand, k.Operand], object]  # takes a fault and a count, and jumps away


def _word(data: k.Pointer, dtype: DType) -> k.Number:
    return k.convert(data.cast(dtype)[0], U64)


def _hash(label: k.Number, key: text.Text) -> k.Number:
    data, length = key
    state, last = k.Variable(k.convert(label, U64)), k.Variable(k.constant(0, U64))

    def mix(word: k.Number) -> None:
        state.value = (state.value ^ state.value >> 32 ^ word) * _MULTIPLIER

    with k.when(length >= 8):
        for at in k.loop(0, length - 8, 8):
            mix(_word(data + at, U64))
        last.value = _word(data + (length - 8), U64)
    with k.otherwise():
        with k.when(length >= 4):
            last.value = _word(data, U32) | _word(data + (length - 4), U32) << 32
        with k.otherwise(), k.when(length > 0):
            first, middle, final = (k.convert(data[at], U64) for at in (0, length >> 1, length - 1))
            last.value = first | middle << 8 | final << 16
    mix(last.value)
    return state.value


class _Keys:
    """A hash table of the wanted keys. No record adds to it, so none can make a search longer.

    A slot has two words: a label, which is 0 if it is free, and the first feature that has the key.
    """

    def __init__(self, keys: k.Pointer, count: int, memory: k.Pointer) -> None:
        self._keys, self._count, self._size = keys, count, self._slot_count(count)
        self.first_with_key, self._slots = memory.cast(I64), memory.cast(I64) + count

    @staticmethod
    def _slot_count(count: int) -> int:
        return power_of_two(4 * count + 2)

    @classmethod
    def bytes_for(cls, count: int) -> int:
        return 8 * (count + 2 * cls._slot_count(count))

    def build(self, is_list: Callable[[k.Number], k.Number]) -> None:
        k.zero_bytes(self._slots, 16 * self._size)
        for feature in k.loop(self._count):
            slot, label = self.find(is_list(feature), text.read(self._keys, feature))
            slot[0], slot[1] = label, k.select(slot[0].eq(0), feature, slot[1])
            self.first_with_key[feature] = slot[1]

    def find(self, is_list: k.Number, key: text.Text) -> tuple[k.Pointer, k.Number]:
        """Gives the key's slot or else a free one, and the key's label."""
        label = 2 * key.length + k.convert(is_list, I64) + 1
        at = k.Variable(k.convert(_hash(label, key) >> (65 - self._size.bit_length()), I64))
        with k.escapable() as done, k.forever():
            slot = self._slots + 2 * at.value
            k.leave_if(slot[0].eq(0))
            with k.when(slot[0].eq(label)), k.when(text.compare(key, text.read(self._keys, slot[1])).eq(0)):
                done()
            at.value = (at.value + 1) & (self._size - 1)
        return self._slots + 2 * at.value, label


def _count_packed(body: Wire, is_float: k.Number, lone_tag: k.Number) -> k.Number:
    body.take(1)
    length = body.varint32()
    run, count = body.part(length), k.Variable(0)
    if body.is_strict:
        following = body.peek()
        body.need(following.ne(FIRST_FIELD) & following.ne(lone_tag) & (~is_float | (length & 3).eq(0)))
    with k.when(is_float):
        run.take(length & -4)
        count.value = length >> 2
    with k.otherwise():
        unfinished = k.Variable(0)  # bytes of the current varint
        for at in k.loop(run.at, run.stop):
            is_last = run.data[at] < 0x80
            count.value, unfinished.value = (
                count.value + k.convert(is_last, I64),
                k.select(is_last, 0, unfinished.value + 1),
            )
            run.need(unfinished.value < MAX_VARINT_BYTES)
        run.need(unfinished.value.eq(0))
    return count.value


def _is_list_tag(byte: k.Number) -> k.Number:
    return byte.eq(LIST_TAGS[STRING]) | byte.eq(LIST_TAGS[F32]) | byte.eq(LIST_TAGS[I64])


def _list_place(wire: Wire, list_tag: k.Number, fail: _Fail, is_step: bool = False) -> list[k.Number]:
    """Checks the list in a Feature message, and gives its start, its stop and its count."""
    start, stop, count = k.Variable(0), k.Variable(0), k.Variable(0)
    with k.when(wire.left > 0, likely=True):
        tag = wire.byte()
        with k.when(tag.ne(list_tag), likely=False):
            fail(k.select(_is_list_tag(tag), Fault.WRONG_KIND, Fault.MALFORMED_FEATURE), 0)
        body, is_float, is_string = wire.message(), list_tag.eq(LIST_TAGS[F32]), list_tag.eq(LIST_TAGS[STRING])
        start.value, stop.value = body.at, body.stop
        lone_tag = k.select(is_float, LONE_VALUE_TAGS[F32], k.select(is_string, FIRST_FIELD, LONE_VALUE_TAGS[I64]))
        with k.when(~is_string & body.peek().eq(FIRST_FIELD)):
            count.value = _count_packed(body, is_float, lone_tag)
        with k.otherwise(), body.until_end():
            body.need(body.byte().eq(lone_tag))
            with k.when(is_float):
                body.take(4)
            with k.otherwise():
                body.take(k.select(is_string, body.varint32(), 0))
            count.value = count.value + 1
        if is_step:
            wire.need((wire.left + body.left).eq(0))
    return [start.value, stop.value, count.value]


@contextmanager
def _each_message(wire: Wire) -> Iterator[Wire]:
    with wire.until_end():
        wire.need(wire.byte().eq(FIRST_FIELD))
        yield wire.message()


class _Entry(IntEnum):
    """What a record has had under one key so far. All are 0 at first."""

    START = 0  # of the last value that was not empty
    STOP = auto()
    LAST = auto()  # 1 if the last value was empty, and 2 if not


class _Rule(IntEnum):
    """The columns of the table of features."""

    LIST_TAG = 0
    IS_LIST = auto()
    UNIT = auto()
    IS_ONE_UNIT = auto()
    NEEDS_KIND = auto()


def _rule(it: FindFeatures, feature: k.Number) -> k.Pointer:
    table = np.array([(LIST_TAGS[x.dtype], *x[1:]) for x in it.features], I64)
    return k.static_bytes(table.tobytes()).cast(I64) + feature * len(_Rule)


def _note_entry(entry: Wire, is_list: k.Number, is_sequence: bool, keys: _Keys, entries: k.Pointer) -> None:
    key, value = ([k.Variable(0), k.Variable(0)] for _ in range(2))
    for turn in k.loop(2):
        if is_sequence:
            entry.need(entry.peek().eq(k.select(turn.eq(0), FIRST_FIELD, SECOND_FIELD)))
        tag = entry.varint32()
        entry.need(tag.eq(FIRST_FIELD) | tag.eq(SECOND_FIELD))
        field = entry.part(entry.varint32(), must_fit=True)
        for bounds, its_tag in (key, FIRST_FIELD), (value, SECOND_FIELD):
            with k.when(tag.eq(its_tag)):
                bounds[0].value, bounds[1].value = field.at, field.stop
    entry.need(entry.left.eq(0))
    slot, _ = keys.find(is_list, text.Text(entry.data + key[0].value, key[1].value - key[0].value))
    with k.when(slot[0].ne(0)):
        noted, (start, stop) = entries + len(_Entry) * slot[1], (x.value for x in value)
        noted[_Entry.LAST] = 1
        with k.when(start < stop, likely=True):
            if not is_sequence:
                entry.need(_is_list_tag(entry.data[start]))
            noted[_Entry.START], noted[_Entry.STOP], noted[_Entry.LAST] = start, stop, 2


def _note_entries(wire: Wire, is_sequence: bool, keys: _Keys, entries: k.Pointer) -> None:
    with wire.until_end():
        tag = wire.peek()
        is_list = tag.eq(SECOND_FIELD) & is_sequence
        with k.when(tag.eq(FIRST_FIELD) | is_list, likely=True):
            wire.take(1)
            with _each_message(wire.message()) as entry:
                _note_entry(entry, is_list, is_sequence, keys, entries)
        with k.otherwise():
            wire.skip_field()


def _feature_place(wire: Wire, rule: k.Pointer, has_lists: bool, fail: _Fail) -> list[k.Number]:
    def checked_place(feature: Wire, is_step: bool = False) -> list[k.Number]:
        place, unit = _list_place(feature, rule[_Rule.LIST_TAG], fail, is_step), rule[_Rule.UNIT]
        count = place[-1]
        is_one_unit = rule[_Rule.IS_ONE_UNIT].ne(0)
        with k.when(count.ne(unit) & (is_one_unit | unit.ne(1)), likely=False):
            remainder = count % k.maximum(unit, 1)
            with k.when(is_one_unit | unit.eq(0) | remainder.ne(0)):
                fail(Fault.WRONG_COUNT, count)
        return place

    if not has_lists:
        return checked_place(wire)
    start, stop, count = k.Variable(wire.at), k.Variable(wire.stop), k.Variable(0)
    with k.when(rule[_Rule.IS_LIST].ne(0)), _each_message(wire) as step:
        checked_place(step, is_step=True)
        count.value = count.value + 1
    with k.otherwise():
        start.value, stop.value, count.value = checked_place(wire)
    return [start.value, stop.value, count.value]


def _store_place(place: k.Pointer, *fields: k.Operand) -> None:
    for position, field in enumerate(fields):
        place[position] = k.convert(k.as_number(field), I32)


def _find_in_row(
    it: FindFeatures, buffers: Sequence[k.Pointer], row: k.Number, string: text.Text, keys: _Keys, entries: k.Pointer
) -> list[k.Number]:
    """Writes a row of places, and gives its fault, with the feature and a count."""
    (data, length), columns = string, len(it.features)
    places, fault, column, count = buffers[3] + row * columns * len(Place), *(k.Variable(0) for _ in range(3))
    with k.escapable() as give_up:

        def fail(kind: k.Operand, number: k.Operand) -> None:
            fault.value, count.value = kind, number
            give_up()

        k.zero_bytes(entries, 8 * len(_Entry) * columns)
        record = Wire(data, 0, length, it.is_sequence, lambda: fail(Fault.MALFORMED_RECORD, 0))
        record.need(length <= MAX_COUNT)
        _note_entries(record, it.is_sequence, keys, entries)
        for number in k.loop(columns):
            column.value, rule, place = number, _rule(it, number), places + number * len(Place)
            entry, needs_kind = entries + len(_Entry) * keys.first_with_key[number], rule[_Rule.NEEDS_KIND].ne(0)
            with k.when(entry[k.select(needs_kind, _Entry.STOP, _Entry.LAST)].ne(0)):
                is_blank = ~needs_kind & entry[_Entry.LAST].eq(1)
                start, stop = (k.select(is_blank, 0, entry[x]) for x in (_Entry.START, _Entry.STOP))
                wire = Wire(data, start, stop, it.is_sequence, lambda: fail(Fault.MALFORMED_FEATURE, 0))
                _store_place(place, row, *_feature_place(wire, rule, any(x.is_list for x in it.features), fail))
            with k.otherwise():
                with k.when(buffers[2][number].ne(0), likely=False):
                    fail(Fault.MISSING, 0)
                _store_place(place, row, 0, 0, 0)
    with k.when(fault.value.ne(0), likely=False):
        k.zero_bytes(places, 4 * columns * len(Place))
    return [fault.value, column.value, count.value]


@kernel(FindFeatures)
def find_features(it: FindFeatures, target: Target) -> Kernel:
    rows, columns = it.operands[0].size, len(it.features)
    log = FaultLog(rows, 3)

    def keys_in(buffers: Sequence[k.Pointer]) -> _Keys:
        return _Keys(buffers[1], columns, buffers[-1] + log.scratch_bytes)

    def build(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        keys_in(buffers).build(lambda feature: _rule(it, feature)[_Rule.IS_LIST])

    def scan(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        keys, entries = keys_in(buffers), k.thread_array(I64, len(_Entry) * columns)
        for row, record in each_string(buffers[0], begin, end):
            log.note(buffers, row, *_find_in_row(it, buffers, row, record, keys, entries))

    def report(buffers: Sequence[k.Pointer], row: k.Number, words: Sequence[k.Number]) -> None:
        for result, value in zip(buffers[4:], (words[0], row, *words[1:])):
            result[0] = value

    cycles = _CYCLES_PER_ENTRY * (columns + 1)
    phases = [Phase(1, cycles / 4, build), Phase(rows, cycles * hint(rows), scan, rows), log.phase(report)]
    return Kernel(phases, log.scratch_bytes + _Keys.bytes_for(columns))


def _place_at(it: Routine, position: int, buffers: Sequence[k.Pointer], row: k.Number) -> list[k.Number]:
    """Loads a place from the table that is the operand at `position`. The next operand is the column."""
    place = buffers[position] + (row * it.operands[position].shape[1] + buffers[position + 1][0]) * len(Place)
    return [k.convert(place[field], I64) for field in Place]


@kernel(CountValues)
def count_values(it: CountValues, target: Target) -> Kernel:
    rows = it.operands[0].shape[0]

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        splits, total, largest = buffers[2], k.Variable(0), k.Variable(0)
        splits[0] = 0
        for row in k.loop(rows):
            count = _place_at(it, 0, buffers, row)[Place.COUNT]
            total.value, largest.value = total.value + count, k.maximum(largest.value, count)
            splits[row + 1] = total.value
        buffers[3][0], buffers[4][0] = total.value, k.convert(largest.value, I32)

    return Kernel([Phase(1, 2 * hint(rows), emit, rows)])


@contextmanager
def _body(it: Routine, buffers: Sequence[k.Pointer], row: k.Number) -> Iterator[Wire]:
    """Gives the bytes at a row's place. The block ends early if they are malformed."""
    record, start, stop, _ = _place_at(it, 1, buffers, row)
    data, length = text.read(buffers[0], record)
    with k.escapable() as give_up:
        yield Wire(data, start, k.minimum(stop, length), False, give_up)


def _read_list(
    body: Wire, dtype: DType, heap: text.Heap, out: k.Pointer, room: k.Number, done: k.NumberVariable
) -> None:
    """Stores up to `room` values, and counts them in `done`."""
    is_packed = body.peek().eq(FIRST_FIELD) & (dtype != STRING)
    with k.when(is_packed):
        body.take(1)
        run = body.message()
        if dtype == F32:
            done.value = k.minimum(run.left >> 2, room)
            for i in k.loop(done.value):
                out[i] = (run.data + run.at).cast(F32)[i]
        elif dtype == I64:
            with run.until_end():
                k.leave_if(done.value >= room)
                out[done.value], done.value = run.varint(), done.value + 1
    with k.otherwise(), body.until_end():
        k.leave_if(done.value >= room)
        body.take(1)
        if dtype == STRING:
            out[done.value] = heap.join(body.take(body.varint32()))
        else:
            out[done.value] = body.take(4).data.cast(F32)[0] if dtype == F32 else body.varint()
        done.value = done.value + 1


@kernel(ReadRows)
def read_rows(it: ReadRows, target: Target) -> Kernel:
    rows, width = it.shape

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        heap = text.Heap()
        for row in k.loop(begin, end):
            out, done = buffers[4] + row * width, k.Variable(0)
            with _body(it, buffers, row) as body:
                _read_list(body, it.dtype, heap, out, k.as_number(width), done)
            for i in k.loop(done.value, width):
                out[i] = buffers[3][i if it.operands[3].shape else 0]

    work = rows * (_CYCLES_PER_ROW + _CYCLES_PER_VALUE[it.dtype] * width)
    return Kernel([Phase(rows, hint(work), emit, work)])


def _ragged_kernel(
    it: ReadValues | FindSteps,
    item_bytes: int,
    cycles_per_item: int,
    read: Callable[[Wire, text.Heap, k.Number, k.Pointer, k.Number, k.NumberVariable], None],
) -> Kernel:
    """Has a task for each row, and one for what lies past the last split.

    `read` takes the row's bytes, the heap, its record, where its items go, their number, and a count of those done.
    """
    rows = it.operands[1].shape[0]

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        splits, items, positions = buffers[3:6]
        heap, stride = text.Heap(), item_bytes // items.dtype.itemsize
        for row in k.loop(begin, end):
            first = k.minimum(splits[row], it.length)
            room, done = k.Variable(it.length - first), k.Variable(0)
            with k.when(row < rows, likely=True):
                room.value = k.minimum(splits[row + 1], it.length) - first
                with _body(it, buffers, row) as body:
                    record = _place_at(it, 1, buffers, row)[Place.RECORD]
                    read(body, heap, record, items + first * stride, room.value, done)
                for i in k.loop(room.value):
                    positions.store(2 * (first + i), k.from_lanes([row, i]))
            with k.otherwise():
                k.zero_bytes(positions + 2 * first, 16 * room.value)
            with k.when(done.value < room.value, likely=False):
                k.zero_bytes(items + (first + done.value) * stride, (room.value - done.value) * item_bytes)

    work = _CYCLES_PER_ROW * rows + (cycles_per_item + 1) * it.length
    return Kernel([Phase(rows + 1, hint(work), emit, work)])


@kernel(ReadValues)
def read_values(it: ReadValues, target: Target) -> Kernel:
    def read(body: Wire, heap: text.Heap, _: k.Number, out: k.Pointer, room: k.Number, done: k.NumberVariable) -> None:
        _read_list(body, it.value_dtype, heap, out, room, done)

    return _ragged_kernel(it, it.value_dtype.itemsize, _CYCLES_PER_VALUE[it.value_dtype], read)


@kernel(FindSteps)
def find_steps(it: FindSteps, target: Target) -> Kernel:
    def read(
        body: Wire, _: text.Heap, record: k.Number, out: k.Pointer, room: k.Number, done: k.NumberVariable
    ) -> None:
        with _each_message(body) as step:
            step.need(done.value < room)
            place = _list_place(step, k.constant(LIST_TAGS[it.value_dtype]), lambda *_: step.fail())
            _store_place(out + done.value * len(Place), record, *place)
            done.value = done.value + 1

    return _ragged_kernel(it, 4 * len(Place), _CYCLES_PER_ENTRY // 2, read)
