"""What stands for a list, an optional or a resource while a graph is lowered, and what their lowerings may ask for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol, TypeVar

from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import UnimplementedError
from tensorkiln.graph.nodes import Callee
from tensorkiln.hlo import Value
from tensorkiln.ops.context import LoweringContext, VariableHandle
from tensorkiln.ops.partial_shapes import PartialShape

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
    """What `TensorList.repeated` is for the elements of two lists together."""
    return b if a is UNSET else a if b is UNSET or a is b else None


@dataclass(frozen=True, eq=False)
class Stacked:
    """A list as one tensor. It can be a result as it is, but an op that takes it needs to know the length."""

    items: Value
    length: Value


@dataclass(frozen=True, eq=False)
class OptionalValue:
    present: Value
    components: tuple[Any, ...] | Unset


class RequestResource:
    """A TensorArray or a Stack: a resource that lasts for one request."""


class TracingContext(LoweringContext, Protocol):
    """The context of the ops that hold state or steer control."""

    @property
    def depth(self) -> int:
        """How many run-time branches and loops lie around the node."""

    def embed(self, array: Array) -> Value:
        """The node's own constant tensor, however large."""

    def tensor(self, x: Any) -> Value:
        """Reads a reference, or fixes the length of a stacked list."""

    def constant(self, value: Value) -> Array:
        """What `value` holds, even if the program must be specialised on it. May raise DataDependentError."""

    def shared_constant(self, value: Any) -> Value | None:
        """If `value` is a known shape or index, a constant that is the same object for equal contents."""

    def variable(self) -> VariableHandle:
        """The model's variable that the node names."""

    def temporary(self, dtype: DType) -> VariableHandle:
        """A variable with no value yet, which lasts for this request."""

    def branch(self, selector: Value, branches: Sequence[Callee], arguments: Sequence[Any]) -> list[Any]:
        """Runs the branch at an s32 `selector`, or the last if there is no such one. True selects the first."""

    def loop(self, condition: Callable[[Sequence[Any]], Value], body: Callee, state: Sequence[Any]) -> list[Any]:
        """Runs `body` on the state while `condition` gives true for it."""

    def facts(self, create: Callable[[], Facts]) -> Facts:
        """The node's notes on what is learnt only later in the graph. They last from one trace to the next."""

    def trace_again(self) -> None:
        """Says that facts have changed which this trace has relied on."""
