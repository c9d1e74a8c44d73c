"""Keeps a request's programs on disk, so that a later process need not lower the graph."""

from __future__ import annotations

import pickle
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tensorkiln.backends.disk_cache import PORTABLE, DiskCache
from tensorkiln.bridge.guards import Guards, VariableGuard
from tensorkiln.bridge.lowered import Bindings, Called
from tensorkiln.dtypes import Array, DType
from tensorkiln.formats.model_files import Fingerprint
from tensorkiln.hlo import TensorType
from tensorkiln.ops.resources import HostValue, Variable
from tensorkiln.runtime.compiler import Compiler
from tensorkiln.runtime.program import Program

MAX_STORED = 16
# A constant that the graph's file does not hold as one large tensor is copied into the entry.
_MAX_COPIED_BYTES = 16 << 20


class _StoredVariable(NamedTuple):
    key: Hashable  # among the model's resources
    dtype: DType
    shape: tuple[int | None, ...] | None
    contents: bytes | None


class _Stored(NamedTuple):
    """A program as plain data."""

    module_key: str
    guards: Guards  # without its variables
    variables: list[_StoredVariable]
    arguments: list[int]
    updated: list[int]  # positions among `variables`
    replaced: list[tuple[int, TensorType]]
    read_each_call: list[int]
    read: list[int]
    constants: list[tuple[tuple[int, ...], DType, Array | int]]  # with the contents, or their key in the file
    called: dict[str, Called]


class StoredPrograms:
    """The programs of one request on disk. `key` must stand for the graph, the request and the flags."""

    def __init__(self, cache: DiskCache, key: str, compiler: Compiler, file: Fingerprint) -> None:
        self._cache, self._key, self._compiler, self._file = cache, key, compiler, file
        content = cache.read(key, [PORTABLE])
        self._entries: list[_Stored] = pickle.loads(content) if content else []  # The cache is trusted as code is.

    def __bool__(self) -> bool:
        return bool(self._entries)

    def find(self, arguments: Sequence[HostValue]) -> Program | None:
        backend, host_ops = self._compiler.backend, self._compiler.host_ops
        for entry in self._entries:
            if (guards := self._guards(entry)) is None or guards.sizes_for(arguments) is None:
                continue
            functions = {target: host_ops.function(*x) for target, x in entry.called.items() if host_ops}
            if backend and guards.variables_fit() and (module := backend.load(entry.module_key, functions)):
                return self._compiler.program(guards, self._bindings(entry, guards), module)
        return None

    def add(self, program: Program) -> None:
        if (entry := self._entry(program)) and entry not in self._entries:
            others = [x for x in self._entries if (x.module_key, x.guards, x.variables) != entry[:3]]
            self._entries = [entry, *others][:MAX_STORED]
            self._cache.write(self._key, PORTABLE, pickle.dumps(self._entries))

    def _guards(self, entry: _Stored) -> Guards | None:
        guards = []
        for key, dtype, shape, contents in entry.variables:
            variable = self._compiler.resources.items.get(key)
            if not (isinstance(variable, Variable) and variable.dtype == dtype):
                return None
            guards.append(VariableGuard(variable, shape, contents))
        return replace(entry.guards, variables=guards)

    def _bindings(self, entry: _Stored, guards: Guards) -> Bindings:
        variables = [guard.variable for guard in guards.variables]
        updated, read_each_call, read = (
            [variables[i] for i in part] for part in (entry.updated, entry.read_each_call, entry.read)
        )
        replaced = [(variables[i], type) for i, type in entry.replaced]
        return Bindings(
            entry.arguments, updated, replaced, read_each_call, read, dict(self._constants(entry)), [], entry.called
        )

    def _constants(self, entry: _Stored) -> Iterator[tuple[Hashable, Array]]:
        for shape, dtype, source in entry.constants:
            array = np.ndarray(shape, dtype, self._file.contents[source]) if isinstance(source, int) else source
            yield (source, shape, dtype) if isinstance(source, int) else object(), np.require(array, requirements=["A"])

    def _entry(self, program: Program) -> _Stored | None:
        guards, bindings, items = program.guards, program.bindings, self._compiler.resources.items.copy()
        keys = {x: key for key, x in items.items() if isinstance(x, Variable) and _is_named(key)}
        in_file = {(x.ctypes.data, x.nbytes): key for key, x in self._file.contents.items()}
        constants = [(x, in_file.get((x.ctypes.data, x.nbytes))) for x in bindings.constants.values()]
        # A random stream belongs to the graph's own node, and a stored call has only a copy of that.
        draws = any("seed2" in node.attrs for node, _ in bindings.called.values())
        is_plain = not (bindings.handles or draws) and all(x.variable in keys for x in guards.variables)
        if (
            not (is_plain and program.module.cache_key)
            or sum(x.nbytes for x, key in constants if key is None) > _MAX_COPIED_BYTES
        ):
            return None
        positions = {guard.variable: i for i, guard in enumerate(guards.variables)}
        return _Stored(
            program.module.cache_key,
            replace(guards, variables=[]),
            [_StoredVariable(keys[x], x.dtype, shape, contents) for x, shape, contents in guards.variables],
            bindings.arguments,
            [positions[x] for x in bindings.updated],
            [(positions[x], type) for x, type in bindings.replaced],
            [positions[x] for x in bindings.read_each_call],
            [positions[x] for x in bindings.read],
            [(x.shape, x.dtype, x if key is None else key) for x, key in constants],
            bindings.called,
        )


def _is_named(key: Hashable) -> bool:
    """Tells whether the key means the same in another process."""
    return isinstance(key, tuple) and all(isinstance(part, str) for part in key)
