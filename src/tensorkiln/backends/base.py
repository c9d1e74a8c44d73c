"""The interface of a backend."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from tensorkiln.backends.device_arrays import Tensor
from tensorkiln.dtypes import Array
from tensorkiln.hlo import Computation
from tensorkiln.hlo.host_calls import HostFunctions

# The value of each of a computation's symbols.
SizeValues: TypeAlias = tuple[int, ...]
# Takes a dict of inputs. Returns the results in a list or a dict, or None where the call must go the long way.
Shortcut: TypeAlias = Callable[[object], Any]


class CallForm(NamedTuple):
    """A call that has just succeeded, and is likely to come again."""

    keys: Sequence[str]
    arguments: Sequence[Array]  # one for each key
    result_keys: Sequence[str] | None  # None if the results go in a list
    passed: Sequence[int]  # the positions of the arguments that the executable takes
    guards: Sequence[tuple[object, str, object]]  # an object, an attribute, and the very object that it must be
    sizes: SizeValues


class Executable(Protocol):
    """A module with its weights. Several threads may call it at once."""

    def __call__(self, arguments: Sequence[Tensor], deadline: float | None, sizes: SizeValues = ()) -> list[Tensor]:
        """Takes a tensor for each parameter that is no weight, and a `time.monotonic()` deadline or None.

        The arrays are aligned, C-contiguous and of exactly the parameters' types: nothing checks that again. A ref's
        array is updated in place. Returns new tensors, with a list stacked.
        """

    def shortcut(self, form: CallForm) -> Shortcut | None:
        """Gives a quicker way to make such calls, if there is one."""
        return None


class Module(Protocol):
    """The code of one computation, ready to run."""

    cache_key: str | None  # by which `Backend.load` finds it in a later process

    def bind(self, weights: Sequence[Tensor], identities: Sequence[Hashable]) -> Executable:
        """Prepares the weight parameters, in their order. They must not change while the result is in use.

        Equal identities promise equal contents, which lets a backend's modules share what they prepare.
        """


class Backend(Protocol):
    takes_open_sizes: bool  # otherwise each shape needs a module of its own

    def compile(self, computation: Computation, kept: Collection[int] = ()) -> Module:
        """Optimises and compiles what holds no strings. The results at the positions `kept` stay on the device.

        Raises UnimplementedError for what the device cannot do.
        """

    def load(self, cache_key: str, functions: HostFunctions) -> Module | None:
        """Finds a module that was compiled before, and gives it the functions of its host calls."""
        return None

    def hold(self, array: Array) -> Tensor:
        """Gives the array as it lies on the device. It must not change afterwards."""
        return array
