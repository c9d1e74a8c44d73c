"""Summarises a model from its graph alone. Nothing is restored or run, so every model has a summary."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import field, replace
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from tensorkiln import ops
from tensorkiln.bridge.shape_inference import infer_shapes
from tensorkiln.dtypes import DType
from tensorkiln.errors import InvalidArgumentError, NotFoundError, OpError, nearest
from tensorkiln.frontends import read_source
from tensorkiln.frontends.functions import SavedFunction
from tensorkiln.frontends.source import NamedTensor, Source
from tensorkiln.frontends.specs import TensorSpec, declared_spec, shape_text
from tensorkiln.graph.freezing import repair_frozen
from tensorkiln.graph.nodes import ARGUMENT, FEEDABLE, Endpoint, Function, Node
from tensorkiln.graph.places import ModelFunctions, Place
from tensorkiln.graph.pruning import prune
from tensorkiln.hlo.types import fits
from tensorkiln.model import likely_tensors
from tensorkiln.model.arguments import parse_tags
from tensorkiln.model.requests import feed_spec, only_op_errors
from tensorkiln.ops.filters import filter_of
from tensorkiln.runtime.forecast import Placement, forecast
from tensorkiln.runtime.validation import unsupported_nodes, validate
from tensorkiln.support.locks import cached_property
from tensorkiln.support.records import dataclass

_MAX_PORTS = 1000  # of an op that is not supported, and so does not say how many it has


class RequestSummary:
    """The analysis of one signature, or of the likely outputs of a graph that has none."""

    def __init__(
        self, model: Summary, signature: str | None, inputs: Sequence[NamedTensor], outputs: Sequence[NamedTensor]
    ) -> None:
        source = model.source
        self.signature, self._device, self._shapes = signature, model.device, model.shapes
        self._source, self._inputs = source, {source.tensor(x.name): x for x in inputs}
        fetches = [source.tensor(x.name) for x in outputs]
        self.function = repair_frozen(prune(source.graph, list(self._inputs), fetches))
        self.ends = {tensor.node for tensor in (*self._inputs, *fetches)}
        self.nodes = [name for name in source.nodes if name in self.function.nodes or name in self.ends]

    @cached_property
    def functions(self) -> Mapping[str | None, Function]:
        """The request's graph under None, and each function that it calls under its name."""
        return ModelFunctions(self.function).functions

    @cached_property
    def placements(self) -> dict[Place, Placement]:
        """Where each node would run, and why it would not be compiled."""
        fed: dict[Place, Placement] = {
            (None, tensor.node): Placement(self._source.nodes[tensor.node]) for tensor in self._inputs
        }
        return {**fed, **forecast(self.function, self._device)}

    @cached_property
    def fault(self) -> str | None:
        """The reason that no engine would take the request, even with each unsupported op given as a custom one."""
        try:
            validate(self.function, {node.op for node in unsupported_nodes(self.function)})
        except OpError as error:
            return str(error)
        return None

    @cached_property
    def specs(self) -> dict[Place, list[TensorSpec]]:
        """The dtypes and shapes of the outputs of each node that the request needs."""
        request, source = self.function, self._source
        feeds = [feed_spec(source, x, request, name) for x, name in zip(self._inputs.values(), request.arguments)]
        feeds = [replace(spec, shape=self._shapes.get(x, spec.shape)) for x, spec in zip(self._inputs, feeds)]
        # The ops' lowerings count on a graph that has been validated.
        shapes = {} if self.fault else infer_shapes(request, [(spec.dtype, spec.shape) for spec in feeds])
        specs = {}
        for home, name in self.placements:
            if node := (source.nodes if home is None else self.functions[home].nodes).get(name):
                pairs = zip_longest(_output_dtypes(node), shapes.get((home, name), ()))
                specs[home, name] = [TensorSpec(dtype, shape) for dtype, shape in pairs]
        for tensor, spec in zip(self._inputs, feeds):
            outputs = specs[None, tensor.node]
            outputs += [TensorSpec(None, None)] * (min(tensor.port, _MAX_PORTS) - len(outputs))
            outputs[tensor.port : tensor.port + 1] = [spec]
        return specs

    def with_inferred_shape(self, tensor: NamedTensor) -> NamedTensor:
        name, port = self._source.tensor(tensor.name)
        found = self.specs.get((None, name), [])[port : port + 1]
        if found and found[0].shape is not None:
            return replace(tensor, spec=replace(tensor.spec, shape=found[0].shape))
        return tensor


def _output_dtypes(node: Node) -> list[DType | None]:
    definition = ops.lookup(node.op)
    return [node.attrs.get("T")] if node.op == ARGUMENT else definition.output_dtypes(node.attrs) if definition else []


class SignatureSummary(NamedTuple):
    inputs: Mapping[str, NamedTensor]
    outputs: Mapping[str, NamedTensor]


@dataclass
class Summary:
    source: Source
    device: str
    shapes: dict[Endpoint, tuple[int, ...]]  # those that the user gave
    variables: dict[str, TensorSpec]
    signatures: dict[str, SignatureSummary] = field(default_factory=dict)
    requests: list[RequestSummary] = field(default_factory=list)
    likely_inputs: list[NamedTensor] = field(default_factory=list)  # These two are for a graph without signatures.
    likely_outputs: list[NamedTensor] = field(default_factory=list)
    op_counts: Counter[str] = field(default_factory=Counter)  # of the graph, and the functions that its outputs call
    # Nodes' names, by op.
    unsupported: dict[str, set[str]] = field(default_factory=dict)
    unsupported_elsewhere: dict[str, set[str]] = field(default_factory=dict)
    uncompiled: dict[tuple[str, str], set[str]] = field(default_factory=dict)  # by op and reason
    faults: dict[str, str] = field(default_factory=dict)  # why a request cannot even be looked at
    # The graph of each request, by its title. Without signatures, the root object's functions count too.
    examined: dict[str, Function] = field(default_factory=dict)
    functions: dict[str, SavedFunction] = field(default_factory=dict)
    function_faults: dict[str, str] = field(default_factory=dict)  # of those that are only listed

    def ops_by_device(self) -> dict[str, Counter[str]]:
        """Counts the nodes of each op that work on each device."""
        placed = {
            (place, placement.device): placement
            for request in self.requests
            for place, placement in request.placements.items()
        }
        counts: dict[str, Counter[str]] = {self.device: Counter(), "cpu": Counter()}
        for placement in placed.values():
            if (placement.cluster or placement.reason) and placement.node.op != ARGUMENT:
                counts[placement.device][placement.node.op] += 1
        return counts


def summarize(
    path: Path, tags: str | None, checkpoint: Path | None, device: str, shapes: Mapping[str, tuple[int, ...]]
) -> Summary:
    filter_of(device)
    with only_op_errors():
        source = read_source(path, parse_tags(tags), checkpoint)
        specs = {name: variable.spec for name, variable in source.variables.items()}
        summary = Summary(source, device, _by_tensor(source, shapes), specs)
        for name, signature in source.signatures.items():
            summary.signatures[name] = _examine(summary, name, SignatureSummary(signature.inputs, signature.outputs))
        _read_functions(summary)
        if not source.signatures:
            _examine_likely_request(summary)
            _examine_functions(summary)
        if initializers := source.initializer_nodes():
            _note_unsupported(summary, prune(source.graph, (), (), initializers))
        _count_ops(summary)
        return summary


def _by_tensor(source: Source, shapes: Mapping[str, tuple[int, ...]]) -> dict[Endpoint, tuple[int, ...]]:
    """Resolves the names in --shape: keys of signatures' inputs, or tensors if the graph has no signatures."""
    inputs = [item for signature in source.signatures.values() for item in signature.inputs.items()]
    by_tensor = {}
    for name, shape in shapes.items():
        tensors = [tensor.name for key, tensor in inputs if key == name] if source.signatures else [name]
        if not tensors:
            raise NotFoundError(f"no signature has an input {name!r}", hint=nearest(name, dict(inputs)))
        for tensor in map(source.tensor, tensors):
            node = source.nodes[tensor.node]
            if node.op in FEEDABLE and not fits(shape, declared := declared_spec(node).shape):
                given, needed = shape_text(shape), shape_text(declared)
                raise InvalidArgumentError(f"the input {name!r} is given the shape {given}, but must have {needed}")
            by_tensor[tensor] = shape
    return by_tensor


def _examine_likely_request(summary: Summary) -> None:
    source = summary.source
    inputs, outputs = (
        {x.name: x for x in find(source)} for find in (likely_tensors.likely_inputs, likely_tensors.likely_outputs)
    )
    if inner := [tensor for tensor in summary.shapes if str(tensor) not in inputs]:
        needed = prune(source.graph, inner, list(map(source.tensor, outputs))).nodes
        inputs = {name: x for name, x in inputs.items() if source.tensor(name).node in needed}
        inputs |= {str(x): NamedTensor(str(x), TensorSpec(source.output_dtype(x), None)) for x in inner}
    examined = _examine(summary, None, SignatureSummary(inputs, outputs))
    summary.likely_inputs, summary.likely_outputs = (list(side.values()) for side in examined)


def _read_functions(summary: Summary) -> None:
    functions = summary.source.functions
    try:
        names = list(functions)
    except OpError as error:
        (summary.function_faults if summary.source.signatures else summary.faults)["the object graph"] = str(error)
        return
    for name in names:
        try:
            summary.functions[name] = functions[name]
        except OpError as error:
            (summary.faults if _is_entry(summary, name) else summary.function_faults)[f"{name}()"] = str(error)


def _is_entry(summary: Summary, function: str) -> bool:
    """Tells whether a function takes the place of a signature."""
    is_public = function == "__call__" or not (function.startswith("_") or "." in function)
    return is_public and not summary.source.signatures


def _examine_functions(summary: Summary) -> None:
    entries = ((name, saved) for name, saved in summary.functions.items() if _is_entry(summary, name))
    for name, trace in ((name, trace) for name, saved in entries for trace in saved.traces):
        title, signature = f"{name}({trace.arguments_text})", trace.signature
        assert signature.call
        try:
            source = summary.source.including(signature)
            feeds = [source.tensor(x.name) for x in signature.inputs.values()]
            request = prune(source.graph, feeds, (), [signature.call])
            _note_unsupported(summary, request)
            summary.examined[title] = request
            validate(request, summary.unsupported)
        except OpError as error:
            summary.faults[title] = str(error)


def _examine(summary: Summary, signature: str | None, tensors: SignatureSummary) -> SignatureSummary:
    """Records what keeps one request from running or compiling. Returns its tensors, with inferred shapes."""
    title = signature or "the likely outputs"
    try:
        request = RequestSummary(summary, signature, *(list(side.values()) for side in tensors))
        _note_unsupported(summary, request.function)
        for placement in request.placements.values():
            if placement.reason and ops.lookup(placement.node.op):
                summary.uncompiled.setdefault((placement.node.op, placement.reason), set()).add(placement.node.name)
        summary.requests.append(request)
        summary.examined[title] = request.function
    except OpError as error:
        summary.faults[title] = str(error)
        return tensors
    if request.fault:
        summary.faults[title] = request.fault
    if signature is not None and not summary.shapes:  # It states its shapes, and tracing takes time.
        return tensors
    return SignatureSummary(*({key: request.with_inferred_shape(x) for key, x in side.items()} for side in tensors))


def _note_unsupported(summary: Summary, request: Function) -> None:
    for node in unsupported_nodes(request):
        summary.unsupported.setdefault(node.op, set()).add(node.name)


def _count_ops(summary: Summary) -> None:
    source, saver = summary.source, summary.source.saver_nodes()
    functions = {x for request in summary.requests for name, x in request.functions.items() if name is not None}
    summary.op_counts.update(source.node_ops.values())
    summary.op_counts.update(x.op for function in functions for x in function.nodes.values() if x.op != ARGUMENT)
    for name, op in source.node_ops.items():
        is_explained = name in saver or op in summary.unsupported or ops.lookup(op)
        if not is_explained and not ops.lookup(source.nodes[name].op):  # Its op may be a function's name.
            summary.unsupported_elsewhere.setdefault(op, set()).add(name)
