"""Tells what a step of a schedule does, in the terms of a profile."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from tensorkiln.codegen.schedule import Copy, Launch, Loop, Schedule, Step, buffers_of
from tensorkiln.hlo import Instruction, Opcode, TensorType
from tensorkiln.support.profiling import Work

_PRODUCTS = (Opcode.DOT, Opcode.CONVOLUTION)
_GROUPS = (Opcode.FUSION, Opcode.MAP, Opcode.CALL)
_IDLE = {Opcode.PARAMETER, Opcode.CONSTANT, Opcode.BROADCAST, Opcode.RESHAPE, Opcode.GET, *_GROUPS}
# These touch only a part of their largest buffer, so its size says nothing of their traffic.
_SPARSE = {Opcode.GATHER, Opcode.SCATTER, Opcode.SLICE, Opcode.DYNAMIC_SLICE, Opcode.DYNAMIC_UPDATE_SLICE}
_MAX_OPCODES = 5


def remaining_work(whole: Schedule | Loop, untimed: Iterable[Step]) -> Work:
    """All that a program or a loop does besides the kernels that are timed."""
    names = _names(step.instruction for step in untimed if isinstance(step, Launch))
    return Work("loop" if isinstance(whole, Loop) else "program", "small kernels and control flow", names)


def kernel_work(step: Launch | Copy) -> Work:
    if isinstance(step, Copy):
        return Work("kernel", f"copy {step.source.type}", bytes=_bytes(step))
    it = step.instruction
    inside = list(_contents(it))
    working = [x for x in inside if x.opcode not in _IDLE]
    products = [_product_text(x) for x in inside if "kind" in x.attrs]
    opcodes = [*dict.fromkeys(str(x.opcode) for x in working if not (products and x.opcode in _PRODUCTS))]
    words = [*dict.fromkeys(products or [str(step.outputs[0].type)]), *opcodes[:_MAX_OPCODES]]
    return Work(
        "kernel",
        " ".join(words) + " ..." * (len(opcodes) > _MAX_OPCODES),
        _names([it, *working]),
        _flops(it),
        _bytes(step) if _SPARSE.isdisjoint(x.opcode for x in working) else 0,
    )


def _contents(it: Instruction) -> Iterator[Instruction]:
    """The instruction and what is fused into it, but not what only makes a product's operands or tiles."""
    yield it
    if it.opcode in _GROUPS and "kind" not in it.attrs:
        for inner in it.body.instructions:
            yield from _contents(inner)


def _names(instructions: Iterable[Instruction]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(x.origin.name for x in instructions if x.origin))


def _product_text(product: Instruction) -> str:
    (root,) = product.body.results
    if root.opcode not in _PRODUCTS:
        return f"{product.kind} {product.type}"
    left, right = root.operands
    return f"{product.kind} {root.opcode} {left.type} by {right.type}"


def _flops(it: Instruction) -> int:
    """Of the products alone, and as they are really computed."""
    if it.opcode is Opcode.DOT:
        return 2 * it.size * it.operands[0].shape[-1]
    if it.opcode is Opcode.CONVOLUTION:
        return 2 * it.size * math.prod(it.operands[1].shape[:-1])
    # Winograd's transforms hold their convolution only to say what they mean.
    if it.opcode not in _GROUPS or it.attrs.get("kind", "").startswith("winograd"):
        return 0
    flops = sum(map(_flops, it.body.instructions))
    return flops * it.rows // it.height if it.opcode is Opcode.MAP else flops


def _bytes(step: Step) -> int:
    return sum(buffer.type.nbytes for buffer in buffers_of(step) if isinstance(buffer.type, TensorType))
