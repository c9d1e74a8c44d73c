"""The factors of Fourier transforms, in float64."""

from __future__ import annotations

import numpy as np

from tensorkiln.dtypes import Array

# The sign of the exponent.
FORWARD, BACKWARD = -1, 1


def roots(powers: Array, n: int, sign: int) -> Array:
    """Returns powers of an nth root of unity, exact at the quarter turns."""
    powers = powers % n
    values = np.exp(sign * 2j * np.pi * powers / n)
    return np.where(4 * powers % n == 0, np.round(values), values)


def root_table(rows: int, columns: int, n: int, sign: int) -> Array:
    """Returns an nth root of unity to the power of row times column."""
    return roots(np.outer(np.arange(rows), np.arange(columns)), n, sign)
