"""Runs a chain of fusions block of rows by block of rows, so that what they hand on stays in the nearest cache.

Softmax, a layer norm or a stack of small dense layers is several fusions, since each needs whole rows of the one
before. Within a `map` they make one pass over memory, and the threads meet once.
"""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from tensorkiln import hlo
from tensorkiln.hlo import Computation, Instruction, Opcode, Shape, TensorType, Value
from tensorkiln.hlo.opcodes import ELEMENTWISE
from tensorkiln.hlo.passes.control_flow import in_every_region
from tensorkiln.hlo.passes.grouping import replace_groups
from tensorkiln.hlo.passes.patterns import without_reshapes
from tensorkiln.hlo.sizes import ceil_divide

_BLOCK_BYTES = 8 << 10
_MAX_BLOCK_BYTES = 32 << 10
_MAX_FUSIONS = 32
# Every block reads all of a product's right side, so that must stay in L2, and meet enough rows.
_MAX_RIGHT_BYTES = 64 << 10
_PRODUCT_ROWS = range(4, 49)
_MAX_MULTIPLICATIONS = 4 << 20  # a larger product does as well by itself


class _Cut(NamedTuple):
    """Tensors are seen as `rows` equal parts, of which a block has `height`."""

    rows: int
    height: int

    def last_axis(self, shape: Shape) -> int | None:
        """The last of the leading axes that the rows run along, if they divide this shape."""
        rest = self.rows
        for axis, size in enumerate(shape):
            if size % rest == 0:
                return axis
            if rest % size:
                break
            rest //= size
        return None

    def block(self, shape: Shape) -> Shape:
        axis = self.last_axis(shape)
        assert axis is not None
        return (*[1] * axis, math.prod(shape[: axis + 1]) // self.rows * self.height, *shape[axis + 1 :])


class _Block(NamedTuple):
    """A fusion's body for one block, and whether it takes a block of each operand or the whole."""

    cut: _Cut
    body: Computation
    mapped: tuple[bool, ...]


def _split_operands(x: Instruction, cut: _Cut) -> Sequence[bool] | None:
    """Which operands a block of `x` needs only a block of. None if it cannot be computed block by block."""
    last = cut.last_axis(x.shape)
    if last is None:
        return None
    if x.opcode in ELEMENTWISE or x.opcode in (Opcode.RESHAPE, Opcode.PARAMETER):
        return [True] * len(x.operands)
    match x.opcode:
        case Opcode.BROADCAST:
            inherited = {axis in x.axes for axis in range(last + 1) if x.shape[axis] > 1}
            return [inherited.pop()] if len(inherited) == 1 else None
        case Opcode.REDUCE if min(x.axes, default=math.inf) > last:
            return [True, False]
        case Opcode.IOTA if x.axis > last:
            return []
        case Opcode.DOT if x.shape[:-1] == (cut.rows,) and cut.height in _PRODUCT_ROWS:
            right = x.operands[1]
            is_small = right.type.nbytes <= _MAX_RIGHT_BYTES and cut.rows * right.size <= _MAX_MULTIPLICATIONS
            return [True, False] if is_small else None
        case Opcode.FUSION if block := _for_one_block(x, cut):
            return block.mapped
    return None


def _for_one_block(fusion: Instruction, cut: _Cut) -> _Block | None:
    if fusion.opcode is not Opcode.FUSION or not isinstance(fusion.type, TensorType):
        return None
    body, is_split = fusion.body, {fusion.body.results[0]: True}
    for x in reversed(body.instructions):
        needs = _split_operands(x, cut) if is_split.setdefault(x, False) else [False] * len(x.operands)
        if needs is None or any(is_split.setdefault(y, need) != need for y, need in zip(x.operands, needs)):
            return None
    new: dict[Value, Value] = {}
    for x in body.instructions:
        attrs: dict[str, object] = {}
        if is_split[x] and "sizes" in x.attrs:
            attrs["sizes"] = cut.block(x.shape)
        elif is_split[x] and "type" in x.attrs:
            attrs["type"] = TensorType(x.dtype, cut.block(x.shape))
        elif x.opcode is Opcode.FUSION and (nested := _for_one_block(x, cut)):
            attrs["body"] = nested.body
        new[x] = x.replace([new[y] for y in x.operands], **attrs)
    block = Computation([new[x] for x in body.parameters], [new[body.results[0]]])
    return _Block(cut, block, tuple(is_split[x] for x in body.parameters))


def _natural_cut(fusion: Instruction) -> _Cut | None:
    """How to cut a fusion that needs whole rows: into blocks of about one size."""
    if fusion.opcode is not Opcode.FUSION or not isinstance(fusion.type, TensorType):
        return None
    for x in fusion.body.walk():
        if x.opcode is Opcode.REDUCE and x.operands[0].type.nbytes >= 2 * _BLOCK_BYTES:
            rows, height = x.size, max(_BLOCK_BYTES * x.size // x.operands[0].type.nbytes, 1)
        elif x.opcode is Opcode.DOT and x.rank == 2:
            widest = max(x.type.nbytes, x.operands[0].type.nbytes)
            rows, height = x.shape[0], max(min(_MAX_BLOCK_BYTES * x.shape[0] // widest // 2, _PRODUCT_ROWS[-1]), 1)
        else:
            continue
        return _Cut(rows, ceil_divide(rows, max(ceil_divide(rows, height), 2))) if rows > 1 else None
    return None


def _fits(x: Instruction, block: _Block, others: Mapping[Instruction, _Block]) -> bool:
    """Whether `x` may join `others`: what they hand each other must be only a block."""
    members = {**others, x: block}
    return block.body.results[0].type.nbytes <= _MAX_BLOCK_BYTES and all(
        is_mapped or without_reshapes(operand) not in members
        for member, its in members.items()
        for operand, is_mapped in zip(member.operands, its.mapped)
    )


def _grow(order: Sequence[Instruction], seed: int, cut: _Cut, taken: Container[Value]) -> dict[Instruction, _Block]:
    """The run of fusions around `seed` that split alike. Being consecutive, they can merge without making a cycle."""
    blocks: dict[Instruction, _Block] = {}
    for positions in (range(seed, len(order)), range(seed - 1, -1, -1)):
        for x in map(order.__getitem__, positions):
            block = None if x in taken or len(blocks) == _MAX_FUSIONS else _for_one_block(x, cut)
            if block is None or not _fits(x, block, blocks):
                break
            blocks = {**blocks, x: block} if positions.step > 0 else {x: block, **blocks}
        if not blocks:
            break
    return blocks


def _join(
    blocks: Mapping[Instruction, _Block],
    members: Sequence[Instruction],
    outputs: Sequence[Instruction],
    new: Mapping[Value, Value],
) -> Instruction:
    inputs: dict[tuple[Value, bool], Value] = {}
    inner: dict[Value, Value] = {}
    for x in members:
        cut, body, mapped = blocks[x]
        operands = []
        for operand, parameter, is_mapped in zip(map(without_reshapes, x.operands), body.parameters, mapped):
            source = inner.get(operand) or inputs.setdefault((operand, is_mapped), hlo.parameter(parameter.type))
            operands.append(hlo.reshape(source, parameter.shape))
        inner[x] = x.replace(operands, body=body)
    body, mapped = Computation(inputs.values(), [inner[x] for x in outputs]), tuple(flag for _, flag in inputs)
    return Instruction(Opcode.MAP, [new[x] for x, _ in inputs], body=body, mapped=mapped, **cut._asdict())


@in_every_region
def block_rows(computation: Computation) -> Computation:
    order = [x for x in computation.instructions if x.opcode not in (Opcode.PARAMETER, Opcode.CONSTANT, Opcode.RESHAPE)]
    runs: list[list[Instruction]] = []
    taken: dict[Instruction, _Block] = {}
    for position, seed in enumerate(order):
        cut = None if seed in taken else _natural_cut(seed)
        if cut and len(blocks := _grow(order, position, cut, taken)) > 1:
            runs.append(list(blocks))
            taken.update(blocks)
    return replace_groups(computation, runs, partial(_join, taken))
