"""Sizes that are not fixed yet, so that one trace can stand for many shapes.

A `Size` is a polynomial in some symbols and in rounded-down quotients. Within `recording`, code may use it as the int
that it is in the call at hand, and whatever the code learns of it, by comparing or converting it, is noted as a
condition. The code would have done the same for any other sizes that meet those conditions.

Outside `recording`, sizes are equal only if they are the same polynomial, and have no order.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

# A factor is (symbol,) or (_QUOTIENT, dividend's terms, divisor's terms). Plain tuples sort and hash by themselves.
Monomial: TypeAlias = tuple[tuple[Any, ...], ...]
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]  # with their coefficients, the leading one last
Relation: TypeAlias = Callable[[int, int], bool]
# An int or a Size. Code that does not care is annotated with int.
Extent: TypeAlias = Any

_QUOTIENT = -1


@dataclass
class Conditions:
    """What a trace has learnt of the symbols, which stood for `values`."""

    values: Sequence[int]
    outcomes: dict[tuple[Terms, Relation], bool] = field(default_factory=dict)  # of comparisons with zero

    def hold_for(self, values: Sequence[int]) -> bool:
        return all(test(_value(terms, values), 0) == result for (terms, test), result in self.outcomes.items())

    @property
    def equated(self) -> set[int]:
        """The symbols of sizes that were found to equal some other size."""
        equalities = (terms for (terms, test), result in self.outcomes.items() if result and test is operator.eq)
        return {symbol for terms in equalities for symbol in _symbols(terms)}


_conditions: ContextVar[Conditions | None] = ContextVar("conditions", default=None)


@contextmanager
def recording(conditions: Conditions) -> Iterator[None]:
    previous = _conditions.set(conditions)
    try:
        yield
    finally:
        _conditions.reset(previous)


def is_recording() -> bool:
    return _conditions.get() is not None


def _terms(x: Extent) -> Terms:
    return x.terms if isinstance(x, Size) else (((), int(x)),) if x else ()


def _collected(terms: Iterable[tuple[Monomial, int]]) -> Extent:
    totals: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        totals[monomial] = totals.get(monomial, 0) + coefficient
    kept = sorted((term for term in totals.items() if term[1]), key=lambda term: (len(term[0]), term[0]))
    return Size(tuple(kept)) if kept and kept[-1][0] else totals.get((), 0)


def _value(terms: Terms, values: Sequence[int]) -> int:
    total = 0
    for monomial, product in terms:
        for factor in monomial:
            if factor[0] != _QUOTIENT:
                product *= values[factor[0]]
            else:
                # A divisor is zero only where an earlier condition fails.
                product *= _value(factor[1], values) // (_value(factor[2], values) or 1)
        total += product
    return total


def _symbols(terms: Terms) -> set[int]:
    found: set[int] = set()
    for monomial, _ in terms:
        for factor in monomial:
            found |= _symbols(factor[1] + factor[2]) if factor[0] == _QUOTIENT else {factor[0]}
    return found


def _sum(a: Extent, b: Extent) -> Extent:
    return _collected(_terms(a) + _terms(b))


def _product(a: Extent, b: Extent) -> Extent:
    return _collected((tuple(sorted(m + n)), c * d) for m, c in _terms(a) for n, d in _terms(b))


def exact_quotient(a: Extent, b: Extent) -> Extent | None:
    """a / b, if that is a polynomial with whole coefficients. `b` is not zero."""
    monomial, coefficient = _terms(b)[-1]
    quotient = 0
    while _terms(a):
        leading, multiple = _terms(a)[-1]
        rest = list(leading)
        for factor in monomial:
            if factor not in rest:
                return None
            rest.remove(factor)
        if multiple % coefficient:
            return None
        step = _collected([(tuple(rest), multiple // coefficient)])
        quotient, a = quotient + step, a - step * b
    return quotient


def _floor_quotient(a: Extent, b: Extent) -> Extent:
    if not b:
        raise ZeroDivisionError
    if (exact := exact_quotient(a, b)) is not None:
        return exact
    whole = 0
    if not isinstance(b, Size):
        whole = _collected((monomial, c // b) for monomial, c in _terms(a) if not monomial or c % b == 0)
        a -= whole * b
    return whole + (Size(((((_QUOTIENT, _terms(a), _terms(b)),), 1),)) if isinstance(a * b, Size) else a // b)


def _test(relation: Relation, difference: Extent) -> bool:
    if not isinstance(difference, Size):
        return relation(difference, 0)
    conditions = _conditions.get()
    if conditions is None:
        if relation is not operator.eq:
            raise TypeError("sizes have no order here")
        return False
    outcome = conditions.outcomes[difference.terms, relation] = relation(value_of(difference, conditions.values), 0)
    return outcome


def _method(on_numbers: Callable[[Any, Any], Any], on_sizes: Callable[[Any, Any], Any] | None = None) -> Any:
    """A binary operator and its reflection. Whatever `on_sizes` does not cover fixes the size."""

    def apply(a: Any, b: Any) -> Any:
        if on_sizes and isinstance(a, Size | int | np.integer) and isinstance(b, Size | int | np.integer):
            return on_sizes(*(x if isinstance(x, Size) else int(x) for x in (a, b)))
        if all(isinstance(x, Size | int | float | np.number) for x in (a, b)):
            return on_numbers(*(int(x) if isinstance(x, Size) else x for x in (a, b)))
        return NotImplemented

    return apply, lambda a, b: apply(b, a)


class Size:
    __slots__ = ("terms",)

    def __init__(self, terms: Terms) -> None:
        self.terms = terms

    __add__, __radd__ = _method(operator.add, _sum)
    __sub__, __rsub__ = _method(operator.sub, lambda a, b: _sum(a, -b))
    __mul__, __rmul__ = _method(operator.mul, _product)
    __floordiv__, __rfloordiv__ = _method(operator.floordiv, _floor_quotient)
    __mod__, __rmod__ = _method(operator.mod, lambda a, b: a - a // b * b)
    __divmod__, __rdivmod__ = _method(divmod, lambda a, b: (a // b, a % b))
    __truediv__, __rtruediv__ = _method(operator.truediv)
    __pow__, __rpow__ = _method(operator.pow)
    __lt__, __gt__ = _method(operator.lt, lambda a, b: _test(operator.lt, a - b))
    __ge__, __le__ = _method(operator.ge, lambda a, b: not _test(operator.lt, a - b))
    __eq__ = _method(operator.eq, lambda a, b: _terms(a) == _terms(b) or _test(operator.eq, a - b))[0]

    def __neg__(self) -> Extent:
        return _product(self, -1)

    def __abs__(self) -> Extent:
        return self if self >= 0 else -self

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        """Fixes the size at its present value."""
        conditions = _conditions.get()
        if conditions is None:
            raise TypeError("this size has no value here")
        value = _value(self.terms, conditions.values)
        _test(operator.eq, self - value)
        return value

    def __hash__(self) -> int:
        # A set would take sizes with different hashes for different without asking.
        return hash(int(self) if is_recording() else self.terms)

    def __repr__(self) -> str:
        return _text(self.terms)


def _text(terms: Terms) -> str:
    def factor_text(factor: tuple[Any, ...]) -> str:
        return f"(({_text(factor[1])})//({_text(factor[2])}))" if factor[0] == _QUOTIENT else f"n{factor[0]}"

    return "+".join("*".join([*map(factor_text, m), *([str(c)] if c != 1 or not m else [])]) for m, c in terms[::-1])


def symbol(number: int) -> Size:
    return Size(((((number,),), 1),))


def value_of(size: Extent, values: Sequence[int]) -> int:
    return _value(size.terms, values) if isinstance(size, Size) else size


def symbols_in(*sizes: Extent) -> set[int]:
    return {found for size in sizes if isinstance(size, Size) for found in _symbols(size.terms)}


def is_fixed(*sizes: Extent) -> bool:
    return not any(isinstance(size, Size) for size in sizes)


def as_extent(x: Any) -> Extent:
    """`int(x)`, except that a Size stays open."""
    return x if isinstance(x, Size) else int(x)


def identical(a: Any, b: Any) -> bool:
    """Whether two sizes or shapes are sure to be equal. For shortcuts, since it makes no condition."""
    if not is_recording():
        return a == b
    previous = _conditions.set(None)
    try:
        return a == b
    finally:
        _conditions.reset(previous)


def ceil_divide(size: int, divisor: int) -> int:
    return -(-size // divisor)


def round_up(size: int, unit: int) -> int:
    return ceil_divide(size, unit) * unit


def power_of_two(least: int) -> int:
    """The smallest that is not below `least`."""
    return 1 << max(least - 1, 0).bit_length()


def even_piece(size: int, most: int) -> int:
    """The size of the fewest pieces of at most `most` that cover `size`, if they are as equal as can be."""
    return ceil_divide(size, ceil_divide(size, most))


def are_natural(sizes: Iterable[Extent]) -> bool:
    """Whether none is negative. Unlike `min`, it does not compare them with each other."""
    return all(size >= 0 for size in sizes)
