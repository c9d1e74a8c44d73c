"""The message classes of schema.proto, as attributes. A warm start parses no message, so protobuf is imported late."""

from __future__ import annotations

import io
import re
from typing import Any, TypeAlias

from tensorkiln.errors import DataLossError

# Classes that are made at run time have no static type.
Message: TypeAlias = Any
MessageClass: TypeAlias = Any


def __getattr__(name: str) -> MessageClass:
    if not name[0].isupper():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tensorkiln.formats.schemas import own_class

    return globals().setdefault(name, own_class(name))


def parse(kind: MessageClass, data: bytes | memoryview) -> Message:
    from google.protobuf.message import DecodeError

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
