"""Open sizes in generated code. Each is computed once in a function, before all its loops."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import reduce
from operator import add, mul

from tensorkiln.codegen.loops.control import inside
from tensorkiln.codegen.loops.ir import Block, current_block
from tensorkiln.codegen.loops.values import Number, Pointer, as_number, convert, maximum, minimum, select, size_emitter
from tensorkiln.dtypes import F64, U64
from tensorkiln.hlo.sizes import Atom, Dim, Kind, Size


class _Prologue:
    def __init__(self, load_table: Callable[[], Pointer], late_table: Pointer | None) -> None:
        self.block = Block()
        self._late_table = late_table
        self._load_table = load_table
        self._table: Pointer | None = None
        self._known: dict[object, Number] = {}

    def table(self) -> Pointer:
        with inside(self.block):
            self._table = self._table or self._load_table()
        return self._table

    def once(self, key: object, emit: Callable[[], Number]) -> Number:
        if key not in self._known:
            with inside(self.block):
                self._known[key] = emit()
        return self._known[key]

    def size(self, size: Size) -> Number:
        def term(monomial: tuple[Atom, ...], coefficient: int) -> Number:
            if not monomial:
                return as_number(coefficient)
            return self.once(monomial, lambda: reduce(mul, map(self.atom, monomial))) * coefficient

        return self.once(size.terms, lambda: reduce(add, (term(*x) for x in size.terms)))

    def atom(self, atom: Atom) -> Number:
        def emit() -> Number:
            operands = [as_number(x) for x in atom.operands]
            match atom.kind:
                case Kind.QUOTIENT:
                    dividend, divisor = convert(maximum(operands[0], 0), U64), convert(maximum(operands[1], 1), U64)
                    return convert(dividend // divisor, operands[0].dtype)
                case Kind.MINIMUM:
                    return minimum(*operands)
                case Kind.EXCESS:
                    return maximum(operands[0], 0)
            table = self._late_table if atom.is_late else self.table()
            assert table
            return table[atom.number]

        return self.once(atom, emit)


_prologue: ContextVar[_Prologue] = ContextVar("prologue")


@contextmanager
def open_sizes(load_table: Callable[[], Pointer], late_table: Pointer | None = None) -> Iterator[None]:
    """Lets the code inside use a Size as an operand. `load_table` gives the address of the symbols' values.

    No symbol may change its value inside.
    """
    prologue, block = _Prologue(load_table, late_table), current_block.get()
    position, outer, outer_emitter = len(block), _prologue.set(prologue), size_emitter.set(prologue.size)
    try:
        yield
    finally:
        size_emitter.reset(outer_emitter)
        _prologue.reset(outer)
    block[position:position] = prologue.block


def size_table() -> Pointer:
    """Gives the address of the symbols' values, to hand on to another function."""
    return _prologue.get().table()


def saturated(size: Dim, most: int) -> Number:
    """Computes a size that has no negative term, or gives `most` where that is less. It cannot wrap."""
    if not isinstance(size, Size):
        return as_number(min(size, most))
    estimates = (
        reduce(mul, (convert(_prologue.get().atom(atom), F64) for atom in monomial), as_number(float(factor), F64))
        for monomial, factor in size.terms
    )
    return select(reduce(add, estimates) < float(most), size, most)


def divide_by_size(dividend: Number, divisor: Size) -> Number:
    """Multiplies by the reciprocal, which is exact for every dividend from 0 to 2**50, and never traps."""
    reciprocal = _prologue.get().once((divisor.terms, F64), lambda: 1 / convert(maximum(divisor, 1), F64))
    return convert((convert(dividend, F64) + 0.5) * reciprocal, dividend.dtype)
