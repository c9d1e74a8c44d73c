"""A fusion's elements as one thread computes them, and the kernels that need nothing else."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from tensorkiln import hlo
from tensorkiln.backends.gpu.kernels.phases import (
    ENOUGH_THREADS,
    Capabilities,
    Kernel,
    Pointers,
    Tasks,
    Threads,
    if_below,
)
from tensorkiln.codegen import loops as k
from tensorkiln.codegen import storage
from tensorkiln.codegen.elements import Elements, reduce_all, window_position
from tensorkiln.codegen.indexing import Index, Position, ravel, unravel
from tensorkiln.dtypes import F32
from tensorkiln.hlo import Computation, Value
from tensorkiln.hlo.ir import Apply, Cost, Elementwise, Get, View, post_order
from tensorkiln.hlo.passes.fusion import is_stack
from tensorkiln.hlo.passes.patterns import has_cost
from tensorkiln.hlo.primitives import Concatenate, DynamicUpdateSlice, ReduceWindow, Reduction
from tensorkiln.hlo.sizes import ceil_divide, fixed_shape

# Our own versions of these take f64 even for f32.
_BUILT_IN = {hlo.sin: "sin", hlo.cos: "cos", hlo.tan: "tan", hlo.power: "pow"}
_TRANSCENDENTAL_OPERATIONS = 16
# A thread takes this many adjacent elements of a large and simple tensor, which makes its loads wide.
_RUN = 4
_MAX_RUN = 8
_MAX_OPERATIONS_IN_RUNS = 128


class FusionElements(Elements):
    """Reads and writes the buffers of one launch of a fusion."""

    def __init__(self, body: Computation, pointers: Pointers, capabilities: Capabilities) -> None:
        super().__init__(dict(zip(body.parameters, pointers)))
        self.body, self._capabilities = body, capabilities
        self.outputs = pointers[len(body.parameters) : len(body.parameters) + len(body.results)]
        self.scratch = pointers[len(body.parameters) + len(body.results) :]

    def compute(self, instruction: Elementwise, operands: Sequence[k.Number]) -> k.Number:
        if self._capabilities.has_f64 or not isinstance(instruction, Apply) or instruction.function not in _BUILT_IN:
            return super().compute(instruction, operands)
        return storage.rounded(k.call(_BUILT_IN[instruction.function], *operands, returns=F32), instruction.dtype)

    def flat(self, value: Value, offset: Index) -> k.Number:
        return self(value, unravel(offset, value.shape))

    def results_at(self, offset: Index, given: Mapping[Value, k.Number]) -> list[k.Number]:
        """Computes the results' elements, where those of the fusion's product or reduction are `given`."""
        self.given = dict(given)
        with self.scope(None):
            return [self.flat(result, offset) for result in self.body.results]

    def write(self, elements: Iterable[tuple[Index, Sequence[k.Number]]]) -> None:
        """Stores each result's element at each offset. All are computed first, as a result may be an input."""
        for offset, values in list(elements):
            for pointer, result, value in zip(self.outputs, self.body.results, values):
                pointer[offset.emit()] = storage.encode(value, result.dtype)


def selected(results: Sequence[Value], totals: Sequence[k.Number]) -> list[k.Number]:
    """Picks the total that each result takes from a reduction of several tensors."""
    return [totals[result.index] for result in results if isinstance(result, Get)]


def operations(roots: Iterable[Value]) -> int:
    """Estimates the operations for one element of each root."""
    total, taps = 1, 1
    for x in post_order(roots):
        total += _TRANSCENDENTAL_OPERATIONS if has_cost(x, Cost.TRANSCENDENTAL) else not isinstance(x, View)
        taps *= math.prod(fixed_shape(x.window.sizes)) if isinstance(x, ReduceWindow) else 1
    return total * taps


def _run_length(value: Value, cost: int) -> int:
    """Chooses how many adjacent elements a thread takes. Those of a stack, such as an RNG's words, share work."""
    stacks = [len(x.operands) for x in post_order([value]) if is_stack(x) and x.size > len(x.operands) <= _MAX_RUN]
    if stacks:
        return max(stacks)
    is_large = value.size >= _RUN * ENOUGH_THREADS and value.shape[-1] % _RUN == 0
    return _RUN if is_large and cost <= _MAX_OPERATIONS_IN_RUNS else 1


def _over_elements(
    body: Computation,
    capabilities: Capabilities,
    values: Sequence[Value],
    place: Callable[[FusionElements, Position], Index],
) -> Tasks:
    """Computes `values`, which have one shape, and stores each element at the offset that `place` gives."""
    shape, cost = fixed_shape(values[0].shape), operations(values)
    size = math.prod(shape)
    run = _run_length(values[0], cost)

    def element(fusion: FusionElements, offset: Index) -> tuple[Index, list[k.Number]]:
        position = unravel(offset, shape)
        if isinstance(values[0], Get) and isinstance(reduction := values[0].operands[0], Reduction):
            return place(fusion, position), selected(values, reduce_all(reduction, position, fusion))
        return place(fusion, position), [fusion(value, position) for value in values]

    def emit(pointers: Pointers, threads: Threads) -> None:
        fusion, always = FusionElements(body, pointers, capabilities), size % run or run
        for task in threads.each(ceil_divide(size, run)):
            fusion.write(element(fusion, task * run + member) for member in range(always))
            for offset in (task * run + member for member in range(always, run)):
                for _ in if_below(offset, size):
                    with fusion.scope(None):
                        fusion.write([element(fusion, offset.within(0, size - 1))])

    return Tasks(ceil_divide(size, run), cost * run, emit)


def loop_kernel(body: Computation, capabilities: Capabilities) -> Kernel:
    """Makes the kernel of a fusion whose root is an element function, a concatenate or a dynamic-update-slice."""
    root = body.results[0]
    if isinstance(root, DynamicUpdateSlice):
        whole, update, *starts = root.operands

        def in_window(fusion: FusionElements, position: Position) -> Index:
            return ravel(window_position(fusion, position, starts, update.shape, whole.shape), whole.shape)

        return Kernel([_over_elements(body, capabilities, [update], in_window)])

    def shifted(start: int) -> Callable[[FusionElements, Position], Index]:
        return lambda fusion, position: ravel(position, root.shape) + start

    if not isinstance(root, Concatenate) or (is_stack(root) and len(root.operands) <= _MAX_RUN):
        return Kernel([_over_elements(body, capabilities, body.results, shifted(0))])
    pieces, start = [], 0
    for piece in root.operands:
        pieces.append(_over_elements(body, capabilities, [piece], shifted(start)))
        start += math.prod(fixed_shape(piece.shape[root.axis :]))

    def emit(pointers: Pointers, threads: Threads) -> None:
        for tasks in pieces:
            tasks.emit(pointers, threads)

    return Kernel([Tasks(max(x.count for x in pieces), sum(x.operations for x in pieces), emit)])
