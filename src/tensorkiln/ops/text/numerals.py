"""Numbers read from the lines of a file."""

from __future__ import annotations

from collections.abc import Iterable

from tensorkiln import dtypes
from tensorkiln.dtypes import FLOATS, INTEGERS, STRING, Array, DType
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.hlo.routines.numerals import MAX_SHOWN_BYTES, from_bits, number_bits
from tensorkiln.ops.host_arrays import vector
from tensorkiln.ops.preconditions import require


def parse_numbers(texts: Iterable[bytes], dtype: DType) -> Array:
    """Parses `texts` into a vector. Strings stay as they are."""
    if dtype == STRING:
        return vector(texts)
    require(dtype in INTEGERS | FLOATS, f"cannot read {dtypes.name(dtype)} from text")
    numbers = []
    for text in texts:
        if (bits := number_bits(text, dtype)) is None:
            raise InvalidArgumentError(f"{text[:MAX_SHOWN_BYTES]!r} is not a valid {dtypes.name(dtype)}")
        numbers.append(bits)
    return from_bits(numbers, dtype)
