"""The methods of the REST API that need a loaded version, from a request's body to a call."""

from __future__ import annotations

from contextlib import suppress
from functools import partial

from tensorkiln.errors import InvalidArgumentError
from tensorkiln.serving import signatures
from tensorkiln.serving.calls import Call, Context, Find, ModelSpec, Task, Tensors
from tensorkiln.serving.models.metadata import CLASSIFY, DEFAULT_SIGNATURE, REGRESS
from tensorkiln.serving.options import Options
from tensorkiln.serving.rest import json_metadata, json_numbers, json_outputs, json_text
from tensorkiln.serving.rest.json_examples import read_examples
from tensorkiln.serving.rest.json_inputs import read_inputs
from tensorkiln.support.records import dataclass


@dataclass(frozen=True)
class PredictionApi:
    find: Find
    options: Options

    def predict(self, spec: ModelSpec, body: bytes, context: Context) -> Call:
        json_text.check_size(body)
        if document := json_numbers.parse(body):
            with suppress(InvalidArgumentError):  # The usual way tells better what is wrong.
                return self._predict(spec, document, context)
        return self._predict(spec, json_text.parse(body), context)

    def _predict(self, spec: ModelSpec, document: json_text.Document, context: Context) -> Call:
        name, servable = json_text.signature_name(document) or DEFAULT_SIGNATURE, self.find(spec, context)
        if (signature := servable.signatures.get(name)) is None:
            raise InvalidArgumentError(f'Serving signature name: "{name}" not found in signature def')
        if self.options.enable_signature_method_name_check:
            signatures.check_predict_method(signature)
        encode = json_outputs.as_rows if "instances" in document else json_outputs.as_columns
        return Call(servable, [Task(name, (), read_inputs(document, signature))], encode)

    def classify(self, spec: ModelSpec, body: bytes, context: Context) -> Call:
        return self._on_examples(CLASSIFY, spec, body, context)

    def regress(self, spec: ModelSpec, body: bytes, context: Context) -> Call:
        return self._on_examples(REGRESS, spec, body, context)

    def _on_examples(self, method: str, spec: ModelSpec, body: bytes, context: Context) -> Call:
        json_text.check_size(body)
        document, options = json_text.parse(body), self.options
        name = json_text.signature_name(document) or DEFAULT_SIGNATURE
        examples = signatures.examples_tensor(*read_examples(document, context), options.max_request_bytes, context)
        servable = self.find(spec, context)
        if (signature := servable.signatures.get(name)) is None:
            raise InvalidArgumentError(f"No signature was found with the name: {name}")

        def encode(outputs: Tensors) -> bytes:
            if method == CLASSIFY:
                return json_outputs.classifications(*signatures.classifications(outputs, len(examples)))
            return json_outputs.regressions(signatures.regressions(outputs, len(examples)))

        task = signatures.examples_task(signature, method, examples, options.enable_signature_method_name_check)
        return Call(servable, [task], encode)

    def metadata(self, spec: ModelSpec, body: bytes, context: Context) -> Call:
        servable = self.find(spec, context)
        return Call(servable, [], partial(json_metadata.model_metadata, servable))
