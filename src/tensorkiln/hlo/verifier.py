"""Checks what shape inference cannot see from one instruction alone:

- A computation lists each of its parameters once, and uses no others.
- Its effects form one chain of tokens, from `token` to its last effect, and every other token is on that chain.
- A ref is loaded only once it exists. It goes only to loads, stores, control flow and stateful routines, and never
  twice to one of them.
- A tuple goes only to `get`, and a token only to the first operand of an effect or a load.
- Results are tensors or lists.
"""

from __future__ import annotations

from tensorkiln.errors import InternalError
from tensorkiln.hlo.ir import Computation, Effect, Get, Instruction, Load, Parameter, Token, Value
from tensorkiln.hlo.routines import StatefulRoutine
from tensorkiln.hlo.structure import ControlFlow, Store
from tensorkiln.hlo.types import TOKEN, ListType, RefType, TensorType, TupleType


def verify(computation: Computation) -> None:
    """Raises InternalError if `computation`, or one in it, breaks an invariant."""
    pending, seen = [computation], {computation}
    while pending:
        current = pending.pop()
        _verify_signature(current)
        _verify_effects(current)
        for instruction in current.instructions:
            _verify_operands(instruction)
            pending += [nested for nested in instruction.computations if nested not in seen]
            seen.update(instruction.computations)


def _need(holds: bool, culprit: Instruction, complaint: str) -> None:
    if not holds:
        raise InternalError(f"invalid HLO: {culprit!r} {complaint}", node=culprit.origin)


def _verify_signature(computation: Computation) -> None:
    listed: set[Value] = set()
    for parameter in computation.parameters:
        _need(isinstance(parameter, Parameter), parameter, "is listed as a parameter")
        _need(parameter not in listed, parameter, "is listed twice")
        _need(isinstance(parameter.type, TensorType | ListType | RefType), parameter, "is no tensor, list or ref")
        listed.add(parameter)
    for instruction in computation.instructions:
        _need(not isinstance(instruction, Parameter) or instruction in listed, instruction, "is not listed")
    for result in computation.results:
        _need(isinstance(result.type, TensorType | ListType), result, "cannot be a result")


def _verify_operands(instruction: Instruction) -> None:
    operands = instruction.operands
    is_ordered = isinstance(instruction, Effect | Load)
    for position, operand in enumerate(operands):
        needs_token = is_ordered and position == 0
        _need((operand.type == TOKEN) == needs_token, instruction, "lacks a token, or has one out of place")
        _need(isinstance(operand.type, TupleType) == isinstance(instruction, Get), instruction, "uses a whole tuple")
    if refs := [operand for operand in operands if isinstance(operand.type, RefType)]:
        _need(isinstance(instruction, ControlFlow | Load | Store | StatefulRoutine), instruction, "cannot take a ref")
        _need(len(set(map(_source, refs))) == len(refs), instruction, "takes one ref twice")


def _source(value: Value) -> Instruction:
    return value.operands[0] if isinstance(value, Get) else value


def _verify_effects(computation: Computation) -> None:
    remaining: dict[Value, int] = {}  # for each token and effect on the chain, how many effects follow it
    token, count = computation.token, 0
    while token is not None:
        effect = _source(token)
        valid = token.type == TOKEN and isinstance(effect, Effect | Token)
        _need(valid, token, "is on the chain of effects, but is no token")
        remaining[token] = remaining[effect] = count
        token, count = effect.operands[0] if effect.operands else None, count + 1
    for instruction in computation.instructions:
        if isinstance(instruction, Token) and not remaining:
            continue
        if isinstance(instruction, Effect) or instruction.type == TOKEN:
            _need(instruction in remaining, instruction, "is off the chain of effects")
        elif isinstance(instruction, Load) and (made := _source(instruction.operands[1])) in remaining:
            _need(remaining.get(instruction.operands[0], 0) <= remaining[made], instruction, "comes before its ref")
