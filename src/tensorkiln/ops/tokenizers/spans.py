"""Runs a routine that finds spans: once to count them, and once to list them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tensorkiln import hlo
from tensorkiln.hlo import Dim, Value
from tensorkiln.hlo.routines.strings import Substrings
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.sparse.rows import Partition

LIKELY_TOKENS = 32  # in a string


class Spans(NamedTuple):
    rows: Partition
    fields: list[Value]

    def sources(self, strings: Value) -> Value:
        """Gives the string that each span lies in."""
        return hlo.gather(strings, [self.rows.places(self.fields[0].size)[0]])

    def cut(self, strings: Value) -> Value:
        starts, stops = self.fields[:2]
        return Substrings((self.sources(strings), starts, stops - starts), False).unpack()[0]


def flat(x: Value) -> Value:
    return hlo.reshape(x, [x.size])


def find_spans(
    context: LoweringContext, run: Callable[[tuple[Value, ...], Dim | None], list[Value]], *operands: Value, likely: Dim
) -> Spans:
    """`run` makes the routine of its operands and its count, and gives its results."""
    rows = Partition.of_lengths(run(operands, None)[0])
    return Spans(rows, run((*operands, rows.splits), rows.count(context, likely)))
