"""Checks of shapes and attributes that a lowering makes before it builds anything."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tensorkiln.backends.device_arrays import Tensor
from tensorkiln.dtypes import Array
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.hlo import Dim, Value


def require(holds: object, message: str) -> None:
    if not holds:
        raise InvalidArgumentError(message)


def require_rank(name: str, x: Value | Array, *ranks: int) -> None:
    needed = " or ".join(map(str, ranks))
    require(len(x.shape) in ranks, f"{name} must have rank {needed}, but has shape {list(x.shape)}")


def require_min_rank(name: str, x: Value | Array, rank: int) -> None:
    require(len(x.shape) >= rank, f"{name} must have rank {rank} or more, but has shape {list(x.shape)}")


def require_shape(name: str, x: Value | Tensor, shape: Sequence[Dim]) -> None:
    require(x.shape == tuple(shape), f"{name} must have shape {list(shape)}, but has shape {list(x.shape)}")


def require_one_element(name: str, x: Value | Array) -> None:
    """Checks for a scalar, or for the vector of one element that old graphs pass in its place."""
    require(x.shape in ((), (1,)), f"{name} must be a scalar, but has shape {list(x.shape)}")


def require_one_shape(inputs: Sequence[Value]) -> None:
    require(inputs, "needs at least one input")
    for x in inputs:
        require_shape("each input", x, inputs[0].shape)


def require_choice(name: str, found: str, choices: Collection[str]) -> None:
    require(found in choices, f"{name} is {found!r}, but must be one of {', '.join(choices)}")
