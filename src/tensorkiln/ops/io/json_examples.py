"""Examples in protobuf's JSON form."""

from __future__ import annotations

import json
import struct

from google.protobuf import json_format

from tensorkiln.dtypes import Array
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.formats import messages
from tensorkiln.ops.host_arrays import map_elements
from tensorkiln.ops.registry import HostKernels
from tensorkiln.ops.shape_rules import like_first
from tensorkiln.support.encoding import varints

host_op = HostKernels(__name__)


def _field(number: int, body: bytes) -> bytes:
    return varints(number << 3 | 2, len(body)) + body


def _unpacked(feature: messages.Message) -> bytes:
    """Writes each number as a field of its own, which gives TensorFlow's bytes."""
    match feature.WhichOneof("kind"):
        case "float_list":
            return _field(2, b"".join(struct.pack("<Bf", 1 << 3 | 5, x) for x in feature.float_list.value))
        case "int64_list":
            return _field(3, b"".join(varints(1 << 3, x % 2**64) for x in feature.int64_list.value))
    return feature.SerializeToString()


def _binary(text: bytes) -> bytes:
    try:
        parsed = json.loads(text)
        if not isinstance(parsed, dict):
            raise ValueError("it is not an object")
        example = json_format.ParseDict(parsed, messages.Example())
    except (ValueError, TypeError, RecursionError, json_format.ParseError) as error:
        raise InvalidArgumentError(f"the text is not an Example in JSON: {str(error)[:200]!r}") from None
    if not example.HasField("features"):
        return b""
    # The features keep the order of the text, which a map would lose.
    features = example.features.feature
    names = parsed["features"].get("feature") or ()
    entries = (_field(1, name.encode()) + _field(2, _unpacked(features[name])) for name in names)
    return _field(1, b"".join(_field(1, entry) for entry in entries))


@host_op("DecodeJSONExample", inputs=["json_examples: string"], outputs=["binary_examples: string"])
def decode_json_example(texts: Array) -> Array:
    return map_elements(_binary, texts)


host_op.shapes("DecodeJSONExample")(like_first)
