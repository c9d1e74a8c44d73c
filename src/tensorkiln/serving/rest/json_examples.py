"""Converts the examples of a :classify or :regress request to serialized tf.Examples."""

from __future__ import annotations

from tensorkiln.errors import InvalidArgumentError
from tensorkiln.formats.messages import Example, Message
from tensorkiln.serving.calls import Context
from tensorkiln.serving.rest.json_text import Document, bad_value, is_base64, to_bytes, type_of

_KINDS = {bool: "int64", int: "int64", float: "float", str: "bytes"}


def read_examples(document: Document, context: Context) -> tuple[list[bytes], bytes]:
    """Returns the examples, and the features that they share. Raises if the deadline passes meanwhile."""
    common = _example(document["context"]) if "context" in document else b""
    if "examples" not in document:
        raise bad_value(document, "When method is classify or regress, key 'examples' is expected and was not found")
    if not isinstance(examples := document["examples"], list):
        raise bad_value(document, "Expecting 'examples' value to be an list/array")
    if not examples:
        raise bad_value(document, "'examples' value is an empty array")
    serialized = []
    for example in examples:
        context.time_left()
        serialized.append(_example(example))
    return serialized, common


def _example(features: object) -> bytes:
    if not isinstance(features, dict):
        raise InvalidArgumentError(f"Example must be JSON object but got JSON {type_of(features)}")
    example = Example()
    for name, values in features.items():
        try:
            feature = example.features.feature[name]
        except ValueError:
            raise InvalidArgumentError(f"Feature: {name} has a name that is not UTF-8") from None
        if values != []:
            _fill(feature, name, values if isinstance(values, list) else [values])
    return bytes(example.SerializeToString())


def _fill(feature: Message, name: str, values: list[object]) -> None:
    kind = _kind(name, values[0])
    if any(_kind(name, value) != kind for value in values):
        raise InvalidArgumentError(f"Unexpected element type in feature: {name} expecting type: {kind}")
    if kind == "bytes":
        feature.bytes_list.value.extend(map(to_bytes, values))
    elif kind == "float":
        feature.float_list.value.extend(values)
    else:
        try:
            feature.int64_list.value.extend([int(x) if isinstance(x, bool) else x for x in values])
        except ValueError:
            raise InvalidArgumentError(f"Feature: {name} has uint64 element. Only int64 is supported.") from None


def _kind(name: str, value: object) -> str:
    if kind := "bytes" if is_base64(value) else _KINDS.get(type(value)):
        return kind
    raise InvalidArgumentError(f"Feature: {name} has element with unexpected JSON type: {type_of(value)}")
