"""Puts values in the place of a computation's open sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import TypeVar, cast

from tensorkiln.hlo.composites import zeros
from tensorkiln.hlo.ir import Computation, Instruction, Value
from tensorkiln.hlo.primitives import Convolution, Slice
from tensorkiln.hlo.sizes import Dim, Size, value_of
from tensorkiln.hlo.types import ListType, RefType, TensorType, TupleType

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


def is_open(it: Instruction) -> bool:
    """Tells whether an open size occurs in the instruction itself, its type or its operands' types."""
    return _holds_size((it.type, *[x.type for x in it.operands], *it.attributes.values()))


def _holds_size(item: object) -> bool:
    match item:
        case tuple():
            return any(map(_holds_size, item))
        case TensorType():
            return Size in map(type, item.shape)
        case ListType(inner) | RefType(inner) | TupleType(inner):
            return _holds_size(inner)
    return isinstance(item, Size)


def specialize(entry: Computation, values: Sequence[int]) -> Computation:
    """Gives the computation of fixed shapes that `entry` is when its symbols have these values."""

    @cache
    def fixed(computation: Computation) -> Computation:
        new: dict[Value, Value] = {}
        for x in computation.instructions:
            changes = {
                name: map_sizes(old, lambda size: value_of(size, values), fixed) for name, old in x.attributes.items()
            }
            if isinstance(x, Slice):  # An open slice that turns out empty may lie outside its operand.
                stops = [
                    max(value_of(stop, values), 0) if value_of(size, values) else 0
                    for stop, size in zip(x.stops, x.shape)
                ]
                changes |= {
                    "starts": tuple(min(value_of(a, values), b) for a, b in zip(x.starts, stops)),
                    "stops": tuple(stops),
                }
            if isinstance(x, Convolution) and 0 in new[x.operands[1]].shape[:-2]:  # Only an open window may be empty.
                new[x] = zeros([value_of(size, values) for size in x.shape], x.dtype)
                continue
            new[x] = replace(x, operands=tuple(new[y] for y in x.operands), **changes)  # type: ignore[arg-type]
        parameters, results = ([new[x] for x in part] for part in (computation.parameters, computation.results))
        return Computation(parameters, results, computation.token and new[computation.token])

    return fixed(entry) if values else entry
