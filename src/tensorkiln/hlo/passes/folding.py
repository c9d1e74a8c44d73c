"""Rewrites that compute at compile time: constants, empty tensors and checks that are known to hold."""

from __future__ import annotations

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.hlo import Instruction, TensorType, Value
from tensorkiln.hlo.evaluator import evaluate_instruction
from tensorkiln.hlo.evaluator.interpreter import Datum
from tensorkiln.hlo.ir import Broadcast, Constant, Elementwise, View, post_order
from tensorkiln.hlo.passes.patterns import known_scalar
from tensorkiln.hlo.passes.rewriting import Replacement, rewrite
from tensorkiln.hlo.primitives import (
    Combining,
    Concatenate,
    Convolution,
    Dot,
    DynamicSlice,
    DynamicUpdateSlice,
    Fft,
    Gather,
    Iota,
    Pad,
    Reduction,
    Scatter,
    Sort,
    TopK,
    Update,
)
from tensorkiln.hlo.sizes import is_fixed
from tensorkiln.hlo.specialization import is_open
from tensorkiln.hlo.structure import Check, ListGet, ListToTensor

# Larger values are left to the program, or to the preparation of its weights.
MAX_FOLDED_ELEMENTS = 1024

_MOVES = (Concatenate, Pad, DynamicSlice, DynamicUpdateSlice, Gather)
_COMBINES = (Dot, Convolution, Combining, Scatter)
_ON_TENSORS: tuple[type[Instruction], ...] = (Elementwise, View, *_MOVES, *_COMBINES, Sort, TopK, Fft)


def _is_small(x: Value) -> bool:
    return isinstance(x.size, int) and x.size <= MAX_FOLDED_ELEMENTS


def _is_literal(x: Value) -> bool:
    return isinstance(x.operands[0] if isinstance(x, Broadcast) else x, Constant | Iota) and _is_small(x)


@rewrite(*_ON_TENSORS)
def fold_constants(it: Instruction) -> Replacement:
    if isinstance(it, Broadcast) or not all(map(_is_literal, it.operands)) or not all(map(_is_small, it.unpack())):
        return None
    if any(is_open(x) for x in post_order([it])):
        return None
    values: dict[Value, Datum] = {}
    for x in post_order([it]):
        values[x] = evaluate_instruction(x, [values[operand] for operand in x.operands])
    results = [values[it]] if isinstance(it.type, TensorType) else values[it]
    return [hlo.constant(np.array(result, order="C")) for result in results]


@rewrite(Constant)
def repeat_uniform_constant(it: Constant) -> Replacement:
    """A constant whose elements are all alike is a scalar, which needs no memory."""
    if not it.shape or not it.size or it.dtype == dtypes.STRING:
        return None
    bits = np.ascontiguousarray(it.value).reshape(it.value.size, 1).view(np.uint8)
    if (bits[-1] != bits[0]).any() or (bits != bits[0]).any():
        return None
    return hlo.full(it.shape, np.array(it.value.flat[0]), it.dtype)


@rewrite(*_ON_TENSORS, Iota, ListGet, ListToTensor)
def drop_empty_result(it: Instruction) -> Replacement:
    results = it.unpack()
    if results[0].size or (isinstance(it, Broadcast) and not is_fixed(*it.shape) and not it.operands[0].shape):
        return None
    return [
        hlo.constant(np.empty(x.shape, x.dtype)) if is_fixed(*x.shape) else hlo.zeros(x.shape, x.dtype) for x in results
    ]


@rewrite(*_MOVES, *_COMBINES)
def drop_empty_operand(it: Instruction) -> Replacement:
    if all(x.size for x in it.operands) or not it.unpack()[0].size:
        return None
    match it:
        case Concatenate():
            return hlo.concatenate([x for x in it.operands if x.size], it.axis)
        case Pad():
            return hlo.broadcast(it.operands[1], it.shape, ())
        case Update():
            return it.operands[0]
        case Reduction():
            return [hlo.broadcast(x, it.result_shape, ()) for x in it.identities]
    return hlo.zeros(it.shape, it.dtype)


@rewrite(Check)
def drop_check_that_holds(it: Check) -> Replacement:
    token, holds, *_ = it.operands
    return token if known_scalar(holds) else None


# No kernel handles a tensor that is sure to be empty.
EMPTINESS = (drop_empty_result, drop_empty_operand)
REWRITES = (*EMPTINESS, fold_constants, repeat_uniform_constant, drop_check_that_holds)
