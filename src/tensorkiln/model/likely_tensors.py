"""Finds the likely inputs and outputs of a graph that has no signatures."""

from __future__ import annotations

import re

from tensorkiln.frontends.source import NamedTensor, Source
from tensorkiln.frontends.specs import TensorSpec, declared_spec
from tensorkiln.graph.nodes import PLACEHOLDERS, VARIABLES, Endpoint, Node
from tensorkiln.graph.pruning import predecessors

# Ops and scopes that are often left unused in a graph, and are hardly ever what it is for.
_NO_RESULT = re.compile(
    r"Const|Shape.?|MakeIterator|IteratorToStringHandle|Placeholder.*|(Resource)?(Assign|Apply).*|.*(Summary|Initialized(Op)?|Switch|Exit)"
)
_TRAINING_SCOPE = re.compile(r"(^|/)(gradients(_\d+)?/|(Read/ReadVariableOp|read|switch_[tf]|pred_id)$)")


def likely_inputs(source: Source) -> list[NamedTensor]:
    """Lists the placeholders, without those of the saver."""
    saver = source.saver_nodes()
    return [NamedTensor(f"{x.name}:0", declared_spec(x)) for x in source.nodes_of(PLACEHOLDERS) if x.name not in saver]


def likely_outputs(source: Source) -> list[NamedTensor]:
    """Lists the tensors that nothing uses, without those that only serve training or saving."""
    used = {*source.saver_nodes(), *(name for node in source.nodes.values() for name in predecessors(node))}
    return [
        NamedTensor(f"{node.name}:0", TensorSpec(source.output_dtype(Endpoint(node.name)), None))
        for node in source.nodes.values()
        if node.name not in used and _may_be_result(node) and source.output_count(node.name) != 0
    ]


def _may_be_result(node: Node) -> bool:
    return not (node.op in VARIABLES or _NO_RESULT.fullmatch(node.op) or _TRAINING_SCOPE.search(node.name))
