"""Splits strings, and makes n-grams."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tensorkiln.backends.cpu.kernels import scanning, services, text
from tensorkiln.backends.cpu.kernels.kernel import Kernel
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.backends.cpu.kernels.scanning import BLOCK_BYTES, RaggedRow
from tensorkiln.backends.cpu.kernels.text import Text
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound
from tensorkiln.dtypes import BOOL, I64, U8, U64
from tensorkiln.hlo.routines.tokens import CountTokens, Delimiter, NGrams, SplitStrings, Splitting
from tensorkiln.support.target import Target

_WHITE_SPACE = b" \t\n\v\f\r"
_SHORT_BYTES = 16

# Emits the code for the token between two positions.
_Visitor = Callable[[k.Number, k.Number], None]


def _each_byte_of(string: Text, delimiters: Text, timeout: services.Timeout, visit: Callable[[k.Number], None]) -> None:
    """Visits the position of each delimiter, and then the string's end."""
    for at, block in scanning.blocks(string, with_end=True):
        found = k.Variable(k.constant(0, U64))
        for i in k.loop(delimiters.length):
            found.value = found.value | k.lane_bits(block.eq(delimiters.data[i]))
        timeout.spend(delimiters.length)
        end = 1 << k.convert(k.minimum(string.length - at, BLOCK_BYTES), U64)
        found.value = (found.value & end - 1 | end) & (1 << BLOCK_BYTES) - 1
        with k.forever():
            k.leave_if(found.value.eq(0))
            visit(at + k.convert(k.trailing_zeros(found.value), I64))
            found.value = found.value & found.value - 1


def _each_match(string: Text, delimiter: Text, visit: Callable[[k.Number], None]) -> None:
    """Visits the position of each occurrence, and then the string's end."""
    start = k.Variable(0)
    with k.forever():
        k.leave_if(start.value > string.length)
        match = k.call("memmem", *string.part(start.value), *delimiter, returns=k.pointer_to(U8))
        at = k.select(match.is_null(), string.length, match.as_integer() - string.data.as_integer())
        visit(at)
        start.value = at + delimiter.length


def _split_by_bytes(
    string: Text, delimiter: Text, keeps_empty: bool, timeout: services.Timeout, visit: _Visitor
) -> None:
    start = k.Variable(0)

    def cut(at: k.Number) -> None:
        with k.when(string.length > 0 if keeps_empty else at > start.value):
            visit(start.value, at)
        start.value = at + 1

    with k.when(delimiter.length > 0):
        _each_byte_of(string, delimiter, timeout, cut)
    with k.otherwise():
        for at in k.loop(string.length):
            visit(at, at + 1)


def _split_by_whole(string: Text, delimiter: Text, most: int, timeout: services.Timeout, visit: _Visitor) -> None:
    start, count, by_space = k.Variable(0), k.Variable(0), delimiter.length.eq(0)
    width = k.maximum(delimiter.length, 1)
    with k.escapable() as stop:

        def cut(at: k.Number) -> None:
            with k.when(~by_space | (at > start.value)):
                visit(start.value, at)
                count.value = count.value + 1
            start.value = at + width
            with k.when(count.value.eq(most) if most > 0 else k.constant(False, BOOL)):
                stop()

        with k.when(delimiter.length > 1):
            _each_match(string, delimiter, cut)
        with k.otherwise():
            data = k.select(by_space, k.static_bytes(_WHITE_SPACE), delimiter.data)
            _each_byte_of(string, Text(data, k.select(by_space, len(_WHITE_SPACE), 1)), timeout, cut)
    if most > 0:
        with k.when(count.value.eq(most) & (by_space | (start.value <= string.length))):
            with k.when(by_space):
                start.value = scanning.first_non_space(string, k.minimum(start.value, string.length))
            visit(start.value, string.length)


def _split(it: Splitting, string: Text, delimiter: Text, timeout: services.Timeout, visit: _Visitor) -> None:
    if it.delimiter != Delimiter.WHOLE:
        _split_by_bytes(string, delimiter, it.delimiter == Delimiter.BYTES, timeout, visit)
    elif it.max_splits:
        _split_by_whole(string, delimiter, it.max_splits, timeout, visit)
    else:
        visit(k.constant(0), string.length)


@kernel(CountTokens)
def count_tokens(it: CountTokens, target: Target) -> Kernel:
    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        strings, delimiter, counts, _ = buffers
        timeout, count = services.Timeout(), k.Variable(0)

        def visit(start: k.Number, stop: k.Number) -> None:
            count.value = count.value + 1

        for row, string in scanning.each_string(strings, begin, end):
            count.value = 0
            _split(it, string, text.read(delimiter), timeout, visit)
            counts[row] = count.value

    return scanning.row_kernel(it.size, 150, emit)


def _new_token(heap: text.Heap, string: Text, start: k.Number, stop: k.Number) -> k.Number:
    length = stop - start
    room = heap.reserve(length + _SHORT_BYTES)
    # One vector moves most tokens, with no branch on their lengths for the CPU to guess.
    with k.when((length <= _SHORT_BYTES) & (start + _SHORT_BYTES <= string.length)):
        room.store(0, string.data.load(start, _SHORT_BYTES))
    with k.otherwise():
        k.copy_bytes(room, string.data + start, length)
    return heap.finish(length)


@kernel(SplitStrings)
def split_strings(it: SplitStrings, target: Target) -> Kernel:
    rows = it.operands[0].size

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        strings, delimiter, splits, tokens, _ = buffers
        heap, timeout = text.Heap(), services.Timeout()

        def split_row(row: k.Number, string: Text) -> None:
            places = RaggedRow(splits, row, rows, it.count)

            def visit(start: k.Number, stop: k.Number) -> None:
                with places.next_place() as place:
                    tokens[place] = _new_token(heap, string, start, stop)

            _split(it, string, text.read(delimiter), timeout, visit)
            places.clear_rest([tokens])

        for row, string in scanning.each_string(strings, begin, end):
            split_row(row, string)

    return scanning.row_kernel(rows, 600, emit)


def _new_ngram(
    it: NGrams, heap: text.Heap, tokens: k.Pointer, length: k.Number, start: k.Number, stop: k.Number
) -> k.Number:
    """Joins a span of a row that has `length` tokens. Places outside the row are padding."""
    first, last = k.maximum(start, 0), k.minimum(stop, length)
    before, after, gap = first - start, stop - last, it.separator
    size = k.Variable(before * len(it.left_pad) + after * len(it.right_pad) + (stop - start) * len(gap))
    for i in k.loop(first, last):
        size.value = size.value + text.read(tokens, i).length
    out = k.Variable(heap.reserve(size.value))

    def append(piece: Text) -> None:
        k.copy_bytes(out.value, *piece)
        out.value = out.value + piece.length

    for _ in k.loop(before if it.left_pad + gap else 0):
        append(text.literal(it.left_pad + gap))
    for i in k.loop(first, last):
        append(text.read(tokens, i))
        append(text.literal(gap))
    for _ in k.loop(after if it.right_pad + gap else 0):
        append(text.literal(it.right_pad + gap))
    return heap.finish(k.maximum(size.value - len(gap), 0))


@kernel(NGrams)
def ngrams(it: NGrams, target: Target) -> Kernel:
    rows = it.operands[1].size - 1

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        tokens, splits, result_splits, results, _ = buffers
        heap, timeout = text.Heap(), services.Timeout()
        # The last width is that of a short row, which is added to it.
        table = [[*it.widths, 2 * it.short_padding], [*it.paddings, it.short_padding]]
        widths, paddings = (k.static_bytes(np.array(x, I64).tobytes()).cast(I64) for x in table)
        for row in k.loop(begin, end):
            first, last = scanning.row_bounds(splits, row, it.operands[0].size)
            places, length = RaggedRow(result_splits, row, rows, it.count), last - first
            for i in k.loop(len(it.widths) + 1):
                width, padding = widths[i] + k.select(i.eq(len(it.widths)), length, 0), paddings[i]
                for start in k.loop(-padding, length + padding - width + 1):
                    k.leave_if(places.is_full)
                    with places.next_place() as place:
                        results[place] = _new_ngram(it, heap, tokens + first, length, start, start + width)
                    timeout.spend(width)
            places.clear_rest([results])

    return scanning.row_kernel(rows, 1000 * len(it.widths), emit)
