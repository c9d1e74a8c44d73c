"""Serves shapes that have no program of their own, and decides which further programs are worth compiling."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from tensorkiln.bridge.lowering import Lowered, shapes_of
from tensorkiln.bridge.templates import OpenAxes, Template
from tensorkiln.dtypes import Array
from tensorkiln.errors import DeadlineExceededError, OpError
from tensorkiln.hlo import Shape
from tensorkiln.hlo.resizing.padding import PaddedComputation, pad_computation
from tensorkiln.runtime.pieces import Pieces, Sizes, Variant, cost, cut, with_size
from tensorkiln.runtime.specializations import Specialization

MAX_TEMPLATES = 8
MAX_VARIANTS = 8  # for each template
MAX_ROUTES = 512

_ROW_COUNTS = (1, 4, 16, 64, 256)
_FIRST_ROW_COUNT = 4
_SHORTEST_BUCKET = 16
# What a program of the exact shape saves for sure, as it needs no copies and no masks.
_OVERHEAD = 0.1


class Source(Protocol):
    """The function that is called. It is asked for anything only under the lock of its resources."""

    # What a new program costs, going by those so far.
    compile_seconds: float

    def template(self, arguments: Sequence[Any], open_axes: OpenAxes) -> Template: ...

    def build(self, lowered: Lowered) -> Specialization: ...

    def exact_programs(self, family: Hashable) -> Iterable[tuple[Sequence[Shape], Specialization]]:
        """Those that there are for one family of arguments, which differ only in their sizes."""


class _Variants:
    """The programs for one template, and the seconds that others would have saved."""

    def __init__(self, template: Template, lowered: Lowered, padded: PaddedComputation, source: Source) -> None:
        self.template, self.lowered, self.rows = template, lowered, template.rows
        self._padded, self._source = padded, source
        self.built: dict[Sizes, Variant] = {}
        self.savings: Counter[Sizes] = Counter()
        self._refused: set[Sizes] = set()

    def adopt(self, family: Hashable, arguments: Sequence[Any]) -> None:
        """The program of one batch size can take the pieces of any other."""
        for shapes, specialization in self._source.exact_programs(family):
            values, lowered = self.template.values_for(shapes), specialization.lowered
            is_alike = lowered.arguments == self.lowered.arguments and lowered.guards_hold(arguments)
            if values and is_alike and tuple(values) not in self.built:
                self._keep(Variant(tuple(values), specialization, is_padded=False))

    def build(self, capacities: Sizes, argument_count: int) -> None:
        self.savings.clear()
        try:
            padded = pad_computation(self.lowered.computation, capacities)
            positions = [*self.lowered.arguments, *range(argument_count, argument_count + len(padded.sizes))]
            lowered = replace(self.lowered, computation=padded.computation, arguments=positions)
            self._keep(Variant(capacities, self._source.build(lowered), padded.sizes))
        except OpError:
            self._refused.add(capacities)

    def _keep(self, variant: Variant) -> None:
        self.built[variant.capacities] = variant
        if len(self.built) > MAX_VARIANTS:
            del self.built[min(self.built, key=lambda capacities: cost(capacities, self.rows))]

    def fitting(self, values: Sizes) -> list[Sizes]:
        return [it.capacities for it in self.built.values() if self._fits(values, it.capacities, it.is_padded)]

    def _fits(self, values: Sizes, capacities: Sizes, is_padded: bool = True) -> bool:
        values = values if self.rows is None else with_size(values, self.rows, capacities[self.rows])
        return self._padded.fits(values, capacities) and (is_padded or values == capacities)

    def candidates(self, values: Sizes, least: Sizes) -> list[Sizes]:
        """The capacities of programs that could be built for `values`. If they can, they hold `least` too."""
        bucket = values
        for number, size in enumerate(values):
            if number != self.rows:
                wanted = max(1 << (max(size, least[number]) - 1).bit_length(), _SHORTEST_BUCKET)
                bucket = self._largest(bucket, number, wanted)
        counts = (0,) if self.rows is None else _ROW_COUNTS
        found = (with_size(bucket, self.rows, count) for count in counts)
        return [it for it in found if it not in self._refused and self._fits(values, it)]

    def _largest(self, values: Sizes, number: int, limit: int) -> Sizes:
        """`values` with one raised towards `limit` as far as the conditions allow, such as to a table's length."""
        low, high = values[number], limit
        if self.template.conditions.hold_for(raised := with_size(values, number, limit)):
            return raised
        # In steps that keep the remainders by the usual strides, so that the conditions change only once.
        for step in (1, 2, 4, 8, 16, 32):
            if self.template.conditions.hold_for(with_size(values, number, low + step)):
                break
        while high - low >= step:
            middle = low + max((high - low) // step // 2, 1) * step
            if self.template.conditions.hold_for(with_size(values, number, middle)):
                low = middle
            else:
                high = middle - 1
        return with_size(values, number, low)


@dataclass(eq=False)
class _Route:
    """How one set of shapes runs, and what share of its time would be saved by each program that might be built."""

    variants: _Variants
    pieces: Pieces
    shares: dict[Sizes, float]
    exact_share: float
    exact_savings: float = 0


class Resizer:
    """Runs a function on arguments that differ from call to call only in their sizes."""

    def __init__(self, source: Source, family: Hashable, first: Sequence[Shape], lock: Any) -> None:
        self._source, self._family, self._lock = source, family, lock
        self._first, self._largest = first, list(first)
        # Axes are in one group if their sizes have been equal in every call.
        self._groups = {(at, axis): size for at, shape in enumerate(first) for axis, size in enumerate(shape)}
        self._changed: set[tuple[int, int]] = set()
        self._templates: list[tuple[Template, _Variants | None]] = []
        self._routes: dict[Hashable, _Route] = {}

    def run(self, key: Hashable, arguments: Sequence[Any], deadline: float | None) -> list[Array] | None:
        """The results, or None if these shapes are to have a program of their own."""
        route = self._routes.get(key)
        if route is None:
            with self._lock:
                route = self._route(arguments)
                if route is None:
                    return None
                if len(self._routes) >= MAX_ROUTES:
                    del self._routes[next(iter(self._routes))]
                self._routes[key] = route
        start, results = time.perf_counter(), None
        if route.exact_savings < self._source.compile_seconds:
            try:
                results = route.pieces.run(arguments, deadline)
            except DeadlineExceededError:
                raise
            except OpError:
                pass  # Nothing was written, so the exact program can fail again, with the right message.
        seconds = time.perf_counter() - start
        route.exact_savings += seconds * route.exact_share
        for capacities, share in route.shares.items():
            route.variants.savings[capacities] += seconds * share
        if results is None or any(route.variants.savings[it] > self._source.compile_seconds for it in route.shares):
            with self._lock:
                self._routes.pop(key, None)
        return results

    def _route(self, arguments: Sequence[Any]) -> _Route | None:
        shapes = shapes_of(arguments)
        self._observe(shapes)
        variants, values = self._find(arguments, shapes)
        if variants is None:
            return None
        rows, candidates = variants.rows, variants.candidates(values, values)
        if not variants.fitting(values) and rows is not None:
            variants.adopt(self._family, arguments)
        if not variants.fitting(values):
            largest = tuple(variants.template.sizes_in(self._largest))
            first = variants.candidates(values, largest)
            wanted = [it for it in first if rows is None or it[rows] <= min(largest[rows], _FIRST_ROW_COUNT)][-1:]
        else:
            due = [it for it in candidates if variants.savings[it] > self._source.compile_seconds]
            wanted = sorted(due, key=variants.savings.__getitem__)[-1:]
        for capacities in wanted:
            variants.build(capacities, len(arguments))
            self._routes.clear()
        if not (choices := variants.fitting(values)):
            return None

        def total(plan: Sequence[tuple[Sizes, int]]) -> int:
            return sum(cost(capacities, rows) * count for capacities, count in plan)

        plan = cut(values, rows, choices)
        shares = {it: 1 - total(cut(values, rows, [*choices, it])) / total(plan) for it in candidates}
        pieces = Pieces(variants.template, variants.lowered, values, [(variants.built[it], n) for it, n in plan])
        exact_share = 1 - (1 - _OVERHEAD) * cost(values, rows) / total(plan)
        return _Route(variants, pieces, {it: share for it, share in shares.items() if share > 0}, exact_share)

    def _observe(self, shapes: Sequence[Shape]) -> None:
        numbers: dict[tuple[int, int], int] = {}
        for (at, axis), group in self._groups.items():
            self._groups[at, axis] = numbers.setdefault((group, shapes[at][axis]), len(numbers))
            if shapes[at][axis] != self._first[at][axis]:
                self._changed.add((at, axis))
        self._largest = [tuple(map(max, *pair)) for pair in zip(self._largest, shapes)]

    def _find(self, arguments: Sequence[Any], shapes: Sequence[Shape]) -> tuple[_Variants | None, Sizes]:
        for template, variants in self._templates:
            values = template.values_for(shapes)
            if values and (variants is None or variants.lowered.guards_hold(arguments)):
                return variants, tuple(values)
        numbers: dict[int, int] = {}
        open_axes = {axis: numbers.setdefault(self._groups[axis], len(numbers)) for axis in sorted(self._changed)}
        if not open_axes or len(self._templates) >= MAX_TEMPLATES or not all(shapes[at][i] for at, i in open_axes):
            return None, ()
        template, variants = self._source.template(arguments, open_axes), None
        if template.lowered and template.padded:
            variants = _Variants(template, template.lowered, template.padded, self._source)
        self._templates.insert(0, (template, variants))
        return variants, tuple(template.conditions.values)
