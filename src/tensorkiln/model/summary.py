"""What can be told of a model from its graph alone. Nothing is restored or run, so any model has a summary."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from pathlib import Path

from tensorkiln import ops
from tensorkiln.bridge.shape_inference import infer_shapes
from tensorkiln.dtypes import DType
from tensorkiln.errors import OpError
from tensorkiln.graph.nodes import ARGUMENT, Endpoint, Function, Node
from tensorkiln.graph.places import Homes, Place
from tensorkiln.graph.pruning import prune
from tensorkiln.locks import cached_property
from tensorkiln.model import guesses, state, variables
from tensorkiln.model.inputs import TensorSpec
from tensorkiln.model.interface import parse_tags
from tensorkiln.model.requests import feed_spec, only_op_errors
from tensorkiln.model.source import NamedTensor, Source, read_source
from tensorkiln.ops.filters import filter_of
from tensorkiln.runtime.forecast import Fate, forecast
from tensorkiln.runtime.validation import unsupported_nodes


class RequestSummary:
    """Of a signature, or of the likely outputs of a graph that has none."""

    def __init__(
        self,
        source: Source,
        device: str,
        signature: str | None,
        inputs: Sequence[NamedTensor],
        outputs: Sequence[NamedTensor],
    ) -> None:
        self.signature, self._device = signature, device
        self._source, self._inputs = source, {source.tensor(x.name): x for x in inputs}
        fetches = [source.tensor(x.name) for x in outputs]
        self.function = prune(source.graph, list(self._inputs), fetches)
        self.ends = {tensor.node for tensor in (*self._inputs, *fetches)}
        self.nodes = [name for name in source.nodes if name in self.function.nodes or name in self.ends]

    @cached_property
    def homes(self) -> Mapping[str | None, Function]:
        return Homes(self.function).functions

    @cached_property
    def fates(self) -> dict[Place, Fate]:
        fed: dict[Place, Fate] = {(None, tensor.node): Fate(self._source.nodes[tensor.node]) for tensor in self._inputs}
        return {**fed, **forecast(self.function, self._device)}

    @cached_property
    def specs(self) -> dict[Place, list[TensorSpec]]:
        """The outputs of each of the model's nodes that the request needs."""
        request, source = self.function, self._source
        feeds = [feed_spec(source, x, request, name) for x, name in zip(self._inputs.values(), request.arguments)]
        shapes = infer_shapes(request, [(spec.dtype, spec.shape) for spec in feeds])
        specs = {}
        for home, name in self.fates:
            if node := (source.nodes if home is None else self.homes[home].nodes).get(name):
                pairs = zip_longest(_output_dtypes(node), shapes.get((home, name), ()))
                specs[home, name] = [TensorSpec(dtype, shape) for dtype, shape in pairs]
        for tensor, spec in zip(self._inputs, feeds):
            specs[None, tensor.node][tensor.port : tensor.port + 1] = [spec]
        return specs

    def spec(self, tensor: Endpoint) -> TensorSpec:
        outputs = self.specs[None, tensor.node]
        return outputs[tensor.port] if tensor.port < len(outputs) else TensorSpec(None, None)


def _output_dtypes(node: Node) -> list[DType | None]:
    definition = ops.lookup(node.op)
    return [node.attrs.get("T")] if node.op == ARGUMENT else definition.output_dtypes(node.attrs) if definition else []


@dataclass
class Summary:
    source: Source
    device: str
    variables: dict[str, TensorSpec]
    requests: list[RequestSummary] = field(default_factory=list)
    likely_inputs: list[NamedTensor] = field(default_factory=list)  # These two are for a graph without signatures.
    likely_outputs: list[NamedTensor] = field(default_factory=list)
    op_counts: Counter[str] = field(default_factory=Counter)  # of the graph, and the functions that its outputs call
    # Nodes' names, by op.
    unsupported: dict[str, set[str]] = field(default_factory=dict)
    unsupported_elsewhere: dict[str, set[str]] = field(default_factory=dict)
    uncompiled: dict[tuple[str, str], set[str]] = field(default_factory=dict)  # by op and reason
    faults: dict[str, str] = field(default_factory=dict)  # why a request cannot even be looked at

    def placement(self) -> dict[str, Counter[str]]:
        """How many nodes of each op work on each device."""
        placed = {(place, fate.device): fate for request in self.requests for place, fate in request.fates.items()}
        counts: dict[str, Counter[str]] = {self.device: Counter(), "cpu": Counter()}
        for fate in placed.values():
            if (fate.cluster or fate.reason) and fate.node.op != ARGUMENT:
                counts[fate.device][fate.node.op] += 1
        return counts


def summarize(path: Path, tags: str | None, checkpoint: Path | None, device: str = "cpu") -> Summary:
    filter_of(device)
    with only_op_errors():
        source = read_source(path, parse_tags(tags), checkpoint)
        named = variables.by_name(source, state.read_restorer(source).bindings)
        summary = Summary(source, device, {name: variables.spec_of(parts) for name, parts in named.items()})
        for name, signature in source.signatures.items():
            _examine(summary, name, list(signature.inputs.values()), list(signature.outputs.values()))
        if not source.signatures:
            _guess_interface(summary)
        if source.init_op:
            _note_unsupported(summary, prune(source.graph, (), (), [source.node(source.init_op).name]))
        _count_ops(summary)
        return summary


def _guess_interface(summary: Summary) -> None:
    source = summary.source
    summary.likely_inputs, summary.likely_outputs = guesses.likely_inputs(source), guesses.likely_outputs(source)
    _examine(summary, None, summary.likely_inputs, summary.likely_outputs)
    for request in summary.requests:
        summary.likely_outputs = [replace(x, spec=request.spec(source.tensor(x.name))) for x in summary.likely_outputs]


def _examine(
    summary: Summary, signature: str | None, inputs: Sequence[NamedTensor], outputs: Sequence[NamedTensor]
) -> None:
    """Notes what stands in one request's way."""
    try:
        request = RequestSummary(summary.source, summary.device, signature, inputs, outputs)
        _note_unsupported(summary, request.function)
        for fate in request.fates.values():
            if fate.reason and ops.lookup(fate.node.op):
                summary.uncompiled.setdefault((fate.node.op, fate.reason), set()).add(fate.node.name)
        summary.requests.append(request)
    except OpError as error:
        summary.faults[signature or "the likely outputs"] = str(error)


def _note_unsupported(summary: Summary, request: Function) -> None:
    for node in unsupported_nodes(request):
        summary.unsupported.setdefault(node.op, set()).add(node.name)


def _count_ops(summary: Summary) -> None:
    source, chores = summary.source, guesses.saver_nodes(summary.source)
    functions = {x for request in summary.requests for name, x in request.homes.items() if name is not None}
    summary.op_counts.update(source.nodes.ops.values())
    summary.op_counts.update(x.op for function in functions for x in function.nodes.values() if x.op != ARGUMENT)
    for name, op in source.nodes.ops.items():
        is_explained = name in chores or op in summary.unsupported or ops.lookup(op)
        if not is_explained and not ops.lookup(source.nodes[name].op):  # Its op may be a function's name.
            summary.unsupported_elsewhere.setdefault(op, set()).add(name)
