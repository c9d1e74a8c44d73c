"""Symbolic indices.

An index is a sum of multiples of loop counters, the lane number and quotients of other indices. With their bounds
known, the divisions that reshapes bring mostly cancel, and an address shows whether its lanes are adjacent.
Factors and bounds may be open sizes. What cannot be proved of those is left to be computed at run time.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from tensorkiln import dtypes
from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import I32, I64, DType
from tensorkiln.hlo.sizes import (
    Dim,
    Size,
    at_most,
    common_factor,
    exact_quotient,
    hint,
    is_fixed,
    long_division,
    product,
)
from tensorkiln.support.locks import cached_property
from tensorkiln.support.records import dataclass

_UNBOUNDED = 1 << 52
_I32_LIMIT = (1 << 31) - 1


@dataclass(frozen=True, eq=False)
class Symbol:
    """A run-time integer from `low` to `high`, both included."""

    value: k.Number
    low: Dim
    high: Dim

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
    divisor: Dim

    @property
    def lanes(self) -> int:
        return self.numerator.lanes

    @cached_property
    def low(self) -> Dim:
        return self.numerator.divided_bounds(self.divisor)[0]

    @cached_property
    def high(self) -> Dim:
        return self.numerator.divided_bounds(self.divisor)[1]


Atom: TypeAlias = Symbol | Lane | Member | Quotient


def _higher(computed: Dim, given: Dim) -> Dim:
    """Chooses between two lower bounds."""
    return computed if at_most(given, computed) else given


def _lower(computed: Dim, given: Dim) -> Dim:
    """Chooses between two upper bounds."""
    return computed if at_most(computed, given) else given


class Index:
    """`offset` plus each atom times its factor. `bounds` may say more of its range than the terms do."""

    __slots__ = ("_hash", "high", "lanes", "low", "offset", "terms")

    def __init__(self, terms: dict[Atom, Dim], offset: Dim = 0, bounds: tuple[Dim, Dim] | None = None) -> None:
        self.terms, self.offset = terms, offset
        low = high = offset
        self.lanes = 1
        for atom, factor in terms.items():
            if at_most(0, factor):
                low, high = low + factor * atom.low, high + factor * atom.high
            elif at_most(factor, 0):
                low, high = low + factor * atom.high, high + factor * atom.low
            else:
                low, high = low - _UNBOUNDED, high + _UNBOUNDED
            self.lanes = max(self.lanes, atom.lanes)
        if bounds and terms:
            low, high = _higher(low, bounds[0]), _lower(high, bounds[1])
        self.low, self.high = low, high
        self._hash = hash((frozenset(terms.items()), offset))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.offset == other.offset and self.terms == other.terms

    def __add__(self, other: Index | Dim) -> Index:
        if not isinstance(other, Index):
            return Index(self.terms, self.offset + other, (self.low + other, self.high + other)) if other else self
        terms = dict(self.terms)
        for atom, factor in other.terms.items():
            terms[atom] = terms.get(atom, 0) + factor
            if not terms[atom]:
                del terms[atom]
        return Index(terms, self.offset + other.offset, (self.low + other.low, self.high + other.high))

    __radd__ = __add__

    def __sub__(self, other: Index | Dim) -> Index:
        return self + other * -1

    def __mul__(self, scale: Dim) -> Index:
        if scale in (0, 1):
            return self if scale else ZERO
        ends = self.low * scale, self.high * scale
        bounds = ends if at_most(0, scale) else ends[::-1] if at_most(scale, 0) else None
        return Index({atom: factor * scale for atom, factor in self.terms.items()}, self.offset * scale, bounds)

    def divided_bounds(self, divisor: Dim) -> tuple[Dim, Dim]:
        """Bounds the quotient. What an open size divides is never negative."""
        if isinstance(divisor, int):
            return self.low // divisor, self.high // divisor
        if at_most(self.high + 1, divisor):
            return 0, 0
        exact = exact_quotient(self.high + 1, divisor)
        return 0, self.high if exact is None else exact - 1

    def __floordiv__(self, divisor: Dim) -> Index:
        if divisor == 1:
            return self
        bounds = self.divided_bounds(divisor)
        if bounds[0] == bounds[1]:
            return fixed(bounds[0])
        whole, rest = self._split(divisor)
        result = whole + rest._quotient(divisor)
        return Index(result.terms, result.offset, bounds)

    def __mod__(self, divisor: Dim) -> Index:
        return (self - self // divisor * divisor).within(0, divisor - 1)

    def within(self, low: Dim, high: Dim) -> Index:
        """Gives the same index, known to lie in these bounds."""
        return Index(self.terms, self.offset, (_higher(self.low, low), _lower(self.high, high)))

    def _split(self, unit: Dim) -> tuple[Index, Index]:
        """Finds `whole` and `rest` such that this is whole * unit + rest, and `rest` is not negative."""
        multiples = {atom: n for atom, factor in self.terms.items() if (n := exact_quotient(factor, unit)) is not None}
        rest = Index({a: n for a, n in self.terms.items() if a not in multiples}, self.offset) if multiples else self
        carry = rest.low // unit if isinstance(unit, int) else long_division(rest.offset, unit)[0]
        rest -= carry * unit
        return (Index(multiples, carry), rest) if isinstance(unit, int) or at_most(0, rest.low) else (ZERO, self)

    def _coarse(self, multiple_of: Dim) -> tuple[Index, Dim] | None:
        """Divides by the largest unit that divides `multiple_of` and leaves only a rest too small to matter."""
        factors = self.terms.values()
        # A sum, such as a padded length, has no single term as its common factor.
        sums = (x for x in factors if not is_fixed(x) and at_most(0, x) and exact_quotient(multiple_of, x) is not None)
        units = dict.fromkeys([*sums, *(common_factor(factor, multiple_of) for factor in factors)])
        for unit in sorted((unit for unit in units if unit != 1), key=hint, reverse=True):
            whole, rest = self._split(unit)
            if at_most(0, rest.low) and at_most(rest.high + 1, unit):
                is_bounded = at_most(0, self.low) or is_fixed(unit)
                return whole.within(*self.divided_bounds(unit)) if is_bounded else whole, unit
        return None

    def _quotient(self, divisor: Dim) -> Index:
        if at_most(self.high + 1, divisor):
            return ZERO
        if coarse := self._coarse(divisor):
            return coarse[0] // (divisor // coarse[1])
        match list(self.terms.items()):
            case [(Quotient() as inner, 1)]:
                return (inner.numerator + self.offset * inner.divisor) // (inner.divisor * divisor)
        return Index({Quotient(self, divisor): 1})

    def without_lanes(self) -> tuple[Index, Index]:
        """Gives the part that is the same in all lanes, and the rest."""
        uniform = {atom: factor for atom, factor in self.terms.items() if atom.lanes == 1}
        return Index(uniform, self.offset), Index({atom: n for atom, n in self.terms.items() if atom not in uniform})

    def nested(self) -> Iterator[Index]:
        """Yields this index, and every numerator in it."""
        yield self
        for atom in self.terms:
            if isinstance(atom, Quotient):
                yield from atom.numerator.nested()

    @property
    def fits_i32(self) -> bool:
        return all(at_most(-_I32_LIMIT, x.low) and at_most(x.high, _I32_LIMIT - 1) for x in self.nested())

    def below(self, bound: Dim) -> k.Number | bool:
        """Tests for less than `bound`: a Python bool if the bounds tell, and a scalar if all lanes agree."""
        if at_most(self.high + 1, bound) or at_most(bound, self.low):
            return not at_most(bound, self.low)
        if self.lanes == 1:
            return self.emit() < bound
        if coarse := (self - bound)._coarse(0):
            return coarse[0].below(0)
        uniform, varying = self.without_lanes()
        if varying.fits_i32 and not (self.fits_i32 and is_fixed(bound)):
            room = k.minimum(k.maximum(bound - uniform.emit(), -_I32_LIMIT), _I32_LIMIT)
            return varying.emit() < k.convert(room, I32)
        return self.emit(None if is_fixed(bound) else I64) < bound

    def emit(self, dtype: DType | None = None) -> k.Number:
        """Computes the value: an s64 scalar, or a vector of s32 if that is wide enough."""
        if dtype is None:
            dtype = I32 if self.lanes > 1 and self.fits_i32 else I64
        total: k.Number | None = None
        for atom, factor in sorted(self.terms.items(), key=lambda term: term[0].lanes):
            term = _emit_atom(atom, dtype) * factor
            total = term if total is None else term + total
        return k.as_number(self.offset, dtype) if total is None else total + self.offset


def _emit_atom(atom: Atom, dtype: DType) -> k.Number:
    if isinstance(atom, Symbol):
        return k.convert(atom.value, dtype)
    if isinstance(atom, Member):
        return k.constant(atom.number, dtype)
    if isinstance(atom, Lane):
        return k.lane_ids(atom.lanes, dtype)
    return _emit_quotient(atom, dtype)


@k.once_per_block
def _emit_quotient(atom: Quotient, dtype: DType) -> k.Number:
    numerator = atom.numerator.emit()
    if isinstance(atom.divisor, Size):
        return k.convert(k.divide_by_size(numerator, atom.divisor), dtype)
    # Unsigned and narrow, a division by a constant is one multiplication and a shift.
    unsigned = dtypes.U32 if at_most(atom.numerator.high, 2**32 - 1) else dtypes.U64
    return k.convert(k.convert(numerator, unsigned) // atom.divisor, dtype)


def fixed(value: Dim) -> Index:
    return Index({}, value)


ZERO = fixed(0)
Position: TypeAlias = tuple[Index, ...]
# The end of a loop: a size, or an s64 value.
Bound: TypeAlias = Dim | k.Number


def symbol(value: Bound, count: Dim) -> Index:
    """Makes an index of a value that is known to lie in range(count)."""
    if not isinstance(value, k.Number):
        return fixed(value)
    return ZERO if isinstance(count, int) and count <= 1 else Index({Symbol(value, 0, count - 1): 1})


def lanes(count: int) -> Index:
    return Index({Lane(count): 1}) if count > 1 else ZERO


def vector_start(start: k.Number, length: Dim, width: int) -> Index:
    """Makes the index of a vector's first lane. Any of its lanes that lie past `length` must be masked.

    Its bounds hold only once an index that ranges over all `width` lanes has been added, never a constant.
    """
    return Index({Symbol(start, 0, length - width): 1})


def first_lanes(count: k.Operand, width: int) -> k.Number:
    """Makes a mask of the lanes below `count`."""
    return k.lane_ids(width, I32) < k.convert(k.minimum(count, width), I32)


def counting(stop: Dim, begin: Bound = 0, end: Bound | None = None) -> Iterator[Index]:
    """Loops over range(stop), or over the part of it from `begin` to `end`. One iteration needs no loop."""
    end = stop if end is None else end
    if isinstance(begin, int) and isinstance(end, int) and end == begin + 1:
        yield fixed(begin)
        return
    for counter in k.loop(begin, end):
        yield symbol(counter, stop)


def ravel(position: Sequence[Index], shape: Sequence[Dim]) -> Index:
    flat = ZERO
    for index, size in zip(position, shape, strict=True):
        flat = flat * size + index if size != 1 else flat
    return flat


def unravel(flat: Index, shape: Sequence[Dim]) -> Position:
    """Inverts `ravel`. Each digit is a difference of quotients, so `ravel` cancels them exactly."""
    position, above = [], None
    for axis, size in enumerate(shape):
        if size == 1:
            position.append(ZERO)
            continue
        quotient = flat // product(shape[axis + 1 :])
        position.append(quotient if above is None else (quotient - above * size).within(0, size - 1))
        above = quotient
    return tuple(position)


def digits(flat: Index, shape: Sequence[Dim]) -> Position:
    """Unravels now. LLVM would leave the divisions in the innermost loop that needs them."""
    return tuple(symbol(digit.emit(), size) for digit, size in zip(unravel(flat, shape), shape))
