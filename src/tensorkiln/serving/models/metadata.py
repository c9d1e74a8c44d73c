"""Describes a model's signatures as clients see them."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from tensorkiln.errors import OpError
from tensorkiln.formats import tensors
from tensorkiln.formats.messages import Message, SignatureDef, TensorProto
from tensorkiln.frontends.source import NamedTensor, SignatureSpec, Source
from tensorkiln.frontends.specs import TensorSpec, declared_spec
from tensorkiln.frontends.tensorflow.source import signature_defs_of
from tensorkiln.graph.nodes import FEEDABLE
from tensorkiln.model.likely_tensors import likely_inputs, likely_outputs
from tensorkiln.support.records import dataclass

DEFAULT_SIGNATURE = "serving_default"
CLASSIFY, PREDICT, REGRESS = (f"tensorflow/serving/{name}" for name in ("classify", "predict", "regress"))

_DATA_TYPES = TensorProto.DESCRIPTOR.fields_by_name["dtype"].enum_type.values_by_number


@dataclass(frozen=True)
class ServedSignature:
    name: str
    method: str
    definition: SignatureSpec
    inputs: Mapping[str, TensorSpec]  # as the graph has them, which overrides the signature
    outputs: frozenset[str]
    defaults: frozenset[str]
    quantized: Mapping[str, int]  # the dtype's number of each quantized output


def dtype_name(number: int) -> str:
    return str(_DATA_TYPES[number].name if number in _DATA_TYPES else number)


def describe(source: Source) -> tuple[dict[str, ServedSignature], dict[str, bytes]]:
    """Returns the signatures, and the serialized SignatureDefs. A graph without any gets a default one."""
    definitions = source.signatures or {DEFAULT_SIGNATURE: _likely_signature(source)}
    serialized = dict(signature_defs_of(source))
    signatures = {}
    for name, definition in definitions.items():
        if name not in serialized:
            serialized[name] = _signature_def(definition).SerializeToString()
        proto = SignatureDef.FromString(serialized[name])
        signatures[name] = ServedSignature(
            name,
            proto.method_name,
            definition,
            {key: _fed_spec(source, tensor) for key, tensor in definition.inputs.items()},
            frozenset(definition.outputs),
            frozenset(definition.defaults),
            {key: info.dtype for key, info in proto.outputs.items() if tensors.quantized_number(info.dtype)},
        )
    return signatures, serialized


def _likely_signature(source: Source) -> SignatureSpec:
    sides = likely_inputs(source), likely_outputs(source)
    inputs, outputs = ({x.name.removesuffix(":0"): x for x in side} for side in sides)
    return SignatureSpec(inputs, outputs, {})


def _fed_spec(source: Source, tensor: NamedTensor) -> TensorSpec:
    spec = replace(tensor.spec, shape=tensor.spec.shape or None)
    with suppress(OpError):  # It is no fault until a request needs this signature.
        if (node := source.node(tensor.name)).op in FEEDABLE:
            return declared_spec(node)
        if (dtype := source.output_dtype(source.tensor(tensor.name))) is not None:
            return replace(spec, dtype=dtype)
    return spec


def _signature_def(definition: SignatureSpec) -> Message:
    def info(tensor: NamedTensor) -> dict[str, object]:
        dtype, shape = tensor.spec.dtype, tensor.spec.shape
        sizes = tensors.shape_fields(tuple(-1 if size is None else size for size in shape or ()))
        return {
            "name": tensor.name,
            "dtype": 0 if dtype is None else tensors.NUMBER_OF_DTYPE[dtype],
            "tensor_shape": {"unknown_rank": True} if shape is None else sizes,
        }

    return SignatureDef(
        inputs={key: info(tensor) for key, tensor in definition.inputs.items()},
        outputs={key: info(tensor) for key, tensor in definition.outputs.items()},
        method_name=PREDICT,
    )
