"""Parses a large body of rectangular lists of numbers without making a Python object for each number.

simdjson flattens a list without checking that it is rectangular. So the body's punctuation is compared with what it
would be if every list were as its first elements suggest.
"""

from __future__ import annotations

from contextlib import suppress
from importlib.util import find_spec
from itertools import accumulate
from operator import mul
from typing import Literal

import numpy as np
import orjson

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.serving.limits import MAX_RANK
from tensorkiln.serving.rest.json_text import Document
from tensorkiln.support.records import dataclass

if _HAS_SIMDJSON := find_spec("simdjson") is not None:  # The newest Pythons may lack it.
    import simdjson

_LEAST_BYTES = 32 << 10
# Each list or object that is looked at costs Python as much time as parsing this many bytes would.
_BYTES_FOR_EACH_VISIT = 1024
_WIDE = {"d": dtypes.F64, "i": dtypes.I64, "u": dtypes.U64}
_NOT_PUNCTUATION = b"0123456789+-.eE \t\r\n"


@dataclass(frozen=True)
class Numbers:
    """Stands in a document for a list of lists."""

    _lists: simdjson.Array
    _shape: tuple[int, ...]

    def to_array(self, dtype: DType) -> Array:
        """Raises if the values are not all of that dtype. Parsing the usual way then tells which is not."""
        kind: Literal["d", "i", "u"] = "d" if dtype in dtypes.FLOATS else "u" if dtype == dtypes.U64 else "i"
        if dtype in dtypes.REALS:
            with suppress(TypeError, ValueError), np.errstate(over="ignore"):
                values = np.frombuffer(self._lists.as_buffer(of_type=kind), _WIDE[kind]).reshape(self._shape)
                array = values.astype(dtype)
                if kind == "d" or np.array_equal(array, values):
                    return array
        raise InvalidArgumentError("the numbers are of another type")


def parse(body: bytes) -> Document | None:
    """Returns the document with `Numbers` in the place of its lists of numbers, or None if it is of another form."""
    if len(body) < _LEAST_BYTES or not _HAS_SIMDJSON:
        return None
    with suppress(ValueError, RuntimeError, KeyError):  # which covers all that simdjson raises
        walk = _Walk(len(body))
        document, punctuation = walk.visit(simdjson.Parser().parse(body), 0)
        if isinstance(document, dict) and punctuation == body.translate(None, _NOT_PUNCTUATION):
            return document
    return None


class _Walk:
    def __init__(self, size: int) -> None:
        self._visits_left, self._values_left = size // _BYTES_FOR_EACH_VISIT, size

    def visit(self, node: object, depth: int) -> tuple[object, bytes]:
        """Gives a node's value and its expected punctuation. Raises ValueError if that is not worth it."""
        self._visits_left -= 1
        if self._visits_left < 0 or depth > 3:
            raise ValueError
        if isinstance(node, simdjson.Object):
            if "b64" in node:
                raise ValueError
            members = {key: self.visit(node[key], depth + 1) for key in node}
            pairs = [_punctuation(key) + b":" + text for key, (_, text) in members.items()]
            return {key: value for key, (value, _) in members.items()}, b"{%b}" % b",".join(pairs)
        if not isinstance(node, simdjson.Array):
            return node, _punctuation(node)
        if len(node) and isinstance(node[0], simdjson.Object):
            items = [self.visit(item, depth + 1) for item in node]
            return [value for value, _ in items], b"[%b]" % b",".join(text for _, text in items)
        return self._numbers(node)

    def _numbers(self, node: simdjson.Array) -> tuple[object, bytes]:
        first: object = node
        shape: list[int] = []
        while isinstance(first, simdjson.Array) and len(first) and len(shape) < MAX_RANK - 1:
            shape.append(len(first))
            first = first[0]
        self._values_left -= sum(accumulate(shape, mul))
        if type(first) not in (int, float) or self._values_left < 0:
            raise ValueError
        text = b""
        for size in reversed(shape):
            text = b"[%b%b]" % ((text + b",") * (size - 1), text)
        return Numbers(node, tuple(shape)), text


def _punctuation(scalar: object) -> bytes:
    return orjson.dumps(scalar).translate(None, _NOT_PUNCTUATION)
