"""Many elements to one, by one thread, by a team of threads, or by several teams and a second phase."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from tensorkiln.backends.gpu.kernels.fusions import FusionElements, operations, selected
from tensorkiln.backends.gpu.kernels.phases import (
    ENOUGH_THREADS,
    GROUP_SIZE,
    SMALL_OPERATIONS,
    Capabilities,
    Groups,
    Kernel,
    Phase,
    Pointers,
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
from tensorkiln.hlo import Computation, TensorType
from tensorkiln.hlo.ir import Get
from tensorkiln.hlo.primitives import Reduce
from tensorkiln.hlo.sizes import ceil_divide, fixed_shape, power_of_two
from tensorkiln.support.records import dataclass

Values = Sequence[k.Number]

_WARP = 32
_SHORT = 16  # One thread takes this many steps sooner than a team could meet.
_LEAST_STEPS = 4  # for a member of a team
_MAX_STEPS = 1024
_BLOCK_STEPS = 64  # The error of a running sum grows with its number of terms.
_FAN_IN = 16
_MAX_GROUP_BYTES = 32 << 10


@dataclass(frozen=True)
class Accumulation:
    """Each of `outputs` combines `count` elements, in an order that depends only on these numbers."""

    body: Computation
    capabilities: Capabilities
    outputs: int
    count: int
    run: int  # how many of an output's elements are adjacent in memory
    operations: int  # for each element
    dtypes: Sequence[DType]  # of the totals, in registers
    identities: Callable[[FusionElements], Values]
    add: Callable[[FusionElements, Values, Index, Index], Values]  # the totals, with an element of an output added
    combine: Callable[[Values, Values], Values]
    finish: Callable[[FusionElements, Index, Values], None]

    def totals(self, fusion: FusionElements, output: Index, first: k.Operand, stride: int) -> Values:
        """Combines every `stride`-th element from `first` on. Floats go in blocks, and blocks of blocks."""

        def block(start: k.Operand, stop: k.Operand, step: int) -> Values:
            totals = [k.Variable(x) for x in self.identities(fusion)]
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


def _values(variables: Sequence[k.NumberVariable]) -> Values:
    return [variable.value for variable in variables]


def _assign(variables: Sequence[k.NumberVariable], values: Values) -> None:
    for variable, value in zip(variables, values):
        variable.value = value


def _kept(value: k.Number) -> k.Number:
    return k.convert(value, storage.memory_dtype(value.dtype))


def _alone(it: Accumulation) -> Tasks:
    def emit(pointers: Pointers, threads: Threads) -> None:
        fusion = FusionElements(it.body, pointers, it.capabilities)
        for output in threads.each(it.outputs):
            it.finish(fusion, output, it.totals(fusion, output, 0, 1))

    return Tasks(it.outputs, it.count * it.operations, emit)


def _in_teams(it: Accumulation, team: int, splits: int) -> Groups:
    """Gives each output to `splits` teams. If that is more than one, their totals go to the scratch memory."""
    across = GROUP_SIZE // team
    blocks = ceil_divide(it.outputs, across)

    def emit(pointers: Pointers, group: k.Number, thread: Index) -> None:
        fusion = FusionElements(it.body, pointers, it.capabilities)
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
            def get(step: int | k.Number) -> Values:
                return [k.convert(x[thread.emit() + step * (stride * gap)], d) for x, d in zip(shared, it.dtypes)]

            totals = [k.Variable(x) for x in get(0)]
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


def of_partial_totals(it: Accumulation, splits: int) -> Accumulation:
    """Describes what is left to do once the scratch memory has `splits` totals for each output."""

    def add(fusion: FusionElements, totals: Values, output: Index, split: Index) -> Values:
        at = (split * it.outputs + output).emit()
        return it.combine(totals, [k.convert(pointer[at], dtype) for pointer, dtype in zip(fusion.scratch, it.dtypes)])

    return replace(it, count=splits, run=1, operations=2, add=add)


def partial_totals(it: Accumulation, splits: int) -> list[TensorType]:
    return [TensorType(storage.memory_dtype(dtype), (splits, it.outputs)) for dtype in it.dtypes]


def _team_size(it: Accumulation) -> int:
    fits = GROUP_SIZE * sum(dtype.itemsize for dtype in it.dtypes) <= _MAX_GROUP_BYTES
    if it.count <= _SHORT or _alone(it).serial_operations <= SMALL_OPERATIONS or not fits:
        return 1
    wanted = power_of_two(max(ceil_divide(2 * ENOUGH_THREADS, it.outputs), ceil_divide(it.count, _MAX_STEPS)))
    useful = power_of_two(ceil_divide(it.count, _LEAST_STEPS))
    if it.run > 1:
        return min(max(wanted, min(power_of_two(it.run), _WARP)), useful, GROUP_SIZE)
    return min(wanted, useful, GROUP_SIZE // min(power_of_two(it.outputs), _WARP))


def single_phase(it: Accumulation) -> Phase:
    return _alone(it) if (team := _team_size(it)) == 1 else _in_teams(it, team, 1)


def reduction_kernel(it: Accumulation) -> Kernel:
    team = _team_size(it)
    steps = ceil_divide(it.count, team)
    splits = max(min(2 * ENOUGH_THREADS // (team * it.outputs), steps // _SHORT), ceil_divide(steps, _MAX_STEPS))
    if team == 1 or splits == 1:
        return Kernel([single_phase(it)])
    return Kernel(
        [_in_teams(it, team, splits), single_phase(of_partial_totals(it, splits))], partial_totals(it, splits)
    )


def reduce_kernel(body: Computation, reduce: Reduce, capabilities: Capabilities) -> Kernel:
    """Makes the kernel of a fusion that has a reduce, and perhaps elementwise work on its result."""
    xs, identities = reduce.inputs, reduce.identities
    shape = fixed_shape(xs[0].shape)
    sizes = [shape[axis] for axis in reduce.axes]
    kept_sizes = [size for axis, size in enumerate(shape) if axis not in reduce.axes]

    def combine(totals: Values, elements: Values) -> Values:
        return elementwise.apply_function(reduce.reducer, [*totals, *elements])

    def add(fusion: FusionElements, totals: Values, output: Index, step: Index) -> Values:
        kept, reduced = iter(unravel(output, kept_sizes)), iter(unravel(step, sizes))
        position = tuple(next(reduced if axis in reduce.axes else kept) for axis in range(len(shape)))
        return combine(totals, [fusion(x, position) for x in xs])

    def finish(fusion: FusionElements, output: Index, totals: Values) -> None:
        if isinstance(body.results[0], Get):
            fusion.write([(output, selected(body.results, totals))])
        else:
            fusion.write([(output, fusion.results_at(output, {reduce: totals[0]}))])

    return reduction_kernel(
        Accumulation(
            body,
            capabilities,
            outputs=math.prod(kept_sizes),
            count=math.prod(sizes),
            run=int(reduced_run(reduce)),
            operations=operations(xs) + len(reduce.reducer.instructions) - 2 * len(xs),
            dtypes=[storage.register_dtype(x.dtype) for x in xs],
            identities=lambda fusion: [fusion(x, ()) for x in identities],
            add=add,
            combine=combine,
            finish=finish,
        )
    )
