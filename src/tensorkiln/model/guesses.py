"""What a graph without signatures is likely to be fed, and what it is likely to be for."""

from __future__ import annotations

import re
from collections.abc import Collection

from tensorkiln.graph.nodes import PLACEHOLDERS, VARIABLES, Endpoint, Node
from tensorkiln.graph.pruning import predecessors, prune
from tensorkiln.model.inputs import TensorSpec, declared_spec
from tensorkiln.model.requests import output_dtype
from tensorkiln.model.source import NamedTensor, Source

# Ops and scopes that are often left unused in a graph, and are hardly ever what it is for.
_NO_RESULT = re.compile(
    r"Const|Shape.?|MakeIterator|IteratorToStringHandle|Placeholder.*|(Resource)?(Assign|Apply).*|.*(Summary|Initialized(Op)?|Switch|Exit)"
)
_TRAINING_SCOPE = re.compile(r"(^|/)(gradients(_\d+)?/|(Read/ReadVariableOp|read|switch_[tf]|pred_id)$)")


def saver_nodes(source: Source) -> Collection[str]:
    return prune(source.graph, (), (), [name for name in (source.restore_op, source.save_op) if name]).nodes


def likely_inputs(source: Source) -> list[NamedTensor]:
    chores = saver_nodes(source)
    return [NamedTensor(f"{x.name}:0", declared_spec(x)) for x in source.nodes_of(PLACEHOLDERS) if x.name not in chores]


def likely_outputs(source: Source) -> list[NamedTensor]:
    used = {*saver_nodes(source), *(name for node in source.nodes.values() for name in predecessors(node))}
    return [
        NamedTensor(f"{node.name}:0", TensorSpec(output_dtype(source, Endpoint(node.name)), None))
        for node in source.nodes.values()
        if node.name not in used and _may_be_result(node) and source.output_count(node.name) != 0
    ]


def _may_be_result(node: Node) -> bool:
    return not (node.op in VARIABLES or _NO_RESULT.fullmatch(node.op) or _TRAINING_SCOPE.search(node.name))
