"""Rounding, for ops in which the last bit of a float picks a pixel or a quantisation level."""

from __future__ import annotations

from tensorkiln import hlo
from tensorkiln.hlo import Value


def round_half_up(x: Value) -> Value:
    lower = hlo.floor(x)
    return hlo.select(x - lower >= 0.5, lower + 1, lower)


def round_half_away(x: Value) -> Value:
    magnitude = round_half_up(abs(x))
    return hlo.select(x < 0, -magnitude, magnitude)
