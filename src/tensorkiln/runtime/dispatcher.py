"""Finds the program for each call of a function: in memory, then on disk, and else by compiling it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

from tensorkiln.backends.base import Shortcut, SizeValues
from tensorkiln.backends.device_arrays import TENSORS
from tensorkiln.bridge.guards import Guards, resource_key
from tensorkiln.bridge.lowering import Lowered, Refusal
from tensorkiln.bridge.symbols import FixedAxes
from tensorkiln.bridge.witnesses import Declared, lower_declared
from tensorkiln.dtypes import Array
from tensorkiln.errors import DeadlineExceededError, OpError
from tensorkiln.graph.nodes import Function
from tensorkiln.ops.resources import HostValue, Variable
from tensorkiln.ops.symbolic import NotCompilableError
from tensorkiln.runtime.compiler import Compiler, Role
from tensorkiln.runtime.program import Program
from tensorkiln.runtime.stored_programs import StoredPrograms
from tensorkiln.support.locks import Lock

# Takes the arguments and a `time.monotonic()` deadline. Returns tensors, and the resource itself for a handle.
Run: TypeAlias = Callable[[Sequence[HostValue], float | None], Sequence[HostValue]]

Failure = TypeVar("Failure", bound=OpError)

# The most programs that one function keeps. The one that was needed longest ago for a new shape goes first.
MAX_PROGRAMS = 64
MAX_ROUTES = 1024


class _Detour(NamedTuple):
    """Stands in for a program where there can be none."""

    guards: Guards
    fall_back: Run

    def run(
        self, arguments: Sequence[HostValue], sizes: SizeValues, deadline: float | None
    ) -> Sequence[HostValue] | None:
        return self.fall_back(arguments, deadline) if self.guards.variables_fit() else None


def refusing(error: NotCompilableError) -> Run:
    def run(arguments: Sequence[HostValue], deadline: float | None) -> Sequence[HostValue]:
        raise copy.copy(error)

    return run


class Dispatcher:
    """Calls one function. Several threads may use it at once, and only those that need a new program take its lock.

    `function` is asked only once something must be lowered. `on_refusal` says how to run what cannot be one program;
    by default NotCompilableError is raised, before anything has run.
    """

    def __init__(
        self,
        compiler: Compiler,
        function: Callable[[], Function],
        fixed_axes: Sequence[FixedAxes],
        role: Role = Role.REQUEST,
        on_refusal: Callable[[NotCompilableError], Run] = refusing,
        stored: StoredPrograms | None = None,
    ) -> None:
        self._compiler, self._function, self._fixed_axes, self._role = compiler, function, fixed_axes, role
        self._on_refusal, self._stored = on_refusal, stored
        self._programs: tuple[Program | _Detour, ...] = ()
        # What the guards have said of recent calls, by all that they look at in the arguments.
        self._routes: dict[Hashable, tuple[Program | _Detour, SizeValues]] = {}
        self._inspected: tuple[int, ...] = ()
        self._lock = Lock()
        self._last_failure: tuple[Hashable, OpError] | None = None

    @property
    def programs(self) -> list[Program]:
        return [x for x in self._programs if isinstance(x, Program)]

    def __call__(self, arguments: Sequence[HostValue], deadline: float | None = None) -> Sequence[HostValue]:
        """Takes aligned, C-contiguous arrays and live resources."""
        key = self._key(arguments)
        route = self._routes.get(key)
        if route is None or (results := route[0].run(arguments, route[1], deadline)) is None:
            return self._run_unrouted(arguments, deadline)
        return results

    def compile(self, declared: Sequence[Declared | Variable]) -> NotCompilableError | None:
        """Makes ready the program for arguments of these types, or tells why there can be none. It runs nothing."""
        with self._lock, self._compiler.compiling():
            function = self._function()
            lowered, arguments = lower_declared(declared, lambda x: self._compiler.lower(function, x, self._fixed_axes))
            if isinstance(lowered, Lowered) and lowered.failure:
                raise lowered.failure
            known = (x for x in self.programs if x.guards.sizes_for(arguments) is not None and x.guards.variables_fit())
            found = next(known, None) or self._built(lowered, arguments)
            if isinstance(found, Refusal):
                return found.error
            self._add(found)
            found.prepare()
            return None

    def shortcut(
        self, keys: Sequence[str], arrays: Sequence[Array], result_keys: Sequence[str] | None
    ) -> Shortcut | None:
        """Gives a quicker way to repeat a call that has just succeeded, if there is one."""
        program, sizes = self._routes.get(self._key(arrays), (None, ()))
        return program.shortcut(keys, arrays, result_keys, sizes) if isinstance(program, Program) else None

    def _key(self, arguments: Sequence[HostValue]) -> Hashable:
        key = tuple([(x.shape, x.dtype) if isinstance(x, TENSORS) else resource_key(x) for x in arguments])
        if not (inspected := self._inspected):
            return key
        return key, inspected, *[x.tobytes() for i in inspected if isinstance(x := arguments[i], TENSORS)]

    def _run_unrouted(self, arguments: Sequence[HostValue], deadline: float | None) -> Sequence[HostValue]:
        while True:
            programs = self._programs
            key = self._key(arguments)
            for program in programs:
                if (sizes := program.guards.sizes_for(arguments)) is not None:
                    if len(self._routes) >= MAX_ROUTES:
                        self._routes = {}
                    self._routes[key] = program, sizes
                    if (results := program.run(arguments, sizes, deadline)) is not None:
                        return results
            self._obtain(arguments, programs)

    def _obtain(self, arguments: Sequence[HostValue], tried: tuple[Program | _Detour, ...]) -> None:
        """Adds a program, unless another thread has added one meanwhile."""
        key, failure = self._key(arguments), self._last_failure
        with self._lock:
            if self._programs is not tried:
                return
            if self._last_failure and self._last_failure is not failure and self._last_failure[0] == key:
                raise copy.copy(self._last_failure[1])  # This call waited for that very compilation.
            try:
                with self._compiler.compiling():
                    found = (self._stored.find(arguments) if self._stored else None) or self._built(
                        self._compiler.lower(self._function(), arguments, self._fixed_axes), arguments
                    )
                    self._add(
                        _Detour(found.guards, self._on_refusal(_bare(found.error)))
                        if isinstance(found, Refusal)
                        else found
                    )
            except OpError as error:
                self._last_failure = None if isinstance(error, DeadlineExceededError) else (key, _bare(error))
                raise

    def _built(self, lowered: Lowered | Refusal, arguments: Sequence[HostValue]) -> Program | Refusal:
        built = self._compiler.build(lowered, self._function(), arguments, self._role)
        if self._stored is not None and isinstance(built, Program):
            self._stored.add(built)
        return built

    def _add(self, program: Program | _Detour) -> None:
        others = [x for x in self._programs if x is not program]
        if len(others) >= MAX_PROGRAMS:
            routed = [x for x, _ in list(self._routes.values())]
            oldest = min(reversed(others), key=lambda x: max((at for at, y in enumerate(routed) if y is x), default=-1))
            others = [x for x in others if x is not oldest]
            self._routes = {key: route for key, route in self._routes.copy().items() if route[0] is not oldest}
        # First, so that no key for this program is made without the values that it depends on.
        self._inspected = tuple(sorted(program.guards.inspected.union(self._inspected)))
        self._programs = (program, *others)


def _bare(error: Failure) -> Failure:
    """Copies an error without its traceback, which would keep a trace and a call's arrays alive."""
    return copy.copy(error)
