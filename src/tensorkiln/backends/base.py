"""The interface of a backend."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Protocol

from tensorkiln.dtypes import Array
from tensorkiln.hlo import Computation

# Takes an array for each parameter that is no weight, and a `time.monotonic()` deadline or None. The arrays are
# aligned, C-contiguous and of exactly the parameters' types: nothing checks that again. A ref's array is updated
# in place. Returns new arrays, with a list stacked. Several threads may call it at once.
Executable = Callable[[Sequence[Array], float | None], list[Array]]


class Program(Protocol):
    """Machine code for one computation."""

    def bind(self, weights: Sequence[Array], identities: Sequence[Hashable]) -> Executable:
        """Prepares the weight parameters, in their order. They must not change while the result is in use.

        Equal identities promise equal contents, which lets a backend's programs share what they prepare.
        """


class Backend(Protocol):
    def compile(self, computation: Computation) -> Program:
        """Optimises and compiles. Raises UnimplementedError for what the device cannot do, such as strings."""
