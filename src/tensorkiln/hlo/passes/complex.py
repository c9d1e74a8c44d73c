"""Expands complex numbers, so that no backend knows of them.

A complex tensor becomes a real one with a last axis of 2, which leaves its bytes as they are. Arithmetic, reducers and
comparators work on the two parts apart, and these are stacked only where a whole tensor is needed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import COMPLEX
from tensorkiln.errors import UnimplementedError
from tensorkiln.hlo import complex_math
from tensorkiln.hlo.complex_math import Parts
from tensorkiln.hlo.ir import Computation, Instruction, Value, origin
from tensorkiln.hlo.opcodes import ELEMENTWISE, Opcode
from tensorkiln.hlo.rule_tables import registrar
from tensorkiln.hlo.types import ListType, RefType, TensorType

_FUNCTIONS: dict[Opcode, Callable[..., Any]] = {
    Opcode.REAL: lambda z: z.real,
    Opcode.IMAG: lambda z: z.imag,
    Opcode.COMPLEX: Parts,
    Opcode.SELECT: complex_math.select,
    Opcode.ABS: complex_math.absolute,
    Opcode.NEGATE: complex_math.negate,
    Opcode.ADD: complex_math.add,
    Opcode.SUBTRACT: complex_math.subtract,
    Opcode.MULTIPLY: complex_math.multiply,
    Opcode.DIVIDE: complex_math.divide,
    Opcode.POWER: complex_math.power,
    Opcode.SQRT: complex_math.sqrt,
    Opcode.RSQRT: complex_math.rsqrt,
    Opcode.EXP: complex_math.exp,
    Opcode.EXPM1: complex_math.expm1,
    Opcode.LOG: complex_math.log,
    Opcode.LOG1P: complex_math.log1p,
    Opcode.LOGISTIC: complex_math.logistic,
    Opcode.TANH: complex_math.tanh,
    Opcode.SIN: complex_math.sin,
    Opcode.COS: complex_math.cos,
    Opcode.TAN: complex_math.tan,
}
# What the new last axis adds to the attributes of data movement.
_LAST_AXIS = {"sizes": 2, "starts": 0, "stops": 2, "steps": 1}


def real_type(type: Any) -> Any:
    """The type that stands for `type` once complex numbers are expanded."""
    if isinstance(type, TensorType) and type.dtype in COMPLEX:
        return TensorType(dtypes.real_part(type.dtype), (*type.shape, 2))
    if isinstance(type, ListType):
        return ListType(real_type(type.element))
    return RefType(real_type(type.content)) if isinstance(type, RefType) else type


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
        parameters = [p.replace(type=real_type(p.type)) for p in computation.parameters]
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
        self.values: dict[Value, Any] = dict(zip(computation.parameters, arguments))
        self.other_form: dict[Value, Any] = {}
        for old in computation.instructions[len(arguments) :]:
            with origin(old.origin):
                self.values[old] = self.visit(old)

    def whole(self, old: Value) -> Value:
        if not isinstance(new := self.values[old], Parts):
            return new
        if old not in self.other_form:
            self.other_form[old] = _join(new)
        return self.other_form[old]

    def apart(self, old: Value) -> Any:
        """The parts of a complex tensor; anything else as it is."""
        if isinstance(new := self.values[old], Parts) or not _is_complex(old):
            return new
        if old not in self.other_form:
            self.other_form[old] = _split(new)
        return self.other_form[old]

    def apply(self, function: Computation, arguments: Sequence[Parts | Value]) -> list[Any]:
        """Inlines a function of scalars, with complex ones taken apart."""
        inner = _Expansion(function, arguments, self.expand)
        return [inner.apart(result) for result in function.results]

    def on_parts(self, function: Computation) -> Callable[..., list[Value]]:
        return lambda *flat: _flatten(self.apply(function, _regroup(flat, function.parameters)))

    def visit(self, old: Instruction) -> Any:
        if old.opcode is Opcode.GET and isinstance(results := self.values[old.operands[0]], list):
            return results[old.index]
        if _is_complex(old) or any(map(_is_complex, old.operands)):
            if old.opcode in ELEMENTWISE:
                return _elementwise(old, *map(self.apart, old.operands))
            if rule := _RULES.get(old.opcode):
                return rule(self, old)
        if old.opcode is Opcode.LIST_NEW:
            return old.replace(map(self.whole, old.operands), element=real_type(old.element))
        # The operands and the computations must change together, since they have to fit.
        nested: dict[str, Any] = {
            name: self.expand(body) for name, body in old.attrs.items() if isinstance(body, Computation)
        }
        if old.opcode is Opcode.CONDITIONAL:
            nested = {"branches": tuple(map(self.expand, old.branches))}
        return old.replace(map(self.whole, old.operands), **nested)


def _elementwise(old: Instruction, *operands: Any) -> Parts | Value:
    if old.opcode is Opcode.COMPARE:
        real, imag = _map_parts(hlo.equal, *operands)
        return real & imag if old.direction == "eq" else ~(real & imag)
    if old.opcode is not Opcode.CONVERT:
        return _FUNCTIONS[old.opcode](*operands)
    (x,), dtype = operands, dtypes.real_part(old.to)
    if not isinstance(x, Parts):
        return Parts(hlo.convert(x, dtype), hlo.zeros(x.shape, dtype))
    if old.to in COMPLEX:
        return _map_parts(lambda part: hlo.convert(part, dtype), x)
    return ~complex_math.is_zero(x) if dtype == dtypes.BOOL else hlo.convert(x.real, dtype)


Rule = Callable[[_Expansion, Instruction], Any]
_RULES: dict[Opcode, Rule] = {}
_rule = registrar(_RULES)


@_rule(Opcode.CONSTANT)
def _constant(expansion: _Expansion, old: Instruction) -> Parts | Value:
    real, imag = old.value.real, old.value.imag
    return hlo.constant(np.stack([real, imag], -1)) if old.rank else Parts(hlo.constant(real), hlo.constant(imag))


@_rule(Opcode.BROADCAST, Opcode.RESHAPE, Opcode.TRANSPOSE, Opcode.SLICE, Opcode.REVERSE)
def _rearrange(expansion: _Expansion, old: Instruction) -> Parts | Value:
    if isinstance(x := expansion.values[old.operands[0]], Parts):
        return _map_parts(lambda part: old.replace([part]), x)
    last = _LAST_AXIS | {"permutation": old.rank} | ({"axes": old.rank} if old.opcode is Opcode.BROADCAST else {})
    return old.replace([x], **{name: (*value, last[name]) for name, value in old.attrs.items() if name in last})


@_rule(Opcode.PAD)
def _pad(expansion: _Expansion, old: Instruction) -> Parts:
    return _map_parts(lambda *operands: old.replace(operands), *map(expansion.apart, old.operands))


@_rule(Opcode.DYNAMIC_SLICE, Opcode.DYNAMIC_UPDATE_SLICE)
def _window(expansion: _Expansion, old: Instruction) -> Value:
    operands = [*map(expansion.whole, old.operands), hlo.constant(0, dtypes.I32)]
    return old.replace(operands, **{name: (*value, _LAST_AXIS[name]) for name, value in old.attrs.items()})


@_rule(Opcode.DOT)
def _dot(expansion: _Expansion, old: Instruction) -> Value:
    """One real product: each row's pairs as they lie, times the 2 by 2 matrices of the right side's elements."""
    left, right = old.operands
    *batch, inner, columns = right.shape
    real, imag = expansion.apart(right)
    blocks = hlo.stack([hlo.stack([real, imag], right.rank), hlo.stack([-imag, real], right.rank)], right.rank - 1)
    rows = hlo.reshape(expansion.whole(left), [*left.shape[:-1], 2 * inner])
    return hlo.reshape(hlo.dot(rows, hlo.reshape(blocks, [*batch, 2 * inner, 2 * columns])), (*old.shape, 2))


def _results(flat: Sequence[Value], like: Sequence[Value]) -> Any:
    results = _regroup(flat, like)
    return results[0] if len(results) == 1 else results


def _part_types(values: Iterable[Value]) -> list[TensorType]:
    return [TensorType(dtypes.real_part(x.dtype)) for x in values for _ in range(1 + _is_complex(x))]


def _acts_on_each_part(function: Computation) -> bool:
    """Whether a reducer or combiner only adds, subtracts or picks its arguments."""
    return all(i.opcode in (Opcode.PARAMETER, Opcode.ADD, Opcode.SUBTRACT) for i in function.instructions)


def _for_one_part(expansion: _Expansion, function: Computation) -> Computation:
    def real_side(*parts: Value) -> list[Value]:
        return [result.real for result in expansion.apply(function, [Parts(part, part) for part in parts])]

    return hlo.trace(real_side, *_part_types(function.parameters)[::2])


@_rule(Opcode.REDUCE, Opcode.REDUCE_WINDOW)
def _reduce(expansion: _Expansion, old: Instruction) -> Any:
    operands = [expansion.apart(x) for x in old.operands]
    if len(operands) == 2 and _acts_on_each_part(old.reducer):
        reducer = _for_one_part(expansion, old.reducer)
        return _map_parts(lambda *part: old.replace(part, reducer=reducer), *operands)
    reducer = hlo.trace(expansion.on_parts(old.reducer), *_part_types(old.reducer.parameters))
    return _results(old.replace(_flatten(operands), reducer=reducer).unpack(), old.reducer.results)


@_rule(Opcode.SORT)
def _sort(expansion: _Expansion, old: Instruction) -> Any:
    def precedes(*flat: Value) -> list[Value]:
        lefts, rights = (_regroup(flat[side::2], old.operands) for side in (0, 1))
        return expansion.apply(old.comparator, [x for pair in zip(lefts, rights) for x in pair])

    return _results(hlo.sort(_flatten(map(expansion.apart, old.operands)), precedes), old.operands)


def _sole_operation(function: Computation, *supported: Opcode) -> Opcode:
    (root,) = function.results
    if root.opcode not in supported or root.operands != function.parameters:
        raise UnimplementedError("cannot scan or scatter complex numbers with this function", node=root.origin)
    return root.opcode


def _running_products(x: Parts, axis: int, segments: Value) -> Parts:
    """Products along `axis` that start anew with each run of equal, non-negative `segments`, by doubling."""
    for level in range(max(segments.shape[axis] - 1, 0).bit_length()):
        shift = (np.arange(segments.rank) == axis) << level
        real, imag, earlier_segments = (hlo.pad(value, -1, shift, -shift) for value in (*x, segments))
        x = complex_math.select(hlo.equal(earlier_segments, segments), complex_math.multiply(Parts(real, imag), x), x)
    return x


@_rule(Opcode.SCAN)
def _scan(expansion: _Expansion, old: Instruction) -> Parts | Value:
    (x,) = old.operands
    if _acts_on_each_part(old.reducer):
        return old.replace([expansion.whole(x)], reducer=_for_one_part(expansion, old.reducer))
    _sole_operation(old.reducer, Opcode.MULTIPLY)

    def turn(z: Parts) -> Parts:
        return _map_parts(lambda part: hlo.reverse(part, [old.axis]), z) if old.reverse else z

    return turn(_running_products(turn(expansion.apart(x)), old.axis, hlo.zeros(x.shape, dtypes.I32)))


@_rule(Opcode.SCATTER)
def _scatter(expansion: _Expansion, old: Instruction) -> Value:
    x, updates, *indices = map(expansion.whole, old.operands)
    if _acts_on_each_part(old.combiner):
        return old.replace([x, updates, *indices], combiner=_for_one_part(expansion, old.combiner))
    combine = _FUNCTIONS[_sole_operation(old.combiner, Opcode.MULTIPLY, Opcode.DIVIDE)]
    # The updates of one row are brought together and multiplied, and the last of them overwrites the others.
    row_count, row_shape = math.prod(x.shape[: len(indices)]), x.shape[len(indices) :]
    rows = hlo.zeros([indices[0].size], dtypes.I64)
    for index, size in zip(indices, x.shape):
        place = hlo.reshape(hlo.convert(index, dtypes.I64), rows.shape)
        rows = hlo.select((place >= 0) & (place < size), rows * size + place, row_count)
    rows, order = hlo.sort([rows, hlo.iota(dtypes.I64, rows.shape)], lambda left, right, *_: left < right)
    table = hlo.reshape(x, (row_count, *row_shape))
    factors = _split(hlo.gather(hlo.reshape(updates, (rows.size, *row_shape)), [order]))
    products = _running_products(factors, 0, hlo.broadcast(rows, factors.real.shape, [0]))
    return hlo.reshape(hlo.scatter(table, [rows], _join(combine(_split(hlo.gather(table, [rows])), products))), x.shape)


@_rule(Opcode.CHECK)
def _check(expansion: _Expansion, old: Instruction) -> Value:
    texts = list(old.message[:1])
    for shown, after in zip(old.operands[2:], old.message[1:]):
        texts[-1:] = [texts[-1] + "(", ", ", ")" + after] if _is_complex(shown) else [texts[-1], after]
    return old.replace(_flatten(map(expansion.apart, old.operands)), message=tuple(texts))
