"""Chains in which a row of each result needs only that row of the one before: attention, dense layers, and Winograd."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import NamedTuple

from tensorkiln.backends.cpu.kernels import winograd
from tensorkiln.backends.cpu.kernels.chains.links import (
    BY_ROWS,
    contraction_of,
    feeds,
    only_user,
    operands_of,
    product_of,
)
from tensorkiln.backends.cpu.kernels.kernel import MAX_WINDOW_BYTES, Kernel, Phase
from tensorkiln.backends.cpu.kernels.maps import KernelFor, map_kernel
from tensorkiln.backends.cpu.kernels.matmul import product_phase
from tensorkiln.backends.cpu.kernels.winograd import WinogradInput, WinogradOutput
from tensorkiln.codegen import loops as k
from tensorkiln.codegen import storage
from tensorkiln.codegen.indexing import Bound
from tensorkiln.hlo import Computation, Instruction, TensorType, Value
from tensorkiln.hlo.contractions import Contraction
from tensorkiln.hlo.sizes import Dim, at_most, ceil_divide, even_piece, fixed_factor, hint, is_fixed
from tensorkiln.hlo.structure import Group, Map
from tensorkiln.support.target import Target

_MIN_HEIGHT, _MAX_HEIGHT = 24, 96
_MIN_TURNS = 8  # for the threads to share
_MIN_OPEN_TURNS = 4  # in the smallest call
_MAX_MEMBERS = 6


class _Cut(NamedTuple):
    """Each tensor is `batch` times `rows` rows, of which a turn does `height`."""

    batch: Dim
    rows: Dim
    height: int

    @property
    def turns(self) -> Dim:
        return self.batch * ceil_divide(self.rows, self.height)

    def first_row(self, turn: k.Number) -> k.Number:
        each = ceil_divide(self.rows, self.height)
        return turn // each * self.rows + k.minimum(turn % each * self.height, self.rows - self.height)

    def row_size(self, x: Value) -> Dim:
        return x.size // (self.batch * self.rows)


def _dot_in(x: Value) -> Contraction | None:
    found = contraction_of(x, *BY_ROWS)
    return found if found and found.window is None else None


def _cut(members: Sequence[Instruction], target: Target) -> _Cut:
    if (dot := _dot_in(members[0])) is None:
        first = product_of(members[0])
        assert isinstance(first, WinogradInput)
        return _Cut(first.shape[0], 1, 1)
    row_bytes = hint(sum(x.nbytes for x in members[:-1])) // hint(dot.batch * dot.rows)
    most = max(min(target.l2_bytes // 4 // max(row_bytes, 1), _MAX_HEIGHT), _MIN_HEIGHT)
    # Open rows come in multiples of their fixed factor, so there are never fewer than a turn does.
    return _Cut(dot.batch, dot.rows, even_piece(fixed_factor(dot.rows), most))


def _may_follow(members: Sequence[Instruction], x: Instruction, computation: Computation, target: Target) -> bool:
    """Tells whether `x` reads the last member's result row by row, and the chain gains by it."""
    cut, link, dot = _cut([*members, x], target), members[-1], _dot_in(x)
    if isinstance(x, Map) and isinstance(x.type, TensorType):
        fits = x.rows == cut.batch * cut.rows and x.mapped[operands_of(x).index(link)] and at_most(x.height, cut.height)
    else:
        fits = bool(dot and feeds(link, x, computation) and dot.rows == cut.rows and cut.row_size(link) == dot.depth)
    least_turns = fixed_factor(cut.batch) * ceil_divide(fixed_factor(cut.rows), cut.height)
    if (
        not fits
        or hint(link.nbytes) <= target.l2_bytes // 2
        or (cut.height < _MIN_HEIGHT // 2 and not is_fixed(cut.rows))
    ):
        return False
    if least_turns < (_MIN_TURNS if is_fixed(cut.turns) else _MIN_OPEN_TURNS):
        return False
    if not all(at_most(y.height, cut.height) for y in members if isinstance(y, Map)):
        return False
    # Each turn reads all the right sides, which must cost less than the windows save.
    windows = cut.height * sum(hint(cut.row_size(y)) * y.dtype.itemsize for y in members)
    rights = sum(hint(y.depth * y.columns) * y.dtype.itemsize for y in map(_dot_in, (*members, x)) if y)
    return windows <= MAX_WINDOW_BYTES and rights <= max(target.l2_bytes // 2, 4 * windows)


def _winograd_steps(first: Instruction, computation: Computation) -> list[Instruction]:
    middle = only_user(first, computation)
    last = middle and only_user(middle, computation)
    return (
        [first, middle, last]
        if middle and last and _dot_in(middle) and isinstance(product_of(last), WinogradOutput)
        else []
    )


def chain_from(
    first: Instruction, computation: Computation, taken: Container[Value], target: Target
) -> list[Instruction]:
    if isinstance(transform := product_of(first), WinogradInput):
        return _winograd_steps(first, computation) if transform.shape[0] != 1 else []
    members = [first] if _dot_in(first) else []
    while 0 < len(members) < _MAX_MEMBERS and (x := only_user(members[-1], computation)):
        if x in taken or not _may_follow(members, x, computation, target):
            break
        members.append(x)
    return members


def kernel(parameters: Sequence[Value], members: Sequence[Group], target: Target, kernel_for: KernelFor) -> Kernel:
    cut = _cut(members, target)

    def member_kernel(x: Group) -> Kernel:
        match product_of(x):
            case WinogradInput() as it:
                return Kernel([winograd.input_phase(x.body, it, target)])
            case WinogradOutput() as it:
                return Kernel([winograd.output_phase(x.body, it, target)])
            case Contraction() as it:
                return Kernel([product_phase(x.body, it, target, None if cut.rows == 1 else cut.height)])
        assert isinstance(x, Map)
        return map_kernel(x, target, kernel_for, cut.height)

    kernels = {x: member_kernel(x) for x in members}

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        places: dict[Value, k.Pointer] = dict(zip([*parameters, members[-1]], buffers))
        windows = {x: k.thread_array(storage.memory_dtype(x.dtype), cut.height * cut.row_size(x)) for x in members[:-1]}
        for turn in k.loop(begin, end):
            first = cut.first_row(turn)
            places.update({x: window + first * -cut.row_size(x) for x, window in windows.items()})
            for x in members:
                (phase,), tensors = kernels[x].phases, [*operands_of(x), x]
                if isinstance(x, Map):
                    moves = [cut.row_size(y) * is_mapped for y, is_mapped in zip(tensors, [*x.mapped, True])]
                    phase.emit([places[y] + first * move for y, move in zip(tensors, moves)], 0, phase.tasks)
                else:
                    tasks = phase.tasks // cut.turns
                    phase.emit([places[y] for y in tensors], turn * tasks, (turn + 1) * tasks)

    cycles = sum(kernels[x].phases[0].cycles * (hint(cut.turns) if isinstance(x, Map) else 1) for x in members)
    return Kernel(
        [Phase(cut.turns, cycles, emit, members[0].size)], callees=[x for its in kernels.values() for x in its.callees]
    )
