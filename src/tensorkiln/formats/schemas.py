"""Builds message classes from .proto files, so that nothing needs protoc."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_PACKAGE = "tensorkiln"
_POOL = descriptor_pool.DescriptorPool()
_Field = descriptor_pb2.FieldDescriptorProto
_DEFINITION = re.compile(r"(enum|message) (\w+) \{((?:[^{}]+|\{[^{}]*\})*)\}")
_ONEOF = re.compile(r"oneof (\w+) \{([^}]*)\}")
_FIELD = re.compile(r"(repeated |map<string, )?(\w+)>? (\w+) = (\d+);")


def _add_field(message: Any, name: str, number: int, kind: str, repeated: bool = False) -> Any:
    field = message.field.add(name=name, number=number, label=_Field.LABEL_REPEATED if repeated else None)
    if kind.islower():
        field.type = getattr(_Field, f"TYPE_{kind.upper()}")
    else:
        field.type_name = kind
    return field


def _add_message(message: Any, body: str) -> None:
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


def read_schema(path: Path, package: str) -> Callable[[str], Any]:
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


own_class = read_schema(Path(__file__).with_name("schema.proto"), _PACKAGE)
