"""The primitive that calls Python from inside a program."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import InvalidArgumentError, OpError, ResourceExhaustedError, UnmetAssumptionError
from tensorkiln.hlo.ir import Computation, Effect, Origin, need
from tensorkiln.hlo.structure import box_for
from tensorkiln.hlo.types import TOKEN, TensorType, TupleType, Type

# It may keep its operands, but must not write to them. Its results may be views.
HostFunction: TypeAlias = Callable[[list[Array]], Sequence[Array]]
HostFunctions: TypeAlias = Mapping[str, HostFunction]  # by target


class HostCall(Effect):
    """(token, *operands) -> (token, a box for each result, an s64 scalar for each unknown size)

    In `gives`, a negative size is one that only the function knows, and equal numbers stand for equal sizes. Their
    scalars come in the order in which they first appear.
    """

    target: str  # stands for `function` in the text and in compiled code, so two functions never share one
    takes: tuple[TensorType, ...]  # as the function sees them, whatever the passes make of complex operands
    gives: tuple[TensorType, ...]
    has_side_effects: bool = False  # so it must not run again
    guesses_ranks: bool = False  # so other ranks are an unmet assumption, and no error
    function: HostFunction | None = None

    def infer(self) -> Type:
        need(len(self.takes) == len(self.operands) - 1, "a host call needs a type for each operand")
        unknown = {size for x in self.gives for size in x.shape if isinstance(size, int) and size < 0}
        sizes = [TensorType(dtypes.I64)] * len(unknown)
        return TupleType((TOKEN, *(box_for(x.dtype) for x in self.gives), *sizes))


def host_functions(computation: Computation) -> HostFunctions:
    return {x.target: x.function for x in computation.walk() if isinstance(x, HostCall) and x.function}


class CallSite(NamedTuple):
    """What a backend keeps of a host call."""

    target: str
    origin: Origin | None
    takes: tuple[tuple[DType, int], ...]  # each with its rank
    gives: tuple[tuple[DType, int], ...]
    guesses_ranks: bool

    @staticmethod
    def of(it: HostCall) -> CallSite:
        takes, gives = (tuple((x.dtype, len(x.shape)) for x in types) for types in (it.takes, it.gives))
        return CallSite(it.target, it.origin, takes, gives, it.guesses_ranks)

    def run(
        self, function: HostFunction, operands: list[Array], shapes: Sequence[Sequence[int]]
    ) -> tuple[Sequence[Array], list[int]]:
        """Gives the results and the unknown sizes. Generated code relies on the results' types, so they are checked."""
        try:
            results, found = function(operands), dict[int, int]()
            for x, (dtype, _), shape in zip(results, self.gives, shapes, strict=True):
                sizes = [found.setdefault(size, n) if size < 0 else size for size, n in zip(shape, x.shape)]
                if x.dtype != dtype or x.ndim != len(shape) or tuple(sizes) != x.shape:
                    raise self._misfit(x, dtype, shape)
            return results, list(found.values())
        except OpError as error:
            raise error.blame(self.origin) from error.__cause__
        except (MemoryError, ValueError) as error:
            # NumPy raises ValueError for an array whose size in bytes overflows.
            if isinstance(error, ValueError) and not str(error).startswith("array is too big"):
                raise
            raise ResourceExhaustedError("there is not enough memory", node=self.origin) from None

    def _misfit(self, x: Array, dtype: DType, shape: Sequence[int]) -> OpError:
        needed = ", ".join("?" if size < 0 else str(size) for size in shape)
        message = f"gives {dtypes.name(x.dtype)} {list(x.shape)}, but the graph says {dtypes.name(dtype)} [{needed}]"
        if self.guesses_ranks:
            return UnmetAssumptionError(message)
        return InvalidArgumentError(message, hint='if the graph is wrong, load it with engine="dataflow"')
