"""Counts what a request allocates outside compiled code against its `memory_limit`."""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import SupportsInt

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import ResourceExhaustedError
from tensorkiln.support import cgroups

# Watching an array costs time, so one that is a smaller part of the limit than this is not counted.
_LEAST_COUNTED_SHARE = 2**-24
_ARRAY_OVERHEAD = 128
_STRING_OVERHEAD = 80  # what Python and NumPy take for one object, with its places in a list and an array


@cache
def machine_bytes() -> int:
    """Returns the memory that this process may use: the machine's, or its cgroup's limit."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(physical, cgroups.memory_limit() or physical)


def limit_exceeded(needed: int, limit: int) -> ResourceExhaustedError:
    """Makes the error for a request that needs more memory than its limit."""
    return ResourceExhaustedError(f"the request needs {needed:,} bytes, but the memory limit is {limit:,}")


def _owner(array: Array) -> Array:
    """Returns the array that owns the memory of a view."""
    return array.base if isinstance(array.base, np.ndarray) else array


class _Watch(weakref.ref[Array]):
    __slots__ = ("identity", "size")
    identity: int
    size: int


class Budget:
    """Tracks one request's live arrays against its memory limit. The `given` inputs do not count."""

    def __init__(self, limit: int | None, given: Iterable[object] = (), used: int = 0) -> None:
        self.limit = limit or machine_bytes()
        self.least_counted = self.limit * _LEAST_COUNTED_SHARE
        self._used = used
        self._watched: dict[int, object] = {id(_owner(x)): None for x in given if isinstance(x, np.ndarray)}
        # Filled by a built-in, since Python drops a Ctrl-C that comes while a weak reference's callback runs.
        self._freed: list[_Watch] = []

    def require(self, size: int) -> None:
        """Raises unless `size` more bytes fit in the limit."""
        self._forget_freed()
        if self._used + size > self.limit:
            raise limit_exceeded(self._used + size, self.limit)

    def count(self, result: Array) -> None:
        """Counts the memory of an op's result until it is freed. A constant is read-only, and is the model's."""
        array = _owner(result)
        self._forget_freed()
        if id(array) not in self._watched and result.flags.writeable:
            # A string counts each time it appears, as it would once joined to others.
            size = array.nbytes + (sum(map(len, result.flat)) if result.dtype is dtypes.STRING else 0)
            if size >= self.least_counted:
                self.require(size := size + _ARRAY_OVERHEAD)
                self._used += size
                watch = self._watched[id(array)] = _Watch(array, self._freed.append)
                watch.identity, watch.size = id(array), size

    def _forget_freed(self) -> None:
        while self._freed:
            watch = self._freed.pop()
            self._used -= watch.size
            del self._watched[watch.identity]

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Makes this the budget that `require` checks, until the block ends."""
        previous = _current.set(self)
        try:
            yield
        finally:
            _current.reset(previous)
            self._watched.clear()
            self._freed.clear()


_current: ContextVar[Budget | None] = ContextVar("budget", default=None)


def budget() -> Budget:
    """Returns the running request's budget, or else a fresh one for the machine's memory."""
    return _current.get() or Budget(None)


def require(size: int) -> None:
    """Raises unless `size` more bytes fit. Call it before an allocation whose size data or an attribute decides."""
    budget().require(size)


def require_array(shape: Iterable[SupportsInt], dtype: DType) -> None:
    require(math.prod(map(int, shape)) * dtype.itemsize)


def require_strings(number: int, size: int) -> None:
    """Asks for the memory of `number` strings of `size` bytes in all. Call it if they may far exceed the inputs."""
    require(number * _STRING_OVERHEAD + size)


def zeros(shape: Iterable[SupportsInt], dtype: DType) -> Array:
    """Allocates zeros or empty strings, after checking that they fit in the budget."""
    require_array(sizes := tuple(map(int, shape)), dtype)
    return dtypes.zeros(sizes, dtype)
