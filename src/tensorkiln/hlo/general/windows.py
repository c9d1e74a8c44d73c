"""General reductions over sliding windows."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import dtypes, hlo
from tensorkiln.hlo import Dim, Value
from tensorkiln.hlo.general.scalar_functions import OnScalars
from tensorkiln.hlo.ir import need
from tensorkiln.hlo.primitives import Window
from tensorkiln.hlo.sizes import at_most, identical, is_fixed
from tensorkiln.hlo.types import shapes_agree


def _scanned_axis(x: Value, window: Window) -> tuple[int, bool] | None:
    """Finds the axis and the direction of a cumulative reduction: one whose windows all reach one end of that axis."""
    axes = [axis for axis, pair in enumerate(zip(window.sizes, window.padding)) if not identical(pair, (1, (0, 0)))]
    if len(axes) != 1 or max(window.strides + window.dilation) > 1:
        return None
    (axis,) = axes
    size, edges = window.sizes[axis], window.padding[axis]
    if not (identical(edges, (size - 1, 0)) or identical(edges, (0, size - 1))):
        return None
    covers = at_most(x.shape[axis], size) if is_fixed(size) else x.shape[axis] <= size
    return (axis, identical(edges[0], 0)) if covers else None


def reduce_window(
    xs: Sequence[Value], initial: Sequence[Value], reducer: OnScalars, window: Window, spacing: Sequence[int]
) -> list[Value]:
    """Reduces the windows of operands whose elements are first set `spacing` apart."""
    edges = [0] * xs[0].rank
    xs = [hlo.pad(x, fill, edges, edges, [gap - 1 for gap in spacing]) for x, fill in zip(xs, initial)]
    results = hlo.reduce_window(xs, initial, reducer, *window)
    if len(xs) == 1 and (scanned := _scanned_axis(xs[0], window)):
        return [hlo.scan(xs[0], scanned[0], reducer, scanned[1])]
    return results


def select_and_scatter(
    x: Value,
    source: Value,
    initial: Value,
    sizes: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[Sequence[Dim]],
    select: OnScalars,
    scatter: OnScalars,
) -> Value:
    """Picks an element of each window of `x`, and combines that window's element of `source` into its place."""

    def choose(best: Value, best_place: Value, other: Value, place: Value) -> list[Value]:
        verdicts = select(best, other)
        types = [str(verdict.type) for verdict in verdicts]
        need(types == ["pred[]"], "select must return [pred[]], but returns {}", types)
        keep = (place < 0) | ((best_place >= 0) & verdicts[0])  # padding has place -1
        return [hlo.select(keep, best, other), hlo.select(keep, best_place, place)]

    need(not initial.shape, "init_value must have rank 0, but has shape {}", initial.shape)
    places = hlo.reshape(hlo.iota(dtypes.I32 if x.size < 2**31 else dtypes.I64, [x.size]), x.shape)
    _, chosen = hlo.reduce_window([x, places], [0, -1], choose, sizes, strides, padding)
    fits = shapes_agree(source.shape, chosen.shape)
    need(fits, "source must have shape {}, but has shape {}", chosen.shape, source.shape)
    return hlo.reshape(hlo.scatter(hlo.broadcast(initial, [x.size], ()), [chosen], source, scatter), x.shape)
