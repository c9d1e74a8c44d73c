"""A sparse tensor as its lowerings see it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from tensorkiln import hlo
from tensorkiln.dtypes import I64, DType
from tensorkiln.hlo import Dim, Value
from tensorkiln.hlo.sizes import natural
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.element_checks import Message, check_each, check_values, is_below, listed
from tensorkiln.ops.preconditions import require_rank, require_shape
from tensorkiln.support.records import dataclass


def all_of(conditions: Sequence[Value]) -> Value:
    return reduce(hlo.logical_and, conditions, hlo.constant(True))


def joined(parts: Sequence[Value], shape: Sequence[Dim] = (), dtype: DType = I64) -> Value:
    """Stacks any number of tensors of this shape along a new last axis."""
    return hlo.stack(parts, len(shape)) if parts else hlo.zeros([*shape, 0], dtype)


def scalars(name: str, vector: Value) -> list[Value]:
    require_rank(name, vector, 1)
    return hlo.unstack(hlo.convert(vector, I64))


def flat_positions_of(columns: Sequence[Value], sizes: Sequence[Value], count: Dim) -> Value:
    """Gives each entry's place in row-major order."""
    position = columns[0] if columns else hlo.zeros([count], I64)
    for column, size in zip(columns[1:], sizes[1:]):
        position = position * size + column
    return position


def check_parts(indices: Value, values: Value, shape: Value) -> None:
    """As `Entries.checked`, for a lowering that serves any rank."""
    require_rank("values", values, 1)
    require_rank("shape", shape, 1)
    require_shape("indices", indices, [values.size, shape.size])
    check_values(shape >= 0, "shape", shape, "but a size must not be negative")


def _precedes(*pairs: Value) -> Value:
    """Compares indices in row-major order. It takes the left and the right one's coordinate for each axis in turn."""
    left, right, *rest = pairs
    return (left < right) | (hlo.equal(left, right) & _precedes(*rest)) if rest else left < right


@dataclass(frozen=True, eq=False)
class Entries:
    """The sizes are scalars, not Dims, since they may be far larger than any tensor."""

    indices: Value
    values: Value
    sizes: list[Value]

    @classmethod
    def checked(cls, indices: Value, values: Value, shape: Value) -> Entries:
        """Checks that the parts fit together, but not where the entries lie."""
        require_rank("values", values, 1)
        sizes = scalars("shape", shape)
        require_shape("indices", indices, [values.size, len(sizes)])
        hlo.check(all_of([size >= 0 for size in sizes]), "the shape ", *listed(sizes), " has a negative size")
        return cls(hlo.reshape(hlo.convert(indices, I64), [values.size, len(sizes)]), values, sizes)

    @classmethod
    def bounded(cls, indices: Value, values: Value, shape: Value) -> Entries:
        """Checks that the parts fit together, and that every entry lies within the shape."""
        entries = cls.checked(indices, values, shape)
        if entries.sizes:
            inside = all_of(list(map(is_below, entries.columns, entries.sizes)))
            check_each(inside, lambda i: (*entries.shown(i), ", which is outside the shape ", *listed(entries.sizes)))
        return entries

    @property
    def count(self) -> Dim:
        return self.values.size

    @property
    def columns(self) -> list[Value]:
        return hlo.unstack(self.indices, 1)

    def shown(self, entry: Value) -> Message:
        return "indices[", entry, "] is ", *listed([hlo.gather(column, [entry]) for column in self.columns])

    def size(self, context: LoweringContext, axis: int, likely: Dim) -> Dim:
        """Makes a size of one axis, for a dense result."""
        return context.late_size(hlo.maximum(self.sizes[axis], 0), likely)

    def take(self, entries: Value) -> Entries:
        return Entries(hlo.gather(self.indices, [entries]), hlo.gather(self.values, [entries]), self.sizes)

    def _neighbours(self, *offsets: int) -> list[Value]:
        """Gives each column without its last entry for an offset of 0, and without its first for 1."""
        pairs = natural(self.count - 1)
        starts = [(self.count - pairs) * offset for offset in offsets]
        return [hlo.slice_axis(x, 0, at, at + pairs) for x in self.columns for at in starts]

    def check_order(self) -> None:
        is_before = _precedes(*self._neighbours(0, 1))
        check_each(is_before, lambda i: (*self.shown(i + 1), ", which is repeated or out of order"))

    def ordered(self) -> Entries:
        """Sorts the entries into row-major order."""
        if not self.sizes:
            return self
        columns, positions = self.columns, hlo.iota(I64, [self.count])
        (order,) = hlo.cond(
            hlo.reduce_any(_precedes(*self._neighbours(1, 0))),
            lambda: hlo.sort([*columns, positions], lambda *xs: _precedes(*xs[:-2]))[-1],
            lambda: positions,
        )
        return self.take(order)

    def parts(self) -> tuple[Value, Value, Value]:
        return self.indices, self.values, joined(self.sizes)
