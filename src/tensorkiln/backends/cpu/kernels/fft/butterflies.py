"""Short Fourier transforms in registers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import add

import numpy as np

from tensorkiln.codegen import loops as k
from tensorkiln.hlo.roots_of_unity import roots
from tensorkiln.support.records import dataclass


@dataclass(frozen=True)
class Complex:
    real: k.Number
    imag: k.Number

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def times(self, real: k.Operand, imag: k.Operand) -> Complex:
        return Complex(k.fma(self.real, real, -(self.imag * imag)), k.fma(self.real, imag, self.imag * real))

    def scaled(self, factor: float, plus: Complex | None = None) -> Complex:
        if plus is None:
            return Complex(self.real * factor, self.imag * factor)
        return Complex(k.fma(self.real, factor, plus.real), k.fma(self.imag, factor, plus.imag))

    def turned(self, sign: int) -> Complex:
        """Multiplies by i or -i."""
        return Complex(-self.imag, self.real) if sign > 0 else Complex(self.imag, -self.real)

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)


def butterfly(xs: Sequence[Complex], sign: int) -> list[Complex]:
    """Transforms `xs`, without dividing by their number."""
    n = len(xs)
    if n % 2:
        return _odd_butterfly(xs, sign)
    evens, odds = butterfly(xs[::2], sign), butterfly(xs[1::2], sign)
    for i, root in enumerate(roots(np.arange(1, n // 2), n, sign), 1):
        odds[i] = odds[i].turned(sign) if 4 * i == n else odds[i].times(root.real, root.imag)
    return [a + b for a, b in zip(evens, odds)] + [a - b for a, b in zip(evens, odds)]


def _odd_butterfly(xs: Sequence[Complex], sign: int) -> list[Complex]:
    """An element and its mirror image meet the same cosines and opposite sines, which saves 3 products in 4."""
    n, steps = len(xs), range(1, len(xs) // 2 + 1)
    sums, differences = [xs[i] + xs[-i] for i in steps], [xs[i] - xs[-i] for i in steps]
    results = [reduce(add, sums, xs[0])] * n
    for i in steps:
        cosines, sines = xs[0], None
        for total, difference, root in zip(sums, differences, roots(np.array(steps) * i, n, sign)):
            cosines, sines = total.scaled(root.real, cosines), difference.scaled(root.imag, sines)
        assert sines
        results[i], results[-i] = cosines + sines.turned(1), cosines - sines.turned(1)
    return results
