"""Decides how a request runs: as one program, as clusters, or node by node."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from tensorkiln import flags, ops
from tensorkiln.backends.base import CallForm, Shortcut, shortcut_of
from tensorkiln.bridge.clustering import Rules
from tensorkiln.bridge.survey import Survey
from tensorkiln.errors import UnimplementedError
from tensorkiln.formats.assets import Assets
from tensorkiln.graph.branches import UnstructuredError
from tensorkiln.graph.nodes import ARGUMENT, Function, Node
from tensorkiln.graph.structuring import Structurer
from tensorkiln.ops.symbolic import NotCompilableError
from tensorkiln.runtime.executor.dataflow import Executor
from tensorkiln.runtime.executor.node_kernels import CustomOp
from tensorkiln.runtime.programs import Programs, Runner
from tensorkiln.runtime.specializations import Specialization

# Takes the feeds and a `time.monotonic()` deadline. Returns arrays, and the resource itself for a reference or handle.
Run = Callable[[Sequence[Any], float | None], list[Any]]

_HINT = 'load with engine="auto" to run this node uncompiled'


def prepare(
    request: Function, engine: str, programs: Programs, custom_ops: Mapping[str, CustomOp], assets: Assets
) -> Run:
    """How `engine` runs a pruned request."""
    if engine == "compiled":
        return _compiled(request, programs, custom_ops)
    rules = clustering_rules() if engine == "auto" else None
    executor = Executor(programs, custom_ops, assets, rules)
    if rules:
        request = Structurer(ops.lookup, lambda error: None).structure(request)
        if may_be_one_program(request, executor.survey, rules):
            return OneProgram(programs.runner(request), partial(_node_by_node, request, executor))
    return _node_by_node(request, executor)


def clustering_rules() -> Rules | None:
    current = flags.current()
    if current.tf_xla_auto_jit < 0:
        return None
    return Rules(current.tf_xla_min_cluster_size, current.tf_xla_max_cluster_size)


def fully_structured(request: Function) -> Function:
    """The request with no Switch or Merge left. Raises if that cannot be."""

    def refuse(error: UnstructuredError) -> None:
        error.message, error.hint = f"cannot be compiled: it {error.message}", _HINT
        raise error

    return Structurer(ops.lookup, refuse).structure(request)


def _compiled(request: Function, programs: Programs, custom_ops: Collection[str]) -> Run:
    request = fully_structured(request)
    if custom_ops and (node := Survey(custom_ops).of_function(request).custom_op):
        raise UnimplementedError("a custom op cannot be compiled", node=node, hint=_HINT)

    def refuse(refusal: NotCompilableError) -> Run:
        refusal.hint = refusal.hint or _HINT
        raise refusal

    return OneProgram(programs.runner(request), refuse)


class OneProgram:
    """Runs a request as one program until that is refused, and from then on as `fall_back` says."""

    def __init__(self, runner: Runner, fall_back: Callable[[NotCompilableError], Run]) -> None:
        self._run: Run = runner
        self._fall_back = fall_back

    def __call__(self, arguments: Sequence[Any], deadline: float | None) -> list[Any]:
        run = self._run
        try:
            return run(arguments, deadline)
        except NotCompilableError as refusal:
            if not isinstance(run, Runner):
                raise
            self._run = run = self._fall_back(refusal)
        return run(arguments, deadline)

    def specialization(self, arguments: Sequence[Any]) -> Specialization | None:
        return self._run.specialization(arguments) if isinstance(self._run, Runner) else None

    def anticipate(self, arguments: Sequence[Any]) -> None:
        if isinstance(self._run, Runner):
            with suppress(NotCompilableError):
                self._run.anticipate(arguments)

    def shortcut(self, form: CallForm) -> Shortcut | None:
        return shortcut_of(self.specialization(form.arguments), form)


def may_be_one_program(request: Function, survey: Survey, rules: Rules) -> bool:
    """Only lowering can tell for sure, since what cannot be compiled may lie in a branch that is never taken."""

    def has_lowering(node: Node) -> bool:
        definition = ops.lookup(node.op)
        return node.op == ARGUMENT or (definition is not None and definition.lower is not None)

    size, _, custom_op = survey.of_function(request)
    if custom_op or size > rules.max_size or size + len(request.arguments) < rules.min_size:
        return False
    return all(map(has_lowering, request.nodes.values()))


def _node_by_node(request: Function, executor: Executor, refusal: NotCompilableError | None = None) -> Run:
    executor.prepare(request, refusal)
    return partial(executor.run, request)
