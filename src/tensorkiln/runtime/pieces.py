"""Runs a call through programs of other shapes: cut into pieces of rows, and padded."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.backends.device_arrays import on_host
from tensorkiln.bridge.lowering import Lowered
from tensorkiln.bridge.templates import Template
from tensorkiln.dtypes import I64, Array
from tensorkiln.hlo import ListType
from tensorkiln.hlo.resizing.padding import shape_of
from tensorkiln.hlo.sizes import Size, symbols_in, value_of
from tensorkiln.runtime.specializations import Specialization

# A value for each symbol of a template.
Sizes = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Variant:
    """A program for a template. After the arguments, it takes the true values of `sizes`."""

    capacities: Sizes
    specialization: Specialization
    sizes: Sequence[Size] = ()
    is_padded: bool = True  # else it is the program of one shape, and only rows can be added


def with_size(sizes: Sequence[int], number: int | None, size: int) -> Sizes:
    return tuple(size if at == number else old for at, old in enumerate(sizes))


def cost(capacities: Sizes, rows: int | None) -> int:
    """Of one run, in no unit. The extra row stands for reading the weights."""
    return math.prod(size + (number == rows) for number, size in enumerate(capacities))


def cut(values: Sizes, rows: int | None, choices: Iterable[Sizes]) -> list[tuple[Sizes, int]]:
    """Which of the capacities to run, and how often each."""
    choices, plan = list(choices), []
    if rows is None:
        return [(min(choices, key=math.prod), 1)]
    left = values[rows]
    while left > 0:
        best = min(choices, key=lambda capacities: cost(capacities, rows) / min(capacities[rows], left))
        plan.append((best, max(left // best[rows], 1)))
        left -= plan[-1][1] * best[rows]
    return plan


class _Piece(NamedTuple):
    variant: Variant
    sizes: list[Array]
    start: int  # the first row
    values: Sizes  # the true ones


class Pieces:
    """How to run arguments of one set of shapes."""

    def __init__(
        self, template: Template, lowered: Lowered, values: Sizes, runs: Sequence[tuple[Variant, int]]
    ) -> None:
        self._rows = rows = template.rows
        self._arguments = [(position, template.shapes[position]) for position in lowered.arguments]
        self._results = [
            ((None,) if isinstance(x.type, ListType) else ()) + shape_of(x.type) for x in lowered.computation.results
        ]
        self._pieces: list[_Piece] = []
        start = 0
        for variant, count in runs:
            step = 0 if rows is None else variant.capacities[rows]
            # Missing rows are made up by repeating the last, so the program takes them all for true.
            sizes = [np.array(value_of(size, with_size(values, rows, step)), I64) for size in variant.sizes]
            for _ in range(count):
                true = values if rows is None else with_size(values, rows, min(step, values[rows] - start))
                self._pieces.append(_Piece(variant, sizes, start, true))
                start += step

    def run(self, arguments: Sequence[Any], deadline: float | None) -> list[Array] | None:
        """The results, or None if a program's guards do not hold."""
        parts = []
        for piece in self._pieces:
            padded = list(arguments)
            for position, shape in self._arguments:
                padded[position] = self._argument(on_host(arguments[position]), shape, piece)
            results = piece.variant.specialization.run(padded + piece.sizes, deadline)
            if results is None:
                return None
            parts.append([_cropped(on_host(x), shape, piece.values) for x, shape in zip(results, self._results)])
        return [self._joined(xs, shape) for xs, shape in zip(zip(*parts), self._results)]

    def _row_axis(self, shape: Sequence[Any]) -> int | None:
        return next((axis for axis, size in enumerate(shape) if self._rows in symbols_in(size)), None)

    def _argument(self, x: Array, shape: Sequence[Any], piece: _Piece) -> Array:
        stored = tuple(value_of(size, piece.variant.capacities) for size in shape)
        if (axis := self._row_axis(shape)) is not None:
            x = x.take(np.arange(piece.start, piece.start + stored[axis]), axis, mode="clip")
        if x.shape == stored:
            return x
        padded = np.zeros(stored, x.dtype)
        padded[tuple(map(slice, x.shape))] = x
        return padded

    def _joined(self, parts: Sequence[Array], shape: Sequence[Any]) -> Array:
        axis = self._row_axis(shape) if len(parts) > 1 else None
        return np.asarray(parts[0] if axis is None else np.concatenate(parts, axis), order="C")


def _cropped(x: Array, shape: Sequence[Any], values: Sizes) -> Array:
    return x[tuple(slice(value_of(size, values)) for size in shape)] if shape else x
