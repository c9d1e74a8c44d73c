"""Leaves strings only to the instructions that move them, and to routines."""

from __future__ import annotations

from tensorkiln import hlo
from tensorkiln.dtypes import STRING
from tensorkiln.errors import UnimplementedError
from tensorkiln.hlo import Computation, Instruction, TensorType, Value
from tensorkiln.hlo.ir import Apply, Broadcast, Compare, Constant, Reshape, unify
from tensorkiln.hlo.passes.control_flow import in_every_region
from tensorkiln.hlo.passes.rewriting import Replacement, rebuild
from tensorkiln.hlo.primitives import TopK
from tensorkiln.hlo.routines.strings import CompareStrings, JoinStrings
from tensorkiln.hlo.structure import ControlFlow


def _is_string(x: Value) -> bool:
    return isinstance(x.type, TensorType) and x.dtype == STRING


def _is_literal(x: Value) -> bool:
    """Code can hold no address, and only the empty string needs none."""
    return isinstance(x, Constant) and x.dtype == STRING and not x.shape and bool(x.value.item())


def _looks_inside(x: Instruction) -> bool:
    return isinstance(x, Apply | Compare | TopK) and _is_string(x.operands[0])


def _unbroadcast(x: Value) -> Value:
    return x.operands[0] if isinstance(x, Broadcast) and not x.operands[0].shape else x


def _expand(it: Instruction) -> Replacement:
    nested = () if isinstance(it, ControlFlow) else (x for inner in it.computations for x in inner.walk())
    if any(_looks_inside(x) or _is_literal(x) for x in nested) or (isinstance(it, TopK) and _looks_inside(it)):
        raise UnimplementedError(f"cannot compile a {it.opcode} that computes with strings", node=it.origin)
    if isinstance(it, Constant) and _is_literal(it):
        return Reshape((hlo.constant(it.value.reshape(1)),), ())
    if not _looks_inside(it):
        return None
    operands = tuple(map(_unbroadcast, it.operands))
    if isinstance(it, Compare):
        return hlo.broadcast_to(Compare(unify(CompareStrings(operands), 0), it.direction), it.shape)
    return hlo.broadcast_to(JoinStrings(operands), it.shape)


@in_every_region
def expand_strings(computation: Computation) -> Computation:
    return rebuild(computation, _expand)
