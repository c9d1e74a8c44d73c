"""Scatter, in place. A row's updates are applied in their order, so the result never varies."""

from __future__ import annotations

import math

from tensorkiln import dtypes, hlo
from tensorkiln.backends.gpu.kernels.fusions import FusionElements, operations
from tensorkiln.backends.gpu.kernels.phases import Capabilities, Kernel, Pointers, Tasks, Threads, index_of
from tensorkiln.backends.gpu.kernels.sorting import ByKey, RowSort
from tensorkiln.codegen import elementwise, storage
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Index, unravel
from tensorkiln.dtypes import BOOL, I64, U32, U64
from tensorkiln.hlo import Computation
from tensorkiln.hlo.ir import applies
from tensorkiln.hlo.primitives import Scatter
from tensorkiln.hlo.sizes import fixed_shape

# Up to this many updates are applied one after another, sooner than they could be sorted.
_FEW_UPDATES = 48


class _Scatter:
    def __init__(self, body: Computation, root: Scatter, capabilities: Capabilities) -> None:
        self.body, self.capabilities, self.root = body, capabilities, root
        table, self.updates, *self.indices = self.root.operands
        self.sizes = fixed_shape(table.shape[: len(self.indices)])
        self.count, self.size = fixed_shape([self.indices[0].size, self.updates.size])
        self.rows, self.width = math.prod(self.sizes), self.size // self.count
        self.operations = operations([self.updates, *self.indices]) + 4

    def row(self, fusion: FusionElements, update: Index) -> k.Number:
        """Finds the row that an update goes to, or the number of rows if it is dropped."""
        row, is_inside = k.constant(0), k.constant(True, BOOL)
        for index, size in zip(self.indices, self.sizes):
            at = k.convert(fusion.flat(index, update), I64)
            row, is_inside = row * size + at, is_inside & (k.convert(at, U64) < size)
        return k.select(is_inside, row, self.rows)

    def updated(self, fusion: FusionElements, old: k.Number, update: Index, column: Index) -> k.Number:
        """Applies an update to an element, which it takes and gives as memory holds it."""
        values = storage.decode(old, self.root.dtype), fusion.flat(self.updates, update * self.width + column)
        return storage.encode(elementwise.apply_function(self.root.combiner, values)[0], self.root.dtype)

    def in_turn(self) -> Kernel:
        """Gives each column a thread, which goes through all the updates."""

        def emit(pointers: Pointers, threads: Threads) -> None:
            fusion = FusionElements(self.body, pointers, self.capabilities)
            for column in threads.each(self.width):
                for update in fusion.loop(self.count):
                    row = self.row(fusion, update)
                    with k.when(row < self.rows):
                        place = fusion.outputs[0] + (row * self.width + column.emit())
                        place[0] = self.updated(fusion, place[0], update, column)

        return Kernel([Tasks(self.width, self.count * self.operations, emit)])

    def atomically(self) -> Kernel:
        """Adds with atomics, which suits sums of integers because their order does not matter."""

        def emit(pointers: Pointers, threads: Threads) -> None:
            fusion = FusionElements(self.body, pointers, self.capabilities)
            for task in threads.each(self.size):
                update, column = unravel(task, (self.count, self.width))
                row = self.row(fusion, update)
                with k.when(row < self.rows):
                    place = fusion.outputs[0] + (row * self.width + column.emit())
                    place.atomic("add", fusion.flat(self.updates, task))

        return Kernel([Tasks(self.size, self.operations, emit)])

    def by_sorting(self) -> Kernel:
        """Sorts the updates by row. The threads of a row's first update then apply all that it has."""
        key = U32 if self.rows < 1 << 32 else U64
        order = ByKey(
            key, lambda pointers, update: self.row(FusionElements(self.body, pointers, self.capabilities), update)
        )
        sort = RowSort(order, 1, self.count, self.count)

        def emit(pointers: Pointers, threads: Threads) -> None:
            fusion = FusionElements(self.body, pointers, self.capabilities)
            for task in threads.each(self.size):
                rank, column = unravel(task, (self.count, self.width))
                first = rank.emit()
                row, before = (order.key(sort.sorted_item(pointers, at)) for at in (first, k.maximum(first - 1, 0)))
                with k.when((row < self.rows) & (first.eq(0) | row.ne(before))):
                    place = fusion.outputs[0] + (row * self.width + column.emit())
                    value = k.Variable(place[0])
                    for at in k.loop(first, self.count):
                        item = sort.sorted_item(pointers, at)
                        k.leave_if(order.key(item).ne(row))
                        update = index_of(order.position(item), self.count)
                        value.value = self.updated(fusion, value.value, update, column)
                    place[0] = value.value

        return Kernel([*sort.phases, Tasks(self.size, 2 * self.operations, emit)], sort.scratch)


def scatter_kernel(body: Computation, root: Scatter, capabilities: Capabilities) -> Kernel:
    scatter = _Scatter(body, root, capabilities)
    combiner = root.combiner
    is_sum = applies(combiner.results[0], hlo.add) and {*combiner.results[0].operands} == {*combiner.parameters}
    if is_sum and root.dtype in (dtypes.I32, U32):
        return scatter.atomically()
    return scatter.in_turn() if scatter.count <= _FEW_UPDATES else scatter.by_sorting()
