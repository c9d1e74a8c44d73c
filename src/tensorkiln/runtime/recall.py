"""Keeps on disk the program of a request's first call, so that a later process need not lower the graph.

An entry is keyed by the graph file and the request, and holds all that the program assumes: the arguments' types, and
its guards. Whatever it does not fit is prepared in the usual way.
"""

from __future__ import annotations

import marshal
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from tensorkiln import flags
from tensorkiln.backends import disk_cache
from tensorkiln.backends.base import CallForm, Shortcut, shortcut_of
from tensorkiln.backends.cpu import CpuBackend, CpuProgram
from tensorkiln.bridge.lowering import Lowered, VariableGuard
from tensorkiln.dtypes import Array
from tensorkiln.errors import OpError
from tensorkiln.formats.model_files import Fingerprint
from tensorkiln.graph.nodes import Node
from tensorkiln.hlo import Computation, Shape
from tensorkiln.ops.resources import Resources, Variable
from tensorkiln.runtime.engines import OneProgram, Run
from tensorkiln.runtime.programs import Programs
from tensorkiln.runtime.specializations import Specialization
from tensorkiln.support import collector, profiling, target
from tensorkiln.support.locks import Lock

# A constant that the graph file does not hold as one large tensor is copied into the entry.
_MAX_COPIED_BYTES = 16 << 20


class _Entry(NamedTuple):
    """A `Lowered` and its program as plain data. A variable is its key among the model's resources."""

    image: bytes
    types: list[tuple[Shape, str]]  # of the request's arguments
    arguments: list[int]
    argument_guards: list[tuple[int, bytes]]
    updated: list[Hashable]
    read: list[Hashable]
    variable_guards: list[tuple[Hashable, str, Shape | None, bytes | None]]  # with each one's dtype
    constants: list[tuple[Shape, str, bytes | int]]  # with the contents, or their key in the file


def _entry(found: Specialization, arguments: Sequence[Array], resources: Resources, file: Fingerprint) -> _Entry | None:
    lowered, program = found.lowered, found.program
    # A copy and not the lock: the call has run, and must not wait or time out now.
    keys = {x: key for key, x in resources.items.copy().items() if isinstance(x, Variable) and _is_named(key)}
    is_plain = not (lowered.replacements or lowered.handles) and all(
        x.variable in keys for x in lowered.variable_guards
    )
    in_file = {(x.ctypes.data, x.nbytes): key for key, x in file.contents.items()}
    constants = [(x, in_file.get((x.ctypes.data, x.nbytes))) for x in lowered.constants.values()]
    copied_bytes = sum(x.nbytes for x, key in constants if key is None)
    if not (is_plain and isinstance(program, CpuProgram) and copied_bytes <= _MAX_COPIED_BYTES):
        return None
    return _Entry(
        program.image.to_bytes(),
        [(x.shape, x.dtype.name) for x in arguments],
        lowered.arguments,
        lowered.argument_guards,
        [keys[variable] for variable in lowered.updated],
        [keys[variable] for variable in lowered.read],
        [(keys[x], x.dtype.name, shape, contents) for x, shape, contents in lowered.variable_guards],
        [(x.shape, x.dtype.name, x.tobytes() if key is None else key) for x, key in constants],
    )


def _is_named(key: Hashable) -> bool:
    """Whether the key means the same in another process."""
    return isinstance(key, tuple) and all(isinstance(part, str) for part in key)


def _specialization(entry: _Entry, programs: Programs, file: Fingerprint) -> Specialization | None:
    variables = programs.resources.items
    for key, dtype, _, _ in entry.variable_guards:
        if not (isinstance(variable := variables.get(key), Variable) and variable.dtype.name == dtype):
            return None
    constants = {
        Node("", "Const"): np.ndarray(shape, dtype, file.contents[x] if isinstance(x, int) else x)
        for shape, dtype, x in entry.constants
    }
    lowered = Lowered(
        computation=Computation([], []),  # only the compiler needed it
        arguments=entry.arguments,
        updated=[variables[key] for key in entry.updated],
        replacements=[],
        read=[variables[key] for key in entry.read],
        constants={node: np.require(x, requirements=["A"]) for node, x in constants.items()},
        variable_guards=[
            VariableGuard(variables[key], shape, contents) for key, _, shape, contents in entry.variable_guards
        ],
        argument_guards=entry.argument_guards,
        handles=[],
        has_xla_op=False,
    )
    with programs.compiling():
        assert isinstance(programs.backend, CpuBackend)
        return Specialization(lowered, programs.backend.load(entry.image), programs.resources)


def remembered(prepare: Callable[[], Run], request: str, programs: Programs, file: Fingerprint) -> Run:
    """What `prepare` gives. The text `request` tells it from all others on this graph."""
    processor, options = target.processor_description(), flags.current()
    if processor is None or options.xla_dump_to or profiling.current():
        return prepare()
    name = disk_cache.key(processor, repr(options), file.digest, request)
    return _Remembered(prepare, name, programs, file)


class _Remembered:
    def __init__(self, prepare: Callable[[], Run], name: str, programs: Programs, file: Fingerprint) -> None:
        self._prepare, self._name, self._file = prepare, name, file
        self._resources, self._lock = programs.resources, Lock()
        self._recalled: Specialization | None = None
        if stored := disk_cache.read(name):
            entry = _Entry(*marshal.loads(stored))
            self._types = [(shape, np.dtype(dtype)) for shape, dtype in entry.types]
            with suppress(OpError):  # It needs too much memory, which other arguments may not.
                self._recalled = _specialization(entry, programs, file)
        self._run = None if self._recalled else prepare()
        self._is_first = True

    def __call__(self, arguments: Sequence[Any], deadline: float | None) -> list[Any]:
        recalled = self._recalled  # While this holds it, the next program shares its prepared weights.
        if recalled and self._fits(arguments) and (results := recalled.run(arguments, deadline)) is not None:
            self._is_first = False
            return results
        run = self._run or self._prepared()
        results = run(arguments, deadline)
        if self._is_first:
            self._is_first = False
            self._store(run, arguments)
        return results

    def _fits(self, arguments: Sequence[Array]) -> bool:
        return [(x.shape, x.dtype) for x in arguments] == self._types

    @collector.paused()
    def _prepared(self) -> Run:
        with self._lock:
            if self._run is None:
                run = self._prepare()
                if self._recalled and not self._is_first and isinstance(run, OneProgram):
                    # As in a process that had lowered it, other shapes may then share the first program.
                    run.anticipate(self._examples(self._recalled.lowered))
                self._run, self._recalled = run, None
            return self._run

    def _examples(self, lowered: Lowered) -> list[Array]:
        examples = [np.broadcast_to(np.zeros((), dtype), shape) for shape, dtype in self._types]
        for position, contents in lowered.argument_guards:
            examples[position] = np.ndarray(*self._types[position], contents)
        return examples

    def _store(self, run: Run, arguments: Sequence[Array]) -> None:
        found = run.specialization(arguments) if isinstance(run, OneProgram) else None
        if found and (entry := _entry(found, arguments, self._resources, self._file)):
            disk_cache.write(self._name, marshal.dumps(tuple(entry)))

    def shortcut(self, form: CallForm) -> Shortcut | None:
        recalled = self._recalled
        return shortcut_of(recalled if recalled and self._fits(form.arguments) else self._run, form)
