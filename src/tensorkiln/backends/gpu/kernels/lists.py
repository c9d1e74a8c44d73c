"""List operations. Their kernels take the operands, the result, scratch memory, and then the record and the heap.

Storage is taken from the end of the heap and never given back during a call. A list keeps it when it shrinks or dies.
"""

from __future__ import annotations

from collections.abc import Callable

from tensorkiln.backends.gpu.kernels.bookkeeping import widest_word
from tensorkiln.backends.gpu.kernels.phases import Gate, Kernel, Pause, Phase, Pointers, Tasks, Threads
from tensorkiln.backends.gpu.memory_map import Record
from tensorkiln.backends.lists import ListHeader, bytes_needed, has_index, read_index, read_length
from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import I64
from tensorkiln.hlo import ListType, TensorType
from tensorkiln.hlo.structure import (
    ListFromTensor,
    ListGet,
    ListLength,
    ListNew,
    ListOperation,
    ListResize,
    ListSet,
    ListToTensor,
)

# Work on a whole list is planned as for this many elements.
_USUAL_LENGTH = 32

_Length = Callable[[Pointers], k.Number]


class _Lists:
    """The kernels for one type of element."""

    def __init__(self, element: TensorType) -> None:
        self._size = int(element.nbytes)
        self._word, self._words = widest_word(self._size)

    def _at(self, pointers: Pointers, start: k.Number) -> k.Pointer:
        return (pointers[-1] + start).cast(self._word)

    def _items(self, pointers: Pointers, header: int) -> k.Pointer:
        return self._at(pointers, pointers[header][ListHeader.DATA])

    def _over_a_list(self, emit: Callable[[Pointers, Threads], None]) -> Tasks:
        return Tasks(_USUAL_LENGTH * self._words, 4, emit, is_growing=True)

    def _reserve(self, result: int, length: _Length, notes_old: bool = False) -> list[Phase]:
        """Gives the list at `result` a length, and room for it. Its old start and length may go to the scratch."""

        def growth(pointers: Pointers) -> k.Number:
            count, capacity = length(pointers), pointers[result][ListHeader.CAPACITY]
            needed = bytes_needed(count, self._size)
            return k.select(needed > capacity, (k.maximum(needed, 2 * capacity) + 7) & -8, 0)

        def end(pointers: Pointers) -> k.Number:
            return pointers[-2][Record.HEAP_USED] + growth(pointers)

        def take(pointers: Pointers, threads: Threads) -> None:
            header, record = pointers[result], pointers[-2]
            for _ in threads.each(1):
                size, start, count = growth(pointers), record[Record.HEAP_USED], length(pointers)
                for field in (ListHeader.DATA, ListHeader.LENGTH) if notes_old else ():
                    pointers[-3][field] = header[field]
                header[ListHeader.LENGTH] = count
                with k.when(size > 0):
                    header[ListHeader.DATA], header[ListHeader.CAPACITY] = start, size
                    record[Record.HEAP_USED] = start + size

        fits = Gate(lambda at: end(at) <= at[-2][Record.HEAP_SIZE], lambda at: [end(at)], Pause.GROW_HEAP)
        return [fits, Tasks(1, 16, take)]

    def _filled(self, length: _Length, word: Callable[[Pointers, k.Number], k.Operand]) -> Kernel:
        """Makes the kernel of an operation that has one operand, and computes every word of a new list."""

        def emit(pointers: Pointers, threads: Threads) -> None:
            items = self._items(pointers, 1)
            for at in threads.each_of(pointers[1][ListHeader.LENGTH] * self._words):
                items[at] = word(pointers, at)

        return Kernel([*self._reserve(1, length), self._over_a_list(emit)])

    def new(self) -> Kernel:
        return self._filled(lambda pointers: read_length(pointers[0]), lambda pointers, at: 0)

    def from_tensor(self, length: int) -> Kernel:
        return self._filled(lambda pointers: k.constant(length), lambda pointers, at: pointers[0].cast(self._word)[at])

    def copy(self) -> Kernel:
        return self._filled(lambda at: at[0][ListHeader.LENGTH], lambda pointers, at: self._items(pointers, 0)[at])

    def resize(self) -> Kernel:
        def emit(pointers: Pointers, threads: Threads) -> None:
            new, old, items = pointers[2], pointers[3], self._items(pointers, 2)
            kept, total = old[ListHeader.LENGTH] * self._words, new[ListHeader.LENGTH] * self._words
            for at in threads.each_of(k.select(old[ListHeader.DATA].eq(new[ListHeader.DATA]), 0, kept)):
                items[at] = self._at(pointers, old[ListHeader.DATA])[at]
            for at in threads.each_of(total - kept):
                items[kept + at] = 0

        phases = self._reserve(2, lambda pointers: read_length(pointers[1]), notes_old=True)
        return Kernel([*phases, self._over_a_list(emit)], [TensorType(I64, (len(ListHeader),))])

    def _read(self, result: int, count: int, first: _Length) -> Kernel:
        """Reads `count` elements from `first` on, with zeros for those that are missing."""

        def emit(pointers: Pointers, threads: Threads) -> None:
            for task in threads.each(count * self._words):
                word, start = k.Variable(k.constant(0, self._word)), first(pointers)
                with k.when(has_index(pointers[0], start + (task // self._words).emit())):
                    word.value = self._items(pointers, 0)[start * self._words + task.emit()]
                pointers[result].cast(self._word)[task.emit()] = word.value

        return Kernel([Tasks(count * self._words, 8, emit)])

    def to_tensor(self, length: int) -> Kernel:
        return self._read(1, length, lambda pointers: k.constant(0))

    def get(self) -> Kernel:
        return self._read(2, 1, lambda pointers: read_index(pointers[1]))

    def set(self) -> Kernel:
        def emit(pointers: Pointers, threads: Threads) -> None:
            for task in threads.each(self._words):
                index, at = read_index(pointers[1]), task.emit()
                with k.when(has_index(pointers[3], index)):
                    self._items(pointers, 3)[index * self._words + at] = pointers[2].cast(self._word)[at]

        return Kernel([Tasks(self._words, 8, emit)])


def _length(pointers: Pointers, threads: Threads) -> None:
    for _ in threads.each(1):
        pointers[1][0] = k.convert(pointers[0][ListHeader.LENGTH], pointers[1].dtype)


def _swap(pointers: Pointers, threads: Threads) -> None:
    for _ in threads.each(1):
        for field in ListHeader:
            pointers[0][field], pointers[1][field] = pointers[1][field], pointers[0][field]


def list_copy_kernel(type: ListType, may_spoil_source: bool) -> Kernel:
    return Kernel([Tasks(1, 12, _swap)]) if may_spoil_source else _Lists(type.element).copy()


def list_kernel(it: ListOperation) -> Kernel:
    lists = _Lists(next(x.type.element for x in (it, *it.operands) if isinstance(x.type, ListType)))
    match it:
        case ListNew():
            return lists.new()
        case ListResize():
            return lists.resize()
        case ListFromTensor():
            return lists.from_tensor(int(it.operands[0].shape[0]))
        case ListToTensor():
            return lists.to_tensor(int(it.length))
        case ListGet():
            return lists.get()
        case ListSet():
            return lists.set()
    assert isinstance(it, ListLength), it
    return Kernel([Tasks(1, 2, _length)])
