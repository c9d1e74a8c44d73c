"""Rounding, for ops in which the last bit of a float picks a pixel or a quantisation level."""

from __future__ import annotations

import numpy as np

from tensorkiln import hlo
from tensorkiln.hlo import Value


def unfused(product: Value) -> Value:
    """`product`, rounded before it is added to anything: no FMA reaches across a select."""
    return hlo.select(hlo.is_nan(product), np.nan, product)


def round_half_up(x: Value) -> Value:
    lower = hlo.floor(x)
    return hlo.select(unfused(x) - lower >= 0.5, lower + 1, lower)


def round_half_away(x: Value) -> Value:
    magnitude = round_half_up(abs(x))
    return hlo.select(x < 0, -magnitude, magnitude)
