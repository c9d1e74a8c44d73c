"""The strings of a call: how they lie in memory, the heap for new ones, and the way back to Python.

A string's handle is an address, with its length and its bytes at the offsets that they have in a Python `bytes`. So an
array of objects is a tensor of strings as it is, and a string that only passes through is never copied. The handles of
new strings are odd, which tells them from objects.
"""

from __future__ import annotations

from enum import IntEnum, auto

from tensorkiln.backends.cpu.abi import Context, Status
from tensorkiln.backends.cpu.runtime import python_api as api
from tensorkiln.backends.cpu.runtime.python_api import OBJECT, ArrayField
from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import I64, U8, U64

ALLOCATE, RELEASE, TO_OBJECTS = "tensorkiln_allocate", "tensorkiln_release_strings", "tensorkiln_to_objects"
COUNT_OF_TYPE = "tensorkiln_count_of_type"
LENGTH_OFFSET, BYTES_OFFSET = object.__basicsize__, bytes.__basicsize__ - 1

_BYTES, _WORDS = k.pointer_to(U8), k.pointer_to(I64)
_FIRST_CHUNK_BYTES = 64 << 10
_MAX_CHUNK_BYTES = 32 << 20  # unless one string needs more; a chunk up to this size is kept for the next call


class _Chunk(IntEnum):
    """The words at the start of a chunk."""

    OLDER = 0
    BYTES = auto()  # with these words


_HEADER_BYTES = 8 * len(_Chunk)


def allocate_function() -> k.Function:
    with k.function(ALLOCATE, [_WORDS, I64], _BYTES) as function:
        context, needed = function.parameters
        lock, found = context + int(Context.HEAP_LOCK), k.Variable(k.null())
        with k.forever():
            k.leave_if(lock.atomic("exchange", 1).eq(0))
            k.spin_hint()
        size = k.Variable(0)
        with k.when(context[Context.HEAP_CHUNK].ne(0)):
            size.value = context.address(Context.HEAP_CHUNK, I64)[_Chunk.BYTES]
        with k.escapable() as give_up:
            with k.when(needed > size.value - context[Context.HEAP_USED]):
                budget = context[Context.LIST_BUDGET]
                with k.when(needed > budget - _HEADER_BYTES):
                    give_up()
                usual = k.minimum(k.maximum(2 * size.value, _FIRST_CHUNK_BYTES), _MAX_CHUNK_BYTES)
                size.value = k.maximum(needed + _HEADER_BYTES, k.minimum(usual, budget // 2))
                chunk = k.call("malloc", size.value, returns=_WORDS)
                with k.when(chunk.is_null()):
                    give_up()
                chunk[_Chunk.OLDER], chunk[_Chunk.BYTES] = context[Context.HEAP_CHUNK], size.value
                context[Context.HEAP_CHUNK], context[Context.HEAP_USED] = chunk.as_integer(), _HEADER_BYTES
                context[Context.LIST_BUDGET] = budget - size.value
                context[Context.HEAP_BYTES] = context[Context.HEAP_BYTES] + size.value
            found.value = context.address(Context.HEAP_CHUNK) + context[Context.HEAP_USED]
            context[Context.HEAP_USED] = context[Context.HEAP_USED] + needed
        with k.when(found.value.is_null()):
            context[Context.KERNEL_STATUS] = Status.OUT_OF_MEMORY
        lock.atomic("store", 0)
        k.return_(found.value)
    return function


def free_chunks(context: k.Pointer, newest: k.Number, kept: k.Number) -> None:
    """Frees the chunk at one address and those before it, down to the one that is `kept`."""
    link = k.stack_array(I64, 1)
    link[0] = newest
    with k.forever():
        k.leave_if(link[0].eq(kept))
        chunk = link.address(0, I64)
        link[0] = chunk[_Chunk.OLDER]
        context[Context.LIST_BUDGET] = context[Context.LIST_BUDGET] + chunk[_Chunk.BYTES]
        context[Context.HEAP_BYTES] = context[Context.HEAP_BYTES] - chunk[_Chunk.BYTES]
        k.call("free", chunk)


def set_aside_chunks(context: k.Pointer, kept: k.Number) -> None:
    """Makes the chunk `kept` the newest again, with no room left in it."""
    context[Context.HEAP_CHUNK], context[Context.HEAP_USED] = kept, 1 << 61


def put_back_chunks(context: k.Pointer, newest: k.Number, kept: k.Number) -> None:
    """Links the chunks that were set aside into the heap again, behind those that have been added since."""
    link = k.Variable(context + int(Context.HEAP_CHUNK))
    with k.forever():
        k.leave_if(link.value[0].eq(kept))
        link.value = link.value.address(0, I64) + int(_Chunk.OLDER)
    link.value[0] = newest


def _release() -> k.Function:
    """The Python function `release(context)`. It keeps at most one chunk, which the context's owner must free."""
    with k.function(RELEASE, [OBJECT, OBJECT], OBJECT) as function:
        _, array = function.parameters
        context = array.address(ArrayField.DATA, I64)
        link = k.Variable(context + int(Context.HEAP_CHUNK))
        with k.when(context[Context.HEAP_CHUNK].ne(0)):
            newest = context.address(Context.HEAP_CHUNK, I64)
            link.value = k.select(newest[_Chunk.BYTES] <= _MAX_CHUNK_BYTES, newest + int(_Chunk.OLDER), link.value)
        free_chunks(context, link.value[0], k.constant(0))
        link.value[0] = 0
        context[Context.HEAP_USED] = _HEADER_BYTES
        k.call("Py_IncRef", array)
        k.return_(array)
    return function


def _to_objects() -> k.Function:
    """The Python function `to_objects(handles, objects)`, for two contiguous vectors of one length."""
    with k.function(TO_OBJECTS, [OBJECT, _WORDS, I64], OBJECT) as function:
        source, destination = (function.parameters[1].address(i, I64) for i in range(2))
        handles, objects = source.address(ArrayField.DATA, U64), destination.address(ArrayField.DATA, k.ADDRESS)
        for i in k.loop(source.address(ArrayField.SHAPE, I64)[0]):
            string = k.Variable(handles.address(i))
            with k.when(handles[i].eq(0)):
                string.value = k.call("PyBytes_FromStringAndSize", k.null(), 0, returns=_BYTES)
            with k.otherwise():
                with k.when((handles[i] & 1).eq(0)):
                    k.call("Py_IncRef", string.value)
                with k.otherwise():
                    data, length = string.value + BYTES_OFFSET, (string.value + LENGTH_OFFSET).cast(I64)[0]
                    string.value = k.call("PyBytes_FromStringAndSize", data, length, returns=_BYTES)
            with k.when(string.value.is_null(), likely=False):
                k.return_(k.null())
            old = objects.address(i)
            objects[i] = string.value
            api.release(old)
        k.call("Py_IncRef", destination)
        k.return_(destination)
    return function


def _count_of_type() -> k.Function:
    """The Python function `count(objects)` for a contiguous vector, which is bound to the very type that it counts."""
    with k.function(COUNT_OF_TYPE, [OBJECT, OBJECT], OBJECT) as function:
        wanted, array = function.parameters
        objects, count = array.address(ArrayField.DATA, k.ADDRESS), k.Variable(0)
        for i in k.loop(array.address(ArrayField.SHAPE, I64)[0]):
            with k.when(~(item := objects.address(i, I64)).is_null()):
                count.value = count.value + k.convert(item[api.TYPE].eq(wanted.as_integer()), I64)
        k.return_(k.call("PyLong_FromLongLong", count.value, returns=OBJECT))
    return function


def functions() -> list[k.Function]:
    return [allocate_function(), _release(), _to_objects(), _count_of_type()]
