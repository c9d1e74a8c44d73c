"""Cuts words into the longest pieces that a hash table holds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorkiln.backends.cpu.kernels import services, text, utf8
from tensorkiln.backends.cpu.kernels.hash_keys import Visitor, each_word_of
from tensorkiln.backends.cpu.kernels.hash_table import Table
from tensorkiln.backends.cpu.kernels.kernel import Kernel
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.backends.cpu.kernels.routines.spans import Spans, span_kernel
from tensorkiln.backends.cpu.kernels.text import Text
from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import I64
from tensorkiln.hlo.routines.word_pieces import ABSENT, FindWordPieces
from tensorkiln.support.target import Target


class _Prefixes(NamedTuple):
    """The keys that begin some bytes. A key's row is its length."""

    data: k.Pointer

    def each_word(self, row: k.Number, visit: Visitor) -> None:
        each_word_of(Text(self.data, row), visit)


def _holds(table: Table, keys: _Prefixes, length: k.Number) -> k.Number:
    _, record = table.find(table.hash_of(keys, length), keys, length)
    value = k.Variable(ABSENT)
    with k.when(table.is_live(record)):
        value.value = table.value(record)[0]
    return value.value.ne(ABSENT)


def _after_characters(rest: Text, count: int) -> k.Number:
    end, seen = k.Variable(0), k.Variable(0)
    for _, stop, _ in utf8.characters(rest):
        end.value, seen.value = stop, seen.value + 1
        k.leave_if(seen.value.eq(count))
    return end.value


@kernel(FindWordPieces)
def find_word_pieces(it: FindWordPieces, target: Target) -> Kernel:
    def prepare(buffers: Sequence[k.Pointer]) -> Callable[[Text, Spans], None]:
        table, heap, timeout = Table(buffers[0].address(0, I64)), text.Heap(), services.Timeout()

        def longest_piece(word: Text, start: k.Number) -> k.Number:
            """Gives its length, or 0."""
            rest, key, extra = word.part(start), k.Variable(word.data), k.select(start > 0, len(it.prefix), 0)
            length = k.Variable(_after_characters(rest, it.max_characters) if it.max_characters > 0 else rest.length)
            with k.when(start > 0):
                key.value = heap.reserve(extra + length.value)
                k.copy_bytes(key.value, *text.literal(it.prefix))
                k.copy_bytes(key.value + extra, rest.data, length.value)
            with k.forever():
                timeout.spend(length.value + extra)
                k.leave_if(length.value.eq(0))
                k.leave_if(_holds(table, _Prefixes(key.value), extra + length.value))
                length.value = utf8.start_of_last(rest.part(0, length.value))
            return length.value

        def find(word: Text, spans: Spans) -> None:
            first, at = spans.next.value, k.Variable(0)
            with k.escapable() as done:
                with k.when(word.length <= it.max_word_bytes), k.forever():
                    with k.when((start := at.value) >= word.length):
                        done()
                    length = longest_piece(word, start)
                    if it.splits_unknown:
                        at.value = start + k.select(length.eq(0), utf8.read(word, start)[1], length)
                    else:
                        k.leave_if(length.eq(0))
                        at.value = start + length
                    spans.add(start, at.value, k.convert(length.eq(0), I64))
                spans.next.value = first
                spans.add(0, word.length, 1)

        return find

    return span_kernel(it, 200, prepare, strings_at=1)
