"""Checks of the lists that say what each axis of an operand is for."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tensorkiln.hlo.ir import need


def other_axes(name: str, axes: Iterable[int], rank: int) -> list[int]:
    """Returns the axes that are not among `axes`, which must be distinct and in range."""
    axes = list(axes)
    others = [axis for axis in range(rank) if axis not in axes]
    need(len(axes) + len(others) == rank, "{} are {}, but must be distinct and in [0, {})", name, axes, rank)
    return others


def need_permutation(name: str, axes: Sequence[int], rank: int) -> None:
    need(not other_axes(name, axes, rank), "{} are {}, but must be all of {} axes", name, axes, rank)


def inverse(permutation: Sequence[int]) -> list[int]:
    return sorted(range(len(permutation)), key=permutation.__getitem__)
