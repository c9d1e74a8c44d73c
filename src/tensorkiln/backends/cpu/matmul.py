"""The register-tiled kernel of matrix products and convolutions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache

from tensorkiln.backends.cpu import costs, epilogue, tiling
from tensorkiln.backends.cpu.epilogue import Epilogue
from tensorkiln.backends.cpu.kernel import Kernel, Phase
from tensorkiln.backends.cpu.loop_nest import vectors_along
from tensorkiln.backends.cpu.products import Product, as_product
from tensorkiln.dtypes import U8
from tensorkiln.hlo import Computation
from tensorkiln.hlo.sizes import ceil_divide
from tensorkiln.kernels import indexing
from tensorkiln.kernels import loops as k
from tensorkiln.kernels.elements import Condition, locate
from tensorkiln.kernels.indexing import ZERO, Index, counting, fixed, unravel
from tensorkiln.kernels.products import product_in
from tensorkiln.target import Target

_MINOR = 0.05  # a smaller share of the work is not worth long code
_DEEP = 200  # from here on, the epilogue is a small part of a tile's time


class _Tiles:
    """Emits the register tiles of one product."""

    def __init__(self, product: Product, is_packed: bool, target: Target) -> None:
        dtype = product.instruction.dtype
        self.product, self.is_packed, self.dtype = product, is_packed, dtype
        self.lanes = target.vector_bytes // dtype.itemsize
        self.tiling = tiling.choose(product.rows, product.columns, product.depth, product.row_bytes, dtype, target)
        first, second = (locate(product.right, product.right_position(ZERO, fixed(i), ZERO))[1] for i in (0, 1))
        self.right_stride = (second - first).offset
        # A large right side comes from memory. The tiles of a block fetch the next stretch, a share each.
        is_large = product.right.type.nbytes > target.l2_bytes // 4
        self.prefetches = is_packed and is_large and self.tiling.block_tiles > 1

    def emit(
        self, out: Epilogue, batch: Index, row: Index, height: int, column: Index, width: int, share: k.Operand
    ) -> None:
        product = self.product
        widths = [min(self.lanes, width - start) for start in range(0, width, self.lanes)]
        # A packed panel ends in zeros, so its last vector can be read whole.
        lanes = [self.lanes] * len(widths) if self.is_packed else widths
        totals = [[k.Variable(k.constant(0, self.dtype, n)) for n in lanes] for _ in range(height)]
        panels = [
            out.operands.address(product.right, product.right_position(batch, ZERO, column + start))
            for start in range(0, width, self.lanes)
        ]
        stretch = self.tiling.columns * self.dtype.itemsize
        pace = ceil_divide(stretch, self.tiling.block_tiles)  # bytes to prefetch in one step
        ahead = panels[0].cast(U8) + (share * pace + stretch) * product.depth

        # An edge that is a small part of the work gets short code, which compiles faster.
        covered = sum(x.tiles * height for x in tiling.bands(product.rows, self.tiling.rows) if x.height == height)
        is_minor = min(covered / product.rows, 1 if width == self.tiling.columns else width / product.columns) < _MINOR
        unroll = 1 if is_minor else next(n for n in (4, 3, 5, 2, 1) if product.run % n == 0 or product.run >= 8 * n)
        for depth, lefts in product.runs(out.operands, batch, [row + i for i in range(height)]):
            rights = [panel + depth.emit() * self.right_stride for panel in panels]
            groups, rest = divmod(product.run, unroll)
            for first, iterations, count in ((0, groups, unroll), (groups * unroll, rest, 1)):
                for group in counting(iterations):
                    at = (group * count + first).emit()
                    for byte in range(0, pace * count if self.prefetches else 0, costs.CACHE_LINE):
                        ahead.prefetch((depth.emit() + at) * pace + byte, level=2)
                    a = [left + at * product.left_stride for left in lefts]
                    b = [right + at * self.right_stride for right in rights]
                    for step in range(count):
                        steps = step * product.left_stride, step * self.right_stride
                        _outer_product(totals, [x + steps[0] for x in a], [x + steps[1] for x in b], lanes)

        offset = product.result_offset(batch, row, column)
        stride = product.result_offset(ZERO, fixed(1), ZERO).offset
        rows = [k.concatenate([total.value[:n] for total, n in zip(row_totals, widths)]) for row_totals in totals]
        out.finish(offset, stride, rows, is_minor or product.depth >= _DEEP)


class _NarrowTiles:
    """For too few columns to fill a vector. The vectors run along the depth, and their lanes are summed at the end."""

    def __init__(self, product: Product, target: Target) -> None:
        self.product, self.dtype = product, product.instruction.dtype
        self.lanes = target.vector_bytes // self.dtype.itemsize
        self.tiling = tiling.choose_narrow(product.rows, product.columns, product.depth, self.dtype, target)

    def emit(
        self, out: Epilogue, batch: Index, row: Index, height: int, column: Index, width: int, share: k.Operand
    ) -> None:
        product = self.product
        totals = [[k.Variable(k.constant(0, self.dtype, self.lanes)) for _ in range(width)] for _ in range(height)]
        columns = [
            out.operands.address(product.right, product.right_position(batch, ZERO, fixed(j))) for j in range(width)
        ]

        def load(pointer: k.Pointer, count: int) -> k.Number:
            parts = [pointer.load(0, count), k.constant(0, self.dtype, self.lanes - count)]
            return k.concatenate(parts[: 1 + (count < self.lanes)])

        for depth, lefts in product.runs(out.operands, batch, [row + i for i in range(height)]):
            for start, vectors, count in vectors_along(product.run, self.lanes):
                for vector in counting(vectors):
                    at = vector * count + start
                    rights = [load(right + (depth + at).emit(), count) for right in columns]
                    for left, row_totals in zip(lefts, totals):
                        values = load(left + at.emit(), count)
                        for total, right in zip(row_totals, rights):
                            total.value = k.fma(values, right, total.value)

        sums = k.concatenate([total.value for row_totals in totals for total in row_totals])
        while sums.lanes > height * width:
            sums = sums[0::2] + sums[1::2]
        out.finish(product.result_offset(batch, row, column), 0, [sums])


def _outer_product(
    totals: Sequence[Sequence[k.Variable]],
    lefts: Sequence[k.Pointer],
    rights: Sequence[k.Pointer],
    lanes: Sequence[int],
) -> None:
    """One step of a tile. The shorter side stays in registers while the other passes by."""
    cells = [(i, j) for i in range(len(lefts)) for j in range(len(rights))]
    factor, vector = cache(lambda i: lefts[i].load()), cache(lambda j: rights[j].load(0, lanes[j]))
    for i, j in cells if len(lefts) >= len(rights) else sorted(cells, key=lambda cell: cell[1]):
        totals[i][j].value = k.fma(factor(i), vector(j), totals[i][j].value)


def _only_if(condition: Condition) -> AbstractContextManager[None]:
    return nullcontext() if isinstance(condition, bool) else k.when(condition)


def product_kernel(body: Computation, target: Target) -> Kernel:
    fusion = product_in(body)
    product = as_product(fusion.body.results[0])
    is_packed = fusion.kind == "packed"
    tiles = _NarrowTiles(product, target) if fusion.kind == "narrow" else _Tiles(product, is_packed, target)
    width, block = tiles.tiling.columns, tiles.tiling.block_tiles
    bands, (across, last_width) = tiling.bands(product.rows, tiles.tiling.rows), divmod(product.columns, width)
    tasks = (product.batch, ceil_divide(sum(band.tiles for band in bands), block), across + bool(last_width))

    def emit(buffers: Sequence[k.Pointer], begin: k.Operand, end: k.Operand) -> None:
        out = Epilogue(body, buffers)
        product.prepare()

        def emit_block(batch: Index, number: Index, column: Index, width: int) -> None:
            first = (number * block).emit()
            for band in bands:
                start = first - band.first_tile
                bounds: tuple[k.Operand, k.Operand] = 0, band.tiles
                if tasks[1] > 1:
                    bounds = k.maximum(start, 0), k.minimum(start + block, band.tiles)
                for tile in counting(band.tiles, *bounds):
                    row = tile * band.height + band.first_row
                    tiles.emit(out, batch, row, band.height, column, width, tile.emit() - start)

        for task in counting(math.prod(tasks), begin, end):
            batch, number, stretch = unravel(task, tasks)
            if across:
                with _only_if(stretch.below(across)):
                    emit_block(batch, number, indexing.symbol(stretch.emit(), across) * width, width)
            if last_width:
                with _only_if(across == 0 or stretch.emit().eq(across)):
                    emit_block(batch, number, fixed(across * width), last_width)

    return Kernel([Phase(math.prod(tasks), product.batch * tiles.tiling.cycles + epilogue.cycles(body, target), emit)])
