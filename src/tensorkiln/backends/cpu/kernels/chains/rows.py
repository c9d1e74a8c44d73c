"""Chains in which a row of each result needs only that row of the one before: attention, dense layers, and Winograd."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import NamedTuple

from tensorkiln.backends.cpu.kernels import winograd
from tensorkiln.backends.cpu.kernels.blocks import KernelFor, map_kernel
from tensorkiln.backends.cpu.kernels.chains.links import TILED, arithmetic_of, feeds, kind_of, only_user, operands_of
from tensorkiln.backends.cpu.kernels.kernel import MAX_WINDOW_BYTES, Kernel, Phase
from tensorkiln.backends.cpu.kernels.matmul import product_kernel
from tensorkiln.codegen import loops as k
from tensorkiln.codegen import storage
from tensorkiln.codegen.products import product_in
from tensorkiln.hlo import Computation, Instruction, Opcode, TensorType, Value
from tensorkiln.hlo.sizes import ceil_divide, even_piece
from tensorkiln.support.target import Target

_MIN_HEIGHT, _MAX_HEIGHT = 24, 96
_MIN_TURNS = 8  # for the threads to share
_MAX_MEMBERS = 6


class _Cut(NamedTuple):
    """Each tensor is `batch` times `rows` rows, of which a turn does `height`."""

    batch: int
    rows: int
    height: int

    @property
    def turns(self) -> int:
        return self.batch * ceil_divide(self.rows, self.height)

    def first_row(self, turn: k.Number) -> k.Number:
        each = self.turns // self.batch
        return turn // each * self.rows + k.minimum(turn % each * self.height, self.rows - self.height)

    def row_size(self, x: Value) -> int:
        return x.size // (self.batch * self.rows)


def _is_dot(x: Value) -> bool:
    return kind_of(x) in TILED and arithmetic_of(x).opcode is Opcode.DOT


def _cut(members: Sequence[Instruction], target: Target) -> _Cut:
    if kind_of(members[0]) == "winograd-input":
        return _Cut(product_in(members[0].body).shape[0], 1, 1)
    dot = arithmetic_of(members[0])
    total, rows = dot.size // dot.shape[-1], dot.shape[-2]
    row_bytes = sum(x.type.nbytes for x in members[:-1]) // total
    most = max(min(target.l2_bytes // 4 // row_bytes, _MAX_HEIGHT), _MIN_HEIGHT)
    return _Cut(total // rows, rows, even_piece(rows, most))


def _may_follow(members: Sequence[Instruction], x: Instruction, computation: Computation, target: Target) -> bool:
    """Whether `x` reads the last member's result row by row, and the chain gains by it."""
    cut, link = _cut([*members, x], target), members[-1]
    if x.opcode is Opcode.MAP and isinstance(x.type, TensorType):
        fits = x.rows == cut.batch * cut.rows and x.mapped[operands_of(x).index(link)]
    else:
        fits = _is_dot(x) and feeds(link, x, computation) and arithmetic_of(x).shape[-2] == cut.rows
        fits = fits and cut.row_size(link) == arithmetic_of(x).operands[0].shape[-1]
    least_height = max((y.height for y in (*members, x) if y.opcode is Opcode.MAP), default=1)
    if not fits or link.type.nbytes <= target.l2_bytes // 2 or cut.turns < _MIN_TURNS or cut.height < least_height:
        return False
    # Each turn reads all the right sides, which must cost less than the windows save.
    windows = cut.height * sum(cut.row_size(y) * y.dtype.itemsize for y in members)
    rights = sum(arithmetic_of(y).operands[1].type.nbytes for y in (*members, x) if _is_dot(y)) // cut.batch
    return windows <= MAX_WINDOW_BYTES and rights <= max(target.l2_bytes // 2, 4 * windows)


def _winograd_steps(first: Instruction, computation: Computation) -> list[Instruction]:
    steps = [first]
    for kind in ("packed", "winograd-output"):
        following = only_user(steps[-1], computation)
        if following is None or kind_of(following) != kind:
            return []
        steps.append(following)
    return steps if product_in(first.body).shape[0] > 1 else []


def chain_from(
    first: Instruction, computation: Computation, taken: Container[Value], target: Target
) -> list[Instruction]:
    if kind_of(first) == "winograd-input":
        return _winograd_steps(first, computation)
    members = [first] if _is_dot(first) else []
    while 0 < len(members) < _MAX_MEMBERS and (x := only_user(members[-1], computation)):
        if x in taken or not _may_follow(members, x, computation, target):
            break
        members.append(x)
    return members


def kernel(
    parameters: Sequence[Value], members: Sequence[Instruction], target: Target, kernel_for: KernelFor
) -> Kernel:
    cut = _cut(members, target)

    def member_kernel(x: Instruction) -> Kernel:
        match kind_of(x):
            case None:
                return map_kernel(x, target, kernel_for, cut.height)
            case "winograd-input":
                return winograd.input_kernel(x.body, target)
            case "winograd-output":
                return winograd.output_kernel(x.body, target)
        return product_kernel(x.body, target, cut.height if cut.rows > 1 else None)

    kernels = {x: member_kernel(x) for x in members}

    def emit(buffers: Sequence[k.Pointer], begin: k.Operand, end: k.Operand) -> None:
        places: dict[Value, k.Pointer] = dict(zip([*parameters, members[-1]], buffers))
        windows = {x: k.thread_array(storage.memory_dtype(x.dtype), cut.height * cut.row_size(x)) for x in members[:-1]}
        for turn in k.loop(begin, end):
            first = cut.first_row(turn)
            places.update({x: window + first * -cut.row_size(x) for x, window in windows.items()})
            for x in members:
                (phase,), tensors = kernels[x].phases, [*operands_of(x), x]
                if x.opcode is Opcode.MAP:
                    moves = [cut.row_size(y) * is_mapped for y, is_mapped in zip(tensors, [*x.mapped, True])]
                    phase.emit([places[y] + first * move for y, move in zip(tensors, moves)], 0, phase.tasks)
                else:
                    tasks = phase.tasks // cut.turns
                    phase.emit([places[y] for y in tensors], turn * tasks, (turn + 1) * tasks)

    cycles = sum(kernels[x].phases[0].cycles * (cut.turns if x.opcode is Opcode.MAP else 1) for x in members)
    return Kernel([Phase(cut.turns, cycles, emit)], callees=[x for its in kernels.values() for x in its.callees])
