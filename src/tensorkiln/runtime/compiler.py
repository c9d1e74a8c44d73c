"""Makes a program of a function, for the arguments at hand and all that are like them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto

from tensorkiln.backends.base import Backend, Module
from tensorkiln.bridge.guards import Guards
from tensorkiln.bridge.lowered import Bindings, Lowered, Refusal, first_holding
from tensorkiln.bridge.symbols import ALL_AXES, FixedAxes
from tensorkiln.dtypes import STRING, VARIANT
from tensorkiln.errors import UnimplementedError
from tensorkiln.graph.nodes import Function
from tensorkiln.ops.filters import OpFilter, cpu_filter
from tensorkiln.ops.resources import HostValue, Resources
from tensorkiln.ops.symbolic import NotCompilableError
from tensorkiln.runtime.evaluated import EvaluatedModule
from tensorkiln.runtime.host_ops import ModelHostOps
from tensorkiln.runtime.placement import kept_results, only_steers
from tensorkiln.runtime.program import Program
from tensorkiln.support import collector, progress
from tensorkiln.support.deadlines import GracePeriod
from tensorkiln.support.locks import cached_property
from tensorkiln.support.target import keeping_denormals


class Role(Enum):
    """What a function is to the request that it serves."""

    REQUEST = auto()  # the whole of it, which must be native code
    CLUSTER = auto()  # the evaluator stands in for what no backend takes, and on a GPU its results stay there
    LONE_OP = auto()  # as a cluster, and what the GPU declines runs on the host


def _lower(
    function: Function,
    arguments: Sequence[HostValue],
    resources: Resources,
    op_filter: OpFilter,
    fixed_axes: Sequence[FixedAxes] | None,
    host_ops: ModelHostOps | None = None,
    stretches: bool = False,
) -> Lowered | Refusal:
    from tensorkiln.bridge.lowering import lower_open  # A warm start needs no tracer.

    return lower_open(function, arguments, resources, op_filter, fixed_axes, host_ops, stretches)


class Compiler:
    """What a model's dispatchers share. With an `accelerator`, the host's backend serves only what is placed there.

    Without `open_backend`, all runs in the evaluator. Without `host_ops`, no program calls Python.
    """

    def __init__(
        self,
        resources: Resources,
        open_backend: Callable[[], Backend] | None,
        *,
        accelerator: Backend | None = None,
        op_filter: OpFilter = cpu_filter,
        memory_limit: int | None = None,
        host_ops: ModelHostOps | None = None,
    ) -> None:
        self.host_ops = host_ops
        self.resources, self.op_filter, self.memory_limit = resources, op_filter, memory_limit
        self._open_backend, self._accelerator, self._grace = open_backend, accelerator, GracePeriod()

    @cached_property
    def backend(self) -> Backend | None:
        return self._open_backend() if self._open_backend else None

    @contextmanager
    def compiling(self) -> Iterator[None]:
        # The executor flushes denormals, and a program's constants must not depend on who asked for it.
        with collector.paused(), keeping_denormals(), self._grace.granted(), progress.activity("Compiling"):
            yield

    def lower(
        self,
        function: Function,
        arguments: Sequence[HostValue],
        fixed_axes: Sequence[FixedAxes],
        stretches: bool = False,
    ) -> Lowered | Refusal:
        backend = self._accelerator or self.backend
        if backend is None:  # The evaluator gains nothing from open sizes, but needs late ones.
            fixed_axes = [ALL_AXES] * len(arguments)
        axes = fixed_axes if backend is None or backend.takes_open_sizes else None
        return _lower(function, arguments, self.resources, self.op_filter, axes, self.host_ops, stretches)

    def build(
        self,
        lowered: Lowered | Refusal,
        function: Function,
        arguments: Sequence[HostValue],
        fixed_axes: Sequence[FixedAxes],
        role: Role,
    ) -> Program | Refusal:
        built = self._build(lowered, role, self._accelerator)
        if isinstance(built, Refusal) and role is Role.LONE_OP and self._accelerator:
            return self._build(_lower(function, arguments, self.resources, cpu_filter, fixed_axes), role, None)
        return built

    def program(self, guards: Guards, bindings: Bindings, module: Module, is_on_device: bool = False) -> Program:
        return Program(guards, bindings, module, self.resources, is_on_device, self.memory_limit)

    def _build(self, lowered: Lowered | Refusal, role: Role, accelerator: Backend | None) -> Program | Refusal:
        if isinstance(lowered, Refusal):
            return lowered
        computation, is_part = lowered.computation, role is not Role.REQUEST
        objects = first_holding(computation, STRING, VARIANT) if accelerator else None
        try:
            if objects and not is_part:
                raise NotCompilableError("a GPU cannot hold strings", node=objects.origin)
            if accelerator and not (objects or (is_part and only_steers(lowered))):
                module = accelerator.compile(computation, kept_results(computation) if is_part else ())
                return self.program(lowered.guards, lowered.bindings, module, is_on_device=True)
            return self.program(lowered.guards, lowered.bindings, self._host_module(lowered, is_part))
        except UnimplementedError as error:
            return Refusal(NotCompilableError.of(error), lowered.guards)

    def _host_module(self, lowered: Lowered, is_part: bool) -> Module:
        try:
            if variants := first_holding(lowered.computation, VARIANT):
                raise NotCompilableError("cannot compile a tensor of variants", node=variants.origin)
            if self.backend:
                return self.backend.compile(lowered.computation)
        except UnimplementedError:
            if lowered.has_xla_op or not is_part:
                raise
        return EvaluatedModule(lowered.computation, self.memory_limit)
