"""Brings the widening of a narrow tensor next to its uses, so that products and gathers read it as it is stored."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tensorkiln import hlo
from tensorkiln.dtypes import BF16, F16, F32, I8, I16, I32, U8
from tensorkiln.hlo import Computation, Instruction, Value
from tensorkiln.hlo.ir import Apply, Broadcast, Convert, Function, View
from tensorkiln.hlo.passes.control_flow import substituted
from tensorkiln.hlo.passes.patterns import repeated_scalar
from tensorkiln.hlo.passes.rewriting import Replacement, rewrite, until_unchanged
from tensorkiln.hlo.primitives import Convolution, Dot, DynamicSlice, Gather
from tensorkiln.hlo.sizes import hint, is_fixed
from tensorkiln.hlo.structure import ControlFlow

_NARROW = {F32: {F16, BF16, I8, U8, I16}, I32: {I8, U8, I16}}
_MAX_DEPTH = 8
_LEAST_SIZE = 4096
_LEAST_DEPTH = 16


class Step(NamedTuple):
    function: Function
    term: Value  # its second operand, which is a broadcast or a view of one


class Widening(NamedTuple):
    """A cast or a dequantisation: `source` is converted, and then shifted and scaled."""

    source: Value
    steps: tuple[Step, ...]

    def moved(self, move: Callable[[Value], Value]) -> Widening:
        """Rearranges the source and the terms alike."""
        return Widening(move(self.source), tuple(Step(function, move(term)) for function, term in self.steps))


def _is_broadcast(x: Value) -> bool:
    while isinstance(x, View) and not isinstance(x, Broadcast):
        (x,) = x.operands
    return isinstance(x, Broadcast)


def widening_of(x: Value, depth: int = _MAX_DEPTH) -> Widening | None:
    if isinstance(x, Convert):
        return Widening(x.operands[0], ()) if x.operands[0].dtype in _NARROW.get(x.dtype, ()) else None
    if depth and isinstance(x, View) and (inner := widening_of(x.operands[0], depth - 1)):
        return inner.moved(lambda y: x.with_operands([y]))
    if depth and isinstance(x, Apply) and x.function in (hlo.add, hlo.subtract, hlo.multiply):
        wide, term = x.operands[:: -1 if _is_broadcast(x.operands[0]) and x.function is not hlo.subtract else 1]
        if _is_broadcast(term) and (inner := widening_of(wide, depth - 1)):
            return Widening(inner.source, (*inner.steps, Step(x.function, term)))
    return None


def _widened(widening: Widening, like: Value) -> Value:
    x = hlo.convert(widening.source, like.dtype)
    for function, term in widening.steps:
        x = function(x, term)
    return x


def _large_widening(x: Value) -> Widening | None:
    is_large = isinstance(x.type, hlo.TensorType) and is_fixed(*x.shape) and hint(x.size) >= _LEAST_SIZE
    return widening_of(x) if is_large else None


@rewrite(Gather, DynamicSlice)
def pick_before_widening(it: Instruction) -> Replacement:
    table, *indices = it.operands
    if not (widening := _large_widening(table)) or 2 * hint(it.size) > hint(table.size):
        return None

    def pick(x: Value) -> Value:
        scalar = repeated_scalar(x)
        return it.with_operands([x, *indices]) if scalar is None else hlo.broadcast(scalar, it.shape, ())

    return _widened(widening.moved(pick), it)


@rewrite(ControlFlow)
def capture_before_widening(it: ControlFlow) -> Replacement:
    """What no product or gather takes in is hoisted again later."""
    found = {i: x for i, value in enumerate(it.arguments) if i >= it.state_count and (x := _large_widening(value))}
    if not found:
        return None
    regions = []
    for region in it.computations:
        captured: list[tuple[Value, Value]] = []

        def capture(x: Value, captured: list[tuple[Value, Value]] = captured) -> Value:
            if isinstance(x, View):
                return x.with_operands([capture(x.operands[0])])
            captured.append((x, hlo.parameter(x.type)))
            return captured[-1][1]

        changes = {region.parameters[i]: _widened(x.moved(capture), it.arguments[i]) for i, x in found.items()}
        parameters = [*(x for x in region.parameters if x not in changes), *(x for _, x in captured)]
        regions.append(sink_widening(substituted(region, changes, parameters)))
    kept = [x for i, x in enumerate(it.arguments) if i not in found]
    return it.with_regions(regions, [*kept, *(x for x, _ in captured)])


def is_deep(it: Dot | Convolution) -> bool:
    """Tells whether each result sums over many adjacent elements of the left side."""
    depth = it.operands[1].shape[-2]
    return isinstance(depth, int) and depth >= _LEAST_DEPTH and (isinstance(it, Dot) or it.groups == 1)


def _with_zero_point(x: Value) -> tuple[Value, Value | None] | None:
    match widening_of(x):
        case Widening(source, ()):
            return hlo.convert(source, I32), None
        case Widening(source, (Step(hlo.subtract, term),)):
            while isinstance(term, View):
                (term,) = term.operands
            return None if term.shape else (hlo.convert(source, I32), term)
    return None


@rewrite(Dot, Convolution)
def split_zero_points(it: Instruction) -> Replacement:
    """Multiplies the levels themselves, and corrects the result. That is exact, since the sums wrap."""
    assert isinstance(it, Dot | Convolution)
    left, right = map(_with_zero_point, it.operands) if it.dtype == I32 and is_deep(it) else (None, None)
    if not (left and right) or (left[1] is None and right[1] is None):
        return None
    (a, a_zero), (b, b_zero) = left, right
    result: Value = it.with_operands([a, b])
    if b_zero is not None:
        sums = hlo.expand_dims(hlo.reduce_sum(a, [a.rank - 1]), a.rank - 1)
        if isinstance(it, Convolution):
            sums = it.with_operands([sums, hlo.full((*b.shape[:-2], 1, 1), 1, I32)])
        result -= sums * b_zero
    if a_zero is not None:
        sums = hlo.expand_dims(hlo.reduce_sum(b, [b.rank - 2]), b.rank - 2)
        sums = sums if b_zero is None else sums - b_zero * b.shape[-2]
        if isinstance(it, Convolution):  # Its padding has no zero point to take off.
            sums = it.with_operands([hlo.full((1, *a.shape[1:-1], 1), 1, I32), sums])
        result -= sums * a_zero
    return result


def sink_widening(entry: Computation) -> Computation:
    return until_unchanged(pick_before_widening, capture_before_widening, split_zero_points)(entry)
