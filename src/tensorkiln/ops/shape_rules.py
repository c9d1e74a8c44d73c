"""What a host kernel's shape rule gives, so that a program can call the kernel.

A rule takes what a lowering would, and returns a shape in the place of each tensor. It need be right only for inputs
that the kernel accepts, but must not fail for others. Where it cannot tell a rank, it raises NotCompilableError.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from tensorkiln.hlo import Dim, Value
from tensorkiln.hlo.sizes import DEFAULT_HINT
from tensorkiln.support.records import dataclass


@dataclass(frozen=True, eq=False)
class Unknown:
    """A size that only the kernel can tell. Where one object stands twice, the two sizes are equal."""

    likely: Dim = DEFAULT_HINT


ResultShape: TypeAlias = Sequence[Dim | Unknown]
SparseShapes: TypeAlias = tuple[ResultShape, ResultShape, ResultShape]


class LikelyRank(tuple[Dim | Unknown, ...]):
    """A shape whose rank comes from data. A call that gives another runs again on the executor."""

    __slots__ = ()


def like_first(x: Value, *others: object) -> ResultShape:
    return x.shape


def a_scalar(*inputs: object) -> ResultShape:
    return ()


def no_results(*inputs: object) -> None:
    pass


def sparse_shapes(rank: Dim | Unknown, likely_count: Dim = DEFAULT_HINT) -> SparseShapes:
    """Gives the shapes of a sparse tensor's indices, values and dense shape."""
    count = Unknown(likely_count)
    return (count, rank), (count,), (rank,)
