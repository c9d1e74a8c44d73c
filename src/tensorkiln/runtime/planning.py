"""Readies a request for the engines. A warm start, which finds its programs on disk, never imports this."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tensorkiln import dtypes, ops
from tensorkiln.dtypes import Array
from tensorkiln.errors import InvalidArgumentError, OpError
from tensorkiln.formats.assets import Assets
from tensorkiln.graph.aliases import keep_aliases
from tensorkiln.graph.freezing import repair_frozen
from tensorkiln.graph.nodes import OUTPUT_SHAPES, Endpoint, Function, Node
from tensorkiln.graph.pruning import prune
from tensorkiln.graph.subgraphs import TensorTypes
from tensorkiln.hlo.types import PartialShape
from tensorkiln.ops.resources import HostValue, Resources, Variable
from tensorkiln.ops.state.variables import snapshot
from tensorkiln.runtime import engines
from tensorkiln.runtime.compiler import Compiler
from tensorkiln.runtime.dispatcher import Run
from tensorkiln.runtime.host_ops import CustomOp
from tensorkiln.runtime.validation import validate
from tensorkiln.support.records import dataclass


def plan_request(
    graph: Function,
    request: tuple[Sequence[Endpoint], Sequence[Endpoint], Sequence[str]],
    declared: Sequence[PartialShape],
    engine: str,
    compiler: Compiler,
    custom_ops: Mapping[str, CustomOp],
    assets: Assets,
) -> engines.Plan:
    function = runnable(prune(graph, *request), custom_ops)
    arguments = {
        name: replace(node := function.nodes[name], attrs={**node.attrs, OUTPUT_SHAPES: [shape]})
        for name, shape in zip(function.arguments, declared)
    }
    return engines.plan(replace(function, nodes={**function.nodes, **arguments}), engine, compiler, custom_ops, assets)


def gives_arrays(request: Function) -> bool:
    types = TensorTypes(request.nodes, ops.lookup)
    return all(types[result] in dtypes.ALL for result in request.results)


@dataclass(frozen=True)
class ReadingReferences:
    """Runs a request that may give references, and then reads them."""

    run: Run
    request: Function
    resources: Resources

    def __call__(self, arguments: Sequence[HostValue], deadline: float | None) -> list[Array]:
        results = zip(self.run(arguments, deadline), self.request.results)
        return [_fetched(self.request, self.resources, x, fetch) for x, fetch in results]


def _fetched(request: Function, resources: Resources, result: HostValue, fetch: Endpoint) -> Array:
    """Turns a result into an array. A reference is read only now that the request has run."""
    node = request.nodes[fetch.node]
    if isinstance(result, np.ndarray):
        return result
    try:
        if isinstance(result, Variable) and _gives_reference(node, fetch.port):
            return snapshot(result, resources)
        raise InvalidArgumentError("a resource, a list or an optional cannot be fetched")
    except OpError as error:
        raise error.blame(node) from None


def runnable(pruned: Function, custom_ops: Collection[str] = ()) -> Function:
    """Readies a pruned request for the engines. Raises if it is malformed, or if any of its ops is not supported."""
    request = repair_frozen(pruned)
    validate(request, custom_ops)
    return keep_aliases(request, ops.lookup)


def _gives_reference(node: Node, port: int) -> bool:
    definition = ops.lookup(node.op)
    return definition is not None and definition.output_dtypes(node.attrs)[port] != dtypes.RESOURCE


def prepare_setup(request: Function, resources: Resources, custom_ops: Mapping[str, CustomOp], assets: Assets) -> Run:
    function = runnable(request, custom_ops)
    run = engines.plan(function, "dataflow", Compiler(resources, None), custom_ops, assets).otherwise(None)
    return run if gives_arrays(function) else ReadingReferences(run, request, resources)
