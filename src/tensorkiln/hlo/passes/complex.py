"""Expands complex numbers, so that no backend knows of them.

A complex tensor becomes a real one with a last axis of 2, which leaves its bytes as they are. Arithmetic, reducers and
comparators work on the two parts apart, and these are stacked only where a whole tensor is needed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import TypeAlias

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import COMPLEX
from tensorkiln.errors import UnimplementedError
from tensorkiln.hlo import complex_math
from tensorkiln.hlo.complex_math import Parts
from tensorkiln.hlo.ir import (
    Apply,
    Broadcast,
    Compare,
    Computation,
    Constant,
    Direction,
    Elementwise,
    Function,
    Get,
    Instruction,
    Parameter,
    Reshape,
    Value,
    View,
    applies,
    origin,
)
from tensorkiln.hlo.primitives import (
    Dot,
    DynamicSlice,
    DynamicUpdateSlice,
    Pad,
    Reduce,
    ReduceWindow,
    Reduction,
    Reverse,
    Scan,
    Scatter,
    Select,
    Slice,
    Sort,
    Transpose,
)
from tensorkiln.hlo.rules import Rules
from tensorkiln.hlo.sizes import product
from tensorkiln.hlo.structure import Check, ListNew, Unbox
from tensorkiln.hlo.types import ListType, RefType, TensorType, Type

# What stands for an old value: a whole tensor, its two parts, or those of each of several results.
_New: TypeAlias = Value | Parts | list[Value | Parts]
_FUNCTIONS: dict[Function, Callable[..., Parts | Value]] = {
    hlo.real: lambda z: z.real,
    hlo.imag: lambda z: z.imag,
    hlo.make_complex: Parts,
    hlo.absolute: complex_math.absolute,
    hlo.negate: complex_math.negate,
    hlo.add: complex_math.add,
    hlo.subtract: complex_math.subtract,
    hlo.multiply: complex_math.multiply,
    hlo.divide: complex_math.divide,
    hlo.power: complex_math.power,
    hlo.sqrt: complex_math.sqrt,
    hlo.rsqrt: complex_math.rsqrt,
    hlo.exp: complex_math.exp,
    hlo.expm1: complex_math.expm1,
    hlo.log: complex_math.log,
    hlo.log1p: complex_math.log1p,
    hlo.logistic: complex_math.logistic,
    hlo.tanh: complex_math.tanh,
    hlo.sin: complex_math.sin,
    hlo.cos: complex_math.cos,
    hlo.tan: complex_math.tan,
}
_MAX_DOUBLINGS = 32


def real_tensor(type: TensorType) -> TensorType:
    return TensorType(dtypes.real_part(type.dtype), (*type.shape, 2)) if type.dtype in COMPLEX else type


def real_type(type: Type) -> Type:
    """Gives the type that stands for `type` once complex numbers are expanded."""
    match type:
        case TensorType():
            return real_tensor(type)
        case ListType(element):
            return replace(type, element=real_tensor(element))
        case RefType(content):
            return RefType(
                ListType(real_tensor(content.element)) if isinstance(content, ListType) else real_tensor(content)
            )
    return type


def _is_complex(value: Value) -> bool:
    return type(value.type) is TensorType and value.type.dtype in COMPLEX


def _holds_complex(value: Value) -> bool:
    return _is_complex(value) if type(value.type) is TensorType else real_type(value.type) != value.type


def expand_complex(entry: Computation) -> Computation:
    """A computation without complex types that reads and writes the same bytes; `entry` itself if it has none."""

    @cache
    def expand(computation: Computation) -> Computation:
        if not any(map(_holds_complex, computation.walk())):
            return computation
        parameters = [
            replace(p, declared=real_type(p.type)) for p in computation.parameters if isinstance(p, Parameter)
        ]
        expansion = _Expansion(computation, parameters, expand)
        results = map(expansion.whole, computation.results)
        return Computation(parameters, results, computation.token and expansion.whole(computation.token))

    return expand(entry)


def _split(x: Value) -> Parts:
    return Parts(*hlo.unstack(x, x.rank - 1))


def _join(z: Parts) -> Value:
    return hlo.stack(z, z.real.rank)


def _flatten(values: Iterable[Parts | Value]) -> list[Value]:
    return [part for value in values for part in (value if isinstance(value, Parts) else [value])]


def _regroup(flat: Iterable[Value], like: Iterable[Value]) -> list[Parts | Value]:
    """Undoes `_flatten`, given the values as they were before they were expanded."""
    parts = iter(flat)
    return [Parts(next(parts), next(parts)) if _is_complex(old) else next(parts) for old in like]


def _map_parts(function: Callable[..., Value], *operands: Parts) -> Parts:
    return Parts(*map(function, *operands))


class _Expansion:
    """The new values of one computation's instructions, given those of its parameters."""

    def __init__(
        self, computation: Computation, arguments: Sequence[Parts | Value], expand: Callable[[Computation], Computation]
    ) -> None:
        self.expand = expand
        self.values: dict[Value, _New] = dict(zip(computation.parameters, arguments))
        self._joined: dict[Value, Value] = {}
        self._split: dict[Value, Parts] = {}
        for old in computation.instructions[len(arguments) :]:
            with origin(old.origin):
                self.values[old] = self.visit(old)

    def whole(self, old: Value) -> Value:
        if isinstance(new := self.values[old], Parts) and old not in self._joined:
            self._joined[old] = _join(new)
        return new if isinstance(new, Value) else self._joined[old]

    def parts(self, old: Value) -> Parts:
        if isinstance(new := self.values[old], Value) and old not in self._split:
            self._split[old] = _split(new)
        return new if isinstance(new, Parts) else self._split[old]

    def apart(self, old: Value) -> Parts | Value:
        """Gives the parts of a complex tensor, and anything else as it is."""
        return self.parts(old) if _is_complex(old) else self.whole(old)

    def apply(self, function: Computation, arguments: Sequence[Parts | Value]) -> list[Parts | Value]:
        """Inlines a function of scalars, with complex ones taken apart."""
        inner = _Expansion(function, arguments, self.expand)
        return [inner.apart(result) for result in function.results]

    def on_parts(self, function: Computation) -> Callable[..., list[Value]]:
        return lambda *flat: _flatten(self.apply(function, _regroup(flat, function.parameters)))

    def visit(self, old: Instruction) -> _New:
        if isinstance(old, Get) and isinstance(results := self.values[old.operands[0]], list):
            return results[old.index]
        if _is_complex(old) or any(map(_is_complex, old.operands)):
            if isinstance(old, Elementwise):
                return _elementwise(self, old)
            if type(old) in _RULES:
                return _RULES[type(old)](self, old)
        if isinstance(old, Unbox):
            return Unbox((self.whole(old.operands[0]),), real_tensor(old.declared))
        if isinstance(old, ListNew):
            return hlo.list_new(real_tensor(old.element), self.whole(old.operands[0]))
        # The operands and the computations must change together, since they have to fit.
        return old.with_computations([*map(self.expand, old.computations)], map(self.whole, old.operands))


def _elementwise(expansion: _Expansion, old: Elementwise) -> Parts | Value:
    match old:
        case Apply():
            return _FUNCTIONS[old.function](*map(expansion.apart, old.operands))
        case Select():
            return complex_math.select(expansion.whole(old.operands[0]), *map(expansion.parts, old.operands[1:]))
        case Compare():
            real, imag = _map_parts(hlo.equal, *map(expansion.parts, old.operands))
            return real & imag if old.direction is Direction.EQ else ~(real & imag)
    x, dtype = expansion.apart(old.operands[0]), dtypes.real_part(old.dtype)
    if not isinstance(x, Parts):
        return Parts(hlo.convert(x, dtype), hlo.zeros(x.shape, dtype))
    if old.dtype in COMPLEX:
        return _map_parts(lambda part: hlo.convert(part, dtype), x)
    return ~complex_math.is_zero(x) if dtype == dtypes.BOOL else hlo.convert(x.real, dtype)


_RULES: Rules[type[Instruction], _New] = Rules()
_rule = _RULES.rule


@_rule(Constant)
def _constant(expansion: _Expansion, old: Constant) -> Parts | Value:
    real, imag = old.value.real, old.value.imag
    return hlo.constant(np.stack([real, imag], -1)) if old.rank else Parts(hlo.constant(real), hlo.constant(imag))


@_rule(Broadcast, Reshape, Transpose, Slice, Reverse)
def _rearrange(expansion: _Expansion, old: View) -> Parts | Value:
    if isinstance(expansion.values[old.operands[0]], Parts):
        return _map_parts(lambda part: old.with_operands([part]), expansion.parts(old.operands[0]))
    x = expansion.whole(old.operands[0])
    match old:
        case Broadcast():
            return Broadcast((x,), (*old.shape, 2), (*old.axes, old.rank))
        case Reshape():
            return Reshape((x,), (*old.shape, 2))
        case Transpose():
            return Transpose((x,), (*old.permutation, old.rank))
        case Slice():
            return Slice((x,), (*old.starts, 0), (*old.stops, 2), (*old.steps, 1))
    return old.with_operands([x])


@_rule(Pad)
def _pad(expansion: _Expansion, old: Pad) -> Parts:
    return _map_parts(lambda *operands: old.with_operands(operands), *map(expansion.parts, old.operands))


@_rule(DynamicSlice, DynamicUpdateSlice)
def _window(expansion: _Expansion, old: Instruction) -> Value:
    operands = (*map(expansion.whole, old.operands), hlo.constant(0, dtypes.I32))
    return DynamicSlice(operands, (*old.shape, 2)) if isinstance(old, DynamicSlice) else old.with_operands(operands)


@_rule(Dot)
def _dot(expansion: _Expansion, old: Dot) -> Value:
    """One real product: each row's pairs as they lie, times the 2 by 2 matrices of the right side's elements."""
    left, right = old.operands
    *batch, inner, columns = right.shape
    real, imag = expansion.parts(right)
    blocks = hlo.stack([hlo.stack([real, imag], right.rank), hlo.stack([-imag, real], right.rank)], right.rank - 1)
    rows = hlo.reshape(expansion.whole(left), [*left.shape[:-1], 2 * inner])
    return hlo.reshape(hlo.dot(rows, hlo.reshape(blocks, [*batch, 2 * inner, 2 * columns])), (*old.shape, 2))


def _results(flat: Sequence[Value], like: Sequence[Value]) -> _New:
    results = _regroup(flat, like)
    return results[0] if len(results) == 1 else results


def _part_types(values: Iterable[Value]) -> list[TensorType]:
    return [TensorType(dtypes.real_part(x.dtype)) for x in values for _ in range(1 + _is_complex(x))]


def _acts_on_each_part(function: Computation) -> bool:
    """Whether a reducer or combiner only adds, subtracts or picks its arguments."""
    return all(isinstance(x, Parameter) or applies(x, hlo.add, hlo.subtract) for x in function.instructions)


def _for_one_part(expansion: _Expansion, function: Computation) -> Computation:
    def real_side(*parts: Value) -> list[Value]:
        return _flatten(expansion.apply(function, [Parts(part, part) for part in parts]))[::2]

    return hlo.trace(real_side, *_part_types(function.parameters)[::2])


@_rule(Reduce, ReduceWindow)
def _reduce(expansion: _Expansion, old: Reduction) -> _New:
    if len(old.operands) == 2 and _acts_on_each_part(old.reducer):
        reducer = _for_one_part(expansion, old.reducer)
        return _map_parts(lambda *part: old.with_computations([reducer], part), *map(expansion.parts, old.operands))
    reducer = hlo.trace(expansion.on_parts(old.reducer), *_part_types(old.reducer.parameters))
    return _results(
        old.with_computations([reducer], _flatten(map(expansion.apart, old.operands))).unpack(), old.reducer.results
    )


@_rule(Sort)
def _sort(expansion: _Expansion, old: Sort) -> _New:
    def precedes(*flat: Value) -> list[Value]:
        lefts, rights = (_regroup(flat[side::2], old.operands) for side in (0, 1))
        return _flatten(expansion.apply(old.comparator, [x for pair in zip(lefts, rights) for x in pair]))

    return _results(hlo.sort(_flatten(map(expansion.apart, old.operands)), precedes), old.operands)


def _sole_operation(function: Computation, *supported: Function) -> Function:
    (root,) = function.results
    if not isinstance(root, Apply) or root.function not in supported or root.operands != function.parameters:
        raise UnimplementedError("cannot scan or scatter complex numbers with this function", node=root.origin)
    return root.function


def _running_products(x: Parts, axis: int, segments: Value) -> Parts:
    """Products along `axis` that start anew with each run of equal, non-negative `segments`, by doubling."""
    length = segments.shape[axis]
    for level in range(max(length - 1, 0).bit_length() if isinstance(length, int) else _MAX_DOUBLINGS):
        shift = (np.arange(segments.rank) == axis) << level
        real, imag, earlier_segments = (hlo.pad(value, -1, shift, -shift) for value in (*x, segments))
        x = complex_math.select(hlo.equal(earlier_segments, segments), complex_math.multiply(Parts(real, imag), x), x)
    return x


@_rule(Scan)
def _scan(expansion: _Expansion, old: Scan) -> Parts | Value:
    (x,) = old.operands
    if _acts_on_each_part(old.reducer):
        return old.with_computations([_for_one_part(expansion, old.reducer)], [expansion.whole(x)])
    _sole_operation(old.reducer, hlo.multiply)

    def turn(z: Parts) -> Parts:
        return _map_parts(lambda part: hlo.reverse(part, [old.axis]), z) if old.reverse else z

    return turn(_running_products(turn(expansion.parts(x)), old.axis, hlo.zeros(x.shape, dtypes.I32)))


@_rule(Scatter)
def _scatter(expansion: _Expansion, old: Scatter) -> Value:
    x, updates, *indices = map(expansion.whole, old.operands)
    if _acts_on_each_part(old.combiner):
        return old.with_computations([_for_one_part(expansion, old.combiner)], [x, updates, *indices])
    divides = _sole_operation(old.combiner, hlo.multiply, hlo.divide) is hlo.divide
    combine = complex_math.divide if divides else complex_math.multiply
    # The updates of one row are brought together and multiplied, and the last of them overwrites the others.
    row_count, row_shape = product(x.shape[: len(indices)]), x.shape[len(indices) :]
    rows = hlo.zeros([indices[0].size], dtypes.I64)
    for index, size in zip(indices, x.shape):
        place = hlo.reshape(hlo.convert(index, dtypes.I64), rows.shape)
        rows = hlo.select((place >= 0) & (place < size), rows * size + place, row_count)
    rows, order = hlo.sort([rows, hlo.iota(dtypes.I64, rows.shape)], lambda left, right, *_: left < right)
    table = hlo.reshape(x, (row_count, *row_shape))
    factors = _split(hlo.gather(hlo.reshape(updates, (rows.size, *row_shape)), [order]))
    products = _running_products(factors, 0, hlo.broadcast(rows, factors.real.shape, [0]))
    return hlo.reshape(hlo.scatter(table, [rows], _join(combine(_split(hlo.gather(table, [rows])), products))), x.shape)


@_rule(Check)
def _check(expansion: _Expansion, old: Check) -> Value:
    texts = list(old.message[:1])
    for shown, after in zip(old.operands[2:], old.message[1:]):
        texts[-1:] = [texts[-1] + "(", ", ", ")" + after] if _is_complex(shown) else [texts[-1], after]
    return replace(old, operands=tuple(_flatten(map(expansion.apart, old.operands))), message=tuple(texts))
