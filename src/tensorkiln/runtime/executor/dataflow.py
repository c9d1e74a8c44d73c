"""The dataflow executor: runs any function, node by node or cluster by cluster."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tensorkiln.backends.device_arrays import TENSORS, on_host
from tensorkiln.bridge.clustering import CLUSTER, SOURCES, ClusteringOptions, cluster
from tensorkiln.bridge.survey import Survey
from tensorkiln.bridge.symbols import FixedAxes
from tensorkiln.errors import OpError
from tensorkiln.formats.assets import Assets
from tensorkiln.graph.nodes import ARGUMENT, Function, Node
from tensorkiln.ops.resources import HostValue
from tensorkiln.ops.symbolic import DataDependentError, NotCompilableError
from tensorkiln.runtime.compiler import Compiler, Role
from tensorkiln.runtime.declared_shapes import fixed_axes
from tensorkiln.runtime.dispatcher import Dispatcher, Run
from tensorkiln.runtime.executor.lone_ops import LoneOps, contiguous
from tensorkiln.runtime.executor.node_kernels import builtin_kernel, custom_kernel
from tensorkiln.runtime.executor.steps import Call, Kernel, Slot, Steps
from tensorkiln.runtime.host_ops import CustomOp
from tensorkiln.support import collector, profiling
from tensorkiln.support.locks import Lock
from tensorkiln.support.memory import Budget
from tensorkiln.support.records import dataclass
from tensorkiln.support.target import flushing_denormals

# A cluster that has been split this often is halved from then on, so that many bad nodes do not take quadratic time.
_CAREFUL_SPLITS = 4


class Executor:
    """Runs functions node by node, or with `options` cluster by cluster. Several threads may use it at once."""

    def __init__(
        self,
        compiler: Compiler,
        custom_ops: Mapping[str, CustomOp],
        assets: Assets,
        options: ClusteringOptions | None = None,
    ) -> None:
        self.compiler, self.assets = compiler, assets
        self.survey, self.lone_ops = Survey(custom_ops, compiler.op_filter), LoneOps(compiler)
        self.custom_ops, self._options = custom_ops, options
        self._steps: dict[Function, Steps] = {}
        self._lock = Lock()
        self._profile = profiling.current()

    def runner(self, function: Function, refusal: NotCompilableError | None = None) -> Run:
        """Plans a request. `refusal` says why it is not one program, if that has been tried."""
        steps = self.plan(
            function,
            (self._options and refusal and _options_avoiding(self._options, function, refusal)) or self._options,
            0,
        )
        return ExecutedRequest(self, steps)

    def steps_of(self, function: Function) -> Steps:
        return self._steps.get(function) or self._steps.setdefault(function, self.plan(function, self._options, 0))

    def call(self, function: Function, arguments: Sequence[Slot], call: Call) -> list[Slot]:
        return self.steps_of(function)(arguments, call)

    def plan(self, function: Function, options: ClusteringOptions | None, splits: int) -> Steps:
        host = weakref.proxy(self)  # With no cycle, closing a model frees it at once.

        def kernel(node: Node) -> Kernel:
            if node.op in self.custom_ops:
                return custom_kernel(node, self.custom_ops[node.op], self.compiler.resources)
            fixed = [fixed_axes(clustered.nodes, x) for x in node.inputs]
            if node.op == CLUSTER and options:
                return Cluster(host, node.attrs["f"].function, fixed, options, splits)
            try:
                return builtin_kernel(node, fixed, host)
            except OpError as error:
                raise error.blame(node) from None

        def timed_kernel(node: Node) -> Kernel:
            return self._profile.timed(_work_of(node), kernel(node)) if self._profile else kernel(node)

        with self._lock, collector.paused():
            clustered = cluster(function, self.survey, options).function if options else function
            return Steps(clustered, timed_kernel)


@dataclass(frozen=True)
class ExecutedRequest:
    """Runs a request on the executor."""

    executor: Executor
    steps: Steps

    def __call__(self, arguments: Sequence[HostValue], deadline: float | None) -> list[HostValue]:
        budget = Budget(self.executor.compiler.memory_limit, arguments)
        try:
            with flushing_denormals(), np.errstate(all="ignore"), budget.applied():
                results = self.steps(arguments, Call(deadline, budget))
        finally:
            self.executor.compiler.resources.critical_section.release_all()
        # Copies, so that the arrays are the caller's own.
        return [np.array(on_host(x), order="C") if isinstance(x, TENSORS) else x for x in results]


def _work_of(node: Node) -> profiling.Work:
    if node.op != CLUSTER:
        return profiling.Work("host", node.op, (node.name,))
    members = (x.name for x in node.attrs["f"].function.nodes.values() if x.op not in (ARGUMENT, *SOURCES))
    return profiling.Work("cluster", "dispatch, and what cannot be compiled", tuple(members))


class Cluster:
    """Runs a cluster as one program. Where that does not compile, it clusters again around the node at fault."""

    def __init__(
        self,
        executor: Executor,
        function: Function,
        fixed: Sequence[FixedAxes],
        options: ClusteringOptions,
        splits: int,
    ) -> None:
        self._executor, self._function, self._options, self._splits = executor, function, options, splits
        self.dispatcher = Dispatcher(executor.compiler, lambda: function, fixed, Role.CLUSTER)
        self._parts: dict[tuple[str, ...], Steps] = {}

    def __call__(self, inputs: list[Slot], call: Call) -> Sequence[Slot]:
        try:
            return self.dispatcher(contiguous(inputs), call.deadline)
        except NotCompilableError as refusal:
            parts = self.parts(refusal)
        return parts(inputs, call)

    def parts(self, refusal: NotCompilableError) -> Steps:
        return self._parts.get(refusal.path) or self._parts.setdefault(refusal.path, self._split(refusal))

    def _split(self, refusal: NotCompilableError) -> Steps:
        function = self._function
        options = _options_avoiding(self._options, function, refusal)
        if options is None or self._splits >= _CAREFUL_SPLITS:
            size = min(self._executor.survey.of_function(function).size, self._options.max_size)
            options = replace(options or self._options, max_size=size // 2)
        return self._executor.plan(function, options, self._splits + 1)


def _options_avoiding(
    options: ClusteringOptions, function: Function, refusal: NotCompilableError
) -> ClusteringOptions | None:
    """Finds options under which clusters avoid this refusal, or None if it is not known which node is at fault."""
    node = function.nodes.get(refusal.path[0] if refusal.path else refusal.node_name or "")
    if node is None or node.op == ARGUMENT or node.name in options.excluded:
        return None
    producers = {x.node for x in node.inputs if function.nodes[x.node].op not in (ARGUMENT, *SOURCES)}
    if isinstance(refusal, DataDependentError) and not producers <= options.cut_after:
        # In a later program the value is an input, on which that can be specialised.
        return replace(options, cut_after=options.cut_after | producers)
    return replace(options, excluded={**options.excluded, node.name: refusal.message})
