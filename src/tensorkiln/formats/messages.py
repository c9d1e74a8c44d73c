"""Builds the message classes of schema.proto when it is imported, so that nothing needs protoc."""

from __future__ import annotations

import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from tensorkiln.errors import DataLossError

# Classes that are made at run time have no static type.
Message: TypeAlias = Any
MessageClass: TypeAlias = Any

_PACKAGE = "tensorkiln"
_POOL = descriptor_pool.DescriptorPool()
_Field = descriptor_pb2.FieldDescriptorProto
_DEFINITION = re.compile(r"(enum|message) (\w+) \{((?:[^{}]+|\{[^{}]*\})*)\}")
_ONEOF = re.compile(r"oneof (\w+) \{([^}]*)\}")
_FIELD = re.compile(r"(repeated |map<string, )?(\w+)>? (\w+) = (\d+);")


def _add_field(message: Message, name: str, number: int, kind: str, repeated: bool = False) -> Message:
    field = message.field.add(name=name, number=number, label=_Field.LABEL_REPEATED if repeated else None)
    if kind.islower():
        field.type = getattr(_Field, f"TYPE_{kind.upper()}")
    else:
        field.type_name = kind
    return field


def _add_message(message: Message, body: str) -> None:
    fields = {}
    for label, kind, name, number in _FIELD.findall(body):
        if label.startswith("map"):
            entry = message.nested_type.add(name=f"{name.title().replace('_', '')}Entry", options={"map_entry": True})
            _add_field(entry, "key", 1, "string")
            _add_field(entry, "value", 2, kind)
            kind = entry.name
        fields[name] = _add_field(message, name, int(number), kind, repeated=bool(label))
    for index, (oneof, members) in enumerate(_ONEOF.findall(body)):
        message.oneof_decl.add(name=oneof)
        for _, _, name, _ in _FIELD.findall(members):
            fields[name].oneof_index = index


def read_schema(path: Path, package: str) -> Callable[[str], MessageClass]:
    """Reads a .proto file, and returns a function that gives each of its classes by name.

    A file of another package may use the messages of our own schema.proto.
    """
    text = re.sub("//.*", "", path.read_text("utf-8"))
    imports = [] if package == _PACKAGE else [f"{_PACKAGE}.proto"]
    file = descriptor_pb2.FileDescriptorProto(
        name=f"{package}.proto", package=package, syntax="proto3", dependency=imports
    )
    for keyword, name, body in _DEFINITION.findall(text):
        if keyword == "enum":
            values = [{"name": key, "number": int(number)} for key, number in re.findall(r"(\w+) = (\d+);", body)]
            file.enum_type.add(name=name, value=values)
        else:
            _add_message(file.message_type.add(name=name), body)
    _POOL.AddSerializedFile(file.SerializeToString())
    return lambda name: message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"{package}.{name}"))


_class = read_schema(Path(__file__).with_name("schema.proto"), _PACKAGE)

AssetFileDef = _class("AssetFileDef")
BundleEntryProto = _class("BundleEntryProto")
BundleHeaderProto = _class("BundleHeaderProto")
CheckpointState = _class("CheckpointState")
CompositeTensorVariantMetadata = _class("CompositeTensorVariantMetadata")
Config = _class("Config")
ConvolutionDimensionNumbers = _class("ConvolutionDimensionNumbers")
DotDimensionNumbers = _class("DotDimensionNumbers")
Example = _class("Example")
FunctionDef = _class("FunctionDef")
GatherDimensionNumbers = _class("GatherDimensionNumbers")
GraphDef = _class("GraphDef")
MetaGraphDef = _class("MetaGraphDef")
NodeDef = _class("NodeDef")
OpDef = _class("OpDef")
QuantizedConvolutionDimensionNumbers = _class("QuantizedConvolutionDimensionNumbers")
SavedModel = _class("SavedModel")
SavedObjectGraph = _class("SavedObjectGraph")
SavedTensorSlices = _class("SavedTensorSlices")
ScatterDimensionNumbers = _class("ScatterDimensionNumbers")
SequenceExample = _class("SequenceExample")
SignatureDef = _class("SignatureDef")
Summary = _class("Summary")
TensorProto = _class("TensorProto")
TrackableObjectGraph = _class("TrackableObjectGraph")
TensorShapeProto = _class("TensorShapeProto")
VariantTensorDataProto = _class("VariantTensorDataProto")


def parse(kind: MessageClass, data: bytes | memoryview) -> Message:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise DataLossError(f"the bytes are not a valid {kind.DESCRIPTOR.name}") from None


def parse_text(kind: MessageClass, data: bytes, *, strict: bool = False) -> Message:
    """Reads protobuf's text format. Unless `strict`, it passes over the fields that our schema leaves out."""
    from google.protobuf import text_format

    try:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()  # so that any line end ends a comment
        # The parser would look for the type of a spelled-out packed message under TensorFlow's package name.
        text = re.sub(r"(?m)^([ \t]*)\[type\.googleapis\.com/(?:\w+\.)*(\w+)\]", r"\1\2", text)
        return text_format.Merge(text, kind(), allow_unknown_field=not strict)
    except (text_format.ParseError, ValueError, TypeError, RecursionError) as error:
        raise DataLossError(f"the text is not a valid {kind.DESCRIPTOR.name}: {str(error)[:300]!r}") from None
