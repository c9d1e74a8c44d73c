"""Runs an image in this process."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln import memory
from tensorkiln.backends.base import Executable
from tensorkiln.backends.cpu import abi, jit
from tensorkiln.backends.cpu.abi import Context, ListHeader, Status
from tensorkiln.backends.cpu.host import host
from tensorkiln.backends.cpu.image import Image
from tensorkiln.backends.recycling import MIN_RECYCLED_BYTES, Recycler
from tensorkiln.backends.weights import PreparedWeights
from tensorkiln.deadlines import timed_out
from tensorkiln.dtypes import I64, U8, Array
from tensorkiln.errors import OpError, ResourceExhaustedError
from tensorkiln.formats.tensors import aligned_empty
from tensorkiln.hlo import Computation, ListType, Origin, TensorType
from tensorkiln.hlo.evaluator import check_failure
from tensorkiln.profiling import Profile, Work

_free = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(("free", ctypes.CDLL(None)))


def _header(records: Array, offset: int) -> Array:
    return records[offset : offset + 8 * len(ListHeader)].view(I64)


def _free_lists(records: Array, offsets: Sequence[int]) -> None:
    for offset in offsets:
        _free(int(_header(records, offset)[ListHeader.DATA]))


@dataclass(frozen=True)
class Shared:
    """What the programs of one model have in common."""

    threads: int
    memory_limit: int
    weights: PreparedWeights
    recycler: Recycler
    profile: Profile | None


class _Workspace:
    """The context of one call at a time. It has an arena of its own only if that is small."""

    def __init__(self, image: Image, fields: dict[Context, int], buffer_count: int, kept_alive: object) -> None:
        self.kept_alive = kept_alive
        self.arena = aligned_empty((image.arena_bytes if image.arena_bytes < MIN_RECYCLED_BYTES else 0,), U8)
        self.records = np.zeros(image.record_bytes, U8)
        self.context = np.zeros(Context.BUFFERS + buffer_count, I64)
        own = {Context.ARENA: self.arena.ctypes.data, Context.RECORDS: self.records.ctypes.data}
        for field, value in (fields | own).items():
            self.context[field] = value
        if image.list_headers:
            weakref.finalize(self, _free_lists, self.records, image.list_headers).atexit = False

    def stacked(self, offset: int, element: TensorType) -> Array:
        header = _header(self.records, offset)
        result = np.empty((header[ListHeader.LENGTH], *element.shape), element.dtype)
        ctypes.memmove(result.ctypes.data, int(header[ListHeader.DATA]), result.nbytes)
        return result


def _reporting(executable: Executable, image: Image, timers: Array, profile: Profile) -> Executable:
    works = [Work(*fields) for fields in image.timed]

    def run(arguments: Sequence[Array], deadline: float | None) -> list[Array]:
        timers.fill(0)
        results = executable(arguments, deadline)
        profile.add((work, nanoseconds / 1e9, runs) for work, (nanoseconds, runs) in zip(works, timers.tolist()))
        return results

    return run


class CpuProgram:
    def __init__(self, image: Image, entry: Computation, shared: Shared) -> None:
        self._image, self._shared = image, shared
        self._results = [x.type for x in entry.results]
        self._buffer_count = len(entry.parameters) + len(entry.results)
        needed = image.arena_bytes + sum(type.nbytes for type in self._results if isinstance(type, TensorType))
        if needed > shared.memory_limit:
            raise memory.too_much(needed, shared.memory_limit)
        self._list_budget = min(shared.memory_limit - needed, 1 << 61)
        self._library = jit.Library(image.objects, [abi.ENTRY])

    def bind(self, weights: Sequence[Array], identities: Sequence[Hashable]) -> Executable:
        prepared = self._shared.weights.prepare(self._image.weights, weights, identities)
        table = np.array([x.ctypes.data for x in prepared], np.uint64)
        timers = np.zeros((len(self._image.timed), 2), I64)
        fields = host().fields | {
            Context.TIMERS: timers.ctypes.data,
            Context.WEIGHTS: table.ctypes.data,
            Context.THREADS: self._shared.threads,
            Context.LIST_BUDGET: self._list_budget,
            Context.ENTRY: self._library.address(abi.ENTRY),
        }
        tensors = [type for type in self._results if isinstance(type, TensorType)]
        layouts = [(type.shape, type.dtype) for type in tensors]
        lists = [(i, type.element) for i, type in enumerate(self._results) if isinstance(type, ListType)]
        call, recycled = host().call, self._shared.recycler.empty
        empty = recycled if any(type.nbytes >= MIN_RECYCLED_BYTES for type in tensors) else np.empty
        borrowed_bytes = self._image.arena_bytes if self._image.arena_bytes >= MIN_RECYCLED_BYTES else 0
        idle: list[_Workspace] = []

        def run(arguments: Sequence[Array], deadline: float | None) -> list[Array]:
            try:
                workspace = idle.pop()
            except IndexError:
                workspace = _Workspace(self._image, fields, self._buffer_count, (prepared, table))
            if borrowed_bytes:
                arena = recycled((borrowed_bytes,), U8)
                workspace.context[Context.ARENA] = arena.ctypes.data
            results = [empty(shape, dtype) for shape, dtype in layouts]
            if deadline is None:
                status = call(workspace.context, *arguments, *results)
            else:
                workspace.context[Context.DEADLINE] = max(int(min(deadline, 9e9) * 1e9), 1)
                status = call(workspace.context, *arguments, *results)
                workspace.context[Context.DEADLINE] = 0
            if status:
                raise self._failure(status, workspace)  # and the workspace goes, with lists that may be huge
            for index, element in lists:
                results.insert(index, workspace.stacked(self._image.result_headers[index], element))
            idle.append(workspace)
            return results

        return _reporting(run, self._image, timers, self._shared.profile) if self._shared.profile else run

    def _failure(self, status: int, workspace: _Workspace) -> OpError:
        if status == Status.TIMED_OUT:
            return timed_out()
        if status == Status.OUT_OF_MEMORY:
            return ResourceExhaustedError(f"the request's lists need more than the {self._list_budget:,} bytes left")
        error, message, origin, dtypes = self._image.checks[status - 1]
        shown = [np.ndarray((), dtype, workspace.records.data, 8 * i) for i, dtype in enumerate(dtypes)]
        return check_failure(error, message, Origin(*origin) if origin else None, shown)
