"""A dot or convolution as a fusion of its own, whose body views its operands as the kernel will read them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tensorkiln import dtypes, hlo
from tensorkiln.codegen import indexing
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.elements import locate
from tensorkiln.hlo import Computation, Instruction, Opcode, Value
from tensorkiln.hlo.opcodes import VIEWS

# An operand as a kernel gets it: a value in memory, and how to view that as the operand.
View = tuple[Value, Callable[[Value], Value]]


def widened(x: Value) -> Value:
    """A factor in the type that products are summed in."""
    return x if x.dtype.itemsize >= 4 else hlo.convert(x, dtypes.F32 if x.dtype in dtypes.FLOATS else dtypes.I32)


def plain(x: Value) -> View:
    return x, lambda stored: stored


def strided(x: Value) -> tuple[View, list[int]]:
    """The longest chain of views at the top of `x` that steps evenly along each axis, and those steps."""
    position = tuple(indexing.symbol(k.constant(0), size) for size in x.shape)
    base, offset = locate(x, position)
    if len(list(offset.nested())) > 1 or base.opcode is Opcode.IOTA:
        return plain(x), [math.prod(x.shape[axis + 1 :]) for axis in range(x.rank)]

    def view(stored: Value) -> Value:
        chain, at = [], x
        while at.opcode in VIEWS:
            chain.append(at)
            (at,) = at.operands
        for instruction in reversed(chain):
            stored = instruction.replace([stored])
        return stored

    return (base, view), [offset.terms.get(next(iter(index.terms)), 0) if index.terms else 1 for index in position]


def fused(kind: str, operands: Sequence[View], compute: Callable[..., Value]) -> Value:
    def body(*stored: Value) -> Value:
        return compute(*(view(x) for (_, view), x in zip(operands, stored)))

    values = [x for x, _ in operands]
    return Instruction(Opcode.FUSION, values, body=hlo.trace(body, *(x.type for x in values)), kind=kind)


def has_product(body: Computation) -> bool:
    return any(x.opcode is Opcode.FUSION for x in body.instructions)


def product_in(body: Computation) -> Instruction:
    """The nested fusion, made by `fused`, that holds a fusion's dot or convolution."""
    return next(x for x in body.instructions if x.opcode is Opcode.FUSION)
