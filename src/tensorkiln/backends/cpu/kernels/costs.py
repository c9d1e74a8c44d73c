"""Rough costs in cycles. They decide only how work is split, never what is computed."""

from __future__ import annotations

import math

from tensorkiln.hlo import Computation, Instruction, Opcode, TensorType
from tensorkiln.hlo.opcodes import ELEMENTWISE, TRANSCENDENTAL
from tensorkiln.support.target import Target

CACHE_LINE = 64
BYTES_PER_CYCLE = 24
FMAS_PER_CYCLE = 2  # in vectors, on every current core
FMA_LATENCY = 4


def register_lanes(body: Computation, target: Target) -> int:
    """How many of the widest elements in `body` fill a register.

    Narrow ones count as 32 bits, and so do integers that are never stored, such as the products in an RNG.
    """
    stored = {*body.parameters, *body.results}
    tensors = [x for x in body.instructions if isinstance(x.type, TensorType) and x.shape]
    return target.vector_bytes // max([4, *(x.dtype.itemsize for x in tensors if x in stored or x.dtype.kind == "f")])


def _cycles_per_vector(instruction: Instruction) -> float:
    opcode = instruction.opcode
    if opcode in TRANSCENDENTAL:
        return 10
    if opcode in (Opcode.DIVIDE, Opcode.REMAINDER, Opcode.SQRT, Opcode.RSQRT):
        return 4 if instruction.dtype.kind == "f" else 20
    return 0.5 if opcode in ELEMENTWISE else 4 if opcode in (Opcode.GATHER, Opcode.PAD, Opcode.TRANSPOSE) else 0


def fusion_cycles(body: Computation, target: Target, skip: Instruction | None = None) -> float:
    """The cost of a fusion's element functions and memory traffic. Nothing is charged for the size of `skip`."""
    vectors, largest = 0.0, 0
    for x in body.instructions:
        if x.opcode is Opcode.REDUCE:
            vectors += x.operands[0].size * len(x.reducer.instructions) / 4
        elif x.opcode is Opcode.REDUCE_WINDOW:
            vectors += x.unpack()[0].size * math.prod(x.window) * 2
        elif x is not skip and x.opcode is not Opcode.PARAMETER and isinstance(x.type, TensorType):
            vectors += x.size * _cycles_per_vector(x)
            largest = max(largest, x.type.nbytes)
    traffic = sum(min(x.type.nbytes, largest or x.type.nbytes) for x in body.parameters) + largest
    return vectors / register_lanes(body, target) + traffic / BYTES_PER_CYCLE
