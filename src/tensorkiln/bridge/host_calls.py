"""Lowers host ops and custom ops as calls from the program to Python."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial
from typing import Protocol

from tensorkiln import dtypes, ops
from tensorkiln.bridge.late_sizes import LateSizes
from tensorkiln.bridge.lowered import Called
from tensorkiln.dtypes import DType
from tensorkiln.graph.nodes import OUTPUT_DTYPES, OUTPUT_SHAPES, Function, Node, callees_of
from tensorkiln.hlo import Dim, TensorType, Value
from tensorkiln.hlo.host_calls import HostCall, HostFunction
from tensorkiln.hlo.sizes import DEFAULT_HINT, hint
from tensorkiln.hlo.structure import Unbox
from tensorkiln.hlo.tracing import commit
from tensorkiln.ops.registry import OpDef
from tensorkiln.ops.shape_rules import LikelyRank, ResultShape, Unknown
from tensorkiln.ops.symbolic import UNSET, NotCompilableError, Traced


class HostOps(Protocol):
    """What a program may call."""

    @property
    def custom_ops(self) -> Collection[str]: ...

    def function(self, node: Node, ports: Sequence[int]) -> HostFunction | None: ...


def can_call(node: Node, custom_ops: Collection[str] = ()) -> bool:
    """Tells whether a program could call the node's op, as far as its attributes tell."""
    if node.op in custom_ops:
        types, shapes = node.attrs.get(OUTPUT_DTYPES), node.attrs.get(OUTPUT_SHAPES, [])
        return types is not None and len(types) == len(shapes) and not callees_of(node)
    definition = ops.lookup(node.op)
    if definition is None or definition.result_shapes is None:
        return False
    types = [*definition.input_dtypes(node.attrs), *definition.carried_dtypes(node.attrs)]
    return dtypes.ALL.issuperset(map(definition.dtype_in_call, types))


class HostCalls:
    """Those of one trace."""

    def __init__(self, host_ops: HostOps, late: LateSizes) -> None:
        self.custom_ops, self._host_ops, self._late = host_ops.custom_ops, host_ops, late
        self.called: dict[str, Called] = {}  # by target
        self._targets: dict[Node, str] = {}

    def builtin(self, definition: OpDef, node: Node, operands: Sequence[Value], context: object) -> list[Traced]:
        assert definition.result_shapes
        shapes = definition.invoke(definition.result_shapes, node, operands, context)
        results = dict(enumerate(zip(map(definition.dtype_in_call, definition.output_dtypes(node.attrs)), shapes)))
        return [*self._call(node, operands, results, definition.stateful and not definition.is_repeatable)]

    def custom(self, node: Node, operands: Sequence[Value], function: Function) -> list[Traced]:
        """A file's sizes may be stale, so they are only hints. Outputs that nothing uses may be anything."""
        if not can_call(node, self.custom_ops):
            raise NotCompilableError("the file does not say what this custom op gives")
        types, shapes = node.attrs[OUTPUT_DTYPES], node.attrs.get(OUTPUT_SHAPES, [])
        results: dict[int, tuple[DType | None, ResultShape]] = {}
        for port in sorted(_UsedPorts.of(function)[node.name]):
            if port >= len(types) or shapes[port] is None:
                raise NotCompilableError("the file does not say what rank this custom op gives")
            results[port] = types[port], [Unknown(size or DEFAULT_HINT) for size in shapes[port]]
        found = dict(zip(results, self._call(node, operands, results, has_side_effects=True)))
        return [found.get(port, UNSET) for port in range(len(types))]

    def require_no_custom_op(self) -> None:
        """A program that writes holds the state's lock, and a custom op may wait for another call that needs it."""
        for node, _ in self.called.values():
            if node.op in self.custom_ops:
                raise NotCompilableError("a program that writes variables cannot call a custom op", node=node)

    def _call(
        self,
        node: Node,
        operands: Sequence[Value],
        results: dict[int, tuple[DType | None, ResultShape]],
        has_side_effects: bool,
    ) -> list[Value]:
        numbers: dict[Unknown, int] = {}

        def numbered(size: Dim | Unknown) -> Dim:
            return numbers.setdefault(size, -1 - len(numbers)) if isinstance(size, Unknown) else size

        gives = []
        for dtype, shape in results.values():
            if dtype is None or dtype not in dtypes.ALL:
                raise NotCompilableError("a program cannot get a list or a resource from Python")
            gives.append(TensorType(dtype, tuple(map(numbered, shape))))
        target = self._targets.setdefault(node, f"{node.op}.{len(self._targets)}")
        self.called[target] = node, tuple(results)
        call = partial(
            HostCall,
            target=target,
            takes=tuple(x.tensor for x in operands),
            gives=tuple(gives),
            has_side_effects=has_side_effects,
            guesses_ranks=any(isinstance(shape, LikelyRank) for _, shape in results.values()),
            function=self._host_ops.function(node, tuple(results)),
        )
        parts = commit(call, *operands)
        sizes = {x: self._late.define(value, max(hint(x.likely), 1)) for x, value in zip(numbers, parts[len(gives) :])}
        return [
            Unbox((box,), TensorType(type.dtype, tuple(sizes[x] if isinstance(x, Unknown) else x for x in shape)))
            for box, type, (_, shape) in zip(parts, gives, results.values())
        ]


class _UsedPorts(defaultdict[str, set[int]]):
    """The outputs of each node of a function that something uses."""

    @classmethod
    def of(cls, function: Function) -> _UsedPorts:
        if cls not in function.analyses:
            used = cls(set)
            for tensor in (*function.results, *(x for node in function.nodes.values() for x in node.inputs)):
                used[tensor.node].add(tensor.port)
            function.analyses[cls] = used
        return function.analyses[cls]
