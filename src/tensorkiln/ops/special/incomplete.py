"""The regularised incomplete gamma and beta functions.

Continued fractions use Lentz's method. It keeps two ratios, of successive numerators and of successive denominators,
which follow one recurrence from different starts.
"""

from __future__ import annotations

import numpy as np

from tensorkiln import hlo
from tensorkiln.hlo import Value
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.registry import Lowerings
from tensorkiln.ops.special.gamma import positive_digamma, positive_lgamma
from tensorkiln.ops.special.numerics import EPSILON, WIDE_FLOATS, SpecialFunctions, cases, converge, in_float64

op = Lowerings(__name__)
special = SpecialFunctions(__name__)

_TOLERANCE = 2 * EPSILON
_NEARLY_ZERO = 1e-150


def _inverse(x: Value) -> Value:
    return 1 / hlo.select(hlo.equal(x, 0), _NEARLY_ZERO, x)


def _lower_series(a: Value, x: Value, wanted: Value) -> tuple[Value, Value]:
    """Computes the sum over n of x^n / (a (a + 1) ... (a + n)), and its derivative in a."""

    def step(n: Value, term: Value, harmonic: Value, total: Value, slope: Value) -> list[Value]:
        term, harmonic = term * x / (a + n), harmonic + 1 / (a + n)
        return [term > total * EPSILON, term, harmonic, total + term, slope - term * harmonic]

    *_, total, slope = converge(step, wanted, [1 / a, 1 / a, 1 / a, -1 / (a * a)])
    return total, slope


def _upper_fraction(a: Value, x: Value, wanted: Value) -> tuple[Value, Value]:
    """Evaluates Legendre's continued fraction for the upper tail, and its derivative in a."""

    def step(n: Value, value: Value, log_slope: Value, *ratios: Value) -> list[Value]:
        numerator, denominator = n * (a - n), x - a + (2 * n + 1)

        def advance(ratio: Value, slope: Value) -> tuple[Value, Value]:
            following = _inverse(numerator * ratio + denominator)
            return following, following * (1 - n * ratio - numerator * slope)

        (below, below_rate), (above, above_rate) = advance(*ratios[:2]), advance(*ratios[2:])
        factor, shift = below / above, below_rate - above_rate
        go_on = (abs(factor - 1) > _TOLERANCE) | (abs(shift) > _TOLERANCE * abs(log_slope))
        return [go_on, value * factor, log_slope + shift, below, below * below_rate, above, above * above_rate]

    first, zero = 1 / (x - a + 1), hlo.full_like(x, 0)
    value, log_slope, *_ = converge(step, wanted, [first, first, first, first * first, zero, zero])
    return value, value * log_slope


class _GammaTail:
    """The lower or the upper tail, whichever converges quickly, as `weight * scaled`."""

    def __init__(self, a: Value, x: Value) -> None:
        self.undefined = ~((a > 0) & (x >= 0))
        self.is_upper = (x > 1) & (x > a)
        self.endless = hlo.equal(hlo.maximum(a, x), np.inf)
        ordinary = ~self.undefined & ~self.endless
        upper, lower = _upper_fraction(a, x, ordinary & self.is_upper), _lower_series(a, x, ordinary & ~self.is_upper)
        self.scaled, slope = (hlo.select(self.is_upper, *pair) for pair in zip(upper, lower))
        self.weight = hlo.exp(a * hlo.log(x) - x - positive_lgamma(a))
        slope += self.scaled * (hlo.log(x) - positive_digamma(a))
        self.scaled_lower_slope = hlo.select(self.is_upper, -slope, slope)
        self.at_zero = hlo.equal(x, 0)

    def probability(self, upper: bool) -> Value:
        tail = hlo.select(self.endless, 0, self.weight * self.scaled)
        return hlo.select(self.undefined, np.nan, hlo.select(hlo.equal(self.is_upper, upper), tail, 1 - tail))

    def lower_slope(self, weight: Value) -> Value:
        slope = weight * self.scaled_lower_slope
        return cases((self.at_zero, 0), (self.undefined, np.nan), (self.endless, 0), otherwise=slope)


@special("Igamma", ["a", "x"], "z")
def igamma(a: Value, x: Value) -> Value:
    return hlo.select(hlo.equal(x, 0), 0, _GammaTail(a, x).probability(upper=False))


@special("Igammac", ["a", "x"], "z")
def igammac(a: Value, x: Value) -> Value:
    return _GammaTail(a, x).probability(upper=True)


@special("IgammaGradA", ["a", "x"], "z")
def igamma_grad_a(a: Value, x: Value) -> Value:
    tail = _GammaTail(a, x)
    return tail.lower_slope(tail.weight)


@special("RandomGammaGrad", ["alpha", "sample"], "output")
def random_gamma_grad(alpha: Value, sample: Value) -> Value:
    # Minus the slope of the distribution function, over the density, which is weight / sample.
    return _GammaTail(alpha, sample).lower_slope(-sample)


def _beta_fraction(a: Value, b: Value, x: Value, wanted: Value) -> Value:
    def step(m: Value, value: Value, below: Value, above: Value) -> list[Value]:
        middle, previous = a + 2 * m, value
        for numerator in (m * (b - m) / (middle - 1), -(a + m) * (a + b + m) / (middle + 1)):
            below, above = (_inverse(1 + numerator * x / middle * ratio) for ratio in (below, above))
            value *= below / above
        return [abs(value - previous) > 2 * _TOLERANCE * abs(value), value, below, above]

    first = _inverse(1 - (a + b) * x / (a + 1))
    return converge(step, wanted, [first, first, hlo.full_like(x, 1)])[0]


def _incomplete_beta(a: Value, b: Value, x: Value) -> Value:
    ordinary = (a > 0) & (b > 0) & (x > 0) & (x < 1)
    log_beta = positive_lgamma(a) + positive_lgamma(b) - positive_lgamma(a + b)
    weight = hlo.exp(a * hlo.log(x) + b * hlo.log1p(-x) - log_beta)
    mirrored = x > (a + 1) / (a + b + 2)
    near, far, at = hlo.select(mirrored, b, a), hlo.select(mirrored, a, b), hlo.select(mirrored, 1 - x, x)
    tail = weight * _beta_fraction(near, far, at, ordinary) / near
    return cases(
        ((a < 0) | (b < 0) | (x < 0) | (x > 1) | (hlo.equal(a, 0) & hlo.equal(b, 0)), np.nan),
        (hlo.equal(a, 0), 1),
        (hlo.equal(b, 0), 0),
        (hlo.equal(x, 0) | hlo.equal(x, 1), x),
        (mirrored, 1 - tail),
        otherwise=tail,
    )


@op("Betainc", inputs=["a: T", "b: T", "x: T"], outputs=["z: T"], T=WIDE_FLOATS)
def betainc(a: Value, b: Value, x: Value) -> Value:
    shapes = [list(operand.shape) for operand in (a, b, x)]
    tensors = [shape for shape in shapes if shape]
    require(all(shape == tensors[0] for shape in tensors), f"inputs must be scalars or of one shape, but are {shapes}")
    return in_float64(_incomplete_beta, a, b, x)
