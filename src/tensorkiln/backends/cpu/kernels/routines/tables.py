"""Looks keys up in hash tables, changes the tables and lists them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from tensorkiln.backends.cpu.kernels import services, text
from tensorkiln.backends.cpu.kernels.hash_keys import Rows
from tensorkiln.backends.cpu.kernels.hash_table import Table, count_words, read_row, write_value
from tensorkiln.backends.cpu.kernels.kernel import Kernel, Phase
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound
from tensorkiln.dtypes import F64, I8, I64, STRING, U64
from tensorkiln.hlo import Dim, TensorType, Value
from tensorkiln.hlo.routines.tables import (
    FillTable,
    FindInTable,
    InsertIntoTable,
    ListTable,
    MeasureTable,
    RemoveFromTable,
)
from tensorkiln.hlo.sizes import hint
from tensorkiln.hlo.table_layout import MAX_RECORD_WORDS, OFFSET_MASK, BucketState, Field
from tensorkiln.support.target import Target

_CYCLES_PER_KEY = 60
_KEYS_IN_FLIGHT = 16  # whose slots and records are fetched together


def _open(cell: k.Pointer) -> Table:
    return Table(cell.address(0, I64))


def _rows(data: k.Pointer, x: Value | TensorType) -> Rows:
    return Rows(data, x.dtype, x.shape[-1])


def _one_task(keys: Dim, emit: Callable[[Sequence[k.Pointer]], None]) -> Kernel:
    return Kernel([Phase(1, _CYCLES_PER_KEY * hint(keys + 1), lambda buffers, begin, end: emit(buffers), keys + 1)])


@kernel(MeasureTable)
def measure(it: MeasureTable, target: Target) -> Kernel:
    def emit(buffers: Sequence[k.Pointer]) -> None:
        table = _open(buffers[0])
        buffers[1][0], buffers[2][0] = table.words[Field.COUNT], table.bucket_count

    return _one_task(0, emit)


@kernel(FindInTable)
def find(it: FindInTable, target: Target) -> Kernel:
    _, _, given, defaults = it.operands
    count, width = given.shape[0], defaults.shape[-1]

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        table, keys, values = _open(buffers[0]), _rows(buffers[1], given), _rows(buffers[3], defaults)
        heap, hashes = text.Heap(), k.stack_array(U64, _KEYS_IN_FLIGHT)
        for start in k.loop(begin, end, _KEYS_IN_FLIGHT):
            size = k.minimum(end - start, _KEYS_IN_FLIGHT)
            for i in k.loop(size):
                hashes[i] = hash = table.hash_of(keys, start + i)
                table.slots.prefetch(table.home(hash))
            for i in k.loop(size):
                table.words.prefetch(table.slots[table.home(hashes[i])] & OFFSET_MASK)
            for i in k.loop(size):
                _, record = table.find(hashes[i], keys, row := start + i)
                with k.when(table.is_live(record)):
                    read_row(table.value(record), values, row, heap)
                with k.otherwise():
                    default = buffers[2] + (row * width if defaults.rank == 2 else 0)
                    k.copy_bytes(values.data + row * width, default, width * defaults.dtype.itemsize)

    return Kernel([Phase(count, _CYCLES_PER_KEY * hint(count), emit, count)])


@kernel(ListTable)
def list_entries(it: ListTable, target: Target) -> Kernel:
    def emit(buffers: Sequence[k.Pointer]) -> None:
        table, keys, values = _open(buffers[0]), _rows(buffers[1], it.key), _rows(buffers[2], it.value)
        heap, states, row = text.Heap(), buffers[3], k.Variable(0)
        for data, type in zip(buffers[1:], it.result_types[1:]):
            assert isinstance(type, TensorType)
            k.zero_bytes(data, type.nbytes)

        def write(record: k.Number, at: k.Number) -> None:
            with k.when(record.ne(0) & (at < it.rows)):
                read_row(table.key(record), keys, at, heap, is_key=True)
                read_row(table.value(record), values, at, heap)
                states[at] = k.convert(k.select(table.is_live(record), BucketState.LIVE, BucketState.DELETED), I8)

        for record in _kept(table, keeps_deleted=table.bucket_count.ne(0)):
            write(record, row.value)
            row.value = row.value + 1

    return _one_task(it.rows, emit)


def _kept(table: Table, keeps_deleted: k.Number) -> Iterator[k.Number]:
    """Loops over the live records, in the buckets' order if there are any. With `keeps_deleted`, over all buckets."""
    has_buckets = table.bucket_count.ne(0)
    at, end = k.Variable(k.select(has_buckets, 0, len(Field))), k.select(has_buckets, table.bucket_count, table.end)
    with k.forever():
        k.leave_if(at.value >= end)
        found = k.Variable(at.value)
        with k.when(has_buckets):
            found.value, at.value = table.buckets[at.value], at.value + 1
        with k.otherwise():
            at.value = at.value + table.size(at.value)
        with k.when(keeps_deleted | table.is_live(found.value)):
            yield found.value


@kernel(RemoveFromTable)
def remove(it: RemoveFromTable, target: Target) -> Kernel:
    given = it.operands[2]

    def emit(buffers: Sequence[k.Pointer]) -> None:
        table, keys = _open(buffers[0]), _rows(buffers[1], given)
        for row in k.loop(given.shape[0]):
            _, record = table.find(table.hash_of(keys, row), keys, row)
            with k.when(table.is_live(record)):
                table.mark_dead(record)
                table.add_to(Field.COUNT, -1)
                table.add_to(Field.REMOVALS, 1)
        buffers[2][0] = table.words[Field.COUNT]

    return _one_task(given.shape[0], emit)


def _words_needed(keys: Rows, values: Rows, count: k.Number) -> k.Number:
    needed = count_words(keys, count) + count_words(values, count) + 2 * count
    services.run_out_of_memory_if(needed > MAX_RECORD_WORDS)
    return needed


def _install(cell: k.Pointer, table: Table) -> None:
    k.call("free", cell.address(0))
    cell[0] = table.words.as_integer()


@kernel(FillTable)
def fill(it: FillTable, target: Target) -> Kernel:
    _, _, given_keys, given_values, *of_buckets = it.operands

    def emit(buffers: Sequence[k.Pointer]) -> None:
        keys, values = _rows(buffers[1], given_keys), _rows(buffers[2], given_values)
        count = k.as_number(given_keys.shape[0])
        table = Table.allocate(count, _words_needed(keys, values, count), count if of_buckets else k.constant(0))
        for row in k.loop(count):
            state = buffers[3][row] if of_buckets else k.constant(BucketState.LIVE)
            with k.when(state.ne(BucketState.EMPTY)):
                record = table.append(keys, values, row, buffers[4][row] if of_buckets else None)
                if of_buckets:
                    table.buckets[row] = record
                with k.when(state.eq(BucketState.LIVE)):
                    hash = table.hash_of(keys, row)
                    table.link(table.find(hash, keys, row)[0], hash, record)
                with k.otherwise():
                    table.mark_dead(record)
        _install(buffers[0], table)
        buffers[-2][0] = table.words[Field.COUNT]

    return _one_task(given_keys.shape[0], emit)


def _make_room(cell: k.Pointer, count: k.Number, needed: k.Number, max_load: float) -> None:
    """Rebuilds the table without its dead records if it cannot take `count` more, or needs more buckets for them."""
    old = _open(cell)
    entries, buckets = old.words[Field.COUNT] + count, k.Variable(old.bucket_count)
    if max_load:
        with k.forever():
            k.leave_if(k.convert(entries, F64) <= k.convert(buckets.value, F64) * max_load)
            services.run_out_of_memory_if(buckets.value > OFFSET_MASK)
            buckets.value = 2 * buckets.value
    keeps_buckets = buckets.value.eq(old.bucket_count)
    with k.when(~(keeps_buckets & old.has_room(count, needed)), likely=False):
        keeps_deleted, words, bucket = keeps_buckets & old.bucket_count.ne(0), k.Variable(needed), k.Variable(0)
        for record in _kept(old, keeps_deleted):
            words.value = words.value + k.select(record.ne(0), old.size(record), 0)
        new = Table.allocate(entries, words.value, buckets.value)
        for record in _kept(old, keeps_deleted):
            with k.when(record.ne(0)):
                copy = new.adopt(old, record)
                if max_load:
                    with k.when(keeps_buckets):
                        new.buckets[bucket.value] = copy
                    with k.otherwise():
                        new.place(copy)
            bucket.value = bucket.value + 1
        _install(cell, new)


@kernel(InsertIntoTable)
def insert(it: InsertIntoTable, target: Target) -> Kernel:
    _, _, given_keys, given_values, *hashes = it.operands

    def emit(buffers: Sequence[k.Pointer]) -> None:
        keys, values = _rows(buffers[1], given_keys), _rows(buffers[2], given_values)
        count, timeout = k.as_number(given_keys.shape[0]), services.Timeout()
        _make_room(buffers[0], count, _words_needed(keys, values, count), it.max_load)
        table = _open(buffers[0])
        for row in k.loop(count):
            hash = table.hash_of(keys, row)
            at, record = table.find(hash, keys, row)
            with k.escapable() as next_row:
                if values.dtype != STRING:
                    with k.when(table.is_live(record)):
                        write_value(values, row, k.constant(0), table.value(record))
                        next_row()
                record = table.append(keys, values, row, buffers[3][row] if hashes else None)
                table.link(at, hash, record)
                if hashes:
                    timeout.spend(table.place(record))
        buffers[-2][0] = table.words[Field.COUNT]

    return _one_task(given_keys.shape[0], emit)
