"""What flows between nodes while a graph is lowered: HLO values, and stand-ins for lists, optionals and resources."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto
from typing import Protocol, TypeAlias, TypeVar

from tensorkiln.dtypes import DType
from tensorkiln.errors import UnimplementedError
from tensorkiln.hlo import Value
from tensorkiln.ops.partial_shapes import PartialShape
from tensorkiln.ops.resources import Table
from tensorkiln.support.records import dataclass

Facts = TypeVar("Facts")


class NotCompilableError(UnimplementedError):
    """The node named cannot be part of a compiled program, though the executor may be able to run it.

    `path` holds the names of the calls, branches and loops that lead to it, outermost first, and then its own.
    """

    path: tuple[str, ...] = ()

    @staticmethod
    def of(error: UnimplementedError) -> NotCompilableError:
        if isinstance(error, NotCompilableError):
            return error
        refusal = NotCompilableError(error.message, hint=error.hint)
        refusal.node_name, refusal.node_op = error.node_name, error.node_op
        return refusal


class NeedsHostError(NotCompilableError):
    """A lowering does not take these inputs, and has built nothing yet. A program may call the host kernel instead."""


class DataDependentError(NotCompilableError):
    """The node needs at compile time a value that comes from the data of the node `source`."""

    source: str | None = None


class Unset(Enum):
    """Stands for a value that nobody has given yet, or that nobody will read. Any other value may take its place."""

    UNSET = auto()


UNSET = Unset.UNSET


@dataclass(frozen=True, eq=False)
class TensorList:
    """A list whose elements all have one shape."""

    dtype: DType
    declared_shape: PartialShape
    length: Value  # apart from `items`, so that it can be known at compile time
    limit: Value  # the greatest length, or -1
    items: Value | Unset  # the HLO list, once the shape of its elements is known
    # The constant that every element equals, if any. Gradients keep the shapes of a loop's tensors in such lists.
    repeated: Value | Unset | None = None


def common_element(a: Value | Unset | None, b: Value | Unset | None) -> Value | Unset | None:
    """Returns `TensorList.repeated` for the elements of two lists together."""
    return b if a is UNSET else a if b is UNSET or a is b else None


@dataclass(frozen=True, eq=False)
class Stacked:
    """A list as one tensor. It can be a result as it is, but an op that takes it needs to know the length."""

    items: Value
    length: Value


@dataclass(frozen=True, eq=False)
class OptionalValue:
    present: Value
    components: tuple[Traced, ...] | Unset


class RequestResource:
    """A TensorArray or a Stack: a resource that lasts for one request."""


class VariableHandle(Protocol):
    """A variable as a lowering sees it. A resource or Ref input that names a variable arrives as one."""

    @property
    def dtype(self) -> DType: ...

    @property
    def is_initialized(self) -> bool: ...

    def read(self) -> Value:
        """Returns the value at this point. Raises FailedPreconditionError if there is none."""

    def write(self, value: Value) -> None:
        """Takes effect here, after the checks made so far, and stays if a later one fails."""


@dataclass(frozen=True, eq=False)
class TableHandle:
    """A table as a lowering sees it."""

    table: Table
    # Gives the state for a routine, which says whether it writes. It is None if the table is not initialised.
    cell: Callable[[bool], Value | None]


@dataclass(frozen=True, eq=False)
class Choice:
    """The optional that a conditional gave, kept apart for each branch.

    A gradient gets the tensors of a branch in optionals, which hold unrelated things when another branch ran. It
    opens them under a conditional with the same selector, where only one option is left.
    """

    selector: Value
    options: tuple[Traced, ...]


# What an edge carries while a graph is lowered.
Traced: TypeAlias = (
    Value | Unset | Stacked | TensorList | OptionalValue | Choice | VariableHandle | TableHandle | RequestResource
)
