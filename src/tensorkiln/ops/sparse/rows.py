"""What the lowerings of sparse and ragged ops share: checks that name the row, and rows of uneven length."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import hlo
from tensorkiln.dtypes import I64
from tensorkiln.hlo import Dim, Value
from tensorkiln.hlo.routines.rows import CountRows, ExpandRows
from tensorkiln.hlo.sizes import natural
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.element_checks import Message, check_each
from tensorkiln.ops.preconditions import require, require_rank
from tensorkiln.support.records import dataclass

LIKELY_WIDTH = 16  # of a row, for heuristics


def size_from(context: LoweringContext, name: str, size: Value, likely: Dim) -> Dim:
    """Makes a size of a scalar, and checks that it is not negative."""
    require_rank(name, size, 0)
    hlo.check(size >= 0, f"{name} is ", size, ", but must not be negative")
    return context.late_size(hlo.maximum(size, 0), likely)


def count_rows(rows: Value, height: Dim) -> list[Value]:
    """Gives the length of each row, and the place of each item within its row."""
    return CountRows((hlo.convert(rows, I64),), height).unpack()


@dataclass(frozen=True, eq=False)
class Partition:
    """Cuts items into rows."""

    splits: Value  # as s64: where each row starts, and then where the last one ends

    @classmethod
    def of_lengths(cls, lengths: Value) -> Partition:
        return cls(hlo.scan(hlo.pad(lengths, 0, [1], [0]), 0, hlo.add))

    @classmethod
    def checked(cls, name: str, splits: Value) -> Partition:
        """Checks that `splits` starts with 0 and does not decrease."""
        require_rank(name, splits, 1)
        require(splits.size >= 1, f"{name} must not be empty")
        rows = cls(hlo.convert(splits, I64))
        first = hlo.gather(rows.splits, [hlo.constant(0, I64)])
        hlo.check(hlo.equal(first, 0), f"{name} must start with 0, but starts with ", first)

        def complaint(row: Value) -> Message:
            start, end = rows.bounds(row)
            return f"{name} must not decrease, but row ", row, " goes from ", start, " to ", end

        check_each(rows.starts <= rows.ends, complaint)
        return rows

    def check_total(self, name: str, total: Dim) -> None:
        hlo.check(hlo.equal(self.total, total), f"{name} ends with ", self.total, f", but there are {total} values")

    @property
    def height(self) -> Dim:
        return natural(self.splits.size - 1)

    @property
    def starts(self) -> Value:
        return hlo.slice_axis(self.splits, 0, 0, self.height)

    @property
    def ends(self) -> Value:
        return hlo.slice_axis(self.splits, 0, self.splits.size - self.height, self.splits.size)

    @property
    def total(self) -> Value:
        return hlo.gather(self.splits, [hlo.constant(self.height, I64)])

    def bounds(self, rows: Value) -> tuple[Value, Value]:
        """Gives where these rows start and end. A row past the last is empty."""
        return hlo.gather(self.splits, [rows]), hlo.gather(self.splits, [rows + 1])

    def count(self, context: LoweringContext, likely: Dim) -> Dim:
        """Makes a size of the number of items."""
        return context.late_size(hlo.maximum(self.total, 0), likely)

    def width(self, context: LoweringContext) -> Dim:
        """Makes a size of the length of the longest row."""
        (longest,) = hlo.reduce([self.ends - self.starts], [0], [0], hlo.maximum)
        return context.late_size(longest, LIKELY_WIDTH)

    def places(self, count: Dim) -> tuple[Value, Value]:
        """Gives the row of each item, and its place within that row. `count` is the number of items."""
        rows = ExpandRows((self.ends,), count)
        return rows, hlo.iota(I64, [count]) - hlo.gather(self.splits, [rows])


def nested_partitions(splits: Sequence[Value], values: Value) -> list[Partition]:
    """Checks that each of the splits cuts the rows of the next, and the last the values."""
    require(splits, "the input must have a ragged dimension")
    require(values.rank, "the values must have at least one dimension")
    names = [f"nested_splits[{level}]" for level in range(len(splits))]
    levels = list(map(Partition.checked, names, splits))
    for name, level, total in zip(names, levels, [*(inner.height for inner in levels[1:]), values.shape[0]]):
        level.check_total(name, total)
    return levels
