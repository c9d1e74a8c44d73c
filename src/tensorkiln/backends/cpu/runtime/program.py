"""Runs an image in this process."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.backends.base import CallForm, Executable, Shortcut
from tensorkiln.backends.cpu import abi
from tensorkiln.backends.cpu.abi import Context, ListHeader, Status
from tensorkiln.backends.cpu.image import Image
from tensorkiln.backends.cpu.runtime import shortcuts
from tensorkiln.backends.cpu.runtime.host import host
from tensorkiln.backends.cpu.runtime.library import Library
from tensorkiln.backends.cpu.runtime.thread_pool import MAX_THREADS
from tensorkiln.backends.recycling import MIN_RECYCLED_BYTES, Recycler
from tensorkiln.backends.weights import PreparedWeights
from tensorkiln.dtypes import I64, U8, Array
from tensorkiln.errors import OpError, ResourceExhaustedError
from tensorkiln.hlo import Origin, TensorType
from tensorkiln.hlo.evaluator import check_failure
from tensorkiln.support import memory
from tensorkiln.support.buffers import aligned_empty
from tensorkiln.support.deadlines import timed_out
from tensorkiln.support.profiling import Profile, Work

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

    def __init__(self, image: Image, arena_bytes: int, fields: dict[Context, int]) -> None:
        self.arena = aligned_empty((arena_bytes if arena_bytes < MIN_RECYCLED_BYTES else 0,), U8)
        self.records = np.zeros(image.record_bytes, U8)
        self.context = np.zeros(Context.BUFFERS + image.buffer_count, I64)
        for field, value in (fields | {Context.RECORDS: self.records.ctypes.data}).items():
            self.context[field] = value
        self._threads_offset = image.arena_bytes
        self.use_arena(self.arena)
        if image.list_headers:
            weakref.finalize(self, _free_lists, self.records, image.list_headers).atexit = False

    def use_arena(self, arena: Array) -> None:
        start = arena.ctypes.data
        self.context[Context.ARENA], self.context[Context.THREAD_MEMORY] = start, start + self._threads_offset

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
    def __init__(self, image: Image, shared: Shared) -> None:
        self.image, self.shared = image, shared
        types = [TensorType(np.dtype(dtype), shape) for dtype, shape in image.results]
        self.tensors = [type for i, type in enumerate(types) if i not in image.result_headers]
        self.lists = [(i, type) for i, type in enumerate(types) if i in image.result_headers]
        self.arena_bytes = image.arena_bytes + min(shared.threads, MAX_THREADS) * image.thread_bytes
        needed = self.arena_bytes + sum(type.nbytes for type in self.tensors)
        if needed > shared.memory_limit:
            raise memory.too_much(needed, shared.memory_limit)
        self.list_budget = min(shared.memory_limit - needed, 1 << 61)
        assert image.code
        self.library = Library(image.code)

    def bind(self, weights: Sequence[Array], identities: Sequence[Hashable]) -> Executable:
        timers = np.zeros((len(self.image.timed), 2), I64)
        bound = _BoundProgram(self, self.shared.weights.prepare(self.image.weights, weights, identities), timers)
        return _reporting(bound, self.image, timers, self.shared.profile) if self.shared.profile else bound


class _BoundProgram:
    """A program with its weights."""

    def __init__(self, program: CpuProgram, weights: list[Array], timers: Array) -> None:
        self._program, self._weights = program, weights
        self._table = np.array([x.ctypes.data for x in weights], np.uint64)
        self._fields = host().fields | {
            Context.TIMERS: timers.ctypes.data,
            Context.WEIGHTS: self._table.ctypes.data,
            Context.THREADS: program.shared.threads,
            Context.THREAD_BYTES: program.image.thread_bytes,
            Context.LIST_BUDGET: program.list_budget,
            Context.ENTRY: program.library.address(abi.ENTRY),
        }
        self._tensors, self._lists = program.tensors, program.lists
        self._call, self._recycled = host().call, program.shared.recycler.empty
        has_large_result = any(type.nbytes >= MIN_RECYCLED_BYTES for type in self._tensors)
        self._empty: Callable[..., Array] = self._recycled if has_large_result else np.empty
        self._borrowed_bytes = program.arena_bytes if program.arena_bytes >= MIN_RECYCLED_BYTES else 0
        self._idle: list[_Workspace] = []

    def _new_workspace(self) -> _Workspace:
        return _Workspace(self._program.image, self._program.arena_bytes, self._fields)

    def __call__(self, arguments: Sequence[Array], deadline: float | None) -> list[Array]:
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = self._new_workspace()
        if self._borrowed_bytes:
            arena = self._recycled((self._borrowed_bytes,), U8)
            workspace.use_arena(arena)
        results = [self._empty(type.shape, type.dtype) for type in self._tensors]
        if deadline is None:
            status = self._call(workspace.context, *arguments, *results)
        else:
            workspace.context[Context.DEADLINE] = max(int(min(deadline, 9e9) * 1e9), 1)
            status = self._call(workspace.context, *arguments, *results)
            workspace.context[Context.DEADLINE] = 0
        if status:
            raise self._failure(status, workspace)  # and the workspace goes, with lists that may be huge
        for index, element in self._lists:
            results.insert(index, workspace.stacked(self._program.image.result_headers[index], element))
        self._idle.append(workspace)
        return results

    def shortcut(self, form: CallForm) -> Shortcut | None:
        is_small = not self._borrowed_bytes and 0 < len(self._tensors) <= shortcuts.MAX_ARRAYS - len(form.passed)
        if not (self._program.image.is_brief and is_small):
            return None
        workspace = self._new_workspace()
        return host().shortcut.bound_to(shortcuts.table(form, self._tensors, workspace.context, (self, workspace)))

    def _failure(self, status: int, workspace: _Workspace) -> OpError:
        if status == Status.TIMED_OUT:
            return timed_out()
        if status == Status.OUT_OF_MEMORY:
            budget = self._program.list_budget
            return ResourceExhaustedError(f"the request's lists need more than the {budget:,} bytes left")
        error, message, origin, dtypes = self._program.image.checks[status - 1]
        shown = [np.ndarray((), dtype, workspace.records.data, 8 * i) for i, dtype in enumerate(dtypes)]
        return check_failure(error, message, Origin(*origin) if origin else None, shown)
