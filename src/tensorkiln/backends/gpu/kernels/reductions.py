"""Many elements to one, by one thread, by a team of threads, or by several teams and a second phase."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tensorkiln.backends.gpu.kernels.fusions import Fusion, operations
from tensorkiln.backends.gpu.kernels.phases import (
    ENOUGH_THREADS,
    GROUP_SIZE,
    SMALL_OPERATIONS,
    Groups,
    Kernel,
    Phase,
    Pointers,
    Target,
    Tasks,
    Threads,
    if_below,
    index_of,
)
from tensorkiln.codegen import elementwise, indexing, storage
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.elements import reduced_run
from tensorkiln.codegen.indexing import Index, unravel
from tensorkiln.codegen.loops import groups
from tensorkiln.dtypes import FLOATS, DType
from tensorkiln.hlo import Computation, Instruction, Opcode, TensorType
from tensorkiln.hlo.sizes import ceil_divide, power_of_two

Values = Sequence[k.Number]

_WARP = 32
_SHORT = 16  # One thread takes this many steps sooner than a team could meet.
_LEAST_STEPS = 4  # for a member of a team
_MAX_STEPS = 1024
_BLOCK_STEPS = 64  # The error of a running sum grows with its number of terms.
_FAN_IN = 16
_MAX_GROUP_BYTES = 32 << 10


@dataclass(frozen=True)
class Reduction:
    """Each of `outputs` combines `count` elements, in an order that depends only on these numbers."""

    body: Computation
    target: Target
    outputs: int
    count: int
    run: int  # how many of an output's elements are adjacent in memory
    operations: int  # for each element
    dtypes: Sequence[DType]  # of the totals, in registers
    identities: Callable[[Fusion], Values]
    add: Callable[[Fusion, Values, Index, Index], Values]  # the totals, with an element of an output added
    combine: Callable[[Values, Values], Values]
    finish: Callable[[Fusion, Index, Values], None]

    def totals(self, fusion: Fusion, output: Index, first: k.Operand, stride: int) -> Values:
        """Combines every `stride`-th element from `first` on. Floats go in blocks, and blocks of blocks."""

        def block(start: k.Operand, stop: k.Operand, step: int) -> Values:
            totals = list(map(k.Variable, self.identities(fusion)))
            for at in k.loop(start, stop, step):
                with fusion.scope(None):
                    if step == stride:
                        _assign(totals, self.add(fusion, _values(totals), output, indexing.symbol(at, self.count)))
                    else:
                        inner = block(at, k.minimum(at + step, self.count), step // _BLOCK_STEPS)
                        _assign(totals, self.combine(_values(totals), inner))
            return _values(totals)

        step = stride
        while step * _BLOCK_STEPS < self.count and any(dtype in FLOATS for dtype in self.dtypes):
            step *= _BLOCK_STEPS
        return block(first, self.count, step)


def _values(variables: Sequence[k.Variable]) -> Values:
    return [variable.value for variable in variables]


def _assign(variables: Sequence[k.Variable], values: Values) -> None:
    for variable, value in zip(variables, values):
        variable.value = value


def _kept(value: k.Number) -> k.Number:
    return k.convert(value, storage.memory_dtype(value.dtype))


def _alone(it: Reduction) -> Tasks:
    def emit(pointers: Pointers, threads: Threads) -> None:
        fusion = Fusion(it.body, pointers, it.target)
        for output in threads.each(it.outputs):
            it.finish(fusion, output, it.totals(fusion, output, 0, 1))

    return Tasks(it.outputs, it.count * it.operations, emit)


def _in_teams(it: Reduction, team: int, splits: int) -> Groups:
    """`splits` teams take each output. If that is more than one, their totals go to the scratch memory."""
    across = GROUP_SIZE // team
    blocks = ceil_divide(it.outputs, across)

    def emit(pointers: Pointers, group: k.Number, thread: Index) -> None:
        fusion = Fusion(it.body, pointers, it.target)
        block, split = unravel(index_of(group, blocks * splits), (blocks, splits))
        # Neighbouring threads read neighbouring elements. `gap` is how far apart the members of a team are.
        if it.run > 1:
            (which, member), gap = unravel(thread, (across, team)), 1
        else:
            (member, which), gap = unravel(thread, (team, across)), across
        shared = [groups.group_array(storage.memory_dtype(dtype), GROUP_SIZE) for dtype in it.dtypes]

        def put(values: Values) -> None:
            for array, value in zip(shared, values):
                array[thread.emit()] = _kept(value)

        def gathered(count: int, stride: int) -> Values:
            def get(step: k.Operand) -> Values:
                return [k.convert(x[thread.emit() + step * (stride * gap)], d) for x, d in zip(shared, it.dtypes)]

            totals = list(map(k.Variable, get(0)))
            for step in k.loop(1, count):
                _assign(totals, it.combine(_values(totals), get(step)))
            return _values(totals)

        for output in if_below(block * across + which, it.outputs):
            put(it.totals(fusion, output, (split * team + member).emit(), team * splits))
        groups.barrier()
        left = team // _FAN_IN if team > _FAN_IN else team
        if left < team:
            for _ in if_below(block * across + which, it.outputs):
                with k.when(member.emit() < left):
                    put(gathered(_FAN_IN, left))
            groups.barrier()
        for output in if_below(block * across + which, it.outputs):
            with k.when(member.emit().eq(0)):
                if splits == 1:
                    it.finish(fusion, output, gathered(left, 1))
                else:
                    for pointer, value in zip(fusion.scratch, gathered(left, 1)):
                        pointer[(split * it.outputs + output).emit()] = _kept(value)

    return Groups(GROUP_SIZE, [(blocks * splits,)], emit)


def of_partial_totals(it: Reduction, splits: int) -> Reduction:
    """What is left to do once the scratch memory has `splits` totals for each output."""

    def add(fusion: Fusion, totals: Values, output: Index, split: Index) -> Values:
        at = (split * it.outputs + output).emit()
        return it.combine(totals, [k.convert(pointer[at], dtype) for pointer, dtype in zip(fusion.scratch, it.dtypes)])

    return replace(it, count=splits, run=1, operations=2, add=add)


def partial_totals(it: Reduction, splits: int) -> list[TensorType]:
    return [TensorType(storage.memory_dtype(dtype), (splits, it.outputs)) for dtype in it.dtypes]


def _team_size(it: Reduction) -> int:
    fits = GROUP_SIZE * sum(dtype.itemsize for dtype in it.dtypes) <= _MAX_GROUP_BYTES
    if it.count <= _SHORT or _alone(it).serial_operations <= SMALL_OPERATIONS or not fits:
        return 1
    wanted = power_of_two(max(ceil_divide(2 * ENOUGH_THREADS, it.outputs), ceil_divide(it.count, _MAX_STEPS)))
    useful = power_of_two(ceil_divide(it.count, _LEAST_STEPS))
    if it.run > 1:
        return min(max(wanted, min(power_of_two(it.run), _WARP)), useful, GROUP_SIZE)
    return min(wanted, useful, GROUP_SIZE // min(power_of_two(it.outputs), _WARP))


def single_phase(it: Reduction) -> Phase:
    return _alone(it) if (team := _team_size(it)) == 1 else _in_teams(it, team, 1)


def reduction_kernel(it: Reduction) -> Kernel:
    team = _team_size(it)
    steps = ceil_divide(it.count, team)
    splits = max(min(2 * ENOUGH_THREADS // (team * it.outputs), steps // _SHORT), ceil_divide(steps, _MAX_STEPS))
    if team == 1 or splits == 1:
        return Kernel([single_phase(it)])
    return Kernel(
        [_in_teams(it, team, splits), single_phase(of_partial_totals(it, splits))], partial_totals(it, splits)
    )


def reduce_kernel(body: Computation, reduce: Instruction, target: Target) -> Kernel:
    """The kernel of a fusion that has a reduce, and perhaps elementwise work on its result."""
    xs, identities = reduce.operands[: len(reduce.operands) // 2], reduce.operands[len(reduce.operands) // 2 :]
    shape = xs[0].shape
    sizes = [shape[axis] for axis in reduce.axes]
    kept_sizes = [size for axis, size in enumerate(shape) if axis not in reduce.axes]

    def combine(totals: Values, elements: Values) -> Values:
        return elementwise.apply_function(reduce.reducer, [*totals, *elements])

    def add(fusion: Fusion, totals: Values, output: Index, step: Index) -> Values:
        kept, reduced = iter(unravel(output, kept_sizes)), iter(unravel(step, sizes))
        position = tuple(next(reduced if axis in reduce.axes else kept) for axis in range(len(shape)))
        return combine(totals, [fusion(x, position) for x in xs])

    def finish(fusion: Fusion, output: Index, totals: Values) -> None:
        if body.results[0].opcode is Opcode.GET:
            fusion.write([(output, [totals[result.index] for result in body.results])])
        else:
            fusion.write([(output, fusion.results_at(output, {reduce: totals[0]}))])

    return reduction_kernel(
        Reduction(
            body,
            target,
            outputs=math.prod(kept_sizes),
            count=math.prod(sizes),
            run=reduced_run(reduce),
            operations=operations(xs) + len(reduce.reducer.instructions) - 2 * len(xs),
            dtypes=[storage.register_dtype(x.dtype) for x in xs],
            identities=lambda fusion: [fusion(x, ()) for x in identities],
            add=add,
            combine=combine,
            finish=finish,
        )
    )
