"""Counts what a request allocates outside compiled code against its `memory_limit`."""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Iterable
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import numpy as np

from tensorkiln.errors import ResourceExhaustedError

# Watching an array costs time, so one that is a smaller part of the limit than this is not counted.
_LEAST_COUNTED_SHARE = 2**-24


@cache
def machine_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def too_much(needed: int, limit: int) -> ResourceExhaustedError:
    return ResourceExhaustedError(f"the request needs {needed:,} bytes, but the memory limit is {limit:,}")


class Budget:
    """One request's limit, and the arrays that it has made and that something still refers to."""

    def __init__(self, limit: int | None) -> None:
        self.limit = limit or machine_bytes()
        self.least_counted = self.limit * _LEAST_COUNTED_SHARE
        self._used = 0
        self._watched: dict[int, weakref.ref[Any]] = {}

    def require(self, size: int) -> None:
        if self._used + size > self.limit:
            raise too_much(self._used + size, self.limit)

    def count(self, array: np.ndarray[Any, Any]) -> None:
        """`array` is new, and counts until it is freed."""
        if id(array) not in self._watched:
            size = array.nbytes + (sum(map(len, array.flat)) if array.dtype == object else 0)
            self.require(size)
            self._used += size
            self._watched[id(array)] = weakref.ref(array, partial(self._forget, id(array), size))

    def _forget(self, identity: int, size: int, reference: object) -> None:
        self._used -= size
        self._watched.pop(identity, None)

    def close(self) -> None:
        self._watched.clear()


current: ContextVar[Budget | None] = ContextVar("budget", default=None)


def require(size: int) -> None:
    """Call it before allocating `size` bytes, if data or an attribute decides that number."""
    (current.get() or Budget(None)).require(size)


def require_array(shape: Iterable[Any], dtype: Any) -> None:
    require(math.prod(map(int, shape)) * np.dtype(dtype).itemsize)
