"""What lowering a function gives. A stored program needs these, and not the tracer."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import field
from typing import NamedTuple

from tensorkiln.bridge.guards import Guards, SymbolSource
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import OpError
from tensorkiln.graph.nodes import Node
from tensorkiln.hlo import Computation, TensorType, Value
from tensorkiln.hlo.ir import Parameter
from tensorkiln.hlo.types import holds
from tensorkiln.ops.resources import Resource, Variable
from tensorkiln.ops.symbolic import NotCompilableError
from tensorkiln.support.records import dataclass

# A node, and the ports of the outputs that its call gives.
Called = tuple[Node, tuple[int, ...]]


@dataclass(frozen=True)
class Bindings:
    """What a computation's parameters stand for: the first six fields in turn."""

    arguments: list[int]  # positions among the function's arguments
    updated: list[Variable]  # refs to their own arrays
    replaced: list[tuple[Variable, TensorType]]  # a ref to a new array, and one to a flag that is set once written
    read_each_call: list[Variable]  # those of an open shape, which cannot be weights
    read: list[Variable]  # weights
    constants: dict[Hashable, Array]  # weights, by their identities
    handles: list[tuple[int, Resource]]  # results that are variables or tables, and their positions
    called: dict[str, Called] = field(default_factory=dict)  # what the host calls run, by their targets

    @property
    def writes(self) -> bool:
        return bool(self.updated or self.replaced)


@dataclass(frozen=True, eq=False)
class Lowered:
    computation: Computation
    guards: Guards
    bindings: Bindings
    has_xla_op: bool
    failure: OpError | None  # what every call raises that gets past the checks and the writes
    pinned: list[SymbolSource]  # the sizes of which it serves only one value


class Refusal(NamedTuple):
    """Why a function is not one program, for any call that meets the guards."""

    error: NotCompilableError
    guards: Guards


def first_holding(computation: Computation, *allowed: DType) -> Value | None:
    """Finds an instruction with elements of one of these dtypes. It prefers one that comes from an op."""
    found = [x for x in computation.walk() if holds(x.type, *allowed)]
    return min(found, key=lambda instruction: isinstance(instruction, Parameter), default=None)
