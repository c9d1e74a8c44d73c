"""Sizes that are known only when a program runs, so that one program serves every shape.

A `Size` is a polynomial in atoms. An atom is a symbol, which the caller gives a value, or a quotient, a minimum or
the positive part of other sizes. No atom is ever negative, which is what lets much be proved from the signs of the
coefficients. A late symbol gets its value from the program itself, in a `SetSizes`: it is a size that comes from data.

While a graph is traced (`recording`), a size acts as the int that it is in the call at hand. Each comparison whose
outcome cannot be proved is noted as a condition, and the trace is right for all sizes that meet the conditions.

Afterwards there is no call at hand. `==` then means "sure to be equal", and an order that cannot be proved raises
TypeError: ask `at_most` what is sure, or `hint` what is likely.
"""

from __future__ import annotations

import ast
import heapq
import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import field
from enum import Enum
from functools import lru_cache
from typing import NamedTuple, Protocol, SupportsIndex, TypeAlias, TypeGuard, overload

import numpy as np

from tensorkiln.errors import UnimplementedError
from tensorkiln.limits import MAX_LATE_SIZE
from tensorkiln.support.records import dataclass

DEFAULT_HINT = 64
# A positive part is seldom zero in real calls, whatever the hints of its symbols would make it.
_LEAST_EXCESS_HINT = 16
_MAX_PROOF_STEPS, _MAX_PROOF_TERMS = 40, 12
_SAMPLE_COUNT = 6
_memoized = lru_cache(maxsize=1 << 14)


class Kind(Enum):
    SYMBOL = "n"
    QUOTIENT = "div"  # max(a, 0) // max(b, 1)
    MINIMUM = "min"
    EXCESS = "pos"  # max(a, 0)


class Atom(str):
    """A factor that is no polynomial. It is its own text, by which it sorts and hashes quickly."""

    kind: Kind
    operands: tuple[Dim, ...]
    number: int  # of a symbol; the late ones are counted apart
    is_late = False
    hint: int
    samples: tuple[int, ...]  # its values for a few choices of the symbols' values


Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]  # with their coefficients, the leading one last


class Size:
    __slots__ = ("terms",)

    def __init__(self, terms: Terms) -> None:
        self.terms = terms

    def __add__(self, other: Dim) -> Dim:
        if type(other) is int:
            return _shifted(self.terms, other)
        return _sum(self.terms, _terms(other)) if isinstance(other, _WHOLE) else self._fixed(operator.add, other)

    def __mul__(self, other: Dim) -> Dim:
        if type(other) is int:
            return _scaled(self.terms, other)
        return _product(self.terms, _terms(other)) if isinstance(other, _WHOLE) else self._fixed(operator.mul, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        if type(other) is int:
            return _shifted(self.terms, -other)
        return self + as_dim(other) * -1 if isinstance(other, _WHOLE) else self._fixed(operator.sub, other)

    def __rsub__(self, other: int) -> Dim:
        return -self + other if isinstance(other, _NUMBER) else NotImplemented

    def __floordiv__(self, other: Dim) -> Dim:
        if type(other) is int and not is_recording():
            return _divided(self.terms, other)
        return _floor_divide(self, as_dim(other)) if isinstance(other, _WHOLE) else NotImplemented

    def __rfloordiv__(self, other: int) -> Dim:
        return _floor_divide(as_dim(other), self) if isinstance(other, _WHOLE) else NotImplemented

    def __truediv__(self, other: float) -> float:
        return int(self) / other

    def __rtruediv__(self, other: float) -> float:
        return other / int(self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other if isinstance(other, _WHOLE) else NotImplemented

    def __rmod__(self, other: int) -> Dim:
        return other - other // self * self if isinstance(other, _WHOLE) else NotImplemented

    def __divmod__(self, other: Dim) -> tuple[Dim, Dim]:
        return self // other, self % other

    def __rdivmod__(self, other: int) -> tuple[Dim, Dim]:
        return other // self, other % self

    def __lt__(self, other: Dim) -> bool:
        return _is_negative(self - other) if isinstance(other, _NUMBER) else NotImplemented

    def __gt__(self, other: Dim) -> bool:
        return _is_negative(other - self) if isinstance(other, _NUMBER) else NotImplemented

    def __le__(self, other: Dim) -> bool:
        return not self > other if isinstance(other, _NUMBER) else NotImplemented

    def __ge__(self, other: Dim) -> bool:
        return not self < other if isinstance(other, _NUMBER) else NotImplemented

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _WHOLE):
            return NotImplemented
        return self.terms == _terms(other) or (is_recording() and _is_zero(self - as_dim(other)))

    def __abs__(self) -> Dim:
        return self if self >= 0 else -self

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        """Fixes the size at its present value, so that the trace holds for no other."""
        conditions = _conditions.get()
        if conditions is None:
            raise TypeError(f"the size {self} has no value here")
        if is_late(self):
            raise UnimplementedError("needs at compile time a size that depends on the data")
        value = value_of(self, conditions.values)
        _is_zero(self - value)
        conditions.pinned.update(atom.number for atom in atoms_in(self) if atom.kind is Kind.SYMBOL)
        return value

    def __hash__(self) -> int:
        # A set would take sizes with different hashes for different without asking.
        return hash(int(self) if is_recording() else self.terms)

    def __repr__(self) -> str:
        """The braces set it off in HLO's text, and in a message that is to show its value."""
        return f"{{{size_text(self)}}}"

    def __reduce__(self) -> tuple[object, ...]:
        return parse_size, (size_text(self),)

    def _fixed(self, apply: Callable[[int, int], Dim], other: int) -> Dim:
        return apply(int(self), other) if isinstance(other, _NUMBER) else NotImplemented


Dim: TypeAlias = int | Size
_WHOLE = (Size, int, np.integer)
_NUMBER = (Size, int, float, np.number)


def as_dim(x: SupportsIndex) -> Dim:
    """Converts as `int` does, except that a Size stays open."""
    return x if isinstance(x, Size) else int(x)


def is_fixed(*sizes: object) -> bool:
    return Size not in map(type, sizes)


def are_fixed(sizes: tuple[Dim, ...]) -> TypeGuard[tuple[int, ...]]:
    return Size not in map(type, sizes)


def fixed_shape(sizes: Iterable[Dim]) -> tuple[int, ...]:
    """Gives the ints of a shape that is known to be fixed, or that the trace is to fix."""
    return tuple(map(int, sizes))


def _terms(x: Size | int | np.integer) -> Terms:
    return x.terms if isinstance(x, Size) else (((), int(x)),) if x else ()


def _collected(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    totals: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        totals[monomial] = totals.get(monomial, 0) + coefficient
    kept = sorted((term for term in totals.items() if term[1]), key=lambda term: (len(term[0]), term[0]))
    return Size(tuple(kept)) if kept and kept[-1][0] else totals.get((), 0)


@_memoized
def _sum(a: Terms, b: Terms) -> Dim:
    return _collected(a + b)


@_memoized
def _product(a: Terms, b: Terms) -> Dim:
    return _collected((tuple(sorted(m + n)), c * d) for m, c in a for n, d in b)


# Kernels do these with an int so often that converting it to terms would be a tenth of their compilation.
@_memoized
def _shifted(a: Terms, b: int) -> Dim:
    return _sum(a, _terms(b))


@_memoized
def _scaled(a: Terms, b: int) -> Dim:
    return _product(a, _terms(b))


@_memoized
def _divided(a: Terms, b: int) -> Dim:
    return _floor_divide(Size(a), b)


def product(sizes: Iterable[Dim]) -> Dim:
    return math.prod(sizes)


def of_atom(atom: Atom) -> Dim:
    conditions = _conditions.get()
    return conditions.solved[atom] if conditions and atom in conditions.solved else Size((((atom,), 1),))


def symbol(number: int, hint: int = DEFAULT_HINT, *, is_late: bool = False) -> Dim:
    """Makes the size that a program reads from its table at `number`. Heuristics take it to be `hint`."""
    atom = Atom(f"{'m' if is_late else 'n'}{number}" + ("" if hint == DEFAULT_HINT else f"_{hint}"))
    atom.kind, atom.operands, atom.number, atom.hint, atom.is_late = Kind.SYMBOL, (), number, hint, is_late
    atom.samples = 0, 1, 1000 + number, *(6 + 995 * (number % 3 == turn) for turn in range(3))
    return of_atom(atom)


_APPLY: dict[Kind, Callable[..., int]] = {
    Kind.QUOTIENT: lambda a, b: max(a, 0) // max(b, 1),
    Kind.MINIMUM: min,
    Kind.EXCESS: lambda a: max(a, 0),
}


def _composite(kind: Kind, *operands: Dim) -> Dim:
    atom = Atom(f"{kind.value}({','.join(map(size_text, operands))})")
    atom.kind, atom.operands, atom.is_late = kind, operands, is_late(*operands)
    atom.samples = tuple(map(_APPLY[kind], *(_samples(_terms(x)) for x in operands)))
    atom.hint = max(_APPLY[kind](*map(hint, operands)), _LEAST_EXCESS_HINT if kind is Kind.EXCESS else 1)
    return of_atom(atom)


def _samples(terms: Terms) -> Iterator[int]:
    for at in range(_SAMPLE_COUNT):
        yield sum([coefficient * math.prod([x.samples[at] for x in monomial]) for monomial, coefficient in terms])


def hint(size: Dim) -> int:
    """Gives a likely value, for heuristics. It never depends on a call, so neither does the code."""
    if not isinstance(size, Size):
        return size
    return sum(coefficient * math.prod(atom.hint for atom in monomial) for monomial, coefficient in size.terms)


def value_of(size: Dim, values: Sequence[int], late_values: Sequence[int] = ()) -> int:
    """Evaluates a size, given the value of each symbol."""
    if not isinstance(size, Size):
        return size
    total = 0
    for monomial, term in size.terms:
        for atom in monomial:
            term *= (
                _APPLY[atom.kind](*[value_of(x, values, late_values) for x in atom.operands])
                if atom.operands
                else (late_values if atom.is_late else values)[atom.number]
            )
        total += term
    return total


def atoms_in(size: Dim) -> set[Atom]:
    """Finds the atoms at any depth."""
    outer = {atom for monomial, _ in _terms(size) for atom in monomial}
    return outer.union(*(atoms_in(x) for atom in outer for x in atom.operands))


def symbols_in(*sizes: Dim) -> set[Atom]:
    return {atom for size in sizes for atom in atoms_in(size) if not atom.operands}


def is_late(*sizes: Dim) -> bool:
    """Tells whether any holds a late symbol."""
    return any(atom.is_late for size in sizes for monomial, _ in _terms(size) for atom in monomial)


def sides(difference: Dim) -> tuple[Dim, Dim]:
    """Finds a and b with no negative terms, such that a - b is the size."""
    positive = _collected(term for term in _terms(difference) if term[1] > 0)
    return positive, positive - difference


def constant_term(size: Dim) -> int:
    return dict(_terms(size)).get((), 0)


def _has_no_negative_term(size: Dim) -> bool:
    return all(coefficient > 0 for _, coefficient in _terms(size))


def _bounds(atom: Atom, is_upper: bool) -> list[tuple[Dim, int]]:
    """Lists fractions that bound an atom from one side."""
    match atom.kind, atom.operands:
        case Kind.QUOTIENT, (a, int(b)):
            return [(a if is_upper else a - (b - 1), b)]
        case Kind.QUOTIENT, (a, _) if is_upper and _has_no_negative_term(a):
            return [(a, 1)]
        case Kind.MINIMUM, (a, b) if is_upper:
            return [(a, 1), (b, 1)]
        case Kind.SYMBOL, () if is_upper and atom.is_late:
            return [(MAX_LATE_SIZE, 1)]
        case Kind.EXCESS, (a,):
            return [(_collected(term for term in _terms(a) if term[1] > 0) if is_upper else a, 1)]
    return []


def _relaxations(terms: Terms) -> Iterator[Terms]:
    """Puts a bound in the place of one atom, in every way. If any result is never negative, neither are the terms."""
    for at, (monomial, coefficient) in enumerate(terms):
        for place, atom in enumerate(monomial):
            for numerator, denominator in _bounds(atom, is_upper=coefficient < 0):
                others = _collected(terms[:at] + terms[at + 1 :]) * denominator
                relaxed = others + _collected([(monomial[:place] + monomial[place + 1 :], coefficient)]) * numerator
                # What is whole and above -1 is at least 0.
                yield _terms(relaxed + (denominator - 1))


@_memoized
def _is_natural(terms: Terms) -> bool:
    """Tries to prove a polynomial non-negative, by relaxing it until it has no negative term."""
    pending: list[tuple[int, int, Terms]] = []
    seen: set[Terms] = set()
    candidates: Iterable[Terms] = [terms]
    while True:
        for candidate in (x for x in candidates if x not in seen):
            seen.add(candidate)
            if not (negative := sum(coefficient < 0 for _, coefficient in candidate)):
                return True
            if len(seen) > _MAX_PROOF_STEPS:
                return False
            # Most claims are false, and a counterexample is much quicker than a search that fails.
            if len(candidate) <= _MAX_PROOF_TERMS and all(value >= 0 for value in _samples(candidate)):
                heapq.heappush(pending, (negative, len(seen), candidate))
        if not pending:
            return False
        candidates = _relaxations(heapq.heappop(pending)[-1])


def at_most(a: Dim, b: Dim) -> bool:
    """Tells whether `a` is sure not to exceed `b`. It makes no condition."""
    difference = b - a
    return _is_natural(difference.terms) if isinstance(difference, Size) else difference >= 0


def identical(a: object, b: object) -> bool:
    """Tells whether two sizes, shapes or types are sure to be equal. It makes no condition."""
    if not is_recording():
        return a == b
    with recording(None):
        return a == b


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


@_memoized
def _long_division(a: Terms, b: Terms) -> tuple[Dim, Dim]:
    (monomial, coefficient), divisor = b[-1], _collected(b)
    quotient: Dim = 0
    kept: list[tuple[Monomial, int]] = []
    while a:
        leading, multiple = a[-1]
        factors = _without(leading, monomial)
        if factors is None or multiple % coefficient:
            kept.append(a[-1])
            a = a[:-1]
        else:
            step = _collected([(factors, multiple // coefficient)])
            quotient, a = quotient + step, _terms(_collected(a) - step * divisor)
    return quotient, _collected(kept)


def long_division(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """Finds q and r with a = q * b + r, where q takes the terms that `b` divides. `b` is not the int 0."""
    return _long_division(_terms(a), _terms(b))


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """Finds a / b, if that is a polynomial with whole coefficients. `b` is not the int 0."""
    if isinstance(a, int) and isinstance(b, int):
        return None if a % b else a // b
    quotient, rest = long_division(a, b)
    return None if _terms(rest) else quotient


@overload
def common_factor(a: int, b: int) -> int: ...
@overload
def common_factor(a: Dim, b: Dim) -> Dim: ...
def common_factor(a: Dim, b: Dim) -> Dim:
    """Finds the largest single term that divides both."""
    if isinstance(a, int) and isinstance(b, int):
        return math.gcd(a, b)
    terms = _terms(a) + _terms(b)
    shared: Monomial = ()
    for atom in terms[0][0]:
        if all(_without(monomial, (*shared, atom)) is not None for monomial, _ in terms):
            shared += (atom,)
    return _collected([(shared, math.gcd(*(coefficient for _, coefficient in terms)))])


def fixed_factor(size: Dim) -> int:
    """Finds the largest int that is sure to divide a size."""
    return math.gcd(*(coefficient for _, coefficient in _terms(size)))


def _floor_divide(a: Dim, b: Dim) -> Dim:
    if isinstance(b, int):
        return _floor_divide(-a, -b) if b < 0 else _divide_by_int(a, b)
    if (exact := exact_quotient(a, b)) is not None:
        return exact
    # Once the trace is over, callers divide only what is not negative.
    if is_recording() and b < 0:
        return _floor_divide(-a, -b)
    return -ceil_divide(-a, b) if is_recording() and a < 0 else _composite(Kind.QUOTIENT, a, b)


def _divide_by_int(a: Dim, b: int) -> Dim:
    if not isinstance(a, Size) or not b:
        return hint(a) // b
    if a.terms[-1][1] < 0:
        return -_divide_by_int(b - 1 - a, b)
    whole = _collected((monomial, c // b) for monomial, c in a.terms if not monomial or c < 0 or c % b == 0)
    rest = a - whole * b
    if not isinstance(rest, Size):
        return whole
    unit = math.gcd(b, *(c for monomial, c in rest.terms if monomial))
    rest, b = _collected((monomial, c // unit) for monomial, c in rest.terms), b // unit
    match [term for term in _terms(rest) if term[0]]:
        case [((inner,), 1)] if inner.kind is Kind.QUOTIENT and isinstance(divisor := inner.operands[1], int):
            offset = _collected(term for term in _terms(rest) if not term[0])
            return whole + _divide_by_int(inner.operands[0] + offset * divisor, divisor * b)
    return whole + _composite(Kind.QUOTIENT, rest, b)


def natural(size: Dim) -> Dim:
    """Gives max(size, 0), with no negative coefficient. Every dimension of a tensor has that form."""
    if not isinstance(size, Size):
        return max(size, 0)
    if _has_no_negative_term(size):
        return size
    if at_most(size, 0):
        return 0
    if not identical(unit := common_factor(size, size), 1):
        return unit * natural(long_division(size, unit)[0])
    for monomial, coefficient in size.terms:
        rest = size - _collected([(monomial, coefficient)])
        match [(atom.kind, atom.operands) for atom in monomial], coefficient:
            case [(Kind.EXCESS, (inner,))], 1 if at_most(rest, 0):
                return natural(inner + rest)
            case [(Kind.MINIMUM, (a, b))], -1 if at_most(rest, a) or at_most(rest, b):
                return natural(rest - (b if at_most(rest, a) else a))
    return _composite(Kind.EXCESS, size)


@overload
def maximum(a: int, b: int) -> int: ...
@overload
def maximum(a: Dim, b: Dim) -> Dim: ...
def maximum(a: Dim, b: Dim) -> Dim:
    """As `max`, without making a condition."""
    if at_most(a, b) or at_most(b, a):
        return b if at_most(a, b) else a
    a, b = _simpler_first(a, b)
    return a + natural(b - a)


@overload
def minimum(a: int, b: int) -> int: ...
@overload
def minimum(a: Dim, b: Dim) -> Dim: ...
def minimum(a: Dim, b: Dim) -> Dim:
    """As `min`, without making a condition."""
    if at_most(a, b) or at_most(b, a):
        return a if at_most(a, b) else b
    a, b = _simpler_first(a, b)
    return _composite(Kind.MINIMUM, a, b) if at_most(0, a) and at_most(0, b) else a - natural(a - b)


def covering(sizes: Iterable[Dim]) -> Dim:
    """Finds a size that none of these exceeds. It is simpler than their maximum, and may be larger."""
    largest: dict[Monomial, int] = {}
    for monomial, coefficient in (term for size in sizes for term in _terms(size)):
        largest[monomial] = max(largest.get(monomial, 0), coefficient)
    return _collected(largest.items())


def _simpler_first(a: Dim, b: Dim) -> list[Dim]:
    return sorted([a, b], key=lambda x: (not _has_no_negative_term(x), isinstance(x, Size), size_text(x)))


@overload
def ceil_divide(size: int, divisor: int) -> int: ...
@overload
def ceil_divide(size: Dim, divisor: Dim) -> Dim: ...
def ceil_divide(size: Dim, divisor: Dim) -> Dim:
    if isinstance(divisor, int):
        return -(-size // divisor)
    exact = exact_quotient(size, divisor)
    return _composite(Kind.QUOTIENT, size + divisor - 1, divisor) if exact is None else exact


@overload
def round_up(size: int, unit: int) -> int: ...
@overload
def round_up(size: Dim, unit: Dim) -> Dim: ...
def round_up(size: Dim, unit: Dim) -> Dim:
    return ceil_divide(size, unit) * unit


@overload
def even_piece(size: int, most: int) -> int: ...
@overload
def even_piece(size: Dim, most: Dim) -> Dim: ...
def even_piece(size: Dim, most: Dim) -> Dim:
    """Finds the size of the fewest pieces of at most `most` that cover `size`, if they are as equal as can be."""
    pieces = ceil_divide(size, most)
    return ceil_divide(size, pieces) if is_fixed(pieces) else _composite(Kind.QUOTIENT, size + pieces - 1, pieces)


def power_of_two(least: int) -> int:
    """Finds the smallest that is not below `least`."""
    return 1 << max(least - 1, 0).bit_length()


_BUILD: dict[Kind, Callable[..., Dim]] = {
    Kind.QUOTIENT: lambda a, b: _composite(Kind.QUOTIENT, a, b) if isinstance(b, Size) else _clamped_quotient(a, b),
    Kind.MINIMUM: minimum,
    Kind.EXCESS: natural,
}


def _clamped_quotient(a: Dim, b: int) -> Dim:
    return natural(a) // max(b, 1)


def substituted(size: Dim, atoms: Mapping[Atom, Dim]) -> Dim:
    def replaced(atom: Atom) -> Dim:
        if atom in atoms or not atom.operands:
            return atoms.get(atom, Size((((atom,), 1),)))
        return _BUILD[atom.kind](*(substituted(x, atoms) for x in atom.operands))

    return sum(coefficient * product(map(replaced, monomial)) for monomial, coefficient in _terms(size))


def size_text(size: Dim) -> str:
    def term(monomial: Monomial, coefficient: int) -> str:
        factors = [str(abs(coefficient))] if abs(coefficient) != 1 or not monomial else []
        return ("-" if coefficient < 0 else "+") + "*".join([*factors, *monomial])

    return "".join(term(*x) for x in reversed(_terms(size))).removeprefix("+") or "0"


def split_sizes(text: str) -> list[str | Dim]:
    """Cuts a message into its text and the sizes of the present trace that stand in it."""
    conditions = _conditions.get() or Conditions([])
    pieces: list[str | Dim] = []
    for piece in re.split(r"(\{[\w(),*+-]{1,2000}\})", text):
        try:
            size = parse_size(piece[1:-1]) if piece.startswith("{") else 0
        except ValueError:
            size = 0
        # A name from the model may look like a size too.
        is_size = repr(size) == piece and all(map(conditions.is_defined, symbols_in(size)))
        pieces.append(size if is_size else piece)
    return pieces


def parse_size(text: str) -> Dim:
    """Reads what `size_text` writes. Raises ValueError for anything else."""

    def read(node: ast.expr) -> Dim:
        match node:
            case ast.Constant(int(value)):
                return value
            case ast.Name(name) if name[0] in "nm":
                return symbol(*map(int, name[1:].split("_")), is_late=name[0] == "m")
            case ast.UnaryOp(ast.USub(), x):
                return -read(x)
            case ast.BinOp(a, ast.Add() | ast.Sub() | ast.Mult() as op, b):
                return (
                    read(a) * read(b)
                    if isinstance(op, ast.Mult)
                    else read(a) + read(b) * (1 if isinstance(op, ast.Add) else -1)
                )
            case ast.Call(ast.Name(name), operands):
                return _BUILD[Kind(name)](*map(read, operands))
        raise ValueError(f"{text!r} is no size")

    try:
        return read(ast.parse(text, mode="eval").body)
    except (SyntaxError, TypeError):
        raise ValueError(f"{text!r} is no size") from None


class Condition(NamedTuple):
    """Says whether a size is zero, or whether it is negative."""

    size: Dim
    is_equality: bool
    outcome: bool

    @property
    def relation(self) -> str:
        """Gives the comparison with zero that holds."""
        return ((">=", "<"), ("!=", "=="))[self.is_equality][self.outcome]

    def __str__(self) -> str:
        return f"{size_text(self.size)} {self.relation} 0"


class LateDecider(Protocol):
    """Answers the comparisons that the call at hand cannot, and sees to it that the program checks them."""

    def is_defined(self, symbol: Atom) -> bool: ...

    def decide(self, size: Size, is_equality: bool) -> bool | None:
        """Gives None to leave the answer to the call at hand."""


@dataclass
class Conditions:
    """What traces have learnt of the symbols, which stood for `values`."""

    values: list[int]
    found: dict[tuple[Terms, bool], Condition] = field(default_factory=dict)
    solved: dict[Atom, Dim] = field(default_factory=dict)  # what the next trace has in the place of an atom
    pinned: set[int] = field(default_factory=set)  # the numbers of the symbols in sizes that were taken as ints
    late: LateDecider | None = None

    def is_defined(self, symbol: Atom) -> bool:
        return bool(self.late and self.late.is_defined(symbol)) if symbol.is_late else symbol.number < len(self.values)

    def note(self, size: Size, is_equality: bool) -> bool:
        if self.late and (decided := self.late.decide(size, is_equality)) is not None:
            return decided
        value = value_of(size, self.values)
        outcome = value == 0 if is_equality else value < 0
        self.found[size.terms, is_equality] = Condition(size, is_equality, outcome)
        return outcome

    def equate(self, sizes: Sequence[Size]) -> None:
        """Makes these symbols one if all are equal now, and otherwise notes in one condition that they are not."""
        first, *others = sizes
        differences = [x for other in others if isinstance(x := other - first, Size)]
        if any(value_of(x, self.values) for x in differences):
            squares = _collected(term for x in differences for term in _terms(x * x))
            assert isinstance(squares, Size)
            self.note(squares, True)
            return
        for difference in differences:
            self.note(difference, True)
            self.solved |= solution(difference)

    def forget(self) -> None:
        """Drops the conditions of a trace that is thrown away, unless the next will rely on their solutions."""
        if not self.solved:
            self.found = {}

    def solve(self) -> bool:
        """Solves each equality for one atom, where it can. Tells whether another trace would have fewer symbols.

        If so, only the solved conditions are kept, since that trace finds the others again in simpler terms.
        """
        count, kept = len(self.solved), {}
        for key, (size, is_equality, outcome) in self.found.items():
            rest = substituted(size, self.solved) if is_equality and outcome else None
            if rest is not None and (found := solution(rest)):
                self.solved = {atom: substituted(x, found) for atom, x in self.solved.items()} | found
            if rest is not None and (found or isinstance(rest, int)):
                kept[key] = self.found[key]
        if len(self.solved) > count:
            self.found = kept
        return len(self.solved) > count


def solution(zero: Dim) -> dict[Atom, Dim]:
    """Solves `zero` = 0 for one atom, if it can. That is a late one if there is any."""
    candidates: list[tuple[Atom, Dim]] = []
    for monomial, coefficient in _terms(zero):
        if (
            len(monomial) == 1
            and monomial[0].kind in (Kind.SYMBOL, Kind.MINIMUM)
            and monomial[0].is_late == is_late(zero)
        ):
            value = exact_quotient(_collected([(monomial, coefficient)]) - zero, coefficient)
            if value is not None and _has_no_negative_term(value) and monomial[0] not in atoms_in(value):
                candidates.append((monomial[0], value))
    # The earliest symbols stay.
    return dict(sorted(candidates, key=lambda x: -math.inf if x[0].operands else -x[0].number)[:1])


_conditions: ContextVar[Conditions | None] = ContextVar("conditions", default=None)


@contextmanager
def recording(conditions: Conditions | None) -> Iterator[None]:
    previous = _conditions.set(conditions)
    try:
        yield
    finally:
        _conditions.reset(previous)


def is_recording() -> bool:
    return _conditions.get() is not None


def _is_zero(size: Dim) -> bool:
    if not isinstance(size, Size):
        return size == 0
    conditions = _conditions.get()
    return conditions is not None and not (at_most(1, size) or at_most(size, -1)) and conditions.note(size, True)


def _is_negative(size: Dim) -> bool:
    if not isinstance(size, Size):
        return size < 0
    if at_most(0, size) or at_most(size, -1):
        return not at_most(0, size)
    conditions = _conditions.get()
    if conditions is None:
        raise TypeError(f"the sign of {size} is not known here")
    return conditions.note(size, False)


def agree(a: Dim, b: Dim) -> bool:
    """Tells whether sizes that must be equal are. After the trace, its conditions vouch for those that are open."""
    return a == b or not (is_recording() or is_fixed(a, b))


def in_order(a: Dim, b: Dim) -> bool:
    """As `agree`, for sizes of which the first must not exceed the second."""
    return a <= b if is_recording() or is_fixed(a, b) else True


def are_natural(sizes: Iterable[Dim]) -> bool:
    """Tells whether none is negative. Unlike `min`, it does not compare them with each other."""
    return all(size >= 0 for size in sizes)
