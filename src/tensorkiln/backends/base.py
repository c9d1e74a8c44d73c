"""The interface of a backend."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

from tensorkiln.backends.device_arrays import DeviceArray
from tensorkiln.dtypes import Array
from tensorkiln.hlo import Computation

# Takes an array for each parameter that is no weight, and a `time.monotonic()` deadline or None. The arrays are
# aligned, C-contiguous and of exactly the parameters' types: nothing checks that again. A ref's array is updated
# in place. Returns new arrays, with a list stacked. Several threads may call it at once.
Executable = Callable[[Sequence[Array], float | None], list[Array]]

# Takes a dict of inputs. Returns the results, or None where the call must go the long way.
Shortcut = Callable[[Any], Any]


class CallForm(NamedTuple):
    """A call that has just succeeded, and is likely to come again. Each layer on the way down adds what it knows."""

    keys: Sequence[str]
    arguments: Sequence[Array]  # one for each key
    result_keys: Sequence[str] | None  # None if the results go in a list
    passed: Sequence[int] = ()  # the positions of the arguments that the executable takes
    guards: Sequence[tuple[object, str, object]] = ()  # an object, an attribute, and the very object that it must be


def shortcut_of(callee: object, form: CallForm) -> Shortcut | None:
    """A quicker way to make such calls, if `callee` has a `shortcut` method that knows one."""
    return callee.shortcut(form) if hasattr(callee, "shortcut") else None


class Program(Protocol):
    """Machine code for one computation."""

    def bind(self, weights: Sequence[Array], identities: Sequence[Hashable]) -> Executable:
        """Prepares the weight parameters, in their order. They must not change while the result is in use.

        Equal identities promise equal contents, which lets a backend's programs share what they prepare.
        """


class Accelerator(Protocol):
    """A GPU's backend. Its programs take a DeviceArray wherever they take an array."""

    def compile(self, computation: Computation, kept: Collection[int] = ()) -> Program:
        """The results at the positions `kept` stay on the device."""

    def hold(self, array: Array) -> DeviceArray:
        """A copy on the device. The array must not change afterwards."""


class Backend(Protocol):
    def compile(self, computation: Computation) -> Program:
        """Optimises and compiles what holds no strings. Raises UnimplementedError for what the device cannot do."""
