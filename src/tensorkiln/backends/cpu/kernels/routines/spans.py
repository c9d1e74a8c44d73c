"""Finds the words of strings."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorkiln.backends.cpu.kernels import scanning, text, utf8
from tensorkiln.backends.cpu.kernels.kernel import Kernel
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.backends.cpu.kernels.text import Text
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound
from tensorkiln.hlo.routines.spans import MAX_CLASSES, Spanning, SplitOnBitmap, SplitOnClasses
from tensorkiln.support.target import Target


class Spans:
    """Counts one string's spans, or writes them. Setting `next` back drops the latest."""

    def __init__(self, fields: Sequence[k.Pointer], start: k.Operand, stop: k.Operand) -> None:
        self.next, self._fields, self._stop = k.Variable(start), fields, stop

    def add(self, *values: k.Operand) -> None:
        if self._fields:
            with k.when(self.next.value < self._stop, likely=True):
                for field, value in zip(self._fields, values, strict=True):
                    field[self.next.value] = value
        self.next.value = self.next.value + 1


# Is given the buffers outside the loop over strings, and gives what emits the code for one string.
Finder = Callable[[Sequence[k.Pointer]], Callable[[Text, Spans], None]]


def span_kernel(it: Spanning, cycles_per_string: float, prepare: Finder, strings_at: int = 0) -> Kernel:
    rows = it.strings.size

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        find = prepare(buffers)
        for row, string in scanning.each_string(buffers[strings_at], begin, end):
            if it.count is None:
                find(string, spans := Spans([], 0, 0))
                buffers[-2][row] = spans.next.value
            else:
                splits, *fields = buffers[-2 - it.fields : -1]
                start, stop = scanning.places_of_row(splits, row, rows, it.count)
                find(string, spans := Spans(fields, start, stop))
                for place in k.loop(spans.next.value, stop):
                    for field in fields:
                        field[place] = 0

    return scanning.row_kernel(rows, cycles_per_string, emit)


@kernel(SplitOnBitmap)
def split_on_bitmap(it: SplitOnBitmap, target: Target) -> Kernel:
    def prepare(buffers: Sequence[k.Pointer]) -> Callable[[Text, Spans], None]:
        bitmap = text.read(buffers[1])

        def find(string: Text, spans: Spans) -> None:
            word = k.Variable(0)
            for start, stop, point in utf8.characters(string):
                has_bit = (point >= 0) & (point >> 3 < bitmap.length)
                with k.when(has_bit), k.when((scanning.byte_at(bitmap, point >> 3) >> (point & 7) & 1).ne(0)):
                    with k.when(start > word.value):
                        spans.add(word.value, stop - 1)
                    word.value = stop
            with k.when(word.value < string.length):
                spans.add(word.value, string.length)

        return find

    return span_kernel(it, 500, prepare)


@kernel(SplitOnClasses)
def split_on_classes(it: SplitOnClasses, target: Target) -> Kernel:
    def find(string: Text, spans: Spans) -> None:
        # What has been read since `start` is a word, or a delimiter of the class `kind`.
        start, end, kind, common = k.Variable(0), k.Variable(0), k.Variable(0), k.Variable(0)

        def close() -> None:
            with k.when(k.select(kind.value.eq(0), end.value - start.value, common.value >> MAX_CLASSES).ne(0)):
                spans.add(start.value, end.value)

        for at, stop, point in utf8.characters(string):
            k.leave_if(point.eq(0))
            bits = utf8.look_up(it.classes, point)
            first = bits & -bits & (1 << MAX_CLASSES) - 1
            with k.when((kind.value | first).ne(0) & (kind.value & bits & it.repeats).eq(0)):
                close()
                start.value, kind.value, common.value = at, first, bits
            with k.otherwise():
                common.value = common.value & bits & it.repeats
            end.value = stop
        close()

    return span_kernel(it, 700, lambda buffers: find)
