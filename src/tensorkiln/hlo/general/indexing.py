"""The general gather and scatter. An axis that is taken whole gets no index, so that rows move as rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorkiln import hlo
from tensorkiln.dtypes import I32, I64, U64
from tensorkiln.hlo import Dim, Shape, Value
from tensorkiln.hlo.general.axes import inverse, other_axes
from tensorkiln.hlo.general.scalar_functions import OnScalars
from tensorkiln.hlo.ir import need, need_axes
from tensorkiln.hlo.sizes import identical, natural
from tensorkiln.hlo.types import replaced, shapes_agree


class Windows(NamedTuple):
    """Windows into an operand, which are the result of a gather or the updates of a scatter."""

    window_axes: Sequence[int]  # the axes of the windows' tensor that run within one window
    dropped_axes: Sequence[int]  # the operand's axes that have size 1 in a window, and no axis in that tensor
    indexed_axes: Sequence[int]  # the operand's axis for each component of an index vector
    batch_axes: Sequence[int]  # the operand's axes that go in step with `index_batch_axes`
    index_batch_axes: Sequence[int]
    vector_axis: int

    def spans(self, rank: int) -> dict[int, int]:
        """Maps the operand's axes that are not dropped to `window_axes`."""
        spanned = other_axes("the collapsed and batching dimensions", [*self.dropped_axes, *self.batch_axes], rank)
        axes = list(self.window_axes)
        need(len(spanned) == len(axes), "a window needs {} dimensions, not {}", len(spanned), axes)
        return dict(zip(spanned, axes))

    def outer_axes(self, count: int) -> list[int]:
        """Returns the `count` axes of the windows' tensor that run from one window to the next."""
        need_axes(list(self.window_axes), count + len(self.window_axes))
        return other_axes("the window dimensions", self.window_axes, count + len(self.window_axes))

    def starts(self, indices: Value, operand: Shape) -> tuple[Shape, dict[int, Value]]:
        """Returns the shape of the grid of windows, and where each starts along the indexed and batching axes."""
        axis = self.vector_axis
        need(0 <= axis <= indices.rank, "index_vector_dim is {}, but must be in [0, {}]", axis, indices.rank)
        vectors = hlo.expand_dims(indices, axis) if axis == indices.rank else indices
        depth = len(self.indexed_axes)
        need(vectors.shape[axis] == depth, "each index must have {} components", depth)
        other_axes("the indexed and batching dimensions", [*self.indexed_axes, *self.batch_axes], len(operand))
        other_axes("the indices' batching and vector dimensions", [*self.index_batch_axes, axis], vectors.rank)
        paired = tuple(operand[at] for at in self.batch_axes), tuple(vectors.shape[i] for i in self.index_batch_axes)
        need(shapes_agree(*paired), "the batching dimensions must come in pairs, but have sizes {} and {}", *paired)
        grid = replaced(vectors.shape, axis)
        starts = {at: hlo.index_axis(vectors, axis, i) for i, at in enumerate(self.indexed_axes)}
        starts |= {at: hlo.iota(I64, grid, i - (i > axis)) for at, i in zip(self.batch_axes, self.index_batch_axes)}
        return grid, starts


def _signed(start: Value) -> Value:
    return hlo.convert(hlo.minimum(start, 1 << 62) if start.dtype == U64 else start, I64)


def _positions(grid: Shape, starts: dict[int, Value], axes: Sequence[int], extents: dict[int, Dim]) -> list[Value]:
    """Returns, for each of `axes`, the position of every element of every window. The grid's axes come first."""
    shape = (*grid, *extents.values())
    positions = {at: hlo.broadcast(starts[at], shape, range(len(grid))) for at in axes if at in starts}
    for axis, at in enumerate(extents, len(grid)):
        offsets = hlo.iota(I64, shape, axis)
        positions[at] = _signed(positions[at]) + offsets if at in positions else offsets
    return [positions.get(at) or hlo.zeros(shape, I32) for at in axes]


def gather(x: Value, indices: Value, windows: Windows, sizes: Sequence[Dim]) -> Value:
    """Takes windows of these sizes, each moved as far as it must be to lie inside."""
    spans = windows.spans(x.rank)
    limits = [whole if at in spans else 1 for at, whole in enumerate(x.shape)]
    fits = len(sizes) == x.rank and all(0 <= size <= limit for size, limit in zip(sizes, limits))
    need(fits, "slice_sizes {} do not suit shape {} and its collapsed dimensions", list(sizes), x.shape)
    sizes = list(map(natural, sizes))
    grid, starts = windows.starts(indices, x.shape)
    outer = windows.outer_axes(len(grid))
    picked = [at for at in range(x.rank) if at not in spans or (at in starts and not identical(sizes[at], x.shape[at]))]
    x = hlo.slice(x, [0] * x.rank, [x.shape[at] if at in picked else sizes[at] for at in range(x.rank)])
    if not picked:
        repeated = hlo.broadcast(x, grid + x.shape, range(len(grid), len(grid) + x.rank))
        return hlo.transpose(repeated, inverse([*outer, *spans.values()]))
    extents = {at: sizes[at] for at in picked if at in spans}
    starts |= {at: hlo.clamp(_signed(starts[at]), 0, x.shape[at] - size) for at, size in extents.items()}
    before, after = range(picked[0]), [at for at in range(picked[0], x.rank) if at not in picked]
    result = hlo.gather(
        hlo.transpose(x, [*before, *picked, *after]), _positions(grid, starts, picked, extents), picked[0]
    )
    places = [*(spans[at] for at in before), *outer, *(spans[at] for at in [*extents, *after])]
    return hlo.transpose(result, inverse(places))


def scatter(
    xs: Sequence[Value], indices: Value, updates: Sequence[Value], windows: Windows, combiner: OnScalars
) -> list[Value]:
    """Combines each window with its updates, in turn. One that is partly outside is dropped whole."""
    shape, given = xs[0].shape, updates[0].shape
    alike = all(shapes_agree(x.shape, group[0].shape) for group in (xs, updates) for x in group)
    need(alike, "the operands must have one shape, and so must the updates")
    spans, (grid, starts) = windows.spans(len(shape)), windows.starts(indices, shape)
    outer = windows.outer_axes(len(grid))
    fits = len(given) == len(outer) + len(spans) and all(given[axis] <= shape[at] for at, axis in spans.items())
    fits = fits and shapes_agree(tuple(given[axis] for axis in outer), grid)
    need(fits, "the windows of updates {} do not fit shape {} and indices {}", given, shape, indices.shape)

    count = len(shape)
    while len(xs) == 1 and (last := count - 1) in spans and last not in starts:
        if not identical(given[spans[last]], shape[last]):
            break
        count = last
    extents = {at: given[axis] for at, axis in spans.items() if at < count}
    for at, extent in extents.items():
        if at in starts:
            start = _signed(starts[at])
            starts[at] = hlo.select((start >= 0) & (start <= shape[at] - extent), start, shape[at])
    positions = _positions(grid, starts, range(count), extents)
    if not positions:
        xs, positions = [hlo.expand_dims(x, 0) for x in xs], [hlo.zeros(grid, I32)]
    updates = [hlo.transpose(x, [*outer, *spans.values()]) for x in updates]
    if len(xs) == 1:
        return [hlo.reshape(hlo.scatter(xs[0], positions, updates[0], combiner), shape)]
    return [hlo.reshape(x, shape) for x in _scatter_together(xs, positions, updates, combiner)]


def _scatter_together(
    xs: Sequence[Value], positions: Sequence[Value], updates: Sequence[Value], combiner: OnScalars
) -> list[Value]:
    positions, updates = ([hlo.reshape(x, [x.size]) for x in group] for group in (positions, updates))

    def step(i: Value, *state: Value) -> list[Value]:
        place = [hlo.gather(x, [i]) for x in positions]
        combined = combiner(*(hlo.gather(x, place) for x in state), *(hlo.gather(x, [i]) for x in updates))
        need(len(combined) == len(state), "the combiner must return {} values", len(state))
        return [hlo.scatter(x, place, new) for x, new in zip(state, combined)]

    return hlo.for_loop(updates[0].size, step, xs)
