"""The native support that all programs of this process share: the thread pool, and the way in from Python."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable

from tensorkiln import target
from tensorkiln.backends import disk_cache
from tensorkiln.backends.cpu import jit, thread_pool
from tensorkiln.backends.cpu.abi import Context, Status, address_at, nanoseconds
from tensorkiln.backends.cpu.llvm_printer import print_module
from tensorkiln.dtypes import I32, I64, U8
from tensorkiln.formats.tensors import aligned_empty
from tensorkiln.kernels import loops as k
from tensorkiln.locks import Lock, forks_postponed

_CALL, _POLL = "tensorkiln_call", "tensorkiln_poll"
_BYTES, _WORDS = k.pointer_to(U8), k.pointer_to(I64)
# A NumPy array's data pointer follows the object header, which is fixed by NumPy's C ABI.
_ARRAY_DATA = object.__basicsize__ // 8
_METH_FASTCALL = 0x80
_NANOSECONDS_BETWEEN_SIGNAL_CHECKS = 50_000_000


def _release_gil(context: k.Pointer) -> None:
    context.cast(k.ADDRESS)[Context.THREAD_STATE] = k.call("PyEval_SaveThread", returns=_BYTES)


def _take_gil(context: k.Pointer) -> None:
    k.call("PyEval_RestoreThread", address_at(context, Context.THREAD_STATE))


def _call() -> k.Function:
    """The Python function `call(context, *arrays) -> status`, several times cheaper than a call through ctypes."""
    with k.function(_CALL, [_BYTES, _WORDS, I64], _BYTES) as function:
        _, objects, count = function.parameters
        context = address_at(address_at(objects, 0), _ARRAY_DATA, I64)
        buffers = (context + Context.BUFFERS).cast(k.ADDRESS)
        for i in k.loop(1, count):
            buffers[i - 1] = address_at(address_at(objects, i), _ARRAY_DATA)
        context[Context.NEXT_SIGNAL_CHECK] = 0
        _release_gil(context)
        status = k.call(address_at(context, Context.ENTRY), context, buffers, returns=I64)
        _take_gil(context)
        with k.when(status.eq(Status.INTERRUPTED)):
            k.return_(k.null())  # the signal handler's exception is already set
        k.return_(k.call("PyLong_FromLongLong", status, returns=_BYTES))
    return function


def _poll() -> k.Function:
    with k.function(_POLL, [_WORDS], I64) as function:
        (context,) = function.parameters
        now = nanoseconds()
        deadline, due = context[Context.DEADLINE], context[Context.NEXT_SIGNAL_CHECK]
        with k.when(deadline.ne(0) & (now > deadline)):
            k.return_(Status.TIMED_OUT)
        with k.when(now > due):
            context[Context.NEXT_SIGNAL_CHECK] = now + _NANOSECONDS_BETWEEN_SIGNAL_CHECKS
            with k.when(due.ne(0)):  # so that a short call never waits for the GIL
                _take_gil(context)
                failed = k.call("PyErr_CheckSignals", returns=I32).ne(0)
                _release_gil(context)
                with k.when(failed):
                    k.return_(Status.INTERRUPTED)
        k.return_(Status.OK)
    return function


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


class Host:
    def __init__(self) -> None:
        def build() -> bytes:
            text = print_module([*thread_pool.functions(), _call(), _poll()], target.host())
            return jit.object_code(text, target.host())

        code = disk_cache.fetch(disk_cache.key("host", repr(target.host())), build)
        self._library = jit.Library([code], [_CALL, _POLL, thread_pool.PARALLEL_FOR])
        self._pool = aligned_empty((thread_pool.POOL_WORDS,), I64)
        self._forget_threads()
        os.register_at_fork(after_in_child=self._forget_threads)
        self.fields = {
            Context.POOL: self._pool.ctypes.data,
            Context.PARALLEL_FOR: self._library.address(thread_pool.PARALLEL_FOR),
            Context.POLL: self._library.address(_POLL),
        }
        self._definition = _MethodDefinition(b"call", self._library.address(_CALL), _METH_FASTCALL)
        make = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCFunction_NewEx", ctypes.pythonapi))
        self.call: Callable[..., int] = make(ctypes.addressof(self._definition), None, None)
        # Workers run this code until the process ends, so not even the interpreter's shutdown may free it.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def _forget_threads(self) -> None:
        self._pool[...] = 0


_hosts: list[Host] = []
_lock = Lock()


def host() -> Host:
    if not _hosts:
        with forks_postponed(), _lock:
            if not _hosts:
                _hosts.append(Host())
    return _hosts[0]
