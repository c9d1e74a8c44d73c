"""Writes a model's status and metadata as protobuf's JSON mapping would, with every field and its own name."""

from __future__ import annotations

from collections.abc import Iterable

import orjson
from google.protobuf import json_format

from tensorkiln.formats.messages import Message, SignatureDef
from tensorkiln.serving.models.metadata import dtype_name
from tensorkiln.serving.models.servable import Servable
from tensorkiln.serving.models.versions import VersionStatus
from tensorkiln.serving.status import code_of, message_of


def model_status(statuses: Iterable[VersionStatus]) -> bytes:
    versions = [
        {
            "version": str(version),
            "state": state.name,
            "status": {"error_code": code_of(error).name, "error_message": message_of(error)},
        }
        for version, state, error in statuses
    ]
    return _indented({"model_version_status": versions})


def model_metadata(servable: Servable) -> bytes:
    signatures = {name: _signature(SignatureDef.FromString(x)) for name, x in sorted(servable.signature_defs.items())}
    spec = {"name": servable.name, "signature_name": "", "version": str(servable.version)}
    return _indented({"model_spec": spec, "metadata": {"signature_def": {"signature_def": signatures}}})


def _indented(document: object) -> bytes:
    return orjson.dumps(document, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)


def _signature(definition: Message) -> dict[str, object]:
    return {
        "inputs": {key: _tensor_info(x) for key, x in sorted(definition.inputs.items())},
        "outputs": {key: _tensor_info(x) for key, x in sorted(definition.outputs.items())},
        "method_name": definition.method_name,
        "defaults": {key: _as_dict(x) for key, x in definition.defaults.items()},
    }


def _tensor_info(info: Message) -> dict[str, object]:
    fields: dict[str, object] = {"dtype": dtype_name(info.dtype)}
    if info.HasField("tensor_shape"):
        dims = [{"size": str(x.size), "name": x.name.decode(errors="replace")} for x in info.tensor_shape.dim]
        fields["tensor_shape"] = {"dim": dims, "unknown_rank": info.tensor_shape.unknown_rank}
    if info.HasField("coo_sparse"):
        return fields | {"coo_sparse": _as_dict(info.coo_sparse)}
    if info.HasField("composite_tensor"):
        return fields | {"composite_tensor": {"components": list(map(_tensor_info, info.composite_tensor.components))}}
    return fields | {"name": info.name}


def _as_dict(message: Message) -> object:
    return json_format.MessageToDict(message, preserving_proto_field_name=True)
