"""Folds the scales and shifts that follow a product, such as a batch norm's, into its weights and one bias."""

from __future__ import annotations

from typing import NamedTuple

from tensorkiln import dtypes, hlo
from tensorkiln.hlo import Computation, Instruction, Opcode, Value
from tensorkiln.hlo.passes.invariants import weight_values
from tensorkiln.hlo.passes.rewriting import Rebuilder


class _Layer(NamedTuple):
    product: Instruction
    bias: Value | None


def _by_channel(x: Value) -> bool:
    return x.opcode is Opcode.BROADCAST and x.axes == (x.rank - 1,)


def _absorb(layer: _Layer, opcode: Opcode, factors: Value) -> _Layer:
    product, bias = layer
    if opcode is Opcode.MULTIPLY:
        return _Layer(product.replace([product.operands[0], product.operands[1] * factors]), bias and bias * factors)
    shift = factors if opcode is Opcode.ADD else -factors
    return _Layer(product, shift if bias is None else bias + shift)


def fold_scales(entry: Computation) -> Computation:
    weights, rebuilder = weight_values(entry), Rebuilder()
    layers: dict[Value, _Layer] = {}
    for x in entry.instructions:
        rebuilder.add(x)
        if x.opcode in (Opcode.DOT, Opcode.CONVOLUTION):
            if x.operands[1] in weights and x.dtype in (dtypes.F32, dtypes.F64):
                layers[x] = _Layer(rebuilder.values[x], None)
        elif x.opcode in (Opcode.ADD, Opcode.SUBTRACT, Opcode.MULTIPLY):
            source, other = x.operands if x.opcode is Opcode.SUBTRACT or x.operands[0] in layers else x.operands[::-1]
            is_private = len(entry.users[source]) == 1 and source not in entry.results
            if source in layers and is_private and other in weights and _by_channel(other):
                with hlo.origin(x.origin):
                    product, bias = layers[x] = _absorb(layers[source], x.opcode, rebuilder.values[other.operands[0]])
                    rebuilder.set(x, product if bias is None else product + bias)
    return rebuilder.finish(entry)
