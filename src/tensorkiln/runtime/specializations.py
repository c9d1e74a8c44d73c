"""Runs one lowered function: binds its weights, hands it the variables, and keeps threads out of each other's way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln import dtypes
from tensorkiln.backends.base import Executable, Program
from tensorkiln.bridge.lowering import Lowered
from tensorkiln.dtypes import Array
from tensorkiln.ops.resources import Resources


class Specialization:
    """A program for one set of argument shapes, good for as long as its guards hold.

    One that writes variables runs under the lock of `resources`. One that only reads them runs without it, listed in
    `readers`; a writer that finds its variable in use there leaves the old array to the reader and updates a copy.
    """

    def __init__(self, lowered: Lowered, program: Program, resources: Resources, readers: list[Lowered]) -> None:
        self.lowered, self.last_used = lowered, 0
        self._program, self._lock, self._readers = program, resources.lock, readers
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
        arrays = [np.asarray(arguments[position], order="C") for position in lowered.arguments]
        results = self._write(arrays, deadline) if self._writes else self._read(arrays, deadline)
        if results is not None:
            for position, variable in lowered.handles:
                results.insert(position, variable)
        return results

    def _read(self, arrays: list[Array], deadline: float | None) -> list[Any] | None:
        # Listed before the versions are compared, and a writer changes those before it looks at the list.
        self._readers.append(self.lowered)
        try:
            versions, executable = self._binding
            if versions != [variable.version for variable in self._guarded]:
                with self._lock:
                    executable = self._bind()
            return None if executable is None else executable(arrays, deadline)
        finally:
            self._readers.remove(self.lowered)

    def _bind(self) -> Executable | None:
        lowered = self.lowered
        for guard in lowered.variable_guards:
            if not guard.holds():
                return None
        executable, versions = self._binding[1], [variable.version for variable in lowered.read]
        if versions != self._weight_versions:
            # So that what was prepared from the old values is gone before the new are prepared.
            self._binding, self._weight_versions, executable = (None, None), None, None
            weights: list[Any] = [*(variable.value for variable in lowered.read), *lowered.constants.values()]
            executable = self._program.bind(weights, [*zip(lowered.read, versions), *lowered.constants])
            self._weight_versions = versions
        self._binding = [variable.version for variable in self._guarded], executable
        return executable

    def _write(self, arrays: list[Any], deadline: float | None) -> list[Any] | None:
        with self._lock:
            executable = self._bind()
            if executable is None:
                return None
            for variable in self.lowered.updated:
                variable.version += 1
                if self._readers and any(variable in reader.read for reader in tuple(self._readers)):
                    variable.value = np.array(variable.value)
                arrays.append(variable.value)
            if not self.lowered.replacements:
                return executable(arrays, deadline)
            types = [replacement.ref.type.content for replacement in self.lowered.replacements]
            fresh = [(dtypes.zeros(type.shape, type.dtype), np.zeros((), bool)) for type in types]
            try:
                return executable([*arrays, *(x for pair in fresh for x in pair)], deadline)
            finally:
                for replacement, (value, is_written) in zip(self.lowered.replacements, fresh):
                    if is_written:
                        replacement.variable.assign(value)
