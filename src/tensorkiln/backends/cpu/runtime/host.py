"""The native support that all programs of this process share: the thread pool, and the way in from Python."""

from __future__ import annotations

import ctypes
import marshal
import os

import numpy as np

from tensorkiln.backends import disk_cache
from tensorkiln.backends.cpu.abi import Context, Status, nanoseconds
from tensorkiln.backends.cpu.runtime import host_calls, shortcuts, string_heap, thread_pool
from tensorkiln.backends.cpu.runtime import python_api as api
from tensorkiln.backends.cpu.runtime.library import Library
from tensorkiln.backends.cpu.runtime.python_api import ArrayField
from tensorkiln.backends.disk_cache import DiskCache
from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import I32, I64, STRING, U8, Array
from tensorkiln.support import target
from tensorkiln.support.buffers import aligned_empty
from tensorkiln.support.locks import Lock, forks_postponed, pause_for_fork

_CALL, _POLL, _HOST_CALL = "tensorkiln_call", "tensorkiln_poll", "tensorkiln_host_call"
_BYTES, _WORDS = k.pointer_to(U8), k.pointer_to(I64)
_NANOSECONDS_BETWEEN_SIGNAL_CHECKS = 50_000_000


def _release_gil(context: k.Pointer) -> None:
    context.cast(k.ADDRESS)[Context.THREAD_STATE] = k.call("PyEval_SaveThread", returns=_BYTES)


def _take_gil(context: k.Pointer) -> None:
    k.call("PyEval_RestoreThread", context.address(Context.THREAD_STATE))


def _call() -> k.Function:
    """The Python function `call(context, *arrays) -> status`, several times cheaper than a call through ctypes."""
    with k.function(_CALL, [_BYTES, _WORDS, I64], _BYTES) as function:
        _, objects, count = function.parameters
        context = objects.address(0).address(ArrayField.DATA, I64)
        buffers = (context + Context.BUFFERS).cast(k.ADDRESS)
        for i in k.loop(1, count):
            buffers[i - 1] = objects.address(i).address(ArrayField.DATA)
        context[Context.NEXT_SIGNAL_CHECK] = 0
        _release_gil(context)
        status = k.call(context.address(Context.ENTRY), context, buffers, returns=I64)
        _take_gil(context)
        with k.when(status.eq(Status.INTERRUPTED)):
            k.return_(k.null())  # The exception of the signal handler or the host call is already set.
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
                failed = k.Variable(k.call("PyErr_CheckSignals", returns=I32).ne(0))
                with k.when(~failed.value):
                    result = k.call("PyObject_CallNoArgs", context.address(Context.PAUSE_FOR_FORK), returns=_WORDS)
                    failed.value = result.is_null()
                    api.release(result)
                _release_gil(context)
                with k.when(failed.value):
                    k.return_(Status.INTERRUPTED)
        k.return_(Status.OK)
    return function


def _host_call() -> k.Function:
    with k.function(_HOST_CALL, [_WORDS, _WORDS], I64) as function:
        context, table = function.parameters
        _take_gil(context)
        address, failed = k.call("PyLong_FromVoidPtr", table, returns=_WORDS), k.Variable(k.constant(1))
        with k.when(~address.is_null()):
            result = k.call("PyObject_CallOneArg", context.address(Context.HOST_CALLER), address, returns=_WORDS)
            failed.value = k.convert(result.is_null(), I64)
            api.release(result)
            api.release(address)
        _release_gil(context)
        k.return_(failed.value * int(Status.INTERRUPTED))
    return function


def _build() -> bytes:
    # Imported here, so that a warm start does not load LLVM.
    from tensorkiln.backends.cpu.llvm import jit, linker, llvm_printer

    functions = [*thread_pool.functions(), _call(), _poll(), *shortcuts.functions(), *string_heap.functions()]
    functions += [_host_call(), *host_calls.functions()]
    machine = target.instruction_sets()[-1]
    code = jit.object_code(llvm_printer.print_module(functions, machine), machine)
    return marshal.dumps(linker.link([code], [function.name for function in functions]))


def _code(cache: DiskCache) -> bytes:
    key = disk_cache.key(repr((api.TYPE, api.IS_FREE_THREADED)))  # Several builds may share one copy of tensorkiln.
    return cache.fetch(key, [target.instruction_sets()[-1].cpu], "the support code for this Python", _build)


class Host:
    def __init__(self, cache: DiskCache) -> None:
        self._library = Library(marshal.loads(_code(cache)))
        self._pool, self._cpus = aligned_empty((thread_pool.POOL_WORDS,), I64), target.usable_cpus()
        self._forget_threads()
        os.register_at_fork(after_in_child=self._forget_threads)
        self.fields = {
            Context.POOL: self._pool.ctypes.data,
            Context.PARALLEL_FOR: self._library.address(thread_pool.PARALLEL_FOR),
            Context.POLL: self._library.address(_POLL),
            Context.PAUSE_FOR_FORK: id(pause_for_fork),
            Context.ALLOCATE: self._library.address(string_heap.ALLOCATE),
            Context.HASH_SECRET: int.from_bytes(os.urandom(8), signed=True),
            Context.HASH_SECRET_2: int.from_bytes(os.urandom(8), signed=True),
            Context.HOST_CALL: self._library.address(_HOST_CALL),
        }
        self.fill_box = host_calls.FillBox(self._library.address(host_calls.FILL_BOX))
        self._call = api.Method(b"call", self._library.address(_CALL), api.METH_FASTCALL)
        self.call = self._call.bound_to(None)
        self._release = api.Method(b"release_strings", self._library.address(string_heap.RELEASE), api.METH_O)
        self.release_strings = self._release.bound_to(None)
        self._convert = api.Method(b"to_objects", self._library.address(string_heap.TO_OBJECTS), api.METH_FASTCALL)
        self._to_objects = self._convert.bound_to(None)
        self._count = api.Method(b"count_bytes", self._library.address(string_heap.COUNT_OF_TYPE), api.METH_O)
        self.count_bytes = self._count.bound_to(bytes)
        self.shortcut = api.Method(b"shortcut", self._library.address(shortcuts.SHORTCUT), api.METH_O)
        # Workers run this code until the process ends, so not even the interpreter's shutdown may free it.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def strings_of(self, handles: Array) -> Array:
        """Makes an array of objects from a contiguous one of handles, while their call's strings are still there."""
        strings = np.empty(handles.shape, STRING)
        self._to_objects(handles.reshape(-1), strings.reshape(-1))
        return strings

    def _forget_threads(self) -> None:
        self._pool[...] = 0
        self._pool[thread_pool.CPUS] = self._cpus


_hosts: list[Host] = []
_lock = Lock()


def holds_only_bytes(objects: Array) -> bool:
    """Tells whether an array of objects is a tensor of strings as it is."""
    # Without the GIL, another thread could free an object while native code looks at it.
    if _hosts and not api.IS_FREE_THREADED:
        return bool(_hosts[0].count_bytes(objects.ravel()) == objects.size)
    return set(map(type, objects.flat)) <= {bytes}


def host(cache: DiskCache | None = None) -> Host:
    if not _hosts:
        with forks_postponed(), _lock:
            if not _hosts:
                _hosts.append(Host(cache or DiskCache()))
    elif cache and cache.named:
        _code(cache)  # A later process needs it there.
    return _hosts[0]
