"""Decides how a request runs: as one program, as clusters, or node by node."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from tensorkiln import flags, ops
from tensorkiln.bridge.clustering import Rules
from tensorkiln.bridge.survey import Survey
from tensorkiln.errors import UnimplementedError
from tensorkiln.formats.assets import Assets
from tensorkiln.graph.branches import UnstructuredError
from tensorkiln.graph.nodes import ARGUMENT, Function, Node
from tensorkiln.graph.structuring import Structurer
from tensorkiln.ops.symbolic import NotCompilableError
from tensorkiln.runtime.compiler import Compiler
from tensorkiln.runtime.dispatcher import Run, refusing
from tensorkiln.runtime.executor.dataflow import Executor
from tensorkiln.runtime.executor.node_kernels import CustomOp

_HINT = 'load with engine="auto" to run this node uncompiled'


class Plan(NamedTuple):
    function: Function
    may_be_one_program: bool
    # Says how to run it otherwise, given the reason if one program has been tried.
    otherwise: Callable[[NotCompilableError | None], Run]


def plan(
    request: Function, engine: str, compiler: Compiler, custom_ops: Mapping[str, CustomOp], assets: Assets
) -> Plan:
    """Tells how `engine` runs a pruned request."""
    if engine == "compiled":
        return _compiled(request, custom_ops)
    rules = clustering_rules() if engine == "auto" else None
    executor = Executor(compiler, custom_ops, assets, rules)
    function = Structurer(ops.lookup, lambda error: None).structure(request) if rules else request
    runs: dict[tuple[str, ...] | None, Run] = {}

    def node_by_node(refusal: NotCompilableError | None) -> Run:
        key = refusal.path if refusal else None
        return runs.get(key) or runs.setdefault(key, executor.runner(function, refusal))

    return Plan(function, rules is not None and may_be_one_program(function, executor.survey, rules), node_by_node)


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


def _compiled(request: Function, custom_ops: Collection[str]) -> Plan:
    request = fully_structured(request)
    if custom_ops and (node := Survey(custom_ops).of_function(request).custom_op):
        raise UnimplementedError("a custom op cannot be compiled", node=node, hint=_HINT)

    def refuse(refusal: NotCompilableError | None) -> Run:
        assert refusal
        refusal.hint = refusal.hint or _HINT
        return refusing(refusal)

    return Plan(request, True, refuse)


def may_be_one_program(request: Function, survey: Survey, rules: Rules) -> bool:
    """Only lowering can tell for sure, since what cannot be compiled may lie in a branch that is never taken."""

    def has_lowering(node: Node) -> bool:
        definition = ops.lookup(node.op)
        return node.op == ARGUMENT or (definition is not None and definition.lower is not None)

    size, _, custom_op = survey.of_function(request)
    if custom_op or size > rules.max_size or size + len(request.arguments) < rules.min_size:
        return False
    return all(map(has_lowering, request.nodes.values()))
