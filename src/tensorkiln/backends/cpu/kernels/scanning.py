"""Goes through strings and their bytes, and fills the rows of ragged results."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tensorkiln.backends.cpu.kernels import services, text
from tensorkiln.backends.cpu.kernels.kernel import Emitter, Kernel, Phase
from tensorkiln.backends.cpu.kernels.text import Text
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound
from tensorkiln.dtypes import I64, U8
from tensorkiln.hlo.sizes import Dim, hint

BLOCK_BYTES = 32


def row_kernel(rows: Dim, cycles_per_row: float, emit: Emitter) -> Kernel:
    """Makes a kernel with one task for each row."""
    return Kernel([Phase(rows, cycles_per_row * hint(rows), emit, rows)])


def each_string(strings: k.Pointer, begin: Bound, end: Bound) -> Iterator[tuple[k.Number, Text]]:
    """Loops over elements. It heeds the deadline, since a small input may repeat one long string many times."""
    timeout = services.Timeout()
    for i in k.loop(begin, end):
        string = text.read(strings, i)
        timeout.spend(string.length)
        yield i, string


def blocks(
    string: Text, lanes: int = BLOCK_BYTES, filler: int = 0, *, with_end: bool = False
) -> Iterator[tuple[k.Number, k.Number]]:
    """Loops over vectors of bytes, each with its position. Lanes past the string's end hold `filler`.

    `with_end` makes sure that there is such a lane.
    """
    last = k.stack_array(U8, lanes)
    for at in k.loop(0, string.length + int(with_end), lanes):
        source = k.Variable(string.data + at)
        with k.when(string.length - at < lanes):
            last.store(0, k.constant(filler, U8, lanes))
            k.copy_bytes(last, source.value, string.length - at)
            source.value = last
        yield at, source.value.load(0, lanes)


def is_between(x: k.Number, low: int, high: int) -> k.Number:
    """Tests unsigned numbers, with both bounds included."""
    return x - low <= high - low


def is_space(byte: k.Number) -> k.Number:
    return byte.eq(ord(" ")) | is_between(byte, ord("\t"), ord("\r"))


def byte_at(string: Text, at: k.Operand) -> k.Number:
    return k.convert(string.data[at], I64)


def first_non_space(string: Text, start: k.Operand = 0) -> k.Number:
    """Gives the length if only white space follows `start`."""
    found = k.Variable(start)
    for at in k.loop(start, string.length):
        k.leave_if(~is_space(string.data[at]))
        found.value = at + 1
    return found.value


def row_bounds(splits: k.Pointer, row: k.Number, total: Dim) -> tuple[k.Number, k.Number]:
    """Reads where a row starts and stops, within `total` values whatever the splits hold."""
    start = k.minimum(k.maximum(splits[row], 0), total)
    return start, k.minimum(k.maximum(splits[row + 1], start), total)


def places_of_row(splits: k.Pointer, row: k.Number, rows: Dim, total: Dim) -> tuple[k.Number, k.Number]:
    """Gives the bounds of a row of ragged results. Whatever the splits hold, the rows cover just the `total` places."""
    start, stop = row_bounds(splits, row, total)
    return k.select(row.eq(0), 0, start), k.select((row + 1).eq(rows), total, stop)


class RaggedRow:
    """Hands out the places of one row in ragged results."""

    def __init__(self, splits: k.Pointer, row: k.Number, rows: Dim, total: Dim) -> None:
        start, self._stop = places_of_row(splits, row, rows, total)
        self._next = k.Variable(start)

    @property
    def is_full(self) -> k.Number:
        return self._next.value >= self._stop

    @contextmanager
    def next_place(self) -> Iterator[k.Number]:
        """The code inside runs only if there is a place left."""
        place = self._next.value
        with k.when(place < self._stop, likely=True):
            self._next.value = place + 1
            yield place

    def clear_rest(self, results: Sequence[k.Pointer]) -> None:
        for place in k.loop(self._next.value, self._stop):
            for result in results:
                result[place] = 0
