"""The methods of the PredictionService, from a request's bytes to a call."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache

from google.protobuf.message import DecodeError

from tensorkiln.dtypes import Array
from tensorkiln.errors import FailedPreconditionError, InvalidArgumentError, UnimplementedError
from tensorkiln.formats.messages import Message, MessageClass
from tensorkiln.serving import messages, signatures
from tensorkiln.serving.calls import Call, Context, Find, ModelSpec, Task, Tensors
from tensorkiln.serving.models.metadata import CLASSIFY, DEFAULT_SIGNATURE, REGRESS
from tensorkiln.serving.models.servable import Servable
from tensorkiln.serving.options import Options
from tensorkiln.serving.rpc.tensor_protos import decode_inputs, encode_tensor
from tensorkiln.support.records import dataclass

_SIGNATURE_DEF = "signature_def"
_SIGNATURE_DEF_MAP = "type.googleapis.com/tensorflow.serving.SignatureDefMap"


def parse_request(kind: MessageClass, data: bytes) -> Message:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InvalidArgumentError("the request is not a valid protocol buffer of its method's type") from None


def spec_of(request: Message) -> ModelSpec:
    if not request.HasField("model_spec"):
        raise InvalidArgumentError("Missing ModelSpec")
    spec = request.model_spec
    if (choice := spec.WhichOneof("version_choice")) is None:
        return ModelSpec(spec.name)
    return (
        ModelSpec(spec.name, spec.version.value)
        if choice == "version"
        else ModelSpec(spec.name, label=spec.version_label)
    )


@dataclass(frozen=True)
class PredictionService:
    find: Find
    options: Options

    def predict(self, data: bytes, context: Context) -> Call:
        request, options = parse_request(messages.PredictRequest, data), self.options
        servable = self.find(spec_of(request), context)
        name = request.model_spec.signature_name or DEFAULT_SIGNATURE
        if (signature := servable.signatures.get(name)) is None:
            raise FailedPreconditionError(f'Serving signature key "{name}" not found.')
        if options.enable_signature_method_name_check:
            signatures.check_predict_method(signature)
        signatures.check_input_keys(signature, set(request.inputs))
        wanted = signatures.filtered_outputs(signature, request.output_filter)
        inputs = decode_inputs(request.inputs, signature.inputs, options.max_request_bytes, context)

        def encode(outputs: Tensors) -> bytes:
            response = messages.PredictResponse()
            response.model_spec = _model_spec(servable.name, servable.version, name)
            for key, x in outputs.items():
                encode_tensor(x, response.outputs[key], options.enable_serialization_as_tensor_content)
            for key in signature.quantized:
                if key in outputs:
                    response.outputs[key].dtype = signature.quantized[key]
            return _serialized(response)

        return Call(servable, [Task(name, wanted, inputs)], encode)

    def classify(self, data: bytes, context: Context) -> Call:
        return self._on_examples(CLASSIFY, messages.ClassificationResponse, data, context)

    def regress(self, data: bytes, context: Context) -> Call:
        return self._on_examples(REGRESS, messages.RegressionResponse, data, context)

    def _on_examples(self, method: str, response_class: MessageClass, data: bytes, context: Context) -> Call:
        request = parse_request(messages.ExamplesRequest, data)
        servable = self.find(spec_of(request), context)
        name = request.model_spec.signature_name or DEFAULT_SIGNATURE
        if name not in servable.signatures:
            raise InvalidArgumentError(f"No signature was found with the name: {name}")
        examples = self._examples(request.input, context)

        def encode(outputs: Tensors) -> bytes:
            response = response_class(model_spec=_model_spec(servable.name, servable.version, name))
            _fill_result(method, response.result, outputs, len(examples))
            return _serialized(response)

        return Call(servable, [self._task(servable, name, method, examples)], encode)

    def multi_inference(self, data: bytes, context: Context) -> Call:
        request = parse_request(messages.MultiInferenceRequest, data)
        if not request.tasks:
            raise InvalidArgumentError("Inference request is empty: it has no tasks")
        _require_one_model(task.model_spec.name for task in request.tasks)
        servable, methods = self.find(spec_of(request.tasks[0]), context), dict[str, str]()
        for task in request.tasks:
            if (name := task.model_spec.signature_name or DEFAULT_SIGNATURE) in methods:
                raise InvalidArgumentError(f"Duplicate evaluation of signature: {name}")
            if name not in servable.signatures:
                raise InvalidArgumentError(f"Requested signature not found in model graph: {name}")
            if task.method_name not in (CLASSIFY, REGRESS):
                raise UnimplementedError(f"Unsupported signature method_name: {task.method_name}")
            methods[name] = task.method_name
        examples = self._examples(request.input, context)

        def encode(*each: Tensors) -> bytes:
            response = messages.MultiInferenceResponse()
            for task, outputs in zip(request.tasks, each):
                spec = _model_spec(servable.name, servable.version, task.model_spec.signature_name or DEFAULT_SIGNATURE)
                result = response.results.add(model_spec=spec)
                part = result.classification_result if task.method_name == CLASSIFY else result.regression_result
                _fill_result(task.method_name, part, outputs, len(examples))
            return _serialized(response)

        return Call(
            servable, [self._task(servable, name, method, examples) for name, method in methods.items()], encode
        )

    def get_model_metadata(self, data: bytes, context: Context) -> Call:
        request = parse_request(messages.GetModelMetadataRequest, data)
        spec = spec_of(request)
        if not request.metadata_field:
            raise InvalidArgumentError("GetModelMetadataRequest must specify at least one metadata_field")
        for name in request.metadata_field:
            if name != _SIGNATURE_DEF:
                raise InvalidArgumentError(f"Metadata field {name} is not supported")
        servable = self.find(spec, context)
        packed = _serialized(messages.SignatureDefMap(signature_def=servable.signature_defs))
        response = messages.GetModelMetadataResponse(
            model_spec=_model_spec(servable.name, servable.version, ""),
            metadata={_SIGNATURE_DEF: {"type_url": _SIGNATURE_DEF_MAP, "value": packed}},
        )
        return Call(servable, [], response.SerializeToString)

    def _examples(self, given: Message, context: Context) -> Array:
        examples = getattr(given, given.WhichOneof("kind") or "example_list")
        return signatures.examples_tensor(examples.examples, examples.context, self.options.max_request_bytes, context)

    def _task(self, servable: Servable, name: str, method: str, examples: Array) -> Task:
        checks_method = self.options.enable_signature_method_name_check
        return signatures.examples_task(servable.signatures[name], method, examples, checks_method)


def _require_one_model(names: Iterable[str]) -> None:
    distinct = set(names)
    if "" in distinct:
        raise InvalidArgumentError("Found ModelSpec with an empty model name.")
    if len(distinct) > 1:
        raise InvalidArgumentError("All ModelSpecs in a MultiInferenceRequest must access the same model name.")


def _fill_result(method: str, result: Message, outputs: Tensors, count: int) -> None:
    if method == REGRESS:
        for value in signatures.regressions(outputs, count).tolist():
            result.regressions.add(value=value)
        return
    labels, scores = signatures.classifications(outputs, count)
    for row in zip(labels.tolist(), scores.tolist()):
        classes = result.classifications.add().classes
        for label, score in zip(*row):
            classes.add(label=label, score=score)


@lru_cache(1024)
def _model_spec(name: str, version: int, signature: str) -> bytes:
    return _serialized(messages.ModelSpec(name=name, version={"value": version}, signature_name=signature))


def _serialized(message: Message) -> bytes:
    data: bytes = message.SerializeToString()
    return data
