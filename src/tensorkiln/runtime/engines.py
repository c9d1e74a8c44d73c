"""Decides how a request runs: as one program, as clusters, or node by node."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from tensorkiln import flags, ops
from tensorkiln.bridge.clustering import ClusteringOptions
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
from tensorkiln.runtime.host_ops import CustomOp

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
    options = clustering_options() if engine == "auto" else None
    executor = Executor(compiler, custom_ops, assets, options)
    function = Structurer(ops.lookup, lambda error: None).structure(request) if options else request
    survey = Survey(custom_ops, compiler.op_filter, calls_host=compiler.host_ops is not None)
    runs: dict[tuple[str, ...] | None, Run] = {}

    def node_by_node(refusal: NotCompilableError | None) -> Run:
        if refusal and any(map(survey.is_host_call, function.nodes.values())):
            refusal = None  # It may be due to the sizes that a host call gives, which a cluster knows when it starts.
        key = refusal.path if refusal else None
        return runs.get(key) or runs.setdefault(key, executor.runner(function, refusal))

    return Plan(function, options is not None and may_be_one_program(function, survey, options), node_by_node)


def clustering_options() -> ClusteringOptions | None:
    current = flags.current()
    if current.tf_xla_auto_jit < 0:
        return None
    return ClusteringOptions(current.tf_xla_min_cluster_size, current.tf_xla_max_cluster_size)


def fully_structured(request: Function) -> Function:
    """Rewrites the request so that no Switch or Merge is left, or raises."""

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


def may_be_one_program(request: Function, survey: Survey, options: ClusteringOptions) -> bool:
    """Tells whether to try one program. Only lowering can be sure: an obstacle may lie in a branch never taken."""

    def has_lowering(node: Node) -> bool:
        definition = ops.lookup(node.op)
        return node.op == ARGUMENT or survey.is_host_call(node) or bool(definition and definition.lowers(node.attrs))

    size, _, custom_op = survey.of_function(request)
    if custom_op or size > options.max_size or size + len(request.arguments) < options.min_size:
        return False
    return all(map(has_lowering, request.nodes.values()))
