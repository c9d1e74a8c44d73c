"""How a hash table lies in memory, and how NumPy builds and reads one.

A table is one block of 64-bit words from `malloc`: a header, the records, the slots, and perhaps buckets. Programs get
its cell, an s64[1] that holds the block's address, so that a kernel can put a larger block in its place.

- A record is a word with its sizes, then its key and its value. A string is its length and its bytes. Each number of a
  key takes a word. A record that has been removed or replaced is dead, and stays until the table is next rebuilt.
- A slot is zero, or holds a record's offset under some bits of its key's hash. Probing is linear. The hash depends on a
  secret, so keys cannot be chosen to collide, and nothing that a table gives depends on the slots' order.
- Buckets say where the records would lie in a table with quadratic probing, by a hash that the caller gives and that
  is each record's last word. Only listing the entries reads them. After them comes a note for each bucket: how many
  steps from it were taken, under the count of removals at that time.
"""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Iterable, Iterator
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import I8, I64, STRING, U8, U32, U64, Array, DType
from tensorkiln.errors import ResourceExhaustedError
from tensorkiln.support import libc, memory


class Field(IntEnum):
    """The words of the header. Offsets count words from the start of the block."""

    SECRET = 0
    SECRET_2 = auto()
    COUNT = auto()  # of the live records
    END = auto()  # of the records
    SLOTS = auto()  # their offset, up to which records may be added
    SLOT_COUNT = auto()
    TAKEN = auto()  # how many slots are not zero
    BUCKET_COUNT = auto()
    REMOVALS = auto()


class BucketState(IntEnum):
    EMPTY = 0
    LIVE = auto()
    DELETED = auto()  # It keeps its value.


# A record's first word is its size << SIZE_SHIFT | the size of its key << 1 | DEAD.
DEAD, SIZE_SHIFT, MAX_RECORD_WORDS = 1, 32, (1 << 31) - 1
TAG_SHIFT = 40
OFFSET_MASK = (1 << TAG_SHIFT) - 1

_ROWS_AT_ONCE = 1 << 13
_BYTE_MASKS = np.array([(1 << 8 * size) - 1 for size in range(9)], U64)


class Column(NamedTuple):
    """The type of a key or of a value."""

    dtype: DType
    width: int

    @property
    def words(self) -> int:
        """Counts the words of a value that is made of numbers."""
        return -(-self.width * self.dtype.itemsize // 8)


class Entries(NamedTuple):
    """Two matrices. For a table with buckets, there is a row for each of those, with its state and its hash."""

    keys: Array
    values: Array
    states: Array | None = None
    hashes: Array | None = None


class _Packed(NamedTuple):
    words: Array  # u64
    counts: Array  # for each row

    @property
    def starts(self) -> Array:
        return np.asarray(np.cumsum(self.counts) - self.counts)

    def places(self, first: Array | int) -> Array:
        """Gives each word's position, if each row begins at `first`."""
        return np.asarray(np.arange(len(self.words)) + np.repeat(first - self.starts, self.counts))


def _pack(rows: Array) -> _Packed:
    if rows.dtype != STRING:
        words = np.zeros((len(rows), Column(rows.dtype, rows.shape[1]).words), U64)
        words.view(U8)[:, : rows.shape[1] * rows.itemsize] = np.ascontiguousarray(rows).view(U8)
        return _Packed(words.ravel(), np.full(len(rows), words.shape[1]))
    strings = rows.ravel().tolist()
    lengths = np.fromiter(map(len, strings), I64, len(strings))
    counts, ends = (lengths + 15) >> 3, np.cumsum(lengths)
    starts, joined = np.cumsum(counts) - counts, b"".join([bytes(8), *strings, bytes(8)])
    # Each string's first word is read from before it, and then becomes its length.
    sources = 8 * np.arange(counts.sum()) + np.repeat(ends - lengths - 8 * starts, counts)
    words = np.ndarray(len(joined) - 7, U64, joined, strides=(1,))[sources]
    words[starts + counts - 1] &= _BYTE_MASKS[(lengths - 1) % 8 + 1]
    words[starts] = lengths
    return _Packed(words, counts.reshape(rows.shape).sum(axis=1))


def _pack_keys(keys: Array) -> _Packed:
    return _pack(keys if keys.dtype == STRING else keys.astype(I64))


def _unpack(block: Array, offsets: Array, column: Column) -> Array:
    if column.dtype != STRING:
        words = block[offsets[:, None] + np.arange(column.words)]
        return words.view(U8)[:, : column.width * column.dtype.itemsize].copy().view(column.dtype)
    strings, data = np.empty((len(offsets), column.width), STRING), block.view(U8).data
    for i in range(column.width):
        starts, lengths = 8 * offsets + 8, block[offsets]
        memory.require(int(lengths.sum()))
        strings[:, i] = [bytes(data[a:b]) for a, b in zip(starts.tolist(), (starts + lengths).tolist())]
        offsets = offsets + ((lengths + 15) >> 3)
    return strings


def _keyed_hashes(keys: _Packed, secret: Array) -> Array:
    first, second = secret.view(U64)
    mixed = (keys.words + keys.places(1).view(U64) * second) * first
    mixed = (mixed ^ (mixed >> 32)) * second
    return np.add.reduceat(mixed ^ (mixed >> 32), keys.starts)


def _homes(hashes: Array, slot_count: int) -> Array:
    return (((hashes >> 32) * int(slot_count)) >> 32).view(I64)


def _free(address: Array) -> None:
    libc.free(int(address[0]))


def _checked(address: int | None, words: int) -> int:
    if not address:
        raise ResourceExhaustedError(f"there is no memory for a table of {8 * words:,} bytes")
    return address


def _new_cell(words: int) -> Array:
    """Gives the cell of a block of zeros. Whatever block it holds in the end is freed with it."""
    memory.require(8 * words)
    address = np.array([_checked(libc.calloc(words, 8), words)], I64)
    cell = address.view()
    weakref.finalize(cell, _free, address).atexit = False
    return cell


def _resize(cell: Array, words: int) -> None:
    memory.require(8 * words)
    cell[0] = _checked(libc.realloc(int(cell[0]), 8 * words), words)


def _words(cell: Array, count: int) -> Array:
    return np.frombuffer(memoryview((ctypes.c_int64 * count).from_address(int(cell[0]))), I64)


class Block:
    """A view of the table in a cell. It is valid until the cell gets another block."""

    def __init__(self, cell: Array) -> None:
        self.cell = cell
        start, slots, buckets = _words(cell, len(Field))[[Field.SLOTS, Field.SLOT_COUNT, Field.BUCKET_COUNT]].tolist()
        self.words = _words(cell, start + slots + 2 * buckets)
        self.slots, self.buckets = self.words[start : start + slots], self.words[start + slots :][:buckets]

    def __len__(self) -> int:
        return int(self.words[Field.COUNT])

    def copy(self) -> Array:
        """Gives the cell of a new table with the same contents."""
        cell, end, start = _new_cell(len(self.words)), self.words[Field.END], self.words[Field.SLOTS]
        words = _words(cell, len(self.words))
        words[:end], words[start:] = self.words[:end], self.words[start:]
        return cell

    def is_live(self, records: Array) -> Array:
        return np.asarray((records != 0) & (self.words[records] & DEAD == 0))

    def keys(self, records: Array, column: Column) -> Array:
        stored = column if column.dtype == STRING else Column(I64, column.width)
        return _unpack(self.words, records + 1, stored).astype(column.dtype, copy=False)

    def values(self, records: Array, column: Column) -> Array:
        return _unpack(self.words, records + 1 + (self.words[records] >> 1 & MAX_RECORD_WORDS), column)

    def _key_bytes(self, record: int) -> bytes:
        return self.words[record + 1 :][: self.words[record] >> 1 & MAX_RECORD_WORDS].tobytes()

    def find(self, keys: Array) -> Array:
        """Gives the offset of each key's live record, or 0."""
        packed, records = _pack_keys(keys), np.zeros(len(keys), I64)
        homes = _homes(_keyed_hashes(packed, self.words[: Field.COUNT]), len(self.slots))
        for i, (at, start, count) in enumerate(zip(homes.tolist(), packed.starts, packed.counts)):
            key = packed.words[start : start + count].tobytes()
            while (record := self.slots[at] & OFFSET_MASK) and self._key_bytes(record) != key:
                at = (at + 1) % len(self.slots)
            records[i] = record
        return np.where(self.is_live(records), records, 0)

    def remove(self, records: Array) -> None:
        """Takes distinct live records."""
        self.words[records] |= DEAD
        self.words[Field.COUNT] -= len(records)
        self.words[Field.REMOVALS] += 1

    def entries(self, key: Column, value: Column) -> Entries:
        """Lists the buckets if there are any, and otherwise the live records in their order."""
        if not len(self.buckets):
            records = self.slots & OFFSET_MASK
            records = np.sort(records[self.is_live(records)])
            return Entries(self.keys(records, key), self.values(records, value))
        result, used = empty_buckets(len(self.buckets), key, value), np.flatnonzero(self.buckets)
        assert result.states is not None and result.hashes is not None
        records = self.buckets[used]
        result.keys[used], result.values[used] = self.keys(records, key), self.values(records, value)
        result.states[used] = np.where(self.is_live(records), BucketState.LIVE, BucketState.DELETED)
        result.hashes[used] = self.words[records + (self.words[records] >> SIZE_SHIFT) - 1].view(U64)
        return result

    def index(self, order: Array, slots: Array) -> tuple[Array, Array]:
        """Puts these slots in their places. `order` has the high half of each one's hash over its position.

        Of equal keys the last stays: it gives the other records, and the next of each.
        """
        order.sort()
        positions, highs = order.view(U32).reshape(-1, 2).T
        alike = np.flatnonzero(highs[1:] == highs[:-1])
        latest: dict[bytes, int] = {}
        pairs = []
        for record in np.unique(slots[positions[np.r_[alike, alike + 1]]] & OFFSET_MASK).tolist():
            if (key := self._key_bytes(record)) in latest:
                pairs.append((latest[key], record))
            latest[key] = record
        replaced, replacing = np.array(pairs, I64).reshape(-1, 2).T
        self.words[replaced] |= DEAD
        if pairs:
            order = order[self.is_live(slots[positions] & OFFSET_MASK)]
        # In the order of their homes, each lies at its home or right after the one before.
        free, wrapped = 0, [slots[:0]]
        for start in range(0, len(order), _ROWS_AT_ONCE):
            part = order[start : start + _ROWS_AT_ONCE]
            steps, contents = np.arange(len(part)), slots[part.astype(U32)]
            places = np.maximum.accumulate(np.maximum(_homes(part, len(self.slots)) - steps, free)) + steps
            inside, free = np.searchsorted(places, len(self.slots)), places[-1] + 1
            self.slots[places[:inside]] = contents[:inside]
            wrapped.append(contents[inside:].copy())
        at = 0
        for slot in np.concatenate(wrapped):
            while self.slots[at]:
                at += 1
            self.slots[at] = slot
        self.words[Field.COUNT] = self.words[Field.TAKEN] = len(order)
        return replaced, replacing


def empty_buckets(count: int, key: Column, value: Column) -> Entries:
    memory.require(count * (8 * (key.width + value.words + 2)))
    keys, values = (dtypes.zeros((count, x.width), x.dtype) for x in (key, value))
    return Entries(keys, values, np.zeros(count, I8), np.zeros(count, U64))


class Built(NamedTuple):
    cell: Array
    replaced: Array  # the dead records whose keys came again
    replacing: Array


def _pieces(parts: Iterable[Entries]) -> Iterator[Entries]:
    """Cuts up the entries, so that what is computed from them stays in the cache."""
    for part in parts:
        for start in range(0, len(part.keys), _ROWS_AT_ONCE):
            yield Entries._make(x if x is None else x[start : start + _ROWS_AT_ONCE] for x in part)


def _records(part: Entries, keys: _Packed) -> tuple[Array, Array]:
    """Gives the words of a record for each row, and where each starts."""
    fields = [keys, _pack(part.values), *([] if part.hashes is None else [_pack(part.hashes[:, None])])]
    sizes = np.sum([field.counts for field in fields], axis=0) + 1
    if sizes.max(initial=0) > MAX_RECORD_WORDS:
        raise ResourceExhaustedError(f"an entry of a table may take at most {8 * MAX_RECORD_WORDS:,} bytes")
    starts, words = np.cumsum(sizes) - sizes, np.empty(sizes.sum(), I64)
    words[starts], at = sizes << SIZE_SHIFT | keys.counts << 1, starts + 1
    for field in fields:
        words[field.places(at)], at = field.words.view(I64), at + field.counts
    return words, starts


def build(parts: Iterable[Entries], bucket_count: int = 0) -> Built:
    """Makes a table. Where it has buckets, the entries are the first of those, and any others are empty."""
    secret, end = np.frombuffer(os.urandom(16), I64) | 1, len(Field)
    # All of these grow in place, so that the peak of memory is little more than the table.
    cell, capacity, order, slots, buckets = _new_cell(end), end, bytearray(), bytearray(), bytearray()
    for part in _pieces(parts):
        states = part.states
        if states is not None:
            part = Entries._make(x if x is None else x[states != BucketState.EMPTY] for x in part)
        keys = _pack_keys(part.keys)
        (words, starts), hashes = _records(part, keys), _keyed_hashes(keys, secret)
        if states is not None:
            offsets, is_live = np.zeros(len(states), I64), np.asarray(part.states == BucketState.LIVE)
            offsets[states != BucketState.EMPTY] = starts + end
            buckets += offsets.data
            words[starts[~is_live]] |= DEAD
            starts, hashes = starts[is_live], hashes[is_live]
        order += (hashes >> 32 << 32 | np.arange(len(hashes), dtype=U64) + len(order) // 8).data
        slots += ((hashes << TAG_SHIFT).view(I64) | starts + end).data
        if (end := end + len(words)) > capacity:
            _resize(cell, capacity := end + end // 2)
        _words(cell, end)[end - len(words) :] = words
    slot_count = len(slots) // 4 + 1
    size = end + slot_count + 2 * bucket_count
    if end == len(Field):
        cell = _new_cell(size)  # whose buckets take no memory until they are used
    else:
        _resize(cell, size)
        _words(cell, size)[end:] = 0
    header = _words(cell, len(Field))
    header[: Field.COUNT], header[[Field.END, Field.SLOTS]] = secret, end
    header[Field.SLOT_COUNT], header[Field.BUCKET_COUNT] = slot_count, bucket_count
    block = Block(cell)
    block.buckets[: len(buckets) // 8] = np.frombuffer(buckets, I64)
    return Built(cell, *block.index(np.frombuffer(order, U64), np.frombuffer(slots, I64)))
