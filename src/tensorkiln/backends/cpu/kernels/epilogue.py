"""The elementwise work that a product's kernel does on its results before it stores them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

from tensorkiln.codegen import indexing, storage
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.elements import Elements
from tensorkiln.codegen.indexing import Index, unravel
from tensorkiln.hlo import Computation
from tensorkiln.hlo.contractions import Product
from tensorkiln.hlo.ir import Cost, Elementwise
from tensorkiln.hlo.passes.patterns import has_cost, without_reshapes
from tensorkiln.hlo.sizes import Dim, even_piece

_INTERLEAVED_BYTES = 384


class Epilogue:
    def __init__(self, body: Computation, product: Product, buffers: Sequence[k.Pointer]) -> None:
        self._product, self._outputs = product, list(zip(buffers[len(body.parameters) :], body.results))
        self._read = Elements(dict(zip(body.parameters, buffers)))
        # Where the product's operands start.
        self.operands = [self._read.buffers[without_reshapes(x)] for x in product.operands]
        self._is_slow = any(has_cost(x, Cost.TRANSCENDENTAL) for x in body.instructions)
        self._is_short = sum(isinstance(x, Elementwise) for x in body.instructions) <= 6 and not self._is_slow

    def finish_vector(self, offset: Index, values: k.Number, mask: k.Number | None = None) -> None:
        self._read.given[self._product] = values
        position = unravel(offset + indexing.lanes(values.lanes), self._outputs[0][1].shape)
        with self._read.scope(mask):
            results = [storage.encode(self._read(x, position), x.dtype) for _, x in self._outputs]
        for (pointer, _), result in zip(self._outputs, results):
            pointer.store(offset.emit(), k.splat(result, values.lanes), mask)

    def finish(
        self,
        offset: Index,
        stride: Dim,
        rows: Sequence[k.Number],
        is_minor: bool = False,
        count: k.Number | None = None,
        mask: k.Number | None = None,
    ) -> None:
        """Finishes vectors of the product that lie `stride` apart, the first at `offset`.

        Given a `count`, only so many of them exist, and at least one.
        """
        if (self._is_short and not is_minor) or len(rows) == 1:
            for i, values in enumerate(rows):
                with nullcontext() if count is None or not i else k.when(count > i, likely=True):
                    # With a count, the bounds of `offset` hold only for all the rows together.
                    row = indexing.fixed(i) if count is None else indexing.symbol(k.constant(i), len(rows))
                    self.finish_vector(offset + row * stride, values, mask)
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
            self.finish_vector(offset + row * stride, tile.load(row.emit() * lanes, lanes), mask)

        if count is not None:
            for first in k.loop(0, count, together):
                # The last row may be done twice, but in step, so neither reads what the other has overwritten.
                numbers = [indexing.symbol(k.minimum(first + i, count - 1), len(rows)) for i in range(together)]
                k.interleave(partial(finish_row, number) for number in numbers)
            return
        for group in indexing.counting(groups):
            k.interleave(partial(finish_row, group * together + i) for i in range(together))
        k.interleave(partial(finish_row, indexing.fixed(groups * together + i)) for i in range(rest))
