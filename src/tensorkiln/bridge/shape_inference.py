"""Finds the shapes in a request without running it, by tracing it with several choices for the unknown sizes."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any

import numpy as np

from tensorkiln import dtypes, hlo, ops
from tensorkiln.bridge.survey import Survey
from tensorkiln.bridge.tracer import KnownFacts, Tracer
from tensorkiln.bridge.variables import ModelVariable
from tensorkiln.dtypes import DType
from tensorkiln.errors import OpError
from tensorkiln.graph.frames import ENTERS, NEXT_ITERATIONS
from tensorkiln.graph.nodes import Function, Node
from tensorkiln.graph.places import ModelFunctions, Place
from tensorkiln.graph.structuring import Structurer
from tensorkiln.hlo import TensorType, Value
from tensorkiln.hlo.types import PartialShape
from tensorkiln.ops.control.functional import CALLS
from tensorkiln.ops.filters import cpu_filter
from tensorkiln.ops.resources import Resources
from tensorkiln.ops.symbolic import Stacked

# For an unknown first axis, and for any other. The large ones can be halved often, as image models do.
_TRIALS = ((1, 1), (2, 192), (3, 320))
_MAX_TRACED_NODES = 200_000
_UNKNOWN = object()

_Feed = tuple[DType | None, PartialShape]


def infer_shapes(request: Function, feeds: Sequence[_Feed]) -> dict[Place, list[PartialShape]]:
    """The shapes of nodes' outputs, as far as they can be told. A size is known if every trial gives the same."""
    homes = ModelFunctions(request)
    request = Structurer(ops.lookup, lambda error: None).structure(request)
    if Survey(()).of_function(request).size > _MAX_TRACED_NODES:
        return {}
    found: defaultdict[Place, list[list[PartialShape]]] = defaultdict(list)
    for trial in itertools.starmap(_Trial, _TRIALS):
        for place, shapes in _trace(request, feeds, trial, homes).items():
            found[place].append(shapes)
        if not trial.has_chosen:
            break
    least = 2 if trial.has_chosen else 1
    return _through_loops({place: reduce(_common, seen) for place, seen in found.items() if len(seen) >= least}, homes)


@dataclass
class _Trial:
    first: int
    other: int
    has_chosen: bool = False

    def stand_in(self, dtype: DType | None, shape: PartialShape) -> Any:
        if dtype is None or dtype not in dtypes.ALL or shape is None:
            return _UNKNOWN
        self.has_chosen |= None in shape
        sizes = ((self.other if axis else self.first) if size is None else size for axis, size in enumerate(shape))
        return hlo.parameter(TensorType(dtype, tuple(sizes)))


def _through_loops(shapes: dict[Place, list[PartialShape]], homes: ModelFunctions) -> dict[Place, list[PartialShape]]:
    """Structuring leaves no Enter or NextIteration to be traced. Each gives what it takes."""
    for owner, function in homes.functions.items():
        for node in function.nodes.values():
            if node.op in ENTERS or node.op in NEXT_ITERATIONS:
                for name, port in node.inputs[:1]:
                    shapes[owner, node.name] = shapes.get((owner, name), [])[port : port + 1]
    return shapes


def _common(some: Sequence[PartialShape], others: Sequence[PartialShape]) -> list[PartialShape]:
    return [
        None if a is None or b is None or len(a) != len(b) else tuple(m if m == n else None for m, n in zip(a, b))
        for a, b in itertools.zip_longest(some, others)
    ]


def _trace(
    request: Function, feeds: Sequence[_Feed], trial: _Trial, homes: ModelFunctions
) -> dict[Place, list[PartialShape]]:
    lessons, resources = KnownFacts(), Resources()
    while True:
        observer = _Observer(resources, lessons, trial, homes)
        with hlo.scope(), suppress(OpError):
            observer.inline(request, [trial.stand_in(*feed) for feed in feeds])
        if not observer.is_stale:
            return observer.shapes


class _Observer(Tracer):
    """Notes what each node gives, and goes on past the nodes that cannot be lowered."""

    def __init__(self, resources: Resources, lessons: KnownFacts, trial: _Trial, homes: ModelFunctions) -> None:
        super().__init__(resources, cpu_filter, lessons)
        self.shapes: dict[Place, list[PartialShape]] = {}
        self._trial, self._functions_of_model = trial, homes
        self._ports_used = cache(_ports_used)

    def variable(self) -> ModelVariable:
        """A variable of its declared shape, on whose contents no shape may be based."""
        variable, shape = self._resources.variable(self.node), self.node.attrs.get("shape")
        if variable.value is None and shape is not None and min(shape, default=0) >= 0:
            variable.assign(np.broadcast_to(dtypes.zeros((), variable.dtype), shape))
        traced = super().variable()
        traced.may_be_pinned = False
        return traced

    def inline(self, function: Function, arguments: Sequence[Any]) -> list[Any]:
        for name, value in zip(function.arguments, arguments):
            self._note([*self._functions, function], name, [value])
        return super().inline(function, arguments)

    def _lower(self, node: Node, inputs: list[Any]) -> list[Any]:
        try:
            can_lower = node.op in CALLS or _are_known(inputs)
            outputs = super()._lower(node, inputs) if can_lower else self._reshaped(node, inputs)
        except OpError:
            # A branch, a loop or a reducer is lowered whole, or not at all.
            if any(outer.op not in CALLS for outer in self._nodes):
                raise
            outputs = None
        if outputs is None:
            return [_UNKNOWN] * self._ports_used(self._functions[-1])[node.name]
        self._note(self._functions, node.name, outputs)
        return outputs

    def _reshaped(self, node: Node, inputs: Sequence[Any]) -> list[Any] | None:
        """Many graphs take something of unknown shape, and at once reshape it to a constant one."""
        if node.op != "Reshape" or self.depth or not isinstance(inputs[-1], Value):
            return None
        sizes = self.constants.known(inputs[-1])
        if sizes is None or sizes.ndim != 1 or sizes.dtype not in dtypes.INTEGERS:
            return None
        return [self._trial.stand_in(node.attrs.get("T"), tuple(None if x < 0 else x for x in sizes.tolist()))]

    def _note(self, functions: Sequence[Function], name: str, outputs: Sequence[Any]) -> None:
        place = reduce(lambda owner, callee: self._functions_of_model.owner(callee, owner), functions[1:], None), name
        shapes = list(map(_shape_of, outputs))
        self.shapes[place] = _common(self.shapes.get(place, shapes), shapes)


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
