"""Runs one lowered function: binds its weights, hands it the variables, and keeps threads out of each other's way."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from tensorkiln.backends.base import CallForm, Executable, Program, Shortcut, shortcut_of
from tensorkiln.backends.device_arrays import DeviceArray, Tensor, on_host
from tensorkiln.bridge.lowering import Lowered
from tensorkiln.dtypes import Array
from tensorkiln.ops.resources import Resources, Variable
from tensorkiln.support.buffers import aligned_copy, aligned_empty
from tensorkiln.support.deadlines import patience, timed_out
from tensorkiln.support.locks import pause_for_fork

_version = attrgetter("version")


class Specialization:
    """A program for one set of argument shapes, good for as long as its guards hold.

    One that writes variables runs under the lock of `resources`. One that only reads them runs without it, listed in
    `being_read`; a writer that finds its variable in use there leaves the old array to the reader and updates a copy.
    """

    def __init__(self, lowered: Lowered, program: Program, resources: Resources, is_on_device: bool = False) -> None:
        self._hold = resources.hold if is_on_device else None
        self.lowered, self.program, self.last_used = lowered, program, 0
        self._lock, self._being_read = resources.lock, resources.being_read
        # Not a list: without the GIL, comparing lists can let another thread into the middle of `being_read.remove`.
        self._read_variables = tuple(lowered.read)
        self._writes = bool(lowered.updated or lowered.replacements)
        self._guarded = [guard.variable for guard in lowered.variable_guards]
        # The versions of the guarded variables when they were last checked, and the executable bound at that time.
        self._binding: tuple[list[int] | None, Executable | None] = None, None
        self._weight_versions: list[int] | None = None

    def run(self, arguments: Sequence[Any], deadline: float | None) -> list[Any] | None:
        """The results, or None if the guards do not hold."""
        lowered = self.lowered
        for position, contents in lowered.argument_guards:
            if arguments[position].tobytes() != contents:
                return None
        arrays = arguments if len(arguments) == len(lowered.arguments) else [arguments[i] for i in lowered.arguments]
        if not self._guarded and (executable := self._binding[1]):
            return executable(arrays, deadline)
        results = self._write([*arrays], deadline) if self._writes else self._read(arrays, deadline)
        if results is not None:
            for position, variable in lowered.handles:
                results.insert(position, variable)
        return results

    def shortcut(self, form: CallForm) -> Shortcut | None:
        """Only for a program that has no effects, and assumes nothing that a variable's version does not tell."""
        lowered, (versions, executable) = self.lowered, self._binding
        if versions is None or self._writes or lowered.argument_guards or lowered.handles:
            return None
        guards = [(variable, "version", version) for variable, version in zip(self._guarded, versions)]
        return shortcut_of(executable, form._replace(passed=lowered.arguments, guards=guards))

    def _read(self, arrays: Sequence[Array], deadline: float | None) -> list[Any] | None:
        # Listed before the versions are compared, and a writer changes those before it looks at the list.
        self._being_read.append(self._read_variables)
        try:
            versions, executable = self._binding
            if versions != [*map(_version, self._guarded)]:
                self._wait_for_lock(deadline)
                try:
                    executable = self._bind()
                finally:
                    self._lock.release()
            return None if executable is None else executable(arrays, deadline)
        finally:
            self._being_read.remove(self._read_variables)

    def _bind(self) -> Executable | None:
        lowered = self.lowered
        for guard in lowered.variable_guards:
            if not guard.holds():
                return None
        executable, versions = self._binding[1], [*map(_version, lowered.read)]
        if versions != self._weight_versions:
            # So that what was prepared from the old values is gone before the new are prepared.
            self._binding, self._weight_versions, executable = (None, None), None, None
            weights: list[Any] = [*(variable.value for variable in lowered.read), *lowered.constants.values()]
            weights = weights if self._hold else list(map(on_host, weights))
            executable = self.program.bind(weights, [*zip(lowered.read, versions), *lowered.constants])
            self._weight_versions = versions
        self._binding = [*map(_version, self._guarded)], executable
        return executable

    def _write(self, arrays: list[Any], deadline: float | None) -> list[Any] | None:
        pause_for_fork()
        self._wait_for_lock(deadline)
        try:
            executable = self._bind()
            if executable is None:
                return None
            for variable in self.lowered.updated:
                variable.version += 1
                if self._being_read or self._hold or type(variable.value) is not np.ndarray:
                    variable.value = self._writable(variable)
                arrays.append(variable.value)
            if self.lowered.replacements:
                return self._replace(executable, arrays, deadline)
            return executable(arrays, deadline)
        finally:
            self._lock.release()

    def _writable(self, variable: Variable) -> Tensor:
        """Its value where this program runs, in memory that no other program is reading."""
        value: Any = variable.value
        if self._hold and not isinstance(value, DeviceArray):
            return self._hold(value)
        is_shared = any(variable in variables for variables in tuple(self._being_read))
        if self._hold:
            return value.copy() if is_shared else value
        return aligned_copy(on_host(value)) if is_shared or isinstance(value, DeviceArray) else value

    def _replace(self, executable: Executable, arrays: list[Array], deadline: float | None) -> list[Array]:
        """Runs a program that gives variables new arrays. Those that it has written count even if it fails."""
        replacements = self.lowered.replacements
        types = [replacement.ref.type.content for replacement in replacements]
        fresh = [(aligned_empty(type.shape, type.dtype), np.zeros((), bool)) for type in types]
        try:
            return executable([*arrays, *(x for pair in fresh for x in pair)], deadline)
        finally:
            for replacement, (value, is_written) in zip(replacements, fresh):
                if is_written:
                    replacement.variable.assign(value)

    def _wait_for_lock(self, deadline: float | None) -> None:
        if not (self._lock.acquire(False) or self._lock.acquire(True, patience(deadline))):
            raise timed_out()
