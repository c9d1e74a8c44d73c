"""A warm call of a brief program with no Python on the way: from a dict of arrays to a dict or list of new ones.

One generated function serves all programs, by reading a table. It keeps the GIL, so no variable can be written and no
other call can use the workspace meanwhile. It returns None for whatever it does not expect, a failed check included;
the program has no effects, so the caller then takes the long way. On a free-threaded Python a second function
wraps that one, and makes up for the GIL.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import IntEnum, auto
from typing import TypeAlias

import numpy as np

from tensorkiln.backends.base import CallForm
from tensorkiln.backends.cpu.abi import Context, Status
from tensorkiln.backends.cpu.runtime import python_api as api
from tensorkiln.backends.cpu.runtime.python_api import OBJECT, ArrayField
from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import I32, I64, Array, DType

SHORTCUT = "tensorkiln_shortcut"
_UNDER_GIL = "tensorkiln_shortcut_under_gil"
MAX_ARRAYS = 64
_UNUSED = MAX_ARRAYS  # a place in the buffers that the program does not look at


class _Head(IntEnum):
    """The start of a table. The rows of the guards, the inputs and the results follow."""

    GUARDS = 0
    INPUTS = auto()
    RESULTS = auto()
    ARGUMENTS = auto()  # how many of the inputs the program takes
    IS_IN_USE = auto()  # only where there is no GIL
    CONTEXT = auto()
    NONE = auto()
    DICT = auto()
    NDARRAY = auto()
    EMPTY = auto()


class _Guard(IntEnum):
    OWNER = 0
    NAME = auto()
    VALUE = auto()


class _Input(IntEnum):
    KEY = 0
    BUFFER = auto()
    EXAMPLE = auto()  # an array with the right dtype and shape


class _Result(IntEnum):
    SHAPE = 0  # this and the next are the arguments of `np.empty`
    DTYPE = auto()
    KEY = auto()  # 0 for a result in a list


ArrayType: TypeAlias = tuple[tuple[int, ...], DType]


class Table(np.ndarray[tuple[int], np.dtype[np.int64]]):
    """Keeps alive the objects whose addresses it holds."""

    objects: list[object]


def table(form: CallForm, results: Sequence[ArrayType], context: Array, kept_alive: object) -> Table:
    objects = [kept_alive]

    def address(x: object) -> int:
        objects.append(x)
        return id(x)

    buffers = {position: index for index, position in enumerate(form.passed)}
    words = [len(form.guards), len(form.keys), len(results), len(buffers), 0]
    words += map(address, (context, None, dict, np.ndarray, np.empty))
    words += (address(x) for guard in form.guards for x in guard)
    for position, (key, x) in enumerate(zip(form.keys, form.arguments)):
        example = np.broadcast_to(np.zeros((), x.dtype), x.shape)
        words += address(key), buffers.get(position, _UNUSED), address(example)
    for position, (shape, dtype) in enumerate(results):
        key_address = 0 if form.result_keys is None else address(form.result_keys[position])
        words += address(shape), address(dtype), key_address
    result = np.array(words, I64).view(Table)
    result.objects = objects
    return result


def _is_like(x: k.Pointer, example: k.Pointer) -> k.Number:
    """Whether the array `x` is contiguous and aligned, with the dtype and shape of `example`."""
    rank = api.array_int(x, ArrayField.RANK)
    is_plain = (api.array_int(x, ArrayField.FLAGS) & api.CONTIGUOUS_AND_ALIGNED).eq(api.CONTIGUOUS_AND_ALIGNED)
    has_dtype = x[ArrayField.DTYPE].eq(example[ArrayField.DTYPE])
    is_like = k.Variable(is_plain & has_dtype & rank.eq(api.array_int(example, ArrayField.RANK)))
    sizes, needed = (array.address(ArrayField.SHAPE, I64) for array in (x, example))
    with k.when(is_like.value):
        for axis in k.loop(rank):
            is_like.value = is_like.value & sizes[axis].eq(needed[axis])
    return is_like.value


def _collected(arrays: k.Pointer, count: k.Number, rows: k.Pointer) -> k.Pointer:
    """The results as a list or a dict, which takes them over."""
    is_list, collection = rows[_Result.KEY].eq(0), k.Variable(k.null().cast(I64))
    with k.when(is_list):
        collection.value = k.call("PyList_New", 0, returns=OBJECT)
    with k.otherwise():
        collection.value = k.call("PyDict_New", returns=OBJECT)
    has_failed = k.Variable(collection.value.is_null())
    for i in k.loop(count):
        with k.when(~has_failed.value & is_list):
            has_failed.value = k.call("PyList_Append", collection.value, arrays.address(i), returns=I32).ne(0)
        with k.when(~has_failed.value & ~is_list):
            key = (rows + i * len(_Result)).address(_Result.KEY)
            has_failed.value = k.call("PyDict_SetItem", collection.value, key, arrays.address(i), returns=I32).ne(0)
        api.release(arrays.address(i))
    with k.when(has_failed.value, likely=False):
        api.release(collection.value)
        k.return_(k.null())
    return collection.value


def _check_guards(head: k.Pointer, fail: Callable[[k.Pointer], object]) -> None:
    """Calls `fail` with what to answer: None if a guard does not hold, or null if an exception is set."""
    for i in k.loop(head[_Head.GUARDS]):
        row = head + len(_Head) + i * len(_Guard)
        x = k.call("PyObject_GetAttr", row.address(_Guard.OWNER), row.address(_Guard.NAME), returns=OBJECT)
        with k.when(x.is_null(), likely=False):
            fail(x)
        api.release(x)
        with k.when(x.as_integer().ne(row[_Guard.VALUE]), likely=False):
            fail(head.address(_Head.NONE, I64))


def _return_borrowed(x: k.Pointer) -> None:
    k.call("Py_IncRef", x)
    k.return_(x)


def functions() -> list[k.Function]:
    """The Python method `table.shortcut(inputs)`, and what it calls."""
    return [_without_gil(), _under_gil(_UNDER_GIL)] if api.IS_FREE_THREADED else [_under_gil(SHORTCUT)]


def _without_gil() -> k.Function:
    """Lets one caller in at a time, and drops its results if a variable was written meanwhile."""
    with k.function(SHORTCUT, [OBJECT, OBJECT], OBJECT) as shortcut:
        owner, values = shortcut.parameters
        head = owner.address(ArrayField.DATA, I64)
        none, is_in_use = head.address(_Head.NONE, I64), head + int(_Head.IS_IN_USE)
        with k.when(values[api.TYPE].ne(head[_Head.DICT])):
            _return_borrowed(none)
        with k.when(is_in_use.atomic("exchange", 1).ne(0)):
            _return_borrowed(none)
        # The copy keeps the inputs alive, whatever another thread does to the caller's dict.
        copy = k.call("PyDict_Copy", values, returns=OBJECT)
        answer = k.Variable(copy)
        with k.when(~copy.is_null()):
            answer.value = k.call(_UNDER_GIL, owner, copy, returns=OBJECT)
            api.release(copy)
        # The pair keeps the program's loads before those of the versions. On AArch64 one exchange would not.
        is_in_use.atomic("store", 0)
        is_in_use.atomic("load")

        def fail(instead: k.Pointer) -> None:
            api.release(answer.value)
            _return_borrowed(instead)

        with k.when(~answer.value.is_null()):
            _check_guards(head, fail)  # A writer changes the version first.
        k.return_(answer.value)
    return shortcut


def _under_gil(name: str) -> k.Function:
    with k.function(name, [OBJECT, OBJECT], OBJECT) as shortcut:
        owner, values = shortcut.parameters
        head = owner.address(ArrayField.DATA, I64)
        inputs = head + len(_Head) + head[_Head.GUARDS] * len(_Guard)
        results = inputs + head[_Head.INPUTS] * len(_Input)
        buffers, arrays = k.stack_array(k.ADDRESS, MAX_ARRAYS + 1), k.stack_array(k.ADDRESS, MAX_ARRAYS)
        made, answer = k.Variable(0), k.Variable(head.address(_Head.NONE, I64))

        with k.escapable() as give_up:

            def need(condition: k.Number) -> None:
                with k.when(~condition, likely=False):
                    give_up()

            def fail(instead: k.Pointer) -> None:
                answer.value = instead
                give_up()

            need(values[api.TYPE].eq(head[_Head.DICT]))
            need(k.call("PyDict_Size", values, returns=I64).eq(head[_Head.INPUTS]))
            for i in k.loop(head[_Head.INPUTS]):
                row = inputs + i * len(_Input)
                x = k.call("PyDict_GetItem", values, row.address(_Input.KEY), returns=OBJECT)
                need(~x.is_null())
                need(x[api.TYPE].eq(head[_Head.NDARRAY]))
                need(_is_like(x, row.address(_Input.EXAMPLE, I64)))
                buffers[row[_Input.BUFFER]] = x.address(ArrayField.DATA)
            for i in k.loop(head[_Head.RESULTS]):
                arguments = results + i * len(_Result)
                x = k.call("PyObject_Vectorcall", head.address(_Head.EMPTY), arguments, 2, k.null(), returns=OBJECT)
                with k.when(x.is_null(), likely=False):
                    fail(x)  # the exception is set
                arrays[i], buffers[head[_Head.ARGUMENTS] + i], made.value = x, x.address(ArrayField.DATA), i + 1
            _check_guards(head, fail)
            context = head.address(_Head.CONTEXT).address(ArrayField.DATA, I64)
            need(k.call(context.address(Context.ENTRY), context, buffers, returns=I64).eq(Status.OK))
            k.return_(_collected(arrays, made.value, results))

        for i in k.loop(made.value):
            api.release(arrays.address(i))
        _return_borrowed(answer.value)
    return shortcut
