"""What a computation assumes of its arguments and variables, and how a call gives values to its symbols."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias, cast

from tensorkiln import hlo
from tensorkiln.backends.base import SizeValues
from tensorkiln.backends.device_arrays import TENSORS, Tensor, on_host
from tensorkiln.dtypes import DType
from tensorkiln.hlo.size_functions import Predicate, predicate
from tensorkiln.hlo.sizes import Condition
from tensorkiln.hlo.specialization import specialize
from tensorkiln.hlo.types import fits
from tensorkiln.ops.resources import HostValue, Table, Variable
from tensorkiln.support.locks import cached_property
from tensorkiln.support.records import dataclass


class AxisSize(NamedTuple):
    position: int  # among the arguments
    axis: int


class VariableAxis(NamedTuple):
    position: int  # among the guarded variables
    axis: int


class FedInteger(NamedTuple):
    """The positive part of `sign` times an element of an argument, such as an entry of a shape."""

    position: int
    element: int
    sign: int


class ComputedInteger(NamedTuple):
    """The positive part of `sign` times an element of what some HLO makes of earlier symbols, as by rounding floats."""

    text: str
    element: int
    sign: int


SymbolSource: TypeAlias = AxisSize | VariableAxis | FedInteger | ComputedInteger


@lru_cache(maxsize=256)
def _parsed(text: str) -> hlo.Computation:
    from tensorkiln.hlo.parser import parse  # Few programs have such a symbol.

    return parse(text)


def symbol_value(
    source: SymbolSource, arguments: Sequence[HostValue], variables: Sequence[Tensor | None], earlier: Sequence[int]
) -> int:
    if isinstance(source, AxisSize):
        return cast(Tensor, arguments[source.position]).shape[source.axis]
    if isinstance(source, VariableAxis):
        value = variables[source.position]
        return value.shape[source.axis] if value is not None and source.axis < value.ndim else 0
    if isinstance(source, ComputedInteger):
        (integers,) = hlo.evaluate(specialize(_parsed(source.text), earlier), [])
    else:
        integers = on_host(cast(Tensor, arguments[source.position]))
    return max(source.sign * int(integers.flat[source.element]), 0) if source.element < integers.size else 0


class ArgumentType(NamedTuple):
    dtype: DType
    shape: tuple[int | None, ...]  # None for an axis that a symbol stands for

    def admits(self, x: HostValue) -> bool:
        return isinstance(x, TENSORS) and x.dtype == self.dtype and fits(x.shape, self.shape)


def resource_key(argument: HostValue) -> object:
    """Gives what a guard compares: a variable or a table itself, and only the type of any other resource."""
    return argument if isinstance(argument, Variable | Table) else type(argument)


class VariableGuard(NamedTuple):
    variable: Variable
    shape: tuple[int | None, ...] | None  # as in ArgumentType, or None if it has no value
    contents: bytes | None  # None if any will do

    def holds(self) -> bool:
        value = self.variable.value
        if value is None or self.shape is None:
            return value is None and self.shape is None
        return fits(value.shape, self.shape) and (self.contents is None or value.tobytes() == self.contents)


@dataclass(frozen=True)
class Guards:
    """All that a trace has assumed.

    The guards of two traces of one function never both hold, so which program runs does not depend on history.
    """

    types: list[object]  # an ArgumentType or a `resource_key` for each argument
    contents: list[tuple[int, bytes]]  # the positions and values of the arguments that it is specialised on
    symbols: list[SymbolSource]
    conditions: list[Condition]
    variables: list[VariableGuard]

    @property
    def inspected(self) -> set[int]:
        """Gives the positions of the arguments whose values matter."""
        return {at for at, _ in self.contents} | {x.position for x in self.symbols if isinstance(x, FedInteger)}

    @cached_property
    def has_variable_sizes(self) -> bool:
        return any(isinstance(x, VariableAxis) for x in self.symbols)

    @cached_property
    def _conditions_hold(self) -> Predicate:
        return predicate(self.conditions)

    def sizes_for(self, arguments: Sequence[HostValue]) -> SizeValues | None:
        """Finds the symbols' values, or gives None if the arguments do not fit.

        Of variables it reads only the open sizes, which stay as they are only under the state's lock.
        """
        for type, x in zip(self.types, arguments):
            if not (type.admits(x) if isinstance(type, ArgumentType) else type is resource_key(x)):
                return None
        for position, contents in self.contents:
            if cast(Tensor, arguments[position]).tobytes() != contents:
                return None
        values: list[int] = []
        variables = [x.variable.value for x in self.variables] if self.has_variable_sizes else []
        for source in self.symbols:
            values.append(symbol_value(source, arguments, variables, values))
        return tuple(values) if not self.conditions or self._conditions_hold(values) else None

    def variables_fit(self) -> bool:
        return all(guard.holds() for guard in self.variables)
