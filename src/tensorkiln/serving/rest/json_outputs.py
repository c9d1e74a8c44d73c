"""Writes results as JSON. A float has the fewest digits that give it back exactly."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from itertools import chain

import numpy as np
import orjson
import pybase64

from tensorkiln import dtypes
from tensorkiln.dtypes import Array
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.serving.calls import Tensors
from tensorkiln.serving.limits import MAX_JSON_VALUES
from tensorkiln.serving.signatures import type_name
from tensorkiln.serving.status import TooLargeError


def as_rows(outputs: Tensors) -> bytes:
    size = None
    for key, x in outputs.items():
        if not x.ndim:
            raise InvalidArgumentError(f"Tensor name: {key} has no shape information")
        if size not in (None, len(x)):
            raise InvalidArgumentError(f"Tensor name: {key} has inconsistent batch size: {len(x)} expecting: {size}")
        size = len(x)
    if len(_writable(outputs)) == 1:
        return b'{"predictions":%b}' % _object_or_tensor(outputs)
    rows = (_object_or_tensor({key: x[row, ...] for key, x in outputs.items()}) for row in range(size or 0))
    return b'{"predictions":%b}' % _list(rows)


def as_columns(outputs: Tensors) -> bytes:
    return b'{"outputs":%b}' % _object_or_tensor(_writable(outputs))


def classifications(labels: Array, scores: Array) -> bytes:
    rows = []
    for names, numbers in zip(labels.tolist(), scores):
        pairs = zip(names, _numbers(numbers)[1:-1].split(b","))
        rows.append(_list(b"[%b,%b]" % (orjson.dumps(_text(name)), score) for name, score in pairs))
    return b'{"results":%b}' % _list(rows)


def regressions(values: Array) -> bytes:
    return b'{"results":%b}' % _numbers(values)


def _writable(outputs: Tensors) -> Tensors:
    if not outputs:
        raise InvalidArgumentError("Cannot convert empty tensor map to JSON")
    for key, x in outputs.items():
        if x.dtype in dtypes.COMPLEX:
            raise InvalidArgumentError(f"Failed to write JSON value for tensor type: {type_name(x.dtype)}")
        if (x.size or math.prod(filter(None, x.shape))) > MAX_JSON_VALUES:
            raise TooLargeError(f"the output {key!r} passes the limit of {MAX_JSON_VALUES:,} values", hint="use gRPC")
    return outputs


def _list(items: Iterable[bytes]) -> bytes:
    return b"[%b]" % b",".join(items)


def _object_or_tensor(outputs: Tensors) -> bytes:
    if len(outputs) == 1:
        return _tensor(*next(iter(outputs.items())))
    return orjson.dumps({key: orjson.Fragment(_tensor(key, x)) for key, x in outputs.items()})


def _text(string: bytes) -> str:
    return string.decode(errors="replace")


def _base64(string: bytes) -> dict[str, str]:
    return {"b64": pybase64.b64encode_as_string(string)}


def _tensor(key: str, x: Array) -> bytes:
    if not x.dtype.hasobject:
        return _numbers(x)
    return orjson.dumps(x.tolist(), default=_base64 if key.endswith("_bytes") else _text)


def _numbers(x: Array) -> bytes:
    if not x.ndim:
        return _numbers(x.reshape(1))[1:-1]
    if not x.size:
        return orjson.dumps(x.tolist())
    x = np.ascontiguousarray(x, dtypes.F32 if x.dtype in dtypes.NARROW_FLOATS else None)
    text = orjson.dumps(x, option=orjson.OPT_SERIALIZE_NUMPY)
    if b"n" not in text:
        return text
    # orjson writes null for NaN and for both infinities.
    words = json.dumps(x[~np.isfinite(x)].tolist()).encode()[1:-1].split(b", ")
    return b"".join(chain.from_iterable(zip(text.split(b"null"), [*words, b""])))
