"""The elementwise work that a product's kernel does on its results before it stores them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tensorkiln.backends.cpu.kernels import costs
from tensorkiln.codegen import indexing, storage
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.elements import Elements
from tensorkiln.codegen.indexing import Index, unravel
from tensorkiln.codegen.products import product_in
from tensorkiln.hlo import Computation
from tensorkiln.hlo.opcodes import ELEMENTWISE, TRANSCENDENTAL
from tensorkiln.hlo.sizes import even_piece
from tensorkiln.support.target import Target

_INTERLEAVED_BYTES = 384


def cycles(body: Computation, target: Target) -> float:
    return costs.fusion_cycles(body, target, skip=product_in(body))


class Epilogue:
    def __init__(self, body: Computation, buffers: Sequence[k.Pointer]) -> None:
        product = product_in(body)
        self._product, self._outputs = product, list(zip(buffers[len(body.parameters) :], body.results))
        self._read = Elements(dict(zip(body.parameters, buffers)))
        pointers = [self._read.address(x, (indexing.ZERO,) * x.rank) for x in product.operands]
        self.operands = Elements(dict(zip(product.body.parameters, pointers)))
        opcodes = [x.opcode for x in body.instructions]
        self._is_slow = not TRANSCENDENTAL.isdisjoint(opcodes)
        self._is_short = sum(map(ELEMENTWISE.__contains__, opcodes)) <= 6 and not self._is_slow

    def _finish(self, offset: Index, values: k.Number) -> None:
        self._read.given[self._product] = values
        position = unravel(offset + indexing.lanes(values.lanes), self._outputs[0][1].shape)
        with self._read.scope(None):
            results = [storage.encode(self._read(x, position), x.dtype) for _, x in self._outputs]
        for (pointer, _), result in zip(self._outputs, results):
            pointer.store(offset.emit(), k.splat(result, values.lanes))

    def finish(self, offset: Index, stride: int, rows: Sequence[k.Number], is_minor: bool = False) -> None:
        """Finishes vectors of the product that lie `stride` apart, the first at `offset`."""
        if (self._is_short and not is_minor) or len(rows) == 1:
            for i, values in enumerate(rows):
                self._finish(offset + i * stride, values)
            return
        # Code that is long, or takes little of the time, is emitted once: in a loop over a copy on the stack.
        lanes = rows[0].lanes
        tile = k.stack_array(rows[0].dtype, len(rows) * lanes)
        for i, values in enumerate(rows):
            tile.store(i * lanes, values)
        most = max(_INTERLEAVED_BYTES // (lanes * rows[0].dtype.itemsize), 1) if self._is_slow and not is_minor else 1
        together = even_piece(len(rows), most)
        groups, rest = divmod(len(rows), together)

        def finish_row(row: Index) -> None:
            self._finish(offset + row * stride, tile.load(row.emit() * lanes, lanes))

        for group in indexing.counting(groups):
            k.interleave(partial(finish_row, group * together + i) for i in range(together))
        k.interleave(partial(finish_row, indexing.fixed(groups * together + i)) for i in range(rest))
