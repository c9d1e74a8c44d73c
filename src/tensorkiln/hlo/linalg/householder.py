"""Householder reflections, and the QR factorisation."""

from __future__ import annotations

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import I32
from tensorkiln.hlo import Dim, Operand, Value
from tensorkiln.hlo.linalg import stacks
from tensorkiln.hlo.linalg.stacks import COLUMNS, ROWS, line, squared, total, with_line
from tensorkiln.hlo.sizes import minimum
from tensorkiln.support.records import dataclass


@dataclass(frozen=True)
class Reflection:
    """I - factor * vector * vector^H."""

    vector: Value
    factor: Value

    @classmethod
    def clearing(cls, column: Value, k: Operand) -> Reflection:
        """Clears `column` below row k, and makes that entry real and of the opposite sign, as TensorFlow does."""
        row, head = stacks.positions(column, ROWS), line(column, ROWS, k)
        tail = hlo.select(row > k, column, 0)
        unwanted = total(squared(tail), ROWS) + squared(head - hlo.convert(stacks.real_part(head), head.dtype))
        length = hlo.sqrt(squared(stacks.real_part(head)) + unwanted)
        image = hlo.convert(hlo.select(stacks.real_part(head) >= 0, -length, length), head.dtype)
        is_clear = unwanted <= dtypes.finfo(unwanted.dtype).tiny
        vector = hlo.select(hlo.equal(row, k), 1, hlo.select(is_clear, 0, tail / (head - image)))
        return cls(vector, hlo.select(is_clear, 0, hlo.conjugate((image - head) / image)))

    def times(self, a: Value) -> Value:
        return a - self.vector * (self.factor * hlo.dot(hlo.adjoint(self.vector), a))

    def adjoint_on_right(self, a: Value) -> Value:
        """Multiplies `a` on the right by the adjoint."""
        return a - total(a * hlo.swap_last_axes(self.vector), COLUMNS) * hlo.adjoint(self.vector * self.factor)


def reflections(a: Value, pivoting: bool = False) -> list[Value]:
    """Computes R, which has rounding errors below its diagonal, the columns' order, and each step's vector and factor.

    Pivoting takes the longest remaining column first.
    """
    count, rows, columns = a.shape
    steps = minimum(rows, columns)

    def clear(k: Value, a: Value, order: Value, vectors: Value, factors: Value) -> list[Value]:
        if pivoting:
            lengths = total(hlo.select(stacks.positions(a, ROWS) >= k, squared(a), 0), ROWS)
            chosen = stacks.first_largest(lengths, COLUMNS, k)
            a, order = stacks.swap(a, COLUMNS, k, chosen), stacks.swap(order, COLUMNS, k, chosen)
        reflection = Reflection.clearing(line(a, COLUMNS, k), k)
        kept = with_line(vectors, COLUMNS, k, reflection.vector), with_line(factors, COLUMNS, k, reflection.factor)
        return [reflection.times(a), order, *kept]

    start = [
        a,
        hlo.iota(I32, (count, 1, columns), COLUMNS),
        *(hlo.zeros((count, n, steps), a.dtype) for n in (rows, 1)),
    ]
    return stacks.repeat(steps, clear, start)


def product_of_adjoints(vectors: Value, factors: Value, columns: Dim) -> Value:
    """Computes the first columns of Q, which undoes these reflections."""
    count, rows, steps = vectors.shape

    def accumulate(done: Value, q: Value) -> Value:
        k = steps - 1 - done
        return Reflection(line(vectors, COLUMNS, k), hlo.conjugate(line(factors, COLUMNS, k))).times(q)

    return stacks.repeat(steps, accumulate, [stacks.identity((count, rows, columns), vectors.dtype)])[0]


def qr_factors(a: Value, full: bool, pivoting: bool = False) -> tuple[Value, Value, Value]:
    """Computes Q, R, and the order of the columns of `a` in their product."""
    r, order, vectors, factors = reflections(a, pivoting)
    inner = vectors.shape[ROWS if full else COLUMNS]
    return product_of_adjoints(vectors, factors, inner), stacks.upper_triangle(hlo.slice_axis(r, ROWS, 0, inner)), order
