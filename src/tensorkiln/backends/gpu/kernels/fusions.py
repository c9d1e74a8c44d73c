"""A fusion's elements as one thread computes them, and the kernels that need nothing else."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from tensorkiln.backends.gpu.kernels.phases import (
    ENOUGH_THREADS,
    Kernel,
    Pointers,
    Target,
    Tasks,
    Threads,
    if_below,
)
from tensorkiln.codegen import loops as k
from tensorkiln.codegen import storage
from tensorkiln.codegen.elements import REDUCTIONS, Elements, window_position
from tensorkiln.codegen.indexing import Index, Position, ravel, unravel
from tensorkiln.dtypes import F32
from tensorkiln.hlo import Computation, Instruction, Opcode, Value
from tensorkiln.hlo.ir import post_order
from tensorkiln.hlo.opcodes import TRANSCENDENTAL, VIEWS
from tensorkiln.hlo.passes.fusion import is_stack
from tensorkiln.hlo.sizes import ceil_divide

# Our own versions of these take f64 even for f32.
_BUILT_IN = {Opcode.SIN: "sin", Opcode.COS: "cos", Opcode.TAN: "tan", Opcode.POWER: "pow"}
_TRANSCENDENTAL_OPERATIONS = 16
# A thread takes this many adjacent elements of a large and simple tensor, which makes its loads wide.
_RUN = 4
_MAX_RUN = 8
_MAX_OPERATIONS_IN_RUNS = 128


class Fusion(Elements):
    """Reads and writes the buffers of one launch of a fusion."""

    def __init__(self, body: Computation, pointers: Pointers, target: Target) -> None:
        super().__init__(dict(zip(body.parameters, pointers)))
        self.body, self._target = body, target
        self.outputs = pointers[len(body.parameters) : len(body.parameters) + len(body.results)]
        self.scratch = pointers[len(body.parameters) + len(body.results) :]

    def compute(self, instruction: Instruction, operands: Sequence[k.Number]) -> k.Number:
        if self._target.has_f64 or instruction.opcode not in _BUILT_IN:
            return super().compute(instruction, operands)
        return storage.rounded(k.call(_BUILT_IN[instruction.opcode], *operands, returns=F32), instruction.dtype)

    def flat(self, value: Value, offset: Index) -> k.Number:
        return self(value, unravel(offset, value.shape))

    def results_at(self, offset: Index, given: Mapping[Value, k.Number]) -> list[k.Number]:
        """The results' elements, if those of the fusion's product or reduction are `given`."""
        self.given = dict(given)
        with self.scope(None):
            return [self.flat(result, offset) for result in self.body.results]

    def write(self, elements: Iterable[tuple[Index, Sequence[k.Number]]]) -> None:
        """Takes offsets, and each result's element there. They are all computed first, as a result may be an input."""
        for offset, values in list(elements):
            for pointer, result, value in zip(self.outputs, self.body.results, values):
                pointer[offset.emit()] = storage.encode(value, result.dtype)


def operations(roots: Iterable[Value], skip: Instruction | None = None) -> int:
    """Roughly, for one element of each root."""
    total, taps = 1, 1
    for x in post_order(roots, lambda x: () if x is skip else x.operands):
        total += _TRANSCENDENTAL_OPERATIONS if x.opcode in TRANSCENDENTAL else x.opcode not in VIEWS
        taps *= math.prod(x.window) if x.opcode is Opcode.REDUCE_WINDOW else 1
    return total * taps


def _run_length(value: Value, cost: int) -> int:
    """How many adjacent elements a thread takes. Those of a stack, such as an RNG's words, share their work."""
    stacks = [len(x.operands) for x in post_order([value]) if is_stack(x) and x.size > len(x.operands) <= _MAX_RUN]
    if stacks:
        return max(stacks)
    is_large = value.size >= _RUN * ENOUGH_THREADS and value.shape[-1] % _RUN == 0
    return _RUN if is_large and cost <= _MAX_OPERATIONS_IN_RUNS else 1


def _over_elements(
    body: Computation, target: Target, values: Sequence[Value], place: Callable[[Fusion, Position], Index]
) -> Tasks:
    """Computes `values`, which have one shape, and stores each element at the offset that `place` gives."""
    shape, size, cost = values[0].shape, values[0].size, operations(values)
    run = _run_length(values[0], cost)

    def element(fusion: Fusion, offset: Index) -> tuple[Index, list[k.Number]]:
        position = unravel(offset, shape)
        if values[0].opcode is Opcode.GET:
            totals = REDUCTIONS[values[0].operands[0].opcode](values[0].operands[0], position, fusion)
            return place(fusion, position), [totals[value.index] for value in values]
        return place(fusion, position), [fusion(value, position) for value in values]

    def emit(pointers: Pointers, threads: Threads) -> None:
        fusion, always = Fusion(body, pointers, target), size % run or run
        for task in threads.each(ceil_divide(size, run)):
            fusion.write(element(fusion, task * run + member) for member in range(always))
            for offset in (task * run + member for member in range(always, run)):
                for _ in if_below(offset, size):
                    with fusion.scope(None):
                        fusion.write([element(fusion, offset.within(0, size - 1))])

    return Tasks(ceil_divide(size, run), cost * run, emit)


def loop_kernel(body: Computation, target: Target) -> Kernel:
    """The kernel of a fusion whose root is an element function, a concatenate or a dynamic-update-slice."""
    root = body.results[0]
    if root.opcode is Opcode.DYNAMIC_UPDATE_SLICE:
        whole, update, *starts = root.operands

        def in_window(fusion: Fusion, position: Position) -> Index:
            return ravel(window_position(fusion, position, starts, update.shape, whole.shape), whole.shape)

        return Kernel([_over_elements(body, target, [update], in_window)])

    def shifted(start: int) -> Callable[[Fusion, Position], Index]:
        return lambda fusion, position: ravel(position, root.shape) + start

    if root.opcode is not Opcode.CONCATENATE or (is_stack(root) and len(root.operands) <= _MAX_RUN):
        return Kernel([_over_elements(body, target, body.results, shifted(0))])
    pieces, start = [], 0
    for piece in root.operands:
        pieces.append(_over_elements(body, target, [piece], shifted(start)))
        start += math.prod(piece.shape[root.axis :])

    def emit(pointers: Pointers, threads: Threads) -> None:
        for tasks in pieces:
            tasks.emit(pointers, threads)

    return Kernel([Tasks(max(x.count for x in pieces), sum(x.operations for x in pieces), emit)])
