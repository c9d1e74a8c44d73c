"""Numbers read from text, by TensorFlow's rules."""

from __future__ import annotations

import re
from collections.abc import Iterable

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import F64, FLOATS, INTEGERS, STRING, Array, DType
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.ops.host_arrays import vector
from tensorkiln.ops.preconditions import require

_INTEGER = re.compile(rb"\s*([+-]?)0*(\d{1,20})\s*")
_HEXADECIMAL = re.compile(rb"\s*[+-]?0[xX]")


def _integer(text: bytes) -> int:
    if not (match := _INTEGER.fullmatch(text)):
        raise ValueError(text)
    return int(match[1] + match[2])


def _real(text: bytes) -> float:
    if b"_" in text:  # which only Python allows between digits
        raise ValueError(text)
    return float.fromhex(text.decode()) if _HEXADECIMAL.match(text) else float(text)


def parse_numbers(texts: Iterable[bytes], dtype: DType) -> Array:
    """Parses `texts` into a vector. Strings stay as they are."""
    if dtype == STRING:
        return vector(texts)
    require(dtype in INTEGERS | FLOATS, f"cannot read {dtypes.name(dtype)} from text")
    parse, wide = (_real, F64) if dtype in FLOATS else (_integer, dtype)
    numbers = []
    for text in texts:
        try:
            numbers.append(wide.type(parse(text)))
        except (ValueError, OverflowError):
            raise InvalidArgumentError(f"{text[:100]!r} is not a valid {dtypes.name(dtype)}") from None
    with np.errstate(over="ignore"):
        return np.array(numbers, wide).astype(dtype)
