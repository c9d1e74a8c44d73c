"""Runs a function without Switch or Merge as one program, which is specialised on its inputs and cached."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from numpy import asarray, ndarray

from tensorkiln.backends.base import Accelerator, Backend, Program
from tensorkiln.backends.device_arrays import TENSORS
from tensorkiln.bridge.lowering import Lowered, lower, shapes_of, string_user
from tensorkiln.bridge.templates import OpenAxes, Template, lower_template
from tensorkiln.errors import UnimplementedError
from tensorkiln.graph.nodes import Function
from tensorkiln.hlo import Computation, Shape
from tensorkiln.ops.filters import OpFilter, cpu_filter
from tensorkiln.ops.resources import Resources, Variable
from tensorkiln.ops.symbolic import NotCompilableError
from tensorkiln.runtime.placement import OnHost, kept_results, only_steers
from tensorkiln.runtime.resizing import Resizer
from tensorkiln.runtime.specializations import Specialization
from tensorkiln.runtime.tiering import TieredProgram
from tensorkiln.support import collector, progress
from tensorkiln.support.deadlines import Grace
from tensorkiln.support.locks import cached_property

# The most specialisations that one function keeps. The one that was used longest ago goes first.
CACHE_SIZE = 64
# A function with more specialisations than this has shapes that keep changing.
_STEADY = 8
# Shapes that come this often in a row get a program of their own.
HOT_STREAK = 6
# The most combinations of ranks, types and variables for which one function shares programs between shapes.
_MAX_RESIZERS = 4
# A lone op or a cluster with fewer instructions than this is as quickly traced again as padded.
_LEAST_TO_RESIZE = 24
_LEAST_COMPILE_SECONDS = 0.1

# For each argument, its shape and dtype, or what stands for a resource.
Key = tuple[Any, ...]


class Programs:
    """What a model's programs share. With `native_only`, the evaluator never stands in for the backend.

    With an `accelerator`, programs run there, and the backend serves only what is placed on the host.
    """

    def __init__(
        self,
        resources: Resources,
        open_backend: Callable[[], Backend],
        *,
        accelerator: Accelerator | None = None,
        op_filter: OpFilter = cpu_filter,
        native_only: bool = False,
        memory_limit: int | None = None,
    ) -> None:
        self.resources, self.op_filter, self.native_only = resources, op_filter, native_only
        self._open_backend, self.memory_limit = open_backend, memory_limit
        self.accelerator, self._grace = accelerator, Grace()

    @cached_property
    def backend(self) -> Backend:
        return self._open_backend()

    @contextmanager
    def compiling(self) -> Iterator[None]:
        with collector.paused(), self._grace.granted(), progress.activity("Compiling"):
            yield

    def compile(self, computation: Computation) -> Program:
        with self.compiling():
            return self.backend.compile(computation)

    def runner(self, function: Function, *, lazy: bool = False, is_lone: bool = False) -> Runner:
        """A `lazy` runner, for a lone op or a cluster, takes strings and compiles only what proves worth it.

        On a GPU its results stay there. A lone op that the GPU declines runs on the host.
        """
        return Runner(self, function, lazy, is_lone)


class Runner:
    """Calls one function. Several threads may use it at once."""

    def __init__(self, programs: Programs, function: Function, lazy: bool, is_lone: bool) -> None:
        self._programs, self._function, self._lazy, self._is_lone = programs, function, lazy, is_lone
        self._cache: dict[Key, tuple[Specialization, ...]] = {}
        self._clock = itertools.count()
        self._resizers: dict[Hashable, Resizer] = {}
        self._streak: tuple[Hashable, int, int] = None, 0, 0  # a key, its calls in a row, and the time of the last
        self.compile_seconds = _LEAST_COMPILE_SECONDS
        self.memory_limit = math.inf if programs.memory_limit is None else programs.memory_limit

    @property
    def cached_count(self) -> int:
        return sum(map(len, self._cache.values()))

    def __call__(self, arguments: Sequence[Any], deadline: float | None = None) -> list[Any]:
        """Takes arrays and Variables. Returns new arrays, and the Variable itself for a reference or a handle.

        Raises NotCompilableError, before anything has run, if the function cannot be one program for these arguments.
        """
        if self._lazy:  # Host kernels may give views. A request's feeds are already contiguous.
            arguments = [asarray(x, order="C") if isinstance(x, ndarray) else x for x in arguments]
        key = tuple([(x.shape, x.dtype) if isinstance(x, TENSORS) else _key_of_resource(x) for x in arguments])
        while True:
            tried = self._cache.get(key, ())
            for specialization in tried:
                results = specialization.run(arguments, deadline)
                if results is not None:
                    specialization.last_used = next(self._clock)
                    return results
            resizer = None if tried or self._is_hot(key) else self._resizers.get(_family(key))
            if resizer and (results := resizer.run(key, arguments, deadline)) is not None:
                return results
            with self._programs.resources.lock, self._programs.compiling():
                if self._cache.get(key, ()) is tried:
                    self._specialize(key, arguments)

    def specialization(self, arrays: Sequence[ndarray]) -> Specialization | None:
        """The one that last ran on exactly these shapes."""
        return max(self._cache.get(_key_of_arrays(arrays), ()), key=lambda x: x.last_used, default=None)

    def anticipate(self, arrays: Sequence[ndarray]) -> None:
        """Makes the program for these arguments, without running it."""
        with self._programs.resources.lock, self._programs.compiling():
            self._specialize(_key_of_arrays(arrays), arrays)

    def _is_hot(self, key: Hashable) -> bool:
        (last, count, then), now = self._streak, next(self._clock)
        count = count + 1 if (key, now) == (last, then + 1) else 1
        self._streak = key, count, now
        return count >= HOT_STREAK

    def _specialize(self, key: Key, arguments: Sequence[Any]) -> None:
        resources = self._programs.resources
        try:
            lowered = lower(self._function, arguments, resources, self._programs.op_filter)
            self._remember(key, self.build(lowered))
        except NotCompilableError:
            if not (self._is_lone and self._programs.accelerator):
                raise
            self._remember(key, self._on_host(lower(self._function, arguments, resources, cpu_filter)))
            return
        is_large = not self._lazy or sum(1 for _ in lowered.computation.walk()) >= _LEAST_TO_RESIZE
        writes = lowered.updated or lowered.replacements
        if is_large and not writes and len(self._resizers) < _MAX_RESIZERS and _family(key) not in self._resizers:
            self._resizers[_family(key)] = Resizer(self, _family(key), shapes_of(arguments), resources.lock)

    def template(self, arguments: Sequence[Any], open_axes: OpenAxes) -> Template:
        programs = self._programs
        with programs.compiling():
            return lower_template(self._function, arguments, open_axes, programs.resources, programs.op_filter)

    def build(self, lowered: Lowered) -> Specialization:
        start = time.perf_counter()
        specialization = self._on_device(lowered) or self._on_host(lowered)
        self.compile_seconds = max(self.compile_seconds, time.perf_counter() - start)
        return specialization

    def _on_device(self, lowered: Lowered) -> Specialization | None:
        programs, computation = self._programs, lowered.computation
        if programs.accelerator is None or string_user(computation) or (self._lazy and only_steers(lowered)):
            return None
        try:
            with programs.compiling():
                program = programs.accelerator.compile(computation, kept_results(computation) if self._lazy else ())
        except UnimplementedError as error:
            raise NotCompilableError.of(error) from None
        return Specialization(lowered, program, programs.resources, is_on_device=True)

    def _on_host(self, lowered: Lowered) -> Specialization:
        program, resources = self._program(lowered), self._programs.resources
        return Specialization(lowered, OnHost(program) if resources.hold else program, resources)

    def exact_programs(self, family: Hashable) -> Iterator[tuple[Sequence[Shape], Specialization]]:
        for key, entries in self._cache.items():
            if _family(key) == family:
                shapes = [part[0] if isinstance(part, tuple) else () for part in key]
                yield from ((shapes, entry) for entry in entries)

    def _program(self, lowered: Lowered) -> Program:
        programs, computation = self._programs, lowered.computation
        is_native = programs.native_only or lowered.has_xla_op
        if strings := string_user(computation):
            if is_native or not self._lazy:
                raise NotCompilableError("cannot compile strings", node=strings.origin)
            return TieredProgram(computation, None, self.memory_limit)
        if not is_native and (self._lazy or self.cached_count >= _STEADY):
            return TieredProgram(computation, programs.compile, self.memory_limit)
        try:
            return programs.compile(computation)
        except UnimplementedError as error:
            raise NotCompilableError.of(error) from None

    def _remember(self, key: Key, specialization: Specialization) -> None:
        if self.cached_count >= CACHE_SIZE:
            entries = ((at, entry) for at, entries in self._cache.items() for entry in entries)
            at, oldest = min(entries, key=lambda item: item[1].last_used)
            self._cache[at] = tuple(entry for entry in self._cache[at] if entry is not oldest)
            if not self._cache[at]:
                del self._cache[at]
        specialization.last_used = next(self._clock)
        self._cache[key] = (specialization, *self._cache.get(key, ()))


def _family(key: Key) -> Hashable:
    """All of a key but the sizes."""
    return tuple([(len(part[0]), part[1]) if isinstance(part, tuple) else part for part in key])


def _key_of_arrays(arrays: Sequence[ndarray]) -> Key:
    return tuple([(x.shape, x.dtype) for x in arrays])


def _key_of_resource(argument: Any) -> object:
    """A variable is part of the program. Of any other resource a program can use nothing."""
    return argument if isinstance(argument, Variable) else type(argument)
