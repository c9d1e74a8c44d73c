"""Reads the attributes and constant inputs that say what each axis of an operand is for."""

from __future__ import annotations

from collections.abc import Iterable

from tensorkiln.dtypes import Array
from tensorkiln.errors import DataLossError, InvalidArgumentError
from tensorkiln.formats import messages
from tensorkiln.hlo import Dim
from tensorkiln.ops.preconditions import require, require_shape


def read_numbers(kind: type[messages.Message], serialized: str) -> messages.Message:
    try:
        return messages.parse(kind, serialized.encode(errors="surrogateescape"))
    except DataLossError as error:
        raise InvalidArgumentError(f"cannot read dimension_numbers: {error}") from None


def other_axes(name: str, axes: Iterable[int], rank: int) -> list[int]:
    """Returns the axes that are not among `axes`, which must be distinct and in range."""
    axes = list(axes)
    others = [axis for axis in range(rank) if axis not in axes]
    require(len(axes) + len(others) == rank, f"{name} are {axes}, but must be distinct and in [0, {rank})")
    return others


def padding_pairs(padding: Array, count: int) -> list[list[Dim]]:
    require_shape("padding", padding, [count, 2])
    return padding.tolist()
