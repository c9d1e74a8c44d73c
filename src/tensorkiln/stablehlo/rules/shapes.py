"""Polymorphic shapes: sizes as values, the arithmetic on them, and the assertions about them."""

from __future__ import annotations

import re

from tensorkiln import dtypes, hlo
from tensorkiln.hlo import Dim, Value
from tensorkiln.hlo.ir import Apply, Compare, Elementwise, need, need_axes
from tensorkiln.hlo.sizes import identical
from tensorkiln.stablehlo.lowering import Site
from tensorkiln.stablehlo.registry import custom_call, rule
from tensorkiln.stablehlo.rules.elementwise import sign

_FIELD = re.compile(r"\{([0-9]{1,9})(?:[,:][^{}]*)?\}")


@rule("get_dimension_size")
def get_dimension_size(x: Value, *, dimension: int) -> Value:
    need_axes([dimension], x.rank)
    return hlo.constant(x.shape[dimension], dtypes.I32)


@rule("set_dimension_size")
def set_dimension_size(x: Value, size: Value, *, dimension: int, site: Site) -> Value:
    need_axes([dimension], x.rank)
    return hlo.slice_axis(x, dimension, 0, site.size(size))


@custom_call("shape_assertion")
def shape_assertion(holds: Value, *shown: Value, error_message: str, site: Site) -> list[Value]:
    pieces = _FIELD.split(error_message)
    need(all(int(field) < len(shown) for field in pieces[1::2]), "the message shows a value that it is not given")
    if site.lowerer.checks_shapes:
        hlo.check(holds, *(shown[int(piece)] if at % 2 else piece for at, piece in enumerate(pieces)))
    return []


def _same(expected: Value, found: Value, site: Site) -> bool:
    """Tells whether two integer scalars hold one size, or are computed alike from such."""
    if (size := site.known_size(expected)) is not None:
        return identical(size, site.known_size(found))
    is_alike = isinstance(expected, Elementwise) and type(found) is type(expected)
    is_alike = is_alike and found.attributes == expected.attributes and found.type == expected.type
    return is_alike and all(_same(*pair, site) for pair in zip(expected.operands, found.operands))


def _floored(result: Value, site: Site) -> Dim | None:
    """Finds the size that is `x // y` or `x % y` as NumPy rounds them, in the way that JAX spells those out."""
    match result.operands[0]:
        case Apply(operands=[_, Compare(operands=[Apply(function=hlo.remainder, operands=[x, y]) as rest, _])]):
            a, b = site.known_size(x), site.known_size(y)
        case _:
            return None
    if a is None or b is None or b <= 0:
        return None
    quotient, is_inexact = x / y, hlo.not_equal(rest, 0)
    if _same(hlo.select(hlo.not_equal(sign(x), sign(y)) & is_inexact, quotient - 1, quotient), result, site):
        return a // b
    return (
        a % b if _same(hlo.select(hlo.not_equal(rest < 0, y < 0) & is_inexact, rest + y, rest), result, site) else None
    )


@rule("select")
def select(condition: Value, then: Value, otherwise: Value, *, site: Site) -> Value:
    result = hlo.select(condition, then, otherwise)
    # Taken step by step, a division of sizes would be no polynomial, and what follows could prove nothing of it.
    size = _floored(result, site) if result.dtype in dtypes.INDICES and not result.shape else None
    return result if size is None else hlo.constant(size, result.dtype)
