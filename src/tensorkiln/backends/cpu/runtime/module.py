"""Runs an image in this process."""

from __future__ import annotations

import ctypes
import itertools
import struct
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, cast

import numpy as np

from tensorkiln.backends.base import CallForm, Executable, Shortcut, SizeValues
from tensorkiln.backends.cpu import abi
from tensorkiln.backends.cpu.abi import Context, Status
from tensorkiln.backends.cpu.image import Image
from tensorkiln.backends.cpu.runtime import shortcuts
from tensorkiln.backends.cpu.runtime.host import host
from tensorkiln.backends.cpu.runtime.host_calls import Caller
from tensorkiln.backends.cpu.runtime.library import Library
from tensorkiln.backends.cpu.runtime.shortcuts import ArrayType
from tensorkiln.backends.cpu.runtime.thread_pool import MAX_THREADS
from tensorkiln.backends.device_arrays import Tensor, on_host
from tensorkiln.backends.lists import HEADER_BYTES, ListHeader
from tensorkiln.backends.recycling import MIN_RECYCLED_BYTES, Recycler
from tensorkiln.backends.weights import PreparedWeights
from tensorkiln.dtypes import I64, STRING, U8, U64, Array, DType
from tensorkiln.errors import OpError, ResourceExhaustedError
from tensorkiln.hlo import TensorType
from tensorkiln.hlo.host_calls import HostFunctions
from tensorkiln.hlo.size_functions import size_function
from tensorkiln.hlo.sizes import covering, power_of_two, value_of
from tensorkiln.hlo.types import holds
from tensorkiln.support import libc, memory
from tensorkiln.support.buffers import aligned_empty
from tensorkiln.support.deadlines import timed_out
from tensorkiln.support.locks import cached_property
from tensorkiln.support.profiling import Profile
from tensorkiln.support.records import dataclass

MAX_FRAMES = 512
_BRIEF_CYCLES = 100_000  # for which a shortcut may keep the GIL
# What lists and strings keep from one call to the next is lost to the next call's budget.
_MAX_KEPT_BYTES, _MAX_KEPT_SHARE = 64 << 20, 1 / 16
_MUCH_SMALLER = 8  # than the call before it, a call is taken for a sign that the other was an exception
# Looking up an enum's member takes longer than writing the word.
_ARENA, _THREAD_MEMORY, _THREAD_BYTES, _LIST_BUDGET = map(
    int, (Context.ARENA, Context.THREAD_MEMORY, Context.THREAD_BYTES, Context.LIST_BUDGET)
)


def _header(records: Array, offset: int) -> Array:
    return records[offset : offset + HEADER_BYTES].view(I64)


def _free_lists(records: Array, offsets: Sequence[int]) -> None:
    for offset in offsets:
        header = _header(records, offset)
        data, header[:] = int(header[ListHeader.DATA]), 0
        libc.free(data)


def _free_heap(context: Array) -> None:
    chunk = int(context[Context.HEAP_CHUNK])
    context[[Context.HEAP_CHUNK, Context.HEAP_USED, Context.HEAP_BYTES]] = 0
    libc.free(chunk)


def _stored_dtype(dtype: DType) -> DType:
    return U64 if dtype == STRING else dtype


@dataclass(frozen=True)
class Shared:
    """What the modules of one model have in common."""

    threads: int
    memory_limit: int
    weights: PreparedWeights
    recycler: Recycler
    profile: Profile | None


class _Frame(NamedTuple):
    """All that follows from the sizes of a call."""

    sizes: SizeValues
    tensors: list[ArrayType]  # the results that do not grow
    threads_offset: int  # in the arena
    thread_bytes: int
    arena_bytes: int
    nbytes: int  # with the results
    list_budget: int
    allocate: Callable[..., Array]


class _Workspace:
    """The context of one call at a time. It has an arena of its own only if that is small."""

    def __init__(self, image: Image, fields: dict[Context, int], symbols: int) -> None:
        self.frame: _Frame | None = None
        self._sizes, self._pack = np.zeros(symbols, I64), struct.Struct(f"{symbols}q").pack_into
        self.arena = np.empty(0, U8)
        self.records = np.zeros(image.record_bytes, U8)
        self.context = np.zeros(Context.BUFFERS + image.buffer_count, I64)
        self._words = self.context.data  # which is quicker than the array for single words
        own = {Context.RECORDS: self.records.ctypes.data, Context.SIZES: self._sizes.ctypes.data}
        for field, value in (fields | own).items():
            self._words[field] = value
        self._arena_address = 0
        if image.string_arguments is not None:
            weakref.finalize(self, _free_heap, self.context).atexit = False
        if image.list_headers:
            weakref.finalize(self, _free_lists, self.records, image.list_headers).atexit = False

    def use_frame(self, frame: _Frame) -> None:
        words = self._words
        # The lists keep what they took in earlier calls.
        words[_LIST_BUDGET] += frame.list_budget - (self.frame.list_budget if self.frame else 0)
        words[_THREAD_BYTES] = frame.thread_bytes
        self._pack(self._sizes.data, 0, *frame.sizes)
        if frame.arena_bytes < MIN_RECYCLED_BYTES:
            if frame.arena_bytes > len(self.arena):
                self.arena = aligned_empty((power_of_two(frame.arena_bytes),), U8)
                self._arena_address = self.arena.ctypes.data
            self.use_arena(self._arena_address, frame)
        self.frame = frame

    def limit_kept_memory(self, image: Image, frame: _Frame) -> None:
        """Frees the lists and the strings' heap, if they have grown large."""
        context, budget = self.context, frame.list_budget
        if budget - self._words[_LIST_BUDGET] > min(_MAX_KEPT_BYTES, budget * _MAX_KEPT_SHARE):
            _free_lists(self.records, image.list_headers)
            _free_heap(context)
            context[Context.LIST_BUDGET] = budget

    def use_arena(self, address: int, frame: _Frame) -> None:
        self._words[_ARENA], self._words[_THREAD_MEMORY] = address, address + frame.threads_offset

    def copied_result(self, image: Image, index: int, sizes: SizeValues) -> Array:
        address, shape, dtype = image.grown_result(index, self.records, sizes)
        result = np.empty(shape, _stored_dtype(dtype))
        ctypes.memmove(result.ctypes.data, address, result.nbytes)
        return result


class CpuModule:
    def __init__(
        self, image: Image, shared: Shared, cache_key: str | None = None, functions: HostFunctions | None = None
    ) -> None:
        self.image, self.shared, self.cache_key, self.functions = image, shared, cache_key, functions or {}
        self.frames: dict[SizeValues, _Frame] = {}
        fixed = [cast(TensorType, x) for i, x in enumerate(image.results) if i not in image.result_headers]
        threads_bytes = min(shared.threads, MAX_THREADS) * image.thread_bytes
        totals = [image.arena_bytes, image.thread_bytes, image.arena_bytes + threads_bytes]
        totals += [sum(x.nbytes for x in fixed), covering(x.nbytes for x in fixed)]
        self._evaluate = size_function([*totals, *(size for x in fixed for size in x.shape)])
        ends = [*itertools.accumulate((len(x.shape) for x in fixed), initial=len(totals))]
        self._results = [(slice(*span), _stored_dtype(x.dtype)) for x, span in zip(fixed, itertools.pairwise(ends))]

    @cached_property
    def library(self) -> Library:
        assert self.image.code
        return Library(self.image.code)

    def new_frame(self, sizes: SizeValues) -> _Frame:
        """Python's ints cannot overflow, so a call that is too large is refused here, before any code sees it."""
        shared, values = self.shared, self._evaluate(sizes)
        offset, thread_bytes, arena_bytes, result_bytes, most_bytes = values[:5]
        if (needed := arena_bytes + result_bytes) > shared.memory_limit:
            raise memory.limit_exceeded(needed, shared.memory_limit)
        tensors = [(values[span], dtype) for span, dtype in self._results]
        allocate = shared.recycler.empty if most_bytes >= MIN_RECYCLED_BYTES else np.empty
        budget = min(shared.memory_limit - needed, 1 << 61)
        if len(self.frames) >= MAX_FRAMES:
            self.frames.clear()
        frame = self.frames[sizes] = _Frame(sizes, tensors, offset, thread_bytes, arena_bytes, needed, budget, allocate)
        return frame

    def bind(self, weights: Sequence[Tensor], identities: Sequence[Hashable]) -> Executable:
        prepared = self.shared.weights.prepare(self.image.weights, list(map(on_host, weights)), identities)
        return _Profiled(self, prepared) if self.shared.profile else _Bound(self, prepared)


class _Bound(Executable):
    def __init__(self, module: CpuModule, weights: list[Array]) -> None:
        self._module, self._weights, self._frames = module, weights, module.frames
        self._table = np.array([x.ctypes.data for x in weights], np.uint64)
        self._timers = np.zeros((len(module.image.timed), 2), I64)
        self._fields = host().fields | {
            Context.TIMERS: self._timers.ctypes.data,
            Context.WEIGHTS: self._table.ctypes.data,
            Context.THREADS: module.shared.threads,
            Context.ENTRY: module.library.address(abi.ENTRY),
        }
        self._host, self._call, self._recycler = host(), host().call, module.shared.recycler
        self._idle: list[_Workspace] = []
        self._string_results = [i for i, type in enumerate(module.image.results) if holds(type, STRING)]
        self._grows = bool(module.image.list_headers) or module.image.string_arguments is not None

    def __call__(self, arguments: Sequence[Tensor], deadline: float | None, sizes: SizeValues = ()) -> list[Tensor]:
        frame = self._frames.get(sizes) or self._module.new_frame(sizes)
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = _Workspace(self._module.image, self._fields, len(sizes))
        if (last := workspace.frame) is not frame:
            if last and last.nbytes > _MUCH_SMALLER * frame.nbytes:
                self._recycler.trim()
            workspace.use_frame(frame)
        arena = self._recycler.take_arena(frame.arena_bytes) if frame.arena_bytes >= MIN_RECYCLED_BYTES else None
        if arena:
            workspace.use_arena(arena.address, frame)
        run = self._run_numbers if self._module.image.string_arguments is None else self._run_with_strings
        try:
            # If it fails, the workspace goes, with lists that may be huge.
            results = run(workspace, frame, arguments, deadline, sizes)
        finally:
            if arena:
                self._recycler.give_back(arena)
        if self._grows:
            workspace.limit_kept_memory(self._module.image, frame)
        self._idle.append(workspace)
        return results

    def _run_numbers(
        self,
        workspace: _Workspace,
        frame: _Frame,
        arguments: Sequence[Tensor],
        deadline: float | None,
        sizes: SizeValues,
    ) -> list[Tensor]:
        results: list[Tensor] = [frame.allocate(shape, dtype) for shape, dtype in frame.tensors]
        if deadline is None:
            status = self._call(workspace.context, *arguments, *results)
        else:
            workspace.context[Context.DEADLINE] = max(int(min(deadline, 9e9) * 1e9), 1)
            status = self._call(workspace.context, *arguments, *results)
            workspace.context[Context.DEADLINE] = 0
        if status:
            raise self._failure(status, workspace, frame)
        image = self._module.image
        for index in image.result_headers:
            results.insert(index, workspace.copied_result(image, index, sizes))
        return results

    def _run_with_strings(
        self,
        workspace: _Workspace,
        frame: _Frame,
        arguments: Sequence[Tensor],
        deadline: float | None,
        sizes: SizeValues,
    ) -> list[Tensor]:
        image, passed, written = self._module.image, list(arguments), []
        assert image.string_arguments is not None
        for position, is_ref in image.string_arguments.items():
            # The copy keeps the strings alive, whatever another thread does to the array.
            passed[position] = strings = cast(Array, arguments[position]).copy()
            if is_ref:
                passed[position] = handles = np.frombuffer(bytearray(strings.tobytes()), U64)
                written.append((cast(Array, arguments[position]), strings, handles))
        if image.host_calls:
            limits = deadline, self._module.shared.memory_limit, frame.list_budget
            caller = Caller(self._host, image.host_calls, self._module.functions, workspace.context, *limits)
            workspace.context[Context.HOST_CALLER] = id(caller)
        try:
            results = self._run_numbers(workspace, frame, passed, deadline, sizes)
            for index in self._string_results:
                results[index] = self._host.strings_of(cast(Array, results[index]))
            return results
        finally:
            for ref, _, handles in written:
                ref[...] = self._host.strings_of(handles).reshape(ref.shape)
            self._host.release_strings(workspace.context)

    def shortcut(self, form: CallForm) -> Shortcut | None:
        image = self._module.image
        if (
            image.cost is None
            or image.string_arguments is not None
            or sum(value_of(size, form.sizes) * factor for size, factor in image.cost) > _BRIEF_CYCLES
        ):
            return None
        frame, most_results = self._module.new_frame(form.sizes), shortcuts.MAX_ARRAYS - len(form.passed)
        if frame.arena_bytes >= MIN_RECYCLED_BYTES or not 0 < len(frame.tensors) <= most_results:
            return None
        workspace = _Workspace(image, self._fields, len(form.sizes))
        workspace.use_frame(frame)
        workspace.context[Context.NEXT_SIGNAL_CHECK] = np.iinfo(I64).max  # which would wait for the GIL that it holds
        return cast(
            Shortcut,
            self._host.shortcut.bound_to(shortcuts.table(form, frame.tensors, workspace.context, (self, workspace))),
        )

    def _failure(self, status: int, workspace: _Workspace, frame: _Frame) -> OpError:
        if status == Status.TIMED_OUT:
            return timed_out()
        if status == Status.OUT_OF_MEMORY:
            needs = "the request's lists, strings, tables and sizes that come from data need"
            return ResourceExhaustedError(f"{needs} more than the {frame.list_budget:,} bytes left")
        check = self._module.image.checks[status - 1]
        shown = [np.ndarray((), _stored_dtype(x), workspace.records.data, 8 * i) for i, x in enumerate(check.dtypes)]
        strings_of = self._host.strings_of
        return check.failure([strings_of(x) if dtype == STRING else x for x, dtype in zip(shown, check.dtypes)])


class _Profiled(_Bound):
    def __call__(self, arguments: Sequence[Tensor], deadline: float | None, sizes: SizeValues = ()) -> list[Tensor]:
        self._timers.fill(0)
        results = super().__call__(arguments, deadline, sizes)
        profile, timed = self._module.shared.profile, zip(self._module.image.timed, self._timers.tolist())
        assert profile
        late = self._idle[-1].records.view(I64)[self._module.image.late_sizes].tolist()
        profile.add((work.at(sizes, late), nanoseconds / 1e9, runs) for work, (nanoseconds, runs) in timed)
        return results

    def shortcut(self, form: CallForm) -> None:
        return None
