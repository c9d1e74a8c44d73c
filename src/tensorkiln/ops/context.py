"""What lowerings and host kernels may ask of whoever runs them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from tensorkiln.dtypes import Array, DType
from tensorkiln.graph.nodes import Callee, Node
from tensorkiln.hlo import Value
from tensorkiln.ops.resources import Resources


class VariableHandle(Protocol):
    """A variable as a lowering sees it. A resource or Ref input that names a variable arrives as one."""

    @property
    def dtype(self) -> DType: ...

    @property
    def is_initialized(self) -> bool: ...

    def read(self) -> Value:
        """Its value at this point. Raises FailedPreconditionError if it has none."""

    def write(self, value: Value) -> None:
        """Takes effect here, after the checks made so far, and stays if a later one fails."""


class LoweringContext(Protocol):
    @property
    def node(self) -> Node: ...

    def known(self, value: Value) -> Array | None:
        """What `value` holds, if that follows from constants and shapes alone."""

    def call(self, callee: Callee, arguments: Sequence[Any]) -> list[Any]:
        """Lowers a function's body in place, and returns its results."""

    def node_state(self, initial: Callable[[], Array], *, is_random: bool = False) -> VariableHandle:
        """A hidden variable that belongs to this node and lasts between requests, such as an RNG's counter."""


class HostContext(Protocol):
    @property
    def node(self) -> Node: ...

    @property
    def resources(self) -> Resources: ...

    def call(self, callee: Callee, arguments: Sequence[Any]) -> list[Any]:
        """Runs a function, and returns its results."""

    def asset(self, name: bytes) -> bytes:
        """The contents of a file. Raises an OpError if it lies outside the model's folder."""
