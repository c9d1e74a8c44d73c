"""A program that needs no Python around it: every shape is fixed, and every variable has a place."""

from __future__ import annotations

from dataclasses import field
from typing import NamedTuple, TypeAlias

from tensorkiln.dtypes import Array
from tensorkiln.hlo import Computation, TensorType
from tensorkiln.support.records import dataclass

FixedShape: TypeAlias = tuple[int, ...]


class Port(NamedTuple):
    """An input or an output of NAME_run."""

    key: str
    type: TensorType


@dataclass(eq=False)
class State:
    """An array that a handle keeps from run to run."""

    value: Array
    starts_at_random: bool = False
    input: int | None = None  # what is copied into it before each run
    outputs: list[int] = field(default_factory=list)  # where it is copied after each run


@dataclass(frozen=True)
class StaticProgram:
    computation: Computation
    inputs: list[Port]
    outputs: list[Port]
    states: list[State]
    arguments: list[int | State]  # for each parameter that is no weight: an input's position, or a state
    weights: list[Array]
    results: list[int]  # for each result, an output's position
