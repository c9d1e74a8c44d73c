"""Compares, joins, measures and cuts strings."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensorkiln.backends.cpu.kernels import scanning, services, text, utf8
from tensorkiln.backends.cpu.kernels.kernel import Kernel, Phase
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound
from tensorkiln.dtypes import BOOL, I8, I32, I64, U8
from tensorkiln.hlo.routines import Routine
from tensorkiln.hlo.routines.strings import (
    CompareStrings,
    JoinSegments,
    JoinStrings,
    MeasureStrings,
    StripStrings,
    Substrings,
)
from tensorkiln.hlo.sizes import hint
from tensorkiln.support.target import Target

_CYCLES_PER_STRING = 25


def _operands_at(it: Routine, buffers: Sequence[k.Pointer], index: k.Number) -> list[text.Text]:
    return [text.read(strings, index if x.shape else 0) for x, strings in zip(it.operands, buffers)]


@kernel(CompareStrings)
def compare(it: CompareStrings, target: Target) -> Kernel:
    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        for i in k.loop(begin, end):
            order = text.compare(*_operands_at(it, buffers, i))
            buffers[2][i] = k.convert(order > 0, I8) - k.convert(order < 0, I8)

    return scanning.row_kernel(it.size, _CYCLES_PER_STRING, emit)


@kernel(JoinStrings)
def join(it: JoinStrings, target: Target) -> Kernel:
    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        heap, between = text.Heap(), [text.literal(it.separator)] if it.separator else []
        for i in k.loop(begin, end):
            first, *others = _operands_at(it, buffers, i)
            buffers[len(it.operands)][i] = heap.join(first, *(piece for x in others for piece in (*between, x)))

    return scanning.row_kernel(it.size, _CYCLES_PER_STRING * len(it.operands), emit)


@kernel(JoinSegments)
def join_segments(it: JoinSegments, target: Target) -> Kernel:
    rows, width = it.operands[0].shape
    gap = len(it.separator)

    def lists(scratch: k.Pointer) -> tuple[k.Pointer, k.Pointer]:
        """Gives each segment's first row, and each row's next one. A list ends with -1."""
        return scratch.cast(I64), scratch.cast(I64) + it.segments

    def link(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        ids, (firsts, nexts) = buffers[1], lists(buffers[3])
        for segment in k.loop(it.segments):
            firsts[segment] = -1
        for i in k.loop(rows):
            row = k.as_number(rows) - 1 - i
            with k.when((ids[row] >= 0) & (ids[row] < it.segments)):
                nexts[row], firsts[ids[row]] = firsts[ids[row]], row

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        strings, _, results, scratch = buffers
        heap, timeout, (firsts, nexts) = text.Heap(), services.Timeout(), lists(scratch)

        def pieces(segment: k.Number, column: k.Number) -> Iterator[text.Text]:
            row = k.Variable(firsts[segment])
            with k.forever():
                k.leave_if(row.value < 0)
                yield text.read(strings, row.value * width + column)
                row.value = nexts[row.value]

        for segment in k.loop(begin, end):
            for column in k.loop(width):
                size = k.Variable(0)
                for piece in pieces(segment, column):
                    size.value = size.value + piece.length + gap
                timeout.spend(size.value)
                room, size.value = heap.reserve(size.value), 0
                for piece in pieces(segment, column):
                    stop = size.value + piece.length
                    k.copy_bytes(room + size.value, *piece)
                    k.copy_bytes(room + stop, *text.literal(it.separator))
                    size.value = stop + (gap if it.separates_empty_start else k.select(stop > 0, gap, 0))
                results[segment * width + column] = heap.finish(k.maximum(size.value - gap, 0))

    work = (rows + it.segments) * width
    phases = [Phase(1, 3 * hint(rows), link, rows), Phase(it.segments, _CYCLES_PER_STRING * hint(work), emit, work)]
    return Kernel(phases, I64.itemsize * (it.segments + rows))


@kernel(MeasureStrings)
def measure(it: MeasureStrings, target: Target) -> Kernel:
    def count_bytes(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        for i in k.loop(begin, end):
            buffers[1][i] = k.convert(text.read(buffers[0], i).length, I32)

    def count_characters(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        for i, string in scanning.each_string(buffers[0], begin, end):
            count = k.Variable(string.length)
            for _, block in scanning.blocks(string):
                count.value = count.value - k.convert(k.popcount(k.lane_bits(utf8.is_continuation(block))), I64)
            buffers[1][i] = k.convert(count.value, I32)

    return scanning.row_kernel(it.size, *((50, count_characters) if it.in_characters else (3, count_bytes)))


@kernel(StripStrings)
def strip(it: StripStrings, target: Target) -> Kernel:
    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        heap = text.Heap()
        for i, string in scanning.each_string(buffers[0], begin, end):
            start, stop = scanning.first_non_space(string), k.Variable(string.length)
            for _ in k.loop(start, string.length):
                k.leave_if(~scanning.is_space(string.data[stop.value - 1]))
                stop.value = stop.value - 1
            buffers[1][i] = heap.join(string.part(start, stop.value))

    return scanning.row_kernel(it.size, 2 * _CYCLES_PER_STRING, emit)


def _skip_characters(string: text.Text, start: k.Number, count: k.Number) -> tuple[k.Number, k.Number]:
    """Goes forward, or back if `count` is negative. Gives where it stopped, and whether there were that many."""
    step, bound = k.select(count < 0, -1, 1), k.select(count < 0, 0, string.length)
    at, left = k.Variable(start), k.Variable(count)
    with k.forever():
        k.leave_if(left.value.eq(0) | at.value.eq(bound))
        at.value = at.value + step
        is_boundary = k.Variable(k.constant(True, BOOL))
        with k.when(at.value.ne(bound)):
            is_boundary.value = ~utf8.is_continuation(string.data[at.value])
        left.value = left.value - k.select(is_boundary.value, step, 0)
    return at.value, left.value.eq(0)


@kernel(Substrings)
def substrings(it: Substrings, target: Target) -> Kernel:
    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        strings, positions, lengths, results, flags, _ = buffers
        heap = text.Heap()
        for i, string in scanning.each_string(strings, begin, end):
            position, length = positions[i], lengths[i]
            origin = k.select(position < 0, string.length, 0)
            if it.in_characters:
                start, exists = _skip_characters(string, origin, position)
                stop, _ = _skip_characters(string, start, k.maximum(length, 0))
                exists &= (position >= 0) | (length >= 0)
            else:
                exists = (position >= -string.length) & (position <= string.length)
                start = k.select(exists, origin + position, 0)
                stop = k.select(length < 0, string.length, start + k.minimum(length, string.length - start))
            results[i] = heap.join(string.part(start, k.select(exists, stop, start)))
            flags[i] = k.convert(exists, U8)

    return scanning.row_kernel(it.operands[0].size, 2 * _CYCLES_PER_STRING, emit)
