"""Gaussian elimination with partial pivoting."""

from __future__ import annotations

from tensorkiln import hlo
from tensorkiln.dtypes import I32
from tensorkiln.hlo import Value
from tensorkiln.hlo.linalg import stacks
from tensorkiln.hlo.linalg.stacks import COLUMNS, ROWS, line


def lu_factors(a: Value) -> list[Value]:
    count, size, _ = a.shape
    row, column = stacks.positions(a, ROWS), stacks.positions(a, COLUMNS)

    def eliminate(k: Value, a: Value, order: Value, sign: Value) -> list[Value]:
        chosen = stacks.first_largest(abs(line(a, COLUMNS, k)), ROWS, k)
        a, order = stacks.swap(a, ROWS, k, chosen), stacks.swap(order, ROWS, k, chosen)
        pivot_row = line(a, ROWS, k)
        pivot = line(pivot_row, COLUMNS, k)
        multipliers = line(a, COLUMNS, k) / hlo.select(hlo.equal(pivot, 0), 1, pivot)
        # An FMA would leave a residue where TensorFlow finds the zero that marks a singular matrix.
        reduced = hlo.select(column > k, a - multipliers * pivot_row, multipliers)
        return [hlo.select((row > k) & (column >= k), reduced, a), order, hlo.select(chosen > k, -sign, sign)]

    start = [a, hlo.iota(I32, (count, size, 1), ROWS), hlo.full((count, 1, 1), 1, a.dtype)]
    factors, order, sign = stacks.repeat(size - 1, eliminate, start)
    return [factors, hlo.reshape(order, (count, size)), hlo.reshape(sign, [count])]
