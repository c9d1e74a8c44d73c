"""Runs one compiled function: binds its weights, hands it the variables, and keeps threads out of each other's way."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple, cast

import numpy as np

from tensorkiln.backends.base import CallForm, Executable, Module, Shortcut, SizeValues
from tensorkiln.backends.device_arrays import DeviceArray, Tensor, on_host
from tensorkiln.bridge.guards import Guards
from tensorkiln.bridge.lowered import Bindings
from tensorkiln.dtypes import Array
from tensorkiln.hlo.sizes import value_of
from tensorkiln.ops.resources import HostValue, Resources, Variable
from tensorkiln.support import memory
from tensorkiln.support.buffers import aligned_empty
from tensorkiln.support.deadlines import lock_timeout, timed_out
from tensorkiln.support.locks import Lock, pause_for_fork

_version = attrgetter("version")


class _Bound(NamedTuple):
    guarded_versions: list[int] | None  # of the guarded variables, when they were last found to fit
    weight_versions: list[int] | None
    executable: Executable | None


_UNBOUND = _Bound(None, None, None)


class Program:
    """Guards, bindings and code. It serves every call that meets its guards.

    One that writes variables runs under the lock of `resources`. One that only reads them runs without it, listed in
    `being_read`; a writer that finds its variable in use there leaves the old array to the reader and updates a copy.
    """

    def __init__(
        self,
        guards: Guards,
        bindings: Bindings,
        module: Module,
        resources: Resources,
        is_on_device: bool = False,
        memory_limit: int | None = None,
    ) -> None:
        self.guards, self.bindings, self.module = guards, bindings, module
        self._hold = resources.hold if is_on_device else None
        self._fetches = resources.hold is not None and not is_on_device
        self._state_lock, self._being_read, self._binding_lock = resources.lock, resources.being_read, Lock()
        # Not a list: without the GIL, comparing lists can let another thread into the middle of `being_read.remove`.
        self._read_variables = (*bindings.read, *bindings.read_each_call)
        self._has_variable_sizes, self._memory_limit = guards.has_variable_sizes, memory_limit
        self._writes, self._guarded = bindings.writes, [guard.variable for guard in guards.variables]
        self._bound = _UNBOUND

    def run(
        self, arguments: Sequence[HostValue], sizes: SizeValues, deadline: float | None
    ) -> Sequence[HostValue] | None:
        """Gives the results, or None if the variables do not meet the guards."""
        passed = self.bindings.arguments
        arrays = cast(Sequence[Tensor], arguments if len(arguments) == len(passed) else [arguments[i] for i in passed])
        if self._fetches:
            arrays = list(map(on_host, arrays))
        if not self._guarded and (executable := self._bound.executable):
            return executable(arrays, deadline, sizes)
        if self._writes:
            results = self._write(arguments, [*arrays], sizes, deadline)
        else:
            # Listed before the versions are compared, and a writer changes those before it looks at the list.
            self._being_read.append(self._read_variables)
            try:
                versions, _, executable = self._bound
                if self._has_variable_sizes:
                    results = self._read_open(arguments, arrays, deadline)
                else:
                    if versions != [*map(_version, self._guarded)]:
                        executable = self._bind(deadline)
                    results = executable(arrays, deadline, sizes) if executable else None
            finally:
                self._being_read.remove(self._read_variables)
        return results if results is None or not self.bindings.handles else self._with_handles(results)

    def prepare(self, deadline: float | None = None) -> None:
        """Prepares the weights ahead of a call."""
        self._being_read.append(self._read_variables)
        try:
            self._bind(deadline)
        finally:
            self._being_read.remove(self._read_variables)

    def shortcut(
        self, keys: Sequence[str], arrays: Sequence[Array], result_keys: Sequence[str] | None, sizes: SizeValues
    ) -> Shortcut | None:
        """Makes one if the program has no effects, and its guards follow from shapes and from variables' versions."""
        if self._has_variable_sizes:
            return None
        versions, _, executable = self._bound
        if versions is None or executable is None or self._writes or self.guards.inspected or self.bindings.handles:
            return None
        guards = [(variable, "version", version) for variable, version in zip(self._guarded, versions)]
        return executable.shortcut(CallForm(keys, arrays, result_keys, self.bindings.arguments, guards, sizes))

    def _with_handles(self, tensors: Sequence[Tensor]) -> list[HostValue]:
        results: list[HostValue] = [*tensors]
        for position, variable in self.bindings.handles:
            results.insert(position, variable)
        return results

    def _bind(self, deadline: float | None) -> Executable | None:
        """Checks the variables under the state's lock, and prepares weights without taking it."""
        read = self.bindings.read
        self._wait_for_state(deadline)
        try:
            if not self.guards.variables_fit():
                return None
            versions, weight_versions = [*map(_version, self._guarded)], [*map(_version, read)]
            values = cast(list[Tensor], [variable.value for variable in read])
        finally:
            self._state_lock.release()
        _, bound_versions, executable = self._bound
        if weight_versions != bound_versions:
            del executable  # so that what was prepared from the old values is gone before the new are prepared
            with self._binding_lock:
                if weight_versions != self._bound.weight_versions:
                    self._bound, constants = _UNBOUND, self.bindings.constants
                    fresh = self.module.bind([*values, *constants.values()], [*zip(read, weight_versions), *constants])
                    self._bound = _Bound(versions, weight_versions, fresh)
                    return fresh
                executable = self._bound.executable
        self._bound = _Bound(versions, weight_versions, executable)
        return executable

    def _read_open(
        self, arguments: Sequence[HostValue], arrays: Sequence[Tensor], deadline: float | None
    ) -> list[Tensor] | None:
        """Takes the variables' sizes and arrays at one moment, and then runs without the lock."""
        if self._bound is _UNBOUND:
            self._bind(deadline)
        self._wait_for_state(deadline)
        try:
            if (sizes := self.guards.sizes_for(arguments)) is None or (executable := self._bind(deadline)) is None:
                return None
            values = self._values_for_call()
        finally:
            self._state_lock.release()
        return executable([*arrays, *values], deadline, sizes)

    def _values_for_call(self) -> list[Tensor]:
        return [on_host(cast(Tensor, variable.value)) for variable in self.bindings.read_each_call]

    def _write(
        self, arguments: Sequence[HostValue], arrays: list[Tensor], sizes: SizeValues, deadline: float | None
    ) -> list[Tensor] | None:
        if self._bound is _UNBOUND:
            self.prepare(deadline)
        pause_for_fork()  # Writers that follow each other closely would never let a fork have the lock.
        self._wait_for_state(deadline)
        try:
            if self._has_variable_sizes:
                if (present_sizes := self.guards.sizes_for(arguments)) is None:
                    return None
                sizes = present_sizes
            if (executable := self._bind(deadline)) is None:
                return None
            for variable in self.bindings.updated:
                variable.version += 1
                if self._being_read or self._hold or type(variable.value) is not np.ndarray:
                    variable.value = self._writable(variable)
                arrays.append(variable.value)
            if self.bindings.replaced:
                return self._replace(executable, arrays, sizes, deadline)
            if self._has_variable_sizes:
                arrays += self._values_for_call()
            return executable(arrays, deadline, sizes)
        finally:
            self._state_lock.release()

    def _writable(self, variable: Variable) -> Tensor:
        """Gives its value where this program runs, in memory that no other program is reading."""
        value = cast(Tensor, variable.value)
        if self._hold and not isinstance(value, DeviceArray):
            return self._hold(value)
        is_shared = any(variable in variables for variables in tuple(self._being_read))
        if self._hold:
            return value.copy() if is_shared else value
        return variable.duplicate(on_host(value)) if is_shared or isinstance(value, DeviceArray) else value

    def _replace(
        self, executable: Executable, arrays: list[Tensor], sizes: SizeValues, deadline: float | None
    ) -> list[Tensor]:
        """Runs a program that gives variables new arrays. Those that it has written count even if it fails."""
        replaced = self.bindings.replaced
        needed = sum(value_of(type.nbytes, sizes) for _, type in replaced)
        if self._memory_limit and needed > self._memory_limit:
            raise memory.limit_exceeded(needed, self._memory_limit)
        memory.require(needed)
        fresh = [
            (aligned_empty(tuple(value_of(size, sizes) for size in type.shape), type.dtype), np.zeros((), bool))
            for _, type in replaced
        ]
        try:
            return executable(
                [*arrays, *(x for pair in fresh for x in pair), *self._values_for_call()], deadline, sizes
            )
        finally:
            for (variable, _), (value, is_written) in zip(replaced, fresh):
                if is_written:
                    variable.assign(value)

    def _wait_for_state(self, deadline: float | None) -> None:
        if not (self._state_lock.acquire(False) or self._state_lock.acquire(True, lock_timeout(deadline))):
            raise timed_out()
