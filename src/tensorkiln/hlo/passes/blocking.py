"""Runs the fusions around a row reduction block by block, so that what they hand on stays in the nearest cache.

Softmax and layer normalisation are several fusions, since each reduction must end before its result is used.
Within a `map` they make one pass over memory, and the threads meet once.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from tensorkiln import hlo
from tensorkiln.hlo import Computation, Instruction, Opcode, Shape, TensorType, Value
from tensorkiln.hlo.opcodes import ELEMENTWISE
from tensorkiln.hlo.passes.control_flow import in_every_region
from tensorkiln.hlo.passes.grouping import replace_groups
from tensorkiln.hlo.passes.patterns import without_reshapes

_BLOCK_BYTES = 8 << 10
_MIN_BLOCK_BYTES = 256
_MAX_BLOCK_BYTES = 32 << 10
_MAX_FUSIONS = 12


class _Block(NamedTuple):
    """A fusion's body for one block, and whether it takes a block of each operand or the whole."""

    body: Computation
    mapped: tuple[bool, ...]


def _block_shape(shape: Shape, count: int) -> Shape | None:
    """The shape of each of `count` consecutive parts, if they have one."""
    for axis, size in enumerate(shape):
        if size % count == 0:
            return (*[1] * axis, size // count, *shape[axis + 1 :])
        if count % size:
            break
        count //= size
    return None


def _split_operands(x: Instruction, count: int) -> list[bool] | None:
    """Which operands a block of `x` needs only a block of. None if it cannot be computed block by block."""
    block = _block_shape(x.shape, count)
    if block is None:
        return None
    last = max(axis for axis in range(x.rank) if block[axis] != x.shape[axis])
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
    return None


def _for_one_block(fusion: Instruction, count: int) -> _Block | None:
    if fusion.opcode is not Opcode.FUSION or not isinstance(fusion.type, TensorType):
        return None
    body, is_split = fusion.body, {fusion.body.results[0]: True}
    for x in reversed(body.instructions):
        needs = _split_operands(x, count) if is_split[x] else [False] * len(x.operands)
        if needs is None or any(is_split.setdefault(y, need) != need for y, need in zip(x.operands, needs)):
            return None
    if any(x.opcode is Opcode.FUSION for x in body.instructions):
        return None
    new: dict[Value, Value] = {}
    for x in body.instructions:
        attrs = {}
        if is_split[x] and x.attrs.keys() & {"type", "sizes"}:
            shape = _block_shape(x.shape, count) or ()
            attrs = {"sizes": shape} if "sizes" in x.attrs else {"type": TensorType(x.dtype, shape)}
        new[x] = x.replace([new[y] for y in x.operands], **attrs)
    block = Computation([new[x] for x in body.parameters], [new[body.results[0]]])
    return _Block(block, tuple(is_split[x] for x in body.parameters))


def _block_counts(fusion: Instruction) -> Iterator[int]:
    """Into how many blocks a fusion that reduces rows might be cut, the best first."""
    if fusion.opcode is not Opcode.FUSION or not isinstance(fusion.type, TensorType):
        return
    for x in fusion.body.instructions:
        if x.opcode is Opcode.REDUCE and x.operands[0].type.nbytes >= 2 * _BLOCK_BYTES:
            row_bytes = x.operands[0].type.nbytes // x.size
            for rows in range(max(_BLOCK_BYTES // row_bytes, 1), 0, -1):
                if x.size % rows == 0 and x.size > rows and _MIN_BLOCK_BYTES <= rows * row_bytes <= _MAX_BLOCK_BYTES:
                    yield x.size // rows


def _is_consistent(blocks: dict[Instruction, _Block], count: int) -> bool:
    return all(x.type.nbytes <= count * _MAX_BLOCK_BYTES for x in blocks) and all(
        is_mapped or without_reshapes(operand) not in blocks
        for x, block in blocks.items()
        for operand, is_mapped in zip(x.operands, block.mapped)
    )


def _grow(
    order: Sequence[Instruction], seed: int, count: int, taken: Container[Instruction]
) -> dict[Instruction, _Block]:
    """The run of fusions around `seed` that split alike. Being consecutive, they can merge without making a cycle."""
    blocks: dict[Instruction, _Block] = {}
    for positions in (range(seed, len(order)), range(seed - 1, -1, -1)):
        for x in map(order.__getitem__, positions):
            block = None if x in taken or len(blocks) == _MAX_FUSIONS else _for_one_block(x, count)
            if block is None:
                break
            grown = {**blocks, x: block} if positions.step > 0 else {x: block, **blocks}
            if not _is_consistent(grown, count):
                break
            blocks = grown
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
        body, mapped = blocks[x]
        operands = []
        for operand, parameter, is_mapped in zip(map(without_reshapes, x.operands), body.parameters, mapped):
            source = inner.get(operand) or inputs.setdefault((operand, is_mapped), hlo.parameter(parameter.type))
            operands.append(hlo.reshape(source, parameter.shape))
        inner[x] = x.replace(operands, body=body)
    body, count = Computation(inputs.values(), [inner[x] for x in outputs]), members[0].size // inner[members[0]].size
    return Instruction(
        Opcode.MAP, [new[x] for x, _ in inputs], body=body, count=count, mapped=tuple(x[1] for x in inputs)
    )


@in_every_region
def block_rows(computation: Computation) -> Computation:
    order = [x for x in computation.instructions if x.opcode not in (Opcode.PARAMETER, Opcode.CONSTANT, Opcode.RESHAPE)]
    runs: list[list[Instruction]] = []
    taken: dict[Instruction, _Block] = {}
    for position, seed in enumerate(order):
        for count in () if seed in taken else _block_counts(seed):
            if len(blocks := _grow(order, position, count, taken)) > 1:
                runs.append(list(blocks))
                taken.update(blocks)
                break
    return replace_groups(computation, runs, partial(_join, taken))
