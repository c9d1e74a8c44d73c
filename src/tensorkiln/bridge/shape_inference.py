"""Finds the shapes in a request without running it, by tracing it with several choices for the unknown sizes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, reduce
from itertools import zip_longest
from typing import Any

import numpy as np

from tensorkiln import dtypes, hlo, ops
from tensorkiln.bridge.survey import Survey
from tensorkiln.bridge.tracer import Lessons, Tracer
from tensorkiln.bridge.variables import ModelVariable
from tensorkiln.dtypes import DType
from tensorkiln.errors import OpError
from tensorkiln.graph.nodes import Function, Node
from tensorkiln.graph.places import Homes, Place
from tensorkiln.graph.structuring import Structurer
from tensorkiln.hlo import TensorType, Value
from tensorkiln.hlo.types import PartialShape
from tensorkiln.ops.filters import cpu_filter
from tensorkiln.ops.functional import CALLS
from tensorkiln.ops.resources import Resources
from tensorkiln.ops.symbolic import Stacked

# For an unknown first axis, and for any other. The large ones can be halved often, as image models do.
_TRIALS = ((1, 1), (2, 192), (3, 320))
_MAX_TRACED_NODES = 200_000
_UNKNOWN = object()


def infer_shapes(
    request: Function, feeds: Sequence[tuple[DType | None, PartialShape]]
) -> dict[Place, list[PartialShape]]:
    """The shapes of nodes' outputs, as far as they can be told. A size is known if every trial gives the same."""
    homes = Homes(request)
    request = Structurer(ops.lookup, lambda error: None).structure(request)
    if Survey(()).of_function(request).size > _MAX_TRACED_NODES:
        return {}
    trials = dict.fromkeys(tuple(_trial_type(*feed, *sizes) for feed in feeds) for sizes in _TRIALS)
    found: defaultdict[Place, list[list[PartialShape]]] = defaultdict(list)
    for types in trials:
        for place, shapes in _trace(request, types, homes).items():
            found[place].append(shapes)
    return {place: reduce(_common, seen) for place, seen in found.items() if len(seen) >= min(len(trials), 2)}


def _trial_type(dtype: DType | None, shape: PartialShape, first: int, other: int) -> TensorType | None:
    if dtype is None or dtype not in dtypes.ALL or shape is None:
        return None
    return TensorType(dtype, tuple((other if axis else first) if n is None else n for axis, n in enumerate(shape)))


def _common(some: Sequence[PartialShape], others: Sequence[PartialShape]) -> list[PartialShape]:
    return [
        None if a is None or b is None or len(a) != len(b) else tuple(m if m == n else None for m, n in zip(a, b))
        for a, b in zip_longest(some, others)
    ]


def _trace(request: Function, types: Sequence[TensorType | None], homes: Homes) -> dict[Place, list[PartialShape]]:
    lessons, resources = Lessons(), Resources()
    while True:
        observer = _Observer(resources, lessons, homes)
        with hlo.scope(), suppress(OpError):
            observer.inline(request, [_UNKNOWN if type is None else hlo.parameter(type) for type in types])
        if not observer.is_stale:
            return observer.shapes


class _Observer(Tracer):
    """Notes what each node gives, and goes on past the nodes that cannot be lowered."""

    def __init__(self, resources: Resources, lessons: Lessons, homes: Homes) -> None:
        super().__init__(resources, cpu_filter, lessons)
        self.shapes: dict[Place, list[PartialShape]] = {}
        self._homes = homes
        self._ports_used = cache(_ports_used)

    def variable(self) -> ModelVariable:
        """A variable of its declared shape, on whose contents no shape may be based."""
        variable, shape = self._resources.variable(self.node), self.node.attrs.get("shape")
        if variable.value is None and shape is not None and min(shape, default=0) >= 0:
            variable.assign(np.broadcast_to(dtypes.zeros((), variable.dtype), shape))
        traced = super().variable()
        traced.may_be_pinned = False
        return traced

    def _lower(self, node: Node, inputs: list[Any]) -> list[Any]:
        try:
            outputs = super()._lower(node, inputs) if node.op in CALLS or _are_known(inputs) else None
        except OpError:
            if self.depth:  # A branch or a loop is lowered whole, or not at all.
                raise
            outputs = None
        if outputs is None:
            return [_UNKNOWN] * self._ports_used(self._functions[-1])[node.name]
        place = reduce(lambda home, callee: self._homes.of(callee, home), self._functions[1:], None), node.name
        shapes = list(map(_shape_of, outputs))
        self.shapes[place] = _common(self.shapes.get(place, shapes), shapes)
        return outputs


def _are_known(values: Sequence[Any]) -> bool:
    return all(x is not _UNKNOWN for x in values)


def _ports_used(function: Function) -> defaultdict[str, int]:
    """An op that is not supported does not say how many outputs it has."""
    counts: defaultdict[str, int] = defaultdict(int)
    for tensor in (*function.results, *(x for node in function.nodes.values() for x in node.inputs)):
        counts[tensor.node] = max(counts[tensor.node], min(tensor.port + 1, _MAX_TRACED_NODES))
    return counts


def _shape_of(x: Any) -> PartialShape:
    if isinstance(x, Stacked):
        return (None, *x.items.type.element.shape)
    return x.shape if isinstance(x, Value) and isinstance(x.type, TensorType) else None
