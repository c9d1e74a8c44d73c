"""Makes the symbols of a request, which last from one of its traces to the next."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from typing import TypeAlias

import numpy as np

from tensorkiln.bridge.guards import AxisSize, ComputedInteger, FedInteger, SymbolSource, symbol_value
from tensorkiln.dtypes import Array
from tensorkiln.hlo import Dim, Shape
from tensorkiln.hlo.sizes import DEFAULT_HINT, Conditions, symbol
from tensorkiln.limits import MAX_RANK
from tensorkiln.ops.resources import HostValue

# The axes of an argument that have the same size in every call, as far as is known.
FixedAxes: TypeAlias = Container[int]
ALL_AXES: FixedAxes = range(MAX_RANK)

_LIKELY_ELEMENTS = 1 << 15  # of an input whose batch size is open
_LIKELY_IMAGE_SIDE = 128


class Symbols:
    """Without `fixed_axes`, there are none: every size is fixed."""

    def __init__(self, arguments: Sequence[HostValue], fixed_axes: Sequence[FixedAxes] | None) -> None:
        self.conditions = Conditions([])
        self._arguments, self._fixed_axes = arguments, fixed_axes
        self._numbers: dict[tuple[type[object], SymbolSource], int] = {}

    @property
    def are_allowed(self) -> bool:
        return self._fixed_axes is not None

    @property
    def sources(self) -> list[SymbolSource]:
        return [source for _, source in self._numbers]

    def declared(self, position: int, shape: tuple[int, ...]) -> tuple[int | None, ...]:
        """Gives an argument's shape with None for each open size."""
        fixed = ALL_AXES if self._fixed_axes is None else self._fixed_axes[position]
        return tuple(size if axis in fixed else None for axis, size in enumerate(shape))

    def shape(self, position: int, shape: tuple[int, ...]) -> Shape:
        declared = self.declared(position, shape)
        return tuple(
            self._symbol(AxisSize(position, axis), _hint(declared, axis)) if size is None else size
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
            values.append(symbol_value(source, self._arguments, values))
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
