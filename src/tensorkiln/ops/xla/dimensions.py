"""Reads the attributes and constant inputs that say what each axis of an operand is for."""

from __future__ import annotations

from tensorkiln.dtypes import Array
from tensorkiln.errors import DataLossError, InvalidArgumentError
from tensorkiln.formats import messages
from tensorkiln.hlo import Dim
from tensorkiln.ops.preconditions import require_shape


def read_numbers(kind: type[messages.Message], serialized: str) -> messages.Message:
    try:
        return messages.parse(kind, serialized.encode(errors="surrogateescape"))
    except DataLossError as error:
        raise InvalidArgumentError(f"cannot read dimension_numbers: {error}") from None


def padding_pairs(padding: Array, count: int) -> list[list[Dim]]:
    require_shape("padding", padding, [count, 2])
    return padding.tolist()
