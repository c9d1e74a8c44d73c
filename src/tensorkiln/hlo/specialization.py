"""Puts values in the place of a computation's open sizes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar, cast

from tensorkiln.hlo.composites import zeros
from tensorkiln.hlo.ir import Computation, Instruction, Value, parameter
from tensorkiln.hlo.primitives import Convolution, Slice
from tensorkiln.hlo.sizes import Atom, Dim, Size, Terms, identical, is_late, substituted, symbols_in
from tensorkiln.hlo.types import ListType, RefType, TensorType, TupleType, Type

Item = TypeVar("Item")


def map_sizes(
    item: Item, change: Callable[[Size], Dim], nested: Callable[[Computation], Computation] | None = None
) -> Item:
    """Changes each open size in a type or an attribute."""

    def visit(x: object) -> object:
        match x:
            case Size():
                return change(x)
            case tuple():
                return tuple.__new__(type(x), map(visit, x))
            case TensorType():
                return TensorType(x.dtype, map_sizes(x.shape, change))
            case ListType(inner) | RefType(inner) | TupleType(inner):
                return type(x)(visit(inner))  # type: ignore[arg-type]
        return nested(x) if nested and isinstance(x, Computation) else x

    return cast(Item, visit(item))


def _sizes_in(item: object) -> Iterator[Size]:
    match item:
        case Size():
            yield item
        case tuple():
            for part in item:
                if type(part) is not int:
                    yield from _sizes_in(part)
        case TensorType(_, inner) | ListType(inner) | RefType(inner) | TupleType(inner):
            yield from _sizes_in(inner)


def open_sizes(it: Instruction) -> Iterator[Size]:
    """Yields those in the instruction's attributes, its type and its operands' types."""
    return _sizes_in((it.type, *[x.type for x in it.operands], *it.attributes.values()))


def is_open(it: Instruction) -> bool:
    return next(open_sizes(it), None) is not None


def all_open_sizes(it: Instruction) -> list[Size]:
    """Lists those of the nested computations too."""
    return [size for x in (it, *(y for nested in it.computations for y in nested.walk())) for size in open_sizes(x)]


def is_late_type(type: Type) -> bool:
    return is_late(*_sizes_in(type))


class Substitution:
    """Puts other sizes in the place of some symbols."""

    def __init__(self, replacement: Callable[[Atom], Dim | None]) -> None:
        self._replacement = replacement
        self._sizes: dict[Terms, Dim] = {}  # not by the size, which a trace would fix to hash it
        self._computations: dict[Computation, Computation] = {}

    def size(self, size: Size) -> Dim:
        if size.terms not in self._sizes:
            changes = {x: new for x in symbols_in(size) if (new := self._replacement(x)) is not None}
            self._sizes[size.terms] = substituted(size, changes)
        return self._sizes[size.terms]

    def computation(self, computation: Computation) -> Computation:
        if computation not in self._computations:
            new: dict[Value, Value] = {}
            for x in computation.instructions:
                new[x] = self._on(x, tuple(new[y] for y in x.operands))
            parameters, results = ([new[x] for x in part] for part in (computation.parameters, computation.results))
            self._computations[computation] = Computation(
                parameters, results, computation.token and new[computation.token]
            )
        return self._computations[computation]

    def instruction(self, it: Instruction) -> Instruction:
        """Makes a copy on parameters of its own."""
        return self._on(it, tuple(parameter(map_sizes(x.type, self.size)) for x in it.operands))

    def _on(self, it: Instruction, operands: tuple[Value, ...]) -> Instruction:
        changes = {name: map_sizes(old, self.size, self.computation) for name, old in it.attributes.items()}
        if isinstance(it, Slice):  # An open slice that turns out empty may lie outside its operand.
            starts, stops, shape = map_sizes((it.starts, it.stops, it.shape), self.size)
            kept = [(0, 0) if identical(size, 0) else bounds for *bounds, size in zip(starts, stops, shape)]
            changes |= {"starts": tuple(a for a, _ in kept), "stops": tuple(b for _, b in kept)}
        if isinstance(it, Convolution) and 0 in operands[1].shape[:-2]:  # Only an open window may be empty.
            return zeros(map_sizes(it.shape, self.size), it.dtype)
        return replace(it, operands=operands, **changes)  # type: ignore[arg-type]


def specialize(entry: Computation, values: Sequence[int]) -> Computation:
    """Gives the computation that `entry` is when the caller's symbols have these values."""
    return Substitution(lambda x: None if x.is_late else values[x.number]).computation(entry) if values else entry
