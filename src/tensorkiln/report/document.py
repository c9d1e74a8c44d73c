"""Turns a model's summary into JSON values."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from tensorkiln import dtypes
from tensorkiln.frontends.functions import Trace
from tensorkiln.frontends.source import NamedTensor
from tensorkiln.frontends.specs import TensorSpec, shape_text
from tensorkiln.frontends.tensorflow import tags_of
from tensorkiln.graph.nodes import ARGUMENT, OUTPUT_DTYPES, OUTPUT_SHAPES, Callee, Function, Node, partial_shape
from tensorkiln.model.readiness import missing_libraries
from tensorkiln.model.summary import RequestSummary, Summary
from tensorkiln.report import schema
from tensorkiln.report.contents import Contents
from tensorkiln.runtime.validation import is_supported

_MAX_ITEMS = 16
_MAX_CHARACTERS = 200


def document(summary: Summary, contents: Contents) -> schema.ModelJson:
    source, tags = summary.source, tags_of(summary.source)
    return {
        "schema_version": schema.VERSION,
        "path": str(source.path),
        "format": source.format,
        "tags": tags.chosen,
        "tag_sets": tags.available,
        "checkpoint": None if source.checkpoint is None else str(source.checkpoint),
        "device": summary.device,
        "signatures": {
            name: {"inputs": _tensors(x.inputs), "outputs": _tensors(x.outputs)}
            for name, x in summary.signatures.items()
        },
        "saved_functions": {name: list(map(_trace, saved.traces)) for name, saved in summary.functions.items()},
        "likely_inputs": list(map(_tensor, summary.likely_inputs)),
        "likely_outputs": list(map(_tensor, summary.likely_outputs)),
        "variables": {name: _spec(spec) for name, spec in summary.variables.items()},
        "op_counts": dict(sorted(summary.op_counts.items())),
        "unsupported": _by_op(summary.unsupported),
        "unsupported_elsewhere": _by_op(summary.unsupported_elsewhere),
        "missing_libraries": _by_op(missing_libraries(summary)),
        "uncompiled": [
            {"op": op, "reason": reason, "nodes": sorted(names)}
            for (op, reason), names in sorted(summary.uncompiled.items())
        ],
        "faults": summary.faults | summary.function_faults | contents.faults,
        "nodes": _nodes(contents.nodes.values()),
        "functions": {name: _function(function) for name, function in contents.functions.items()},
        "requests": list(map(_request, summary.requests)),
    }


def _spec(spec: TensorSpec) -> schema.SpecJson:
    return {"dtype": None if spec.dtype is None else dtypes.name(spec.dtype), "shape": spec.shape}


def _tensor(tensor: NamedTensor) -> schema.TensorJson:
    return {"tensor": tensor.name, **_spec(tensor.spec)}


def _tensors(tensors: Mapping[str, NamedTensor]) -> dict[str, schema.TensorJson]:
    return {key: _tensor(tensor) for key, tensor in tensors.items()}


def _trace(trace: Trace) -> schema.TraceJson:
    inputs, outputs = (
        {key: _spec(x.spec) for key, x in side.items()} for side in (trace.signature.inputs, trace.signature.outputs)
    )
    return {"arguments": trace.arguments_text, "inputs": inputs, "outputs": outputs}


def _by_op(nodes: Mapping[str, set[str]]) -> dict[str, list[str]]:
    return {op: sorted(names) for op, names in sorted(nodes.items())}


def _function(function: Function) -> schema.FunctionJson:
    results = list(map(str, function.results))
    return {"arguments": function.arguments, "results": results, "nodes": _nodes(function.nodes.values())}


def _nodes(nodes: Iterable[Node]) -> list[schema.NodeJson]:
    return [
        {
            "name": node.name,
            "op": node.op,
            "supported": node.op == ARGUMENT or is_supported(node.op),
            "inputs": list(map(str, node.inputs)),
            "controls": node.controls,
            "calls": _calls(node),
            "attributes": {
                name: _format_attribute(value)
                for name, value in sorted(node.attrs.items())
                if name not in (OUTPUT_SHAPES, OUTPUT_DTYPES)
            },
        }
        for node in nodes
    ]


def _calls(node: Node) -> dict[str, str]:
    calls: dict[str, str] = {}
    for name, value in node.attrs.items():
        items = {f"{name}[{at}]": x for at, x in enumerate(value)} if isinstance(value, list) else {name: value}
        calls |= {role: x.name for role, x in items.items() if isinstance(x, Callee)}
    return calls


def _format_attribute(value: object) -> str:
    """Formats an attribute's value for people to read, cutting a long one short."""
    match value:
        case list():
            items = [_format_attribute(item) for item in value[:_MAX_ITEMS]]
            return f"[{', '.join([*items, '...'] if len(value) > _MAX_ITEMS else items)}]"
        case np.ndarray():
            spec = TensorSpec(value.dtype, value.shape)
            return str(spec) if value.size > _MAX_ITEMS else f"{spec} = {_format_attribute(value.tolist())}"
        case np.dtype():
            return dtypes.name(value)
        case tuple():
            return shape_text(partial_shape(value))
        case Callee():
            return value.name
        case str() | bytes():
            return repr(value[:_MAX_CHARACTERS]).removeprefix("b") + "..." * (len(value) > _MAX_CHARACTERS)
        case float():
            return f"{value:.7g}"
    return "unknown" if value is None else str(value)


def _request(request: RequestSummary) -> schema.RequestJson:
    nodes: dict[str, schema.PlanJson] = {}
    functions: dict[str, dict[str, schema.PlanJson]] = {}
    for (function, name), outputs in request.specs.items():
        placement = request.placements[function, name]
        plans = nodes if function is None else functions.setdefault(function, {})
        plans[name] = {
            "cluster": placement.cluster,
            "device": placement.device,
            "reason": placement.reason,
            "outputs": list(map(_spec, outputs)),
        }
    return {"signature": request.signature, "nodes": nodes, "functions": functions}
