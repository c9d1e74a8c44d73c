"""Runs a chain of fusions block of rows by block of rows, so that what they hand on stays in the nearest cache.

Softmax, a layer norm or a stack of small dense layers is several fusions, since each needs whole rows of the one
before. Within a `map` they make one pass over memory, and the threads meet once.
"""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tensorkiln import hlo
from tensorkiln.hlo import Computation, Instruction, Shape, TensorType, Value
from tensorkiln.hlo.contractions import Contraction, Layout
from tensorkiln.hlo.ir import Broadcast, Constant, Elementwise, Parameter, Reshape
from tensorkiln.hlo.passes.control_flow import in_every_region
from tensorkiln.hlo.passes.grouping import replace_groups
from tensorkiln.hlo.passes.patterns import without_reshapes
from tensorkiln.hlo.primitives import Iota, Reduce
from tensorkiln.hlo.sizes import Dim, ceil_divide, even_piece, exact_quotient, fixed_factor, hint, maximum, product
from tensorkiln.hlo.structure import Fusion, Map

_BLOCK_BYTES = 8 << 10
_MAX_BLOCK_BYTES = 32 << 10
_MAX_FUSIONS = 32
# Every block reads all of a product's right side, so that must stay in L2, and meet enough rows.
_MAX_RIGHT_BYTES = 64 << 10
_PRODUCT_ROWS = range(4, 49)
_MAX_MULTIPLICATIONS = 4 << 20  # a larger product does as well by itself


class _Cut(NamedTuple):
    """Tensors are seen as `rows` equal parts, of which a block has `height`."""

    rows: Dim
    height: Dim

    def last_axis(self, shape: Shape) -> int | None:
        """The last of the leading axes that the rows run along, if they divide this shape."""
        rest = self.rows
        for axis, size in enumerate(shape):
            if exact_quotient(size, rest) is not None:
                return axis
            if (inner := exact_quotient(rest, size)) is None:
                break
            rest = inner
        return None

    def block(self, shape: Shape) -> Shape:
        axis = self.last_axis(shape)
        assert axis is not None
        return (*[1] * axis, product(shape[: axis + 1]) // self.rows * self.height, *shape[axis + 1 :])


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
    if isinstance(x, Elementwise | Reshape | Parameter):
        return [True] * len(x.operands)
    match x:
        case Broadcast():
            inherited = {axis in x.axes for axis in range(last + 1) if x.shape[axis] != 1}
            return [inherited.pop()] if len(inherited) == 1 else None
        case Reduce() if min(x.axes, default=math.inf) > last:
            return [True, False]
        case Iota() if x.axis > last:
            return []
        case Contraction(window=None) if x.shape[:-1] == (cut.rows,) and hint(cut.height) in _PRODUCT_ROWS:
            is_whole = x.left.is_dense and x.left.size == x.operands[0].size
            is_small = hint(x.right.size) * x.dtype.itemsize <= _MAX_RIGHT_BYTES
            is_brief = hint(x.multiplications) <= _MAX_MULTIPLICATIONS
            return [i == 0 for i in range(len(x.operands))] if is_whole and is_small and is_brief else None
    return None


def _for_one_block(fusion: Instruction, cut: _Cut) -> _Block | None:
    if not isinstance(fusion, Fusion) or not isinstance(fusion.type, TensorType):
        return None
    body, is_split = fusion.body, {fusion.body.results[0]: True}
    for x in reversed(body.instructions):
        needs = _split_operands(x, cut) if is_split.setdefault(x, False) else [False] * len(x.operands)
        if needs is None or any(is_split.setdefault(y, need) != need for y, need in zip(x.operands, needs)):
            return None
    new: dict[Value, Value] = {}
    for x in body.instructions:
        operands = tuple(new[y] for y in x.operands)
        new[x] = _narrowed(x, operands, cut) if is_split[x] else x.with_operands(operands)
    block = Computation([new[x] for x in body.parameters], [new[body.results[0]]])
    return _Block(cut, block, tuple(is_split[x] for x in body.parameters))


def _narrowed(x: Instruction, operands: tuple[Value, ...], cut: _Cut) -> Instruction:
    match x:
        case Broadcast() | Reshape():
            return replace(x, operands=operands, sizes=cut.block(x.shape))
        case Parameter() | Iota():
            return replace(x, declared=TensorType(x.dtype, cut.block(x.shape)))
        case Contraction():
            return replace(x, operands=operands, left=Layout.dense(cut.block(x.left.shape)))
    return x.with_operands(operands)


def _natural_cut(fusion: Instruction) -> _Cut | None:
    """Chooses how to cut a fusion that needs whole rows: into blocks of about one size."""
    if not isinstance(fusion, Fusion) or not isinstance(fusion.type, TensorType):
        return None
    for x in fusion.body.instructions:
        if isinstance(x, Reduce) and hint(x.operands[0].nbytes) >= 2 * _BLOCK_BYTES:
            rows, most = x.size, _BLOCK_BYTES // (x.operands[0].nbytes // x.size)
        elif isinstance(x, Contraction) and x.rank == 2:
            widest = hint(maximum(x.columns, x.depth)) * x.dtype.itemsize
            rows, most = x.rows, min(_MAX_BLOCK_BYTES // widest // 2, _PRODUCT_ROWS[-1])
        else:
            continue
        return _Cut(rows, _height(rows, maximum(most, 1))) if hint(rows) > 1 else None
    return None


def _height(rows: Dim, most: Dim) -> Dim:
    """Makes at least two blocks, with a fixed height if the rows come in large enough multiples."""
    unit = fixed_factor(rows)
    if isinstance(most, int) and (unit >= most or isinstance(rows, int)):
        return ceil_divide(unit, max(ceil_divide(unit, most), 2))
    return even_piece(rows, most)


def _fits(x: Instruction, block: _Block, others: Mapping[Instruction, _Block]) -> bool:
    """Whether `x` may join `others`: what they hand each other must be only a block."""
    members = {**others, x: block}
    return hint(block.body.results[0].nbytes) <= _MAX_BLOCK_BYTES and all(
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
        inner[x] = x.with_computations([body], operands)
    body, mapped = Computation(inputs.values(), [inner[x] for x in outputs]), tuple(flag for _, flag in inputs)
    return Map(tuple(new[x] for x, _ in inputs), body, mapped, cut.rows, cut.height)


@in_every_region
def block_rows(computation: Computation) -> Computation:
    order = [x for x in computation.instructions if not isinstance(x, Parameter | Constant | Reshape)]
    runs: list[list[Instruction]] = []
    taken: dict[Instruction, _Block] = {}
    for position, seed in enumerate(order):
        cut = None if seed in taken else _natural_cut(seed)
        if cut and len(blocks := _grow(order, position, cut, taken)) > 1:
            runs.append(list(blocks))
            taken.update(blocks)
    return replace_groups(computation, runs, partial(_join, taken))
