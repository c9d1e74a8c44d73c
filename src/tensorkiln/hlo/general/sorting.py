"""Sorts along any axis."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import dtypes, hlo
from tensorkiln.hlo import Computation, Value
from tensorkiln.hlo.general.scalar_functions import OnScalars, for_each_element
from tensorkiln.hlo.ir import Compare, Constant, Direction, Parameter, post_order
from tensorkiln.hlo.printer import to_text
from tensorkiln.hlo.tracing import scalar_function


def _key_function(comparator: Computation) -> Computation | None:
    """Finds f, if the comparator is `f(left elements) < f(right elements)` or the same with `>`."""
    (test,) = comparator.results
    if not (isinstance(test, Compare) and test.direction in (Direction.LT, Direction.GT) and comparator.is_elementwise):
        return None
    sides = [Computation(comparator.parameters[side::2], [x]) for side, x in enumerate(test.operands)]
    for side in sides:
        if any(isinstance(x, Parameter) and x not in side.parameters for x in post_order(side.results)):
            return None
    is_computed = not isinstance(test.operands[0], Parameter | Constant) and test.operands[0].dtype in dtypes.INTEGERS
    return sides[0] if is_computed and to_text(sides[0]) == to_text(sides[1]) else None


def _sort_rows(rows: Sequence[Value], comparator: Computation) -> list[Value]:
    results = hlo.sort(rows, comparator)
    if (key := _key_function(comparator)) is None:
        return results
    # Keys that are computed once can be sorted by their digits.
    (test,) = comparator.results
    return hlo.sort([*for_each_element(key, rows), *rows], lambda left, right, *_: test.with_operands([left, right]))[
        1:
    ]


def sort(xs: Sequence[Value], axis: int, comparator: OnScalars) -> list[Value]:
    last, traced = xs[0].rank - 1, scalar_function(comparator, [x.dtype for x in xs for _ in "lr"])
    return [hlo.move_axis(x, last, axis) for x in _sort_rows([hlo.move_axis(x, axis, last) for x in xs], traced)]
