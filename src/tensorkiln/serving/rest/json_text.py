"""Parses JSON bodies, with NaN and Infinity, and quotes their values in errors."""

from __future__ import annotations

import binascii
import json
from typing import TypeAlias, TypeGuard

import orjson
import pybase64

from tensorkiln.errors import InvalidArgumentError
from tensorkiln.serving.limits import MAX_JSON_VALUES
from tensorkiln.serving.status import TooLargeError

Document: TypeAlias = dict[str, object]

_SHOWN_LENGTH = 200
_TYPE_NAMES = {type(None): "Null", dict: "Object", str: "String", int: "Number", float: "Number"}


def check_size(body: bytes) -> None:
    """Bounds the objects that parsing would make, without making any."""
    if len(body) > MAX_JSON_VALUES and sum(map(body.count, (b",", b"[", b"{"))) > MAX_JSON_VALUES:
        raise TooLargeError(f"the JSON passes the limit of {MAX_JSON_VALUES:,} values", hint="use gRPC")


def parse(body: bytes) -> Document:
    if not body or body.isspace():
        raise InvalidArgumentError("JSON Parse error: The document is empty. at offset: 0")
    try:
        try:
            document = orjson.loads(body)
        except orjson.JSONDecodeError:
            if b"NaN" not in body and b"Infinity" not in body:
                raise
            document = json.loads(body.decode())  # which is slower, but takes those
    except json.JSONDecodeError as error:
        raise InvalidArgumentError(f"JSON Parse error: Invalid value. at offset: {error.pos}: {error.msg}") from None
    except (RecursionError, ValueError):
        raise InvalidArgumentError("JSON Parse error: it is nested too deeply, or is not UTF-8") from None
    if type(document) is not dict:
        raise bad_value(document, "Is not object")
    return document


def shown(value: object) -> str:
    """Quotes the start of a value, however large it is."""
    text = ""
    for piece in json.JSONEncoder(default=lambda numbers: "...").iterencode(value):
        if len(text := text + piece[: _SHOWN_LENGTH + 1]) > _SHOWN_LENGTH:
            return text[:_SHOWN_LENGTH] + "..."
    return text


def type_of(value: object) -> str:
    return str(value) if isinstance(value, bool) else _TYPE_NAMES.get(type(value), "Array")


def bad_value(value: object, complaint: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"JSON Value: {shown(value)} {complaint}")


def signature_name(document: Document) -> str:
    if not isinstance(name := document.get("signature_name", ""), str):
        raise bad_value(document, "not formatted correctly. 'signature_name' key must be a string value.")
    return name


def is_base64(value: object) -> TypeGuard[dict[str, str]]:
    return type(value) is dict and len(value) == 1 and type(value.get("b64")) is str


def to_bytes(value: object) -> bytes:
    """Converts a string, or an object such as {"b64": "AAE="}."""
    if type(value) is str:
        return value.encode(errors="surrogatepass")
    if not is_base64(value):
        raise bad_value(value, "not formatted correctly for base64 data")
    try:
        try:
            return pybase64.b64decode(value["b64"], validate=True)
        except binascii.Error:  # Line breaks are allowed, and padding is optional.
            text = "".join(value["b64"].split())
            return pybase64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise InvalidArgumentError("Unable to base64 decode") from None
