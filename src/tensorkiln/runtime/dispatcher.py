"""Finds the program for each call of a function: in memory, then on disk, and else by compiling it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeAlias

from tensorkiln.backends.base import Shortcut, SizeValues
from tensorkiln.backends.device_arrays import TENSORS
from tensorkiln.bridge.guards import Guards, resource_key
from tensorkiln.bridge.lowered import Lowered, Refusal
from tensorkiln.bridge.symbols import FixedAxes
from tensorkiln.dtypes import Array
from tensorkiln.errors import (
    DeadlineExceededError,
    InternalError,
    OpError,
    ResourceExhaustedError,
    UnmetAssumptionError,
)
from tensorkiln.graph.nodes import Function
from tensorkiln.hlo.structure import Check
from tensorkiln.ops.resources import HostValue
from tensorkiln.ops.symbolic import NotCompilableError
from tensorkiln.runtime.compiler import Compiler, Role
from tensorkiln.runtime.program import Program
from tensorkiln.runtime.stored_programs import StoredPrograms
from tensorkiln.support.locks import Lock

# Takes the arguments and a `time.monotonic()` deadline. Returns tensors, and the resource itself for a handle.
Run: TypeAlias = Callable[[Sequence[HostValue], float | None], Sequence[HostValue]]

# The most programs that one function keeps. The one that was needed longest ago for a new shape goes first.
MAX_PROGRAMS = 64
MAX_ROUTES = 1024


class Fallback(NamedTuple):
    """Stands in for a program where there can be none."""

    guards: Guards
    error: NotCompilableError
    instead: Run

    def run(
        self, arguments: Sequence[HostValue], sizes: SizeValues, deadline: float | None
    ) -> Sequence[HostValue] | None:
        guards = self.guards
        if not guards.variables_fit() or (guards.has_variable_sizes and guards.sizes_for(arguments) is None):
            return None
        return self.instead(arguments, deadline)


class _FailedBuild(NamedTuple):
    guards: Guards
    error: OpError


def refusing(error: NotCompilableError) -> Run:
    def run(arguments: Sequence[HostValue], deadline: float | None) -> Sequence[HostValue]:
        raise copy.copy(error)

    return run


class Dispatcher:
    """Calls one function. Several threads may use it at once, and only those that need a new program take its lock.

    `function` is asked only once something must be lowered. `on_refusal` says how to run what cannot be one program;
    by default NotCompilableError is raised, before anything has run. A call that breaks an assumption about sizes that
    come from data goes to a second dispatcher, which `stretches` them, and is refused only if it breaks one there too.
    """

    def __init__(
        self,
        compiler: Compiler,
        function: Callable[[], Function],
        fixed_axes: Sequence[FixedAxes],
        role: Role = Role.REQUEST,
        on_refusal: Callable[[NotCompilableError], Run] = refusing,
        stored: StoredPrograms | None = None,
        stretches: bool = False,
    ) -> None:
        self._compiler, self._function, self._fixed_axes, self._role = compiler, function, fixed_axes, role
        self._on_refusal, self._stored = on_refusal, stored
        self._programs: tuple[Program | Fallback, ...] = ()
        # What the guards have said of recent calls, by all that they look at in the arguments.
        self._routes: dict[Hashable, tuple[Program | Fallback, SizeValues]] = {}
        self._inspected: tuple[int, ...] = ()
        self._lock = Lock()
        self._last_failure: _FailedBuild | None = None
        self._stretching = (
            None if stretches else Dispatcher(compiler, function, fixed_axes, role, on_refusal, None, True)
        )

    @property
    def programs(self) -> list[Program]:
        return [x for x in self._programs if isinstance(x, Program)]

    def __call__(self, arguments: Sequence[HostValue], deadline: float | None = None) -> Sequence[HostValue]:
        """Takes aligned, C-contiguous arrays and live resources."""
        key = self._key(arguments)
        route = self._routes.get(key)
        try:
            if route is None or (results := route[0].run(arguments, route[1], deadline)) is None:
                return self._run_unrouted(arguments, deadline)
            return results
        except UnmetAssumptionError as error:
            refusal = NotCompilableError.of(error)
        return (self._stretching or self._on_refusal(refusal))(arguments, deadline)

    def find(self, arguments: Sequence[HostValue]) -> Program | None:
        """Looks for a program in memory and on disk, without lowering anything."""
        with self._lock, self._compiler.compiling():
            return next((x for x in self.programs if _serves(x.guards, arguments)), None) or self._load(arguments)

    def lower(self, arguments: Sequence[HostValue]) -> Lowered | Refusal:
        with self._compiler.compiling():
            return self._compiler.lower(self._function(), arguments, self._fixed_axes, self._stretching is None)

    def build(self, lowered: Lowered | Refusal, arguments: Sequence[HostValue]) -> Program | Fallback:
        """Compiles what `lower` gave for these arguments, unless it is there already, and keeps it for later calls."""
        with self._lock, self._compiler.compiling():
            if known := next((x for x in self._programs if x.guards == lowered.guards), None):
                return known
            try:
                built = self._compiler.build(lowered, self._function(), arguments, self._fixed_axes, self._role)
            except OpError as error:
                if not isinstance(error, DeadlineExceededError):
                    # A copy, since a traceback would keep the trace and the call's arrays alive.
                    self._last_failure = _FailedBuild(lowered.guards, copy.copy(error))
                raise
            if isinstance(built, Refusal):
                refusal = copy.copy(built.error)
                fallback = Fallback(built.guards, refusal, self._on_refusal(refusal))
                self._add(fallback)
                return fallback
            self._add(built)
            if self._stored is not None and isinstance(lowered, Lowered) and not lowered.failure:
                self._stored.add(built)
            return built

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

    def _obtain(self, arguments: Sequence[HostValue], tried: tuple[Program | Fallback, ...]) -> None:
        """Adds a program, unless another thread has added one meanwhile."""
        earlier_failure = self._last_failure
        with self._lock:
            if self._programs is not tried:
                return
            failure = self._last_failure
            if failure and failure is not earlier_failure and _serves(failure.guards, arguments):
                raise copy.copy(failure.error)  # This call waited for that very compilation.
            with self._compiler.compiling():
                if self._load(arguments):
                    return
                lowered = self.lower(arguments)
                if isinstance(lowered, Lowered) and lowered.failure and not _has_earlier_effects(lowered):
                    raise lowered.failure  # Bad inputs are worth no program.
                if not lowered.guards.variables and lowered.guards.sizes_for(arguments) is None:
                    raise InternalError("a program does not serve the call that it was traced for")
                self.build(lowered, arguments)

    def _load(self, arguments: Sequence[HostValue]) -> Program | None:
        program = self._stored.find(arguments) if self._stored else None
        if program:
            self._add(program)
        return program

    def _add(self, program: Program | Fallback) -> None:
        others = [x for x in self._programs if x.guards != program.guards]
        if len(others) >= MAX_PROGRAMS:
            routed = [x for x, _ in list(self._routes.values())]
            oldest = min(reversed(others), key=lambda x: max((at for at, y in enumerate(routed) if y is x), default=-1))
            others = [x for x in others if x is not oldest]
            self._routes = {key: route for key, route in self._routes.copy().items() if route[0] is not oldest}
        # First, so that no key for this program is made without the values that it depends on.
        self._inspected = tuple(sorted(program.guards.inspected.union(self._inspected)))
        self._programs = (program, *others)


def _serves(guards: Guards, arguments: Sequence[HostValue]) -> bool:
    return guards.sizes_for(arguments) is not None and guards.variables_fit()


def _has_earlier_effects(failing: Lowered) -> bool:
    """Tells whether writes, host calls or checks must run before the failure. A call past a limit is refused whole."""
    if isinstance(failing.failure, ResourceExhaustedError):
        return False
    checks = sum(isinstance(x, Check) for x in failing.computation.walk())
    return failing.bindings.writes or bool(failing.bindings.called) or checks > 1
