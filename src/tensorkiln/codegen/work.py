"""Tells what a step of a schedule does, in the terms of a profile."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from tensorkiln.codegen.schedule import Copy, Launch, Loop, Schedule, Step, buffers_of
from tensorkiln.hlo import Instruction, TensorType
from tensorkiln.hlo.contractions import Contraction, Product
from tensorkiln.hlo.host_calls import HostCall
from tensorkiln.hlo.ir import Broadcast, Constant, Get, Parameter, Reshape, Sizes
from tensorkiln.hlo.primitives import DynamicSlice, Gather, Slice, Update
from tensorkiln.hlo.sizes import Dim, parse_size, product, value_of
from tensorkiln.hlo.structure import Group, Map
from tensorkiln.support.profiling import Work

_IDLE = Parameter | Constant | Sizes | Broadcast | Reshape | Get | Group
# These touch only a part of their largest buffer, so its size says nothing of their traffic.
_SPARSE = Gather | Slice | DynamicSlice | Update
_MAX_OPCODES = 5


class StepWork(NamedTuple):
    """A `Work` whose sizes may be open."""

    kind: Literal["kernel", "loop", "program", "host"]
    description: str
    nodes: tuple[str, ...] = ()
    flops: Dim = 0
    bytes: Dim = 0

    def at(self, sizes: Sequence[int] = (), late_sizes: Sequence[int] = ()) -> Work:
        def value(size: Dim) -> int:
            return value_of(size, sizes, late_sizes)

        description = re.sub(r"\{(.*?)\}", lambda size: str(value(parse_size(size[1]))), self.description)
        return Work(self.kind, description, self.nodes, value(self.flops), value(self.bytes))


def remaining_work(whole: Schedule | Loop, untimed: Iterable[Step]) -> StepWork:
    """Describes all that a program or a loop does besides the kernels that are timed."""
    names = _names(step.instruction for step in untimed if isinstance(step, Launch))
    return StepWork("loop" if isinstance(whole, Loop) else "program", "small kernels and control flow", names)


def kernel_work(step: Launch | Copy) -> StepWork:
    if isinstance(step, Copy):
        return StepWork("kernel", f"copy {step.source.type}", bytes=_bytes(step))
    it = step.instruction
    if isinstance(it, HostCall):
        return StepWork("host", it.origin.op if it.origin else it.target, _names([it]))
    working = [x for x in _contents(it) if not isinstance(x, _IDLE)]
    products = [_product_text(x) for x in working if isinstance(x, Product)]
    opcodes = [*dict.fromkeys(x.opcode for x in working if not isinstance(x, Product))]
    words = [*dict.fromkeys(products or [str(step.outputs[0].type)]), *opcodes[:_MAX_OPCODES]]
    return StepWork(
        "kernel",
        " ".join(words) + " ..." * (len(opcodes) > _MAX_OPCODES),
        _names([it, *working]),
        _flops(it),
        0 if any(isinstance(x, _SPARSE) for x in working) else _bytes(step),
    )


def _contents(it: Instruction) -> Iterator[Instruction]:
    yield it
    if isinstance(it, Group):
        for inner in it.body.instructions:
            yield from _contents(inner)


def _names(instructions: Iterable[Instruction]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(x.origin.name for x in instructions if x.origin))


def _product_text(it: Product) -> str:
    if not isinstance(it, Contraction):
        return f"{it.opcode} {it.type}"
    right = (*it.window.sizes, it.depth // product(it.window.sizes), it.shape[-1]) if it.window else it.right.shape
    operands = f"{TensorType(it.dtype, it.left.shape)} by {TensorType(it.dtype, right)}"
    return f"{it.algorithm} {'convolution' if it.window else 'dot'} {operands}"


def _flops(it: Instruction) -> Dim:
    """Counts those of the products alone, as they are really computed."""
    if not isinstance(it, Group):
        return 2 * it.multiplications if isinstance(it, Product) else 0
    flops = sum(map(_flops, it.body.instructions))
    return flops * it.rows // it.height if isinstance(it, Map) else flops


def _bytes(step: Step) -> Dim:
    return sum(buffer.nbytes for buffer in buffers_of(step) if isinstance(buffer.type, TensorType))
