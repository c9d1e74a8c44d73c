"""Python's side of a program's host calls.

The program hands over a table of 64-bit words: the call's number; the address of each operand and of each result's box;
the operands' and the results' sizes; and the address of each unknown size.
"""

from __future__ import annotations

import ctypes
import math
import time
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from tensorkiln.backends.cpu import lists
from tensorkiln.backends.cpu.abi import Context, Status
from tensorkiln.backends.cpu.kernels import services, text
from tensorkiln.backends.cpu.runtime.python_api import ArrayField
from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import I64, STRING, U8, U64, Array, DType
from tensorkiln.errors import ResourceExhaustedError
from tensorkiln.hlo.host_calls import CallSite, HostFunctions
from tensorkiln.support import memory
from tensorkiln.support.deadlines import timed_out
from tensorkiln.support.locks import pause_for_fork

if TYPE_CHECKING:
    from tensorkiln.backends.cpu.runtime.host import Host

FILL_BOX, _ADOPT = "tensorkiln_fill_box", "tensorkiln_adopt_strings"
# (context, header, array, bytes, whether it holds strings) -> status
FillBox = ctypes.PYFUNCTYPE(
    ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.py_object, ctypes.c_int64, ctypes.c_int64
)

_WORDS = k.pointer_to(I64)
_Table = ctypes.POINTER(ctypes.c_int64)


def _adopt() -> k.Function:
    """Copies Python's strings to the call's heap, where they count against the limit and a loop collects them."""
    with k.function(_ADOPT, [_WORDS, k.pointer_to(U64), I64]) as function:
        context, strings, count = function.parameters
        with services.provided(lambda: context):
            heap = text.Heap()
            for i in k.loop(count):
                strings[i] = heap.join(text.read(strings, i))
    return function


def _fill_box() -> k.Function:
    with k.function(FILL_BOX, [_WORDS, k.pointer_to(U8), _WORDS, I64, I64], I64) as function:
        context, header, array, size, has_strings = function.parameters

        def stop_if(status: k.Number) -> None:
            with k.when(status.ne(Status.OK)):
                k.return_(status)

        box = lists.List(header, 1, context, stop_if, k.Variable(0))
        box.fill(array.address(ArrayField.DATA), size)
        with k.when(has_strings.ne(0)):
            k.call(_ADOPT, context, box.item(0).cast(U64), size // STRING.itemsize)
        k.return_(context[Context.KERNEL_STATUS])
    return function


def functions() -> list[k.Function]:
    return [lists.reserve_function(), _adopt(), _fill_box()]


class Caller:
    """Serves the host calls of one run of a program. Each may take `room` bytes while it works."""

    def __init__(
        self,
        host: Host,
        sites: list[CallSite],
        functions: HostFunctions,
        context: Array,
        deadline: float | None,
        limit: int,
        room: int,
    ) -> None:
        self._host, self._sites, self._functions, self._context = host, sites, functions, context.ctypes.data
        self._deadline, self._limit, self._room = deadline, limit, room

    def __call__(self, address: int) -> None:
        self._check_deadline()
        pause_for_fork()
        table = ctypes.cast(address, _Table)
        site = self._sites[table[0]]
        operands, boxes = len(site.takes), len(site.gives)
        start = 1 + operands + boxes
        stop = start + sum(rank for _, rank in (*site.takes, *site.gives))
        addresses, sizes = table[1:start], iter(table[start:stop])
        budget = memory.Budget(self._limit, used=self._limit - self._room)
        arrays = [self._copy(at, [*islice(sizes, rank)], dtype) for at, (dtype, rank) in zip(addresses, site.takes)]
        shapes = [[*islice(sizes, rank)] for _, rank in site.gives]
        with np.errstate(all="ignore"), budget.applied():
            results, unknown = site.run(self._functions[site.target], arrays, shapes)
        for header, result in zip(addresses[operands:], results):
            dense = np.asarray(result, order="C")
            if self._host.fill_box(self._context, header, dense, dense.nbytes, dense.dtype == STRING):
                message = f"its results need more than is left of the memory limit of {self._limit:,} bytes"
                raise ResourceExhaustedError(message, node=site.origin)
        for at, size in zip(table[stop : stop + len(unknown)], unknown):
            ctypes.c_int64.from_address(at).value = size
        self._check_deadline()

    def _copy(self, address: int, shape: list[int], dtype: DType) -> Array:
        """A view would not do: a custom op or a traceback may keep it for longer than the program keeps its memory."""
        array = np.empty(shape, U64 if dtype == STRING else dtype)
        if math.prod(shape):
            ctypes.memmove(array.ctypes.data, address, array.nbytes)
        return self._host.strings_of(array) if dtype == STRING else array

    def _check_deadline(self) -> None:
        if self._deadline is not None and time.monotonic() > self._deadline:
            raise timed_out()
