"""Symbolic indices.

An index is a sum of multiples of loop counters, the lane number and quotients of other indices. With their bounds
known, the divisions that reshapes bring mostly cancel, and an address shows whether its lanes are adjacent.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tensorkiln import dtypes
from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import I32, I64, DType


@dataclass(frozen=True, eq=False)
class Symbol:
    """A run-time integer from `low` to `high`, both included."""

    value: k.Number
    low: int
    high: int

    @property
    def lanes(self) -> int:
        return self.value.lanes


@dataclass(frozen=True)
class Lane:
    """The number of each lane of a vector."""

    lanes: int
    low = 0

    @property
    def high(self) -> int:
        return self.lanes - 1


@dataclass(frozen=True)
class Member:
    """Row `number` of a square tile, all of whose rows are emitted together."""

    number: int
    high: int
    low = 0
    lanes = 1


@dataclass(frozen=True)
class Quotient:
    numerator: Index  # never negative
    divisor: int

    @property
    def lanes(self) -> int:
        return self.numerator.lanes

    @property
    def low(self) -> int:
        return self.numerator.low // self.divisor

    @property
    def high(self) -> int:
        return self.numerator.high // self.divisor


Atom: TypeAlias = Symbol | Lane | Member | Quotient


class Index:
    """`offset` plus each atom times its factor. `bounds` may say more of its range than the terms do."""

    __slots__ = ("_hash", "high", "lanes", "low", "offset", "terms")

    def __init__(self, terms: dict[Atom, int], offset: int = 0, bounds: tuple[int, int] | None = None) -> None:
        self.terms, self.offset = terms, offset
        low = high = offset
        self.lanes = 1
        for atom, factor in terms.items():
            least, most = (atom.low, atom.high) if factor > 0 else (atom.high, atom.low)
            low, high, self.lanes = low + factor * least, high + factor * most, max(self.lanes, atom.lanes)
        self.low, self.high = (low, high) if bounds is None else (max(low, bounds[0]), min(high, bounds[1]))
        self._hash = hash((frozenset(terms.items()), offset))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.offset == other.offset and self.terms == other.terms

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.offset + other, (self.low + other, self.high + other)) if other else self
        terms = dict(self.terms)
        for atom, factor in other.terms.items():
            terms[atom] = terms.get(atom, 0) + factor
            if not terms[atom]:
                del terms[atom]
        return Index(terms, self.offset + other.offset, (self.low + other.low, self.high + other.high))

    __radd__ = __add__

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __mul__(self, scale: int) -> Index:
        if scale in (0, 1):
            return self if scale else ZERO
        low, high = sorted((self.low * scale, self.high * scale))
        return Index({atom: factor * scale for atom, factor in self.terms.items()}, self.offset * scale, (low, high))

    def __floordiv__(self, divisor: int) -> Index:
        if divisor == 1:
            return self
        bounds = (self.low // divisor, self.high // divisor)
        if bounds[0] == bounds[1]:
            return fixed(bounds[0])
        whole, rest = self._split(divisor)
        result = whole + rest._quotient(divisor)
        return Index(result.terms, result.offset, bounds)

    def __mod__(self, divisor: int) -> Index:
        return (self - self // divisor * divisor).within(0, divisor - 1)

    def within(self, low: int, high: int) -> Index:
        """The same index, known to lie in these bounds."""
        return Index(self.terms, self.offset, (max(low, self.low), min(high, self.high)))

    def _split(self, unit: int) -> tuple[Index, Index]:
        """`whole` and `rest` such that this is whole * unit + rest."""
        whole = Index({atom: factor // unit for atom, factor in self.terms.items() if factor % unit == 0})
        rest = Index({atom: factor for atom, factor in self.terms.items() if factor % unit}, self.offset)
        rest = rest if whole.terms else self
        carry = rest.low // unit
        return whole + carry, rest - carry * unit

    def _coarse(self, multiple_of: int) -> tuple[Index, int] | None:
        """This divided by the largest unit that divides `multiple_of` and leaves only a rest too small to matter."""
        for unit in sorted({math.gcd(factor, multiple_of) for factor in self.terms.values()} - {1}, reverse=True):
            whole, rest = self._split(unit)
            if rest.high < unit:
                return whole.within(self.low // unit, self.high // unit), unit
        return None

    def _quotient(self, divisor: int) -> Index:
        if self.high < divisor:
            return ZERO
        if coarse := self._coarse(divisor):
            return coarse[0] // (divisor // coarse[1])
        match list(self.terms.items()):
            case [(Quotient() as inner, 1)]:
                return (inner.numerator + self.offset * inner.divisor) // (inner.divisor * divisor)
        return Index({Quotient(self, divisor): 1})

    def without_lanes(self) -> tuple[Index, Index]:
        """The part that is the same in all lanes, and the rest."""
        uniform = {atom: factor for atom, factor in self.terms.items() if atom.lanes == 1}
        return Index(uniform, self.offset), Index({atom: n for atom, n in self.terms.items() if atom not in uniform})

    def nested(self) -> Iterator[Index]:
        """This index, and every numerator in it."""
        yield self
        for atom in self.terms:
            if isinstance(atom, Quotient):
                yield from atom.numerator.nested()

    def below(self, bound: int) -> k.Number | bool:
        """Whether this is less than `bound`: a Python bool if the bounds tell, and a scalar if all lanes agree."""
        if self.high < bound or self.low >= bound:
            return self.high < bound
        if self.lanes > 1 and (coarse := (self - bound)._coarse(0)):
            return coarse[0].below(0)
        return self.emit() < bound

    def emit(self, dtype: DType | None = None) -> k.Number:
        """The run-time value: an s64 scalar, or a vector of s32 if that is wide enough."""
        if dtype is None:
            narrow = self.lanes > 1 and all(x.low >= -(2**31) and x.high < 2**31 for x in self.nested())
            dtype = I32 if narrow else I64
        total: k.Operand = 0
        for atom, factor in sorted(self.terms.items(), key=lambda term: term[0].lanes):
            total = _emit_atom(atom, dtype) * factor + total
        return total + self.offset if self.terms else k.constant(self.offset, dtype)


def _emit_atom(atom: Atom, dtype: DType) -> k.Number:
    if isinstance(atom, Symbol):
        return k.convert(atom.value, dtype)
    if isinstance(atom, Member):
        return k.constant(atom.number, dtype)
    if isinstance(atom, Lane):
        return k.lane_ids(atom.lanes, dtype)
    numerator = atom.numerator.emit()
    # Unsigned and narrow, a division by a constant is one multiplication and a shift.
    unsigned = dtypes.U32 if atom.numerator.high < 2**32 else dtypes.U64
    return k.convert(k.convert(numerator, unsigned) // atom.divisor, dtype)


def fixed(value: int) -> Index:
    return Index({}, value)


ZERO = fixed(0)
Position: TypeAlias = tuple[Index, ...]


def symbol(value: k.Operand, count: int) -> Index:
    """An index for a run-time value, or a Python int, that is known to lie in range(count)."""
    if isinstance(value, int):
        return fixed(value)
    return Index({Symbol(value, 0, count - 1): 1}) if count > 1 else ZERO


def lanes(count: int) -> Index:
    return Index({Lane(count): 1}) if count > 1 else ZERO


def counting(stop: int, begin: k.Operand = 0, end: k.Operand = None) -> Iterator[Index]:
    """A loop over range(stop), or over the part of it from `begin` to `end`. One iteration needs no loop."""
    end = stop if end is None else end
    if isinstance(begin, int) and isinstance(end, int) and end == begin + 1:
        yield fixed(begin)
        return
    for counter in k.loop(begin, end):
        yield symbol(counter, stop)


def ravel(position: Sequence[Index], shape: Sequence[int]) -> Index:
    flat = ZERO
    for index, size in zip(position, shape, strict=True):
        flat = flat * size + index if size > 1 else flat
    return flat


def unravel(flat: Index, shape: Sequence[int]) -> Position:
    """The inverse of `ravel`. Each digit is a difference of quotients, so `ravel` cancels them exactly."""
    position, above, stride = [], None, math.prod(shape)
    for size in shape:
        stride //= size
        if size == 1:
            position.append(ZERO)
            continue
        quotient = flat // stride
        position.append(quotient if above is None else (quotient - above * size).within(0, size - 1))
        above = quotient
    return tuple(position)
