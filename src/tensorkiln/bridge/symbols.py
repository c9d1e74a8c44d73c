"""Makes the symbols of a request, which last from one of its traces to the next."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from tensorkiln.backends.device_arrays import TENSORS, Tensor, on_host
from tensorkiln.bridge.guards import AxisSize, ComputedInteger, FedInteger, SymbolSource, VariableAxis, symbol_value
from tensorkiln.dtypes import Array
from tensorkiln.hlo import Dim, Shape
from tensorkiln.hlo.sizes import DEFAULT_HINT, Conditions, Size, symbol
from tensorkiln.limits import MAX_RANK
from tensorkiln.ops.resources import HostValue, Variable

# The axes of an argument that have the same size in every call, as far as is known.
FixedAxes: TypeAlias = Container[int]
ALL_AXES: FixedAxes = range(MAX_RANK)

# The most elements of a tensor that is taken for a shape, a list of axes or the like, and not for data.
SMALL = 16
_MANY = 32
_LIKELY_ELEMENTS = 1 << 15  # of an input whose batch size is open
_LIKELY_IMAGE_SIDE = 128


class Symbols:
    """Makes the symbols for the call at hand. Without `fixed_axes` there are none: every size is fixed."""

    def __init__(self, arguments: Sequence[HostValue], fixed_axes: Sequence[FixedAxes] | None) -> None:
        self.conditions = Conditions([])
        self._arguments, self._fixed_axes = arguments, fixed_axes
        # What each held when it was first met, so that all traces see the same while other threads write.
        self.variables: dict[Variable, Tensor | None] = {}
        self._numbers: dict[tuple[type[object], SymbolSource], int] = {}

    @property
    def are_allowed(self) -> bool:
        return self._fixed_axes is not None

    @property
    def sources(self) -> list[SymbolSource]:
        return [source for _, source in self._numbers]

    @property
    def pinned(self) -> list[SymbolSource]:
        """Lists the sizes that might have been open, but that some lowering has needed as ints."""
        if self.are_allowed:
            return [x for number, x in enumerate(self.sources) if number in self.conditions.pinned]
        tensors = ((position, x) for position, x in enumerate(self._arguments) if isinstance(x, TENSORS))
        return [AxisSize(position, axis) for position, x in tensors for axis in range(x.ndim)]

    def initial_value(self, variable: Variable) -> Tensor | None:
        if variable not in self.variables:
            value = variable.value
            # A trace may rely on the contents of a small one, which another call can update in place.
            self.variables[variable] = on_host(value).copy() if value is not None and value.size <= SMALL else value
        return self.variables[variable]

    def declared_for(self, variable: Variable, shape: tuple[int, ...]) -> tuple[int | None, ...]:
        """Gives a variable's shape with None for each size that its node leaves open."""
        declared = (None,) * len(shape) if variable.declared_shape is None else variable.declared_shape
        if not self.are_allowed or len(declared) != len(shape):
            return shape
        return tuple(None if stated is None else size for stated, size in zip(declared, shape))

    def shape_of(self, variable: Variable, shape: tuple[int, ...]) -> Shape:
        if None not in (declared := self.declared_for(variable, shape)):
            return shape
        return self._opened(declared, partial(VariableAxis, list(self.variables).index(variable)))

    def declared(self, position: int, shape: tuple[int, ...]) -> tuple[int | None, ...]:
        """Gives an argument's shape with None for each open size."""
        fixed = ALL_AXES if self._fixed_axes is None else self._fixed_axes[position]
        return tuple(size if axis in fixed else None for axis, size in enumerate(shape))

    def shape(self, position: int, shape: tuple[int, ...]) -> Shape:
        return self._opened(self.declared(position, shape), partial(AxisSize, position))

    def share_among_many(self) -> None:
        """Gives one symbol to an axis that very many arguments have with one size, as those of a wide concat may.

        Sums of hundreds of symbols take long to compile. The price is a second program if the sizes come to differ.
        """
        if len(self._arguments) < _MANY or not self.are_allowed:
            return
        groups: defaultdict[tuple[int, int], list[Size]] = defaultdict(list)
        for position, x in enumerate(self._arguments):
            shape = self.shape(position, x.shape) if isinstance(x, TENSORS) else ()
            for axis, size in enumerate(shape):
                if isinstance(size, Size):
                    groups[len(shape), axis].append(size)
        for sizes in groups.values():
            if len(sizes) >= _MANY:
                self.conditions.equate(sizes)

    def _opened(self, declared: tuple[int | None, ...], source: Callable[[int], SymbolSource]) -> Shape:
        return tuple(
            self._symbol(source(axis), _hint(declared, axis)) if size is None else size
            for axis, size in enumerate(declared)
        )

    def integers(self, origin: int | str, shape: tuple[int, ...]) -> Array:
        """Makes sizes of the integers in the argument at a position, or in the result of some HLO.

        A negative one, such as the -1 in a shape, is fixed at its present value.
        """

        def part(element: int, sign: int) -> Dim:
            source = (
                FedInteger(origin, element, sign) if isinstance(origin, int) else ComputedInteger(origin, element, sign)
            )
            return self._symbol(source, DEFAULT_HINT)

        return np.array([-int(part(i, -1)) or part(i, 1) for i in range(math.prod(shape))], object).reshape(shape)

    def _symbol(self, source: SymbolSource, hint: int) -> Dim:
        values = self.conditions.values
        number = self._numbers.setdefault((type(source), source), len(values))
        if number == len(values):
            values.append(symbol_value(source, self._arguments, list(self.variables.values()), values))
        return symbol(number, hint)


def _hint(declared: tuple[int | None, ...], axis: int) -> int:
    """Guesses an open size from the declared shape alone, so that the code is the same whichever call comes first."""
    is_image = len(declared) >= 4
    if axis:
        return _LIKELY_IMAGE_SIDE if is_image and axis < len(declared) - 1 else DEFAULT_HINT
    if None in declared[1:]:
        return 1 if is_image else 8
    if len(declared) == 1:
        return _LIKELY_ELEMENTS // 8
    return min(max(_LIKELY_ELEMENTS // max(math.prod(size or 0 for size in declared[1:]), 1), 1), DEFAULT_HINT)
