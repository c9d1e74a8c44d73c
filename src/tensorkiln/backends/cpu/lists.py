"""List operations. A list keeps its storage when it shrinks or dies, so a loop soon stops allocating."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorkiln.backends.cpu.abi import Context, Status
from tensorkiln.backends.cpu.kernels.costs import BYTES_PER_CYCLE
from tensorkiln.backends.lists import ListHeader, bytes_needed, has_index, read_index, read_length
from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import I32, I64, U8
from tensorkiln.hlo import Dim, Instruction
from tensorkiln.hlo.structure import ListFromTensor, ListGet, ListLength, ListNew, ListResize, ListSet, ListToTensor
from tensorkiln.support.buffers import ALIGNMENT

_RESERVE = "reserve_list"
_WORDS = k.pointer_to(I64)


def _gap(data: k.Pointer) -> k.Number:
    return -data.as_integer() & (ALIGNMENT - 1)


def reserve_function() -> k.Function:
    """Makes room in a list for a number of bytes, and gives a status."""
    with k.function(_RESERVE, [_WORDS, _WORDS, I64], I64) as function:
        context, header, needed = function.parameters
        capacity, budget = header[ListHeader.CAPACITY], context[Context.LIST_BUDGET]
        with k.when(needed - capacity > budget):
            k.return_(Status.OUT_OF_MEMORY)
        size = k.maximum(needed, k.minimum(2 * capacity, capacity + budget))
        old_gap = _gap(header.address(ListHeader.DATA))
        data = k.call("realloc", header.address(ListHeader.DATA), size + ALIGNMENT, returns=k.pointer_to(U8))
        with k.when(data.is_null()):
            k.return_(Status.OUT_OF_MEMORY)
        with k.when(old_gap.ne(_gap(data))):
            k.call("memmove", data + _gap(data), data + old_gap, capacity)
        header.cast(k.ADDRESS)[ListHeader.DATA], header[ListHeader.CAPACITY] = data, size
        context[Context.LIST_BUDGET] = budget - (size - capacity)
        k.return_(Status.OK)
    return function


class List:
    """Memory that grows, for items of `size` bytes. A tensor of a late size is a list of its bytes.

    `until_poll` counts cycles down, and pays for the work whose size is known only at run time.
    """

    def __init__(
        self,
        header: k.Pointer,
        size: Dim,
        context: k.Pointer,
        stop_if: Callable[[k.Number], None],
        until_poll: k.NumberVariable,
    ) -> None:
        self.header, self.size, self.context, self.stop_if = header.cast(I64), size, context, stop_if
        self.until_poll = until_poll

    def charge(self, items: k.Number) -> None:
        self.until_poll.value = self.until_poll.value - items * (self.size // BYTES_PER_CYCLE + 1)

    @property
    def length(self) -> k.Number:
        return self.header[ListHeader.LENGTH]

    def item(self, index: k.Operand) -> k.Pointer:
        data = self.header.address(ListHeader.DATA)
        return data + _gap(data) + k.as_number(index) * self.size

    def set_length(self, length: k.Number) -> None:
        needed = bytes_needed(length, self.size)
        with k.when(needed > self.header[ListHeader.CAPACITY], likely=False):
            self.stop_if(k.call(_RESERVE, self.context, self.header, needed, returns=I64))
        self.header[ListHeader.LENGTH] = length

    def fill(self, source: k.Pointer, length: k.Number) -> None:
        self.set_length(length)
        k.copy_bytes(self.item(0), source, length * self.size)
        self.charge(length)

    def resize(self, length: k.Number, kept: k.Operand) -> None:
        self.set_length(length)
        with k.when(length > kept):
            k.zero_bytes(self.item(kept), (length - kept) * self.size)
            self.charge(length - kept)

    def swap(self, other: List) -> None:
        mine, theirs = self.header.load(0, len(ListHeader)), other.header.load(0, len(ListHeader))
        self.header.store(0, theirs)
        other.header.store(0, mine)


def emit(it: Instruction, inputs: Sequence[k.Pointer | List], output: k.Pointer | List) -> None:
    match it, *inputs, output:
        case ListNew(), k.Pointer() as length, List() as items:
            items.resize(read_length(length), kept=0)
        case ListResize(), _, k.Pointer() as length, List() as items:
            items.resize(read_length(length), kept=items.length)
        case ListFromTensor(), k.Pointer() as tensor, List() as items:
            items.fill(tensor, k.as_number(it.operands[0].shape[0]))
        case ListToTensor(), List() as items, k.Pointer() as tensor:
            present = k.minimum(items.length, it.shape[0]) * items.size
            k.copy_bytes(tensor, items.item(0), present)
            k.zero_bytes(tensor.cast(U8) + present, it.nbytes - present)
        case ListLength(), List() as items, k.Pointer() as length:
            length.cast(I32)[0] = k.convert(items.length, I32)
        case ListGet(), List() as items, k.Pointer() as index, k.Pointer() as tensor:
            at = read_index(index)
            with k.when(has_index(items.header, at), likely=True):
                k.copy_bytes(tensor, items.item(at), items.size)
            with k.otherwise():
                k.zero_bytes(tensor, items.size)
        case ListSet(), _, k.Pointer() as index, k.Pointer() as tensor, List() as items:
            with k.when(has_index(items.header, read_index(index)), likely=True):
                k.copy_bytes(items.item(read_index(index)), tensor, items.size)
        case _:
            raise AssertionError(it)
