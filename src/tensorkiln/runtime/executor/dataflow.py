"""The dataflow executor: runs any function, node by node or cluster by cluster."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tensorkiln.backends.device_arrays import TENSORS, on_host
from tensorkiln.bridge.clustering import CLUSTER, SOURCES, Rules, cluster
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
from tensorkiln.runtime.executor.node_kernels import CustomOp, builtin_kernel, custom_kernel
from tensorkiln.runtime.executor.steps import Call, Kernel, Slot, Steps
from tensorkiln.support import collector, profiling
from tensorkiln.support.locks import Lock
from tensorkiln.support.memory import Budget
from tensorkiln.support.target import flushing_denormals

# A cluster that has been split this often is halved from then on, so that many bad nodes do not take quadratic time.
_CAREFUL_SPLITS = 4


class Executor:
    """With `rules`, it clusters every function that it runs. Several threads may use it at once."""

    def __init__(
        self, compiler: Compiler, custom_ops: Mapping[str, CustomOp], assets: Assets, rules: Rules | None = None
    ) -> None:
        self.compiler, self.assets = compiler, assets
        self.survey, self.lone_ops = Survey(custom_ops, compiler.op_filter), LoneOps(compiler)
        self._custom_ops, self._rules = custom_ops, rules
        self._steps: dict[Function, Steps] = {}
        self._lock = Lock()
        self._profile = profiling.current()

    def runner(self, function: Function, refusal: NotCompilableError | None = None) -> Run:
        """Plans a request. `refusal` says why it is not one program, if that has been tried."""
        steps = self.plan(
            function, (self._rules and refusal and _rules_avoiding(self._rules, function, refusal)) or self._rules, 0
        )

        def run(arguments: Sequence[HostValue], deadline: float | None) -> list[HostValue]:
            budget = Budget(self.compiler.memory_limit, arguments)
            with flushing_denormals(), np.errstate(all="ignore"), budget.applied():
                results = steps(arguments, Call(deadline, budget))
            # Copies, so that the arrays are the caller's own.
            return [np.array(on_host(x), order="C") if isinstance(x, TENSORS) else x for x in results]

        return run

    def call(self, function: Function, arguments: Sequence[Slot], call: Call) -> list[Slot]:
        steps = self._steps.get(function) or self._steps.setdefault(function, self.plan(function, self._rules, 0))
        return steps(arguments, call)

    def plan(self, function: Function, rules: Rules | None, splits: int) -> Steps:
        host = weakref.proxy(self)  # With no cycle, closing a model frees it at once.

        def kernel(node: Node) -> Kernel:
            if node.op in self._custom_ops:
                return custom_kernel(node, self._custom_ops[node.op], self.compiler.resources)
            fixed = [fixed_axes(clustered.nodes, x) for x in node.inputs]
            if node.op == CLUSTER and rules:
                return _Cluster(host, node.attrs["f"].function, fixed, rules, splits)
            try:
                return builtin_kernel(node, fixed, host)
            except OpError as error:
                raise error.blame(node) from None

        def timed_kernel(node: Node) -> Kernel:
            return self._profile.timed(_work_of(node), kernel(node)) if self._profile else kernel(node)

        with self._lock, collector.paused():
            clustered = cluster(function, self.survey, rules).function if rules else function
            return Steps(clustered, timed_kernel)


def _work_of(node: Node) -> profiling.Work:
    if node.op != CLUSTER:
        return profiling.Work("host", node.op, (node.name,))
    members = (x.name for x in node.attrs["f"].function.nodes.values() if x.op not in (ARGUMENT, *SOURCES))
    return profiling.Work("cluster", "dispatch, and what cannot be compiled", tuple(members))


class _Cluster:
    """One program, except where that does not compile. There it is clustered again, around the node at fault."""

    def __init__(
        self, executor: Executor, function: Function, fixed: Sequence[FixedAxes], rules: Rules, splits: int
    ) -> None:
        self._executor, self._function, self._rules, self._splits = executor, function, rules, splits
        self._dispatcher = Dispatcher(executor.compiler, lambda: function, fixed, Role.CLUSTER)
        self._parts: dict[tuple[str, ...], Steps] = {}

    def __call__(self, inputs: list[Slot], call: Call) -> Sequence[Slot]:
        try:
            return self._dispatcher(contiguous(inputs), call.deadline)
        except NotCompilableError as refusal:
            parts = self._parts.get(refusal.path) or self._parts.setdefault(refusal.path, self._split(refusal))
        return parts(inputs, call)

    def _split(self, refusal: NotCompilableError) -> Steps:
        function = self._function
        rules = _rules_avoiding(self._rules, function, refusal)
        if rules is None or self._splits >= _CAREFUL_SPLITS:
            size = min(self._executor.survey.of_function(function).size, self._rules.max_size)
            rules = replace(rules or self._rules, max_size=size // 2)
        return self._executor.plan(function, rules, self._splits + 1)


def _rules_avoiding(rules: Rules, function: Function, refusal: NotCompilableError) -> Rules | None:
    """Finds rules under which clusters avoid this refusal, or None if it is not known which node is at fault."""
    node = function.nodes.get(refusal.path[0] if refusal.path else refusal.node_name or "")
    if node is None or node.op == ARGUMENT or node.name in rules.excluded:
        return None
    producers = {x.node for x in node.inputs if function.nodes[x.node].op not in (ARGUMENT, *SOURCES)}
    if isinstance(refusal, DataDependentError) and not producers <= rules.cut_after:
        # In a later program the value is an input, on which that can be specialised.
        return replace(rules, cut_after=rules.cut_after | producers)
    return replace(rules, excluded={**rules.excluded, node.name: refusal.message})
