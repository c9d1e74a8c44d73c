"""The programs that are built from one template, and which further ones are worth their compile time."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from tensorkiln.bridge.lowering import Lowered
from tensorkiln.bridge.templates import Template
from tensorkiln.errors import DeadlineExceededError, OpError
from tensorkiln.hlo import Shape
from tensorkiln.hlo.resizing.padding import PaddedComputation, pad_computation
from tensorkiln.hlo.sizes import power_of_two
from tensorkiln.runtime.pieces import Pieces, Sizes, Variant, cost, cut, with_size
from tensorkiln.runtime.specializations import Specialization

MAX_VARIANTS = 8
# A call that would take more runs than this does not wait for a larger program to pay for itself.
MAX_PIECES = 64

# The numbers of rows that programs are built for are its powers.
_ROW_FACTOR = 4
# A program with up to this many rows may serve a call with however few.
_FEW_ROWS = 64
_SHORTEST_BUCKET = 16
_USUAL_STRIDES = (1, 2, 4, 8, 16, 32)


class Variants:
    def __init__(
        self,
        template: Template,
        lowered: Lowered,
        padded: PaddedComputation,
        build: Callable[[Lowered], Specialization],
    ) -> None:
        self.template, self.lowered, self.rows = template, lowered, template.rows
        self._padded, self._build = padded, build
        self.built: dict[Sizes, Variant] = {}
        # The seconds that each program not yet built would have saved.
        self.savings: defaultdict[Sizes, float] = defaultdict(float)
        self._refused: set[Sizes] = set()

    def adopt(
        self, exact: Iterable[tuple[Sequence[Shape], Specialization]], arguments: Sequence[Any], values: Sizes
    ) -> None:
        """The program of one batch size can take the pieces of any other."""
        if self.rows is None:
            return
        for shapes, specialization in exact:
            own, lowered = self.template.values_for(shapes), specialization.lowered
            if not own or tuple(own) in self.built or own[self.rows] > max(_FEW_ROWS, _ROW_FACTOR * values[self.rows]):
                continue
            is_alike = lowered.arguments == self.lowered.arguments and lowered.guards_hold(arguments)
            if is_alike and self._fits(values, tuple(own), is_padded=False):
                self._keep(Variant(tuple(own), specialization, is_padded=False))

    def wanted(self, values: Sizes, largest: Sizes, compile_seconds: float) -> Sizes | None:
        """The capacities of the program to build now for `values`, if any. No call has exceeded `largest`."""
        rows, choices = self.rows, self.fitting(values)
        if rows is not None and values[rows] > MAX_PIECES * max((it[rows] for it in choices), default=_ROW_FACTOR):
            return max((it for it in self.candidates(values, largest) if it[rows] <= values[rows]), default=None)
        if not choices:
            few = 1 if rows is None else min(largest[rows], _ROW_FACTOR)
            return max((it for it in self.candidates(values, largest) if rows is None or it[rows] <= few), default=None)
        due = [it for it in self.candidates(values, values) if self.savings.get(it, 0) > compile_seconds]
        return max(due, key=self.savings.__getitem__, default=None)

    def build(self, capacities: Sizes, argument_count: int) -> None:
        self.savings.clear()
        try:
            padded = pad_computation(self.lowered.computation, capacities)
            positions = [*self.lowered.arguments, *range(argument_count, argument_count + len(padded.sizes))]
            lowered = replace(self.lowered, computation=padded.computation, arguments=positions)
            self._keep(Variant(capacities, self._build(lowered), padded.sizes))
        except DeadlineExceededError:
            raise
        except OpError:
            self._refused.add(capacities)

    def _keep(self, variant: Variant) -> None:
        if len(self.built) >= MAX_VARIANTS:
            # The smallest goes, as larger ones can stand in for it.
            del self.built[min(self.built, key=lambda capacities: cost(capacities, self.rows))]
        self.built[variant.capacities] = variant

    def fitting(self, values: Sizes) -> list[Sizes]:
        return [it.capacities for it in self.built.values() if self._fits(values, it.capacities, it.is_padded)]

    def _fits(self, values: Sizes, capacities: Sizes, is_padded: bool = True) -> bool:
        values = values if self.rows is None else with_size(values, self.rows, capacities[self.rows])
        return self._padded.fits(values, capacities) and (is_padded or values == capacities)

    def pieces(self, values: Sizes, choices: Sequence[Sizes]) -> Pieces:
        runs = [(self.built[capacities], count) for capacities, count in cut(values, self.rows, choices)]
        return Pieces(self.template, self.lowered, values, runs)

    def cost_with(self, values: Sizes, choices: Sequence[Sizes]) -> int:
        return sum(cost(capacities, self.rows) * count for capacities, count in cut(values, self.rows, choices))

    def candidates(self, values: Sizes, least: Sizes) -> list[Sizes]:
        """The capacities of programs that could be built for `values`. If they can, they hold `least` too."""
        bucket = values
        for number, size in enumerate(values):
            if number != self.rows:
                wanted = max(power_of_two(max(size, least[number])), _SHORTEST_BUCKET)
                bucket = self._raised(bucket, number, wanted)
        if not self._padded.fits(values, bucket):
            return []
        counts = [1]
        while self.rows is not None and counts[-1] < max(values[self.rows], _ROW_FACTOR):
            counts.append(counts[-1] * _ROW_FACTOR)
        return [it for count in counts if (it := with_size(bucket, self.rows, count)) not in self._refused]

    def _raised(self, values: Sizes, number: int, limit: int) -> Sizes:
        """`values` with one raised towards `limit` as far as the conditions allow, such as to a table's length."""

        def is_allowed(size: int) -> bool:
            return self.template.conditions.hold_for(with_size(values, number, size))

        if is_allowed(limit):
            return with_size(values, number, limit)
        # A condition may concern a remainder, so the search keeps that.
        size = values[number]
        step = next((stride for stride in _USUAL_STRIDES if is_allowed(size + stride)), limit)
        larger = range(size + step, limit, step)
        count = bisect.bisect(larger, False, key=lambda it: not is_allowed(it))
        return with_size(values, number, size + count * step)
