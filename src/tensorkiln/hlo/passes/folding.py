"""Rewrites that compute at compile time: constants, empty tensors and checks that are known to hold."""

from __future__ import annotations

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.hlo import Instruction, Opcode, TensorType, Value
from tensorkiln.hlo.evaluator import evaluate_instruction
from tensorkiln.hlo.ir import post_order
from tensorkiln.hlo.opcodes import ELEMENTWISE, VIEWS
from tensorkiln.hlo.passes.patterns import known_scalar
from tensorkiln.hlo.passes.rewriting import Replacement, rewrite

# Larger values are left to the program, or to the preparation of its weights.
MAX_FOLDED_ELEMENTS = 1024

_MOVES = {Opcode.CONCATENATE, Opcode.PAD, Opcode.DYNAMIC_SLICE, Opcode.DYNAMIC_UPDATE_SLICE, Opcode.GATHER}
_COMBINES = {Opcode.DOT, Opcode.CONVOLUTION, Opcode.REDUCE, Opcode.REDUCE_WINDOW, Opcode.SCAN, Opcode.SCATTER}
_ON_TENSORS = ELEMENTWISE | VIEWS | _MOVES | _COMBINES | {Opcode.SORT, Opcode.TOP_K}


def _is_literal(x: Value) -> bool:
    if x.size > MAX_FOLDED_ELEMENTS:
        return False
    return (x.operands[0] if x.opcode is Opcode.BROADCAST else x).opcode in (Opcode.CONSTANT, Opcode.IOTA)


@rewrite(*_ON_TENSORS - {Opcode.BROADCAST})
def fold_constants(it: Instruction) -> Replacement:
    if not all(map(_is_literal, it.operands)) or any(x.size > MAX_FOLDED_ELEMENTS for x in it.unpack()):
        return None
    values: dict[Value, np.ndarray] = {}
    for x in post_order([it]):
        values[x] = evaluate_instruction(x, [values[operand] for operand in x.operands])
    results = [values[it]] if isinstance(it.type, TensorType) else values[it]
    return [hlo.constant(np.array(result, order="C")) for result in results]


@rewrite(Opcode.CONSTANT)
def repeat_uniform_constant(it: Instruction) -> Replacement:
    """A constant whose elements are all alike is a scalar, which needs no memory."""
    if not it.shape or not it.size or it.dtype == dtypes.STRING:
        return None
    bits = np.ascontiguousarray(it.value).reshape(it.size, 1).view(np.uint8)
    if (bits[-1] != bits[0]).any() or (bits != bits[0]).any():
        return None
    return hlo.full(it.shape, np.array(it.value.flat[0]), it.dtype)


@rewrite(*_ON_TENSORS, Opcode.IOTA, Opcode.LIST_GET, Opcode.LIST_TO_TENSOR)
def drop_empty_result(it: Instruction) -> Replacement:
    types = [it.type] if isinstance(it.type, TensorType) else it.type.elements
    return None if types[0].size else [hlo.constant(np.empty(type.shape, type.dtype)) for type in types]


@rewrite(*_MOVES, *_COMBINES)
def drop_empty_operand(it: Instruction) -> Replacement:
    if all(x.size for x in it.operands):
        return None
    match it.opcode:
        case Opcode.CONCATENATE:
            return hlo.concatenate([x for x in it.operands if x.size], it.axis)
        case Opcode.PAD:
            return hlo.broadcast(it.operands[1], it.shape, ())
        case Opcode.DYNAMIC_UPDATE_SLICE | Opcode.SCATTER:
            return it.operands[0]
        case Opcode.REDUCE | Opcode.REDUCE_WINDOW:
            return [hlo.broadcast(x, it.unpack()[0].shape, ()) for x in it.operands[len(it.operands) // 2 :]]
    return hlo.zeros(it.shape, it.dtype)


@rewrite(Opcode.CHECK)
def drop_check_that_holds(it: Instruction) -> Replacement:
    token, holds, *_ = it.operands
    return token if known_scalar(holds) else None


# No kernel handles an empty tensor.
EMPTINESS = (drop_empty_result, drop_empty_operand)
REWRITES = (*EMPTINESS, fold_constants, repeat_uniform_constant, drop_check_that_holds)
