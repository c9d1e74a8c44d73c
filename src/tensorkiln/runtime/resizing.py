"""Serves shapes that have no program of their own, through programs that many shapes share."""

from __future__ import annotations

import time
import weakref
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tensorkiln.bridge.lowering import Lowered, shapes_of
from tensorkiln.bridge.templates import OpenAxes, Template
from tensorkiln.dtypes import Array
from tensorkiln.errors import DeadlineExceededError, OpError
from tensorkiln.hlo import Shape
from tensorkiln.runtime.pieces import Pieces, Sizes
from tensorkiln.runtime.specializations import Specialization
from tensorkiln.runtime.variants import Variants

MAX_TEMPLATES = 8
MAX_ROUTES = 512

# What a program of the exact shape saves for sure, as it needs no copies and no masks.
_OVERHEAD = 0.1


class Source(Protocol):
    """The function that is called. It is asked for anything only under the lock of its resources."""

    # What a new program costs, going by those so far.
    compile_seconds: float
    memory_limit: float

    def template(self, arguments: Sequence[Any], open_axes: OpenAxes) -> Template: ...

    def build(self, lowered: Lowered) -> Specialization: ...

    def exact_programs(self, family: Hashable) -> Iterable[tuple[Sequence[Shape], Specialization]]:
        """Those that there are for one family of arguments, which differ only in their sizes."""


@dataclass(eq=False)
class _Route:
    """How one set of shapes runs, and what share of its time would be saved by each program that might be built."""

    variants: Variants
    pieces: Pieces
    shares: dict[Sizes, float]
    exact_share: float
    exact_savings: float = 0


class Resizer:
    """Runs a function on arguments that differ from call to call only in their sizes."""

    def __init__(self, source: Source, family: Hashable, first: Sequence[Shape], lock: Any) -> None:
        # The source owns this. With no cycle, closing a model frees its programs at once.
        self._source: Source = weakref.proxy(source)
        self._family, self._lock = family, lock
        self._first, self._largest = first, list(first)
        # Axes are in one group if their sizes have been equal in every call.
        self._groups = {(at, axis): size for at, shape in enumerate(first) for axis, size in enumerate(shape)}
        self._changed: set[tuple[int, int]] = set()
        self._templates: list[tuple[Template, Variants | None]] = []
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
        if variants is None or 2 * variants.template.result_bytes(values) > self._source.memory_limit:
            return None
        if not variants.fitting(values):
            variants.adopt(self._source.exact_programs(self._family), arguments, values)
        largest = tuple(variants.template.sizes_in(self._largest))
        if capacities := variants.wanted(values, largest, self._source.compile_seconds):
            variants.build(capacities, len(arguments))
            self._routes.clear()
        if not (choices := variants.fitting(values)):
            return None
        present = variants.cost_with(values, choices)
        costs = {it: variants.cost_with(values, [*choices, it]) for it in variants.candidates(values, values)}
        shares = {it: 1 - lower / present for it, lower in costs.items() if lower < present}
        exact_share = 1 - (1 - _OVERHEAD) * variants.cost_with(values, [values]) / present
        return _Route(variants, variants.pieces(values, choices), shares, exact_share)

    def _observe(self, shapes: Sequence[Shape]) -> None:
        numbers: dict[tuple[int, int], int] = {}
        for (at, axis), group in self._groups.items():
            self._groups[at, axis] = numbers.setdefault((group, shapes[at][axis]), len(numbers))
            if shapes[at][axis] != self._first[at][axis]:
                self._changed.add((at, axis))
        self._largest = [tuple(map(max, *pair)) for pair in zip(self._largest, shapes)]

    def _find(self, arguments: Sequence[Any], shapes: Sequence[Shape]) -> tuple[Variants | None, Sizes]:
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
            source = self._source
            variants = Variants(template, template.lowered, template.padded, lambda lowered: source.build(lowered))
        self._templates.insert(0, (template, variants))
        return variants, tuple(template.conditions.values)
