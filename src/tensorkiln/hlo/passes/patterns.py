"""Questions that several passes ask of a value."""

from __future__ import annotations

from typing import Any

from tensorkiln.hlo.ir import Computation, Value
from tensorkiln.hlo.opcodes import ELEMENTWISE, Opcode


def repeated_scalar(x: Value) -> Value | None:
    """The scalar that every element of `x` is, if its structure shows one."""
    x = x.operands[0] if x.opcode is Opcode.BROADCAST else x
    return None if x.shape else x


def known_scalar(x: Value) -> Any:
    """The NumPy scalar that every element of `x` is known to be, or None."""
    scalar = repeated_scalar(x)
    return scalar.value[()] if scalar is not None and scalar.opcode is Opcode.CONSTANT else None


def without_reshapes(x: Value) -> Value:
    while x.opcode is Opcode.RESHAPE:
        (x,) = x.operands
    return x


def read_in_order(body: Computation) -> set[int]:
    """The parameters of a fusion of which each element serves only the results' elements at the same place."""
    moved: set[Value] = set()
    for x in reversed(body.instructions):
        if x in moved or (x.opcode not in ELEMENTWISE and x.opcode is not Opcode.RESHAPE):
            moved.update(x.operands)
    return {i for i, x in enumerate(body.parameters) if x not in moved}
