"""What can be told of a model from its graph alone. Nothing is restored or run, so any model has a summary."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tensorkiln import ops
from tensorkiln.errors import OpError
from tensorkiln.graph.nodes import ARGUMENT, Endpoint, Function, Node
from tensorkiln.graph.pruning import needed_nodes, predecessors, prune
from tensorkiln.graph.structuring import callees_of
from tensorkiln.model import saver, state, variables
from tensorkiln.model.inputs import TensorSpec, declared_spec
from tensorkiln.model.interface import parse_tags
from tensorkiln.model.requests import only_op_errors, output_dtype
from tensorkiln.model.source import PLACEHOLDERS, NamedTensor, Source, read_source
from tensorkiln.runtime import engines
from tensorkiln.runtime.validation import unsupported_nodes

# Ops and scopes that are often left unused in a graph, and are hardly ever what it is for.
_NO_RESULT = re.compile(
    r"Const|Shape.?|Placeholder.*|(Resource)?(Assign|Apply).*|.*(Summary|Initialized(Op)?|Switch|Exit)"
)
_TRAINING_SCOPE = re.compile(r"(^|/)(gradients(_\d+)?/|(Read/ReadVariableOp|read|switch_[tf]|pred_id)$)")


@dataclass
class Summary:
    source: Source
    variables: dict[str, TensorSpec]
    likely_inputs: list[NamedTensor] = field(default_factory=list)  # These two are for a graph without signatures.
    likely_outputs: list[NamedTensor] = field(default_factory=list)
    op_counts: Counter[str] = field(default_factory=Counter)  # of the graph, and the functions that its outputs call
    # Nodes' names, by op.
    unsupported: dict[str, set[str]] = field(default_factory=dict)
    unsupported_elsewhere: dict[str, set[str]] = field(default_factory=dict)
    uncompiled: dict[tuple[str, str], set[str]] = field(default_factory=dict)  # by op and reason
    faults: dict[str, str] = field(default_factory=dict)  # why a request cannot even be looked at


def summarize(path: Path, tags: str | None, checkpoint: Path | None) -> Summary:
    with only_op_errors():
        source = read_source(path, parse_tags(tags), checkpoint)
        named = variables.by_name(source, state.read_restorer(source).bindings)
        summary = Summary(source, {name: variables.spec_of(parts) for name, parts in named.items()})
        chores = prune(source.graph, (), (), [name for name in (source.restore_op, source.save_op) if name]).nodes
        requests = {name: (list(x.inputs.values()), list(x.outputs.values())) for name, x in source.signatures.items()}
        if not requests:
            _guess_interface(summary, set(chores))
            requests["the likely outputs"] = summary.likely_inputs, summary.likely_outputs
        functions = []
        for name, (inputs, outputs) in requests.items():
            try:
                functions += _examine(summary, inputs, outputs)
            except OpError as error:
                summary.faults[name] = str(error)
        if source.init_op:
            _note_unsupported(summary, prune(source.graph, (), (), [source.node(source.init_op).name]))
        summary.op_counts.update(source.nodes.ops.values())
        summary.op_counts.update(
            x.op for function in set(functions) for x in function.nodes.values() if x.op != ARGUMENT
        )
        for name, op in source.nodes.ops.items():
            is_explained = name in chores or op in summary.unsupported or ops.lookup(op)
            if not is_explained and not ops.lookup(source.nodes[name].op):  # Its op may be a function's name.
                summary.unsupported_elsewhere.setdefault(op, set()).add(name)
        return summary


def _guess_interface(summary: Summary, chores: set[str]) -> None:
    source = summary.source
    nodes = [node for node in source.nodes.values() if node.name not in chores]
    used = {name for node in source.nodes.values() for name in predecessors(node)}
    summary.likely_inputs = [NamedTensor(f"{x.name}:0", declared_spec(x)) for x in nodes if x.op in PLACEHOLDERS]
    summary.likely_outputs = [
        NamedTensor(f"{node.name}:0", TensorSpec(output_dtype(source, Endpoint(node.name)), None))
        for node in nodes
        if node.name not in used and _may_be_result(node) and source.output_count(node.name) != 0
    ]


def _may_be_result(node: Node) -> bool:
    return not (node.op in saver.VARIABLE_OPS or _NO_RESULT.fullmatch(node.op) or _TRAINING_SCOPE.search(node.name))


def _examine(summary: Summary, inputs: Sequence[NamedTensor], outputs: Sequence[NamedTensor]) -> list[Function]:
    """Notes what stands in one request's way, and returns the functions that it calls."""
    source = summary.source
    feeds, fetches = ([source.tensor(tensor.name) for tensor in side] for side in (inputs, outputs))
    request = prune(source.graph, list(dict.fromkeys(feeds)), fetches)
    _note_unsupported(summary, request)
    for node, reason in engines.uncompiled(request):
        if ops.lookup(node.op):
            summary.uncompiled.setdefault((node.op, reason), set()).add(node.name)
    return list(_called(request))


def _note_unsupported(summary: Summary, request: Function) -> None:
    for node in unsupported_nodes(request):
        summary.unsupported.setdefault(node.op, set()).add(node.name)


def _called(request: Function) -> Iterator[Function]:
    functions, seen = [request], set()
    for function in functions:
        for callee in (callee for node in needed_nodes(function).values() for callee in callees_of(node)):
            if callee.function not in seen:
                seen.add(callee.function)
                functions.append(callee.function)
                yield callee.function
