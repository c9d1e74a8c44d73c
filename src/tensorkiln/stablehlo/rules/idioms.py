"""`select`, and the functions that JAX spells out in simpler ops, each of which ends with one."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tensorkiln import dtypes, hlo
from tensorkiln.hlo import Value
from tensorkiln.hlo.ir import Apply, Compare, Elementwise
from tensorkiln.hlo.passes.patterns import known_scalar
from tensorkiln.hlo.sizes import identical
from tensorkiln.stablehlo.lowering import Site
from tensorkiln.stablehlo.registry import rule
from tensorkiln.stablehlo.rules.elementwise import sign

# The polynomials by which a writer of StableHLO approximates erfc in f32: below 1, below 2, and beyond.
_NEAR = 7.8538615e-05, -0.00080101937, 0.0051883277, -0.026853813, 0.112835854, -0.37612626, 1.1283791
_MIDDLE = 0.0232682, -0.13870394, 0.36874247, -0.5824733, 0.62100047, -0.49445152, 0.340488, -0.2741127, 0.56382596
_FAR = -10.477664, 12.9772, -7.4955187, 2.921019, -1.0152652, 0.42184633, -0.28207675, 0.5641895
_LEAST_EXPONENT = -88.72284


def _is_same(model: Value, candidate: Value, site: Site) -> bool:
    """Tells whether two values are computed alike, from the same values, sizes and constants."""

    @functools.cache
    def matches(expected: Value, found: Value) -> bool:
        if expected is found or expected.dtype != found.dtype:
            return expected is found
        if (size := site.known_size(expected)) is not None:
            return identical(size, site.known_size(found))
        if (literal := known_scalar(expected)) is not None:
            return bool(literal == known_scalar(found))
        is_alike = isinstance(expected, Elementwise) and type(found) is type(expected)
        return (
            is_alike
            and found.attributes == expected.attributes
            and all(map(matches, expected.operands, found.operands))
        )

    return matches(model, candidate)


def _floored_sizes(result: Value, site: Site) -> Value | None:
    """Finds NumPy's `x // y` or `x % y` of sizes. Nothing could be proved of it step by step."""
    match result.operands[0]:
        case Apply(operands=[_, Compare(operands=[Apply(function=hlo.remainder, operands=[x, y]) as rest, _])]):
            a, b = site.known_size(x), site.known_size(y)
        case _:
            return None
    if a is None or b is None or b <= 0:
        return None
    quotient, is_inexact = x / y, hlo.not_equal(rest, 0)
    for model, size in (
        (hlo.select(hlo.not_equal(sign(x), sign(y)) & is_inexact, quotient - 1, quotient), a // b),
        (hlo.select(hlo.not_equal(rest < 0, y < 0) & is_inexact, rest + y, rest), a % b),
    ):
        if _is_same(model, result, site):
            return hlo.constant(size, result.dtype)
    return None


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    return functools.reduce(lambda total, c: total * x + c, coefficients[1:], hlo.full_like(x, coefficients[0]))


def _erfc(result: Value, site: Site) -> Value | None:
    """Finds the erfc of an exact GELU. Spelt out, it is much slower, since no multiply and add may fuse."""
    match result.operands[0]:
        case Compare(operands=[Apply(function=hlo.absolute, operands=[x]) as size, _]) if x.dtype == dtypes.F32:
            square = x * x
        case _:
            return None
    series = hlo.select(size < 2, _polynomial(1 / square, _MIDDLE), _polynomial(1 / square, _FAR))
    tail = hlo.select(-square < _LEAST_EXPONENT, 0, hlo.exp(-square) * (1 / size) * series)
    model = hlo.select(size < 1, 1 - x * _polynomial(square, _NEAR), hlo.select(x < 0, 2 - tail, tail))
    return hlo.erfc(x) if _is_same(model, result, site) else None


@rule("select")
def select(condition: Value, then: Value, otherwise: Value, *, site: Site) -> Value:
    result = hlo.select(condition, then, otherwise)
    is_size = result.dtype in dtypes.INDICES and not result.shape
    return (_floored_sizes if is_size else _erfc)(result, site) or result
