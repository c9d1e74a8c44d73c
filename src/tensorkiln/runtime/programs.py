"""Runs a function without Switch or Merge as one program, which is specialised on its inputs and cached."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any

from numpy import asarray, ndarray

from tensorkiln.backends.base import Backend, Program
from tensorkiln.bridge.lowering import Lowered, lower, string_user
from tensorkiln.errors import UnimplementedError
from tensorkiln.graph.nodes import Function
from tensorkiln.hlo import Computation
from tensorkiln.ops.filters import OpFilter, cpu_filter
from tensorkiln.ops.resources import Resources, Variable
from tensorkiln.ops.symbolic import NotCompilableError
from tensorkiln.runtime.specializations import Specialization
from tensorkiln.runtime.tiering import TieredProgram

# The most specialisations that one function keeps. The one that was used longest ago goes first.
CACHE_SIZE = 64
# A function with more specialisations than this has shapes that keep changing.
_STEADY = 8


class Programs:
    """What a model's programs share. With `native_only`, the evaluator never stands in for the backend."""

    def __init__(
        self,
        resources: Resources,
        open_backend: Callable[[], Backend],
        *,
        op_filter: OpFilter = cpu_filter,
        native_only: bool = False,
    ) -> None:
        self.resources, self.op_filter, self.native_only = resources, op_filter, native_only
        self._open_backend = open_backend

    @cached_property
    def backend(self) -> Backend:
        return self._open_backend()

    def compile(self, computation: Computation) -> Program:
        return self.backend.compile(computation)

    def runner(self, function: Function, *, lazy: bool = False) -> Runner:
        """A `lazy` runner, for a lone op or a cluster, takes strings and compiles only what proves worth it."""
        return Runner(self, function, lazy)


class Runner:
    """Calls one function. Several threads may use it at once."""

    def __init__(self, programs: Programs, function: Function, lazy: bool) -> None:
        self._programs, self._function, self._lazy = programs, function, lazy
        self._cache: dict[Hashable, tuple[Specialization, ...]] = {}
        self._clock = itertools.count()

    @property
    def cached_count(self) -> int:
        return sum(map(len, self._cache.values()))

    def __call__(self, arguments: Sequence[Any], deadline: float | None = None) -> list[Any]:
        """Takes arrays and Variables. Returns new arrays, and the Variable itself for a reference or a handle.

        Raises NotCompilableError, before anything has run, if the function cannot be one program for these arguments.
        """
        if self._lazy:  # Host kernels may give views. A request's feeds are already contiguous.
            arguments = [asarray(x, order="C") if isinstance(x, ndarray) else x for x in arguments]
        key = tuple([(x.shape, x.dtype) if isinstance(x, ndarray) else _key_of_resource(x) for x in arguments])
        while True:
            tried = self._cache.get(key, ())
            for specialization in tried:
                results = specialization.run(arguments, deadline)
                if results is not None:
                    specialization.last_used = next(self._clock)
                    return results
            with self._programs.resources.lock:
                if self._cache.get(key, ()) is tried:
                    self._remember(key, self._specialize(arguments))

    def _specialize(self, arguments: Sequence[Any]) -> Specialization:
        programs = self._programs
        lowered = lower(self._function, arguments, programs.resources, programs.op_filter)
        return Specialization(lowered, self._program(lowered), programs.resources)

    def _program(self, lowered: Lowered) -> Program:
        programs, computation = self._programs, lowered.computation
        is_native = programs.native_only or lowered.has_xla_op
        if strings := string_user(computation):
            if is_native or not self._lazy:
                raise NotCompilableError("cannot compile strings", node=strings.origin)
            return TieredProgram(computation, None)
        if not is_native and (self._lazy or self.cached_count >= _STEADY):
            return TieredProgram(computation, programs.compile)
        try:
            return programs.compile(computation)
        except UnimplementedError as error:
            raise NotCompilableError.of(error) from None

    def _remember(self, key: Hashable, specialization: Specialization) -> None:
        if self.cached_count >= CACHE_SIZE:
            entries = ((at, entry) for at, entries in self._cache.items() for entry in entries)
            at, oldest = min(entries, key=lambda item: item[1].last_used)
            self._cache[at] = tuple(entry for entry in self._cache[at] if entry is not oldest)
            if not self._cache[at]:
                del self._cache[at]
        specialization.last_used = next(self._clock)
        self._cache[key] = (specialization, *self._cache.get(key, ()))


def _key_of_resource(argument: Any) -> Hashable:
    """A variable is part of the program. Of any other resource a program can use nothing."""
    return argument if isinstance(argument, Variable) else type(argument)
