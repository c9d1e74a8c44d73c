"""Finds the shapes in a request without running it, by reading them off a trace with open sizes."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, reduce

import numpy as np

from tensorkiln import dtypes, hlo, ops
from tensorkiln.bridge.survey import Survey
from tensorkiln.bridge.symbols import FixedAxes, Symbols
from tensorkiln.bridge.tracer import KnownFacts, Tracer
from tensorkiln.bridge.variables import ModelVariable
from tensorkiln.bridge.witnesses import TRIALS, Trial
from tensorkiln.dtypes import DType
from tensorkiln.errors import InvalidArgumentError, OpError, ResourceExhaustedError
from tensorkiln.graph.frames import ENTERS, NEXT_ITERATIONS
from tensorkiln.graph.nodes import CALLS, Function, Node
from tensorkiln.graph.places import ModelFunctions, Place
from tensorkiln.graph.structuring import Structurer
from tensorkiln.hlo import ListType, Shape, TensorType, Value
from tensorkiln.hlo.host_calls import HostCall
from tensorkiln.hlo.sizes import recording, value_of
from tensorkiln.hlo.types import PartialShape
from tensorkiln.ops.filters import cpu_filter
from tensorkiln.ops.registry import OpDef
from tensorkiln.ops.resources import HostValue, Resources
from tensorkiln.ops.symbolic import NotCompilableError, RequestResource, Stacked, Traced

_MAX_TRACED_NODES = 200_000
_UNKNOWN = RequestResource()  # stands for what could not be lowered

_Feed = tuple[DType | None, PartialShape]
_Shapes = dict[Place, list[PartialShape]]


def infer_shapes(request: Function, feeds: Sequence[_Feed]) -> _Shapes:
    """Finds the shapes of nodes' outputs, as far as they can be told. A size that depends on a call is None."""
    model = ModelFunctions(request)
    request = Structurer(ops.lookup, lambda error: None).structure(request)
    if Survey(()).of_function(request).size > _MAX_TRACED_NODES:
        return {}
    best: _Shapes = {}
    # A trace needs sizes that the graph accepts, to get past its checks. They never show in a shape.
    for trial in TRIALS:
        observer = _trace(request, feeds, trial, model)
        best = max(best, observer.shapes, key=len)
        if not (observer.has_misfit and observer.symbols.sources):
            break
    return _through_loops(best, model)


def _through_loops(shapes: _Shapes, model: ModelFunctions) -> _Shapes:
    """Gives each Enter and NextIteration the shape that it takes, since structuring leaves none to be traced."""
    for owner, function in model.functions.items():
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


def _trace(request: Function, feeds: Sequence[_Feed], trial: Trial, model: ModelFunctions) -> _Observer:
    facts, resources = KnownFacts(), Resources()
    while True:
        observer = _Observer(resources, facts, trial, model)
        with recording(observer.symbols.conditions), hlo.scope(), suppress(OpError):
            observer.inline(request, [observer.stand_in(*feed) for feed in feeds])
        if not observer.is_stale:
            return observer


class _NeverCalled:
    custom_ops = ()

    def function(self, node: Node, ports: Sequence[int]) -> None:
        return None


class _Observer(Tracer):
    """Notes what each node gives, and goes on past the nodes that cannot be lowered."""

    def __init__(self, resources: Resources, facts: KnownFacts, trial: Trial, model: ModelFunctions) -> None:
        # Each open size is the length of an imagined argument of its own.
        self._lengths: list[HostValue] = []
        self._fixed_axes: list[FixedAxes] = []
        super().__init__(resources, cpu_filter, facts, Symbols(self._lengths, self._fixed_axes), _NeverCalled())
        self.shapes: _Shapes = {}
        self.has_misfit = False
        self._trial, self._model = trial, model
        self._ports_used = cache(_ports_used)

    def stand_in(self, dtype: DType | None, shape: PartialShape) -> Traced:
        if dtype is None or dtype not in dtypes.ALL or shape is None:
            return _UNKNOWN
        sizes = (self._open(self._trial.size(axis))[0] if size is None else size for axis, size in enumerate(shape))
        return hlo.parameter(TensorType(dtype, tuple(sizes)))

    def _open(self, size: int) -> Shape:
        self._lengths.append(np.broadcast_to(np.False_, size))
        self._fixed_axes.append(())
        return self.symbols.shape(len(self._lengths) - 1, (size,))

    def variable(self) -> ModelVariable:
        """Gives a variable of its declared shape, on whose contents no shape may be based."""
        variable, shape = self._resources.variable(self.node), self.node.attrs.get("shape")
        if variable.value is None and shape is not None:
            sizes = [self._trial.size(axis) if size < 0 else size for axis, size in enumerate(shape)]
            with suppress(ValueError):  # for a shape that no array can have
                variable.assign(np.broadcast_to(dtypes.zeros((), variable.dtype), sizes))
        traced = super().variable()
        traced.may_be_pinned = False
        return traced

    def follow(self, selector: Value) -> bool:
        return False  # Other sizes may take the other branch.

    def _host_call(self, definition: OpDef, node: Node, inputs: list[Traced]) -> list[Traced]:
        outputs = super()._host_call(definition, node, inputs)
        boxes = (x.operands[0] for x in outputs if isinstance(x, Value))
        if any(isinstance(call := box.operands[0], HostCall) and call.guesses_ranks for box in boxes):
            raise NotCompilableError("its rank comes from data")
        return outputs

    def inline(self, function: Function, arguments: Sequence[Traced]) -> list[Traced]:
        for name, value in zip(function.arguments, arguments):
            self._note([*self._functions, function], name, [value])
        return super().inline(function, arguments)

    def _lower(self, node: Node, inputs: list[Traced]) -> list[Traced]:
        conditions = self.symbols.conditions
        outer, conditions.pinned = conditions.pinned, set()
        try:
            can_lower = node.op in CALLS or all(x is not _UNKNOWN for x in inputs)
            outputs = super()._lower(node, inputs) if can_lower else self._reshaped(node, inputs)
            if outputs and any(conditions.values[number] for number in conditions.pinned):
                outputs = list(map(self._reopened, outputs))
        except (OpError, TypeError, AttributeError) as error:  # the latter two as in `lower_open`
            self.has_misfit |= isinstance(error, InvalidArgumentError | ResourceExhaustedError)
            # A branch, a loop or a reducer is lowered whole, or not at all.
            if any(caller.op not in CALLS for caller in self._nodes):
                raise
            outputs = None
        finally:
            conditions.pinned = outer
        if outputs is None:
            return [_UNKNOWN] * self._ports_used(self._functions[-1])[node.name]
        self._note(self._functions, node.name, outputs)
        return outputs

    def _reopened(self, x: Traced) -> Traced:
        """Forgets the sizes from a lowering that took an open size as an int. Any of them may follow from that."""
        if not (isinstance(x, Value) and isinstance(x.type, TensorType)):
            return x
        values = self.symbols.conditions.values
        return hlo.parameter(TensorType(x.dtype, tuple(self._open(value_of(size, values))[0] for size in x.shape)))

    def _reshaped(self, node: Node, inputs: Sequence[Traced]) -> list[Traced] | None:
        """Follows a Reshape of something unknown to a constant shape, with which many graphs begin."""
        if node.op != "Reshape" or self.depth or not isinstance(shape := inputs[-1], Value):
            return None
        sizes = self.constants.known(shape)
        if sizes is None or sizes.ndim != 1 or shape.dtype not in dtypes.INTEGERS:
            return None
        known = tuple(x if isinstance(x, int) and x >= 0 else None for x in sizes.tolist())
        return [self.stand_in(node.attrs.get("T"), known)]

    def _note(self, functions: Sequence[Function], name: str, outputs: Sequence[Traced]) -> None:
        place = reduce(lambda owner, callee: self._model.owner(callee, owner), functions[1:], None), name
        shapes = list(map(_shape_of, outputs))
        self.shapes[place] = _common(self.shapes.get(place, shapes), shapes)


def _ports_used(function: Function) -> defaultdict[str, int]:
    """Counts the outputs of each node that are used, since an op that is not supported does not say how many it has."""
    counts: defaultdict[str, int] = defaultdict(int)
    for tensor in (*function.results, *(x for node in function.nodes.values() for x in node.inputs)):
        counts[tensor.node] = max(counts[tensor.node], min(tensor.port + 1, _MAX_TRACED_NODES))
    return counts


def _shape_of(x: Traced) -> PartialShape:
    if isinstance(x, Stacked) and isinstance(x.items.type, ListType):
        return (None, *_known_sizes(x.items.type.element.shape))
    return _known_sizes(x.shape) if isinstance(x, Value) and isinstance(x.type, TensorType) else None


def _known_sizes(shape: Shape) -> tuple[int | None, ...]:
    return tuple(size if isinstance(size, int) else None for size in shape)
