"""What lowerings and host kernels may ask of whoever runs them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from tensorkiln.dtypes import Array, DType
from tensorkiln.formats.assets import Assets
from tensorkiln.graph.nodes import Callee, Node
from tensorkiln.hlo import Dim, Value
from tensorkiln.ops.resources import HostValue, Resources, Table
from tensorkiln.ops.symbolic import Facts, TableHandle, Traced, VariableHandle


class LoweringContext(Protocol):
    @property
    def node(self) -> Node: ...

    def known(self, value: Value, *, may_be_open: bool = False) -> Array | None:
        """Returns what `value` holds, if that follows from constants and shapes alone.

        With `may_be_open`, it may be an object array that holds open sizes.
        """

    def late_size(self, value: Value, likely: Dim, key: Hashable = None) -> Dim:
        """Makes a size of an integer scalar that comes from data and is never negative. `likely` guides heuristics.

        Scalars that are sure to be equal may be given one `key`, and then get one size.
        """

    def call(self, callee: Callee, arguments: Sequence[Traced]) -> list[Traced]:
        """Lowers a function's body in place, and returns its results."""

    def node_state(self, initial: Callable[[], Array], *, is_random: bool = False) -> VariableHandle:
        """Returns a hidden variable that belongs to this node and lasts between requests, such as an RNG's counter."""


class TracingContext(LoweringContext, Protocol):
    """The context of the ops that hold state or steer control."""

    @property
    def depth(self) -> int:
        """Returns how many run-time branches and loops lie around the node."""

    def embed(self, array: Array, key: Hashable = None) -> Value:
        """Embeds the node's own constant tensor, however large. If it has several, `key` tells them apart."""

    def region(self) -> AbstractContextManager[None]:
        """Surrounds the tracing of a branch or a part of a loop, for a lowering that builds its own."""

    def tensor(self, x: Traced) -> Value:
        """Reads a reference, or fixes the length of a stacked list."""

    def constant(self, value: Value, *, may_be_open: bool = False) -> Array:
        """Returns what `value` holds, even if the program must be specialised on it. May raise DataDependentError."""

    def comes_from_data(self, value: Value) -> bool:
        """Tells whether `constant` would have to make late sizes of these integers."""

    def shared_constant(self, value: Traced) -> Value | None:
        """Interns `value` if it is a known shape or index, so that equal contents give the same object."""

    def variable(self) -> VariableHandle:
        """Returns the model's variable that the node names."""

    def table(self, create: Callable[[], Table]) -> TableHandle:
        """Returns the model's table that the node names."""

    def temporary(self, dtype: DType) -> VariableHandle:
        """Makes a variable with no value yet, which lasts for this request."""

    def branch(self, selector: Value, branches: Sequence[Callee], arguments: Sequence[Traced]) -> list[Traced]:
        """Runs the branch at an s32 `selector`, or the last if there is no such one. True selects the first."""

    def loop(
        self, condition: Callable[[Sequence[Traced]], Value], body: Callee, state: Sequence[Traced]
    ) -> list[Traced]:
        """Runs `body` on the state while `condition` gives true for it."""

    def facts(self, create: Callable[[], Facts]) -> Facts:
        """Returns the node's notes on what is learnt only later in the graph. They last from one trace to the next."""

    def trace_again(self) -> None:
        """Says that facts have changed which this trace has relied on."""


class HostContext(Protocol):
    @property
    def node(self) -> Node: ...

    @property
    def resources(self) -> Resources: ...

    def call(self, callee: Callee, arguments: Sequence[HostValue]) -> list[HostValue]:
        """Runs a function, and returns its results."""

    def check_deadline(self) -> None:
        """Raises DeadlineExceededError if the request's time is up."""

    @property
    def assets(self) -> Assets:
        """Returns the only way to files that an op has."""
