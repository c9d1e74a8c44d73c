"""Keeps a loop's dead strings from filling the memory, by copying the live ones now and then."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from tensorkiln.backends.cpu.abi import Context
from tensorkiln.backends.cpu.kernels import services, text
from tensorkiln.backends.cpu.runtime.string_heap import free_chunks, put_back_chunks, set_aside_chunks
from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import I64, U64

_EVACUATE = "evacuate_strings"
_LEAST_GARBAGE_BYTES = 1 << 20


def evacuate_function() -> k.Function:
    """Copies some strings to the heap's newest chunks, but for those that are Python's."""
    with k.function(_EVACUATE, [k.pointer_to(I64), k.pointer_to(U64), I64]) as function:
        context, strings, count = function.parameters
        with services.provided(lambda: context):
            heap, last, copy = text.Heap(), k.Variable(k.constant(0, U64)), k.Variable(k.constant(0, U64))
            for i in k.loop(count):
                with k.when((strings[i] & 1).ne(0)):
                    with k.when(strings[i].ne(last.value)):  # What was broadcast stays one string.
                        last.value, copy.value = strings[i], heap.join(text.read(strings, i))
                    strings[i] = copy.value
    return function


class StringCollector:
    """Make it just before a loop. Only what the loop carries can refer to the strings that are made after that."""

    def __init__(self, context: k.Pointer) -> None:
        self._context, self._kept = context, context[Context.HEAP_CHUNK]
        self._due = k.Variable(self._next_due(0))

    def _next_due(self, handles: k.Operand) -> k.Number:
        """Waits for as much garbage as a collection has work, so that collecting takes a fixed share of the time."""
        return 2 * self._context[Context.HEAP_BYTES] + 8 * k.as_number(handles) + _LEAST_GARBAGE_BYTES

    def collect(
        self, live: Callable[[], Iterable[tuple[k.Pointer, k.Operand]]], stop_if: Callable[[k.Number], None]
    ) -> None:
        """Runs between two iterations. `live` gives the address and the length of each tensor of strings."""
        context = self._context
        with k.when(context[Context.HEAP_BYTES] > self._due.value, likely=False):
            newest, handles = context[Context.HEAP_CHUNK], k.constant(0)
            set_aside_chunks(context, self._kept)
            for strings, count in live():
                k.call(_EVACUATE, context, strings, count)
                handles += count
            status = context[Context.KERNEL_STATUS]
            with k.when(status.eq(0)):
                free_chunks(context, newest, self._kept)
            with k.otherwise():
                put_back_chunks(context, newest, self._kept)
            stop_if(status)
            self._due.value = self._next_due(handles)
