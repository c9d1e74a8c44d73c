"""Rewrites characters and matches word pieces with a double-array trie."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensorkiln.backends.cpu.kernels import scanning, text, utf8
from tensorkiln.backends.cpu.kernels.kernel import Kernel
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.backends.cpu.kernels.routines.spans import Spans, span_kernel
from tensorkiln.backends.cpu.kernels.text import Text
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound
from tensorkiln.dtypes import BOOL, I64, U32
from tensorkiln.hlo.routines.tries import (
    FLAG,
    HAS_VALUE,
    LABEL_MASK,
    NO_NODE,
    REPLACEMENT_BITS,
    VALUE_MASK,
    Boundary,
    MatchWordPieces,
    RewriteCharacters,
    Section,
    TraceRewriting,
)
from tensorkiln.support.target import Target


def _item(data: k.Pointer, section: Section, index: k.Operand) -> k.Number:
    if not section.size:
        return k.constant(0)
    return k.convert((data + section.start).cast(U32)[k.minimum(index, section.size - 1)], I64)


class _Cursor:
    """A node of the trie, at first its root."""

    def __init__(self, data: k.Pointer, units: Section) -> None:
        self._data, self._units = data, units
        self.node, self._unit = k.Variable(0), k.Variable(_item(data, units, 0))

    def move_to(self, node: k.Number) -> None:
        self.node.value, self._unit.value = node, _item(self._data, self._units, node)

    def _children(self) -> k.Number:
        return self.node.value ^ (self._unit.value >> 10 << ((self._unit.value & 1 << 9) >> 6))

    def descend(self, part: Text) -> k.Number:
        """Follows some bytes and tells true, or else stays."""
        node, unit, found = self.node.value, self._unit.value, k.Variable(k.constant(True, BOOL))
        for i in k.loop(part.length):
            self.move_to(self._children() ^ (byte := scanning.byte_at(part, i)))
            with k.when((self._unit.value & LABEL_MASK).ne(byte)):
                self.node.value, self._unit.value, found.value = node, unit, False
            k.leave_if(~found.value)
        return found.value

    @property
    def has_value(self) -> k.Number:
        return (self._unit.value & HAS_VALUE).ne(0)

    @property
    def value(self) -> k.Number:
        return _item(self._data, self._units, self._children()) & VALUE_MASK


def _rewritten(
    it: RewriteCharacters | TraceRewriting, data: k.Pointer, string: Text
) -> Iterator[tuple[k.Number, Text, k.Number]]:
    """Loops over each character's offset, what it becomes, and whether that is a replacement."""
    for start, stop, point in utf8.characters(string):
        old, cursor = string.part(start, stop), _Cursor(data, it.units)
        is_held = cursor.descend(old) & cursor.has_value
        value = k.select(point.eq(0), it.value_of_nul, k.select(is_held, cursor.value, 0))
        offset = k.minimum((value & FLAG - 1) >> REPLACEMENT_BITS, it.pool.size)
        length = k.minimum(value & (1 << REPLACEMENT_BITS) - 1, it.pool.size - offset)
        changes, new = (value & FLAG).ne(0), data + it.pool.start + offset
        yield start, Text(k.select(changes, new, old.data), k.select(changes, length, old.length)), changes


@kernel(RewriteCharacters)
def rewrite_characters(it: RewriteCharacters, target: Target) -> Kernel:
    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        strings, data, results, _ = buffers
        heap = text.Heap()
        for row, string in scanning.each_string(strings, begin, end):
            # Text hardly ever grows. Where it does, the first try tells by how much.
            capacity, length = k.Variable(string.length), k.Variable(0)
            with k.forever():
                room, length.value = heap.reserve(capacity.value), 0
                for _, new, _ in _rewritten(it, data, string):
                    at, length.value = length.value, length.value + new.length
                    with k.when(new.length.eq(1) & (at < capacity.value), likely=True):
                        room[at] = new.data[0]
                    with k.otherwise(), k.when(length.value <= capacity.value):
                        k.copy_bytes(room + at, *new)
                k.leave_if(length.value <= capacity.value)
                capacity.value = length.value
            results[row] = heap.finish(length.value)

    return scanning.row_kernel(it.size, 1000, emit)


@kernel(TraceRewriting)
def trace_rewriting(it: TraceRewriting, target: Target) -> Kernel:
    def find(data: k.Pointer, string: Text, spans: Spans) -> None:
        for start, new, changes in _rewritten(it, data, string):
            for i in k.loop(new.length):
                spans.add(k.select(changes, start, start + i))
        spans.add(string.length)

    return span_kernel(it, 1000, lambda buffers: lambda string, spans: find(buffers[1], string, spans))


class _Word:
    """Matches the pieces of one word."""

    def __init__(self, it: MatchWordPieces, data: k.Pointer, spans: Spans, start: k.Number) -> None:
        self._it, self._data, self._spans, self._start, self._first = it, data, spans, start, spans.next.value
        self._cursor, self._done = _Cursor(data, it.units), k.Variable(start)

    def _add(self, piece: k.Number) -> None:
        start = self._done.value
        extra = k.select(start.eq(self._start) & (piece & FLAG).ne(0), self._it.prefix_bytes, 0)
        self._done.value = stop = start + (piece & 0xFF) + 1 + extra
        self._spans.add(start, stop, (piece & FLAG - 1) >> 8, k.convert(start.ne(self._start), I64))

    def _fall_back(self, at: k.Number) -> k.Number:
        it, cursor = self._it, self._cursor
        link = _item(self._data, it.failures, 2 * cursor.node.value)
        # Each piece takes up some of the text that was read, so even a cycle of links ends.
        can = (self._done.value < at) & (cursor.has_value | link.ne(NO_NODE))
        with k.when(can):
            with k.when(cursor.has_value, likely=True):
                self._add(cursor.value)
            with k.otherwise():
                pops = _item(self._data, it.failures, 2 * cursor.node.value + 1)
                for i in k.loop((pops & 0xFF) + 1):
                    self._add(_item(self._data, it.pops, (pops >> 8) + i))
            cursor.move_to(link)
        return can

    def advance(self, part: Text, at: k.Number) -> k.Number:
        found = k.Variable(k.constant(False, BOOL))
        with k.forever():
            found.value = self._cursor.descend(part)
            k.leave_if(found.value)
            k.leave_if(~self._fall_back(at))
        return found.value

    def finish(self, at: k.Number) -> k.Number:
        it, node, is_known = self._it, self._cursor.node, k.Variable(k.constant(True, BOOL))
        with k.when(node.value.eq(it.continuing_root) & self._done.value.eq(self._start), likely=False):
            for i in k.loop(it.prefix_pieces.size):
                self._add(piece := _item(self._data, it.prefix_pieces, i))
                if it.prefix_pieces.size == 1:
                    is_known.value = ((piece & FLAG - 1) >> 8).ne(it.unknown_id)
        with k.forever():
            k.leave_if(node.value.eq(it.continuing_root) | node.value.eq(it.punctuation_link) | ~is_known.value)
            is_known.value = self._fall_back(at)
        return is_known.value

    def give_up(self, stop: k.Number) -> None:
        self._spans.next.value = self._first
        self._spans.add(self._start, stop, self._it.unknown_id, 0)


def _match(it: MatchWordPieces, data: k.Pointer, string: Text, spans: Spans) -> None:
    at, size, point = k.Variable(0), k.Variable(1), k.Variable(-1)

    def read() -> None:
        if it.boundaries:
            point.value, size.value = utf8.read(string, at.value)

    def boundary(of: k.Number) -> k.Number:
        return utf8.look_up(it.boundaries, of) if it.boundaries else k.constant(int(Boundary.NONE))

    with k.forever():
        k.leave_if((start := at.value) >= string.length)
        word, previous = _Word(it, data, spans, start), k.Variable(-1)
        with k.forever():
            k.leave_if(at.value >= string.length)
            read()
            k.leave_if(at.value + size.value - start > it.max_word_bytes)
            k.leave_if(~word.advance(Text(string.data + at.value, size.value), at.value))
            at.value, previous.value = at.value + size.value, point.value
        kind = k.Variable(k.select(at.value < string.length, boundary(point.value), int(Boundary.SPACE)))
        is_known = k.Variable(kind.value.eq(int(Boundary.SPACE)))
        is_whole = kind.value.ne(int(Boundary.NONE)) | boundary(previous.value).eq(int(Boundary.PUNCTUATION))
        with k.when((at.value > start) & is_whole, likely=True):
            is_known.value = word.finish(at.value)
        with k.otherwise():
            at.value = at.value + k.select(kind.value.eq(int(Boundary.PUNCTUATION)), size.value, 0)
            with k.forever():
                k.leave_if(kind.value.ne(int(Boundary.NONE)))
                at.value = at.value + size.value
                k.leave_if(at.value >= string.length)
                read()
                kind.value = boundary(point.value)
        with k.when(~is_known.value, likely=False):
            word.give_up(at.value)
        at.value = at.value + k.select(kind.value.eq(int(Boundary.SPACE)), size.value, 0)


@kernel(MatchWordPieces)
def match_word_pieces(it: MatchWordPieces, target: Target) -> Kernel:
    return span_kernel(it, 1500, lambda buffers: lambda string, spans: _match(it, buffers[1], string, spans))
