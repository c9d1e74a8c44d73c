"""Works on a hash table in kernels. `hlo.table_layout` describes it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tensorkiln.backends.cpu.kernels import services, text
from tensorkiln.backends.cpu.kernels.hash_keys import Keys, Rows, Secret, Visitor, keyed_hash
from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import I64, STRING, U8, U64
from tensorkiln.hlo.table_layout import DEAD, MAX_RECORD_WORDS, OFFSET_MASK, SIZE_SHIFT, TAG_SHIFT, Field

_SLOTS_PER_ENTRY = 3  # just after a table has grown. It grows again when two thirds are taken.
_SPARE_WORDS = 64
_STEP_BITS = 32  # of a bucket's note


class Table:
    """A block. Records are named by their offsets in it."""

    def __init__(self, words: k.Pointer) -> None:
        self.words, self.slot_count, self.bucket_count = words, words[Field.SLOT_COUNT], words[Field.BUCKET_COUNT]
        self.slots = words + words[Field.SLOTS]
        self.buckets = self.slots + self.slot_count
        self._secret = Secret(*(k.convert(words[field], U64) for field in (Field.SECRET, Field.SECRET_2)))

    @classmethod
    def allocate(cls, entries: k.Number, record_words: k.Number, buckets: k.Number) -> Table:
        """Makes an empty one with room for twice as much. Where there is no memory, the kernel returns."""
        # Rebuilding visits every bucket, so it must not come sooner than they can pay for.
        start = 2 * record_words + buckets + (len(Field) + _SPARE_WORDS)
        slots = _SLOTS_PER_ENTRY * entries + _SPARE_WORDS
        words = services.allocate_lasting(8 * (start + slots + 2 * buckets)).cast(I64)
        words[Field.SECRET], words[Field.SECRET_2] = (k.convert(x, I64) for x in services.hash_secret())
        words[Field.END], words[Field.SLOTS] = len(Field), start
        words[Field.SLOT_COUNT], words[Field.BUCKET_COUNT] = slots, buckets
        return cls(words)

    def has_room(self, entries: k.Operand, record_words: k.Number) -> k.Number:
        words = self.words
        has_slots = 3 * (words[Field.TAKEN] + entries) <= 2 * self.slot_count
        return has_slots & (words[Field.END] + record_words <= words[Field.SLOTS])

    def add_to(self, field: Field, amount: k.Operand) -> None:
        self.words[field] = self.words[field] + amount

    def size(self, record: k.Number) -> k.Number:
        return self.words[record] >> SIZE_SHIFT

    def key(self, record: k.Number) -> k.Pointer:
        return self.words + record + 1

    def key_size(self, record: k.Number) -> k.Number:
        return (self.words[record] >> 1) & MAX_RECORD_WORDS

    def value(self, record: k.Number) -> k.Pointer:
        return self.key(record) + self.key_size(record)

    def is_live(self, record: k.Number) -> k.Number:
        return record.ne(0) & (self.words[record] & DEAD).eq(0)

    def mark_dead(self, record: k.Number) -> None:
        self.words[record] = self.words[record] | DEAD

    @property
    def end(self) -> k.Number:
        return self.words[Field.END]

    def hash_of(self, keys: Keys, row: k.Number) -> k.Number:
        return keyed_hash(self._secret, partial(keys.each_word, row))

    def home(self, hash: k.Number) -> k.Number:
        return k.convert(((hash >> 32) * k.convert(self.slot_count, U64)) >> 32, I64)

    def _probe(self, hash: k.Number, is_wanted: Callable[[k.Number], k.Number]) -> k.Number:
        """Finds the first slot that is empty or wanted."""
        at = k.Variable(self.home(hash))
        with k.forever():
            k.leave_if((slot := self.slots[at.value]).eq(0))
            k.leave_if(is_wanted(slot))
            at.value = k.select((at.value + 1).eq(self.slot_count), 0, at.value + 1)
        return at.value

    def find(self, hash: k.Number, keys: Keys, row: k.Number) -> tuple[k.Number, k.Number]:
        """Gives a key's slot and its record, which may be dead, or 0 if there is none."""

        def holds_key(slot: k.Number) -> k.Number:
            matches, stored = k.Variable(0), k.Variable(self.key(slot & OFFSET_MASK).cast(U64))
            with k.when((slot & ~OFFSET_MASK).eq(_tag(hash))), k.escapable() as give_up:

                def compare(word: k.Number) -> None:
                    with k.when(stored.value[0].ne(word), likely=False):
                        give_up()
                    stored.value = stored.value + 1

                keys.each_word(row, compare)
                matches.value = 1
            return matches.value.ne(0)

        at = self._probe(hash, holds_key)
        return at, self.slots[at] & OFFSET_MASK

    def link(self, at: k.Number, hash: k.Number, record: k.Number) -> None:
        """Makes a live record that of its key's slot, in place of any other."""
        with k.when(self.is_live(old := self.slots[at] & OFFSET_MASK)):
            self.mark_dead(old)
        with k.otherwise():
            self.add_to(Field.COUNT, 1)
        self.add_to(Field.TAKEN, k.convert(old.eq(0), I64))
        self.slots[at] = _tag(hash) | record

    def append(self, keys: Rows, values: Rows, row: k.Number, last_word: k.Number | None) -> k.Number:
        record = self.words[Field.END]
        value = _write_words(keys, row, record + 1, self.words)
        end = write_value(values, row, value, self.words)
        if last_word is not None:
            self.words[end], end = k.convert(last_word, I64), end + 1
        self.words[record], self.words[Field.END] = ((end - record) << SIZE_SHIFT) | ((value - record - 1) << 1), end
        return record

    def adopt(self, source: Table, original: k.Number) -> k.Number:
        """Copies a record of another table, with a key that this one lacks unless the record is dead."""
        record = self.words[Field.END]
        k.copy_bytes(self.words + record, source.words + original, 8 * source.size(original))
        self.add_to(Field.END, source.size(original))

        def each_word(visit: Visitor) -> None:
            for i in k.loop(self.key_size(record)):
                visit(self.key(record).cast(U64)[i])

        with k.when(self.is_live(record)):
            hash = keyed_hash(self._secret, each_word)
            self.link(self._probe(hash, lambda slot: slot.eq(0)), hash, record)
        return record

    def place(self, record: k.Number) -> k.Number:
        """Puts a record in the first bucket on its way that is not live. Gives the number of steps that this took."""
        mask, removals = self.bucket_count - 1, self.words[Field.REMOVALS] << _STEP_BITS
        home = self.words[record + self.size(record) - 1] & mask
        note = self.buckets + self.bucket_count + home
        known = note[0] - removals
        first = k.select((known >> _STEP_BITS).eq(0), known, 0)
        step = k.Variable(first)

        def bucket() -> k.Pointer:
            return self.buckets + ((home + ((step.value * (step.value + 1)) >> 1)) & mask)

        with k.forever():
            k.leave_if(~self.is_live(bucket()[0]))
            step.value = step.value + 1
        bucket()[0], note[0] = record, removals + step.value
        return step.value - first


def _tag(hash: k.Number) -> k.Number:
    return k.convert(hash << TAG_SHIFT, I64)


def _string_words(length: k.Number) -> k.Number:
    return (length + 15) >> 3


def _write_words(rows: Rows, row: k.Number, start: k.Number, words: k.Pointer) -> k.Number:
    at = k.Variable(start)

    def write(word: k.Number) -> None:
        words[at.value], at.value = k.convert(word, I64), at.value + 1

    rows.each_word(row, write)
    return at.value


def write_value(values: Rows, row: k.Number, start: k.Number, words: k.Pointer) -> k.Number:
    """Gives the offset of its end."""
    if values.dtype == STRING:
        return _write_words(values, row, start, words)
    size = values.width * values.dtype.itemsize
    k.copy_bytes(words + start, values.data + row * values.width, size)
    return start + (size + 7) // 8


def count_words(rows: Rows, count: k.Number) -> k.Number:
    """Gives a bound on what some keys or values take in records."""
    if rows.dtype != STRING:
        return count * rows.width
    total = k.Variable(0)
    for i in k.loop(count * rows.width):
        total.value = total.value + _string_words(text.read(rows.data, i).length)
    return total.value


def read_row(source: k.Pointer, rows: Rows, row: k.Number, heap: text.Heap, *, is_key: bool = False) -> None:
    """Copies a key or a value out of its record."""
    if rows.dtype != STRING and not is_key:
        k.copy_bytes(rows.data + row * rows.width, source, rows.width * rows.dtype.itemsize)
        return
    at = k.Variable(source)
    for place in rows.places(row):
        word = at.value[0]
        if rows.dtype == STRING:
            rows.data[place] = heap.join(text.Text((at.value + 1).cast(U8), word))
            at.value = at.value + _string_words(word)
        else:
            rows.data[place], at.value = k.convert(word, rows.dtype), at.value + 1
